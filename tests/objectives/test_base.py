"""Combining terms with `+` and `mix`."""

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.core.spec_parser import parse_spec
from nlg_jax.objectives.base import get_log_names

SPEC = (
    "contrastive(margin=0.5) + "
    "mix(likelihood + unlikelihood(alpha=1), sequence_unlikelihood(n=4), rate=0.25)"
)


def test_parsed_spec_round_trips_and_equals_the_python_expression():
    objective = parse_spec(SPEC, nlg.Objective)
    assert repr(objective) == SPEC
    mixture = nlg.mix(nlg.likelihood + nlg.unlikelihood, nlg.sequence_unlikelihood, rate=0.25)
    assert objective == nlg.contrastive + mixture


def test_mix_selects_one_branch_per_step_at_its_rate():
    objective = parse_spec(SPEC, nlg.Objective)
    rng = np.random.default_rng(0)
    selections = [tuple(term.name for term in objective.select_terms(rng, 0)) for _ in range(1000)]
    first_branch = ("contrastive", "likelihood", "unlikelihood")
    second_branch = ("contrastive", "sequence_unlikelihood")
    assert set(selections) == {first_branch, second_branch}
    assert selections.count(second_branch) / len(selections) == pytest.approx(0.25, abs=0.04)


def test_terms_with_the_same_name_are_logged_under_their_specs():
    terms = parse_spec("likelihood + contrastive(0.1) + contrastive(0.9)", nlg.Objective).terms
    expected = ["likelihood", "contrastive(margin=0.1)", "contrastive(margin=0.9)"]
    assert list(get_log_names(terms).values()) == expected
