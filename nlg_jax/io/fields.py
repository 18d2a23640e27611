"""Matches requested field names to the column names or JSON keys of a file."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from nlg_jax.core.errors import InputError

PATH_SEPARATOR = "."
_MAX_NAMES_IN_ERROR = 20


class MissingFieldError(InputError):
    """A required field is not in the file."""


def normalize_field_name(name: str) -> str:
    """Normalizes case, separators and Unicode, so that `Prompt text` equals `prompt_text`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def find_fields(
    available: Sequence[str], required: Sequence[str], optional: Sequence[str], location: str
) -> dict[str, int]:
    """Finds fields by name. An exact match takes precedence over a normalized match.

    Args:
        available: The column names or keys in the file.
        required: The names that must have a match.
        optional: The names that may have none.
        location: The file and line, for error messages.

    Returns:
        The index in `available` of each requested name that has a match.

    Raises:
        MissingFieldError: If a required name has no match.
        InputError: If a name has several matches.
    """
    normalized = [normalize_field_name(name) for name in available]
    indices = {}
    for name in (*required, *optional):
        if name in available:
            candidates, key = available, name
        else:
            candidates, key = normalized, normalize_field_name(name)
        if candidates.count(key) > 1:
            raise InputError(f"{location}: several fields are called {name!r}. Rename all but one.")
        if key in candidates:
            indices[name] = candidates.index(key)
        elif name in required:
            raise MissingFieldError(
                f"{location}: there is no field {name!r}. Found {_format_names(available)}. "
                "Add the field, or name the one to use."
            )
    return indices


def get_nested_value(row: dict[str, Any], field_path: str, location: str) -> Any:
    """Looks up a nested value in a JSON object.

    Args:
        row: The decoded object.
        field_path: Object keys and list indices joined by dots, such as `choices.0.text`.
        location: The file and line, for error messages.

    Returns:
        The value at `field_path`.

    Raises:
        MissingFieldError: If a component of `field_path` does not exist.
    """
    value: Any = row
    components = field_path.split(PATH_SEPARATOR)
    for depth, component in enumerate(components):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        keys = list(value) if isinstance(value, dict) else []
        parent_path = PATH_SEPARATOR.join(components[:depth])
        parent_location = f"{location}, in {parent_path!r}" if depth else location
        index = find_fields(keys, [component], (), parent_location)[component]
        value = value[keys[index]]
    return value


def _format_names(names: Sequence[str]) -> str:
    listed = [repr(name[:40]) for name in names[:_MAX_NAMES_IN_ERROR]]
    if len(names) > _MAX_NAMES_IN_ERROR:
        listed.append("...")
    return ", ".join(listed) or "no fields"
