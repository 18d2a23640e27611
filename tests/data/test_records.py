"""The record reader, on valid and malformed text, JSONL, JSON, CSV and TSV files."""

import csv
import io
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nlg_jax.core.errors import InputError
from nlg_jax.data.records import (
    drop_trailing_blank_lines,
    read_line_records,
    read_records,
)
from nlg_jax.io import json_reader, text_reader
from nlg_jax.io.text_reader import read_lines
from tests.data.tasks.samples import write_file

EXPECTED_ROWS = [{"prompt": "Red, green", "id": "a"}, {"prompt": 'Café "Nord"', "id": "b"}]
TABLE = 'id,prompt\na,"Red, green"\nb,"Café ""Nord"""\n'
JSON_LINES = [json.dumps(row) for row in EXPECTED_ROWS]


def read_fields(path):
    return [record.fields for record in read_records(path, required=["prompt"], optional=["id"])]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", TABLE),
        ("UPPER.CSV", TABLE.rstrip()),
        ("semicolons.csv", 'id;prompt\na;Red, green\nb;"Café ""Nord"""\n'),
        ("tabs.tsv", 'id\tprompt\na\tRed, green\nb\tCafé "Nord"\n'),
        ("header.csv", TABLE.replace("id,prompt", " ID ,Prompt ")),
        ("spaced.csv", '"id", "prompt"\na, "Red, green"\nb, "Café ""Nord"""\n'),
        ("empty_rows.csv", "\n" + TABLE.replace("\nb", '\n,\n\n  \n"",""\nb') + "\n\n"),
        ("title.csv", "Colours,\n" + TABLE),
        ("notes.csv", "Colours, places, more\nMade,today\n\n" + TABLE),
        ("excel.csv", "sep=,\n" + TABLE),
        ("trailing.csv", TABLE.replace("\n", ",,\n")),
        ("index.csv", ',id,prompt\n0,a,"Red, green"\n1,b,"Café ""Nord"""\n'),
        ("joined.csv", TABLE.replace("\nb", "\n\ufeffid,prompt\nb")),
        ("joined.jsonl", "\n\ufeff".join(JSON_LINES)),
        ("clean.jsonl", "\n\n".join(JSON_LINES)),
        ("case.jsonl", "\n".join(JSON_LINES).replace('"prompt"', '"Prompt"', 1)),
        ("clean.json", json.dumps(EXPECTED_ROWS, indent=2)),
        ("nan.json", json.dumps([{**row, "loss": float("nan")} for row in EXPECTED_ROWS])),
    ],
)
def test_file_variants_give_the_same_records(tmp_path, name, content, byte_order_mark, newline):
    assert (
        read_fields(write_file(tmp_path, name, byte_order_mark + content.replace("\n", newline)))
        == EXPECTED_ROWS
    )


def test_plain_text_keeps_spaces_and_unicode_separators(tmp_path):
    path = write_file(tmp_path, "wiki.raw", " a \r\n\n \t\nb\u2028c\x0cd")
    assert read_fields(path) == [{"prompt": " a "}, {"prompt": "b\u2028c\x0cd"}]
    assert list(read_lines(path)) == [" a \n", "\n", " \t\n", "b\u2028c\x0cd"]


def test_single_column_csv_keeps_commas_and_quoted_blanks(tmp_path):
    path = write_file(tmp_path, "a.csv", 'prompt\nRed, "green"; blue\n\n"a, b"\n""\n"\n\n"\n')
    assert [row["prompt"] for row in read_fields(path)] == [
        'Red, "green"; blue',
        "a, b",
        "",
        "\n\n",
    ]


def test_optional_fields_without_a_value_are_omitted(tmp_path):
    assert read_fields(write_file(tmp_path, "a.csv", "id,prompt\n,x\n7,\n")) == [
        {"prompt": "x"},
        {"prompt": "", "id": "7"},
    ]
    assert read_fields(write_file(tmp_path, "a.jsonl", '{"prompt": "x", "id": null}')) == [
        {"prompt": "x"}
    ]


@pytest.mark.parametrize("line", ["Call, text, or write", "text me", "A title\tA text", '{"a": 1}'])
def test_prose_is_not_detected_as_a_header(tmp_path, line):
    assert read_fields(write_file(tmp_path, "a.txt", line)) == [{"prompt": line}]


