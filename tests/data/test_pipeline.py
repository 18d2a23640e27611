"""Shuffling, packing, length bucketing and resuming of language modeling batches."""

import collections
import itertools
import json
import random

import numpy as np
import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import DataConfig
from nlg_jax.data.pipeline import (
    bucket_lengths,
    create_index_shuffler,
    create_validation_batches,
    training_batches,
)
from nlg_jax.data.token_store import TokenSpanSource
from tests.data.corpus_fixtures import END_TOKEN, START_TOKEN, prepare_corpus

with_and_without_packing = pytest.mark.parametrize("packing", [True, False])


def make_corpus(directory, lengths, **options):
    """Returns a corpus in which no token id repeats, and its documents."""
    ids = itertools.count(10)
    documents = [list(itertools.islice(ids, length)) for length in lengths]
    path = directory / "a.txt"
    path.write_text("\n".join(" ".join(map(str, document)) for document in documents))
    return prepare_corpus(path, directory, **options), documents


def sample_lengths(seed, count, max_length):
    generator = random.Random(seed)
    return [generator.randint(1, max_length) for _ in range(count)]


def split_into_segments(documents, max_length):
    """The reference implementation. A segment is a tuple of (input, target) pairs."""
    segments = []
    for document in documents:
        pairs = itertools.pairwise([START_TOKEN, *document, END_TOKEN])
        segments += itertools.batched(pairs, max_length, strict=False)
    return segments


def extract_segments(batches):
    """Checks the dtypes, positions and segment ids of every row, and returns its segments."""
    segments = []
    for batch in batches:
        assert all(type(array) is np.ndarray and array.dtype == np.int32 for array in batch[:4])
        for row in np.stack(batch[:4], axis=-1).tolist():
            while row and row[-1] == [0, 0, 0, 0]:
                row.pop()
            groups = itertools.groupby(row, lambda features: features[3])
            for expected_id, (segment_id, features) in enumerate(groups, 1):
                inputs, targets, positions, _ = zip(*features, strict=True)
                assert segment_id == expected_id
                assert positions == tuple(range(len(inputs)))
                segments.append(tuple(zip(inputs, targets, strict=True)))
    return segments


def make_iterator(corpus, *, batch_size=4, max_length=40, seed=0, **options):
    config = DataConfig(**options)
    return iter(
        training_batches(corpus, config, batch_size=batch_size, max_length=max_length, seed=seed)
    )


def take_batches(iterator, count):
    return list(itertools.islice(iterator, count))


def to_lists(batches):
    return [np.stack(batch[:4]).tolist() for batch in batches]


@pytest.mark.parametrize("seed", range(12))
def test_validation_yields_every_target_once_in_order(tmp_path, seed):
    batch_size, max_length, document_count = sample_lengths(seed, 3, 9)
    corpus, documents = make_corpus(tmp_path, sample_lengths(seed, document_count, 20))
    batches = list(create_validation_batches(corpus, batch_size=batch_size, max_length=max_length))
    assert extract_segments(batches) == split_into_segments(documents, max_length)
    assert {batch.inputs.shape for batch in batches} == {(batch_size, max_length)}
    assert sum(np.count_nonzero(batch.segment_ids) for batch in batches) == corpus.tokens


def test_end_token_is_a_target_even_if_it_equals_the_start_and_padding_ids(tmp_path):
    corpus, _ = make_corpus(tmp_path, [2, 1], start_token=0, end_token=0)
    (batch,) = create_validation_batches(corpus, batch_size=2, max_length=6)
    assert batch.inputs.tolist() == [[0, 10, 11, 0, 12, 0], [0] * 6]
    assert batch.targets.tolist() == [[10, 11, 0, 12, 0, 0], [0] * 6]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 0], [0] * 6]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 2, 2, 0], [0] * 6]


@with_and_without_packing
@pytest.mark.parametrize("shuffle", [True, False])
def test_training_yields_every_segment_once_per_epoch(tmp_path, packing, shuffle):
    corpus, documents = make_corpus(tmp_path, sample_lengths(0, 30, 90))
    batches = take_batches(make_iterator(corpus, packing=packing, shuffle=shuffle), 150)
    counts = collections.Counter(extract_segments(batches))
    assert set(counts) == set(split_into_segments(documents, 40))
    assert min(counts.values()) >= 9
    assert max(counts.values()) - min(counts.values()) <= 2  # A window may span two epochs.


