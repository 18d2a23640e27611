"""The coverage loss."""

import jax
import numpy as np
import pytest

import nlg_jax as nlg
from tests import model_fixtures
from tests.reference_decoders import make_packed_batch


@jax.jit
def compute_total(attention):
    batch = make_packed_batch([[[1, 2, 3]]], 3)  # The third position is padding.
    return nlg.coverage(weight=2).total(nlg.Output(np.zeros((1, 3, 1)), None, attention), batch)


@pytest.mark.parametrize(
    ("attention", "expected"),
    [
        ([[1, 0], [1, 0], [1, 0]], 1),
        ([[1, 0], [0, 1], [1, 0]], 0),
        ([[0.2, 0.8], [0.7, 0.3], [1, 0]], 0.2 + 0.3),
    ],
)
def test_loss_is_the_overlap_with_earlier_attention(attention, expected):
    assert compute_total(np.float32([attention])) == pytest.approx(2 * expected)


def test_term_is_inactive_before_its_start_step():
    objective = nlg.likelihood + nlg.coverage(start=2)
    rng = np.random.default_rng(0)
    assert [len(objective.select_terms(rng, step)) for step in range(3)] == [1, 1, 2]


@pytest.mark.parametrize("name", ["gpt2", "plain"])
def test_model_without_source_attention_is_rejected(name):
    with pytest.raises(nlg.InputError, match="needs attention"):
        nlg.coverage().check(model_fixtures.get_model(name))
