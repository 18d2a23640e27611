"""A softmax-weighted sum over blocks of keys (Milakov and Gimelshein, 2018, algorithm 3)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

MIN_LOGIT = jnp.finfo(jnp.float32).min  # Keeps the maximum finite if a block is fully masked.


class OnlineSoftmaxState(NamedTuple):
    """The sum over the blocks so far, in float32."""

    max_logit: jax.Array  # [..., 1]
    sum_exp: jax.Array  # [..., 1], Σ exp(logit − max_logit).
    weighted_values: jax.Array  # [..., D], Σ exp(logit − max_logit) · value.

    def normalize(self) -> jax.Array:
        """The attention output [..., D]. It is 0 for a padding query that sees no key."""
        return self.weighted_values / jnp.where(self.sum_exp == 0, 1, self.sum_exp)


def add_block(
    state: OnlineSoftmaxState | None,
    logits: jax.Array,
    mask: jax.Array | None,
    sum_values: Callable[[jax.Array], jax.Array],
) -> OnlineSoftmaxState:
    """Adds a block of keys to the running sums.

    Args:
        state: The sums over the earlier blocks, or None for the first block.
        logits: [..., S].
        mask: True at the visible keys. It broadcasts to `logits`.
        sum_values: Maps weights [..., S] to the weighted sum of the block's values [..., D].

    Returns:
        The sums including this block.
    """
    logits = logits if mask is None else jnp.where(mask, logits, -jnp.inf)
    max_logit = jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True)
    max_logit = jnp.maximum(max_logit, MIN_LOGIT if state is None else state.max_logit)
    weights = jnp.exp(logits - max_logit)
    sum_exp, weighted_values = weights.sum(axis=-1, keepdims=True), sum_values(weights)
    if state is not None:
        correction = jnp.exp(state.max_logit - max_logit)
        sum_exp += correction * state.sum_exp
        weighted_values += correction * state.weighted_values
    return OnlineSoftmaxState(max_logit, sum_exp, weighted_values)
