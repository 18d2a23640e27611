"""Batched indexing and padding for arrays and pytrees."""

import jax
import jax.numpy as jnp


def tree_take[Tree](tree: Tree, indices: jax.Array, *, axis: int) -> Tree:
    """Gathers along `axis` of every leaf. The axes before `axis` are batch axes.

    Args:
        tree: A pytree whose leaves share their first `axis` dimensions with `indices`.
        indices: Indices into `axis`, for each element of the batch axes.
        axis: The axis to index.

    Returns:
        The gathered pytree. For leaves [B, W, ...] and `axis=1`, indices [B] give leaves [B, ...],
        and indices [B, K] give leaves [B, K, ...].
    """

    def gather(tree: Tree, indices: jax.Array) -> Tree:
        return jax.tree.map(lambda leaf: leaf[indices], tree)

    batched_gather = gather
    for _ in range(axis):
        batched_gather = jax.vmap(batched_gather)
    return batched_gather(tree, indices)


def tree_where[Tree](condition: jax.Array, on_true: Tree, on_false: Tree) -> Tree:
    """Applies `jnp.where` to every leaf, broadcasting `condition` over the trailing axes.

    Args:
        condition: A boolean array whose shape is a prefix of every leaf's shape.
        on_true: The pytree to select where `condition` is true.
        on_false: A pytree of the same structure, to select elsewhere.

    Returns:
        A pytree of the same structure.
    """

    def select(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        mask = jnp.expand_dims(condition, range(condition.ndim, true_leaf.ndim))
        return jnp.where(mask, true_leaf, false_leaf)

    return jax.tree.map(select, on_true, on_false)


def pad_axis(array: jax.Array, size: int, *, axis: int) -> jax.Array:
    """Right-pads `axis` of `array` with zeros to the length `size`."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, padding)


def round_up(number: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `number`."""
    return -(-number // multiple) * multiple
