import importlib
from pathlib import Path

import pytest
from absl.testing import flagsaver


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments" / "benchmarks")
        with flagsaver.flagsaver():  # Unregisters the script's flags.
            module = importlib.import_module("cpu")
        yield module


def test_ratio_is_the_median_over_the_fastest_peer_of_each_round(benchmark):
    outputs = [[1, 2, 3], [4, 5, 6]]
    durations = {"nlg_jax": [1, 2, 4], "ctranslate2": [5, 3, 8], "pytorch": [4, 9, 9]}
    results = {"nlg_jax": outputs, "ctranslate2": outputs, "pytorch": [[1, 2, 3], [4, 5, 0]]}
    # The first phase is bound by arithmetic (0.5 s), and the second by memory (0.1 s).
    phases = [benchmark.Phase(5e9, 1e8), benchmark.Phase(1e8, 2e8)]
    rounds = [
        benchmark.Round(
            {
                engine: {"seconds": seconds[index], "tokens": 60, "peak_bytes": 1.5e9}
                | {"result": results[engine]}
                for engine, seconds in durations.items()
            },
            benchmark.MachineRates(bytes_per_second=2e9, flops=1e10),
            phases,
        )
        for index in range(3)
    ]
    # The rounds give 4/1, 3/2 and 8/4. The ratio of the medians would be 2.5.
    assert benchmark.format_cells(benchmark.WORKLOADS["greedy_16"], rounds, 4.2)[1:] == [
        "2.00× (1.50–4.00)",
        "nlg_jax 30 (30%), ctranslate2 12 (12%), pytorch 7 (7%)",
        "6 of 6, 3 of 6",
        "4",
        "1.50, 1.50, 1.50",
        "2, 10",
    ]


def test_nested_compile_events_count_once(benchmark):
    spans = [(1, 2), (0, 3), (2.5, 4), (6, 7)]
    assert benchmark.cpu_engines.compute_union_length(spans) == pytest.approx(5)
