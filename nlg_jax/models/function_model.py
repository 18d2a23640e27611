"""An adapter that turns a function from tokens to logits into a `Model`."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.model import Prompt
from nlg_jax.ops.lm_output import Output


class FunctionModelState(NamedTuple):
    """The decoding state of a `FunctionModel`."""

    tokens: jax.Array  # [B, W, P + N], the prompt and generated tokens, padded on the right.
    length: jax.Array  # [B]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FunctionModel:
    """A model without a KV cache: every decode step runs `function` on the whole sequence.

    Attributes:
        function: `function(parameters, tokens [T])` returns the next-token logits [T, V] at each
            position. It must be causal, because `tokens` is padded on the right.
        parameters: Any pytree of arrays.
        vocab_size: V.
        context_length: The maximum sequence length, or None without a limit.
    """

    function: Callable[[Any, jax.Array], jax.Array] = dataclasses.field(metadata={"static": True})
    parameters: Any
    vocab_size: int = dataclasses.field(metadata={"static": True})
    context_length: int | None = dataclasses.field(default=None, metadata={"static": True})
    row_axes: ClassVar[int] = 0

    def prefill(
        self, prompt: Prompt, *, width: int, capacity: int
    ) -> tuple[FunctionModelState, None]:
        tokens = jnp.pad(prompt.tokens, ((0, 0), (0, capacity)))[:, : self.context_length]
        return FunctionModelState(tokens[:, None].repeat(width, axis=1), prompt.length), None

    def predict(self, state: FunctionModelState) -> jax.Array:
        def compute_last_logits(tokens: jax.Array, length: jax.Array) -> jax.Array:
            return self.function(self.parameters, tokens)[length - 1].astype(jnp.float32)

        compute_row_logits = jax.vmap(compute_last_logits, in_axes=(0, None))
        return jax.vmap(compute_row_logits)(state.tokens, state.length)

    def step(self, state: FunctionModelState, tokens: jax.Array) -> FunctionModelState:
        rows = jnp.arange(len(tokens))
        extended = state.tokens.at[rows, :, state.length].set(tokens)
        return FunctionModelState(extended, state.length + 1)

    def select(self, state: FunctionModelState, parents: jax.Array) -> FunctionModelState:
        return state._replace(tokens=tree_take(state.tokens, parents, axis=1))

    def forward(self, tokens: jax.Array, *args: jax.Array, **kwargs: Any) -> Output:
        """Scores one text per row. `function` takes no segment ids, so rows cannot be packed."""
        del args, kwargs
        logits = jax.vmap(self.function, in_axes=(None, 0))(self.parameters, tokens)
        return Output(logits, head=None)
