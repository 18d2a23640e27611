"""The matmul of a mixture of experts, in which each group of rows has its own weight matrix.

`jax.lax.ragged_dot` is this operation. For a CPU or an NVIDIA GPU, however, it compiles to a masked
matmul of every row with all G matrices, which takes G times the FLOPs and reads every matrix.
"""

import jax
import jax.numpy as jnp

from nlg_jax.ops import platform
from nlg_jax.ops.precision import get_precision, matmul


def grouped_matmul(rows: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix.

    Args:
        rows: [M, I], sorted by group.
        weights: [G, I, O].
        group_sizes: Int32 [G], which sum to M.

    Returns:
        [M, O], in the dtype of `rows`.
    """
    if platform.is_cpu() or platform.get_cuda_compute_capability():
        return _multiply_tiles(rows, weights, group_sizes)
    return jax.lax.ragged_dot(rows, weights, group_sizes, precision=get_precision(rows, weights))


@jax.checkpoint  # Otherwise the backward pass would keep the gathered matrices of every layer.
def _multiply_tiles(rows: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Pads each group to whole tiles of rows, and multiplies each tile by its group's matrix.

    A tile has the mean size of a group, so padding at most doubles the FLOPs.
    """
    num_rows, num_groups = len(rows), len(weights)
    tile_size = max(1, num_rows // num_groups)
    num_tiles = (num_rows + num_groups * (tile_size - 1)) // tile_size  # An upper bound.
    tile_counts = -(-group_sizes // tile_size)
    padding = tile_counts * tile_size - group_sizes
    row_offsets = jnp.cumsum(padding) - padding  # [G], the padding rows before each group.
    indices = jnp.arange(num_rows) + row_offsets[_list_group_ids(group_sizes, num_rows)]

    padded = jnp.zeros((num_tiles * tile_size, rows.shape[1]), rows.dtype)
    tiles = padded.at[indices].set(rows, unique_indices=True).reshape(num_tiles, tile_size, -1)
    outputs = matmul(tiles, weights[_list_group_ids(tile_counts, num_tiles)])
    return jax.lax.collapse(outputs, 0, 2)[indices]


def _list_group_ids(sizes: jax.Array, length: int) -> jax.Array:
    """Returns [length], with each group's id repeated `sizes` [G] times, and then the last id."""
    return (jnp.arange(length)[:, None] >= jnp.cumsum(sizes)[:-1]).sum(axis=1)
