"""An RNN scan that computes each weight gradient as one matmul over all time steps.

Differentiating `lax.scan` adds an outer product to every weight's gradient at every step, which
reads and writes the whole gradient for a few rows of work. Here the backward scan only collects
the cotangent of each matmul's output.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nlg_jax.ops.matmul import project
from nlg_jax.ops.precision import einsum

# Weight matrices by name: [O, I] for all rows, or [B, O, I] for each row.
Weights = dict[str, jax.Array]
# Maps a weight's name and inputs [B, ..., I] to [B, ..., O]. A step may use each name once.
ApplyWeight = Callable[[str, jax.Array], jax.Array]
# Maps an `ApplyWeight`, the constants, the carry and one step's inputs to the carry and an output.
StepFunction = Callable[[ApplyWeight, Any, Any, Any], tuple[Any, Any]]


def apply_weight(weights: Weights, name: str, inputs: jax.Array) -> jax.Array:
    """Implements `ApplyWeight` for `weights`, outside a scan."""
    weight = weights[name]
    return (project if weight.ndim == 2 else jax.vmap(project))(inputs, weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scan(step: StepFunction, weights: Weights, constants: Any, carry: Any, inputs: Any) -> Any:
    """Runs `step` over time.

    Args:
        step: The recurrence. It must close over no array.
        weights: The matrices that `step` multiplies by.
        constants: A pytree of the other arrays that every step reads.
        carry: The initial state.
        inputs: A pytree of [T, ...].

    Returns:
        The outputs of `step`, stacked as [T, ...].
    """
    return _run_scan(step, weights, constants, carry, inputs, None)[0]


def _run_scan(
    step: StepFunction,
    weights: Weights,
    constants: Any,
    carry: Any,
    inputs: Any,
    perturbations: dict[str, jax.Array] | None,
) -> tuple[Any, dict[str, jax.Array]]:
    """Returns the outputs, and each matmul's inputs [T, B, ..., I].

    `perturbations` [T, B, ..., O] are zeros, whose cotangents are those of the matmuls' outputs.
    """
    # Transposing once here saves a CPU from repacking the weight at every backward step.
    transposed = {name: weight.T for name, weight in weights.items() if weight.ndim == 2}

    def run_step(carry: Any, step_arrays: Any) -> Any:
        step_inputs, perturbation = step_arrays
        matmul_inputs = {}

        def apply_and_record(name: str, rows: jax.Array) -> jax.Array:
            matmul_inputs[name] = rows
            if perturbation is None:
                return apply_weight(weights, name, rows)
            if name in transposed:
                return _project_perturbed(rows, perturbation[name], weights[name], transposed[name])
            return apply_weight(weights, name, rows) + perturbation[name]

        carry, output = step(apply_and_record, constants, carry, step_inputs)
        return carry, (output, matmul_inputs)

    return jax.lax.scan(run_step, carry, (inputs, perturbations))[1]


@jax.custom_vjp
def _project_perturbed(
    rows: jax.Array, perturbation: jax.Array, weight: jax.Array, transposed: jax.Array
) -> jax.Array:
    """`project(rows, weight) + perturbation` for a constant weight, without storing the zeros."""
    return project(rows, weight)


_project_perturbed.defvjp(
    lambda rows, perturbation, weight, transposed: (project(rows, weight), transposed),
    lambda transposed, cotangent: (project(cotangent, transposed), cotangent, None, None),
)


def _scan_forward(step: StepFunction, weights: Weights, *arguments: Any) -> tuple[Any, Any]:
    run = functools.partial(_run_scan, step, weights)
    perturbations = {
        name: jnp.zeros((*rows.shape[:-1], weights[name].shape[-2]), rows.dtype)
        for name, rows in jax.eval_shape(run, *arguments, None)[1].items()
    }
    outputs, pullback, matmul_inputs = jax.vjp(run, *arguments, perturbations, has_aux=True)
    return outputs, (pullback, matmul_inputs, weights)


def _scan_backward(step: StepFunction, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    pullback, matmul_inputs, weights = residuals
    *argument_cotangents, matmul_cotangents = pullback(cotangent)

    def compute_weight_gradient(name: str) -> jax.Array:
        rows, output_cotangent = matmul_inputs[name], matmul_cotangents[name]
        if weights[name].ndim == 3:
            return einsum("tbo,tbi->boi", output_cotangent, rows)
        transpose = jax.linear_transpose(functools.partial(project, rows), weights[name])
        return transpose(output_cotangent)[0]

    return {name: compute_weight_gradient(name) for name in weights}, *argument_cotangents


scan.defvjp(_scan_forward, _scan_backward)
