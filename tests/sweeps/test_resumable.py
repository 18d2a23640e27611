"""`generate_to_file` resumes after an interruption."""

import dataclasses
import json
import stat
import subprocess
import sys

import pytest

import nlg_jax as nlg
from nlg_jax.data.prompts import Example
from nlg_jax.generation.job import GenerationJob
from tests import reference_gpt2

PROMPTS = [
    Example(f"p{index}", "xy"[index % 2] * (1 + index * 5 % 7), (f"reference {index}",))
    for index in range(12)
]
OPTIONS = {"max_new_tokens": 8, "batch_size": 4}
ITERATE_BATCHES = GenerationJob.iterate_batches

# Runs the command, and sends itself a signal after two batches.
KILLED_COMMAND_SCRIPT = """
import itertools, signal, sys
from nlg_jax.cli.main import main
from nlg_jax.generation.job import GenerationJob

signal.signal(signal.SIGINT, signal.default_int_handler)
signal_name = sys.argv.pop(1)
iterate_batches = GenerationJob.iterate_batches

def kill_after_two_batches(job, **options):
    yield from itertools.islice(filter(None, iterate_batches(job, **options)), 2)
    signal.raise_signal(signal.Signals[signal_name])
GenerationJob.iterate_batches = kill_after_two_batches
main()
"""


def write_output(lm, output, prompts=PROMPTS, decoder="top_p(0.9)", **overrides):
    return nlg.generate_to_file(lm, prompts, decoder, output, **OPTIONS | overrides)


def record_rows(monkeypatch, *, interrupt_after=None):
    """Returns a list that collects the generated rows. Interrupts at `interrupt_after` rows."""
    decoded = []

    def record_batches(job, **options):
        for batch in ITERATE_BATCHES(job, **options):
            decoded.extend(batch)
            yield batch
            if interrupt_after is not None and len(decoded) >= interrupt_after:
                raise KeyboardInterrupt

    monkeypatch.setattr(GenerationJob, "iterate_batches", record_batches)
    return decoded


def interrupt_generation(monkeypatch, lm, output, **overrides):
    decoded = record_rows(monkeypatch, interrupt_after=4)
    with pytest.raises(KeyboardInterrupt):
        write_output(lm, output, **overrides)
    return decoded


@pytest.mark.slow
def test_command_resumes_after_sigkill_and_ctrl_c(lm, tmp_path, monkeypatch):
    prompts = [f"prompt {index * 7 % 30}" for index in range(30)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    write_output(lm, tmp_path / "expected.jsonl", prompts, min_new_tokens=8)
    flags = [f"--model={lm.name}", f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out.jsonl"]
    flags += ["--decoder=top_p(0.9)", "--max_new_tokens=8", "--min_new_tokens=8", "--batch_size=4"]
    for signal_name, status, row_count in ("SIGKILL", -9, 8), ("SIGINT", 130, 16):
        command = [sys.executable, "-c", KILLED_COMMAND_SCRIPT, signal_name, "generate", *flags]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        [journal] = tmp_path.glob("out.jsonl*")
        ids = [json.loads(line)["id"] for line in journal.read_text().splitlines()]
        assert len(ids) == len(set(ids)) == row_count
    assert "Saved 16 rows" in process.stderr
    subprocess.run([sys.executable, "-m", "nlg_jax", "generate", *flags], check=True)
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "expected.jsonl").read_text()
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="sample"),
        pytest.param({"decoder": "mbr(candidates=2)"}, id="mbr", marks=pytest.mark.slow),
    ],
)
def test_resumed_call_decodes_only_the_missing_rows(lm, tmp_path, monkeypatch, overrides):
    expected = write_output(lm, tmp_path / "expected.jsonl", **overrides)
    assert [(row.id, row.references) for row in expected] == [
        (example.id, example.references) for example in PROMPTS
    ]
    output = tmp_path / "out.jsonl"
    output.write_text("previous output")
    output.chmod(0o600)
    saved = interrupt_generation(monkeypatch, lm, output, **overrides)
    assert output.read_text() == "previous output"
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("out*")] == [0o600] * 2
    decoded = record_rows(monkeypatch)
    assert write_output(lm, output, **overrides) == expected
    assert len(decoded) == len(PROMPTS) - len(saved)
    assert output.read_bytes() == (tmp_path / "expected.jsonl").read_bytes()


def test_standard_output_resumes_from_the_cache_directory(lm, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    write_output(lm, None)
    expected = capsys.readouterr().out
    saved = interrupt_generation(monkeypatch, lm, None)
    decoded = record_rows(monkeypatch)
    write_output(lm, None)
    assert capsys.readouterr().out == expected
    assert expected.count("\n") == len(PROMPTS)
    assert len(decoded) == len(PROMPTS) - len(saved)
    assert not list((tmp_path / "journals").iterdir())


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": 1},
        {"decoder": "top_p(0.5)"},
        {"min_new_tokens": 2},
        {"end_tokens": [3]},
        {"prompts": [*PROMPTS[:-1], dataclasses.replace(PROMPTS[-1], prompt="z")]},
        {"weights": 1},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_changed_call_reuses_no_row_and_keeps_the_journal(tmp_path, monkeypatch, caplog, overrides):
    lm = nlg.load(reference_gpt2.write_gpt2(tmp_path / "model"))
    output = tmp_path / "out.jsonl"
    saved = interrupt_generation(monkeypatch, lm, output)
    decoded = record_rows(monkeypatch)
    if "weights" in overrides:
        write_output(nlg.load(reference_gpt2.write_gpt2(tmp_path / "model", seed=1)), output)
    else:
        write_output(lm, output, **overrides)
    assert len(decoded) == len(PROMPTS)
    assert "its rows are not used" in caplog.text
    decoded.clear()
    write_output(lm, output)
    assert len(decoded) == len(PROMPTS) - len(saved)
