"""The file layout of a sweep's workdir. No file stores the workdir's path, so it can be moved."""

import enum
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nlg_jax.core.errors import InputError
from nlg_jax.io.atomic_write import open_atomic
from nlg_jax.io.json_files import CORRUPT_FILE_HINT, report_corrupt_row, to_json
from nlg_jax.io.paths import PathArgument, parse_path
from nlg_jax.io.text_reader import format_location

FORMAT_VERSION = 1  # Of sweep.json and of rating keys.


class CacheKind(enum.StrEnum):
    """The kinds of cached JSON Lines file. Each value is the name of a subdirectory."""

    GENERATIONS = "texts"
    SCORES = "scores"
    TOKEN_TRACES = "readings"


class SweepDirectory:
    """The paths in a sweep's workdir.

    Attributes:
        path: The workdir.
        summary_path: The file that stores `Results`.
    """

    def __init__(self, path: PathArgument) -> None:
        self.path = parse_path(path)
        self.summary_path = self.path / "sweep.json"

    def get_cache_path(self, kind: CacheKind, key: str) -> Path:
        """Returns the path of the cached file with this cache key."""
        return self.path / kind / f"{key}.jsonl"

    def write_summary(self, summary: Mapping[str, object]) -> None:
        """Atomically replaces the summary file, and adds the format version to it."""
        with open_atomic(self.summary_path, durable=True) as file:
            file.write(to_json({"format_version": FORMAT_VERSION, **summary}, indent=1) + "\n")


def read_rows[T](path: Path, parse_row: Callable[[Any], T]) -> list[T]:
    """Reads a cached JSON Lines file.

    Args:
        path: The file.
        parse_row: Validates and converts the JSON value of one line.

    Returns:
        The parsed rows.

    Raises:
        InputError: If the file is empty or a line is corrupt. The message names the line.
    """
    rows = []
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            with report_corrupt_row(path, line_number):
                rows.append(parse_row(json.loads(line)))
    if not rows:
        raise InputError(f"{format_location(path, 1)}: the file is empty. {CORRUPT_FILE_HINT}")
    return rows


def check_format_version(document: object, path: Path) -> None:
    """Raises `InputError` unless the JSON `document` from `path` has `FORMAT_VERSION`."""
    version = document.get("format_version") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, but this nlg_jax supports only version "
            f"{FORMAT_VERSION}. Check the path, or upgrade nlg_jax."
        )
