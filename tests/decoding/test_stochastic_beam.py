"""Stochastic beam search against the exact distribution of sampling without replacement."""

import collections
import itertools

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from tests.reference_decoders import (
    get_token_lists,
    make_constant_model,
    make_random_table,
    make_table_logits_fn,
    make_table_model,
    run_decoder,
)
from tests.reference_gpt2 import log_softmax

NUM_TRIALS = 6000
END_TOKEN = 0


def enumerate_sequences(logits_fn, max_length, prefix=()):
    """Returns the probability of each complete sequence, given `logits_fn(prefix)`."""
    if len(prefix) == max_length or END_TOKEN in prefix:
        return {prefix: 1.0}
    return {
        sequence: token_prob * prob
        for token, token_prob in enumerate(np.exp(log_softmax(logits_fn(prefix))))
        if token_prob > 0
        for sequence, prob in enumerate_sequences(logits_fn, max_length, (*prefix, token)).items()
    }


def compute_ordered_sample_probs(sequence_probs, sample_size):
    """Returns the probability of each ordered sample without replacement."""
    sample_probs = {}
    for sample in itertools.permutations(sequence_probs, sample_size):
        probs = np.array([sequence_probs[sequence] for sequence in sample])
        sample_probs[sample] = np.prod(probs / (1 - np.cumsum(probs) + probs))
    return sample_probs


def run_trials(model, decoder, **options):
    """Returns the `Decoded` of `NUM_TRIALS` rows, and the ordered sample of each row."""
    decoded = jax.device_get(run_decoder(model, [[1]] * NUM_TRIALS, decoder, **options))
    results_by_rank = [
        map(tuple, get_token_lists(decoded, rank)) for rank in range(decoded.length.shape[1])
    ]
    return decoded, list(zip(*results_by_rank, strict=True))


def assert_passes_chi_square_test(samples, sample_probs):
    counts = collections.Counter(samples)
    assert counts.keys() <= sample_probs.keys()
    observed = np.array([counts[sample] for sample in sample_probs])
    expected = len(samples) * np.array(list(sample_probs.values()))
    is_frequent = expected >= 5
    num_bins = is_frequent.sum()
    chi_square = np.sum((observed - expected)[is_frequent] ** 2 / expected[is_frequent])
    assert num_bins > 10
    assert chi_square < num_bins + 4 * np.sqrt(2 * num_bins)


def test_ordered_triples_match_sampling_without_replacement():
    table = make_random_table(1, 3, scale=0.8)

    def compute_logits(prefix):
        logits = make_table_logits_fn(table)([1, *prefix]).copy()
        seen = list({1, *prefix})
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
        if not prefix:
            logits[END_TOKEN] = -np.inf
        return logits

    # Neither transform renormalizes, and the penalty differs on logits and log-probabilities.
    decoder = "repetition_penalty(1.5) + stochastic_beam(3)"
    options = {"max_new_tokens": 3, "min_new_tokens": 1, "end_tokens": [END_TOKEN]}
    decoded, samples = run_trials(make_table_model(table), decoder, **options)
    sequence_probs = enumerate_sequences(compute_logits, 3)
    assert_passes_chi_square_test(samples, compute_ordered_sample_probs(sequence_probs, 3))

    # The paper's estimator is unbiased only if each score is Gumbel(log P). It weights the first
    # two sequences by P divided by their probability of exceeding the third score.
    probs = np.array([[sequence_probs[sequence] for sequence in sample[:2]] for sample in samples])
    threshold = decoded.score[:, 2:].astype(float)
    weights = probs / -np.expm1(-probs * np.exp(-threshold))
    assert weights.sum(axis=1).mean() == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_ordered_pairs_match_across_vocabulary_blocks():
    probs = {(3,): 0.3, (200,): 0.05, (256,): 0.25, (300,): 0.2, (512,): 0.15, (519,): 0.05}
    model = make_constant_model([probs.get((token,), 0) for token in range(520)])
    _, samples = run_trials(model, "stochastic_beam(2)", max_new_tokens=1)
    assert_passes_chi_square_test(samples, compute_ordered_sample_probs(probs, 2))


def test_wide_beam_returns_every_sequence_once_and_then_invalid_results():
    table = make_random_table(0, 3)
    sequence_probs = enumerate_sequences(
        lambda prefix: make_table_logits_fn(table)([1, *prefix]), 3
    )
    options = {"max_new_tokens": 3, "end_tokens": [END_TOKEN]}
    decoded = run_decoder(make_table_model(table), [[1]], "stochastic_beam(17)", **options)
    decoded = jax.device_get(decoded)
    sequences = [tuple(get_token_lists(decoded, rank)[0]) for rank in range(15)]
    assert sorted(sequences) == sorted(sequence_probs)
    assert decoded.finish[0, 15:].tolist() == [nlg.Finish.INVALID] * 2
    expected = np.log([sequence_probs[sequence] for sequence in sequences])
    np.testing.assert_allclose(decoded.log_prob[0, :15], expected, atol=1e-5)


@pytest.mark.slow
def test_long_sequences_are_distinct_and_match_the_token_distribution():
    model = make_constant_model([0.7, 0.2, 0.1])
    decoded = jax.device_get(run_decoder(model, [[0]], "stochastic_beam(3)", max_new_tokens=1500))
    assert len(np.unique(decoded.tokens[0], axis=0)) == 3
    assert np.isfinite(decoded.score).all()
    frequencies = np.bincount(decoded.tokens.ravel()) / decoded.tokens.size
    np.testing.assert_allclose(frequencies, [0.7, 0.2, 0.1], atol=0.025)


def test_num_samples_raises():
    model = make_constant_model([1])
    with pytest.raises(nlg.InputError, match=r"use stochastic_beam\(5\)"):
        run_decoder(model, [[0]], "stochastic_beam", max_new_tokens=1, num_samples=5)
