"""Exports a sweep's generations as a blind, shuffled CSV sheet for human raters, with its key."""

import collections
import csv
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import regex

from nlg_jax.core.errors import InputError, make_unknown_name_error
from nlg_jax.human_eval.rating_key import Item, RatingKey, System, fingerprint_text
from nlg_jax.io.atomic_write import open_atomic
from nlg_jax.io.escaping import escape_spreadsheet_cell
from nlg_jax.io.fields import normalize_field_name
from nlg_jax.io.json_files import to_json
from nlg_jax.io.paths import PathArgument, parse_path
from nlg_jax.reporting.results import HUMAN, Results
from nlg_jax.reporting.token_traces import MAX_TRACED_PROMPTS, TokenTrace, sample_prompt_indices

MAX_CELL_CHARACTERS = 32_767  # Excel truncates a longer cell.
RESERVED_COLUMNS = ("item", "prompt", "text", "text_a", "text_b", "rater")


def write_sheet(
    results: Results,
    sheet_path: PathArgument,
    key_path: PathArgument,
    *,
    pairs: bool = False,
    max_prompts: int = 50,
    decoders: Sequence[str] = (),
    questions: Sequence[str] = (),
    scale: Sequence[float] = (1, 5),
    seed: int = 0,
) -> RatingKey:
    """Writes the first seed's generations for a random sample of prompts.

    Args:
        results: A finished sweep with a workdir.
        sheet_path: The CSV file for the raters.
        key_path: The JSON file to withhold from them.
        pairs: Show every pair of the compared systems, to be judged a, b or tie. By default, each
            text is rated on its own.
        max_prompts: The maximum number of prompts.
        decoders: The decoder specs of the rows to include, as the table prints them. By default,
            all rows.
        questions: The columns to fill in. By default, "winner" or "rating".
        scale: The lowest and the highest rating.
        seed: Determines the order of the items, and of the texts in a pair.

    Returns:
        The key that was written.

    Raises:
        InputError: If an argument is invalid, or either file exists.
    """
    questions = list(questions) or ["winner" if pairs else "rating"]
    sheet_path = parse_path(sheet_path)
    key_path = parse_path(key_path)
    _check_output_paths(sheet_path, key_path)
    _check_options(max_prompts, questions, scale)
    systems, system_traces = _select_systems(results, decoders, pairs)
    prompt_indices = [
        index
        for index in sample_prompt_indices(results.prompts)
        if all(index in traces for traces in system_traces)
    ]

    rng = np.random.RandomState(seed)
    comparisons = []
    for prompt_index in prompt_indices[:max_prompts]:
        prompt_traces = [traces[prompt_index] for traces in system_traces]
        groups = _list_pairs(systems) if pairs else _group_identical_texts(prompt_traces)
        comparisons += [(prompt_traces, rng.permutation(group).tolist()) for group in groups]
    if not comparisons:
        raise InputError("The sweep has no texts to compare with its baseline. Add a decoder.")

    items = []
    sheet_rows = []
    for index in rng.permutation(len(comparisons)):
        item, sheet_row = _build_item(*comparisons[index], text_count=2 if pairs else 1)
        items.append(item)
        sheet_rows.append(sheet_row)

    # The digest ties a sheet to its key. The letter keeps spreadsheets from parsing it as a number.
    content = to_json([systems, items, sheet_rows, list(scale)])
    id_prefix = "q" + hashlib.sha256(content.encode()).hexdigest()[:6]
    items_by_id = {f"{id_prefix}-{number}": item for number, item in enumerate(items, 1)}
    key = RatingKey(pairs, questions, list(scale), results.baseline, systems, items_by_id)
    _write_files(key, sheet_rows, sheet_path, key_path)
    return key


def _check_output_paths(sheet_path: Path, key_path: Path) -> None:
    if sheet_path.suffix.lower() != ".csv" or key_path.suffix.lower() != ".json":
        raise InputError(
            f"The sheet must be a .csv file and the key a .json file, not {sheet_path} and "
            f"{key_path}."
        )
    for path in (sheet_path, key_path):
        if path.exists():
            raise InputError(
                f"{path} exists, and raters' answers may depend on it. Choose another name."
            )


def _check_options(max_prompts: int, questions: list[str], scale: Sequence[float]) -> None:
    if not 1 <= max_prompts <= MAX_TRACED_PROMPTS:
        raise InputError(f"A sheet must have 1 to {MAX_TRACED_PROMPTS} prompts, not {max_prompts}.")
    columns = [*RESERVED_COLUMNS, *map(normalize_field_name, questions)]
    # Unlike in `re`, `\w` includes the combining marks of scripts such as Devanagari and Thai.
    are_words = all(regex.fullmatch(r"\w[\w -]*", question) for question in questions)
    if len(set(columns)) < len(columns) or not are_words:
        raise InputError(
            f"The questions {questions} must be distinct, consist of words, and differ from the "
            f"reserved columns {', '.join(RESERVED_COLUMNS)}."
        )
    if len(scale) != 2 or not scale[0] < scale[1]:
        raise InputError(
            f"The scale must be the lowest rating and then the highest, as in 1,5, not {scale}."
        )


