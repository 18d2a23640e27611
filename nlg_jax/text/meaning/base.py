"""The parsed form of a meaning representation, and helpers shared by the parsers."""

from collections.abc import Callable
from typing import NamedTuple

import regex

from nlg_jax.core.errors import InputError

_MAX_EXCERPT_LENGTH = 60
_CAMEL_CASE_BOUNDARY = regex.compile(r"(?<=[\p{Ll}\d])(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll})")
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")


class Fact(NamedTuple):
    """A slot-value pair, an RDF triple or a graph edge. Values are in their surface form."""

    slot: str
    value: str  # Empty for a slot that a dialogue act requests.
    subject: str = ""  # Empty except for triples and graphs.


class MeaningRepresentation(NamedTuple):
    """A parsed input in any notation."""

    facts: tuple[Fact, ...]
    parts: tuple[str | Fact, ...]  # The linear form, with a Fact at the position of each value.

    def to_linear_form(self, format_value: Callable[[str], str] = str) -> str:
        """Linearizes the representation.

        Args:
            format_value: Maps each slot value to its text, such as a placeholder.

        Returns:
            The space-separated parts, without empty ones.
        """
        words = (part if isinstance(part, str) else format_value(part.value) for part in self.parts)
        return " ".join(filter(None, words))


def format_slot_marker(name: str) -> str:
    """Returns one word that marks a slot: `customer rating` gives `_customer_rating`."""
    return "_" + "_".join(_WORD.findall(name))


def split_identifier(name: str) -> list[str]:
    """Returns the words of a name such as `cityServed`, `city_served` or `city served`."""
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", name))


def collapse_whitespace(text: str) -> str:
    """Strips `text`, and replaces each run of whitespace by one space."""
    return " ".join(text.split())


def create_syntax_error(text: str, problem: str, example: str) -> InputError:
    """Creates the error for a malformed input.

    Args:
        text: The input from the position of the error. Only its start is quoted.
        problem: What is wrong.
        example: A valid input in the same notation.

    Returns:
        The error, for the caller to raise.
    """
    excerpt = repr(text[:_MAX_EXCERPT_LENGTH])
    if len(text) > _MAX_EXCERPT_LENGTH:
        excerpt += "..."
    return InputError(f"Cannot read {excerpt}: {problem}. A valid example is {example}")
