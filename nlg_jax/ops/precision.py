"""Matmuls that keep full float32 precision on an accelerator.

By default a GPU rounds float32 operands to 11 bits and a TPU to 8, so the same model generates
other tokens than on a CPU. A `jax_default_matmul_precision` that the user has set takes precedence.
"""

from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.ops.platform import is_cpu


def matmul(left: jax.Array, right: jax.Array, **options: Any) -> jax.Array:
    """`jnp.matmul` without rounding of float32 operands."""
    return jnp.matmul(left, right, precision=get_precision(left, right), **options)


def einsum(subscripts: str, *operands: jax.Array, **options: Any) -> jax.Array:
    """`jnp.einsum` without rounding of float32 operands."""
    return jnp.einsum(subscripts, *operands, precision=get_precision(*operands), **options)


def get_precision(*operands: jax.Array) -> str | None:
    """Returns the `precision` argument for a product of `operands`."""
    # A CPU never rounds, and "highest" makes its matrix-vector products four times as slow.
    would_round = not is_cpu() and jnp.result_type(*operands) == jnp.float32
    return "highest" if would_round and jax.config.jax_default_matmul_precision is None else None
