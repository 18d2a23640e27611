"""Reading, validating and hashing local data sources."""

import os

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.data.config import DataConfig
from nlg_jax.data.sources import check_source, read_documents, source_digest
from tests.data.tasks.samples import write_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff a, b\r\n\r\né"),
        ("a.jsonl", '{"text": " a, b"}\n{"text": ""}\n{"text": "é"}\n'),
        ("a.json", '[{"text": " a, b"}, {"text": ""}, {"text": "é"}]'),
        ("a.csv", 'id,Text\n1," a, b"\n2,\n3,é\n'),
        ("a.tsv", "id\ttext\n1\t a, b\n2\t\n3\té\n"),
    ],
)
def test_every_format_gives_the_same_documents(tmp_path, name, content):
    assert list(read_documents(write_file(tmp_path, name, content), DataConfig())) == [
        " a, b",
        "",
        "é",
    ]


def test_running_text_keeps_line_endings(tmp_path):
    lines = read_documents(
        write_file(tmp_path, "a.txt", "a\r\n\n b"), DataConfig(running_text=True)
    )
    assert "".join(lines) == "a\n\n b"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "empty"),
        ("a.txt", " \n\n", "empty"),
        ("a.jsonl", '{"text": " "}', "empty"),
        ("a.csv", "text\n", "empty"),
        ("a.csv", "mr,ref\na,b\n", "no field 'text'.*'mr', 'ref'"),
        ("a.jsonl", '{"text": 3}', "must be a string"),
    ],
)
def test_empty_or_malformed_source_is_rejected(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        check_source(write_file(tmp_path, name, content), DataConfig())


@pytest.mark.parametrize("function", [check_source, source_digest])
def test_only_regular_files_are_read(function, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in ("missing", "no such file"), ("pipe", "regular"), (".", "regular"):
        with pytest.raises(InputError, match=message):
            function(str(tmp_path / name), DataConfig())


def test_digest_depends_on_the_content_and_not_the_path(tmp_path):
    original, moved, changed = (
        source_digest(write_file(tmp_path, name, content), DataConfig())
        for name, content in [("a.txt", "ab"), ("b.txt", "ab"), ("a.txt", "ac")]
    )
    assert original == moved != changed
