"""The matmul of a linear layer: XLA's on an accelerator, and a compiled kernel on a CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.typing import DTypeLike

from nlg_jax.core.arrays import round_up
from nlg_jax.ops.cpu_kernels.matmul import run_matmul_kernel
from nlg_jax.ops.cpu_kernels.primitive import define_primitive, supports_operands
from nlg_jax.ops.platform import is_cpu
from nlg_jax.ops.precision import einsum, matmul

MAX_SMALL_ROW_COUNT = 64


def project(inputs: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Multiplies by a weight matrix in its stored layout.

    Args:
        inputs: [..., I].
        weight: [O, I].
        dtype: The dtype of the result, by default that of `inputs`.

    Returns:
        [..., O].
    """
    dtype = dtype or inputs.dtype
    rows = inputs.reshape(-1, inputs.shape[-1])
    if is_cpu() and supports_operands(rows, weight):
        outputs = _cpu_matmul.bind(rows, weight, transposed=(False, False)).astype(dtype)
    else:
        outputs = matmul(rows, weight.T, preferred_element_type=dtype)
    return outputs.reshape(*inputs.shape[:-1], len(weight))


def _multiply_in_xla(
    left: jax.Array, right: jax.Array, *, transposed: tuple[bool, bool]
) -> jax.Array:
    """The equivalent of `run_matmul_kernel`, where that cannot run."""
    num_rows = len(left)
    if any(transposed) or num_rows > MAX_SMALL_ROW_COUNT:
        left_axes, right_axes = "im" if transposed[0] else "mi", "io" if transposed[1] else "oi"
        subscripts = f"{left_axes},{right_axes}->mo"
        return einsum(subscripts, left, right, preferred_element_type=jnp.float32)
    # XLA's CPU kernels repack the right operand on every call, which for a few rows costs as much
    # as the matmul. One barrier keeps XLA from swapping the operands back, and the other from
    # repeating the transposition in every consumer. Whole vectors of rows are faster than fewer.
    barrier = jax.lax.optimization_barrier
    padded_rows = 1 << (num_rows - 1).bit_length() if num_rows <= 16 else round_up(num_rows, 8)
    padded = jnp.pad(left, ((0, padded_rows - num_rows), (0, 0)))
    output = matmul(right, padded.T, preferred_element_type=jnp.float32)
    return barrier(barrier(output).T[:num_rows])


def _get_output_shape(
    left: Sequence[int], right: Sequence[int], *, transposed: tuple[bool, bool]
) -> tuple[int, int]:
    if left[not transposed[0]] != right[not transposed[1]]:
        raise TypeError(f"The contracted axes of the shapes {left} and {right} differ.")
    return left[transposed[0]], right[transposed[1]]


def _compute_operand_gradient(
    index: int, cotangent: jax.Array, *operands: Any, transposed: tuple[bool, bool]
) -> jax.Array:
    """Returns the cotangent of operand `index`, by a matmul that transposes nothing in memory."""
    factors = (cotangent, operands[1 - index])
    layouts = (index == 1, not transposed[1 - index])
    if transposed[index]:
        factors, layouts = factors[::-1], layouts[::-1]
    return _cpu_matmul.bind(*factors, transposed=layouts).astype(operands[index].aval.dtype)


_cpu_matmul = define_primitive(
    "cpu_matmul",
    run_kernel=run_matmul_kernel,
    reference=_multiply_in_xla,
    get_output_shape=_get_output_shape,
)
ad.defbilinear(
    _cpu_matmul, *(functools.partial(_compute_operand_gradient, index) for index in (0, 1))
)
