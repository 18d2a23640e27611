"""Resolves, reads and sets the attention backend of a model."""

from typing import Any

import jax

from nlg_jax.core.errors import InputError, make_unknown_name_error
from nlg_jax.layers.attention import SelfAttention, find_attention_layers
from nlg_jax.ops.attention import BACKENDS, cudnn
from nlg_jax.ops.platform import get_platform_defaults


def check_backend_name(name: str) -> None:
    """Raises `InputError` unless `name` is "auto" or the name of an attention backend."""
    if name not in ("auto", *BACKENDS):
        raise make_unknown_name_error("attention_backend", str(name), ("auto", *BACKENDS))


def resolve_attention_backend(name: str, model: Any, dtype: str) -> str:
    """Checks the requested backend, and resolves "auto".

    Args:
        name: A backend, or "auto" for cuDNN where it can run and otherwise the platform's default.
        model: A concrete or abstract model.
        dtype: The name of the dtype in which the model will run.

    Returns:
        The name of a backend.

    Raises:
        InputError: `name` is unknown, or that backend cannot run `model` in `dtype` on this device.
    """
    check_backend_name(name)
    if name not in ("auto", "cudnn"):
        return name
    requirement = _find_unmet_cudnn_requirement(model, dtype)
    if requirement is None:
        return "cudnn"
    if name == "cudnn":
        raise InputError(f"attention_backend='cudnn' requires {requirement}. Use 'xla' or 'auto'.")
    return get_platform_defaults().attention_backend


def get_attention_backend(model: Any) -> str | None:
    """Returns the backend that `model` uses, or None if it has no `SelfAttention` layer."""
    layers = find_attention_layers(model)
    return layers[0].get_backend() if layers else None


def with_attention_backend[ModelT](model: ModelT, backend: str) -> ModelT:
    """Returns a copy of `model` that shares its parameter arrays and uses `backend`."""

    def set_backend(node: Any) -> Any:
        if isinstance(node, SelfAttention) and node.get_backend() != backend:
            node = jax.tree.map(lambda array: array, node)  # Copies the module, not its arrays.
            node.backend = backend
        return node

    return jax.tree.map(set_backend, model, is_leaf=lambda node: isinstance(node, SelfAttention))


def _find_unmet_cudnn_requirement(model: Any, dtype: str) -> str | None:
    layers = find_attention_layers(model)
    if not layers:
        return "a Transformer's self-attention"
    for layer in layers:
        head_dim = layer.config.head_dim
        if requirement := cudnn.find_unmet_requirement(dtype, head_dim, layer.soft_cap):
            return requirement
    return None
