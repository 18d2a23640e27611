"""Tests of `FunctionModel`, and of `check_model` on correct and deliberately incorrect ones."""

import jax.numpy as jnp
import pytest

import nlg_jax as nlg
from tests import reference_decoders


def make_table_model():
    return reference_decoders.make_table_model(reference_decoders.make_random_table(0, 7))


def test_causal_function_passes_check_model():
    nlg.check_model(make_table_model(), tolerance=1e-6)


def test_check_model_detects_a_dependence_on_padding():
    def compute_logits(table, tokens):
        return table[tokens] + table[tokens].mean(axis=0)

    with pytest.raises(AssertionError, match="After prefill"):
        nlg.check_model(nlg.FunctionModel(compute_logits, jnp.eye(9), 9))


def test_check_model_detects_errors_in_a_near_uniform_distribution_over_a_large_vocabulary():
    def compute_noncausal_logits(frequencies, tokens):
        return jnp.sin(tokens[::-1, None] * frequencies)

    frequencies = jnp.arange(50257.0)
    with pytest.raises(AssertionError, match="After prefill"):
        nlg.check_model(nlg.FunctionModel(compute_noncausal_logits, frequencies, len(frequencies)))


def test_check_model_detects_a_select_that_ignores_parents(monkeypatch):
    monkeypatch.setattr(nlg.FunctionModel, "select", lambda self, state, parents: state)
    with pytest.raises(AssertionError, match="After select"):
        nlg.check_model(make_table_model())
