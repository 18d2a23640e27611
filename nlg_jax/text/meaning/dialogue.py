"""Parses a dialogue context in ParlAI's format: one persona sentence or turn on each line."""

import re
from typing import NamedTuple

from nlg_jax.core.errors import InputError
from nlg_jax.text.meaning.base import MeaningRepresentation, collapse_whitespace

MAX_LINES = 1000

_PERSONA_PREFIX = re.compile(r"(?:(your)|partner['\u2019]s) persona ?:", re.IGNORECASE)


class DialogueContext(NamedTuple):
    """The lines of a context. Each starts with a marker, since some tokenizers drop newlines."""

    personas: tuple[str, ...]  # Those of the responding speaker, then those of the partner.
    turns: tuple[str, ...]  # Oldest first.

    @property
    def line_count(self) -> int:
        """The number of persona sentences and turns."""
        return len(self.personas) + len(self.turns)

    def to_linear_form(self, max_lines: int) -> str:
        """Linearizes a truncated context.

        Args:
            max_lines: How many lines to keep. The newest turn has priority, then the personas,
                then earlier turns from newest to oldest.

        Returns:
            The kept lines in their original order, separated by spaces.
        """
        turn_count = min(len(self.turns), max(1, max_lines - len(self.personas)))
        personas = self.personas[: max_lines - turn_count]
        return " ".join(personas + self.turns[len(self.turns) - turn_count :])


def is_persona(line: str) -> bool:
    """Returns whether `line` starts with "your persona:" or "partner's persona:"."""
    return _PERSONA_PREFIX.match(line) is not None


def parse_context(raw: str) -> DialogueContext:
    """Splits a dialogue into persona sentences and turns, and adds their markers.

    Args:
        raw: The dialogue. Speakers alternate, and the last turn is the partner's.

    Returns:
        The non-blank lines, grouped by kind.

    Raises:
        InputError: If there are more than `MAX_LINES` lines.
    """
    lines = list(filter(None, map(collapse_whitespace, raw.split("\n"))))
    if len(lines) > MAX_LINES:
        raise InputError(f"A dialogue may have at most {MAX_LINES:,} lines. Split it.")
    speaker_personas, partner_personas, turns = [], [], []
    for line in lines:
        match = _PERSONA_PREFIX.match(line)
        if match is None:
            turns.append(line)
        elif match[1]:
            speaker_personas.append(collapse_whitespace(f"_persona {line[match.end() :]}"))
        else:
            partner_personas.append(collapse_whitespace(f"_partner_persona {line[match.end() :]}"))
    markers = ("_self", "_partner")
    marked_turns = (
        f"{markers[(len(turns) - index) % 2]} {turn}" for index, turn in enumerate(turns)
    )
    return DialogueContext((*speaker_personas, *partner_personas), tuple(marked_turns))


def parse_dialogue(raw: str) -> MeaningRepresentation:
    """Returns the lines of `parse_context` as a meaning representation with no facts."""
    context = parse_context(raw)
    return MeaningRepresentation((), context.personas + context.turns)
