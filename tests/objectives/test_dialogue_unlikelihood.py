"""The dialogue unlikelihood terms, against losses computed by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.objectives.base import SamplingContext
from nlg_jax.objectives.dialogue_unlikelihood import UnigramCounts
from nlg_jax.objectives.rollout import Rollout
from tests.reference_decoders import make_packed_batch, pad_prompts

PROBS = np.array([0.1, 0.1, 0.2, 0.25, 0.35])  # The model's prediction at every position.
PENALTIES = -np.log1p(-PROBS)


@functools.partial(jax.jit, static_argnums=0)
def compute_loss(term, batch):
    logits = jnp.broadcast_to(jnp.log(PROBS), (*batch.targets.shape, len(PROBS)))
    return term.total(nlg.Output(logits, None), batch) / term.count(batch)


def run_learn(term, replies, contexts, gold=None, state=None):
    """Calls `term.learn` as if the model had generated `replies`."""
    tokens, mask = pad_prompts([[0, *reply] for reply in replies], side="right", pad_token=2)
    source = nlg.Source(*pad_prompts(contexts, side="right", pad_token=3))

    @jax.jit
    def learn(tokens, state):
        rollout = Rollout.from_tokens(tokens, np.ones(len(tokens), int), mask.sum(axis=1), source)
        return term.learn(rollout, gold, SamplingContext(None, (), None, state=state))

    return learn(tokens, state)


def test_copied_ngrams_have_weight_beta_and_repeated_ngrams_one_minus_beta():
    term = nlg.repetition_unlikelihood(2, beta=0.75, alpha=2)
    lesson = run_learn(term, replies=[[1, 2, 4, 1, 2], [4, 3]], contexts=[[3, 1, 2], [4]])
    np.testing.assert_allclose(lesson.text.weights, [[0.75, 0.75, 0, 1, 1], [0] * 5])
    expected = 2 * 1.75 * (PENALTIES[1] + PENALTIES[2]) / 3.5
    assert compute_loss(term, lesson.text) == pytest.approx(expected)


def test_vocabulary_term_penalizes_overused_tokens_that_occur_in_gold_replies():
    term = nlg.vocabulary_unlikelihood(window=2)
    gold = make_packed_batch([[[0, 1, 2, 2]], []], 4)
    state = UnigramCounts(model=np.array([0.0, 2, 0, 0, 0]), human=np.array([0.0, 0, 0, 2, 0]))
    lesson = run_learn(term, replies=[[1, 1, 2], [4]], contexts=[[1], [1]], gold=gold, state=state)
    np.testing.assert_allclose(lesson.state, [[0, 3, 1, 0, 1], [0, 1, 2, 1, 0]])
    # Only token 1 is penalized: token 2 is underused, and token 4 is in no gold reply.
    expected = 0.6 * np.log(0.6 / 0.25) * PENALTIES[1]
    assert compute_loss(term, lesson.text) == pytest.approx(expected)


def test_incoherent_replies_get_unlikelihood_and_other_replies_likelihood():
    batch = make_packed_batch([[[0, 1, 2]], [[0, 3, 4, 4]]], 4)
    batch = batch._replace(unwanted=batch.mask & np.array([[False], [True]]))
    unlikelihood = compute_loss(nlg.contradiction_unlikelihood(2), batch)
    assert unlikelihood == pytest.approx(2 * PENALTIES[[3, 4, 4]].mean())
    assert compute_loss(nlg.likelihood(), batch) == pytest.approx(-np.log(PROBS[[1, 2]]).mean())
