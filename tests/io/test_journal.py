"""The journal through which sweeps and `generate_to_file` save each batch."""

import json
import resource
import threading

import numpy as np
import pytest

import nlg_jax as nlg
from nlg_jax.core.results import Generation, TokenScores, Trace
from nlg_jax.io.generation_writer import parse_generation, serialize_generation
from nlg_jax.io.journal import write_resumable


def make_row(prompt_id, sample=0, text="text"):
    return Generation(prompt_id, "prompt", text, [1], "length", -1.0, sample)


def run_writer(directory, batches, **options):
    """Returns the ids that the writer reported as finished, and the rows that it wrote."""
    finished_ids = set()

    def generate_batches(ids):
        finished_ids.update(ids)
        return batches

    paths = directory / "out.jsonl", directory / "journal"
    return finished_ids, write_resumable(*paths, generate_batches, list, **options)


def write_journal(directory, batches):
    def generate_batches():
        yield from batches
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_writer(directory, generate_batches())
    return (directory / "journal").read_bytes()


def test_partly_written_batch_is_dropped_at_any_truncation_point(tmp_path):
    first = [make_row("a"), make_row("a", 1)]
    second = [make_row("b"), make_row("b", 1)]
    lines = write_journal(tmp_path, [first, second]).splitlines(keepends=True)
    for tail in lines[2][:9], lines[2], lines[2] + lines[3][:-1]:
        (tmp_path / "journal").write_bytes(b"".join(lines[:2]) + tail)
        assert write_journal(tmp_path, [second]) == b"".join(lines)


def test_prompt_with_missing_samples_is_generated_again(tmp_path):
    write_journal(tmp_path, [[make_row("a"), make_row("b")], [make_row("a", 1)]])
    finished_ids, rows = run_writer(tmp_path, [[make_row("b"), make_row("b", 1)]], num_samples=2)
    assert finished_ids == {"a"}
    assert sorted((row.id, row.sample) for row in rows) == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


def test_corrupt_journal_is_reported_and_kept(tmp_path):
    content = write_journal(tmp_path, [[make_row("a")]]) + b"{\n"
    (tmp_path / "journal").write_bytes(content)
    with pytest.raises(nlg.InputError, match="journal, line 2: this row is damaged"):
        run_writer(tmp_path, [])
    assert (tmp_path / "journal").read_bytes() == content


def test_second_writer_waits_for_the_first(tmp_path):
    second = threading.Thread(target=run_writer, args=(tmp_path, [[make_row("a", text="second")]]))

    def generate_batches():
        second.start()
        second.join(timeout=0.3)
        assert second.is_alive()
        yield [make_row("a", text="first")]

    run_writer(tmp_path, generate_batches())
    second.join()
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == "second"


def test_write_error_reports_journal_path_and_keeps_rows(tmp_path):
    batches = [[make_row("a")], [make_row("b", text="x" * 2000)]]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=str(tmp_path / "journal")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            run_writer(tmp_path, batches)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run_writer(tmp_path, batches[1:]) == ({"a"}, [*batches[0], *batches[1]])


def test_traces_and_nan_round_trip():
    values = np.random.default_rng(0).random((4, 3), np.float32)
    values[0, 1] = np.nan
    scores = TokenScores(np.arange(3), values[0], values[1], np.array([1, 5, 2]))
    trace = Trace(scores, scores, ["a", "b"], values[2:].T, values[1])
    line = serialize_generation(
        Generation(0, "", "", [0, 1, 2], "failed", np.nan, score=np.nan, trace=trace)
    )
    assert serialize_generation(parse_generation(json.loads(line))) == line
