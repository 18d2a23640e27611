"""A JAX primitive that lowers to a CPU kernel where it can, and to plain JAX elsewhere."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

KERNEL_DTYPES = {"float32", "bfloat16"}


def supports_operands(*operands: jax.Array) -> bool:
    """Returns whether a primitive from `define_primitive` accepts these floating-point operands.

    The primitives have no rules for explicit shardings or for the variance types of `shard_map`.
    """
    return os.name == "posix" and all(
        aval.size > 0
        and aval.dtype.name in KERNEL_DTYPES
        and not aval.manual_axis_type.varying
        and not any(aval.sharding.spec)
        for aval in map(jax.typeof, operands)
    )


def define_primitive(
    name: str,
    *,
    run_kernel: Callable[..., jax.Array],
    reference: Callable[..., jax.Array],
    get_output_shape: Callable[..., Sequence[int]],
) -> Primitive:
    """Defines a primitive with one float32 output.

    `reference` serves eager calls, `vmap`, derivatives and other platforms. It also serves
    `jax.export` and automatic partitioning, neither of which supports a custom call.

    Args:
        name: The name of the primitive in a jaxpr.
        run_kernel: Computes the output from the operands with `call_kernel`.
        reference: The same function in plain JAX.
        get_output_shape: Maps the shapes of the operands to that of the output, which has the rank
            of the first operand. It must reject mismatched shapes, since kernels check no bounds.

    Returns:
        The primitive. Its `bind` takes the operands, and passes keywords on to all three
        functions.
    """

    def infer_output(*operands: Any, **params: Any) -> Any:
        shape = get_output_shape(*(operand.shape for operand in operands), **params)
        return operands[0].update(shape=tuple(shape), dtype=np.dtype("float32"), weak_type=False)

    def lower_for_cpu(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        function = run_kernel if _supports_custom_call(context.module_context) else reference
        return mlir.lower_fun(function, multiple_results=False)(context, *operands, **params)

    def apply_vmap(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
        return jax.vmap(functools.partial(reference, **params), tuple(axes))(*operands), 0

    def apply_jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
        function = functools.partial(reference, **params)
        return jax.jvp(function, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))

    primitive = Primitive(name)
    primitive.def_impl(reference)
    primitive.def_abstract_eval(infer_output)
    mlir.register_lowering(primitive, mlir.lower_fun(reference, multiple_results=False))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    batching.primitive_batchers[primitive] = apply_vmap
    ad.primitive_jvps[primitive] = apply_jvp
    return primitive


def _supports_custom_call(context: mlir.ModuleContext) -> bool:
    if context.lowering_parameters.for_export:
        return False
    axis_context: Any = context.axis_context
    if isinstance(axis_context, mlir.ShardingContext):
        return axis_context.num_devices == 1
    sizes = axis_context.mesh.shape
    return math.prod(sizes[axis] for axis in sizes if axis not in axis_context.manual_axes) == 1
