"""Delexicalization: replaces slot values by placeholders, and restores them in generated text.

Follows Wen et al. (2015), "Semantically Conditioned LSTM-based Natural Language Generation". All
occurrences of a value share one placeholder, named after the first selected slot with that value.
"""

import collections
import dataclasses
import functools
import unicodedata
from collections.abc import Sequence

import regex

from nlg_jax.core.errors import InputError
from nlg_jax.text.meaning import Fact, MeaningRepresentation, linearise, parse_meaning
from nlg_jax.text.meaning.base import split_identifier
from nlg_jax.text.spacing import HANGUL_SYLLABLE_STARTS, UNSPACED_SCRIPTS, WORD_SEPARATORS
from nlg_jax.text.words import WORD_CHARACTER

ALL_SLOTS = "*"

# These values affect the wording of a text, but do not occur in it verbatim.
_NON_VERBALIZED_VALUES = {"", "?", "yes", "no", "true", "false", "none", "dontcare", "dont_care"}
_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_SCRIPTS}{WORD_SEPARATORS}]")
_SPACED_CHARACTER = f"[{WORD_CHARACTER}--[{UNSPACED_SCRIPTS}]]"
_PLACEHOLDER_SUFFIX = r"_SLOT(?:_\d+)?"
_SPACED_START = f"(?:(?<!{_SPACED_CHARACTER})|(?<={_PLACEHOLDER_SUFFIX}))"
_SPACED_END = rf"(?![[{_SPACED_CHARACTER}\p{{M}}]--[{HANGUL_SYLLABLE_STARTS}]])"
# Without spaces, a value can start at any character, and end at any that has no combining mark.
_UNSPACED_START = "(?<!_)"
_UNSPACED_END = r"(?![\p{M}_])"
_ANY_PLACEHOLDER = f"{_SPACED_START}{_SPACED_CHARACTER}*?{_PLACEHOLDER_SUFFIX}{_SPACED_END}"


@dataclasses.dataclass(frozen=True)
class DelexicalizedSource:
    """A delexicalized input, which can also delexicalize and relexicalize its target texts.

    Attributes:
        source: The linear form, with placeholders.
        values: The value of each placeholder, or None if no slots were selected.
        search_values: Every verbalized value, longest first, with its placeholder. The placeholder
            is empty if the value's slot was not selected.
    """

    source: str
    values: dict[str, str] | None = None
    search_values: tuple[tuple[str, str], ...] = ()

    def hide(self, text: str) -> str:
        """Delexicalizes a target text.

        Values match at word boundaries, case-insensitively and in NFC or NFD. Of two overlapping
        matches, the longer value is used.

        Args:
            text: A natural text for this input.

        Returns:
            The text with each selected value replaced by its placeholder.
        """
        is_matched = bytearray(len(text) + 1)
        spans = []
        for value, placeholder in self.search_values:
            for match in _compile_value(value).finditer(text):
                start, end = match.span()
                # In a script with spaces, two adjacent placeholders would be one word.
                is_unspaced = _UNSPACED_CHARACTER.search(text, end - 1, end + 1)
                stop = end if is_unspaced else end + 1
                if not any(is_matched[start:stop]):
                    is_matched[start:stop] = b"\1" * (stop - start)
                    spans.append((start, end, placeholder or match[0]))
        segments = []
        position = 0
        for start, end, replacement in sorted(spans):
            segments += [text[position:start], replacement]
            position = end
        return "".join(segments) + text[position:]

    def restore(self, text: str) -> tuple[str, int]:
        """Relexicalizes a generated text.

        Args:
            text: A text with placeholders.

        Returns:
            The text with placeholders replaced by their values, and the number of placeholders
            that remain because the input has no value for them.
        """
        values = self.values
        if values is None:
            return text, 0
        unfilled_count = sum(name not in values for name in self.find_placeholders(text))
        restored = self._placeholder_pattern.sub(lambda match: values.get(match[0], match[0]), text)
        return restored, unfilled_count

    def find_placeholders(self, text: str) -> list[str]:
        """Returns the placeholders in `text`, including those that have no value."""
        return self._placeholder_pattern.findall(text)

    @property
    def _placeholder_pattern(self) -> regex.Pattern[str]:
        values = self.values or {}
        return _compile_placeholders(
            tuple((name, *_get_boundaries(value)) for name, value in values.items())
        )


