"""Scheduled sampling on table models, whose samples can be computed exactly."""

import math

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.objectives.base import SamplingContext
from nlg_jax.ops.forward import forward_batch
from tests.reference_decoders import make_packed_batch, make_random_table, make_table_model
from tests.reference_gpt2 import log_softmax

# The logits are so large that sampling always returns the argmax.
DETERMINISTIC_TABLE = make_random_table(0, 6, scale=1e4)
TEXTS = np.random.default_rng(0).integers(6, size=(200, 8))
GOLD = make_packed_batch([[text.tolist()] for text in TEXTS], 7)


@jax.jit
def compute_inputs_and_loss(table, step):
    """The teacher forcing rate falls from 1 at step 0 to 0 at step 100."""
    term = nlg.scheduled_sampling(c=0.01)
    model = make_table_model(table)
    batch = term.source(GOLD, SamplingContext(model, (0,), jax.random.key(0), step))
    return batch.inputs, term.total(forward_batch(model, batch), batch)


def test_full_teacher_forcing_equals_likelihood():
    table = make_random_table(1, 6)
    compute_likelihood = jax.jit(
        lambda table: nlg.likelihood().total(forward_batch(make_table_model(table), GOLD), GOLD)
    )
    _, loss = compute_inputs_and_loss(table, 0)
    assert float(loss) == pytest.approx(float(compute_likelihood(table)))


def test_without_teacher_forcing_all_inputs_are_sampled_and_targets_stay_gold():
    expected = 0
    for text in TEXTS:
        token = text[0]
        for position, target in enumerate(text[1:]):
            logits = DETERMINISTIC_TABLE[position, token]
            expected -= log_softmax(logits)[target]
            token = logits.argmax()
    _, loss = compute_inputs_and_loss(DETERMINISTIC_TABLE, 100)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_samples_are_conditioned_on_the_mixed_inputs():
    inputs, _ = jax.device_get(compute_inputs_and_loss(DETERMINISTIC_TABLE, 30))
    samples = DETERMINISTIC_TABLE[np.arange(6), inputs[:, :-1]].argmax(axis=-1)
    gold_inputs = GOLD.inputs[:, 1:]
    is_gold = inputs[:, 1:] == gold_inputs
    assert (is_gold | (inputs[:, 1:] == samples)).all()
    assert is_gold[samples != gold_inputs].mean() == pytest.approx(0.7, abs=0.04)


def test_samples_follow_the_model_distribution():
    probs = [0.5, 0.3, 0.2, 1e-9, 1e-9, 1e-9]
    table = np.broadcast_to(np.log(probs, dtype=np.float32), DETERMINISTIC_TABLE.shape)
    inputs, _ = jax.device_get(compute_inputs_and_loss(table, 100))
    counts = np.bincount(inputs[:, 1:].ravel(), minlength=6)
    np.testing.assert_allclose(counts / counts.sum(), probs, atol=0.04)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (nlg.scheduled_sampling(k=0.9, c=0.1, floor=0.25), [0.9, 0.7, 0.25]),
        (nlg.scheduled_sampling("exponential", k=0.5), [1, 0.25, 0]),
        (nlg.scheduled_sampling("inverse_sigmoid", k=2), [2 / 3, 2 / (2 + math.e), 0]),
    ],
    ids=["linear", "exponential", "inverse_sigmoid"],
)
def test_teacher_forcing_rate_follows_the_schedule(term, expected):
    rates = [term.get_teacher_forcing_rate(step) for step in (0, 2, 10**6)]
    assert rates == pytest.approx(expected)


def test_options_of_another_schedule_are_rejected():
    with pytest.raises(nlg.InputError, match="Remove c"):
        nlg.scheduled_sampling("exponential", c=0.1)
    with pytest.raises(nlg.InputError, match="k must be at least 1"):
        nlg.scheduled_sampling("inverse_sigmoid", k=0.5)
