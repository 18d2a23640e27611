"""Serialization of generations, and validation of stored rows."""

import json
import math
from pathlib import Path

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Generation
from nlg_jax.io.generation_writer import parse_generation, serialize_generation
from nlg_jax.io.json_files import report_corrupt_row

ROW = {
    "id": 0,
    "prompt": "a",
    "text": "b",
    "tokens": [7],
    "finish_reason": "length",
    "log_prob": -1,
}
SCORES = {"log_prob": [-1.0], "entropy": [None], "rank": [1]}
TRACE = {"model": SCORES, "sampler": SCORES}


@pytest.mark.parametrize("example_id", [2**70, "7", "\ud83d\u2028é"])
def test_generation_round_trips_through_json(example_id):
    generation = Generation(
        example_id, "a", "b", [7, 8], "stop_string", -0.1, 2, -0.5, ("c",), pieces=[7, "word"]
    )
    assert parse_generation(json.loads(serialize_generation(generation).encode())) == generation


def test_null_is_parsed_as_nan():
    generation = parse_generation(ROW | {"log_prob": None, "score": None, "trace": TRACE})
    assert math.isnan(generation.log_prob) and math.isnan(generation.score)
    assert math.isnan(generation.trace.sampler.entropy[0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([ROW], "Expected `object`"),
        ({"id": 0}, "missing required field `prompt`"),
        (ROW | {"reference": ["c"]}, "unknown field `reference`"),
        (ROW | {"tokens": ["7"]}, r"\$\.tokens\[0\]"),
        (ROW | {"log_prob": "-1"}, r"\$\.log_prob"),
        (ROW | {"references": "abc"}, r"\$\.references"),
        (ROW | {"finish_reason": "done"}, r"\$\.finish_reason"),
        (ROW | {"trace": {"model": SCORES}}, "missing required field `sampler`"),
        (ROW | {"trace": TRACE | {"source": ["a"]}}, "cannot reshape"),
    ],
)
def test_invalid_row_is_rejected_with_its_line_and_field(row, message):
    with (
        pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{message}"),
        report_corrupt_row(Path("a.jsonl"), 3),
    ):
        parse_generation(row)
