"""Evaluation steps that experiments share: prompts, generation, sweeps, intervals and figures."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import runner

import nlg_jax as nlg
from nlg_jax.data.prompts import Example
from nlg_jax.data.records import read_records
from nlg_jax.metrics.corpus import Result
from nlg_jax.metrics.evaluation import parse_metrics
from nlg_jax.metrics.tally import UNBOUNDED, ValueRange
from nlg_jax.reporting.statistics import bootstrap_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PromptRow = dict[str, Any]  # A row of a sweep's input, with `id`, `prompt` and `references`.

SMOKE_MAX_NEW_TOKENS = 4


def read_texts() -> list[str]:
    """Reads --texts. In Su and Collier's files, a text is a prompt and its human continuation."""
    is_released_file = Path(runner.TEXTS.value).suffix == ".json"
    fields = ["prefix_text", "reference_text"] if is_released_file else ["text"]
    records = read_records(runner.TEXTS.value, required=fields)
    return ["".join(map(record.get_text, fields)).strip() for record in records]


def create_prompts(
    model: nlg.TextModel | str, count: int, *, prompt_length: int, min_reference_length: int
) -> list[PromptRow]:
    """Splits evenly spaced texts of --texts into a prompt and a reference.

    Args:
        model: The model, or the name of the model, whose tokenizer is used.
        count: The number of prompts.
        prompt_length: The number of tokens in a prompt.
        min_reference_length: Texts with fewer tokens after the prompt are skipped.

    Returns:
        The prompt rows. Each `id` is an index into the texts.

    Raises:
        InputError: If fewer than `count` texts are long enough.
    """
    tokenizer = (nlg.load(model) if isinstance(model, str) else model).tokenizer
    min_length = prompt_length + min_reference_length
    rows = []
    for index, text in enumerate(read_texts()):
        tokens = tokenizer.encode(text)
        prompt = tokenizer.decode(tokens[:prompt_length])
        # A prompt that ends inside a multi-byte character is not a prefix of its text.
        if len(tokens) >= min_length and text.startswith(prompt):
            rows.append({"id": index, "prompt": prompt, "references": [text[len(prompt) :]]})
    if len(rows) < count:
        raise nlg.InputError(
            f"--scale={runner.SCALE.value} needs {count} texts of at least {min_length} tokens, "
            f"and {runner.TEXTS.value} has {len(rows)}. Pass more texts, or a smaller --scale."
        )
    return [rows[index * len(rows) // count] for index in range(count)]


def limit_new_tokens(max_new_tokens: int) -> int:
    """Returns `max_new_tokens`, or `SMOKE_MAX_NEW_TOKENS` at the smoke scale."""
    return SMOKE_MAX_NEW_TOKENS if runner.SCALE.value == "smoke" else max_new_tokens


def generate_for_examples(
    lm: nlg.TextModel, examples: Sequence[Example], decoder: str, *, max_new_tokens: int
) -> list[nlg.Generation]:
    """Generates one text per example.

    Args:
        lm: The model.
        examples: The prompts and their references.
        decoder: A decoder spec.
        max_new_tokens: The length limit, except at the smoke scale.

    Returns:
        The generations, each with the references of its example.
    """
    generations = lm.generate(
        [example.prompt for example in examples],
        decoder,
        max_new_tokens=limit_new_tokens(max_new_tokens),
        batch_size=32,
        progress=False,
    )
    return [
        dataclasses.replace(generation, references=examples[int(generation.id)].references)
        for generation in generations
    ]


def compute_scores(
    results: Sequence[Result], metrics: Sequence[str], model: nlg.TextModel | None = None
) -> dict[str, float]:
    """Calls `nlg.evaluate` and returns only the value of each score."""
    scores = nlg.evaluate(results, metrics, model=model)
    return {name: score.value for name, score in scores.items()}


def run_sweep(name: str, config: nlg.SweepConfig, prompts: Sequence[PromptRow]) -> nlg.Results:
    """Runs or resumes a sweep.

    Args:
        name: The subdirectory of --workdir for the sweep. The prompts go to `{name}.jsonl`.
        config: The sweep, without `input` and `workdir`.
        prompts: Rows from `create_prompts`.

    Returns:
        The results of the sweep.
    """
    input_path = runner.get_output_path(f"{name}.jsonl")
    input_path.write_text("".join(json.dumps(row) + "\n" for row in prompts))
    workdir = runner.get_output_path(name)
    return nlg.compare(dataclasses.replace(config, input=str(input_path), workdir=workdir))


def compare_arms(
    arms: Sequence[str], decoder: str, *, task: str, metrics: Sequence[str], max_new_tokens: int
) -> runner.Table:
    """Evaluates trained arms on --test with a sweep.

    Args:
        arms: The names of the arms. The first is the baseline.
        decoder: A decoder spec.
        task: The format of --test.
        metrics: Metric specs.
        max_new_tokens: The length limit, except at the smoke scale.

    Returns:
        One row per arm, and one for the references. Each cell has the value, its 95% confidence
        interval, and an asterisk if it differs significantly from the baseline.
    """
    models = [str(runner.get_output_path(arm)) for arm in arms]
    config = nlg.SweepConfig(
        input=runner.TEST.value,
        task=task,
        models=models,
        decoders=[decoder],
        metrics=metrics,
        baseline=models[0],
        max_new_tokens=limit_new_tokens(max_new_tokens),
        batch_size=64,
        workdir=runner.get_output_path(runner.append_arm_names("sweep")),
    )
    table: runner.Table = {}
    for row in nlg.compare(config).rows:
        label = "human" if row.decoder == "human" else Path(row.model).name
        table[label] = {}
        for name, cell in row.cells.items():
            marker = "*" if cell.significant else ""
            table[label][name] = f"{cell.value:.2f} [{cell.low:.2f}, {cell.high:.2f}]{marker}"
    return table


def format_estimate(tally: nlg.Tally, value_range: ValueRange = UNBOUNDED, digits: int = 2) -> str:
    """Formats a value with the 95% confidence interval over texts that a sweep would report.

    Args:
        tally: The per-text statistics.
        value_range: The bounds of the value.
        digits: The number of decimals.

    Returns:
        A string such as "0.50 [0.25, 0.75]".
    """
    text_count = tally.rows.shape[0]
    estimate = bootstrap_estimate(tally, range(text_count), text_count, value_range=value_range)
    low, high = estimate.compute_interval()
    return f"{float(tally):z.{digits}f} [{low:z.{digits}f}, {high:z.{digits}f}]"


def format_metric(
    results: Sequence[Result], spec: str, digits: int, model: str | None = None
) -> str:
    """Computes a metric and formats it with its 95% confidence interval.

    Args:
        results: The texts to score.
        spec: A metric with a single result that has a tally.
        digits: The number of decimals.
        model: The name of the model that generated the texts.

    Returns:
        A string such as "0.50 [0.25, 0.75]".
    """
    [metric] = parse_metrics(spec)
    [score] = nlg.evaluate(results, [metric], model=model).values()
    return format_estimate(score.tally, metric.get_value_range(), digits)


def save_figure(figure: Figure, name: str) -> None:
    """Saves `figure` as `{name}.png` in --workdir, without its top and right spines."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(runner.get_output_path(f"{name}.png"), dpi=100)
