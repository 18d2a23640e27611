"""Mirostat (Basu et al., 2021) keeps the surprise constant, while top-k and top-p let it drift.

python experiments/mirostat.py --texts=wiki.test.raw --workdir=runs/mirostat

The surprise of a token is its negative log-probability under the model, in bits.
"""

from collections.abc import Iterator

import numpy as np
import runner
from evaluation_utils import create_prompts, format_estimate, format_metric, save_figure
from matplotlib.figure import Figure

import nlg_jax as nlg
from nlg_jax.sweeps.grid import expand_decoders

NUM_WINDOWS = 6  # The number of equal parts of a long text whose surprise is averaged.


def measure_target_surprise() -> str:
    """Returns a Markdown table of the mean surprise and repetition at each target surprise."""
    config = runner.load_config("mirostat")
    count = runner.select_by_scale(smoke=4, cpu=100, paper=500)
    rows = [
        [decoder, _format_mean(surprise), repetition]
        for decoder, surprise, repetition in _run_decoders(config, count)
    ]
    return runner.format_markdown_table(["decoder", "surprise, bits", "seq-rep-4, %"], rows)


def measure_surprise_drift() -> str:
    """Plots the surprise by position in long texts, and returns a Markdown table of its change."""
    config = runner.load_config("mirostat")
    length = runner.select_by_scale(smoke=12, cpu=600, paper=900)
    config.max_new_tokens = length
    config.min_new_tokens = length
    if runner.SCALE.value != "smoke":
        config.decoders = ["top_k([5, 1000])", "top_p([0.6, 0.95])", "mirostat(tau=3)"]
    count = runner.select_by_scale(smoke=4, cpu=10, paper=500)

    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    window_centers = (np.arange(NUM_WINDOWS) + 0.5) * length / NUM_WINDOWS
    rows = []
    for decoder, surprise, repetition in _run_decoders(config, count):
        windows = np.split(surprise, NUM_WINDOWS, axis=1)
        first, *_, last = windows
        rows.append([decoder, *map(_format_mean, (first, last, last - first)), repetition])
        line_style = "o-" if decoder.startswith("mirostat") else "o--"
        axes.plot(window_centers, [window.mean() for window in windows], line_style, label=decoder)
    axes.set(xlabel="position", ylabel="surprise, bits", ylim=0)
    figure.legend(loc="outside right upper", frameon=False)
    save_figure(figure, "drift")
    header = ["decoder", "first sixth, bits", "last sixth", "change", "seq-rep-4, %"]
    return runner.format_markdown_table(header, rows)


def _run_decoders(config: nlg.SweepConfig, count: int) -> Iterator[tuple[str, np.ndarray, str]]:
    """Yields each decoder's spec, its [count, T] surprise and its formatted seq-rep-4."""
    [model] = config.models
    rows = create_prompts(model, count, prompt_length=32, min_reference_length=1)
    prompts = [row["prompt"] for row in rows]
    for decoder in map(repr, expand_decoders(config)):
        log_probs, repetition = runner.call_cached(
            "_traced", _generate_with_trace, model, decoder, prompts, config.max_new_tokens
        )
        yield decoder, np.array(log_probs) / -np.log(2), repetition


def _generate_with_trace(
    model: str, decoder: str, prompts: list[str], length: int
) -> tuple[list[list[float]], str]:
    """Returns the log-probabilities and seq-rep-4. A trace avoids a sweep's extra scoring pass."""
    results = nlg.load(model).generate(
        prompts, decoder, max_new_tokens=length, min_new_tokens=length, trace=True
    )
    log_probs = [result.trace.model.log_prob.tolist() for result in results]
    return log_probs, format_metric(results, "seq_rep(4)", digits=1)


def _format_mean(surprise: np.ndarray) -> str:
    """Formats the mean of [N, T] values, with its confidence interval over the N texts."""
    return format_estimate(nlg.Tally.mean(surprise.mean(axis=1)))


def main() -> None:
    runner.report_parts(target=measure_target_surprise, drift=measure_surprise_drift)


if __name__ == "__main__":
    runner.run(main, required_flags=[runner.TEXTS], optional_flags=[runner.PARTS])
