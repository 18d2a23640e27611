"""Exact top-k, top-p and related selections from a vocabulary, without sorting it.

Sorting 50,000 scores costs more than a decode step. A threshold is found instead by searching the
bits of its float32 representation, as in T5X's `binary_search`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from nlg_jax.ops.logsumexp import online_logsumexp

BLOCK_SIZE = 256
SHORTLIST_BLOCK_SIZE = 32
CPU_PARTIAL_SUMS = 16
# Each pass over the vocabulary tests 2^5 − 1 thresholds, so 7 passes find all 32 bits.
ACCELERATOR_BITS_PER_PASS = 5

WeightFunction = Callable[..., jax.Array]


def split_into_blocks(values: jax.Array, fill_value: float) -> jax.Array:
    """Pads `values` [..., V] with `fill_value`, and reshapes them to [..., blocks, BLOCK_SIZE]."""
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK_SIZE)]
    padded = jnp.pad(values, padding, constant_values=fill_value)
    return padded.reshape(*values.shape[:-1], -1, BLOCK_SIZE)


def get_block_log_masses(scores: jax.Array) -> jax.Array:
    """Returns log Σ exp [..., blocks] of each block of `scores` [..., V], up to a row constant."""
    blocks = split_into_blocks(scores, -jnp.inf)
    return jax.lax.platform_dependent(
        cpu=lambda: jnp.log(jnp.exp(blocks - scores.max(axis=-1)[..., None, None]).sum(axis=-1)),
        default=lambda: online_logsumexp(blocks),
    )


def has_nan_or_inf(scores: jax.Array) -> jax.Array:
    """Returns a mask [...], true where `scores` [..., V] contain NaN or +inf."""
    # On a CPU a sum is several times faster than `any`. With +inf in it, it is +inf or NaN.
    return ~(scores.sum(axis=-1) < jnp.inf)


def has_softmax(scores: jax.Array) -> jax.Array:
    """Returns a mask [...], true where the softmax of `scores` [..., V] is defined."""
    # On an accelerator this shares its one pass with sampling, and a maximum propagates NaN.
    return jax.lax.platform_dependent(
        cpu=lambda: ~has_nan_or_inf(scores) & (scores.max(axis=-1) > -jnp.inf),
        default=lambda: jnp.isfinite(get_block_log_masses(scores).max(axis=-1)),
    )


def select_top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Selects the highest scores. Lower ids win ties.

    Args:
        scores: [..., V].
        k: The number of scores to select. All are selected if V is smaller.

    Returns:
        The scores [..., k] in descending order, and their token ids [..., k].
    """
    k = min(k, scores.shape[-1])
    direct = functools.partial(_top_k, k=k)
    if scores.shape[-1] < 8 * k * SHORTLIST_BLOCK_SIZE:
        return direct(scores)
    shortlisted = functools.partial(_top_k_of_best_blocks, k=k)
    return jax.lax.platform_dependent(scores, cpu=shortlisted, default=direct)


def _top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    # XLA matches its fast top-k as a pattern, and a slice of the result would turn it into a sort.
    # One barrier around both results would crash its compiler under shard_map.
    values, ids = jax.lax.top_k(scores, k)
    return jax.lax.optimization_barrier(values), jax.lax.optimization_barrier(ids)