def _select_systems(
    results: Results, decoders: Sequence[str], pairs: bool
) -> tuple[list[System], list[dict[int, TokenTrace]]]:
    """Returns the rows of `decoders`, and each row's traces by prompt index.

    A sheet of pairs also includes the baselines of those rows.
    """
    if not results.finished:
        raise InputError("The sweep is not finished, so rows would be missing. Run it again.")
    available_decoders = {row.decoder for row in results.rows}
    for decoder in decoders:
        if decoder not in available_decoders:
            raise make_unknown_name_error("row", decoder, available_decoders)

    selected_indices = set()
    for index, row in enumerate(results.rows):
        if not decoders or row.decoder in decoders:
            selected_indices.add(index)
            if pairs and row.baseline is not None:
                selected_indices.add(row.baseline)
    row_indices = sorted(selected_indices)
    rows = [results.rows[index] for index in row_indices]
    for row in rows:
        if row.failed:
            raise InputError(f"{row.label} cannot be rated. Select the other rows with --decoder.")

    systems = []
    for row in rows:
        baseline = row_indices.index(row.baseline) if row.baseline in row_indices else None
        systems.append(System(row.model, row.decoder, baseline))
    system_traces = [
        {trace.prompt_index: trace for trace in results.read_token_traces(row)} for row in rows
    ]
    return systems, system_traces


def _list_pairs(systems: list[System]) -> list[list[int]]:
    """Returns a round robin of each baseline with the systems that are compared with it.

    Every text of a prompt then occurs equally often, so its frequency does not reveal the baseline.
    The human rows of several models have the same text, so their groups form a single round robin,
    in which each model is paired only with its own human row.
    """
    groups: dict[int, set[int]] = collections.defaultdict(set)
    for index, system in enumerate(systems):
        if system.baseline is not None:
            groups[system.baseline] |= {index, system.baseline}
    humans = {index for index, system in enumerate(systems) if system.decoder == HUMAN}
    round_robins = [group for group in groups.values() if not group & humans]
    round_robins.append({index for group in groups.values() if group & humans for index in group})
    return [
        [first, second]
        for members in round_robins
        for first, second in itertools.combinations(sorted(members), 2)
        if not {first, second} & humans or systems[first].model == systems[second].model
    ]


def _group_identical_texts(prompt_traces: list[TokenTrace]) -> list[list[int]]:
    """Groups the systems that generated the same text, so that they share one item.

    Otherwise the reference would be recognizable as the text that occurs once for each model.
    """
    groups = collections.defaultdict(list)
    for system_index, trace in enumerate(prompt_traces):
        groups[trace.text.strip()].append(system_index)
    return list(groups.values())


def _build_item(
    prompt_traces: list[TokenTrace], system_indices: list[int], *, text_count: int
) -> tuple[Item, list[str]]:
    """Returns an item of the key, and its cells in the sheet: the prompt and `text_count` texts."""
    prompt_id = prompt_traces[0].id
    traces = [prompt_traces[index] for index in system_indices]
    texts = [_format_cell(trace.text, prompt_id) for trace in traces[:text_count]]
    log_probs = [
        float(trace.log_probs.mean()) if trace.token_log_probs else None for trace in traces
    ]
    item = Item(prompt_id, system_indices, log_probs, [fingerprint_text(text) for text in texts])
    return item, [_format_cell(prompt_traces[0].prompt, prompt_id), *texts]


def _format_cell(text: str, prompt_id: str | int) -> str:
    """Escapes `text` and strips it, since outer whitespace could identify a reference."""
    cell = escape_spreadsheet_cell(text.strip())
    if len(cell) > MAX_CELL_CHARACTERS:
        raise InputError(
            f"Prompt {prompt_id!r} has a text of {len(cell):,} characters, but a spreadsheet cell "
            f"can have at most {MAX_CELL_CHARACTERS:,}."
        )
    return cell


def _write_files(
    key: RatingKey, sheet_rows: list[list[str]], sheet_path: Path, key_path: Path
) -> None:
    with open_atomic(sheet_path) as sheet_file, open_atomic(key_path, durable=True) as key_file:
        key_file.write(key.serialize())
        sheet_file.write("\ufeff")  # Without a byte order mark, Excel uses the local code page.
        writer = csv.writer(sheet_file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerow(["item", "prompt", *key.text_columns, *key.questions])
        empty_answers = [""] * len(key.questions)
        for item_id, sheet_row in zip(key.items, sheet_rows, strict=True):
            writer.writerow([item_id, *sheet_row, *empty_answers])
