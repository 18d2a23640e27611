"""The common output type of the readers of all task formats."""

from typing import Any, NamedTuple

from nlg_jax.core.errors import InputError
from nlg_jax.text.meaning import parse_meaning


class Entry(NamedTuple):
    """One input of a dataset, before entries with the same source are merged.

    Attributes:
        source: The raw input, in the task's notation.
        references: The target texts.
        location: The prefix for error messages, such as "train.csv, line 7".
        id: The unvalidated value of the id field, or None without one.
        is_incoherent: Whether the targets are negative examples instead of references.
    """

    source: str
    references: tuple[str, ...]
    location: str
    id: Any = None
    is_incoherent: bool = False


def check_source_syntax(source: str, notation: str, location: str) -> None:
    """Raises `InputError`, prefixed with `location`, unless `source` parses in `notation`."""
    try:
        parse_meaning(source, notation)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
