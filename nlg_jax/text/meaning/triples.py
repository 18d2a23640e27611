"""Parses RDF triples in WebNLG's format (Gardent et al., 2017)."""

import re

from nlg_jax.text.meaning.base import (
    Fact,
    MeaningRepresentation,
    collapse_whitespace,
    create_syntax_error,
    split_identifier,
)

_EXAMPLE = "Aarhus_Airport | cityServed | Aarhus, with one triple a line."
_LITERAL_TAG = re.compile(r'"(?:@[a-z-]+|\^\^[^\s"]+)$')  # "Paris"@en, "1.5"^^xsd:double


def parse_triples(raw: str) -> MeaningRepresentation:
    """Parses one `subject | predicate | object` triple from each non-blank line.

    Args:
        raw: The triples.

    Returns:
        One fact for each triple. In the linear form, consecutive triples share an equal subject.

    Raises:
        InputError: If a line does not have three non-empty fields.
    """
    facts = [_parse_triple(line) for line in raw.split("\n") if line.strip()]
    parts: list[str | Fact] = []
    subject = None
    for fact in facts:
        if fact.subject != subject:
            subject = fact.subject
            parts += "_subject", Fact("subject", subject)
        words = [word if word.isupper() else word.lower() for word in split_identifier(fact.slot)]
        parts += "_predicate", *words, "_object", fact
    return MeaningRepresentation(tuple(facts), tuple(parts))


def _parse_triple(line: str) -> Fact:
    separator = " | " if line.count("|") > 2 else "|"  # An entity's name can contain "|".
    fields = [field.strip() for field in line.split(separator)]
    if len(fields) != 3 or not all(fields):
        raise create_syntax_error(line, "expected subject | predicate | object", _EXAMPLE)
    subject, predicate, value = fields
    return Fact(predicate, _to_surface_form(value), _to_surface_form(subject))


def _to_surface_form(entity: str) -> str:
    entity = _LITERAL_TAG.sub("", entity).replace('"(', " (")  # "52.0"(minutes)
    return collapse_whitespace(entity.replace('"', "").replace("_", " "))
