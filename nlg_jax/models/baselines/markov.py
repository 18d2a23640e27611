"""The base class of language models that condition on a fixed number of previous tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from nlg_jax.core.arrays import tree_take
from nlg_jax.core.model import Prompt

PAD_TOKEN = -1  # Fills the entries of a context window that precede the start of the document.


class MarkovState(NamedTuple):
    """The decoding state of a `MarkovModel`."""

    tokens: jax.Array  # [B, W, P + N], the whole sequence, which `rewind` needs.
    length: jax.Array  # [B]
    window: jax.Array  # [B, W, C], the last C tokens, newest first.


class MarkovModel(nnx.Module):
    """Implements `Model` and `Rewinder` for a subclass that defines `compute_logits`.

    Attributes:
        window_size: C, the number of previous tokens that the model conditions on.
    """

    context_length = None
    row_axes = 0
    window_size: int

    def compute_logits(self, windows: jax.Array) -> jax.Array:
        """Returns the float32 next-token logits [..., V] for the context `windows` [..., C]."""
        raise NotImplementedError

    def extract_windows(
        self, tokens: jax.Array, positions: jax.Array, pad_value: int = PAD_TOKEN
    ) -> jax.Array:
        """Extracts the context window that ends at each token.

        Args:
            tokens: Token ids, or any other per-token values, [B, T].
            positions: The position of each token within its document, [B, T] or [T].
            pad_value: Fills the entries that precede the start of the document.

        Returns:
            The windows [B, T, C], newest token first.
        """
        shifted = [jnp.roll(tokens, distance, axis=1) for distance in range(self.window_size)]
        is_in_document = jnp.arange(self.window_size) <= positions[..., None]
        return jnp.where(is_in_document, jnp.stack(shifted, axis=-1), pad_value)

    def prefill(
        self, prompt: Prompt, *, width: int, capacity: int
    ) -> tuple[MarkovState, jax.Array | None]:
        tokens = jnp.pad(prompt.tokens, ((0, 0), (0, capacity)))[:, None].repeat(width, axis=1)
        return self._create_state(tokens, prompt.length), None

    def predict(self, state: MarkovState) -> jax.Array:
        return self.compute_logits(state.window)

    def step(self, state: MarkovState, tokens: jax.Array) -> MarkovState:
        rows = jnp.arange(len(tokens))
        extended = state.tokens.at[rows, :, state.length].set(tokens)
        return self._create_state(extended, state.length + 1)

    def select(self, state: MarkovState, parents: jax.Array) -> MarkovState:
        tokens, window = tree_take((state.tokens, state.window), parents, axis=1)
        return MarkovState(tokens, state.length, window)

    def step_many(self, state: MarkovState, tokens: jax.Array) -> tuple[MarkovState, MarkovState]:
        windows = []
        for step_tokens in tokens.T:
            state = self.step(state, step_tokens[:, None])
            windows.append(state.window)
        return state, state._replace(window=jnp.concatenate(windows, axis=1))

    def rewind(self, state: MarkovState, count: jax.Array) -> MarkovState:
        return self._create_state(state.tokens, state.length - count)

    def _create_state(self, tokens: jax.Array, length: jax.Array) -> MarkovState:
        positions = length[:, None, None] - 1 - jnp.arange(self.window_size)
        window = jnp.take_along_axis(tokens, positions, axis=2, mode="clip")
        return MarkovState(tokens, length, jnp.where(positions < 0, PAD_TOKEN, window))