def delexicalise(raw: str, notation: str, slots: Sequence[str]) -> DelexicalizedSource:
    """Linearizes an input, and replaces the values of `slots` by placeholders.

    Args:
        raw: An input in `notation`.
        notation: One of `meaning.NOTATIONS`.
        slots: Slot names, `("*",)` for all slots, or `()` for none. The slots of triples are
            `subject` and the predicates, whose values are the objects.

    Returns:
        The delexicalized input.

    Raises:
        InputError: If `raw` is malformed, or `slots` is given for a notation without slots.
    """
    if not slots:
        return DelexicalizedSource(linearise(raw, notation))
    if notation in ("text", "amr"):
        raise InputError(f"The notation {notation!r} has no slots to delexicalize. Pass no slots.")
    return _delexicalize_cached(parse_meaning(raw, notation), tuple(slots))


def get_verbalized_facts(meaning: MeaningRepresentation) -> list[Fact]:
    """Returns the facts whose values can occur verbatim in a text, unlike "yes" or "dontcare"."""
    facts = (part for part in meaning.parts if isinstance(part, Fact))
    return [fact for fact in facts if fact.value.lower() not in _NON_VERBALIZED_VALUES]


def normalize_slot_name(name: str) -> str:
    """Returns a key that is equal for `eatType`, `eat_type` and `Eat type`."""
    return "".join(split_identifier(name)).casefold()


@functools.lru_cache(maxsize=2**13)
def _delexicalize_cached(
    meaning: MeaningRepresentation, slots: tuple[str, ...]
) -> DelexicalizedSource:
    selected_slots = set(map(normalize_slot_name, slots))
    facts = get_verbalized_facts(meaning)
    placeholders: dict[str, str] = {}  # Keyed by lowercased value.
    values: dict[str, str] = {}
    name_counts: collections.Counter[str] = collections.Counter()
    for slot, value, _ in facts:
        is_selected = ALL_SLOTS in slots or normalize_slot_name(slot) in selected_slots
        if is_selected and value.lower() not in placeholders:
            name = "_".join(split_identifier(slot)).upper() + "_SLOT"
            name_counts[name] += 1
            placeholder = name if name_counts[name] == 1 else f"{name}_{name_counts[name]}"
            placeholders[value.lower()] = placeholder
            values[placeholder] = value
    # Unselected values are matched too, so that food[Indian] is not found in name[Indian Palace].
    longest_first = sorted(dict.fromkeys(fact.value for fact in facts), key=len, reverse=True)
    search_values = tuple((value, placeholders.get(value.lower(), "")) for value in longest_first)
    source = meaning.to_linear_form(lambda value: placeholders.get(value.lower(), value))
    return DelexicalizedSource(source, values, search_values)


def _get_boundaries(value: str) -> tuple[str, str]:
    """Returns the assertions that must hold before and after `value`, or its placeholder."""
    return (
        _UNSPACED_START if _UNSPACED_CHARACTER.match(value[:1]) else _SPACED_START,
        _UNSPACED_END if _UNSPACED_CHARACTER.match(value[-1:]) else _SPACED_END,
    )


@functools.lru_cache(maxsize=2**13)
def _compile_value(value: str) -> regex.Pattern[str]:
    forms = [value, unicodedata.normalize("NFC", value), unicodedata.normalize("NFD", value)]
    patterns = (r"\s+".join(map(regex.escape, form.split())) for form in dict.fromkeys(forms))
    start, end = _get_boundaries(value)
    return regex.compile(f"{start}(?i-f:{'|'.join(patterns)}){end}", regex.VERSION1)


@functools.lru_cache(maxsize=2**10)
def _compile_placeholders(placeholders: tuple[tuple[str, str, str], ...]) -> regex.Pattern[str]:
    """Matches each (name, start assertion, end assertion), and then any other placeholder."""
    longest_first = sorted(placeholders, key=lambda placeholder: -len(placeholder[0]))
    any_name = "|".join(regex.escape(name) for name, _, _ in longest_first)
    patterns = [
        f"{start}{regex.escape(name)}(?:{end}|(?={any_name}))" for name, start, end in longest_first
    ]
    return regex.compile("|".join([*patterns, _ANY_PLACEHOLDER]), regex.VERSION1)
