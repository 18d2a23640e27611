"""An attention kernel that reads only the visible keys of a KV cache, in place.

Each query first lists the indices of its visible keys. Unfilled entries and those of other beams
thus cost nothing, and a result does not depend on where in the buffer its keys are.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from nlg_jax.ops.cpu_kernels.builder import (
    FLOAT,
    INT32,
    INT64,
    Buffer,
    KernelBuilder,
    Value,
    Variable,
)
from nlg_jax.ops.cpu_kernels.ffi import call_kernel

BLOCK_SIZE = 8  # The keys that are processed together, one for each lane of their logits.
MASK_WORD_BYTES = 8
QUERIES_PER_TASK = 32
MIN_TASKS = 16
FLOATS_PER_CACHE_LINE = 16


def run_attention_kernel(
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    *bias: jax.Array,
    soft_cap: float | None = None,
) -> jax.Array:
    """Computes softmax(QKᵀ + bias)V over the visible keys. A query without any gives 0.

    Args:
        query: Float32 [B, Q, H, D], already scaled.
        keys: [B, S, KV heads, D].
        values: As `keys`.
        mask: [B, Q, S], true at the visible keys.
        *bias: Optionally, float32 [B, H, Q, S].
        soft_cap: The soft cap of QKᵀ, or None. Each value compiles its own kernel.

    Returns:
        Float32 [B, Q, H, D].
    """
    batch_size, num_queries, num_heads, head_dim = query.shape
    mask = jnp.pad(mask, ((0, 0), (0, 0), (0, -mask.shape[2] % MASK_WORD_BYTES)))
    num_query_blocks = -(-num_queries // QUERIES_PER_TASK)
    # In a decode step, a task reads all heads of a key, which are contiguous. With many queries or
    # few rows, it takes fewer heads, whose keys stay in the CPU's cache from one query to the next.
    num_head_blocks = min(keys.shape[2], max(num_queries, -(-MIN_TASKS // batch_size)))
    heads_per_task = -(-keys.shape[2] // num_head_blocks) * (num_heads // keys.shape[2])
    grid = [batch_size, -(-num_heads // heads_per_task), num_query_blocks]
    operands = (jnp.int32(heads_per_task), query, keys, values, mask, *bias)
    return call_kernel(AttentionKernel(head_dim, soft_cap), grid, query.shape, *operands)


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    """Attends from a block of the queries of one row, for a block of heads."""

    head_dim: int
    soft_cap: float | None

    def emit(self, builder: KernelBuilder, task: Sequence[Value], *buffers: Buffer) -> None:
        head_block_size, query, keys, values, mask, *bias, output = buffers
        row, head_block, query_block = task
        _, num_queries, num_heads, _ = query.shape
        num_keys, mask_length = keys.shape[1], mask.shape[2]
        heads_per_task = head_block_size.load().cast("sext", INT64)
        first_head = head_block * heads_per_task
        last_head = builder.minimum(first_head + heads_per_task, num_heads)
        first_query = query_block * QUERIES_PER_TASK
        last_query = builder.minimum(first_query + QUERIES_PER_TASK, num_queries)
        scratch_length = mask_length + 2 * BLOCK_SIZE

        def get_scores(head: Value) -> Buffer:
            return scores + (head - first_head) * scratch_length

        def iterate_blocks(
            cache: Buffer, count: Value
        ) -> Iterator[tuple[Value, Value, list[Buffer]]]:
            """Yields each block of visible keys and each head, with the block's vectors [D]."""
            num_kv_heads = cache.shape[2]
            for block in builder.range(0, count, BLOCK_SIZE):
                entries = [row * num_keys + indices.load(block + i) for i in range(2 * BLOCK_SIZE)]
                for head in builder.range(first_head, last_head):
                    start = cache + head * num_kv_heads // num_heads * self.head_dim
                    vectors = [start + entry * num_kv_heads * self.head_dim for entry in entries]
                    for next_vector in vectors[BLOCK_SIZE:]:
                        for offset in range(0, self.head_dim, FLOATS_PER_CACHE_LINE):
                            next_vector.prefetch(offset)
                    yield block, head, vectors[:BLOCK_SIZE]

        with (
            builder.allocate_on_heap(INT64, scratch_length) as indices,
            builder.allocate_on_heap(FLOAT, heads_per_task * scratch_length) as scores,
        ):
            for query_index in builder.range(first_query, last_query):
                position = row * num_queries + query_index
                query_heads = query + position * num_heads * self.head_dim
                output_heads = output + position * num_heads * self.head_dim
                mask_row = mask + position * mask_length
                count = _list_visible_keys(builder, mask_row, mask_length, indices)

                for block, head, vectors in iterate_blocks(keys, count):
                    logits = self._compute_logits(
                        builder, query_heads + head * self.head_dim, vectors
                    )
                    if self.soft_cap is not None:
                        logits = _apply_soft_cap(builder, logits, self.soft_cap)
                    get_scores(head).store(block, logits)
                for head in builder.range(first_head, last_head):
                    if bias:
                        bias_row = (row * num_heads + head) * num_queries + query_index
                        _add_bias(
                            builder, get_scores(head), bias[0] + bias_row * num_keys, indices, count
                        )
                    _apply_softmax(builder, get_scores(head), count)
                    output_heads.store(head * self.head_dim, builder.full(self.head_dim, 0))
                for block, head, vectors in iterate_blocks(values, count):
                    total = output_heads + head * self.head_dim
                    self._add_weighted_values(builder, total, get_scores(head) + block, vectors)

    @property
    def _lanes(self) -> int:
        return math.gcd(self.head_dim, BLOCK_SIZE)

    def _compute_logits(self, builder: KernelBuilder, query: Buffer, keys: list[Buffer]) -> Value:
        """Returns a vector of the dot products of `query` [D] with each of `keys`."""
        sums = [builder.full(self._lanes, 0)] * len(keys)
        for offset in range(0, self.head_dim, self._lanes):
            query_part = query.load(offset, self._lanes)
            sums = [
                builder.multiply_add(key.load(offset, self._lanes), query_part, total)
                for key, total in zip(keys, sums, strict=True)
            ]
        return _sum_lanes(sums)

    def _add_weighted_values(
        self, builder: KernelBuilder, output: Buffer, weights: Buffer, values: list[Buffer]
    ) -> None:
        """Adds Σ `weights[i]` · `values[i]` to `output` [D]."""
        factors = [weights.load(index) for index in range(len(values))]
        for offset in range(0, self.head_dim, self._lanes):
            total = output.load(offset, self._lanes)
            for value, factor in zip(values, factors, strict=True):
                total = builder.multiply_add(value.load(offset, self._lanes), factor, total)
            output.store(offset, total)


