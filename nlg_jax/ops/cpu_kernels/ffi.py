"""Compiles a kernel as an XLA custom call whose tasks run on XLA's thread pool.

The structures mirror `xla/ffi/api/c_api.h` in `jax.ffi.include_dir()`. XLA keeps their layout
within a major version of that API, and rejects a handler that declares another one.
"""

import ctypes
import functools
import math
import mmap
import sys
import threading
from collections.abc import Hashable, Sequence
from typing import Protocol

import jax
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from nlg_jax.ops.cpu_kernels.builder import (
    ELEMENT_TYPES,
    INT32,
    INT64,
    POINTER,
    VOID,
    Buffer,
    KernelBuilder,
    Operand,
    Value,
    Variable,
)

API_MAJOR_VERSION = 0
METADATA_EXTENSION_TYPE = 1
# Field offsets, in 8-byte words. Every structure starts with its size and its extension list.
EXTENSION_TYPE, EXTENSION_METADATA = 1, 3
METADATA_VERSION = 3
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT, FRAME_ARGUMENTS, FRAME_RESULTS = 1, 2, 3, 9, 14
BUFFER_DATA, BUFFER_DIMENSIONS = 3, 5
API_VERSION, API_SCHEDULE, API_NUM_THREADS = 4, 17, 18
# The state that the threads of one call share. The last thread to release it frees it, because a
# pool thread may start after the call has returned.
JOB_FRAME, JOB_NUM_TASKS, JOB_NEXT_TASK, JOB_FINISHED_TASKS, JOB_REFERENCES = JOB_FIELDS = range(5)

MADV_HUGEPAGE = 14
MIN_HUGE_PAGE_BYTES = 2**22

_REGISTRATION_LOCK = threading.Lock()

type Signature = tuple[tuple[str, int], ...]  # The dtype and rank of each array.


class Kernel(Hashable, Protocol):
    """A frozen dataclass whose fields are compile-time constants. Shapes are read at run time."""

    def emit(self, builder: KernelBuilder, task: Sequence[Value], *buffers: Buffer) -> None:
        """Emits the code for the grid index `task`. `buffers` are the operands, then the output."""


def call_kernel(
    kernel: Kernel, grid: Sequence[int], output_shape: Sequence[int], *operands: jax.Array
) -> jax.Array:
    """Runs one task of `kernel` for each index of `grid`, in parallel.

    Args:
        kernel: The kernel, which is compiled once for each combination of dtypes and ranks.
        grid: The number of tasks along each axis. Tasks must write disjoint parts of the output.
        output_shape: The shape of the output.
        *operands: Arrays with dtypes from `ELEMENT_TYPES`.

    Returns:
        The float32 output.
    """
    output = jax.ShapeDtypeStruct(tuple(output_shape), np.float32)
    signature = tuple((array.dtype.name, array.ndim) for array in operands)
    signature += (("float32", len(output_shape)),)
    with _REGISTRATION_LOCK:
        target_name = _register_kernel(kernel, len(grid), signature)
    return jax.ffi.ffi_call(target_name, output)(np.array(grid, np.int32), *operands)


@functools.cache
def get_vector_lanes() -> int:
    """Returns the number of float32 lanes to use. LLVM splits them on a CPU with fewer."""
    return 16 if "+avx512f" in _get_cpu_features().split(",") else 8


def _get_cpu_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM lists no features on some platforms. The CPU's name implies them.
        return ""


@functools.cache
def _register_kernel(kernel: Kernel, grid_rank: int, signature: Signature) -> str:
    module = ir.Module()
    worker = _emit_worker(module, kernel, grid_rank, signature)
    handler = _emit_handler(module, worker, grid_rank, output_rank=signature[-1][1])
    function = ctypes.cast(_compile_function(handler), ctypes.CFUNCTYPE(None))
    # An executable in the persistent cache refers to the kernel by this name.
    target_name = f"nlg_jax.{kernel!r}{signature}"
    jax.ffi.register_ffi_target(target_name, jax.ffi.pycapsule(function), platform="cpu")
    return target_name


def _compile_function(function: ir.Function) -> int:
    """Compiles the module of `function` for this CPU, and returns the function's address."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=_get_cpu_features(), jit=True
    )
    module = llvm.parse_assembly(str(function.module))
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    address = engine.get_function_address(function.name)
    engine.detach()  # XLA may call the code until the process exits, so it is never freed.
    return address


def _emit_worker(
    module: ir.Module, kernel: Kernel, grid_rank: int, signature: Signature
) -> ir.Function:
    """Emits the function that claims and runs a job's tasks until none is left."""
    function = ir.Function(module, ir.FunctionType(VOID, [POINTER]), "run_tasks")
    builder = KernelBuilder(function)
    job = Buffer(builder.arguments[0], INT64)
    task_index = Variable(_fetch_add(job + JOB_NEXT_TASK, 1))
    with builder.repeat_while(lambda: task_index.value < job.load(JOB_NUM_TASKS)):
        # The call frame outlives every claimed task.
        frame = _load_pointer(job, JOB_FRAME)
        *operand_types, output_type = signature
        buffers = [
            _load_buffer(frame, FRAME_ARGUMENTS, 1 + index, *operand_type)
            for index, operand_type in enumerate(operand_types)
        ]
        buffers.append(_load_buffer(frame, FRAME_RESULTS, 0, *output_type))
        task: list[Value] = []
        quotient = task_index.value
        for size in reversed(_load_grid(frame, grid_rank)):
            task.insert(0, quotient % size)
            quotient //= size
        kernel.emit(builder, task, *buffers)
        _fetch_add(job + JOB_FINISHED_TASKS, 1)
        task_index.value = _fetch_add(job + JOB_NEXT_TASK, 1)
    _release_job(job)
    builder.ir.ret_void()
    return function


