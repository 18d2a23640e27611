"""Table layout and escaping in terminal output."""

import io
import sys

import pytest

from nlg_jax.cli.terminal import print_result_table, print_table
from nlg_jax.io.escaping import escape_control_characters
from nlg_jax.reporting.tables import Cell, ResultTable


def test_only_control_characters_are_escaped():
    escaped = escape_control_characters("\x1b[2J\r\x00\x7f\x9b\ud800")
    assert escaped == r"\x1b[2J\r\x00\x7f\x9b\ud800"
    text = "é\t\\n\n👩\u200d🔬 \u00a0中"
    assert escape_control_characters(text) == text


def test_piped_table_has_one_line_per_row_and_ignores_markup(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    long_text = "[bold]x[/] :smile: " + "word " * 50 + "end"
    rows = [["a\x1b[0m", "1.5", long_text], ["b", "-10.25", ""]]
    print_table(["[red]name", "value", "text"], rows)
    header, _, first_row, second_row = capsys.readouterr().out.splitlines()
    assert header == "[red]name    value   text"
    assert first_row == rf"a\x1b[0m       1.5   {long_text}"
    assert second_row == "b           -10.25"


@pytest.mark.parametrize("terminal_width", [1, 20, 60])
def test_narrow_terminal_wraps_cells_without_truncating(capsys, monkeypatch, terminal_width):
    monkeypatch.setenv("COLUMNS", str(terminal_width))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table(["a", "b", "c"], [["中" * 50, "12345.678", "word " * 40]])
    output = capsys.readouterr().out
    assert (output.count("中"), output.count("12345.678"), output.count("word")) == (50, 1, 40)
    assert max(map(len, output.splitlines()[2:])) <= max(terminal_width, 49)


def test_non_ascii_characters_are_escaped_for_an_ascii_stream(monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    print_table(["text", "n"], [["café", "1"]])
    assert rb"caf\xe9" in stdout.buffer.getvalue()


@pytest.mark.parametrize(("terminal_width", "num_blocks"), [(200, 1), (50, 2), (10, 4)])
def test_wide_result_table_is_printed_in_blocks(capsys, monkeypatch, terminal_width, num_blocks):
    monkeypatch.setenv("COLUMNS", str(terminal_width))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    cells = {f"metric_{index}": Cell(10.5 + index, 10.0, 20.0) for index in range(4)}
    print_result_table(ResultTable(["decoder"], [["greedy"]], [cells], caption=""))
    output = capsys.readouterr().out
    assert output.count("greedy") == num_blocks
    assert all(output.count(f"{10.5 + index:.2f}") == 1 for index in range(4))
