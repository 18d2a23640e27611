"""A sweep resumes, computes only what is missing, and never reuses a stale result."""

import dataclasses
import json
import runpy
import signal
import subprocess
import sys

import pytest

import nlg_jax as nlg
from nlg_jax.generation import batch_plan
from nlg_jax.generation.job import GenerationJob
from nlg_jax.reporting.storage import CacheKind
from nlg_jax.sweeps import cache_keys
from nlg_jax.sweeps.store import SweepStore
from tests import reference_gpt2
from tests.sweeps.helpers import PROMPTS, create_config, read_first_seed

pytestmark = pytest.mark.usefixtures("skip_report")

NO_WORK = (0, [])
# Ten stochastic and two deterministic settings.
DECODER_GRID = [
    "top_p([0.5, 0.7, 0.9, 0.99])",
    "temperature([0.5, 2]) + top_k([2, 5, 9])",
    "greedy(draft_tokens=0)",
    "beam(2)",
]
# Prints the number of compiled decode loops and kills itself, one batch into the given run.
KILLED_SWEEP_SCRIPT = f"""
import itertools, signal, sys
import nlg_jax as nlg
from nlg_jax.generation import batch_plan
from nlg_jax.generation.job import GenerationJob
from tests.sweeps.helpers import create_config

model, workdir, fatal_run_index = sys.argv[1:]
iterate_batches = GenerationJob.iterate_batches
run_indices = itertools.count()

def iterate_until_killed(job, **options):
    is_fatal_run = next(run_indices) == int(fatal_run_index)
    for batch in iterate_batches(job, **options):
        yield batch
        if batch and is_fatal_run:
            print(batch_plan.run_steps._cache_size(), flush=True)
            signal.raise_signal(signal.SIGKILL)

GenerationJob.iterate_batches = iterate_until_killed
nlg.compare(create_config(model, workdir, decoders={DECODER_GRID}, seeds=[0, 1, 2]))
"""
USER_TRANSFORM_SOURCE = """
import nlg_jax as nlg
SCALE = {scale}
class Scaled(nlg.Transform):
    def apply(self, state, scores, history):
        return SCALE * scores
"""
USER_METRIC_SOURCE = """
import nlg_jax as nlg
from metric_helper import VALUE
class Constant(nlg.Metric):
    def compute(self, corpus):
        return VALUE
"""


def read_cache_files(workdir):
    paths = [*workdir.glob("texts/*"), *workdir.glob("scores/*")]
    return {path.name: path.read_bytes() for path in paths if not path.name.startswith(".")}


@pytest.mark.slow
def test_sweep_killed_twice_writes_same_files_as_uninterrupted_sweep(lm, tmp_path, work_log):
    config = create_config(lm.name, tmp_path / "expected", decoders=DECODER_GRID, seeds=[0, 1, 2])
    batch_plan.run_steps.clear_cache()
    expected = nlg.compare(config)
    total_count, _ = work_log.pop()
    assert len(expected.rows) == 1 + 12
    assert total_count == len(PROMPTS) * (10 * 3 + 2)
    assert batch_plan.run_steps._cache_size() == 4  # One for each entry of DECODER_GRID.

    workdir = tmp_path / "killed"
    for run_index, compilation_count in (2, 1), (15, 2):
        command = [sys.executable, "-c", KILLED_SWEEP_SCRIPT, lm.name, workdir, str(run_index)]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == -signal.SIGKILL, process.stderr
        assert int(process.stdout) == compilation_count
        [journal_path] = workdir.glob("texts/*.partial")
        journal = journal_path.read_bytes()
        journal_path.write_bytes(journal + b'[{"id": "p0", "prom')
    assert not nlg.Results.read(workdir).finished

    nlg.compare(dataclasses.replace(config, workdir=workdir))
    saved_count = (2 + 15) * len(PROMPTS) + journal.count(b"\n")
    assert work_log.generation_count == total_count - saved_count
    assert read_cache_files(workdir) == read_cache_files(tmp_path / "expected")
    assert nlg.Results.read(workdir).table().csv() == expected.table().csv()


