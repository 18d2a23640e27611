"""The feed-forward neural language model (Bengio et al., 2003), and its log-linear special case."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.model import Prompt
from nlg_jax.layers.dropout import dropout, split_dropout_key
from nlg_jax.layers.linear import create_lecun_linear, init_embedding, init_zeros
from nlg_jax.models.baselines.markov import PAD_TOKEN, MarkovModel, MarkovState
from nlg_jax.models.config import ModelConfig
from nlg_jax.ops.lm_head import LMHead
from nlg_jax.ops.lm_output import Output


class NNLMConfig(ModelConfig):
    """logits = b + W·x + U·tanh(d + H·x), where x concatenates the context tokens' embeddings.

    Positions before the start of a document have zero embeddings.

    Attributes:
        order: The n of the n-grams, so the context has n − 1 tokens.
        features: The embedding size.
        hidden: The size of the tanh layer. 0 gives the log-linear model.
        direct: Whether to include the direct connections W·x.
        dropout: The dropout rate on x and on the tanh layer. The paper has no dropout.
    """

    name = "feed_forward"

    _: dataclasses.KW_ONLY
    vocab_size: int = 8000
    order: int = 5
    features: int = 64
    hidden: int = 256
    direct: bool = True
    dropout: float = 0.1

    def validate(self) -> None:
        self.check_sizes("features")
        self.check_field("order", lambda order: order >= 2, "at least 2")
        self.check_field("hidden", lambda size: size >= 0, "at least 0")
        self.check_field(
            "direct", lambda direct: direct or self.hidden > 0, "True while hidden is 0"
        )

    def build(self, rngs: nnx.Rngs) -> NNLM:
        return NNLM(self, rngs=rngs)


class NNLM(MarkovModel):
    """Implements `Model`, `Rewinder`, `Explorer`, `TeacherForcedModel` and `SoftInputModel`.

    Its hidden state is [x; tanh(d + H·x)], without the parts that the config omits.

    Attributes:
        hidden_layer: H and d.
        head: The LM head's weight [W U].
        head_bias: b.
    """

    def __init__(self, config: NNLMConfig, *, rngs: nnx.Rngs) -> None:
        self.window_size = config.order - 1
        self.has_direct_connections = config.direct
        self.dropout_rate = config.dropout
        input_size = self.window_size * config.features
        head_input_size = config.hidden + (input_size if config.direct else 0)
        self.token_embedding = init_embedding(rngs, config.vocab_size, config.features, stddev=0.1)
        self.hidden_layer = (
            create_lecun_linear(input_size, config.hidden, rngs) if config.hidden else None
        )
        self.head = init_embedding(rngs, config.vocab_size, head_input_size, stddev=0.02)
        self.head_bias = init_zeros(config.vocab_size, "vocab")

    @property
    def vocab_size(self) -> int:
        return self.token_embedding.shape[0]

    @property
    def lm_head(self) -> LMHead:
        """The untied LM head."""
        return LMHead(self.head[...], self.head_bias[...])

    def embed(self, tokens: jax.Array) -> jax.Array:
        return jnp.where(tokens[..., None] == PAD_TOKEN, 0, self.token_embedding[...][tokens])

    def compute_logits(self, windows: jax.Array) -> jax.Array:
        return self.lm_head.compute_step_logits(self._compute_hidden(self.embed(windows)))

    def forward(
        self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array, **kwargs: Any
    ) -> Output:
        return self.forward_embedded(self.embed(tokens), positions, segment_ids, **kwargs)

    def forward_embedded(
        self,
        embedded: jax.Array,
        positions: jax.Array,
        segment_ids: jax.Array,
        *,
        key: jax.Array | None = None,
        rematerialise: bool = False,
    ) -> Output:
        del segment_ids  # `positions` restarts at each packed document, which separates them.

        def extract_channel_windows(channel: jax.Array) -> jax.Array:
            return self.extract_windows(channel, positions, pad_value=0)

        embedded_windows = jax.vmap(extract_channel_windows, in_axes=-1, out_axes=-1)(embedded)
        compute_hidden = NNLM._compute_hidden
        if rematerialise:
            compute_hidden = jax.checkpoint(compute_hidden)
        return Output.from_lm_head(compute_hidden(self, embedded_windows, key), self.lm_head)

    def prefill(
        self, prompt: Prompt, *, width: int, capacity: int
    ) -> tuple[MarkovState, jax.Array]:
        state, _ = super().prefill(prompt, width=width, capacity=capacity)
        windows = self.extract_windows(prompt.tokens, jnp.arange(prompt.tokens.shape[1]))
        return state, self._compute_hidden(self.embed(windows))

    def explore(
        self, state: MarkovState, candidates: jax.Array
    ) -> tuple[jax.Array, Callable[[jax.Array], MarkovState]]:
        def get_next_window(tokens: jax.Array) -> jax.Array:
            return self.step(state, tokens).window

        windows = jax.vmap(get_next_window, in_axes=2, out_axes=2)(candidates)
        hidden = self._compute_hidden(self.embed(windows))
        return hidden, lambda choice: self.step(state, tree_take(candidates, choice, axis=2))

    def _compute_hidden(
        self, embedded_windows: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        """Returns the LM head's inputs for `embedded_windows` [..., C, embedding size]."""
        input_key, hidden_key = split_dropout_key(key, 2)
        inputs = jax.lax.collapse(embedded_windows, embedded_windows.ndim - 2)
        inputs = dropout(inputs, self.dropout_rate, input_key)
        if self.hidden_layer is None:
            return inputs
        hidden = dropout(jnp.tanh(self.hidden_layer(inputs)), self.dropout_rate, hidden_key)
        if not self.has_direct_connections:
            return hidden
        return jnp.concatenate([inputs, hidden], axis=-1)
