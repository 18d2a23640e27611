"""Converts generations to and from JSON Lines."""

import dataclasses
import math
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from nlg_jax.core.errors import InputError
from nlg_jax.core.results import Generation, TokenScores, Trace
from nlg_jax.io.atomic_write import add_path_to_write_errors, open_atomic
from nlg_jax.io.json_files import JsonObject, to_json
from nlg_jax.io.paths import PathArgument, check_not_directory, is_stream, parse_path

_FIELD_NAMES = tuple(field.name for field in dataclasses.fields(Generation))


class _StoredTokenScores(msgspec.Struct):
    """The JSON schema of `TokenScores`. A null denotes a non-finite number."""

    log_prob: list[float | None]
    entropy: list[float | None]
    rank: list[int]

    def to_token_scores(self, tokens: list[int]) -> TokenScores:
        return TokenScores(
            tokens=np.array(tokens, np.int32),
            log_prob=np.array(self.log_prob, np.float32),
            entropy=np.array(self.entropy, np.float32),
            rank=np.array(self.rank, np.int32),
        )


class _StoredTrace(msgspec.Struct):
    """The JSON schema of `Trace`. The stored `coverage` is ignored, because it is derived."""

    model: _StoredTokenScores
    sampler: _StoredTokenScores
    source: list[str] | None = None
    attention: list[list[float | None]] = msgspec.field(default_factory=list)
    p_gen: list[float | None] = msgspec.field(default_factory=list)

    def to_trace(self, tokens: list[int]) -> Trace:
        model = self.model.to_token_scores(tokens)
        sampler = self.sampler.to_token_scores(tokens)
        if self.source is None:
            return Trace(model, sampler)
        attention = np.array(self.attention, np.float32).reshape(len(tokens), len(self.source))
        p_gen = np.array(self.p_gen, np.float32).reshape(len(tokens))
        return Trace(model, sampler, self.source, attention, p_gen)


def serialize_generation(generation: Generation) -> str:
    """Returns one line of JSON, without the fields that are None or an empty tuple."""
    row = {name: getattr(generation, name) for name in _FIELD_NAMES}
    row = {name: value for name, value in row.items() if value not in (None, ())}
    if generation.trace is not None:
        row["trace"] = _serialize_trace(generation.trace)
    return to_json(row) + "\n"


def _serialize_trace(trace: Trace) -> JsonObject:
    def to_lists(arrays: TokenScores | Trace, *names: str) -> JsonObject:
        return {name: getattr(arrays, name).tolist() for name in names}

    row: JsonObject = {
        "model": to_lists(trace.model, "log_prob", "entropy", "rank"),
        "sampler": to_lists(trace.sampler, "log_prob", "entropy", "rank"),
    }
    if trace.source is not None:
        row["source"] = trace.source
        row |= to_lists(trace, "attention", "p_gen", "coverage")
    return row


def parse_generation(row: JsonObject) -> Generation:
    """Validates a stored row and converts it: the inverse of `serialize_generation`.

    Args:
        row: A line decoded by `json.loads`. msgspec's own decoder is not used, because it rejects
            the escaped lone surrogates that `to_json` can write.

    Returns:
        The generation. A number that was stored as null is NaN.

    Raises:
        ValueError: If a field is missing or unknown, or has the wrong type or shape.
    """
    values = dict(msgspec.convert(row, JsonObject))
    if unknown_names := values.keys() - _FIELD_NAMES:
        raise msgspec.ValidationError(f"Object contains unknown field `{min(unknown_names)}`")
    for name in ("log_prob", "score"):
        if name in values and values[name] is None:
            values[name] = math.nan
    if "trace" not in values:
        return msgspec.convert(values, Generation)
    stored_trace = msgspec.convert(values.pop("trace"), _StoredTrace)
    generation = msgspec.convert(values, Generation)
    return dataclasses.replace(generation, trace=stored_trace.to_trace(generation.tokens))


def parse_output_path(output: PathArgument) -> Path:
    """Like `parse_path`, for a destination of generations.

    Raises:
        InputError: Unless `output` has a JSON Lines extension, or is a pipe or a device.
    """
    path = parse_path(output)
    check_not_directory(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson") and not is_stream(path):
        raise InputError(f"The output is JSON lines, so end its name in .jsonl, unlike {path}.")
    return path


def write_generations(path: Path | None, generations: Iterable[Generation]) -> None:
    """Writes generations as JSON Lines.

    Args:
        path: The file to replace atomically, or None for standard output.
        generations: The rows, in output order.
    """
    lines = map(serialize_generation, generations)
    if path is None:
        with add_path_to_write_errors("<stdout>"):
            sys.stdout.writelines(lines)
            sys.stdout.flush()
    else:
        with open_atomic(path, durable=True) as file:
            file.writelines(lines)