def test_moved_workdir_computes_only_new_runs_and_metrics(lm, tmp_path, work_log):
    original = nlg.compare(create_config(lm.name, tmp_path / "original"))
    work_log.pop()
    workdir = (tmp_path / "original").rename(tmp_path / "moved")
    for overrides, expected_work in (
        ({}, NO_WORK),
        ({"metrics": ["length", "seq_rep(1)"]}, (0, ["length", "length"])),
        ({"decoders": ["top_p([0.8, 0.9])"]}, (len(PROMPTS), ["seq_rep"])),
        ({"seeds": [0, 1]}, (len(PROMPTS), ["seq_rep"])),
        ({}, NO_WORK),
    ):
        results = nlg.compare(create_config(lm.name, workdir, batch_size=3, **overrides))
        assert work_log.pop() == expected_work
    assert results.table().csv() == original.table().csv()


def test_interrupted_run_resumes_with_another_batch_size(lm, tmp_path, monkeypatch, work_log):
    expected = nlg.compare(create_config(lm, tmp_path / "expected"))
    work_log.pop()
    iterate_batches = GenerationJob.iterate_batches

    def interrupt_after_first_batch(job, **options):
        yield next(filter(None, iterate_batches(job, **options)))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GenerationJob, "iterate_batches", interrupt_after_first_batch)
        nlg.compare(create_config(lm, tmp_path / "resumed"))
    assert 0 < work_log.generation_count < len(PROMPTS)
    resumed = nlg.compare(create_config(lm, tmp_path / "resumed", batch_size=3))
    assert work_log.generation_count == len(PROMPTS)
    assert [generation.tokens for generation in read_first_seed(resumed, 1)] == [
        generation.tokens for generation in read_first_seed(expected, 1)
    ]


@pytest.mark.slow
def test_changed_weights_config_prompts_or_options_invalidate_results(tmp_path, work_log):
    model = reference_gpt2.write_gpt2(tmp_path / "model")
    auxiliary_model = reference_gpt2.write_gpt2(tmp_path / "auxiliary")
    prompts_path = tmp_path / "prompts.txt"
    prompts_path.write_text("a\nb\nc\nd\n")
    contrastive = [f'contrastive_decoding(amateur="{auxiliary_model}", beams=1)']
    metrics = [f'perplexity(scorer="{auxiliary_model}")', "length"]
    config = create_config(
        str(model), tmp_path / "run", prompts=(), input=prompts_path, metrics=metrics
    )

    def run_sweep(**overrides):
        nlg.compare(dataclasses.replace(config, **overrides))
        return work_log.pop()

    all_work = (4, ["perplexity", "length"])
    assert run_sweep() == all_work
    assert run_sweep(decoders=contrastive) == all_work
    assert run_sweep() == NO_WORK
    reference_gpt2.write_gpt2(auxiliary_model, seed=1)
    assert run_sweep() == (0, ["perplexity"])
    assert run_sweep(decoders=contrastive) == all_work
    reference_gpt2.write_gpt2(model, seed=2)
    assert run_sweep() == all_work
    reference_gpt2.write_gpt2(model, seed=2, layer_norm_epsilon=0.5)
    assert run_sweep() == all_work
    prompts_path.write_text("a\nb\nc\ne\n")
    assert run_sweep() == all_work
    assert run_sweep(min_new_tokens=1)[0] == 4
    assert run_sweep(end_tokens=[3])[0] == 4


def test_editing_user_transform_invalidates_generations(lm, tmp_path, work_log):
    path = tmp_path / "user_transform.py"
    for scale, expected_count in (2, len(PROMPTS)), (2, 0), (30, len(PROMPTS)):
        path.write_text(USER_TRANSFORM_SOURCE.format(scale=scale))
        decoder = runpy.run_path(str(path))["Scaled"]()
        nlg.compare(create_config(lm, tmp_path / "run", decoders=[decoder]))
        generation_count, _ = work_log.pop()
        assert generation_count == expected_count


