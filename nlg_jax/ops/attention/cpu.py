"""The `cpu` backend: a compiled kernel for a KV cache, and head-major matmuls for a sequence."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from nlg_jax.ops.attention import xla
from nlg_jax.ops.attention.inputs import AttentionMetadata, AttentionOptions, KeyValue
from nlg_jax.ops.attention.online_softmax import add_block
from nlg_jax.ops.cpu_kernels.attention import run_attention_kernel
from nlg_jax.ops.cpu_kernels.primitive import define_primitive, supports_operands
from nlg_jax.ops.matmul import project
from nlg_jax.ops.precision import matmul
from nlg_jax.ops.soft_cap import apply_soft_cap


def attend(
    query: jax.Array, key_value: KeyValue, metadata: AttentionMetadata, options: AttentionOptions
) -> jax.Array:
    """Attends from `query` [B, Q, H, D]. See `attention` for the other arguments."""
    is_cached = metadata.kv_lengths is not None
    if is_cached and (options.apply_dropout or not supports_operands(query, *key_value)):
        return xla.attend(query, key_value, metadata, options)
    batch_size, num_queries, num_heads, _ = query.shape
    num_keys = key_value.keys.shape[1]
    mask = metadata.get_mask(num_queries, num_keys, options.window)
    bias = None
    if options.get_bias is not None:
        bias = options.get_bias(metadata.get_relative_positions(num_queries, num_keys))
    if metadata.kv_lengths is None:
        return _attend_to_sequence(query, key_value, mask, bias, options)

    is_filled = jnp.arange(num_keys) < metadata.kv_lengths[:, None, None]
    mask = is_filled if mask is None else mask & is_filled
    operands = [*key_value, jnp.broadcast_to(mask, (batch_size, num_queries, num_keys))]
    if bias is not None:
        bias_shape = (batch_size, num_heads, num_queries, num_keys)
        operands.append(jnp.broadcast_to(bias, bias_shape).astype(jnp.float32))
    scaled_query = options.scale * query.astype(jnp.float32)
    return _cpu_attention.bind(scaled_query, *operands, soft_cap=options.soft_cap)


def _attend_to_sequence(
    query: jax.Array,
    key_value: KeyValue,
    mask: jax.Array | None,
    bias: jax.Array | None,
    options: AttentionOptions,
) -> jax.Array:
    """Attention without a cache. Its gradient takes half the time of the `xla` backend's."""
    keys, values = (array.swapaxes(1, 2)[:, None] for array in key_value)

    def sum_values(weights: jax.Array) -> jax.Array:
        weights = options.apply_dropout(weights) if options.apply_dropout else weights
        return compute_weighted_values(weights.astype(query.dtype), values)

    logits = options.scale * compute_logits(query.swapaxes(1, 2)[:, None], keys)
    logits = apply_soft_cap(logits, options.soft_cap)
    if bias is not None:
        logits += bias[:, None]
    state = add_block(None, logits, None if mask is None else mask[:, None, None], sum_values)
    return state.normalize()[:, 0].swapaxes(1, 2)


def _attend_in_xla(
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    *bias: jax.Array,
    soft_cap: float | None,
) -> jax.Array:
    """The equivalent of `run_attention_kernel`, where that cannot run."""
    options = AttentionOptions(
        scale=1.0, soft_cap=soft_cap, get_bias=(lambda offsets: bias[0]) if bias else None
    )
    return xla.attend(query, KeyValue(keys, values), AttentionMetadata(mask=mask), options)


def _get_output_shape(
    query: Sequence[int],
    keys: Sequence[int],
    values: Sequence[int],
    *others: Sequence[int],
    **params: object,
) -> Sequence[int]:
    if keys != values or (keys[0], keys[3]) != (query[0], query[3]) or query[2] % keys[2]:
        raise TypeError(f"Queries {query} cannot attend to keys {keys} and values {values}.")
    return query


_cpu_attention = define_primitive(
    "cpu_attention",
    run_kernel=run_attention_kernel,
    reference=_attend_in_xla,
    get_output_shape=_get_output_shape,
)


def compute_logits(query: jax.Array, keys: jax.Array) -> jax.Array:
    """Computes unscaled attention logits in the head-major layout.

    Args:
        query: [B, W, H, T, D].
        keys: [B, 1, KV heads, S, D], shared by the hypotheses of a row.

    Returns:
        Float32 [B, W, H, T, S].
    """
    return _matmul_per_head(lambda rows, keys: project(rows, keys, jnp.float32), query, keys)


def compute_weighted_values(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Computes the weighted sums of values in the head-major layout.

    Args:
        weights: [B, W, H, T, S].
        values: [B, 1, KV heads, S, D].

    Returns:
        Float32 [B, W, H, T, D].
    """
    return _matmul_per_head(
        lambda rows, values: matmul(rows, values, preferred_element_type=jnp.float32),
        weights,
        values,
    )


def _matmul_per_head(
    multiply: Callable[[jax.Array, jax.Array], jax.Array], rows: jax.Array, buffer: jax.Array
) -> jax.Array:
    """Stacks the hypotheses and heads that share a part of `buffer`, so that it is read once."""
    batch_size, width, num_heads, length, _ = rows.shape
    _, buffer_width, num_kv_heads, *_ = buffer.shape
    group_shape = (batch_size, buffer_width, width // buffer_width, num_kv_heads)
    grouped = rows.reshape(*group_shape, -1, rows.shape[-1]).swapaxes(2, 3)
    result = jax.vmap(jax.vmap(jax.vmap(multiply)))(jax.lax.collapse(grouped, 3, 5), buffer)
    result = result.reshape(*grouped.shape[:-1], -1).swapaxes(2, 3)
    return result.reshape(batch_size, width, num_heads, length, -1)