def test_list_literal_in_a_references_cell_is_rejected(tmp_path):
    path = write_file(tmp_path, "a.csv", "prompt,references\nx,[laughs]\ny,\"['a', 'b']\"\n")
    with pytest.raises(InputError, match="line 3: 'references' looks like a list"):
        list(read_records(path, required=["prompt"], optional=["references"]))


@pytest.mark.parametrize(
    "literal", ["NaN", "-Infinity", "1e999", "0.1", "-0.0", "9" * 30, r'"\ud83d \udc00\u0000"']
)
@pytest.mark.parametrize(("name", "template"), [("a.json", "[%s]"), ("a.jsonl", "%s")])
def test_json_values_match_the_standard_library(tmp_path, name, template, literal):
    [row] = read_fields(write_file(tmp_path, name, template % f'{{"prompt": {literal}}}'))
    assert repr(row["prompt"]) == repr(json.loads(literal))


def test_exact_field_name_takes_precedence(tmp_path):
    assert read_fields(write_file(tmp_path, "a.csv", "Prompt,prompt\nx,y\n")) == [{"prompt": "y"}]


@pytest.mark.parametrize(
    ("name", "content", "locations"),
    [
        ("a.txt", "x\n\ny", ["line 1", "line 3"]),
        ("a.csv", 'Title\n\nid,prompt\n1,"x\ny"\n\n2,z\n', ["line 4", "line 7"]),
        ("a.jsonl", "\n".join(["", *JSON_LINES]), ["line 2", "line 3"]),
        ("a.json", json.dumps(EXPECTED_ROWS, indent=2), ["line 2 (item 1)", "line 6 (item 2)"]),
    ],
)
def test_record_location_is_its_first_line(tmp_path, name, content, locations):
    path = write_file(tmp_path, name, content)
    actual = [record.location for record in read_records(path, required=["prompt"])]
    assert actual == [f"{path}, {location}" for location in locations]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *[(f"a.{suffix}", " \n", "is empty") for suffix in ("txt", "csv", "jsonl", "json")],
        ("a.csv", "id,prompt\n", "is empty"),
        ("a.json", "[ ]", "is empty"),
        ("a.csv", "Title\n\nid;text\n1;x\n", "line 3: .* 'prompt'. Found 'id', 'text'"),
        ("a.csv", "text\nRed, green\n", r"line 1: .* Found 'text'\."),
        ("a.csv", "kind,text\nprompt,x\nreply,y\n", "Found 'kind', 'text'"),
        ("a.csv", "Made,today\nid,prompt\n1,x\n", "If line 2 is the header, put an empty row"),
        ("a.csv", "Prompt\nid;prompt\n1;x\n", "line 1: either this line or line 2"),
        ("a.csv", "Prompt,v2\n\nid,prompt\n1,x\n", "line 1: either this line or line 3"),
        ("a.csv", "id,prompt\n1,#NAME?\n", r"line 2: 'prompt' is #NAME\?"),
        pytest.param("a.csv", "a," * 16_384 + "prompt", "at most 16,384 columns", id="wide"),
        ("a.txt", "ID\tPrompt\n1\tx\n", "line 1: this line has field names"),
        ("a.csv.txt", TABLE, "line 1: this line has field names"),
        ("a.jsonl.txt", "\n".join(JSON_LINES), "line 1: this line has field names"),
        ("a.txt", "Prompt\nx\n", "line 1: 'prompt' looks like a header"),
        ("a.csv", "prompt,prompt\nx,y\n", "several fields"),
        ("a.csv", "id,prompt\n1,x\n2,Red, green\n", "line 3: the header has 2 .* has 3"),
        ("a.csv", "prompt,id\nRed, green,\n", "line 2: the header has 2 .* has 3"),
        ("a.csv", "id,prompt,\n1,Red, green\n", "line 2: the header has 2 .* has 3"),
        ("a.csv", "id,prompt\n1\n", "line 2: the header has 2 .* has 1"),
        ("a.tsv", 'id\tprompt\n1\t"x\n2\ty\n', "line 2: a quote is never closed"),
        ("a.jsonl", JSON_LINES[0] + '\n{"text": 1}', "line 2: .* Found 'text'"),
        ("a.jsonl", JSON_LINES[0] + '\n{"prompt": ', "line 2: invalid JSON"),
        ("a.jsonl", json.dumps(EXPECTED_ROWS), "line 1: this is not an object.* .json"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", "\n".join(JSON_LINES), "line 1: expected a list.* .jsonl"),
        ("a.json", '[\n{"prompt":\n x}]', "line 3: invalid JSON"),
        ("a.json", f"[{JSON_LINES[0]}\n", "line 2: expected ',' or ']'"),
        ("a.json", '["x"]', "object as item 1"),
        ("a.json", f"[{JSON_LINES[0]}]\n[]", "line 2: text follows"),
        ("a.txt", "x\nCafé\n".encode("latin-1"), "line 2: this is not UTF-8"),
        ("a.json", '[\n{"prompt": "Café"}]'.encode("latin-1"), "line 2: this is not UTF-8"),
        ("a.csv", TABLE.encode("utf-16"), "line 1: this is not UTF-8"),
    ],
)
def test_malformed_file_is_rejected_with_its_location(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_fields(write_file(tmp_path, name, content))


def test_missing_file_and_extra_plain_text_field_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent.csv: No such file"):
        read_fields(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="plain text, which has no field 'id'"):
        list(read_records(write_file(tmp_path, "a.txt", "x"), required=["prompt", "id"]))


@pytest.mark.parametrize(
    ("value", "message"), [(7, "must be a string"), ("\ud83d", "lone surrogate")]
)
def test_get_text_rejects_non_strings_and_surrogates(tmp_path, value, message):
    path = write_file(tmp_path, "a.jsonl", json.dumps({"prompt": value}))
    with pytest.raises(InputError, match=f"line 1: 'prompt' .*{message}"):
        next(read_records(path, required=["prompt"])).get_text("prompt")


@pytest.mark.parametrize(
    ("name", "template", "filler_text"),
    [
        ("a.txt", "%s", "xx"),
        ("a.csv", 'id,prompt\n1,"%s"', "x\n"),
        ("a.jsonl", '{"prompt": "%s"}', "xx"),
        ("a.json", '[{"prompt": "%s"}]', "xx"),
    ],
)
def test_row_above_the_length_limit_is_rejected(tmp_path, monkeypatch, name, template, filler_text):
    monkeypatch.setattr(text_reader, "MAX_ROW_LENGTH", 200_000)
    assert (
        read_fields(write_file(tmp_path, name, template % (filler_text * 99_000)))[0]["prompt"]
        == filler_text * 99_000
    )
    for count in (101_000, 500_000):
        with pytest.raises(InputError, match="200,000 characters"):
            read_fields(write_file(tmp_path, name, template % (filler_text * count)))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_peak_memory_is_far_below_the_file_size(tmp_path, name):
    rows = [json.dumps({"prompt": "x" * 2000})] * 2000
    contents = {
        "a.txt": ("x" * 2000 + "\n") * 2000,
        "a.csv": "prompt\n" + "\n".join(rows),
        "a.jsonl": "\n".join(rows),
        "a.json": f"[{','.join(rows)}]",
    }
    path = write_file(tmp_path, name, contents[name])
    tracemalloc.start()
    count = sum(1 for _ in read_records(path, required=["prompt"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < Path(path).stat().st_size / 4


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(' ,;\t\n"\\[]{}é\u2028a', max_size=12), min_size=1), st.integers(1, 9))
def test_output_of_standard_library_writers_round_trips(tmp_path_factory, texts, block_length):
    directory = tmp_path_factory.mktemp("round_trip")
    rows = [{"prompt": text, "id": str(index)} for index, text in enumerate(texts)]
    for delimiter in ",;\t":
        table = io.StringIO()
        writer = csv.DictWriter(table, ["id", "prompt"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
        try:
            assert read_fields(write_file(directory, "a.csv", table.getvalue())) == rows
        except InputError as error:  # The same bytes are also unquoted TSV with more rows.
            assert delimiter == "\t" and "also a whole row" in str(error)
            assert any("\t" in text.partition("\n")[2] for text in texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "BLOCK_LENGTH", block_length)
        assert (
            read_fields(write_file(directory, "a.json", json.dumps(rows, ensure_ascii=False)))
            == rows
        )


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.tsv", 'id\tprompt\n1\tx\n2\t"Stop, he said\n3\ty\n\n4\t5 feet 2"\n5\tz\n', 3),
        ("a.tsv", 'prompt\tid\n"Stop\ta\nGo"\tb\n', 2),
        ("a.tsv", 'prompt\nx\n"Stop\nGo"\n', 3),
        ("a.csv", 'id;prompt\nq9;"Stop\nq10;Go"\n', 2),
    ],
)
def test_stray_quote_that_would_merge_rows_is_rejected(tmp_path, name, content, line):
    with pytest.raises(InputError, match=f"line {line}: the quote .* also a whole row"):
        read_fields(write_file(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "template", "text"),
    [
        ("a.tsv", 'id\tprompt\n1\t"%s"\n', "two\nlines"),
        ("a.tsv", 'id\tprompt\n1\t"%s"\n', "if x:\n\treturn"),
        ("a.csv", 'id,prompt\n1,"%s"\n', "Dear Sam\nHello, again"),
    ],
)
def test_quoted_cell_may_span_lines(tmp_path, name, template, text):
    assert read_fields(write_file(tmp_path, name, template % text)) == [{"id": "1", "prompt": text}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "```csv\nprompt\nx\n```\n", "line 1: this is a Markdown code fence"),
        (
            "a.json",
            f"```json\n{json.dumps(EXPECTED_ROWS)}\n```\n",
            "line 1: this is a Markdown code fence",
        ),
        ("a.jsonl", f"{JSON_LINES[0]}\n// Checked\n", "line 2: JSON allows no comments"),
        ("a.json", f"[{JSON_LINES[0]},\n]", "line 2: JSON allows no comma before"),
    ],
)
def test_code_fences_comments_and_trailing_commas_are_reported(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_fields(write_file(tmp_path, name, content))


def test_lone_carriage_return_ends_a_line_only_in_a_file_without_line_feeds(tmp_path):
    assert list(read_lines(write_file(tmp_path, "a.txt", "a\rb\r\nc\nd\r"))) == [
        "a\rb\n",
        "c\n",
        "d\n",
    ]
    assert list(read_lines(write_file(tmp_path, "a.txt", "a\r\rb"))) == ["a\n", "\n", "b"]


def test_dotted_field_name_selects_a_nested_value(tmp_path):
    rows = [{"Choices": [{"text": "a"}, {"text": "b"}], "runs": {"0": "c"}, "v1.0": "d"}]
    path = write_file(tmp_path, "a.json", json.dumps(rows))
    expected = {"choices.1.text": "b", "runs.0": "c", "v1.0": "d"}
    assert next(read_records(path, required=list(expected))).fields == expected
    with pytest.raises(InputError, match=r"in 'choices': there is no field '2'. Found '0', '1'"):
        next(read_records(path, required=["choices.2.text"]))
    with pytest.raises(InputError, match=r"'runs' must be a string.* FIELD\.0"):
        next(read_records(path, required=["runs"])).get_text("runs")


def test_get_text_unwraps_only_a_single_item_list(tmp_path):
    path = write_file(tmp_path, "a.jsonl", '{"prompt": ["a"]}\n{"prompt": ["a", "b"]}')
    first, second = read_records(path, required=["prompt"])
    assert first.get_text("prompt") == "a"
    with pytest.raises(InputError, match="line 2: 'prompt' must be a string"):
        second.get_text("prompt")


@pytest.mark.parametrize(
    ("outputs", "references", "expected"),
    [
        ("a\nb\n", "c\n\n\n\n", [["a", "b"], ["c", ""]]),
        ("\n\n\n", "\nc\n", [["", ""], ["", "c"]]),
        ("a\n \n", "b\nc\nd\n", [["a", " "], ["b", "c", "d"]]),
    ],
)
def test_trailing_blank_line_is_kept_only_if_another_file_has_text_there(
    tmp_path, outputs, references, expected
):
    files = [
        read_line_records(write_file(tmp_path, "a.txt", content), "text")
        for content in (outputs, references)
    ]
    trimmed = drop_trailing_blank_lines(*files)
    assert [[record.get_text("text") for record in records] for records in trimmed] == expected
