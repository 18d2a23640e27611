"""Pads, buckets and packs token sequences, so that few array shapes need compiling."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nlg_jax.core.arrays import round_up
from nlg_jax.core.errors import TextTooLongError

MIN_BUCKET_LENGTH = 16
MAX_BUCKET_STEP = 128
TOKENS_PER_REPLICA = 1024  # The batch size, in padded tokens, of a forward pass without decoding.
MAX_MERGED_TOKEN_RATIO = 0.9  # An extra bucket must reduce the padded tokens to this fraction.


class PaddedBatch(NamedTuple):
    """A batch of right-padded sequences."""

    indices: list[int]  # The sequence in each leading row. The remaining rows are padding.
    tokens: np.ndarray  # [B, T]
    mask: np.ndarray  # [B, T], false at padding.


def check_sequence_lengths(sequences: Sequence[Sequence[int]], context_length: int | None) -> None:
    """Raises `TextTooLongError` for the first sequence that exceeds `context_length`."""
    for index, tokens in enumerate(sequences):
        if context_length is not None and len(tokens) > context_length:
            raise TextTooLongError(index, len(tokens), context_length)


def get_bucket_length(length: int, max_length: int | None) -> int:
    """Rounds a sequence length up to its bucket.

    Args:
        length: The unpadded length.
        max_length: An upper bound on the result, or None.

    Returns:
        A power of two from 16 to 256, or a multiple of 128 above that, but at most `max_length`.
    """
    next_power_of_two = 1 << (length - 1).bit_length()
    step = min(max(MIN_BUCKET_LENGTH, next_power_of_two), MAX_BUCKET_STEP)
    bucket_length = round_up(length, step)
    return bucket_length if max_length is None else min(bucket_length, max_length)


def pad_sequences(
    sequences: Sequence[Sequence[int]], batch_size: int, padded_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pads token sequences on the right with zeros.

    Args:
        sequences: At most `batch_size` sequences of at most `padded_length` tokens.
        batch_size: B. The rows after the last sequence are all padding.
        padded_length: T.

    Returns:
        Int32 tokens [B, T], and a mask [B, T] that is false at padding.
    """
    tokens = np.zeros((batch_size, padded_length), np.int32)
    mask = np.zeros((batch_size, padded_length), bool)
    for row, sequence in enumerate(sequences):
        tokens[row, : len(sequence)] = sequence
        mask[row, : len(sequence)] = True
    return tokens, mask


def batch_by_token_count(
    sequences: Sequence[Sequence[int]],
    *,
    num_replicas: int,
    max_length: int | None,
    source_length: int = 0,
) -> Iterator[PaddedBatch]:
    """Groups sequences into batches of about `TOKENS_PER_REPLICA` padded tokens per replica.

    The longest sequences come first, so that running out of memory happens in the first batch.

    Args:
        sequences: The token sequences.
        num_replicas: The number of data-parallel replicas, which divides every batch size.
        max_length: An upper bound on the padded length, or None.
        source_length: The number of source tokens to count for each row.

    Yields:
        Batches that cover each sequence once. All batches of one bucket have the same shape.
    """
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    start = 0
    while start < len(order):
        padded_length = get_bucket_length(len(sequences[order[start]]), max_length)
        rows_per_replica = max(1, TOKENS_PER_REPLICA // (padded_length + source_length))
        batch_size = round_up(min(rows_per_replica * num_replicas, len(sequences)), num_replicas)
        indices = order[start : start + batch_size]
        batch_sequences = [sequences[index] for index in indices]
        yield PaddedBatch(indices, *pad_sequences(batch_sequences, batch_size, padded_length))
        start += batch_size


def pack_sequences(sequences: Sequence[Sequence[int]], row_length: int) -> Iterator[list[int]]:
    """Packs sequences into rows. Each row takes the longest sequence that fits, until none does.

    Args:
        sequences: Token sequences of at most `row_length` tokens.
        row_length: The number of tokens that a row holds.

    Yields:
        The indices of the sequences in each row.
    """
    remaining = sorted((len(sequence), index) for index, sequence in enumerate(sequences))
    while remaining:
        row = []
        free_length = row_length
        while fitting_count := bisect.bisect(remaining, (free_length, len(sequences))):
            length, index = remaining.pop(fitting_count - 1)
            row.append(index)
            free_length -= length
        yield row


def merge_buckets(bucket_lengths: Sequence[int], max_count: int) -> np.ndarray:
    """Rounds bucket lengths up, so that at most `max_count` distinct lengths remain.

    Lengths are kept greedily. Each costs a compilation, so one is kept only if it saves a tenth of
    the padded tokens.

    Args:
        bucket_lengths: The padded length of each of N batches.
        max_count: The maximum number of distinct lengths.

    Returns:
        The new length of each batch [N].
    """
    lengths = np.array(bucket_lengths)
    merged = np.full(len(lengths), max(bucket_lengths))
    for _ in range(max_count - 1):
        candidates = (
            np.where(lengths <= length, np.minimum(merged, length), merged)
            for length in set(bucket_lengths)
        )
        best_candidate = min(candidates, key=np.sum)
        if best_candidate.sum() > MAX_MERGED_TOKEN_RATIO * merged.sum():
            break
        merged = best_candidate
    return merged