def _add_bias(
    builder: KernelBuilder, logits: Buffer, bias: Buffer, indices: Buffer, count: Value
) -> None:
    for entry in builder.range(0, count):
        logits.store(entry, logits.load(entry) + bias.load(indices.load(entry)))


def _apply_soft_cap(builder: KernelBuilder, logits: Value, cap: float) -> Value:
    """Returns cap · tanh(x / cap), from tanh |z| = (1 − e) / (1 + e) with e = exp(−2|z|)."""
    signs = builder.where(logits < 0.0, logits.match(-1.0), 1.0)
    decay = _compute_exp(builder, logits * signs * (-2 / cap))
    return signs * float(cap) * (logits.match(1.0) - decay) / (decay + 1.0)


def _list_visible_keys(builder: KernelBuilder, mask: Buffer, size: Value, indices: Buffer) -> Value:
    """Stores the indices at which `mask` is true, and returns their number.

    Two more blocks repeat the last index, so that a partial block reads no hidden key.
    """
    count = Variable(builder.to_index(0))
    for start in builder.range(0, size, MASK_WORD_BYTES):
        word = Buffer((mask + start).pointer, INT64).load()
        with builder.when(word.compare("!=", 0)):
            for offset in range(MASK_WORD_BYTES):
                indices.store(count.value, start + offset)
                count.value += mask.load(start + offset).cast("zext", INT64)
    with builder.when(count.value.compare(">", 0)):
        last_index = indices.load(count.value - 1)
        indices.store(count.value, last_index.broadcast(2 * BLOCK_SIZE))
    return count.value


def _sum_lanes(vectors: Sequence[Value]) -> Value:
    """Returns a vector whose lane i is the sum of `vectors[i]`, by pairwise additions."""
    while len(vectors) > 1:
        lanes = vectors[0].lanes or 0
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(right, range(2 * lanes)) for left, right in pairs]
        if len(vectors) * 2 * lanes > BLOCK_SIZE:
            even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
            vectors = [pair.shuffle(pair, even) + pair.shuffle(pair, odd) for pair in vectors]
    return vectors[0]


def _apply_softmax(builder: KernelBuilder, scores: Buffer, count: Value) -> None:
    """Replaces `count` logits by their softmax, and the rest of the last block by 0."""
    scores.store(count, builder.full(BLOCK_SIZE, -math.inf))
    max_logits = Variable(builder.full(BLOCK_SIZE, -math.inf))
    for block in builder.range(0, count, BLOCK_SIZE):
        max_logits.value = builder.maximum(scores.load(block, BLOCK_SIZE), max_logits.value)
    max_logit = builder.max(max_logits.value)

    sums = Variable(builder.full(BLOCK_SIZE, 0))
    for block in builder.range(0, count, BLOCK_SIZE):
        weights = _compute_exp(builder, scores.load(block, BLOCK_SIZE) - max_logit)
        scores.store(block, weights)
        sums.value += weights
    scale = builder.full(BLOCK_SIZE, 1) / builder.sum(sums.value)
    for block in builder.range(0, count, BLOCK_SIZE):
        scores.store(block, scores.load(block, BLOCK_SIZE) * scale)


def _compute_exp(builder: KernelBuilder, logits: Value) -> Value:
    """Returns exp(x) for x ≤ 0, as 2ⁿ · exp(r) with |r| ≤ ln(2) / 2. NaN stays NaN."""
    min_logit = -87.0  # Smaller results are subnormal, and become 0.
    # Adding this rounds to an integer n, and leaves the biased exponent n + 127 in the low bits.
    rounding_offset = 1.5 * 2**23 + 127
    shifted = builder.multiply_add(logits, 1 / math.log(2), rounding_offset)
    exponent = shifted - rounding_offset
    log_2_high = 355 / 512  # Its product with n is exact.
    remainder = builder.multiply_add(exponent, -log_2_high, logits)
    remainder = builder.multiply_add(exponent, log_2_high - math.log(2), remainder)
    series = logits.match(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = builder.multiply_add(series, remainder, 1 / math.factorial(order))
    power_of_two = (shifted.cast("bitcast", INT32) << 23).cast("bitcast", FLOAT)
    return builder.where(logits < min_logit, logits.match(0), series * power_of_two)
