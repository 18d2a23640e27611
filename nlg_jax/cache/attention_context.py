"""What one attention layer attends to, with a KV cache or without one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nlg_jax.ops.attention.inputs import AttentionMetadata, KeyValue


class SequenceContext(NamedTuple):
    """The context of a forward pass without a cache, where W is 1."""

    metadata: AttentionMetadata
    new: Any = None  # After `extend`, a `KeyValue` of [B, 1, T, KV heads, D].

    @property
    def key_value(self) -> KeyValue:
        """The keys and values [B, T, KV heads, D] to attend to, after `extend`."""
        return jax.tree.map(lambda array: array[:, 0], self.new)

    def extend(self, new: KeyValue) -> SequenceContext:
        """Adds the keys and values [B, 1, T, KV heads, D] of the tokens being computed."""
        return self._replace(new=new)


class CacheContext(NamedTuple):
    """One layer's cache buffer while K more tokens are computed for each hypothesis."""

    key_value: KeyValue  # [B, S, KV heads, D]
    metadata: AttentionMetadata
    write_indices: jax.Array  # [B, W, K]. An index of S or more drops the token.
    new: Any = None  # After `extend`, a `KeyValue` of [B, W, K, KV heads, D].

    def extend(self, new: KeyValue) -> CacheContext:
        """Adds the keys and values [B, W, K, KV heads, D] of the tokens being computed."""
        return self._replace(
            key_value=write_entries(self.key_value, new, self.write_indices), new=new
        )


type AttentionContext = SequenceContext | CacheContext


def write_entries(buffer: KeyValue, new: KeyValue, indices: jax.Array) -> KeyValue:
    """Writes keys and values into a cache buffer.

    Args:
        buffer: [B, S, KV heads, D].
        new: [B, W, K, KV heads, D].
        indices: [B, W, K], distinct within a row. An index of S or more drops the entry.

    Returns:
        The updated buffer.
    """
    rows = jnp.arange(len(indices))[:, None, None]

    def write_array(array: jax.Array, update: jax.Array) -> jax.Array:
        if indices.shape[1] > 1:
            # A masked value still enters the weighted sum, with weight 0, so one hypothesis's NaN
            # would reach the others. Its own residual stream keeps the NaN, and it still fails.
            update = jnp.where(jnp.isfinite(update), update, 0)
        return array.at[rows, indices].set(
            update, mode="drop", unique_indices=True, wrap_negative_indices=False
        )

    return jax.tree.map(write_array, buffer, new)
