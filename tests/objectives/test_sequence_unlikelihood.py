"""Sequence-level unlikelihood and its rollouts."""

import itertools

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.objectives.base import SamplingContext
from nlg_jax.objectives.sequence_unlikelihood import mark_repeated_ngrams
from tests.objectives.finite_differences import estimate_gradient
from tests.reference_decoders import make_packed_batch, make_random_table, make_table_model
from tests.reference_gpt2 import log_softmax


def compute_reference_loss(table, prefixes, num_new_tokens):
    """The loss on repeated bigrams of greedy continuations, for a bigram `table` [1, V, V]."""
    total = 0
    for prefix in prefixes:
        tokens = [prefix[-1]]
        for _ in range(num_new_tokens):
            tokens.append(int(table[0, tokens[-1]].argmax()))
        inputs, targets = tokens[:-1], tokens[1:]
        bigrams = list(itertools.pairwise(targets))
        repeat_starts = [index for index, bigram in enumerate(bigrams) if bigram in bigrams[:index]]
        for index in {start + offset for start in repeat_starts for offset in (0, 1)}:
            total -= np.log(1 - np.exp(log_softmax(table[0, inputs[index]])[targets[index]]))
    return total / (len(prefixes) * num_new_tokens)


def test_loss_and_gradient_match_the_reference():
    table = make_random_table(2, 6, positions=1)
    term = nlg.sequence_unlikelihood(2, prefix=3, continuation=7)
    gold = make_packed_batch([[[0, 1, 0], [0, 2, 3, 4, 1, 0]], [[1, 5, 0]], []], 8)
    prefixes = [[0, 2, 3], [1]]  # Up to half of each row's longest segment.

    def compute_loss(table):
        frozen_model = make_table_model(jax.lax.stop_gradient(table))
        rollout = term.source(gold, SamplingContext(frozen_model, (), jax.random.key(0)))
        output = make_table_model(table).forward(rollout.inputs)
        return term.total(output, rollout) / term.count(rollout)

    loss, gradient = jax.device_get(jax.jit(jax.value_and_grad(compute_loss))(table))
    assert loss > 0.1
    assert loss == pytest.approx(compute_reference_loss(table, prefixes, 7), abs=1e-5)
    expected = estimate_gradient(lambda table: compute_reference_loss(table, prefixes, 7), table)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_rollout_stops_at_the_end_token_and_random_penalties_apply_only_to_generated_tokens():
    model = make_table_model(20 * np.roll(np.eye(50), 1, axis=1)[None])  # Predicts token + 1.
    term = nlg.sequence_unlikelihood(prefix=2, continuation=30, random_rate=0.25)
    gold = make_packed_batch([[[9, 46, 9, 9]]] + [[[9, 1, 9, 9]]] * 40, 4)
    context = SamplingContext(model, (0,), jax.random.key(0))
    rollout = jax.device_get(jax.jit(lambda gold: term.source(gold, context))(gold))
    assert rollout.targets[0][rollout.mask[0]].tolist() == [47, 48, 49, 0]
    assert not rollout.weights[~rollout.mask].any()
    assert rollout.weights.sum() / rollout.mask.sum() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(
    ("tokens", "prefix_length", "expected"),
    [
        ([1, 2, 1, 2], 0, [0, 0, 1, 1]),
        ([1, 2, 3, 1, 2], 0, [0, 0, 0, 1, 1]),
        ([7, 7, 7], 0, [0, 1, 1]),
        ([1, 2, 1, 2], 2, [0, 0, 0, 0]),
    ],
)
def test_repeated_bigrams_are_marked(tokens, prefix_length, expected):
    mask = np.arange(len(tokens))[None] >= prefix_length
    is_repeated = jax.jit(mark_repeated_ngrams, static_argnums=2)(np.array([tokens]), mask, 2)
    assert is_repeated.tolist() == [expected]
