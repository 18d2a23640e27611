"""Parses Abstract Meaning Representation (Banarescu et al., 2013) in PENMAN notation.

The linear form follows Konstas et al. (2017), "Neural AMR": depth first, without variables, senses
or wiki links, and with parentheses only around a node that has children. A reentrant variable is
replaced by its concept. Unlike in the paper, names and dates are not anonymized, so that a model
can copy them.
"""

import itertools
import re

import penman
from penman.types import Node

from nlg_jax.core.errors import InputError
from nlg_jax.text.meaning.base import (
    Fact,
    MeaningRepresentation,
    collapse_whitespace,
    create_syntax_error,
    format_slot_marker,
)

MAX_DEPTH = 100

_DEPTH_CHANGES = {"(": 1, ")": -1}
_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+("?)')
_MISSING_VALUE = re.compile(r"(?:\(|/|:[^\s()/:\"]*+) ?[:)]|/ ?\(")
_ALIGNMENT = re.compile(r"~(?:[a-z]\.?)?[\d,]+$")
_SENSE = re.compile(r"(?<=.)-\d\d+$")
_VARIABLE = re.compile(r"[a-z]\d*")


def parse_amr(raw: str) -> MeaningRepresentation:
    """Parses one AMR graph.

    Args:
        raw: A graph in PENMAN notation. Lines that start with # are comments.

    Returns:
        One fact for each edge, with the parent's concept as its subject. The root concept is the
        value of the slot `top`.

    Raises:
        InputError: If the graph is malformed or deeper than `MAX_DEPTH`.
    """
    lines = (line for line in raw.split("\n") if not line.lstrip().startswith("#"))
    graph = collapse_whitespace(" ".join(lines))
    _validate_structure(graph)
    try:
        tree = penman.parse(graph)
    except penman.DecodeError as error:
        expected = "a role such as :ARG0" if error.message == "Expected: ROLE" else "a name"
        raise _create_amr_error(graph[error.offset :], f"expected {expected}") from None
    concepts = _map_variables_to_concepts(tree.nodes())
    root = concepts[tree.node[0]]
    facts = [Fact("top", root)]
    parts = _linearize_node(tree.node, concepts, facts)
    return MeaningRepresentation(tuple(facts), tuple(parts))


def _validate_structure(graph: str) -> None:
    """Rejects input that `penman` would silently accept, or that would overflow its stack."""

    def mask_string(string: re.Match[str]) -> str:
        if not string[1]:
            raise _create_amr_error(string[0], "a quote is never closed")
        return "x" * len(string[0])

    masked_graph = _STRING.sub(mask_string, graph)
    if not masked_graph.startswith("("):
        raise _create_amr_error(graph, "a graph must start with a parenthesis")
    depth_changes = (_DEPTH_CHANGES.get(character, 0) for character in masked_graph)
    depths = list(itertools.accumulate(depth_changes))
    if max(depths) > MAX_DEPTH:
        raise InputError(f"A graph may be at most {MAX_DEPTH} nodes deep. Split it.")
    if 0 not in depths:
        raise _create_amr_error(graph, "a bracket is never closed")
    if trailing_text := graph[depths.index(0) + 1 :].strip():
        raise _create_amr_error(trailing_text, "this follows the bracket that closes the graph")
    if match := _MISSING_VALUE.search(masked_graph):
        raise _create_amr_error(graph[match.start() :], "a variable, concept or value is missing")


def _map_variables_to_concepts(nodes: list[Node]) -> dict[str, str]:
    concepts = {}
    for variable, edges in nodes:
        if variable in concepts:
            raise _create_amr_error(variable, "two nodes have this variable")
        if not edges or edges[0][0] != "/":
            raise _create_amr_error(variable, "this node has no concept")
        concepts[variable] = _SENSE.sub("", _to_surface_form(edges[0][1]))
    return concepts


def _linearize_node(node: Node, concepts: dict[str, str], facts: list[Fact]) -> list[str]:
    """Returns the words of the subtree at `node`, and appends its edges to `facts`."""
    subject = concepts[node[0]]
    words = [subject]
    for role, target in node[1][1:]:
        role = _to_surface_form(role).removeprefix(":")
        if role == "wiki":
            continue
        leaf = _get_leaf_text(role, target, concepts)
        if leaf is None:
            facts.append(Fact(role, concepts[target[0]], subject))
            child_words = _linearize_node(target, concepts, facts)
        else:
            facts.append(Fact(role, leaf, subject))
            child_words = [leaf]
        if len(child_words) > 1:
            child_words = ["(", *child_words, ")"]
        words += [format_slot_marker(role), *child_words]
    return words


def _get_leaf_text(role: str, target: Node | str, concepts: dict[str, str]) -> str | None:
    """Returns the text of a constant, a variable or a plain name, or None for any other node."""
    if isinstance(target, str):
        symbol = _ALIGNMENT.sub("", target)
        if role.startswith("ARG") and _VARIABLE.fullmatch(symbol) and symbol not in concepts:
            raise _create_amr_error(f":{role} {symbol}", "no node has this variable")
        return concepts.get(symbol, _to_surface_form(symbol))
    variable, (_, *edges) = target
    has_only_name_parts = all(
        name.startswith(":op") and isinstance(word, str) for name, word in edges
    )
    if concepts[variable] == "name" and edges and has_only_name_parts:
        return " ".join(_to_surface_form(word) for _, word in edges)
    return None


def _to_surface_form(atom: str) -> str:
    atom = _ALIGNMENT.sub("", atom)
    return re.sub(r"\\(.)", r"\1", atom[1:-1]) if atom.startswith('"') else atom


def _create_amr_error(text: str, problem: str) -> InputError:
    return create_syntax_error(text, problem, "(w / want-01 :ARG0 (b / boy))")
