"""Reads and validates the raters' completed sheets, as spreadsheet programs save them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nlg_jax.core.errors import InputError
from nlg_jax.data.records import Record, read_records
from nlg_jax.human_eval.rating_key import RatingKey, fingerprint_text
from nlg_jax.io.paths import PathArgument, parse_path
from nlg_jax.io.text_reader import DEFAULT_ENCODING

# The score of text A for each answer in a sheet of pairs.
PREFERENCE_SCORES = {"a": 1.0, "b": 0.0, "tie": 0.5}
# A shorter fingerprint is not checked, because a spreadsheet may have converted its text to a date.
MIN_CHECKED_FINGERPRINT_LENGTH = 10
_NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


def read_answers(
    key: RatingKey, sheets: Sequence[PathArgument], encoding: str = DEFAULT_ENCODING
) -> np.ndarray:
    """Reads every rater's answer to every question about every item.

    Args:
        key: The key that was written with the sheet.
        sheets: The completed files. Each is one rater's, unless it has a column `rater`.
        encoding: The text encoding of the files.

    Returns:
        [questions, raters, items], in the order of `key`: ratings, or `PREFERENCE_SCORES`.

    Raises:
        InputError: If a row is missing, duplicated or altered, or an answer is invalid.
    """
    paths = [parse_path(sheet) for sheet in sheets]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A sheet is given twice, which would count its rater twice.")
    rows_by_rater = _read_rows_by_rater(key, paths, encoding)
    for rater, rows in rows_by_rater.items():
        if missing_ids := [item_id for item_id in key.items if item_id not in rows]:
            raise InputError(
                f"There is no row {missing_ids[0]} from {rater} ({len(missing_ids)} of "
                f"{len(key.items)} rows are missing). Every rater must answer every row."
            )
    answers = [
        [
            [_parse_answer(key, rows[item_id], question) for item_id in key.items]
            for rows in rows_by_rater.values()
        ]
        for question in key.questions
    ]
    return np.array(answers)


def _read_rows_by_rater(
    key: RatingKey, paths: list[Path], encoding: str
) -> dict[str, dict[str, Record]]:
    """Returns the rows by rater, as error messages describe the rater, and then by item id."""
    required = ["item", *key.questions]
    optional = ["rater", *key.text_columns]
    rows_by_rater: dict[str, dict[str, Record]] = {}
    for path in paths:
        for row in read_records(path, required=required, optional=optional, encoding=encoding):
            rater_name = str(row.fields.get("rater", "")).strip()
            rater = f"the rater {rater_name!r}" if rater_name else str(path)
            rows = rows_by_rater.setdefault(rater, {})
            item_id = row.get_text("item").strip().lower()
            if item_id not in key.items:
                raise InputError(
                    f"{row.location}: the key has no item {item_id[:40]!r}. Restore the row's item "
                    "id, or use the key that was written with this sheet."
                )
            if item_id in rows:
                raise InputError(
                    f"{row.location}: the item {item_id} is also at {rows[item_id].location}. If "
                    "several raters share a file, name them in a column 'rater'."
                )
            _check_texts_match_item(key, item_id, row)
            rows[item_id] = row
    return rows_by_rater


def _check_texts_match_item(key: RatingKey, item_id: str, row: Record) -> None:
    for column, fingerprint in zip(key.text_columns, key.items[item_id].fingerprints, strict=True):
        if len(fingerprint) < MIN_CHECKED_FINGERPRINT_LENGTH:
            continue
        text = str(row.fields.get(column, fingerprint))
        variants = text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
        if fingerprint not in map(fingerprint_text, variants):
            raise InputError(
                f"{row.location}: {column!r} does not match item {item_id}. If it was edited, "
                "restore it. If columns were sorted separately, the answers would be assigned to "
                "the wrong texts."
            )


def _parse_answer(key: RatingKey, row: Record, question: str) -> float:
    cell = row.fields[question]
    text = "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip()
    if key.pairs:
        if text.lower() in PREFERENCE_SCORES:
            return PREFERENCE_SCORES[text.lower()]
        expected = "a, b or tie"
    else:
        lowest, highest = key.scale
        rating = float(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else math.nan
        if lowest <= rating <= highest:
            return rating
        expected = f"a number from {lowest:g} to {highest:g}"
    actual = repr(text[:40]) if text else "empty"
    item_id = row.get_text("item").strip()
    raise InputError(
        f"{row.location}: {question!r} of item {item_id} is {actual}. Write {expected}."
    )
