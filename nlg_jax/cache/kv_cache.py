"""The KV cache: one append-only buffer for each row and layer.

A row's buffer holds its prompt, then the W tokens of each decode step side by side. New token t of
the hypothesis in slot w has the index `prompt_length + t · W + w`, and never moves. Every
hypothesis attends to the whole buffer under its own visibility mask, so beam search reorders only
the masks. The bytes read equal those of W separate caches, with the prompt read once.

A layer with a sliding window has a ring buffer of R entries, which stores index i at i mod R.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nlg_jax.cache.attention_context import CacheContext, write_entries
from nlg_jax.core.arrays import round_up, tree_take
from nlg_jax.core.errors import InputError
from nlg_jax.ops.attention.inputs import AttentionMetadata, KeyValue
from nlg_jax.runtime.mesh import shard_axis

HEAD_AXIS = 2
BUFFER_ALIGNMENT = 16
# A ring buffer extends beyond its window by the draft tokens or candidates of one forward pass.
MAX_LOOKAHEAD_TOKENS = 128


class LayerSpec(NamedTuple):
    """The sizes of one layer's keys and values."""

    num_kv_heads: int
    head_dim: int
    dtype: np.dtype
    window: int | None


class KVCache(NamedTuple):
    """The keys and values of W hypotheses in each of B rows, for all layers.

    Each layer has separate buffers, which XLA then updates in place.
    """

    prompt_length: jax.Array  # [B]
    generated_length: jax.Array  # [B]
    buffers: list[KeyValue]  # [B, S, KV heads, D], where a ring buffer has a smaller S.
    # [B, W, S], true at the indices that each hypothesis sees. It is unused if W is 1.
    visibility: jax.Array

    @classmethod
    def allocate(
        cls,
        layers: Sequence[LayerSpec],
        prompt_length: jax.Array,
        *,
        num_chunks: int,
        chunk_size: int,
        width: int,
        capacity: int,
    ) -> KVCache:
        """Creates an empty cache.

        Args:
            layers: The sizes of each layer.
            prompt_length: [B].
            num_chunks: The number of prefill chunks in the padded prompt.
            chunk_size: The number of tokens in each prefill chunk.
            width: W, the number of hypotheses in a row.
            capacity: The maximum number of new tokens of a hypothesis.

        Returns:
            A cache of zeros, in which every hypothesis sees its prompt.
        """
        batch_size = len(prompt_length)
        full_length = round_up(num_chunks * chunk_size + width * capacity, BUFFER_ALIGNMENT)
        lookahead = max(MAX_LOOKAHEAD_TOKENS, 2 * width, chunk_size if num_chunks > 1 else 0)

        def allocate_array(layer: LayerSpec) -> jax.Array:
            length = full_length
            if layer.window is not None:
                length = min(length, round_up(width * layer.window + lookahead, BUFFER_ALIGNMENT))
            shape = (batch_size, length, layer.num_kv_heads, layer.head_dim)
            return shard_axis(jnp.zeros(shape, layer.dtype), HEAD_AXIS)

        is_prompt = jnp.arange(full_length) < prompt_length[:, None, None]
        return cls(
            prompt_length=prompt_length,
            generated_length=jnp.zeros(batch_size, jnp.int32),
            buffers=[KeyValue(allocate_array(layer), allocate_array(layer)) for layer in layers],
            visibility=jnp.broadcast_to(is_prompt, (batch_size, width, full_length)),
        )

    def get_prefill_contexts(self, index: jax.Array, chunk_size: int) -> list[CacheContext]:
        """Returns each layer's context for prompt chunk `index`, after the earlier chunks."""
        positions = index * chunk_size + jnp.arange(chunk_size)
        end = jnp.minimum(positions[-1] + 1, self.prompt_length)

        def get_context(buffer: KeyValue) -> CacheContext:
            offsets = self._get_stored_indices(buffer, end)[:, None] - positions[:, None]
            metadata = AttentionMetadata(
                mask=offsets <= 0,
                kv_lengths=jnp.minimum(end, buffer.keys.shape[1]),
                relative_positions=offsets,
            )
            return CacheContext(buffer, metadata, self._get_prompt_write_indices(buffer, positions))

        return list(map(get_context, self.buffers))

    def store_prefill_chunk(self, contexts: Sequence[CacheContext]) -> KVCache:
        """Stores the keys and values of the extended `get_prefill_contexts`."""
        return self._replace(buffers=[context.key_value for context in contexts])

    def store_prompt(self, key_values: Sequence[KeyValue]) -> KVCache:
        """Stores each layer's [B, 1, P, KV heads, D], for prompts that are a single chunk."""
        positions = jnp.arange(key_values[0].keys.shape[2])
        buffers = [
            write_entries(buffer, new, self._get_prompt_write_indices(buffer, positions))
            for buffer, new in zip(self.buffers, key_values, strict=True)
        ]
        return self._replace(buffers=buffers)

    @property
    def position(self) -> jax.Array:
        """[B], the position of the next token."""
        return self.prompt_length + self.generated_length

    def get_contexts(self, depths: np.ndarray) -> list[CacheContext]:
        """Returns each layer's context for K new tokens of every hypothesis.

        Args:
            depths: [K]. Token k follows the first `depths[k]` new tokens. Depths 0, 1, 2 are a
                sequence, and depths 0, 0, 0 are candidates that do not see each other.

        Raises:
            InputError: If K exceeds the lookahead of a ring buffer.
        """
        width = self.visibility.shape[1]
        count = len(depths)
        start = self._get_next_index()
        end = start + width * count
        new_indices = self._get_new_indices(count)
        if count * width > max(MAX_LOOKAHEAD_TOKENS, 2 * width) and self._has_ring_buffer():
            raise InputError(
                f"A sliding-window cache takes at most {MAX_LOOKAHEAD_TOKENS} candidates in one "
                f"step, not {count}. Lower k."
            )

        def get_context(buffer: KeyValue) -> CacheContext:
            length = buffer.keys.shape[1]
            indices = self._get_stored_indices(buffer, end)
            # The arrays below broadcast to [B, W, K, S].
            key_indices = indices[:, None, None]
            prompt_length = self.prompt_length[:, None, None, None]
            query_steps = self.generated_length[:, None, None, None] + depths[:, None]
            key_steps, key_slots = jnp.divmod(key_indices - prompt_length, width)
            key_steps = jnp.where(
                key_indices < prompt_length, key_indices - prompt_length, key_steps
            )
            # Candidate k is stored at step `length + k` but has position `length`. Clamping the
            # offset to 0 gives its own key the relative position 0.
            offsets = jnp.minimum(key_steps - query_steps, 0)
            mask = (key_steps < query_steps) | (key_indices == new_indices[..., None])
            if width > 1:
                visibility = self.visibility
                if self._is_ring(buffer):
                    visibility = jnp.take_along_axis(visibility, indices[:, None], 2, mode="clip")
                is_new = key_indices >= start[:, None, None, None]
                is_query_slot = key_slots == jnp.arange(width)[:, None, None]
                mask &= jnp.where(is_new, is_query_slot, visibility[:, :, None])

            def merge_query_axes(array: jax.Array) -> jax.Array:
                return jax.lax.collapse(jnp.broadcast_to(array, (*new_indices.shape, length)), 1, 3)

            metadata = AttentionMetadata(
                mask=merge_query_axes(mask) if width * count > 1 else None,
                kv_lengths=jnp.minimum(end, length),
                relative_positions=merge_query_axes(offsets),
            )
            return CacheContext(buffer, metadata, self._get_write_indices(buffer, new_indices))

        # Layers whose buffers have the same length share their metadata.
        buffers_by_length = {buffer.keys.shape[1]: buffer for buffer in self.buffers}
        contexts = {length: get_context(buffer) for length, buffer in buffers_by_length.items()}
        return [
            contexts[buffer.keys.shape[1]]._replace(key_value=buffer) for buffer in self.buffers
        ]

    def append(self, contexts: Sequence[CacheContext], count: int) -> KVCache:
        """Stores the sequence of `count` tokens with which `contexts` were extended."""
        visibility = self.visibility
        if visibility.shape[1] > 1:
            is_new = jnp.arange(visibility.shape[2]) == self._get_new_indices(count)[..., None]
            visibility |= is_new.any(axis=2)
        return self._replace(
            generated_length=self.generated_length + count,
            buffers=[context.key_value for context in contexts],
            visibility=visibility,
        )

    def append_candidate(self, contexts: Sequence[CacheContext], choice: jax.Array) -> KVCache:
        """Stores candidate `choice` [B, W] of those with which `contexts` were extended."""
        chosen = [
            context._replace(write_indices=context.write_indices[..., :1]).extend(
                tree_take(context.new, choice[..., None], axis=2)
            )
            for context in contexts
        ]
        return self.append(chosen, 1)

    def rewind(self, count: jax.Array) -> KVCache:
        """Drops the last `count` [B] tokens. W must be 1."""
        return self._replace(generated_length=self.generated_length - count)

    def select(self, parents: jax.Array) -> KVCache:
        """Makes hypothesis w of row b continue hypothesis `parents[b, w]`."""
        return self._replace(visibility=tree_take(self.visibility, parents, axis=1))

    def _is_ring(self, buffer: KeyValue) -> bool:
        return buffer.keys.shape[1] < self.visibility.shape[2]

    def _has_ring_buffer(self) -> bool:
        return any(map(self._is_ring, self.buffers))

    def _get_next_index(self) -> jax.Array:
        """[B], the first free index."""
        return self.prompt_length + self.visibility.shape[1] * self.generated_length

    def _get_new_indices(self, count: int) -> jax.Array:
        """[B, W, K], the indices of the next `count` tokens of each hypothesis."""
        width = self.visibility.shape[1]
        offsets = np.arange(count * width, dtype=np.int32).reshape(count, width).T
        return self._get_next_index()[:, None, None] + offsets

    def _get_stored_indices(self, buffer: KeyValue, end: jax.Array) -> jax.Array:
        """[B or 1, S], the index that each entry of `buffer` holds once `end` [B] are written."""
        length = buffer.keys.shape[1]
        entries = jnp.arange(length)[None]
        if not self._is_ring(buffer):
            return entries
        return entries + jnp.maximum(end[:, None] - 1 - entries, 0) // length * length

    def _get_write_indices(self, buffer: KeyValue, indices: jax.Array) -> jax.Array:
        return indices % buffer.keys.shape[1] if self._is_ring(buffer) else indices

    def _get_prompt_write_indices(self, buffer: KeyValue, positions: jax.Array) -> jax.Array:
        """[B, 1, T] for `positions` [T]. Drops padding, and what a ring buffer would overwrite."""
        length, prompt_length = buffer.keys.shape[1], self.prompt_length[:, None, None]
        end = jnp.minimum(positions[-1] + 1, prompt_length)
        is_kept = (positions < end) & (positions >= end - length)
        return jnp.where(is_kept, self._get_write_indices(buffer, positions), length + positions)
