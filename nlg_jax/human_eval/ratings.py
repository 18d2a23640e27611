"""Statistics of the raters' answers: mean ratings, win rates, inter-rater agreement and HUSE."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nlg_jax.human_eval.huse import NUM_NEIGHBORS, huse
from nlg_jax.human_eval.rating_key import RatingKey
from nlg_jax.metrics import Tally
from nlg_jax.metrics.tally import PERCENT_RATE, ValueRange
from nlg_jax.reporting.results import HUMAN
from nlg_jax.reporting.statistics import Estimate, bootstrap_estimate
from nlg_jax.reporting.tables import Cell, ResultTable, compute_cells, format_statistics_note

MIN_HUSE_PROMPTS = 25


class _TableBody(NamedTuple):
    system_indices: list[int]  # The system of each row.
    cells: list[dict[str, Cell]]
    description: str


def summarize_ratings(key: RatingKey, answers: np.ndarray) -> ResultTable:
    """Tabulates mean ratings and HUSE, or win rates for a sheet of pairs.

    Prompts are resampled and raters are not, so the intervals are conditional on these raters.

    Args:
        key: The key of the sheet.
        answers: [questions, raters, items], from `read_answers`.

    Returns:
        One row for each system. With several raters, the caption has Krippendorff's alpha.
    """
    num_prompts = len({item.prompt_id for item in key.items.values()})
    num_raters = answers.shape[1]
    mean_answers = dict(zip(key.questions, answers.mean(axis=1), strict=True))
    tabulate = _tabulate_win_rates if key.pairs else _tabulate_ratings
    body = tabulate(key, mean_answers, num_prompts)

    raters = "1 rater" if num_raters == 1 else f"{num_raters} raters"
    caption = f"{num_prompts} prompts, {raters}. {body.description}"
    if num_raters > 1:
        caption += f" {_describe_agreement(key, answers)}"
    systems = [key.systems[index] for index in body.system_indices]
    if len({system.model for system in key.systems}) > 1:
        labels = [[system.model, system.decoder] for system in systems]
        return ResultTable(["model", "decoder"], labels, body.cells, caption)
    return ResultTable(["decoder"], [[system.decoder] for system in systems], body.cells, caption)


def compute_krippendorff_alpha(answers: np.ndarray, *, nominal: bool) -> float:
    """Computes inter-rater agreement when no answer is missing.

    Alpha is then 1 − (the mean variance within an item) / (the variance of all answers).

    Args:
        answers: [raters, items].
        nominal: Whether the answers are categories. Otherwise they are on an interval scale.

    Returns:
        Krippendorff's alpha, or NaN if all answers are equal.
    """
    values = answers[..., None]
    if nominal:
        values = values == np.unique(answers)  # One-hot.
    total_variance = values.var(axis=(0, 1), ddof=1).sum()
    if not total_variance:
        return math.nan
    within_item_variance = values.var(axis=0, ddof=1).mean(axis=0).sum()
    return float(1 - within_item_variance / total_variance)


def _describe_agreement(key: RatingKey, answers: np.ndarray) -> str:
    parts = []
    for question, question_answers in zip(key.questions, answers, strict=True):
        alpha = compute_krippendorff_alpha(question_answers, nominal=key.pairs)
        parts.append(f"{question} n/a" if math.isnan(alpha) else f"{question} {alpha:.3f}")
    return f"Krippendorff's alpha: {', '.join(parts)}."


def _tabulate_win_rates(
    key: RatingKey, mean_answers: dict[str, np.ndarray], num_prompts: int
) -> _TableBody:
    """Tests the win rates of each system that has a baseline against 50%."""
    baseline_items = [_find_items(key, index) for index in range(len(key.systems))]
    system_indices = [index for index, items in enumerate(baseline_items) if items]
    has_other_pairs = len({item for items in baseline_items for item in items}) < len(key.items)
    rows = []
    for system_index in system_indices:
        columns: dict[str, Iterable[int]] = {"win rate": baseline_items[system_index]}
        if has_other_pairs:
            columns["win rate against all"] = range(len(key.items))
        row = {}
        for question, scores in mean_answers.items():
            for column, item_indices in columns.items():
                win_rates = _compute_win_rates(key, system_index, item_indices, scores)
                row[f"{question}, {column}"] = _estimate_mean(win_rates, PERCENT_RATE, num_prompts)
        rows.append(row)

    chance = _estimate_mean(np.full(num_prompts, 50.0), PERCENT_RATE, num_prompts)
    cells = compute_cells(rows, [dict.fromkeys(row, chance) for row in rows])
    description = f"Win rates against {key.baseline} in %, with a tie as half a win."
    return _TableBody(system_indices, cells, f"{description} {format_statistics_note('50')}")


def _tabulate_ratings(
    key: RatingKey, mean_answers: dict[str, np.ndarray], num_prompts: int
) -> _TableBody:
    """Tests each system's mean ratings against those of its baseline, and adds HUSE."""
    lowest, highest = key.scale
    value_range = ValueRange(lowest, highest, is_rate=True)
    system_items = [_find_items(key, index) for index in range(len(key.systems))]
    rows = [
        {
            question: _estimate_mean(ratings[item_indices], value_range, num_prompts)
            for question, ratings in mean_answers.items()
        }
        for item_indices in system_items
    ]
    baselines = [{} if system.baseline is None else rows[system.baseline] for system in key.systems]
    cells = compute_cells(rows, baselines)
    for system_index, row_cells in enumerate(cells):
        row_cells.update(_compute_huse_cells(key, system_index, mean_answers, system_items))

    description = f"Mean ratings from {lowest:g} to {highest:g}."
    description += f" {format_statistics_note(key.baseline)}"
    if any(math.isnan(cell.value) for row_cells in cells for cell in row_cells.values()):
        description += " HUSE-Q and HUSE-D need fewer tied ratings, and so more raters."
    return _TableBody(list(range(len(key.systems))), cells, description)


