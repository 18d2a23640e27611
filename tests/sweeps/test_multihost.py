"""A sweep over two processes, which communicate on the loopback interface."""

import os
import socket
import subprocess
import sys

import pytest

import nlg_jax as nlg

pytestmark = [pytest.mark.multi_device, pytest.mark.slow]

# Runs the command, and prints a line for each run that this process generates.
SCRIPT = """
import sys
from nlg_jax.cli.main import main
from nlg_jax.generation.job import GenerationJob
from nlg_jax.sweeps import multihost

iterate_batches = GenerationJob.iterate_batches

def log_and_iterate(job, **options):
    print("Generating a run", file=sys.stderr)
    return iterate_batches(job, **options)

GenerationJob.iterate_batches = log_and_iterate
multihost.VISIBILITY_TIMEOUT_SECONDS = 1
main()
"""
PROMPTS = ["One", "The second", "3"]


def run_on_two_processes(lm, *workdirs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", SCRIPT, "compare"]
    command += [f"--coordinator=127.0.0.1:{port}", "--num_processes=2"]
    command += [f"--model={lm.name}", "--decoder=top_p([0.5, 0.9])", "--seed=0", "--seed=1"]
    command += ["--metric=distinct(1)", "--max_new_tokens=8"]
    command += [f"--prompt={prompt}" for prompt in PROMPTS]
    processes = [
        subprocess.Popen(
            [*command, f"--process_id={index}", f"--workdir={workdir}"],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, workdir in enumerate(workdirs)
    ]
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


def test_runs_are_split_evenly_and_only_process_0_prints_table(lm, tmp_path):
    primary, secondary = run_on_two_processes(lm, tmp_path, tmp_path)
    for process in (primary, secondary):
        assert process.returncode == 0, process.stderr
        assert process.stderr.count("Generating a run") == 2
    assert "report.html" in primary.stdout
    assert "top_p" not in secondary.stdout

    results = nlg.Results.read(tmp_path)
    seed_counts = [(row.decoder, len(row.texts)) for row in results.rows]
    assert seed_counts == [("top_p(0.5)", 2), ("top_p(0.9)", 2)]
    for row in results.rows:
        for seed, actual in enumerate(results.read_generations(row)):
            expected = lm.generate(PROMPTS, row.decoder, seed=seed, max_new_tokens=8)
            assert [result.tokens for result in actual] == [result.tokens for result in expected]


def test_unshared_workdir_fails_on_both_processes(lm, tmp_path):
    primary, secondary = run_on_two_processes(lm, tmp_path / "first", tmp_path / "second")
    assert primary.returncode == secondary.returncode == 1
    assert "nlg-jax: Process 1 " in primary.stderr
    assert "that all hosts share" in secondary.stderr
