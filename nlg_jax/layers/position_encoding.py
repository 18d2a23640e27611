"""Position encodings: sinusoidal embeddings, RoPE and T5's relative position bias."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nlg_jax.layers.linear import init_embedding


def compute_sinusoidal_embeddings(positions: jax.Array, embedding_size: int) -> jax.Array:
    """Computes sinusoidal position embeddings (Vaswani et al., 2017, section 3.5).

    Args:
        positions: Integer positions of any shape.
        embedding_size: The size of each embedding.

    Returns:
        Float32 [..., embedding_size], with sines at even indices and cosines at odd ones.
    """
    index = jnp.arange(embedding_size)
    angles = positions[..., None] * 10000 ** (-(index - index % 2) / embedding_size)
    return jnp.where(index % 2, jnp.cos(angles), jnp.sin(angles))


class PositionEncoding(NamedTuple):
    """The relative position inputs of self-attention, computed once for each forward pass."""

    rope: tuple[jax.Array, jax.Array] | None = None  # Cosines and sines [B, 1, T, 1, N / 2].
    bias_table: jax.Array | None = None  # [H, 2R + 1], for key-query offsets from −R to R.

    def apply_rope(self, vectors: jax.Array) -> jax.Array:
        """Rotates the first N ≤ D features of the queries or keys `vectors` [B, W, T, H, D]."""
        if self.rope is None:
            return vectors
        cos, sin = self.rope
        num_pairs = cos.shape[-1]
        is_partial = 2 * num_pairs < vectors.shape[-1]
        sections = [num_pairs, 2 * num_pairs] if is_partial else [num_pairs]
        first_half, second_half, *unrotated = jnp.split(vectors, sections, axis=-1)
        rotated = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
        return jnp.concatenate(rotated + unrotated, axis=-1).astype(vectors.dtype)

    def get_bias(self, offsets: jax.Array) -> jax.Array:
        """Looks up the relative position bias.

        Args:
            offsets: Key positions minus query positions [B or 1, T, S].

        Returns:
            The bias [B or 1, H, T, S] to add to the attention logits.
        """
        assert self.bias_table is not None
        max_distance = self.bias_table.shape[1] // 2
        indices = jnp.clip(offsets, -max_distance, max_distance) + max_distance
        bias = self.bias_table.at[:, indices].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        # Without the barrier, XLA would repeat the gather for every row and layer.
        return jax.lax.optimization_barrier(bias.swapaxes(0, 1))


# Maps positions [B or 1, 1, T] to their encoding. It must be hashable or an `nnx.Module`.
PositionEncoder = Callable[[jax.Array], PositionEncoding]
# One hashable encoder for each block. None gives that block no relative positions.
LayerPositionEncoders = tuple[PositionEncoder | None, ...]


@dataclasses.dataclass(frozen=True)
class RotaryEmbedding:
    """RoPE (Su et al., 2021, eq. 34). As in transformers, it pairs dimension i with i + N / 2.

    Attributes:
        frequencies: The N / 2 frequencies in radians per position, transformers' `inv_freq`. With N
            below the head dimension, the other features are not rotated (partial RoPE).
        attention_factor: Multiplies the cosines and sines, for YaRN and LongRoPE.
    """

    frequencies: tuple[float, ...]
    attention_factor: float = 1.0

    def __call__(self, positions: jax.Array) -> PositionEncoding:
        """Encodes `positions` [B, 1, T]. The angles are float32 regardless of the model's dtype."""
        angles = positions[..., None, None] * np.array(self.frequencies, np.float32)
        cos = self.attention_factor * jnp.cos(angles)
        sin = self.attention_factor * jnp.sin(angles)
        return PositionEncoding(rope=(cos, sin))


class RelativePositionBias(nnx.Module):
    """A learned attention bias for each head and offset bucket (Raffel et al., 2020, section 2.1).

    Half of the buckets of each direction hold one offset each. The others cover logarithmically
    larger ranges, up to `max_distance`.

    Args:
        num_buckets: The number of buckets, over both directions unless `is_causal`.
        num_heads: The number of attention heads.
        max_distance: All distances from this one on share the last bucket.
        is_causal: Whether queries attend only to earlier keys, as in a decoder.
        stddev: The standard deviation of the normal initializer.
        rngs: Supplies one `params` key.
    """

    def __init__(
        self,
        num_buckets: int,
        num_heads: int,
        *,
        max_distance: int,
        is_causal: bool,
        stddev: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.embedding = init_embedding(rngs, num_buckets, num_heads, stddev, ("buckets", "heads"))
        self.max_distance = max_distance
        self.is_causal = is_causal

    def __call__(self, positions: jax.Array) -> PositionEncoding:
        """Returns the bias of every offset up to `max_distance`, for any `positions`."""
        del positions
        buckets = self._compute_buckets(np.arange(-self.max_distance, self.max_distance + 1))
        return PositionEncoding(bias_table=self.embedding[...][buckets].T.astype(jnp.float32))

    def _compute_buckets(self, offsets: np.ndarray) -> np.ndarray:
        num_buckets = self.embedding.shape[0]
        if self.is_causal:
            first_bucket = np.zeros_like(offsets)
            distances = np.maximum(-offsets, 0)
        else:
            num_buckets //= 2
            first_bucket = np.where(offsets > 0, num_buckets, 0)
            distances = np.abs(offsets)
        max_exact = num_buckets // 2
        # In float32, so that a distance on a boundary gets the same bucket as in pretraining.
        ratios = np.maximum(distances, max_exact).astype(np.float32) / max_exact
        log_fractions = np.log(ratios) / np.float32(np.log(self.max_distance / max_exact))
        log_buckets = max_exact + (log_fractions * (num_buckets - max_exact)).astype(int)
        log_buckets = np.minimum(log_buckets, num_buckets - 1)
        return first_bucket + np.where(distances < max_exact, distances, log_buckets)
