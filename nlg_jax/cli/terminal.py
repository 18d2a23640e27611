"""Prints tables without truncating cells or interpreting them as markup."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nlg_jax.io.escaping import escape_control_characters

if TYPE_CHECKING:
    from nlg_jax.reporting.tables import ResultTable

LINE_WIDTH = 96  # Of wrapped paragraphs.

# A number, with an optional significance marker and confidence interval, or a missing value.
_NUMERIC_CELL = re.compile(r"([-+]?\d[\d.,e+-]*%?|-?inf)\*?(\n\[.*\])?|nan|n/a|-|")
_COLUMN_GAP = 3  # A blank separator, with one space of padding on each side.
_MAX_UNBROKEN_WORD_WIDTH = 30


def print_result_table(table: ResultTable) -> None:
    """Prints a table of results, followed by its caption.

    If the metrics do not fit the terminal, they are printed in blocks that repeat the row labels.
    """
    columns = list(zip(*table.format_rows(), strict=True))
    label_columns = columns[: len(table.headings)]
    blocks: list[list[Sequence[str]]] = [[*label_columns]]
    for column in columns[len(label_columns) :]:
        widths = [_get_max_width(cells, separator="\n") for cells in (*blocks[-1], column)]
        fits = sum(widths) + _COLUMN_GAP * (len(widths) - 1) <= _get_terminal_width()
        if not fits and len(blocks[-1]) > len(label_columns):
            blocks.append([*label_columns])
        blocks[-1].append(column)
    for index, block in enumerate(blocks):
        if index > 0:
            print()
        header, *rows = zip(*block, strict=True)
        print_table(header, rows)
    print("", *textwrap.wrap(_escape_for_stdout(table.caption), LINE_WIDTH), sep="\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table to standard output, with numeric columns aligned to the right.

    Long cells wrap in a terminal, but never in a pipe or a file.

    Args:
        headers: The heading of each column.
        rows: The cells of each row, as plain text.
    """
    cells = [[_escape_for_stdout(cell) for cell in row] for row in (headers, *rows)]
    columns = list(zip(*cells, strict=True))
    total_gap_width = _COLUMN_GAP * (len(columns) - 1)
    widths = _compute_column_widths(columns, _get_terminal_width() - total_gap_width)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for (header, *body), width in zip(columns, widths, strict=True):
        is_numeric = all(_NUMERIC_CELL.fullmatch(cell) for cell in body)
        table.add_column(
            Text(header), width=width, overflow="fold", justify="right" if is_numeric else "left"
        )
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    # Rich drops content that does not fit its console, so the console is as wide as the table.
    console = Console(file=sys.stdout, width=sum(widths) + total_gap_width, height=len(cells))
    with console.capture() as capture:
        console.print(table)
    lines = capture.get().removesuffix("\n").split("\n")
    print("\n".join(line.rstrip(" ") for line in lines))


def _get_terminal_width() -> int:
    """Returns the number of columns, which is unlimited for a pipe or a file."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def _escape_for_stdout(text: str) -> str:
    """Escapes control characters, and characters that the output encoding cannot represent."""
    encoding = sys.stdout.encoding or "utf-8"
    text = escape_control_characters(text).expandtabs()
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _compute_column_widths(columns: Sequence[Sequence[str]], available_width: int) -> list[int]:
    """Shrinks the widest columns until all fit, or until a number or word would have to break."""
    min_widths = [
        min(_get_max_width(column, separator=None), _MAX_UNBROKEN_WORD_WIDTH) for column in columns
    ]
    max_width = max(available_width, _MAX_UNBROKEN_WORD_WIDTH)
    widths = [min(_get_max_width(column, separator="\n"), max_width) for column in columns]
    while sum(widths) > available_width:
        shrinkable = [index for index, width in enumerate(widths) if width > min_widths[index]]
        if not shrinkable:
            break
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _get_max_width(column: Sequence[str], *, separator: str | None) -> int:
    """Returns the display width of the widest part, with each cell split at `separator`."""
    return max([1, *(cell_len(part) for cell in column for part in cell.split(separator))])
