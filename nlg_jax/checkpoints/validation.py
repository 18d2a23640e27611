"""Validates the contents of stored JSON files with msgspec."""

from pathlib import Path
from typing import Any

import msgspec

from nlg_jax.core.errors import InputError


def convert_json[T](content: Any, schema: type[T], path: Path) -> T:
    """Converts parsed JSON to a typed value.

    Args:
        content: The parsed contents of `path`, or a part of them.
        schema: Any type that msgspec supports. Keys that it does not declare are ignored.
        path: The file to name in an error.

    Returns:
        `content` as an instance of `schema`.

    Raises:
        InputError: If `content` does not match `schema`. The message has the key's JSON path.
    """
    try:
        return msgspec.convert(content, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not valid: {error}. Restore the file.") from None
