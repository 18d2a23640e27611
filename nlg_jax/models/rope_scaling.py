"""Parses a checkpoint's RoPE settings, and computes the scaled RoPE frequencies."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nlg_jax.core.errors import InputError
from nlg_jax.layers.position_encoding import RotaryEmbedding

ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"
LONGROPE_FACTOR_KEYS = ("short_factor", "long_factor")
# The required and the optional settings of each `rope_type`.
ROPE_TYPES = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH_KEY), ()),
    "yarn": (("factor", ORIGINAL_LENGTH_KEY), ("attention_factor", "beta_fast", "beta_slow")),
    "longrope": ((*LONGROPE_FACTOR_KEYS, ORIGINAL_LENGTH_KEY), ("attention_factor", "factor")),
}


class RopeSettings(NamedTuple):
    """The RoPE settings of a config.json. None is a missing key."""

    theta: float | None
    scaling: dict[str, Any]  # Includes `rope_type`.
    partial_rotary_factor: float | None


def parse_rope_config(config: Mapping[str, Any]) -> RopeSettings:
    """Reads the RoPE settings from `rope_parameters` or from the older config.json keys.

    Args:
        config: The contents of config.json.

    Returns:
        The settings, which are not yet validated.
    """
    stored = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = {name: value for name, value in stored.items() if value is not None}
    scaling.setdefault("rope_type", scaling.pop("type", "default"))
    rotary_factor = scaling.pop("partial_rotary_factor", config.get("partial_rotary_factor"))
    if scaling["rope_type"] in ("llama3", "yarn", "longrope"):
        # This is the order of precedence in transformers.
        scaling[ORIGINAL_LENGTH_KEY] = (
            config.get(ORIGINAL_LENGTH_KEY)
            or scaling.get(ORIGINAL_LENGTH_KEY)
            or config.get("max_position_embeddings")
        )
    theta = scaling.pop("rope_theta", config.get("rope_theta"))
    return RopeSettings(theta, scaling, rotary_factor)


def get_context_length(max_position_embeddings: int, scaling: Mapping[str, Any]) -> int:
    """Computes the maximum sequence length of a model with RoPE.

    Args:
        max_position_embeddings: The value in config.json.
        scaling: Valid scaling settings from `parse_rope_config`.

    Returns:
        The number of positions that `create_rotary_embedding` encodes as transformers does.
    """
    match scaling.get("rope_type"):
        case "yarn":  # Qwen2's documentation enables YaRN without raising max_position_embeddings.
            scaled_length = int(scaling["factor"] * scaling[ORIGINAL_LENGTH_KEY])
            return max(max_position_embeddings, scaled_length)
        case "longrope":
            return min(max_position_embeddings, int(scaling[ORIGINAL_LENGTH_KEY]))
        case _:
            return max_position_embeddings


def create_rotary_embedding(
    rotary_dim: int, theta: float, scaling: Mapping[str, Any], max_position_embeddings: int
) -> RotaryEmbedding:
    """Computes the RoPE frequencies.

    Each scaled type interpolates between a frequency f and f / factor. "linear" (Chen et al., 2023)
    scales all frequencies fully. "llama3" (Grattafiori et al., 2024) and "yarn" (Peng et al., 2024)
    scale the low frequencies, keep the high ones, and use a linear ramp between them.

    "longrope" (Ding et al., 2024) divides each frequency by its own `short_factor`. In
    transformers, a sequence past the original context switches all of its positions to
    `long_factor`, which invalidates the KV cache. `get_context_length` excludes such sequences.

    Args:
        rotary_dim: The number of rotated features of an attention head.
        theta: The base of the geometric sequence of wavelengths.
        scaling: The scaling settings from `parse_rope_config`. Empty means no scaling.
        max_position_embeddings: Determines the default `factor` of "longrope".

    Returns:
        The position encoder.

    Raises:
        InputError: The type is unsupported, or a setting is unsupported, missing or not positive.
    """
    rope_type = scaling.get("rope_type", "default")
    if rotary_dim <= 0 or rotary_dim % 2:
        raise InputError(
            f"RoPE requires a positive, even number of rotated features per head, not {rotary_dim}."
        )
    _check_scaling(rope_type, scaling, rotary_dim)
    frequencies = theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    if rope_type == "longrope":
        return _create_longrope_embedding(frequencies, scaling, max_position_embeddings)
    factor = scaling.get("factor", 1)
    ramp = np.ones_like(frequencies)  # The interpolation weight of f / factor.
    attention_factor = 1.0
    if rope_type == "llama3":
        num_rotations = scaling[ORIGINAL_LENGTH_KEY] * frequencies / (2 * math.pi)
        bounds = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
        ramp = np.interp(num_rotations, bounds, [1, 0])
    elif rope_type == "yarn":
        ramp = _compute_yarn_ramp(rotary_dim, theta, scaling)
        attention_factor = scaling.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    scaled_frequencies = frequencies * (1 - ramp + ramp / factor)
    return RotaryEmbedding(tuple(scaled_frequencies.tolist()), attention_factor)


def _create_longrope_embedding(
    frequencies: np.ndarray, scaling: Mapping[str, Any], max_position_embeddings: int
) -> RotaryEmbedding:
    original_length = scaling[ORIGINAL_LENGTH_KEY]
    factor = scaling.get("factor", max_position_embeddings / original_length)
    attention_factor = math.sqrt(1 + math.log(max(factor, 1), max(original_length, 2)))
    return RotaryEmbedding(
        tuple((frequencies / scaling["short_factor"]).tolist()),
        scaling.get("attention_factor", attention_factor),
    )


def _compute_yarn_ramp(rotary_dim: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    # The indices of the frequencies that complete beta_fast and beta_slow rotations in the original
    # context.
    num_rotations = np.array([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)])
    log_periods = np.log(scaling[ORIGINAL_LENGTH_KEY] / (2 * math.pi * num_rotations))
    fast_index, slow_index = rotary_dim / 2 * log_periods / math.log(theta)
    start = max(math.floor(fast_index), 0)
    stop = min(math.ceil(slow_index), rotary_dim - 1)
    return np.clip((np.arange(rotary_dim // 2) - start) / (stop - start or 1e-3), 0, 1)


def _check_scaling(rope_type: str, scaling: Mapping[str, Any], rotary_dim: int) -> None:
    if rope_type not in ROPE_TYPES:
        raise InputError(
            f"The rotary type {rope_type!r} is not supported. Use a model whose rope_type is one "
            f"of {', '.join(ROPE_TYPES)}."
        )
    required, optional = ROPE_TYPES[rope_type]
    for name in {*required, *scaling} - {"rope_type"}:
        if name not in (*required, *optional, ORIGINAL_LENGTH_KEY):
            raise InputError(
                f"The setting {name} of the rotary type {rope_type!r} is not supported."
            )
        value: Any = scaling.get(name)
        if name in LONGROPE_FACTOR_KEYS:
            has_length = isinstance(value, list | tuple) and len(value) == rotary_dim // 2
            if not (has_length and all(map(_is_positive_number, value))):
                raise InputError(
                    f"The rotary type {rope_type!r} needs a {name} of {rotary_dim // 2} numbers "
                    f"above 0, not {value!r:.80}."
                )
        elif not _is_positive_number(value):
            raise InputError(
                f"The rotary type {rope_type!r} needs a {name} above 0, not {value!r}."
            )


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0
