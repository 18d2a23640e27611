"""Parsing, printing and validation of specs."""

import contextlib
import inspect
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nlg_jax as nlg
from nlg_jax.core.spec_parser import parse_spec
from nlg_jax.metrics import Metric


@pytest.mark.parametrize(
    "spec",
    [
        "greedy",
        "sample",
        "beam(4)",
        'beam(8, length_penalty=0.6, convention="gnmt", n_best=2)',
        "temperature(0.7) + top_k(40)",
        "no_repeat_ngram(3) + min_length(5) + beam(4)",
        "mirostat(tau=3)",
        "contrastive_search(k=4, alpha=0.6)",
        'contrastive_decoding(amateur="distilbert/distilgpt2")',
    ],
)
def test_repr_returns_the_spec_string(spec):
    assert repr(parse_spec(spec, nlg.Decoder)) == spec


def test_repr_puts_positional_arguments_before_inherited_keyword_arguments():
    spec = 'distinct(3, unit="tokens")'
    assert repr(parse_spec(spec, Metric)) == spec


def test_spec_string_equals_the_python_expression():
    assert parse_spec("top_k(k=5) + top_p", nlg.Decoder) == nlg.top_k(5) + nlg.top_p(0.95)
    assert (
        parse_spec("no_repeat_ngram(2)+greedy", nlg.Decoder) == nlg.no_repeat_ngram(2) + nlg.greedy
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("top_pp(0.9)", "Unknown decoder 'top_pp'. Did you mean 'top_p'"),
        ("top_p(95)", "p must be above 0 and at most 1 .95% is 0.95., not 95"),
        ("top_p(1.5)", "not 1.5"),
        ("top_p(q=0.9)", "Unknown top_p option 'q'"),
        ("top_p('high')", "p must be a finite number"),
        ("top_p(0.9, p=0.8)", "multiple values"),
        ("top_k(2.5)", "32-bit integer"),
        ("top_k(True)", "32-bit integer"),
        ("temperature(-1)", "at least 0"),
        ("temperature(1e999)", "finite"),
        ("temperature", "missing a required argument"),
        ("greedy(temperature=0.7)", "Unknown greedy option 'temperature'"),
        ("beam(4) + top_k(2)", "must come last"),
        ("beam(2, n_best=3)", "n_best must be from 1 to beams"),
        ("beam(100000)", "from 1 to 1024"),
        ("beam(4, stopping='never')", '"exact" or "heuristic" or "full_pool"'),
        ("beam(4, convention=gnmt)", "write gnmt in quotes"),
        ("mirostat(version=3)", "1 or 2"),
        ("top_p(0.9", "Cannot parse the decoder"),
        ("", "Cannot parse the decoder"),
        ("0.9", "not a decoder"),
        ("top_p(0.9) + 1", "Cannot join"),
        ("__import__('os').getcwd()", "Cannot parse"),
        ("top_k(1)+" * 500 + "sample", "at most 2000 characters"),
        ("top_k(" + "-" * 1900 + "1)", "Cannot parse"),
        (f"top_k({'9' * 400} - 1j)", "Values are numbers"),
        ("top_k(" * 21 + ")" * 21, "nest at most 20 brackets"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_spec_raises_an_error_with_its_cause(spec, message):
    with pytest.raises(nlg.InputError, match=message):
        parse_spec(spec, nlg.Decoder)


def test_metrics_cannot_be_added():
    with pytest.raises(nlg.InputError, match=r"Cannot join bleu.* and chrf"):
        parse_spec("bleu + chrf", Metric)


SPEC_FRAGMENTS = [
    "beam",
    "top_p",
    "greedy",
    "n_best",
    "4",
    "0.5",
    "'a'",
    "None",
    *"()[]{}+-=,*. \0",
]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(SPEC_FRAGMENTS), max_size=9).map("".join))
def test_any_string_round_trips_or_is_rejected(spec):
    with contextlib.suppress(nlg.InputError):
        decoder = parse_spec(spec, nlg.Decoder)
        assert parse_spec(repr(decoder), nlg.Decoder) == decoder


def test_hyperparameters_are_pytree_leaves_and_can_be_traced():
    assert jax.tree.leaves(nlg.temperature(0.7) + nlg.top_k(40)) == [0.7, 40]
    assert jax.jit(lambda p: nlg.top_p(p).p)(0.5) == 0.5
    with pytest.raises(nlg.InputError, match=r"not 2\.0"):
        nlg.top_p(np.array([0.5, 2.0]))
    with pytest.raises(nlg.InputError, match="must be one value"):
        nlg.beam(np.array([2, 3]))


def test_built_in_name_cannot_be_redefined():
    with pytest.raises(nlg.InputError, match="built-in decoder"):
        type("TopP", (nlg.Transform,), {})


def test_field_cannot_shadow_a_method():
    with pytest.raises(nlg.InputError, match=r"Drift\.update would shadow a method"):

        class Drift(nlg.Transform):
            update: float = 0.1


def test_every_public_signature_can_be_inspected():
    for public in (getattr(nlg, name) for name in nlg.__all__):
        functions = filter(inspect.isfunction, getattr(public, "__dict__", {}).values())
        methods = [function for function in functions if not function.__name__.startswith("_")]
        for callable_object in [public, *methods]:
            if callable_object is not nlg.InputError:  # A built-in constructor has no signature.
                inspect.signature(callable_object)  # Raises NameError for an unresolved annotation.


@pytest.mark.parametrize(
    ("class_name", "expected"),
    [("KeepNBest", "keep_n_best"), ("KLGuard", "kl_guard"), ("Top2K", "top2_k"), ("XYZ", "xyz")],
)
def test_class_name_becomes_snake_case(class_name, expected):
    with mock.patch.dict(nlg.Decoder.registry):
        transform_class = type(class_name, (nlg.Transform,), {})
        assert nlg.Decoder.registry[expected] is transform_class
