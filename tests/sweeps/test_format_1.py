"""Files that nlg_jax 0.1.0 wrote with the tiny GPT-2 still open, report and resume.

format_1 has a sweep with `diversity`. format_1_files has a greedy sweep of 3 new tokens, the
journal of its first batch, and an output file of `generate`.
"""

import json
import shutil
from pathlib import Path

import pytest

import nlg_jax as nlg
from nlg_jax.data.prompts import Example, read_prompts
from nlg_jax.io.generation_writer import parse_generation, serialize_generation
from nlg_jax.reporting.storage import CacheKind, read_rows
from nlg_jax.sweeps.store import SweepStore
from tests.sweeps.helpers import create_config, read_first_seed


@pytest.fixture
def diversity_workdir(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1") / "sweep", tmp_path / "sweep")


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1_files"), tmp_path / "files")


def test_report_marks_cells_as_outdated(diversity_workdir):
    html = nlg.write_report(diversity_workdir).read_text(encoding="utf-8")
    assert "An earlier nlg_jax computed these cells" in html
    header, human_row, *_ = nlg.Results.read(diversity_workdir).table().format_rows()
    assert (header[1], human_row[1]) == ('diversity(unit="words")', "100.00\n[100.00, 100.00]")


@pytest.mark.usefixtures("skip_report")
def test_rerun_reproduces_tokens_and_replaces_outdated_cells(lm, diversity_workdir):
    old_results = nlg.Results.read(diversity_workdir)
    pairs = [("We", "sat down"), ("It", "is late"), ("They", "left")]
    config = create_config(
        lm,
        diversity_workdir,
        prompts=[Example(index, prompt, (text,)) for index, (prompt, text) in enumerate(pairs)],
        decoders=["top_k(5)"],
        metrics=['diversity(unit="words")'],
    )
    results = nlg.compare(config)
    assert results.rows[0].cells["diversity"].low < 50
    assert "earlier" not in results.table().caption
    assert [generation.tokens for generation in read_first_seed(results, 1)] == [
        generation.tokens for generation in read_first_seed(old_results, 2)
    ]


def test_sweep_opens(directory):
    results = nlg.Results.read(directory / "sweep")
    lengths = [(row.decoder, row.cells["length"].value) for row in results.rows]
    assert lengths == [("human", 3), ("greedy", 3)]
    [(first, second, _)] = results.read_generations(results.rows[1])
    assert (first.id, first.references, first.tokens) == ("a", (" two",), [100, 194, 194])
    assert (second.id, second.references) == (7, (" fox",))
    assert len(results.read_token_traces(results.rows[1])) == 3
    with SweepStore(directory / "sweep").lock():
        assert "greedy" in results.table().markdown()


def test_interrupted_run_resumes_from_journal(directory):
    results = nlg.Results.read(directory / "sweep")
    expected = read_first_seed(results, 1)
    [key] = results.rows[1].texts
    store = SweepStore(directory / "sweep")
    path = store.get_cache_path(CacheKind.GENERATIONS, key)
    path.unlink()
    (directory / "journal.partial").rename(path.with_suffix(".partial"))

    def generate_batches(finished_ids):
        assert finished_ids == {"a", 7}
        yield expected[2:]

    ids = [generation.id for generation in expected]
    actual = store.load_or_generate(key, ids, generate_batches, finalize=list)
    assert [row.tokens for row in actual] == [row.tokens for row in expected]


def test_generate_output_opens(directory):
    path = directory / "output.jsonl"
    generations = read_rows(path, parse_generation)
    assert "".join(map(serialize_generation, generations)).encode() == path.read_bytes()
    assert [example.prompt for example in read_prompts(path)] == ["One", "Red"]
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert nlg.evaluate(rows, ["length"])["length"].value == 3