def _estimate_mean(values: np.ndarray, value_range: ValueRange, num_prompts: int) -> Estimate:
    tally = dataclasses.replace(Tally.mean(values), value_range=value_range)
    return bootstrap_estimate(tally, range(num_prompts), num_prompts)


def _find_items(key: RatingKey, system_index: int) -> list[int]:
    """Returns the indices of a system's items, sorted by prompt id so that systems are paired.

    In a sheet of pairs, only the items that compare it with its baseline are returned.
    """
    required_systems: set[int | None] = {system_index}
    if key.pairs:
        required_systems.add(key.systems[system_index].baseline)
    items = list(key.items.values())
    indices = [index for index, item in enumerate(items) if required_systems <= set(item.systems)]
    return sorted(indices, key=lambda index: str(items[index].prompt_id))


def _compute_win_rates(
    key: RatingKey, system_index: int, item_indices: Iterable[int], scores: np.ndarray
) -> np.ndarray:
    """Computes a system's win rate on each prompt.

    Args:
        key: The key of a sheet of pairs.
        system_index: The system.
        item_indices: The items to count. Those without the system are skipped.
        scores: [items], the fraction of each item's votes for text A.

    Returns:
        [prompts] percentages, sorted by prompt id.
    """
    items = list(key.items.values())
    wins_by_prompt = collections.defaultdict(list)
    for index in item_indices:
        item = items[index]
        if system_index in item.systems:
            is_text_a = item.systems[0] == system_index
            win_fraction = scores[index] if is_text_a else 1 - scores[index]
            wins_by_prompt[str(item.prompt_id)].append(win_fraction)
    return 100 * np.array([np.mean(wins) for _, wins in sorted(wins_by_prompt.items())])


def _compute_huse_cells(
    key: RatingKey,
    system_index: int,
    mean_answers: dict[str, np.ndarray],
    system_items: list[list[int]],
) -> dict[str, Cell]:
    """Returns the HUSE cells, or none without a human row, enough prompts and log-probabilities."""
    system_indices = {
        (system.model, system.decoder): index for index, system in enumerate(key.systems)
    }
    human_index = system_indices.get((key.systems[system_index].model, HUMAN))
    if human_index is None or human_index == system_index:
        return {}

    items = list(key.items.values())
    item_indices = []
    log_probs = []
    is_human = []
    for source_index in (system_index, human_index):
        for item_index in system_items[source_index]:
            item = items[item_index]
            item_indices.append(item_index)
            log_probs.append(item.log_probs[item.systems.index(source_index)])
            is_human.append(source_index == human_index)
    if len(item_indices) < 2 * MIN_HUSE_PROMPTS or None in log_probs:
        return {}

    cells = {}
    for question, all_ratings in mean_answers.items():
        ratings = all_ratings[item_indices]
        scores = huse(ratings, np.array(log_probs), is_human)
        # In a large group of equal ratings, leaving a text out tips the vote against its class,
        # which inflates HUSE-Q.
        _, tie_sizes = np.unique(ratings, return_counts=True)
        if tie_sizes.max() > max(NUM_NEIGHBORS, len(ratings) / 10):
            scores = scores._replace(quality=math.nan, diversity=math.nan)
        suffix = f", {question}" if len(mean_answers) > 1 else ""
        for name, value in zip(("HUSE", "HUSE-Q", "HUSE-D"), scores, strict=True):
            cells[name + suffix] = Cell(value)
    return cells
