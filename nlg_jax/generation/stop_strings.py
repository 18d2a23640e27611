"""Validates stop strings and finds them in text."""

import re
from collections.abc import Sequence

from nlg_jax.core.errors import InputError
from nlg_jax.core.sequences import to_list

MAX_TOTAL_BYTES = 10_000  # The stop automaton has one state per byte.
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_stop_strings(stop_strings: str | Sequence[str] | None) -> tuple[str, ...]:
    """Validates the `stop_strings` argument.

    Args:
        stop_strings: One string, several strings or None.

    Returns:
        The distinct strings, in their original order.

    Raises:
        InputError: An element is not a non-empty Unicode string, or the strings exceed
            `MAX_TOTAL_BYTES` in total.
    """
    if stop_strings is None:
        return ()
    if isinstance(stop_strings, str):
        stop_strings = [stop_strings]
    strings = to_list(stop_strings, "stop_strings")
    for string in strings:
        if not isinstance(string, str):
            raise InputError(
                f"stop_strings must be strings, not {string!r:.80}. Pass token ids as end_tokens."
            )
        if not string:
            raise InputError("stop_strings has an empty string, which would match every text.")
        if _SURROGATE.search(string):
            raise InputError(f"The stop string {string!r:.80} is not valid Unicode.")
    total_bytes = len("".join(strings).encode())
    if total_bytes > MAX_TOTAL_BYTES:
        raise InputError(
            f"stop_strings have {total_bytes:,} bytes in total. The limit is {MAX_TOTAL_BYTES:,}."
        )
    return tuple(dict.fromkeys(strings))


def find_stop_string(text: str, stop_strings: Sequence[str]) -> int | None:
    """Returns the index in `text` of the earliest stop string, or None if there is none."""
    return min((index for index in map(text.find, stop_strings) if index >= 0), default=None)


def strip_partial_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Returns `text` without its longest suffix that is a prefix of a stop string."""
    max_length = max(map(len, stop_strings), default=0)
    for start in range(max(0, len(text) - max_length), len(text)):
        if any(string.startswith(text[start:]) for string in stop_strings):
            return text[:start]
    return text