def _top_k_of_best_blocks(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The k highest scores are in the k blocks with the highest maxima, which one pass finds."""
    *batch_shape, vocab_size = scores.shape
    size = SHORTLIST_BLOCK_SIZE
    window = (*[1] * len(batch_shape), size)
    padding = (*[(0, 0)] * len(batch_shape), (0, -vocab_size % size))
    maxima = jax.lax.reduce_window(scores, -jnp.inf, jax.lax.max, window, window, padding)
    block_ids = jnp.sort(_top_k(maxima, k)[1])  # So that ties still go to the lower id.
    ids = (block_ids[..., None] * size + jnp.arange(size)).reshape(*batch_shape, -1)
    shortlist = jnp.take_along_axis(scores, ids, axis=-1, fill_value=-jnp.inf)
    values, indices = _top_k(shortlist, k)
    return values, jnp.take_along_axis(ids, indices, axis=-1).astype(jnp.int32)


def mask_and_renormalize(scores: jax.Array, keep: jax.Array) -> jax.Array:
    """Returns log-probabilities [V], renormalized over the tokens in `keep` [V]."""
    return jax.nn.log_softmax(jnp.where(keep, scores, -jnp.inf))


def mask_to_nucleus(scores: jax.Array, p: jax.Array | float) -> jax.Array:
    """Applies top-p truncation (Holtzman et al., 2020, eq. 2).

    Args:
        scores: Logits [V].
        p: The minimum probability mass to keep.

    Returns:
        Log-probabilities [V], renormalized over the smallest set of tokens with mass ≥ `p`.
    """
    scores -= scores.max()
    weights = jnp.exp(scores)
    total = weights.sum()

    def renormalize(scores: jax.Array, nucleus: jax.Array, mass: jax.Array) -> jax.Array:
        # The mass is already known, which saves the two passes of a log-softmax.
        log_probs = scores - jnp.log(jnp.where(p >= 1, total, mass))
        return jnp.where(nucleus | (p >= 1), log_probs, -jnp.inf)

    def search_weights() -> jax.Array:
        return renormalize(scores, *select_smallest_set(weights, lambda weight: weight, p * total))

    def search_scores() -> jax.Array:
        # Ties are found by equality, so XLA must not recompute the scores with other rounding.
        stored = jax.lax.optimization_barrier(scores)
        return renormalize(stored, *select_smallest_set(stored, jnp.exp, p * total))

    # An accelerator recomputes the exponentials in each pass faster than it reads a second array.
    return jax.lax.platform_dependent(cpu=search_weights, default=search_scores)


def select_smallest_set(
    priority: jax.Array, get_weight: WeightFunction, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Selects the fewest tokens whose weights reach `target`, and at least one.

    Args:
        priority: Float32 [V]. Higher priorities are selected first, and lower ids win ties.
        get_weight: Maps priorities to non-negative weights, elementwise.
        target: A positive scalar.

    Returns:
        A mask [V] of the selected tokens, and their total weight.
    """
    threshold, weight_above = find_threshold(get_weight, target, priority)
    tie_weight = get_weight(threshold)
    # Two short cumulative sums find the id of the last tie that is needed.
    blocks = split_into_blocks(priority, jnp.nan)
    block_counts = jnp.sum(blocks == threshold, axis=-1, dtype=jnp.float32)
    tie_count = jnp.clip(jnp.ceil((target - weight_above) / tie_weight), 1, block_counts.sum())
    count_before = jnp.cumsum(block_counts) - block_counts
    block = jnp.sum(count_before < tie_count) - 1
    counts = count_before[block] + jnp.cumsum(blocks[block] == threshold, dtype=jnp.float32)
    last_id = block * BLOCK_SIZE + jnp.sum(counts < tie_count)
    is_selected_tie = (priority == threshold) & (jnp.arange(len(priority)) <= last_id)
    total_weight = weight_above + jnp.where(tie_count > 0, tie_count * tie_weight, 0)
    return (priority > threshold) | is_selected_tie, total_weight


def find_threshold(
    get_weight: WeightFunction, target: jax.Array, priority: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Finds the highest priority c such that the tokens at or above c weigh at least `target`.

    Args:
        get_weight: The elementwise, non-negative `get_weight(priority, *arrays)`.
        target: A positive scalar.
        priority: Float32 [V].
        *arrays: Float32 [V] each. Every pass reads them, so pass as few as possible.

    Returns:
        c, or -inf if all tokens together weigh less, and the total weight strictly above c.
    """
    # On a CPU, one row stays in the processor's cache for all 32 passes, and a batch does not.
    # Histograms are slower there too.
    return jax.lax.platform_dependent(
        target,
        priority,
        *arrays,
        cpu=jax.custom_batching.sequential_vmap(functools.partial(bisect_threshold, get_weight)),
        default=functools.partial(radix_search_threshold, get_weight),
    )


def bisect_threshold(
    get_weight: WeightFunction, target: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`find_threshold` with one bit in each pass, which needs the least arithmetic."""
    parts = [split_into_blocks(array, -jnp.inf).reshape(CPU_PARTIAL_SUMS, -1) for array in arrays]

    def sum_weights(thresholds: jax.Array) -> jax.Array:
        # Adding the parts elementwise fuses with the mask, which a plain sum does not on a CPU.
        weights = [
            jnp.where(part[0] >= thresholds[0], get_weight(*part), 0)
            for part in zip(*parts, strict=True)
        ]
        return jnp.sum(sum(weights))[None]

    return _search_bits(sum_weights, target, bits_per_pass=1)


def radix_search_threshold(
    get_weight: WeightFunction, target: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`find_threshold` with several bits in each pass, which needs the least memory traffic."""

    def add_pairwise(first: tuple[jax.Array, ...], second: tuple[jax.Array, ...]) -> tuple:
        return tuple(map(jnp.add, first, second, strict=True))

    def sum_weights(thresholds: jax.Array) -> jax.Array:
        weights = get_weight(*arrays)
        masked = tuple(jnp.where(arrays[0] >= threshold, weights, 0) for threshold in thresholds)
        # One variadic reduction is one kernel, and adds in the same order for every threshold.
        return jnp.stack(jax.lax.reduce(masked, (np.float32(0),) * len(masked), add_pairwise, (0,)))

    return _search_bits(sum_weights, target, bits_per_pass=ACCELERATOR_BITS_PER_PASS)


def _search_bits(
    sum_weights: Callable[[jax.Array], jax.Array],
    target: jax.Array,
    *,
    bits_per_pass: int,
) -> tuple[jax.Array, jax.Array]:
    """`sum_weights` gives the total weight [n] at or above each of n increasing thresholds."""
    digits = jnp.arange(1, 1 << bits_per_pass, dtype=jnp.uint32)

    def find_digit(
        index: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        code, weight_above = carry
        shift = jnp.uint32(jnp.maximum(32 - bits_per_pass * (index + 1), 0))
        thresholds = _decode_float(code + (digits << shift))
        # The codes below that of -inf decode to NaN.
        is_below_all = jnp.isnan(thresholds) & jnp.signbit(thresholds)
        totals = sum_weights(jnp.where(is_below_all, -jnp.inf, thresholds))
        is_enough = totals >= target
        # The lowest threshold that fails in any pass is the float just above the result.
        weight_above = jnp.maximum(weight_above, jnp.where(is_enough, 0, totals).max())
        return code + (is_enough.sum(dtype=jnp.uint32) << shift), weight_above

    code, weight_above = jax.lax.fori_loop(
        0, -(-32 // bits_per_pass), find_digit, (jnp.uint32(0), jnp.float32(0))
    )
    return jnp.where(code == 0, -jnp.inf, _decode_float(code)), weight_above


def _decode_float(code: jax.Array) -> jax.Array:
    """Maps uint32 to float32, preserving the order."""
    sign = jnp.uint32(1 << 31)
    return jax.lax.bitcast_convert_type(jnp.where(code >= sign, code ^ sign, ~code), "float32")
