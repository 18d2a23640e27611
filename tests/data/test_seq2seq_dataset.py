"""Tokenization and length-bucketed batching of (source, target) pairs."""

import collections
import itertools
import json
import random

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.data.pipeline import create_seq2seq_train_batches, create_seq2seq_validation_batches
from nlg_jax.data.seq2seq_dataset import Seq2SeqDataset
from nlg_jax.text.seq2seq_processor import Preprocessing
from tests.data.corpus_fixtures import END_TOKEN, START_TOKEN, make_processor

generator = random.Random(0)
# Each pair repeats its own token id, at most 30 times in the source and 9 times in the target.
PAIRS = [
    ((token,) * generator.randint(1, 30), (token,) * generator.randint(1, 9))
    for token in range(10, 130)
]


def prepare_dataset(directory, pairs, max_length=16, **options):
    rows = [
        {"source": " ".join(map(str, source)), "target": " ".join(map(str, target))}
        for source, target in pairs
    ]
    path = directory / "pairs.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    config = nlg.DataConfig(str(path), task="summarisation", **options)
    processor = make_processor(Preprocessing(max_source_length=config.max_source_length))
    dataset = Seq2SeqDataset.prepare(
        str(path), config, processor, directory, start_token=START_TOKEN, max_length=max_length
    )
    return dataset, config


def count_pairs(batches):
    """Counts the unpadded (source, target) pairs in `batches`."""
    return collections.Counter(
        (tuple(batch.source.tokens[row, batch.source.mask[row]]), tuple(batch.targets[row, mask]))
        for batch in batches
        for row, mask in enumerate(batch.mask)
        if mask.any()
    )


def test_epoch_and_validation_contain_each_pair_once_in_few_shapes(tmp_path):
    dataset, config = prepare_dataset(tmp_path, PAIRS)
    expected = collections.Counter(
        ((*source, END_TOKEN), (*target, END_TOKEN)) for source, target in PAIRS
    )
    train_batches = create_seq2seq_train_batches(dataset, config, batch_size=4, seed=0)
    epoch = list(itertools.islice(train_batches, 30))
    assert count_pairs(epoch) == expected
    assert count_pairs(create_seq2seq_validation_batches(dataset, batch_size=7)) == expected
    assert 1 < len({(batch.source.mask.shape, batch.mask.shape) for batch in epoch}) <= 5
    assert all((batch.inputs[:, 0] == START_TOKEN).all() for batch in epoch)


def test_length_outlier_affects_the_padding_of_only_one_batch(tmp_path):
    dataset, config = prepare_dataset(tmp_path, [*PAIRS[1:], ([5] * 900, [5])])
    train_batches = create_seq2seq_train_batches(dataset, config, batch_size=2, seed=0)
    epoch = itertools.islice(train_batches, 60)
    for batches in epoch, create_seq2seq_validation_batches(dataset, batch_size=2):
        assert sum(batch.source.mask.shape[1] > 62 for batch in batches) == 1


def test_iterator_resumes_across_an_epoch_boundary(tmp_path):
    dataset, config = prepare_dataset(tmp_path, PAIRS)
    original = iter(create_seq2seq_train_batches(dataset, config, batch_size=8, seed=3))
    resumed = iter(create_seq2seq_train_batches(dataset, config, batch_size=8, seed=3))
    for _ in range(13):
        next(original)
    resumed.set_state(json.loads(json.dumps(original.get_state())))
    for _ in range(5):
        jax.tree.map(np.testing.assert_array_equal, next(original), next(resumed))


def test_empty_and_truncated_pairs_are_counted(tmp_path):
    pairs = [([], [5]), ([5], []), ([5, 6, 7], [8]), ([5], [6, 7, 8])]
    dataset, _ = prepare_dataset(tmp_path, pairs, max_source_length=2, max_target_length=2)
    details = "2 empty ones skipped, 1 sources truncated, 1 targets truncated"
    assert str(dataset) == f"4 target tokens in 2 pairs, {details}"
    batches = create_seq2seq_validation_batches(dataset, batch_size=2)
    assert set(count_pairs(batches)) == {
        ((5, 6, END_TOKEN), (8, END_TOKEN)),
        ((5, END_TOKEN), (6, 7)),
    }


def test_too_long_target_is_rejected_with_its_line_number(tmp_path):
    with pytest.raises(nlg.InputError, match=r"pairs.jsonl, line 2: the target has 4 tokens"):
        prepare_dataset(tmp_path, [([5], [6]), ([5], [6, 7, 8])], max_length=3)
