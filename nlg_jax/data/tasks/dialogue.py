"""Reads the published text formats of PersonaChat, ConvAI2 and DailyDialog."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nlg_jax.core.errors import InputError
from nlg_jax.data.tasks.entry import Entry, check_source_syntax
from nlg_jax.io.csv_reader import unquote_cell
from nlg_jax.io.text_reader import format_location, read_lines
from nlg_jax.text.meaning import MAX_INPUT_CHARACTERS
from nlg_jax.text.meaning.base import collapse_whitespace
from nlg_jax.text.meaning.dialogue import is_persona

_SILENCE = "__SILENCE__"  # ConvAI2's placeholder message when the responder speaks first.
_TURN_NUMBER = re.compile(r"\s*(\d{1,9})(?:\s|$)")
_NON_NEGATIVE_REWARD = re.compile(r"\+?[\d.]*")

_END_OF_TURN = "__eou__"
# XDailyDialog appends annotation columns, which contain no underscore, after a tab. A spreadsheet
# may have replaced that tab by a comma or a semicolon.
_ANNOTATION_DELIMITER = re.compile(rf'({_END_OF_TURN} *"?)[,;](?=[^_]*$)')


class _ParlAILine(NamedTuple):
    """One parsed line of a PersonaChat file."""

    dialogue_index: int
    messages: list[str]  # Persona statements and the partner's utterances.
    replies: tuple[str, ...]  # Alternative correct replies, of which the first is spoken.
    location: str


def read_personachat(path: Path, encoding: str) -> Iterator[Entry]:
    """Streams PersonaChat (Zhang et al., 2018) or ConvAI2.

    Args:
        path: A file in ParlAI's numbered format. Each line is `NUMBER message<TAB>reply<TAB>
            reward<TAB>candidates`, and may end after any column. Candidates are ignored.
        encoding: The name of a Python codec.

    Yields:
        One entry per reply, whose source is the personas and all earlier turns, one per line. A
        dialogue that ends with an unanswered message also gives an entry without references.
    """
    lines = _parse_parlai_lines(path, encoding)
    for _, dialogue_lines in itertools.groupby(lines, lambda line: line.dialogue_index):
        yield from _split_dialogue(dialogue_lines)


def _split_dialogue(lines: Iterable[_ParlAILine]) -> Iterator[Entry]:
    context: list[str] = []
    unanswered: list[str] = []  # They are joined into one turn, so that the speakers alternate.
    message_length = 0
    for line in lines:
        for message in line.messages:
            if is_persona(message):
                context.append(message)
            else:
                unanswered.append(message)
        message_length += sum(map(len, line.messages))
        if message_length > MAX_INPUT_CHARACTERS:  # Raise now, because no reply may ever follow.
            check_source_syntax("\n".join(context + unanswered), "dialogue", line.location)
        if line.replies:
            context.append(" ".join(unanswered) or _SILENCE)
            yield Entry("\n".join(context), line.replies, line.location)
            context.append(line.replies[0])
            unanswered = []
    if not line.replies:
        yield Entry("\n".join([*context, " ".join(unanswered) or _SILENCE]), (), line.location)


def _parse_parlai_lines(path: Path, encoding: str) -> Iterator[_ParlAILine]:
    dialogue_index = 0
    previous_turn_number = 0
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if line.isspace():
            continue
        location = format_location(path, line_number)
        first_column, *other_columns = map(unquote_cell, line.rstrip().split("\t", 4))
        number_match = _TURN_NUMBER.match(first_column)
        if not number_match or len(other_columns) > 3:
            raise InputError(
                f"{location}: this is not PersonaChat's format. Write the line's number in its "
                "dialogue and a space, then a persona, or a message, a tab and the reply."
            )
        reply_column, reward = [*other_columns, "", ""][:2]
        if not _NON_NEGATIVE_REWARD.fullmatch(reward.strip()):
            raise InputError(
                f"{location}: the third column is the reward, which must be empty or at least 0, "
                f"not {reward[:40]!r}. Put incoherent replies in a file of pairs, with a label "
                "field."
            )
        turn_number = int(number_match[1])
        if turn_number <= previous_turn_number:  # The numbering restarts in each dialogue.
            dialogue_index += 1
        previous_turn_number = turn_number
        messages = _split_column(first_column[number_match.end() :], "\\n")
        replies = _split_column(reply_column.replace("\\n", " "), "|")
        yield _ParlAILine(dialogue_index, messages, tuple(replies), location)


def _split_column(column: str, separator: str) -> list[str]:
    return list(filter(None, map(collapse_whitespace, column.split(separator))))


def read_dailydialog(path: Path, encoding: str) -> Iterator[Entry]:
    """Streams DailyDialog (Li et al., 2017).

    Args:
        path: A file with one dialogue per line, and `__eou__` after each turn.
        encoding: The name of a Python codec.

    Yields:
        One entry for each turn after the first, whose source is all earlier turns, one per line. A
        dialogue with a single turn gives one entry without references.
    """
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if line.isspace():
            continue
        location = format_location(path, line_number)
        first_column, tab, other_columns = _ANNOTATION_DELIMITER.sub("\\1\t", line).partition("\t")
        unquoted_line = unquote_cell(first_column) + tab + other_columns
        *terminated_turns, remainder = unquoted_line.split(_END_OF_TURN)
        turns = [collapse_whitespace(turn) for turn in terminated_turns]
        # The last turn may lack its terminator. Any text after a tab is an annotation.
        if unterminated_turn := remainder.partition("\t")[0].strip():
            turns.append(collapse_whitespace(unterminated_turn))
        if not terminated_turns or not all(turns):
            problem = "a turn is empty" if terminated_turns else f"this line has no {_END_OF_TURN}"
            raise InputError(
                f"{location}: {problem}. Write one dialogue per line, as in "
                f"Hello . {_END_OF_TURN} Hi . {_END_OF_TURN}"
            )
        if len(turns) == 1:
            yield Entry(turns[0], (), location)
        for index in range(1, len(turns)):
            yield Entry("\n".join(turns[:index]), (turns[index],), location)
