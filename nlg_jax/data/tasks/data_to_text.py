"""Reads RNNLG's JSON files and AMR banks. WebNLG's XML has its own module."""

import re
from collections.abc import Iterator
from pathlib import Path

from nlg_jax.core.errors import InputError
from nlg_jax.data.records import Record
from nlg_jax.data.tasks.entry import Entry
from nlg_jax.io.json_reader import read_json_table
from nlg_jax.io.text_reader import format_location, read_lines
from nlg_jax.text.meaning import MAX_INPUT_CHARACTERS

_AMR_SENTENCE = re.compile(r"[#\s]::snt(?!\S)(.*?)(?=\s::\w|$)")


def read_rnnlg(path: Path, encoding: str) -> Iterator[Entry]:
    """Streams an RNNLG dataset.

    Args:
        path: A file with comment lines, then a JSON list of [dialogue act, human text, template
            text]. The template text is the output of a baseline, so it is not a reference.
        encoding: The name of a Python codec.

    Yields:
        One entry per item.
    """
    for location, values in read_json_table(path, encoding):
        if not 1 <= len(values) <= 3:
            raise InputError(
                f"{location}: this has {len(values)} values. Write [act, text] or "
                "[act, text, template text]."
            )
        record = Record(dict(zip(("act", "text"), values, strict=False)), location)
        yield Entry(record.get_text("act"), record.get_texts("text"), location)


def read_amr_bank(path: Path, encoding: str) -> Iterator[Entry]:
    """Streams an AMR bank.

    Args:
        path: A file of PENMAN graphs. A comment above a graph may give its sentence as `::snt`.
        encoding: The name of a Python codec.

    Yields:
        One entry per graph, with the graph joined into one line.
    """
    pending_sentences: list[str] = []  # Empty, or the sentence that awaits its graph.
    sentence_location = ""
    for location, block in _read_amr_blocks(path, encoding):
        if not block.startswith("#"):
            yield Entry(block, tuple(pending_sentences), location)
            pending_sentences = []
        elif match := _AMR_SENTENCE.search(block):
            if pending_sentences:
                break
            pending_sentences = [match[1]]
            sentence_location = location
    if pending_sentences:
        raise InputError(f"{sentence_location}: this sentence has no graph. Add it below.")


def _read_amr_blocks(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yields the location and the text of each comment line and each graph."""
    location = ""
    block_lines: list[str] = []
    block_length = 0
    for line_number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if not line:
            continue
        if block_lines:
            borders_comment = block_lines[0].startswith("#") or line.startswith("#")
            # Within a graph, a node always follows a role, so ")(" starts a new graph.
            starts_graph = block_lines[-1].endswith(")") and line.startswith("(")
            if borders_comment or starts_graph:
                yield location, " ".join(block_lines)
                block_lines = []
        if not block_lines:
            location = format_location(path, line_number)
            block_length = 0
        block_lines.append(line)
        block_length += len(line)
        if block_length > MAX_INPUT_CHARACTERS:  # Stop buffering: the parser will reject it.
            yield location, " ".join(block_lines)
            block_lines = []
    if block_lines:
        yield location, " ".join(block_lines)
