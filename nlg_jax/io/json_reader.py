"""Streams the items of JSON Lines files and of top-level JSON arrays.

Every item is decoded by the standard library, so both formats accept the same values. Arrays are
streamed by `_JsonStream` and not by ijson, which differs from `json.loads` (measured with 3.6.0):

- Every backend rejects NaN and Infinity, which Python's `json.dump` writes by default.
- The C backend silently replaces an escaped lone high surrogate by "?". With `use_float=True` it
  rejects integers from 2**63, and without it, it returns floats as `Decimal`.
- The Python backend is 10 times slower than this module.
- No backend reports the position of an item, which error messages and `MAX_ROW_LENGTH` need.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from nlg_jax.core.errors import InputError
from nlg_jax.io import text_reader
from nlg_jax.io.paths import PathArgument
from nlg_jax.io.text_reader import format_location

BLOCK_LENGTH = 1 << 16  # The minimum number of characters per read.
_NON_WHITESPACE = re.compile(rf"[^\s{text_reader.BYTE_ORDER_MARK}]")
_JSON_LINES_HINT = "Write one {...} object per line, or name the file .json if it holds one list."


def read_json_lines(path: PathArgument, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Streams a JSON Lines file.

    Args:
        path: A file with one object on each non-blank line.
        encoding: The name of a Python codec.

    Yields:
        The location (file and line) and the decoded object of each line.

    Raises:
        InputError: If a line is not a JSON object.
    """
    lines = text_reader.read_lines(path, encoding, universal_newlines=True)
    for line_number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        location = format_location(path, line_number)
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            _check_no_comment_or_fence(line.lstrip(), location)
            raise InputError(f"{location}: {_describe_error(error)}. {_JSON_LINES_HINT}") from None
        if not isinstance(row, dict):
            raise InputError(f"{location}: this is not an object. {_JSON_LINES_HINT}")
        yield location, row


def read_json_list(path: PathArgument, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Like `read_json_lines`, for a file with one JSON array of objects."""
    with text_reader.open_text(path, encoding) as file:
        stream = _JsonStream(file, path, encoding)
        yield from _read_array_items(stream, "{", "a {...} object")


def read_json_table(path: PathArgument, encoding: str) -> Iterator[tuple[str, list[Any]]]:
    """Like `read_json_list`, for an array of arrays. Leading `#` comment lines are skipped."""
    with text_reader.open_text(path, encoding) as file:
        stream = _JsonStream(file, path, encoding)
        while stream.peek() == "#":
            stream.skip_line()
        yield from _read_array_items(stream, "[", "a [...] list")


def _read_array_items(
    stream: _JsonStream, opening_bracket: str, item_description: str
) -> Iterator[tuple[str, Any]]:
    """Yields the location and value of each item, which must start with `opening_bracket`."""
    if not stream.peek():
        return
    _check_no_comment_or_fence(stream.unread_prefix, stream.location)
    stream.consume("[", "a list. Name the file .jsonl if it has one object per line")
    item_number = 0
    while stream.peek() != "]":
        if item_number > 0:
            stream.consume(",", "',' or ']'. The file may be truncated")
            if stream.peek() == "]":
                raise InputError(f"{stream.location}: JSON allows no comma before ']'. Delete it.")
        item_number += 1
        if stream.peek() != opening_bracket:
            raise InputError(
                f"{stream.location}: expected {item_description} as item {item_number}."
            )
        location = f"{stream.location} (item {item_number})"
        yield location, stream.read_value()
    stream.consume("]", "']'")
    if stream.peek():
        raise InputError(f"{stream.location}: text follows the end of the list. Keep one list.")


class _JsonStream:
    """A buffered reader of JSON values that tracks the line number."""

    def __init__(self, file: TextIO, path: PathArgument, encoding: str) -> None:
        self._file = file
        self._path = path
        self._encoding = encoding
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._offset = 0  # The index in `_buffer` of the next unread character.
        self._line_number = 1  # The line of that character.

    @property
    def location(self) -> str:
        """The file and line of the next unread character."""
        return format_location(self._path, self._line_number)

    @property
    def unread_prefix(self) -> str:
        """Up to three unread characters from the buffer."""
        return self._buffer[self._offset : self._offset + 3]

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._refill_buffer():
                return ""
        self._advance_to(match.start())
        return match.group()

    def consume(self, character: str, expected: str) -> None:
        """Skips `character`, or raises `InputError` with the description `expected`."""
        if self.peek() != character:
            raise InputError(f"{self.location}: expected {expected}.")
        self._offset += 1

    def skip_line(self) -> None:
        """Advances to the end of the current line."""
        while (line_end := self._buffer.find("\n", self._offset)) < 0:
            self._advance_to(len(self._buffer))
            if not self._refill_buffer():
                return
        self._advance_to(line_end)

    def read_value(self) -> Any:
        """Decodes the next object or array. Raises `InputError` if it is malformed or too long."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
                break
            except (ValueError, RecursionError) as error:
                error_offset = getattr(error, "pos", self._offset)
                line_number = self._line_number + self._buffer.count(
                    "\n", self._offset, error_offset
                )
                problem = f"{format_location(self._path, line_number)}: {_describe_error(error)}"
            # A value that continues in the next block fails like a malformed one, so retry.
            if len(self._buffer) - self._offset > text_reader.MAX_ROW_LENGTH:
                raise InputError(
                    f"{problem}, or an object of over {text_reader.MAX_ROW_LENGTH:,} characters. "
                    "Fix or split it."
                )
            if not self._refill_buffer():
                raise InputError(f"{problem}. Fix it.")
        if end - self._offset > text_reader.MAX_ROW_LENGTH:
            raise text_reader.make_row_too_long_error(self.location)
        self._advance_to(end)
        return value

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _refill_buffer(self) -> bool:
        """Reads another block, and returns False at the end of the file."""
        unread = self._buffer[self._offset :]
        # At least double the unread text, so that the retries of `read_value` take linear time.
        block = self._file.read(max(BLOCK_LENGTH, len(unread)))
        self._buffer = unread + block
        self._offset = 0
        text_reader.check_decoded_text(self._buffer, self._path, self._line_number, self._encoding)
        return bool(block)


def _check_no_comment_or_fence(text: str, location: str) -> None:
    text_reader.check_no_code_fence(text, location)
    if text.startswith(("#", "//", "/*")):
        raise InputError(f"{location}: JSON allows no comments. Delete this one.")


def _describe_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON ({re.sub('( starting)? at$', '', error.msg)})"
    return "a value is nested too deeply or has too many digits"
