"""Fuzz tests: on any input, a parser either returns a valid value or raises `InputError`.

For a long run: FUZZ_EXAMPLES=20000 pytest tests/test_fuzz.py
"""

import contextlib
import dataclasses
import os
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nlg_jax as nlg
from nlg_jax.core.spec_parser import parse_spec, parse_spec_grid
from nlg_jax.data.config import TASKS
from nlg_jax.metrics import Metric
from nlg_jax.models.config import ModelConfig
from nlg_jax.objectives.base import Objective
from nlg_jax.text.meaning import linearise
from tests.data.tasks import samples

fuzz_settings = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")), derandomize=True, deadline=None
)
for_each_spec_base = pytest.mark.parametrize("base", [nlg.Decoder, Objective, Metric, ModelConfig])

MIN_ROUND_TRIP_RATE = 0.7
# Values that are in range for most fields of each type.
TYPICAL_VALUES = {
    int: [1, 2, 4],
    float: [0.1, 0.25, 0.5],
    bool: [False, True],
    type(None): [None],
}
# The values for required fields without a numeric type, all of which name a model.
MODEL_NAMES = ["a/b", 'é "\\\u2028']
ARBITRARY_LITERALS = [
    *("0", "1", "2", "-1", "0.5", "-0.0", "1e-320", "1e38", "1e999", "2147483647", "9" * 400),
    *("1j", "9" * 400 + "-1j", "0x" + "f" * 1500, "True", "None", "...", "''", "'a'", "b'a'"),
    *(r"'\ud800'", r"'\0'", "'é\u2028'", "[]", "[1, 2]", "[[1], 2]", "(1,)", "{1}", "{[]: 1}"),
    *("*a", "**{}", "a", "a.b", "1 + 1", "f'{1}'", "lambda: 1", "[a for a in b]"),
]
FRAGMENTS = [
    *"()[]{}<>|/:;,='\"\\~#&. \t\n\r\0\u2028\ufeff1aé²٣",
    *("__eou__", "your persona:", "\\n", "1 ", "-1"),
    *(":wiki", "~e.1", "(n / name)", "<lex>", "null"),
]
TASK_FILES = {
    "a.csv": ("e2e", samples.E2E),
    "a.json": ("rnnlg", samples.RNNLG),
    "a.xml": ("webnlg", samples.WEBNLG),
    "amr.txt": ("amr", samples.AMR),
    "personachat.txt": ("personachat", samples.PERSONACHAT),
    "dailydialog.txt": ("dailydialog", samples.DAILYDIALOG),
}
# Each edit is (offset, number of characters to delete, text to insert).
text_edits = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 5), st.sampled_from(["", *FRAGMENTS])),
    min_size=1,
    max_size=4,
)


def apply_edits(text, edits):
    for offset, deleted_length, inserted_text in edits:
        start = offset % (len(text) + 1)
        text = text[:start] + inserted_text + text[start + deleted_length :]
    return text


def list_built_in_classes(base):
    classes = [cls for cls in base.registry.values() if cls.__module__.startswith("nlg_jax.")]
    return sorted(classes, key=lambda cls: cls.name)