@with_and_without_packing
def test_order_depends_on_epoch_and_seed(tmp_path, packing):
    corpus, documents = make_corpus(tmp_path, [39] * 20)

    def read_two_epochs(**options):
        iterator = make_iterator(corpus, packing=packing, **options)
        return [tuple(extract_segments(take_batches(iterator, 5))) for _ in range(2)]

    corpus_order = tuple(split_into_segments(documents, 40))
    orders = [*read_two_epochs(seed=0), *read_two_epochs(seed=1)]
    assert all(sorted(order) == sorted(corpus_order) for order in orders)
    assert len({corpus_order, *orders}) == 5
    assert read_two_epochs(seed=0) == orders[:2]
    assert read_two_epochs(shuffle=False) == [corpus_order, corpus_order]


def test_packing_leaves_little_padding(tmp_path):
    corpus, _ = make_corpus(tmp_path, sample_lengths(0, 500, 30))
    batches = take_batches(make_iterator(corpus, max_length=64), 60)
    assert {batch.inputs.shape for batch in batches} == {(4, 64)}
    assert np.mean([batch.segment_ids > 0 for batch in batches]) > 0.93


def test_bucketing_puts_one_segment_per_row_in_the_shortest_bucket(tmp_path):
    assert bucket_lengths(100) == [25, 50, 100]
    assert bucket_lengths(33) == [17, 33]
    assert bucket_lengths(5) == [5]
    corpus, _ = make_corpus(tmp_path, [24, 25, 99] * 8)
    batches = take_batches(make_iterator(corpus, max_length=100, packing=False), 6)
    assert all(batch.segment_ids.max(axis=1).tolist() == [1] * 4 for batch in batches)
    sizes = sorted((batch.inputs.shape[1], batch.segment_ids.sum()) for batch in batches)
    assert sizes == [(25, 100)] * 2 + [(50, 104)] * 2 + [(100, 400)] * 2


@with_and_without_packing
def test_corpus_smaller_than_a_batch_fills_every_row(tmp_path, packing):
    corpus, documents = make_corpus(tmp_path, [3])
    batches = take_batches(make_iterator(corpus, batch_size=8, packing=packing), 3)
    assert all(batch.segment_ids[:, 0].tolist() == [1] * 8 for batch in batches)
    assert set(extract_segments(batches)) == set(split_into_segments(documents, 40))


@with_and_without_packing
@pytest.mark.parametrize("document_count", [1, 13])
def test_resuming_at_any_step_reproduces_the_batches(tmp_path, packing, document_count):
    corpus, _ = make_corpus(tmp_path, sample_lengths(1, document_count, 60))
    iterator = make_iterator(corpus, packing=packing)
    states, expected = [], []
    for _ in range(25):  # Several epochs.
        states.append(json.dumps(iterator.get_state()))
        expected += to_lists(take_batches(iterator, 1))
    for step, state in enumerate(states[:-5]):
        for resumed in make_iterator(corpus, packing=packing), iterator:
            resumed.set_state(json.loads(state))
            assert json.dumps(resumed.get_state()) == state
            assert to_lists(take_batches(resumed, 5)) == expected[step : step + 5]
            assert json.dumps(resumed.get_state()) == states[step + 5]


@with_and_without_packing
def test_resuming_rereads_only_one_window(tmp_path, packing, monkeypatch):
    corpus, _ = make_corpus(tmp_path, [39] * 20)
    iterator = make_iterator(corpus, packing=packing)
    take_batches(iterator, 202)
    state = iterator.get_state()
    read_indices = []
    read_span = TokenSpanSource.__getitem__

    def record_read(self, index):
        read_indices.append(index)
        return read_span(self, index)

    monkeypatch.setattr(TokenSpanSource, "__getitem__", record_read)
    resumed = make_iterator(corpus, packing=packing)
    resumed.set_state(state)
    next(resumed)
    assert 4 <= len(read_indices) <= 21
    assert len(json.dumps(state)) < 100


@pytest.mark.parametrize(("name", "value"), [("batch_size", 0), ("max_length", 0), ("seed", -1)])
def test_out_of_range_argument_is_rejected(tmp_path, name, value):
    corpus, _ = make_corpus(tmp_path, [3])
    with pytest.raises(InputError, match=name):
        make_iterator(corpus, **{name: value})


@pytest.mark.parametrize("length", [1, 2, 7, 2**16, 2**16 + 1, 2**16 + 2])
def test_shuffled_epoch_is_a_permutation(length):
    get_index = create_index_shuffler(length, seed=5)
    assert sorted(map(get_index, range(3 * length, 4 * length))) == list(range(length))


@pytest.mark.parametrize("length", [1000, 10**10])
def test_shuffles_of_different_seeds_and_epochs_are_uncorrelated(length):
    orders = [
        [create_index_shuffler(length, seed)(epoch * length + offset) for offset in range(200)]
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    correlations = np.corrcoef([*orders, range(200)]) - np.eye(5)
    assert np.abs(correlations).max() < 0.25