def _emit_handler(
    module: ir.Module, worker: ir.Function, grid_rank: int, *, output_rank: int
) -> ir.Function:
    """Emits the entry point that XLA calls. It returns a null error."""
    function = ir.Function(module, ir.FunctionType(POINTER, [POINTER]), "handler")
    builder = KernelBuilder(function)
    frame = Buffer(builder.arguments[0], INT64)

    # At registration, XLA calls the handler once to ask for its API version.
    with builder.when(frame.load(FRAME_EXTENSION).compare("!=", 0)):
        extension = _load_pointer(frame, FRAME_EXTENSION)
        extension_type = Buffer((extension + EXTENSION_TYPE).pointer, INT32).load()
        with builder.when(extension_type.compare("==", METADATA_EXTENSION_TYPE)):
            metadata = _load_pointer(extension, EXTENSION_METADATA)
            version = Buffer((metadata + METADATA_VERSION).pointer, INT32)
            version.store(0, API_MAJOR_VERSION)
            # A minor version only appends fields, so the handler supports the one that XLA has.
            api = _load_pointer(frame, FRAME_API)
            version.store(1, Buffer((api + API_VERSION).pointer, INT32).load(1))
            builder.ir.ret(POINTER(None))

    if sys.platform == "linux":
        _request_huge_pages(_load_buffer(frame, FRAME_RESULTS, 0, "float32", output_rank))
    num_tasks = builder.to_index(1) * math.prod(_load_grid(frame, grid_rank))
    pool_size = builder.allocate(INT64)
    pool_size.store(0, 1)
    _call_api(frame, API_NUM_THREADS, pool_size.pointer)
    num_threads = builder.maximum(builder.minimum(num_tasks, pool_size.load()), 1)

    job = Buffer(builder.call("malloc", POINTER, builder.to_index(8 * len(JOB_FIELDS))), INT64)
    job.store(JOB_FRAME, frame.pointer)
    job.store(JOB_NUM_TASKS, num_tasks)
    job.store(JOB_NEXT_TASK, 0)
    job.store(JOB_FINISHED_TASKS, 0)
    job.store(JOB_REFERENCES, num_threads + 1)
    for _ in builder.range(1, num_threads):
        _call_api(frame, API_SCHEDULE, Value(builder, worker), job.pointer)
    # This thread takes tasks too, so it waits only for tasks that are running. A busy pool cannot
    # deadlock it.
    builder.call(worker.name, VOID, job.pointer)

    def is_running() -> Value:
        counter = (job + JOB_FINISHED_TASKS).pointer.ir
        return Value(builder, builder.ir.load_atomic(counter, "acquire", 8, typ=INT64)) < num_tasks

    with builder.repeat_while(is_running):
        builder.call("sched_yield", INT32)  # The last task may need this core.
    _release_job(job)
    builder.ir.ret(POINTER(None))
    return function


def _request_huge_pages(output: Buffer) -> None:
    """Asks Linux to back a large float32 `output` with huge pages, as NumPy does for its arrays.

    XLA maps a new scratch buffer for every call of a compiled function. Faulting it in 4 KiB at a
    time takes over a tenth of a training step.
    """
    builder = output.pointer.builder
    num_bytes = builder.to_index(4) * math.prod(output.shape)
    with builder.when(num_bytes.compare(">=", MIN_HUGE_PAGE_BYTES)):
        address = output.pointer.cast("ptrtoint", INT64)
        page_start = address - address % mmap.PAGESIZE
        builder.call("madvise", INT32, page_start, num_bytes, Value(builder, INT32(MADV_HUGEPAGE)))


def _load_pointer(structure: Buffer, field: int, element_type: ir.Type = INT64) -> Buffer:
    return Buffer(Buffer(structure.pointer, POINTER).load(field), element_type)


def _load_buffer(frame: Buffer, field: int, index: int, dtype: str, rank: int) -> Buffer:
    """Reads argument or result number `index` of a call."""
    structure = _load_pointer(_load_pointer(frame, field), index)
    dimensions = _load_pointer(structure, BUFFER_DIMENSIONS)
    shape = [dimensions.load(axis) for axis in range(rank)]
    return Buffer(_load_pointer(structure, BUFFER_DATA).pointer, ELEMENT_TYPES[dtype], shape)


def _load_grid(frame: Buffer, grid_rank: int) -> list[Value]:
    grid = _load_buffer(frame, FRAME_ARGUMENTS, 0, "int32", 1)
    return [grid.load(axis).cast("sext", INT64) for axis in range(grid_rank)]


def _call_api(frame: Buffer, function_field: int, *arguments: Value) -> None:
    """Calls a function of XLA's API, whose one parameter is a structure with the context."""
    builder = frame.pointer.builder
    fields: list[Operand] = [0, frame.load(FRAME_CONTEXT), *arguments]
    structure = builder.allocate(INT64, 1 + len(fields))
    structure.store(0, 8 * (1 + len(fields)))
    for index, field in enumerate(fields, start=1):
        structure.store(index, field)
    function_pointer_type = ir.FunctionType(POINTER, [POINTER]).as_pointer()
    functions = Buffer(_load_pointer(frame, FRAME_API).pointer, function_pointer_type)
    builder.ir.call(functions.load(function_field).ir, [structure.pointer.ir])


def _fetch_add(counter: Buffer, increment: int) -> Value:
    builder = counter.pointer.builder
    previous = builder.ir.atomic_rmw("add", counter.pointer.ir, INT64(increment), "acq_rel")
    return Value(builder, previous)


def _release_job(job: Buffer) -> None:
    builder = job.pointer.builder
    with builder.when(_fetch_add(job + JOB_REFERENCES, -1).compare("==", 1)):
        builder.call("free", VOID, job.pointer)