def list_typical_values(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return list(arguments)
    if origin is typing.Union:
        return [value for argument in arguments for value in list_typical_values(argument)]
    return TYPICAL_VALUES.get(annotation, [])


@st.composite
def well_typed_calls(draw, base, classes):
    """A call with all required fields and up to two optional ones, each of the annotated type."""
    cls = draw(st.sampled_from(classes))
    fields = dataclasses.fields(cls)
    selected = [field for field in fields if field.default is dataclasses.MISSING]
    if optional := [field for field in fields if field not in selected]:
        selected += draw(st.lists(st.sampled_from(optional), max_size=2, unique=True))
    arguments = []
    for field in selected:
        annotation = cls.field_types[field.name]
        if annotation is base:
            other_classes = [other for other in classes if other is not cls]
            literal = draw(well_typed_calls(base, other_classes))
        else:
            values = list_typical_values(annotation)
            if field.default is not dataclasses.MISSING:
                values = [field.default, *values]
            literal = repr(draw(st.sampled_from(values or MODEL_NAMES)))
        arguments.append(f"{field.name}={literal}")
    return f"{cls.name}({', '.join(arguments)})"


@st.composite
def well_typed_specs(draw, base):
    """A call, or a sum of two. Constraints between fields or terms may still be violated."""
    classes = list_built_in_classes(base)
    spec = draw(well_typed_calls(base, classes))
    if base in (nlg.Decoder, Objective) and draw(st.booleans()):
        if base is nlg.Decoder:  # A search may only come last.
            classes = [cls for cls in classes if issubclass(cls, nlg.Transform)]
        spec = f"{draw(well_typed_calls(base, classes))} + {spec}"
    return spec


@st.composite
def arbitrary_calls(draw, base, depth=1):
    """A call with a valid name and valid option names, but with values of any type."""
    cls = draw(st.sampled_from(list_built_in_classes(base)))
    keywords = st.sampled_from(["", *(f"{name}=" for name in cls.field_types)])
    literals = st.sampled_from(ARBITRARY_LITERALS) | st.sampled_from(ARBITRARY_LITERALS[:5])
    if depth > 0:
        literals |= arbitrary_calls(base, depth - 1)
    arguments = sorted(draw(st.lists(st.tuples(keywords, literals), max_size=3)))
    return f"{cls.name}({', '.join(map(''.join, arguments))})"


def check_round_trip(spec, base):
    """Returns False if `spec` is rejected. Otherwise asserts that its repr is a fixed point."""
    try:
        instances = parse_spec_grid(spec, base, 10)
    except nlg.InputError:
        return False
    for printed in map(repr, instances):
        assert repr(parse_spec(printed, base)) == printed
    return True


@for_each_spec_base
def test_well_typed_specs_round_trip_through_repr(base):
    was_accepted = []

    @fuzz_settings
    @given(well_typed_specs(base))
    def check_spec(spec):
        was_accepted.append(check_round_trip(spec, base))

    check_spec()
    assert sum(was_accepted) / len(was_accepted) >= MIN_ROUND_TRIP_RATE


@pytest.mark.filterwarnings("ignore:.*invalid (escape|.* literal)")
@for_each_spec_base
@fuzz_settings
@given(st.data())
def test_malformed_spec_is_rejected_or_round_trips(base, data):
    arbitrary_spec = " + ".join(data.draw(st.lists(arbitrary_calls(base), min_size=1, max_size=2)))
    check_round_trip(arbitrary_spec, base)
    for spec in arbitrary_spec, data.draw(well_typed_specs(base)):
        check_round_trip(apply_edits(spec, data.draw(text_edits)), base)


@pytest.mark.parametrize("file_name", TASK_FILES)
@fuzz_settings
@given(text_edits)
def test_corrupted_file_is_rejected_with_its_path_or_gives_valid_examples(
    tmp_path_factory, file_name, edits
):
    task, content = TASK_FILES[file_name]
    directory = tmp_path_factory.getbasetemp()
    path = samples.write_file(directory, file_name, apply_edits(content, edits))
    try:
        examples = nlg.read_examples(path, task)
    except nlg.InputError as error:
        assert str(error).startswith(path)
    else:
        for example in examples:
            assert "\n" not in linearise(example.prompt, TASKS[task])
            assert all(text and text == text.strip() for text in example.references)


@pytest.mark.parametrize("notation", sorted(set(TASKS.values()) - {"text"}))
@fuzz_settings
@given(st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=14).map("".join))
def test_any_source_is_rejected_or_linearizes_to_one_line(notation, source):
    with contextlib.suppress(nlg.InputError):
        assert "\n" not in linearise(source, notation)
