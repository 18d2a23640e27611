"""The `xla` backend: batched matmuls in plain JAX, on any platform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.core.arrays import round_up
from nlg_jax.ops.attention.inputs import AttentionMetadata, AttentionOptions, KeyValue
from nlg_jax.ops.attention.online_softmax import MIN_LOGIT, OnlineSoftmaxState, add_block
from nlg_jax.ops.precision import einsum
from nlg_jax.ops.soft_cap import apply_soft_cap
from nlg_jax.runtime.mesh import all_reduce_max

# A GPU waits for the host at each iteration of the loop over blocks, so blocks are large and few.
MIN_BLOCK_SIZE = 512
MAX_BLOCKS = 8
BLOCK_ALIGNMENT = 16


def attend(
    query: jax.Array, key_value: KeyValue, metadata: AttentionMetadata, options: AttentionOptions
) -> jax.Array:
    """Attends from `query` [B, Q, H, D], and skips the blocks past the longest of `kv_lengths`."""
    batch_size, num_queries, num_heads, head_dim = query.shape
    _, num_keys, num_kv_heads, _ = key_value.keys.shape
    grouped = query.reshape(batch_size, num_queries, num_kv_heads, -1, head_dim)
    offsets = metadata.get_relative_positions(num_queries, num_keys)
    mask = metadata.get_mask(num_queries, num_keys, options.window)
    lengths = metadata.kv_lengths
    block_size = num_keys
    if lengths is not None:
        is_filled = jnp.arange(num_keys) < lengths[:, None, None]
        mask = is_filled if mask is None else mask & is_filled
        num_blocks = min(MAX_BLOCKS, num_keys // MIN_BLOCK_SIZE)
        if num_blocks > 2:
            block_size = round_up(-(-num_keys // num_blocks), BLOCK_ALIGNMENT)

    def update(index: jax.Array | int, state: OnlineSoftmaxState | None) -> OnlineSoftmaxState:
        # The last block may overlap the one before it.
        start = jnp.minimum(index * block_size, num_keys - block_size)

        def get_block(array: jax.Array, axis: int) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(array, start, block_size, axis)

        def sum_values(weights: jax.Array) -> jax.Array:
            weights = options.apply_dropout(weights) if options.apply_dropout else weights
            operands = weights.astype(query.dtype), get_block(key_value.values, 1)
            return einsum("bkgqs,bskd->bkgqd", *operands, preferred_element_type=jnp.float32)

        keys = get_block(key_value.keys, 1)
        logits = einsum("bqkgd,bskd->bkgqs", grouped, keys, preferred_element_type=jnp.float32)
        logits = apply_soft_cap(logits * options.scale, options.soft_cap)
        if options.get_bias is not None:
            bias = options.get_bias(get_block(offsets, 2))
            logits += bias.reshape(len(bias), *logits.shape[1:])
        block_mask: Any = None if mask is None else get_block(mask, 2)[:, None, None]
        if block_size < num_keys:
            block_mask &= start + jnp.arange(block_size) >= index * block_size
        return add_block(state, logits, block_mask, sum_values)

    if lengths is None or block_size == num_keys:
        state = update(0, None)
    else:
        state = _loop_over_blocks(update, -(-lengths.max() // block_size))
    return state.normalize().reshape(batch_size, num_heads, num_queries, head_dim).swapaxes(1, 2)


def _loop_over_blocks(
    update: Callable[[jax.Array, OnlineSoftmaxState | None], OnlineSoftmaxState],
    num_blocks: jax.Array,
) -> OnlineSoftmaxState:
    """Applies `update(block_index, state)` to the first `num_blocks` blocks.

    A fully masked block changes no bit of the state, so a row's result does not depend on how many
    blocks the other rows of its batch need.
    """
    shapes = jax.eval_shape(update, 0, None)
    max_logit, sum_exp, weighted_values = (jnp.zeros(leaf.shape, leaf.dtype) for leaf in shapes)
    state = OnlineSoftmaxState(max_logit + MIN_LOGIT, sum_exp, weighted_values)
    return jax.lax.fori_loop(0, all_reduce_max(num_blocks), update, state)
