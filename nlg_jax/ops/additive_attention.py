"""The scores of additive attention, vᵀtanh(key + query + w · coverage) (See et al., 2017, eq. 11).

The tanh has [B, S, D] elements at every step. The backward pass recomputes it instead of storing
it, and a CPU processes one row at a time, which stays in the processor's cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.ops.precision import matmul

_matmul_float32 = functools.partial(matmul, preferred_element_type=jnp.float32)


@jax.custom_vjp
def compute_additive_scores(
    keys: jax.Array, queries: jax.Array, coverage: jax.Array, v: jax.Array, w: jax.Array | None
) -> jax.Array:
    """Computes the attention logits.

    Args:
        keys: Projected encoder states [B, S, D].
        queries: Projected decoder states [B, ..., D]. The gradient requires [B, D].
        coverage: The sum of the earlier attention weights [B, ..., S].
        v: The score vector [D].
        w: The coverage weights [D], or None without coverage.

    Returns:
        Float32 [B, ..., S].
    """

    def score_row(keys: jax.Array, queries: jax.Array, coverage: jax.Array) -> jax.Array:
        return _matmul_float32(_compute_activations(keys, queries, coverage, w), v)

    return _map_rows(score_row, keys, queries, coverage)


def _compute_activations(
    keys: jax.Array, queries: jax.Array, coverage: jax.Array, w: jax.Array | None
) -> jax.Array:
    total = keys + queries[..., None, :]
    return jnp.tanh(total if w is None else total + w * coverage[..., None].astype(w.dtype))


def _compute_gradients(residuals: tuple[Any, ...], cotangent: jax.Array) -> tuple[Any, ...]:
    keys, queries, coverage, v, w = residuals

    def differentiate_row(
        keys: jax.Array, query: jax.Array, coverage: jax.Array, cotangent: jax.Array
    ) -> tuple[jax.Array, ...]:
        activations = _compute_activations(keys, query, coverage, w)
        tanh_derivative = 1 - activations**2
        key_grad = cotangent[:, None] * v * tanh_derivative
        stacked = jnp.stack([cotangent, cotangent * coverage])
        query_grad, w_grad = v * _matmul_float32(stacked, tanh_derivative)
        coverage_grad = jnp.zeros_like(cotangent)
        if w is not None:
            coverage_grad = cotangent * _matmul_float32(tanh_derivative, v * w)
        return key_grad, query_grad, coverage_grad, _matmul_float32(cotangent, activations), w_grad

    *row_grads, v_grads, w_grads = _map_rows(differentiate_row, keys, queries, coverage, cotangent)
    gradients = (*row_grads, v_grads.sum(axis=0), w_grads.sum(axis=0))
    return tuple(
        None if primal is None else gradient.astype(primal.dtype)
        for gradient, primal in zip(gradients, residuals, strict=True)
    )


def _map_rows(function: Callable[..., Any], *arrays: jax.Array) -> Any:
    def map_sequentially(*arrays: jax.Array) -> Any:
        return jax.lax.map(lambda row: function(*row), arrays)

    return jax.lax.platform_dependent(*arrays, cpu=map_sequentially, default=jax.vmap(function))


compute_additive_scores.defvjp(
    lambda *arguments: (compute_additive_scores(*arguments), arguments), _compute_gradients
)
