"""Chunked prefill: encodes prompts a chunk at a time, and stops after the longest of them.

Padding then costs almost nothing, so one compiled function handles all prompt lengths, and the
activations of a long prompt take no more memory than those of one chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.cache.attention_context import SequenceContext
from nlg_jax.cache.kv_cache import KVCache, LayerSpec
from nlg_jax.core.arrays import round_up
from nlg_jax.core.model import Prompt
from nlg_jax.ops.attention.inputs import AttentionMetadata
from nlg_jax.ops.platform import get_platform_defaults
from nlg_jax.runtime.mesh import all_reduce_max

# Maps tokens [B, T], their positions [T] and each layer's context to a pytree of outputs
# [B, T, ...] and the extended contexts.
ForwardFunction = Callable[[jax.Array, jax.Array, Sequence[Any]], tuple[Any, list[Any]]]

CHUNK_ALIGNMENT = 32


def get_prefill_chunk_size(batch_size: int) -> int:
    """Returns the number of prompt positions that one forward pass encodes."""
    tokens_per_row = get_platform_defaults().prefill_tokens_per_pass // batch_size
    return round_up(max(1, tokens_per_row), CHUNK_ALIGNMENT)


def prefill_cache(
    layers: Sequence[LayerSpec],
    forward: ForwardFunction,
    prompt: Prompt,
    *,
    width: int,
    capacity: int,
) -> tuple[Any, KVCache]:
    """Encodes prompts into a new cache. Padding follows a prompt, so the causal mask hides it.

    Args:
        layers: The sizes of each layer's keys and values.
        forward: The model's forward pass.
        prompt: Right-padded tokens [B, P].
        width: W, the number of hypotheses in a row.
        capacity: The maximum number of new tokens of a hypothesis.

    Returns:
        The outputs [B, P, ...] of `forward`, and the cache.
    """
    batch_size, padded_length = prompt.tokens.shape
    chunk_size = get_prefill_chunk_size(batch_size)
    if padded_length <= 2 * chunk_size:  # A loop takes longer to compile, and saves little here.
        chunk_size = padded_length
    num_chunks = -(-padded_length // chunk_size)
    sizes = {"num_chunks": num_chunks, "chunk_size": chunk_size}
    cache = KVCache.allocate(layers, prompt.length, **sizes, width=width, capacity=capacity)

    def encode_first_chunk() -> tuple[Any, list[Any]]:
        contexts = [SequenceContext(AttentionMetadata(is_causal=True))] * len(layers)
        return forward(prompt.tokens[:, :chunk_size], jnp.arange(chunk_size), contexts)

    if num_chunks == 1:
        outputs, contexts = encode_first_chunk()
        return outputs, cache.store_prompt([context.new for context in contexts])

    def encode_chunk(index: jax.Array, carry: tuple[Any, KVCache]) -> tuple[Any, KVCache]:
        outputs, cache = carry
        start = index * chunk_size
        positions = jnp.minimum(start + jnp.arange(chunk_size), padded_length - 1)
        contexts = cache.get_prefill_contexts(index, chunk_size)
        chunk_outputs, contexts = forward(prompt.tokens[:, positions], positions, contexts)
        outputs = jax.tree.map(
            lambda array, chunk: jax.lax.dynamic_update_slice_in_dim(array, chunk, start, axis=1),
            outputs,
            chunk_outputs,
        )
        return outputs, cache.store_prefill_chunk(contexts)

    outputs = jax.tree.map(
        lambda chunk: jnp.zeros((batch_size, num_chunks * chunk_size, chunk.shape[2]), chunk.dtype),
        jax.eval_shape(encode_first_chunk)[0],
    )
    num_filled_chunks = all_reduce_max(-(-prompt.length.max() // chunk_size))
    outputs, cache = jax.lax.fori_loop(0, num_filled_chunks, encode_chunk, (outputs, cache))
    return jax.tree.map(lambda array: array[:, :padded_length], outputs), cache
