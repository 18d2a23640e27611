"""Parsing and linearization of each notation."""

import contextlib

import penman
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nlg_jax.core.errors import InputError
from nlg_jax.text.meaning import MAX_INPUT_CHARACTERS, NOTATIONS, Fact, facts, linearise
from nlg_jax.text.meaning.amr import MAX_DEPTH

GRAPH = """\
# ::snt Ada King does not want to go.
(w / want-01~e.4 :polarity -
   :ARG0 (p / person :wiki "Ada_(x)" :name (n / name :op1 "Ada" :op2 "K\\"ing"~e.1))
   :ARG1 (g / go-02 :ARG0 p :ARG1-of (f / fast-02)))"""


@pytest.mark.parametrize(
    ("notation", "raw", "linear_form", "expected_facts"),
    [
        ("text", " a [b\n", " a [b\n", []),
        (
            "e2e",
            "name[Salt, Pepper],customer rating[ 5 out of 5 ] , नाम[x]",
            "_name Salt, Pepper _customer_rating 5 out of 5 _नाम x",
            [("name", "Salt, Pepper"), ("customer rating", "5 out of 5"), ("नाम", "x")],
        ),
        (
            "dialogue_act",
            "inform_count(name='joe's (bar)'; meal=dinner';area = dont_care)",
            "_inform_count _name joe's (bar) _meal dinner _area dont_care",
            [("name", "joe's (bar)"), ("meal", "dinner"), ("area", "dont_care")],
        ),
        ("dialogue_act", "?request(area)", "_request _area", [("area", "")]),
        ("dialogue_act", "goodbye()", "_goodbye", []),
        (
            "triples",
            'Río_Air | IATACode_(old) | "5.0"(minutes)\r\n\nRío_Air|isPartOf|"A b"@en\n'
            "A|b | 1st_runway | c",
            "_subject Río Air _predicate IATA code old _object 5.0 (minutes) "
            "_predicate is part of _object A b _subject A|b _predicate 1st runway _object c",
            [
                ("IATACode_(old)", "5.0 (minutes)", "Río Air"),
                ("isPartOf", "A b", "Río Air"),
                ("1st_runway", "c", "A|b"),
            ],
        ),
        (
            "amr",
            GRAPH,
            'want _polarity - _ARG0 ( person _name Ada K"ing ) '
            "_ARG1 ( go _ARG0 person _ARG1_of fast )",
            [
                ("top", "want"),
                ("polarity", "-", "want"),
                ("ARG0", "person", "want"),
                ("name", 'Ada K"ing', "person"),
                ("ARG1", "go", "want"),
                ("ARG0", "person", "go"),
                ("ARG1-of", "fast", "go"),
            ],
        ),
    ],
)
def test_linear_form_and_facts(notation, raw, linear_form, expected_facts):
    assert linearise(raw, notation) == linear_form
    assert facts(raw, notation) == [Fact(*fields) for fields in expected_facts]


def test_amr_linear_form_is_independent_of_layout_and_variable_names():
    tree = penman.parse(GRAPH)
    tree.reset_variables("v{i}")
    assert linearise(penman.format(tree, indent=None), "amr") == linearise(GRAPH, "amr")


@pytest.mark.parametrize("notation", NOTATIONS)
def test_blank_input_is_valid(notation):
    assert (linearise("", notation), facts(" \n", notation)) == ("", [])


@pytest.mark.parametrize(
    ("notation", "raw", "message"),
    [
        ("e2e", "name[A], food[Thai", r"'food\[Thai': expected slot\[value\]"),
        ("e2e", "name[A] food[Thai]", "then a comma"),
        ("e2e", "name[A, food[Thai]", "expected slot"),
        ("e2e", "[A]", "expected slot"),
        ("e2e", "name[ ]", "no value"),
        ("dialogue_act", "inform(name=a", "in parentheses"),
        ("dialogue_act", "inform(name='a;food=b)", "quote is never closed"),
        ("dialogue_act", "inform(name=a, food=b)", "semicolon is missing"),
        ("dialogue_act", "inform(=a)", "slot=value"),
        ("triples", "a | b | c\nd | e", r"'d \| e': expected subject"),
        ("triples", "a |  | c", "expected subject"),
        ("triples", "a | b | c | d", "expected subject"),
        ("amr", "rain", "must start with a parenthesis"),
        ("amr", "# only a comment", "must start with a parenthesis"),
        ("amr", "(a / b :mod (c / d)", "bracket is never closed"),
        ("amr", "(a / b)) :mod c", "follows the bracket"),
        ("amr", "(a / b) (c / d)", "follows the bracket"),
        ("amr", '(a / b :value "c)', "quote is never closed"),
        ("amr", "(a / b :mod)", "':mod\\)': a variable, concept or value is missing"),
        ("amr", "(a / b :mod~e.1 :x y)", "missing"),
        ("amr", "(a / :mod c)", "missing"),
        ("amr", "()", "missing"),
        ("amr", "(a :mod b)", "no concept"),
        ("amr", "(a / b mod c)", "'mod c\\)': expected a role"),
        ("amr", "(a / b :mod (a / c))", "two nodes"),
        ("amr", "(a / b :ARG0 c2)", "no node has this variable"),
        ("amr", "(a / b :mod " * 2000, f"at most {MAX_DEPTH} nodes deep"),
        ("e2e", "a[b], " * MAX_INPUT_CHARACTERS, "at most 50,000 characters"),
        ("rdf", "", "Unknown notation 'rdf'"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_input_raises(notation, raw, message):
    with pytest.raises(InputError, match=message):
        linearise(raw, notation)


def test_amr_graph_of_max_depth_is_parsed():
    graph = " :mod ".join(f"(v{i} / c" for i in range(MAX_DEPTH)) + ")" * MAX_DEPTH
    assert len(facts(graph, "amr")) == MAX_DEPTH


@pytest.mark.parametrize(
    ("notation", "raw"),
    [
        ("e2e", "a[b], c d[e]"),
        ("dialogue_act", "?a(b='c';d)"),
        ("triples", 'a | b | "c"\nd | e | f'),
        ("amr", '(a / b :c (n / name :op1 "d") :ARG0 a)'),
    ],
)
@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(0, 6), st.text("()[]|/:;=,'\"\\~# \n1a", max_size=3))
def test_mutated_input_is_parsed_or_raises_input_error(notation, raw, start, length, inserted):
    with contextlib.suppress(InputError):
        linear_form = linearise(raw[:start] + inserted + raw[start + length :], notation)
        assert "\n" not in linear_form
