"""Python operators and loops that emit LLVM IR.

A kernel is a Python function that runs once, as a function under `jax.jit` does. A loop over
`range` is unrolled, and a loop over `KernelBuilder.range` becomes a loop in the compiled code.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
# The storage type of each dtype. LLVM treats bfloat16 as the upper half of a float32.
ELEMENT_TYPES = {"float32": FLOAT, "bfloat16": INT16, "int32": INT32, "bool": INT8}

type Operand = Value | int | float


def _define_operator(integer_op: str, float_op: str = "") -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        emit = getattr(left.builder.ir, float_op if left.is_float else integer_op)
        return Value(left.builder, emit(left.ir, left.match(right).ir))

    return apply


@dataclasses.dataclass(frozen=True)
class Value:
    """A scalar or a vector in the compiled code. Integers are signed."""

    builder: KernelBuilder
    ir: ir.Value

    __add__ = __radd__ = _define_operator("add", "fadd")
    __sub__ = _define_operator("sub", "fsub")
    __mul__ = __rmul__ = _define_operator("mul", "fmul")
    __truediv__ = _define_operator("", "fdiv")
    __floordiv__ = _define_operator("sdiv")
    __mod__ = _define_operator("srem")
    __lshift__ = _define_operator("shl")

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    @property
    def lanes(self) -> int | None:
        """The length of a vector, or None for a scalar."""
        return self.ir.type.count if isinstance(self.ir.type, ir.VectorType) else None

    @property
    def is_float(self) -> bool:
        return (self.ir.type.element if self.lanes else self.ir.type) == FLOAT

    def match(self, other: Operand) -> Value:
        """Converts a Python number to this value's type, and broadcasts a scalar to its lanes."""
        if not isinstance(other, Value):
            return Value(self.builder, self.ir.type(other))
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def compare(self, operator: str, other: Operand) -> Value:
        """Applies an `operator` such as "<" or "==". It is false for NaN."""
        emit = self.builder.ir.fcmp_ordered if self.is_float else self.builder.ir.icmp_signed
        return Value(self.builder, emit(operator, self.ir, self.match(other).ir))

    def cast(self, instruction: str, element_type: ir.Type) -> Value:
        """Applies an LLVM conversion `instruction`, such as "zext" or "bitcast", to each lane."""
        target_type = ir.VectorType(element_type, self.lanes) if self.lanes else element_type
        return Value(self.builder, getattr(self.builder.ir, instruction)(self.ir, target_type))

    def broadcast(self, lanes: int) -> Value:
        undefined = ir.VectorType(self.ir.type, lanes)(ir.Undefined)
        vector = Value(self.builder, self.builder.ir.insert_element(undefined, self.ir, INT32(0)))
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: Value, indices: Sequence[int]) -> Value:
        """Selects `indices` from the concatenation of this vector and `other`."""
        mask = ir.VectorType(INT32, len(indices))(list(indices))
        return Value(self.builder, self.builder.ir.shuffle_vector(self.ir, other.ir, mask))


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A pointer into a row-major array. Offsets count elements, and are not checked."""

    pointer: Value
    element_type: ir.Type
    shape: Sequence[Value] = ()

    def __add__(self, offset: Operand) -> Buffer:
        builder = self.pointer.builder
        indices = [builder.to_index(offset).ir]
        address = builder.ir.gep(self.pointer.ir, indices, source_etype=self.element_type)
        address.type = POINTER
        return Buffer(Value(builder, address), self.element_type)

    def load(self, offset: Operand = 0, lanes: int | None = None) -> Value:
        """Loads one element, or a vector of `lanes` elements. bfloat16 widens to float32."""
        builder = self.pointer.builder
        value_type = ir.VectorType(self.element_type, lanes) if lanes else self.element_type
        value = Value(builder, builder.ir.load((self + offset).pointer.ir, typ=value_type, align=1))
        if self.element_type == INT16:
            return (value.cast("zext", INT32) << 16).cast("bitcast", FLOAT)
        return value

    def store(self, offset: Operand, value: Operand) -> None:
        stored = value.ir if isinstance(value, Value) else self.element_type(value)
        self.pointer.builder.ir.store(stored, (self + offset).pointer.ir, align=1)

    def prefetch(self, offset: Operand) -> None:
        """Starts to load a cache line. The `offset` may lie outside the array."""
        builder = self.pointer.builder
        read, locality, data = (Value(builder, INT32(flag)) for flag in (0, 2, 1))
        builder.call("llvm.prefetch.p0", VOID, (self + offset).pointer, read, locality, data)


class Variable:
    """A mutable value, which carries state across the iterations of a compiled loop."""

    def __init__(self, initial: Value) -> None:
        self._slot = initial.builder.allocate(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load()

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(0, value)


class KernelBuilder:
    """Emits the body of one LLVM function."""

    def __init__(self, function: ir.Function) -> None:
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Value(self, argument) for argument in function.args]

    def to_index(self, value: Operand) -> Value:
        """Converts a Python integer to an int64."""
        return value if isinstance(value, Value) else Value(self, INT64(value))

    def full(self, lanes: int, fill_value: float | Sequence[float]) -> Value:
        """Returns a constant float32 vector."""
        return Value(self, ir.VectorType(FLOAT, lanes)(fill_value))

    def allocate(self, element_type: ir.Type, count: int = 1) -> Buffer:
        """Returns uninitialized memory on the stack."""
        with self.ir.goto_entry_block():
            pointer = self.ir.alloca(element_type, count)
        pointer.type = POINTER
        return Buffer(Value(self, pointer), element_type)

    @contextlib.contextmanager
    def allocate_on_heap(self, element_type: ir.Type, count: Value) -> Iterator[Buffer]:
        """Yields uninitialized memory for `count` elements, and frees it afterward."""
        element_bytes = 4 if element_type == FLOAT else element_type.width // 8
        pointer = self.call("malloc", POINTER, count * element_bytes)
        yield Buffer(pointer, element_type)
        self.call("free", VOID, pointer)

    def call(self, name: str, result_type: ir.Type, *arguments: Value, **options: object) -> Value:
        """Calls an LLVM intrinsic or a function of the C library."""
        values = [argument.ir for argument in arguments]
        if name not in self.ir.module.globals:
            signature = ir.FunctionType(result_type, [value.type for value in values])
            ir.Function(self.ir.module, signature, name)
        return Value(self, self.ir.call(self.ir.module.globals[name], values, **options))

    def where(self, condition: Value, if_true: Value, if_false: Operand) -> Value:
        return Value(self, self.ir.select(condition.ir, if_true.ir, if_true.match(if_false).ir))

    def minimum(self, left: Value, right: Operand) -> Value:
        """Returns the smaller operand, or `left` if either is NaN."""
        return self.where(left.compare(">", right), left.match(right), left)

    def maximum(self, left: Value, right: Operand) -> Value:
        """Returns the larger operand, or `left` if either is NaN."""
        return self.where(left < right, left.match(right), left)

    def multiply_add(self, vector: Value, factor: Operand, addend: Operand) -> Value:
        """Returns `vector * factor + addend`, fused if the CPU can."""
        name = f"llvm.fmuladd.v{vector.lanes}f32"
        return self.call(name, vector.ir.type, vector, vector.match(factor), vector.match(addend))

    def sum(self, vector: Value) -> Value:
        name, zero = f"llvm.vector.reduce.fadd.v{vector.lanes}f32", Value(self, FLOAT(-0.0))
        return self.call(name, FLOAT, zero, vector, fastmath=("reassoc",))

    def max(self, vector: Value) -> Value:
        return self.call(f"llvm.vector.reduce.fmax.v{vector.lanes}f32", FLOAT, vector)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[object]:
        """Runs the body of the `with` statement only if `condition` holds."""
        return self.ir.if_then(condition.ir)

    @contextlib.contextmanager
    def repeat_while(self, get_condition: Callable[[], Value]) -> Iterator[None]:
        """Makes the body of the `with` statement a compiled `while` loop."""
        header, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(header)
        self.ir.position_at_end(header)
        self.ir.cbranch(get_condition().ir, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(header)
        self.ir.position_at_end(after)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Yields the index of a compiled loop once. The `for` body must not `break`."""
        index = Variable(self.to_index(start))
        with self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value += step
