"""Every reader takes an explicit encoding, and rejects bytes that are invalid in it."""

import json
import tarfile

import pytest

import nlg_jax as nlg
from nlg_jax.data.corpus import Corpus
from nlg_jax.data.prompts import read_prompts
from nlg_jax.data.sources import read_documents
from tests.data.tasks import samples
from tests.data.tasks.samples import write_file

PROMPT_FILES = {
    "a.txt": "Crème\r\n“5 €”\r\n",
    "a.csv": "id;prompt\r\n0;Crème\r\n1;“5 €”\r\n",
    "a.jsonl": '{"prompt": "Crème"}\n{"prompt": "“5 €”"}\n',
    "a.json": '[{"prompt": "Crème"}, {"prompt": "“5 €”"}]',
}
TASK_FILES = {
    "e2e": ("a.csv", samples.E2E),
    "rnnlg": ("a.json", samples.RNNLG),
    "webnlg": ("a.xml", samples.WEBNLG),
    "amr": ("a.txt", samples.AMR),
    "personachat": ("a.txt", samples.PERSONACHAT),
    "dailydialog": ("a.txt", samples.DAILYDIALOG),
    "summarisation": ("a.json", json.dumps(samples.DIALOGUES, ensure_ascii=False)),
    "parallel": ("a.txt", "Crème\nbrûlée\n"),
}


@pytest.mark.parametrize("file_name", PROMPT_FILES)
@pytest.mark.parametrize(
    ("encoding", "byte_order_mark"),
    [("cp1252", ""), ("utf-16", ""), ("utf-16-le", ""), ("utf-16-be", "\ufeff")],
)
def test_prompts_are_read_only_with_their_encoding(tmp_path, file_name, encoding, byte_order_mark):
    path = write_file(
        tmp_path, file_name, (byte_order_mark + PROMPT_FILES[file_name]).encode(encoding)
    )
    examples = read_prompts(path, encoding=encoding)
    assert [example.prompt for example in examples] == ["Crème", "“5 €”"]
    with pytest.raises(nlg.InputError, match="--encoding="):
        read_prompts(path)


@pytest.mark.parametrize("task", TASK_FILES)
def test_tasks_are_read_with_an_encoding(tmp_path, task):
    file_name, content = TASK_FILES[task]
    expected = nlg.read_examples(write_file(tmp_path, file_name, content), task)
    write_file(tmp_path, file_name, content.encode("utf-16-le"))
    assert nlg.read_examples(tmp_path / file_name, task, encoding="utf-16-le") == expected


def test_nul_check_rejects_ascii_only_utf16_and_archives(tmp_path):
    path = write_file(tmp_path, "a.txt", "one\ntwo\n".encode("utf-16-le"))
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(write_file(tmp_path, "b.txt", "one\n"), "b.txt")
    for source in path, str(tmp_path / "a.tar"):
        with pytest.raises(nlg.InputError, match="line 1: this has a NUL"):
            read_prompts(source)
        with pytest.raises(nlg.InputError, match="line 1: this has a NUL"):
            list(read_documents(source, nlg.DataConfig(running_text=True)))


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("ansi-ish", "Unknown encoding 'ansi-ish'"),
        ("base64", "Unknown encoding 'base64'"),
        ("utf-16", "a.txt is not UTF-16 text"),
        ("cp1252", "line 2: this is not CP1252 text"),
    ],
)
def test_wrong_encoding_is_reported(tmp_path, encoding, message):
    with pytest.raises(nlg.InputError, match=message):
        read_prompts(write_file(tmp_path, "a.txt", b"a\n\x81\n."), encoding=encoding)


def test_tokenized_corpus_is_not_reused_under_another_encoding(lm, tmp_path):
    path = write_file(tmp_path, "a.txt", "é")
    token_counts = [
        Corpus.prepare(
            path,
            nlg.DataConfig(encoding=encoding),
            lm.tokenizer,
            tmp_path,
            start_token=0,
            end_token=0,
        ).tokens
        for encoding in ("utf-8", "latin-1")
    ]
    assert token_counts == [3, 5]  # The UTF-8 bytes of "é" or "Ã©", and the end token.
