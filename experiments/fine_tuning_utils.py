"""Compares a fine-tuning objective with a control that trains on likelihood alone."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import runner
from evaluation_utils import compute_scores

import nlg_jax as nlg

Passages = list[list[int]]  # The token ids of each passage.
# Maps a model, the passages to score and the passages to continue to metric values by name.
EvaluateModel = Callable[[nlg.TextModel, Passages, Passages], dict[str, float]]

CONTROL = "likelihood"
PASSAGE_LENGTH = 160
PERPLEXITY_LENGTH = 128


def load_fine_tuning_config(name: str) -> nlg.TrainConfig:
    """Returns the config of `configs/{name}.py`, with --train and --steps applied."""
    config = runner.load_config(name)
    config.data.train = runner.TRAIN.value
    config.steps = runner.STEPS.value or config.steps
    return config


def fine_tune(config: nlg.TrainConfig, arm: str) -> nlg.TextModel:
    """Trains or resumes one arm.

    Args:
        config: The training settings.
        arm: The name of the run. `CONTROL` replaces the objective with plain likelihood, and its
            run is shared by all experiments in the workdir that have as many steps.

    Returns:
        The trained model.
    """
    if arm != CONTROL:
        return runner.train_model(config, arm)
    control_config = dataclasses.replace(config, objective="likelihood")
    return runner.train_model(control_config, f"{CONTROL}_{config.steps}")


def compare_with_control(method: str, evaluate_model: EvaluateModel) -> None:
    """Trains a method and its control, prints their metrics and saves them as `{method}.json`.

    Args:
        method: The name of a file in `configs/`.
        evaluate_model: Computes the metrics other than perplexity, on passages of --test.

    Raises:
        InputError: If --test is too short for --scale.
    """
    config = load_fine_tuning_config(method)
    num_scored, num_continued = runner.select_by_scale(
        smoke=(4, 2), cpu=(128, 64), paper=(1300, 1300)
    )
    test_path = Path(runner.TEST.value)
    text = test_path.read_text(encoding="utf-8-sig")
    word_count = len(text.split())
    min_word_count = num_scored * PASSAGE_LENGTH
    if word_count < min_word_count:  # A word is at least one token, so no passages will overlap.
        raise nlg.InputError(
            f"--test needs at least {min_word_count} words at --scale={runner.SCALE.value}, and "
            f"{test_path} has {word_count}."
        )

    scores = {}
    for arm in (CONTROL, method):
        lm = fine_tune(config, arm)
        tokens = lm.encode(text)
        scored_passages = _select_passages(tokens, num_scored)
        continued_passages = _select_passages(tokens, num_continued)
        scores[arm] = {
            "perplexity": _compute_perplexity(lm, scored_passages),
            **evaluate_model(lm, scored_passages, continued_passages),
        }

    results = {
        "scale": runner.SCALE.value,
        "steps": config.steps,
        "test": test_path.name,
        "arms": scores,
    }
    runner.get_output_path(f"{method}.json").write_text(json.dumps(results, indent=2))
    rows = [[name, scores[CONTROL][name], value] for name, value in scores[method].items()]
    print(runner.format_markdown_table(["", CONTROL, method], rows))


def score_continuations(
    lm: nlg.TextModel,
    passages: Passages,
    decoders: Sequence[str],
    metrics: Sequence[str],
    *,
    prompt_length: int,
    continuation_length: int,
) -> dict[str, float]:
    """Scores each decoder's continuations of the passages, and then the human continuations.

    Args:
        lm: The model.
        passages: The token ids of each passage.
        decoders: Decoder specs.
        metrics: Metric specs.
        prompt_length: The number of leading tokens of a passage that form its prompt.
        continuation_length: The exact number of tokens in a continuation.

    Returns:
        Values keyed by "{metric}, {decoder}" and by "{metric}, human".
    """
    prompts = [passage[:prompt_length] for passage in passages]
    continuations = {
        decoder: lm.generate(
            prompts, decoder, max_new_tokens=continuation_length, min_new_tokens=continuation_length
        )
        for decoder in decoders
    }
    references = [passage[prompt_length:][:continuation_length] for passage in passages]
    continuations["human"] = [
        {"text": lm.tokenizer.decode(tokens), "tokens": tokens} for tokens in references
    ]
    return {
        f"{name}, {decoder}": value
        for decoder, results in continuations.items()
        for name, value in compute_scores(results, metrics, model=lm).items()
    }


def _select_passages(tokens: list[int], count: int) -> Passages:
    """Returns `count` evenly spaced passages of `PASSAGE_LENGTH` tokens."""
    starts = np.linspace(0, len(tokens) - PASSAGE_LENGTH, count).astype(int)
    return [tokens[start : start + PASSAGE_LENGTH] for start in starts]


def _compute_perplexity(lm: nlg.TextModel, passages: Passages) -> float:
    """Returns the perplexity of the `PERPLEXITY_LENGTH` tokens after each passage's first."""
    targets = [passage[1 : 1 + PERPLEXITY_LENGTH] for passage in passages]
    scores = lm.score(targets, prompts=[passage[:1] for passage in passages])
    return float(np.exp(-np.mean([score.log_prob for score in scores])))
