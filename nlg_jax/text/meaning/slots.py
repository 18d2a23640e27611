"""Parses E2E's slots (Novikova et al., 2017) and RNNLG's dialogue acts (Wen et al., 2015)."""

import regex

from nlg_jax.text.meaning.base import (
    Fact,
    MeaningRepresentation,
    collapse_whitespace,
    create_syntax_error,
    format_slot_marker,
)

_E2E_EXAMPLE = "name[Blue Spice], eatType[pub]"
_ACT_EXAMPLE = "inform(name='blue spice';food=thai)"
_SLOT_NAME = r"\w[\w .-]*+"
_E2E_SLOT = regex.compile(rf"({_SLOT_NAME})\[([^\[\]]*)\] ?(?:, ?|$)")
_ACT = regex.compile(r"\??(\w+) ?\((.*)\)")
_ACT_SLOT = regex.compile(rf"({_SLOT_NAME})(?:= ?(.*))?")


def parse_e2e(raw: str) -> MeaningRepresentation:
    """Parses comma-separated `slot[value]` items.

    Args:
        raw: An input such as `name[Blue Spice], eatType[pub]`.

    Returns:
        One fact for each item.

    Raises:
        InputError: If an item is malformed or has an empty value.
    """
    raw = collapse_whitespace(raw)
    facts = []
    position = 0
    while position < len(raw):
        if not (match := _E2E_SLOT.match(raw, position)):
            problem = "expected slot[value], then a comma or the end"
            raise create_syntax_error(raw[position:], problem, _E2E_EXAMPLE)
        if not match[2].strip():
            raise create_syntax_error(match[0], "the slot has no value", _E2E_EXAMPLE)
        facts.append(Fact(match[1].strip(), match[2].strip()))
        position = match.end()
    return _create_meaning(facts)


def parse_dialogue_act(raw: str) -> MeaningRepresentation:
    """Parses a dialogue act with semicolon-separated slots.

    Args:
        raw: An input such as `inform(name='blue spice';food=thai)` or `?request(area)`.

    Returns:
        One fact for each slot. The first part of the linear form is the act type.

    Raises:
        InputError: If the act or a slot is malformed.
    """
    if not (act := _ACT.fullmatch(collapse_whitespace(raw))):
        raise create_syntax_error(
            raw, "expected an act, then its slots in parentheses", _ACT_EXAMPLE
        )
    facts = [_parse_act_slot(item.strip()) for item in act[2].split(";") if item.strip()]
    return _create_meaning(facts, format_slot_marker(act[1]))


def _parse_act_slot(item: str) -> Fact:
    if not (match := _ACT_SLOT.fullmatch(item)):
        raise create_syntax_error(item, "expected slot or slot=value", _ACT_EXAMPLE)
    value = match[2] or ""
    if "=" in value:
        raise create_syntax_error(item, "a semicolon is missing between two slots", _ACT_EXAMPLE)
    if value.startswith(("'", '"')):
        if not value[1:].endswith(value[0]):
            raise create_syntax_error(item, "a quote is never closed", _ACT_EXAMPLE)
        value = value[1:-1]
    else:
        value = value.removesuffix("'")  # The published files have goodformeal=dinner'.
    return Fact(match[1].strip(), value.strip())


def _create_meaning(facts: list[Fact], *prefix: str) -> MeaningRepresentation:
    parts: list[str | Fact] = [*prefix]
    for fact in facts:
        parts += format_slot_marker(fact.slot), fact
    return MeaningRepresentation(tuple(facts), tuple(parts))