def test_editing_module_imported_by_user_metric_invalidates_scores(lm, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "user_metric.py"
    path.write_text(USER_METRIC_SOURCE)
    for expected in (1, 22):
        (tmp_path / "metric_helper.py").write_text(f"VALUE = {expected}")
        monkeypatch.delitem(sys.modules, "metric_helper", raising=False)
        metric = runpy.run_path(str(path))["Constant"]()
        results = nlg.compare(create_config(lm, tmp_path / "run", metrics=[metric]))
        assert results.rows[1].cells["constant"].value == expected


def test_changed_package_source_invalidates_scores_only(lm, tmp_path, work_log, monkeypatch):
    config = create_config(lm, tmp_path)
    nlg.compare(config)
    work_log.pop()
    monkeypatch.setattr(cache_keys, "hash_package_source", lambda: "another commit")
    cache_keys.hash_metric_implementations.cache_clear()
    try:
        nlg.compare(config)
    finally:
        cache_keys.hash_metric_implementations.cache_clear()
    assert work_log.pop() == (0, ["seq_rep", "seq_rep"])


def test_corrupt_generations_file_is_reported_with_line_number(lm, tmp_path):
    config = create_config(lm, tmp_path)
    results = nlg.compare(config)
    path = results.directory.get_cache_path(CacheKind.GENERATIONS, results.rows[1].texts[0])
    lines = path.read_bytes().splitlines(keepends=True)
    mistyped_line = json.dumps(json.loads(lines[5]) | {"text": 1}).encode()
    for content, message in (
        ([*lines[:2], b"\xff{\n", *lines[3:]], "line 3: this row is damaged"),
        ([*lines[:5], mistyped_line], "line 6: this row is damaged"),
        ([lines[0], *lines], "line 2: this row has the unexpected prompt id 'p0'"),
        ([], "line 1: the file is empty"),
        (lines[:4], "line 5: the file ends before prompt 'p4'"),
    ):
        path.write_bytes(b"".join(content))
        with pytest.raises(nlg.InputError, match=message):
            nlg.compare(config)

    path.unlink()
    (tmp_path / "sweep.json").write_text("{")
    with pytest.raises(nlg.InputError, match=r"sweep\.json is corrupt"):
        nlg.Results.read(tmp_path)
    assert nlg.compare(config).table().csv() == results.table().csv()


@pytest.mark.parametrize(
    ("kind", "field"), [(CacheKind.SCORES, "signature"), (CacheKind.TOKEN_TRACES, "pieces")]
)
def test_cached_row_with_wrong_field_type_is_rejected(lm, tmp_path, kind, field):
    config = create_config(lm, tmp_path)
    nlg.compare(config)
    path = min((tmp_path / kind).glob("*.jsonl"))
    path.write_bytes(
        path.read_bytes().replace(f'"{field}":'.encode(), f'"{field}": 1, "":'.encode())
    )
    with pytest.raises(nlg.InputError, match=f"{path.name}, line 1: .*{field}"):
        nlg.compare(config)


def test_locked_newer_or_unrelated_workdir_is_rejected(lm, tmp_path):
    config = create_config(lm, tmp_path)
    with SweepStore(tmp_path).lock(), pytest.raises(nlg.InputError, match="Another sweep"):
        nlg.compare(config)
    (tmp_path / "sweep.json").write_text('{"format_version": 2}')
    with pytest.raises(nlg.InputError, match="format version 2"):
        nlg.compare(config)
    (tmp_path / "sweep.json").rename(tmp_path / "report.html")
    with pytest.raises(nlg.InputError, match=r"contains report\.html"):
        nlg.compare(config)
