"""Vector code written as Python expressions, and emitted as LLVM IR inside numba.

A `@routine` runs once, at compile time: its arithmetic on `Value`s writes instructions. Memory
is reached by plain addresses. Floats are float32 and never fused or reordered, and each x86
instruction named here has a portable twin, so every CPU gives the same bits.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType()
LANES = 8
Operand: TypeAlias = "Value | float"
_Operator = Callable[["Value", Operand], "Value"]


def _binary(on_ints: str, on_floats: str = "", swap: bool = False) -> _Operator:
    def method(self: "Value", other: Operand) -> "Value":
        pair = (self.ir, self.like(other).ir)
        emit = getattr(self.builder, on_floats if self.is_float else on_ints)
        return Value(self.builder, emit(*(pair[::-1] if swap else pair)))

    return method


def _comparison(symbol: str) -> _Operator:
    def method(self: "Value", other: Operand) -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(symbol, self.ir, self.like(other).ir))

    return method


class Value:
    """A scalar or a vector in the code being written. `>>` shifts zeros in."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.kind = value.type.element if self.lanes else value.type
        self.is_float = self.kind == F32

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__ = _binary("sdiv", "fdiv")
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __gt__, __le__, __ge__ = map(_comparison, ("<", ">", "<=", ">="))
    equals = _comparison("==")

    def _new(self, value: ir.Value) -> "Value":
        return Value(self.builder, value)

    def _shaped(self, kind: ir.Type) -> ir.Type:
        return ir.VectorType(kind, self.lanes) if self.lanes else kind

    def like(self, other: Operand) -> "Value":
        """A number or a scalar, in this value's type and lanes."""
        if not isinstance(other, Value):
            other = self._new(ir.Constant(self.kind, other))
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def spread(self, lanes: int = LANES) -> "Value":
        empty = ir.Constant(ir.VectorType(self.kind, 1), ir.Undefined)
        return self._new(self.builder.insert_element(empty, self.ir, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """These lanes, where those of `more` are numbered after our own."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.ir, (more or self).ir, mask))

    def lane(self, number: int) -> "Value":
        return self._new(self.builder.extract_element(self.ir, I32(number)))

    def view(self, kind: ir.Type) -> "Value":
        """The same bits as lanes of another type."""
        lanes = max(self.lanes, 1) * _bits(self.kind) // _bits(kind)
        return self._new(self.builder.bitcast(self.ir, ir.VectorType(kind, lanes)))

    def to(self, kind: ir.Type, signed: bool = False) -> "Value":
        """Convert each lane. Floats are cut towards zero."""
        if self.is_float or kind == F32:
            emit = self.builder.fptosi if self.is_float else self.builder.sitofp
        elif kind.width < self.kind.width:
            emit = self.builder.trunc
        else:
            emit = self.builder.sext if signed else self.builder.zext
        return self._new(emit(self.ir, self._shaped(kind)))

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        model = next(each for each in (if_true, if_false) if isinstance(each, Value))
        model = model if model.lanes or not self.lanes else model.spread(self.lanes)
        return self._new(
            self.builder.select(self.ir, model.like(if_true).ir, model.like(if_false).ir)
        )

    def at_least(self, low: Operand) -> "Value":
        """The larger of the two; `low` for NaN."""
        return (self > low).choose(self, low)

    def at_most(self, high: Operand) -> "Value":
        return (self < high).choose(self, high)

    def floor(self) -> "Value":
        return self.call(f"llvm.floor.v{self.lanes}f32", self.ir.type)

    def abs(self) -> "Value":
        if not self.is_float:
            return self.at_least(0 - self)
        return self.call(f"llvm.fabs.v{self.lanes}f32", self.ir.type)

    def call(self, name: str, result: ir.Type, *others: "Value") -> "Value":
        arguments = [value.ir for value in (self, *others)]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._new(self.builder.call(function, arguments))


def _bits(kind: ir.Type) -> int:
    return 32 if kind == F32 else kind.width


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._cell = cgutils.alloca_once_value(first.builder, first.ir)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._cell))

    def add(self, value: Value) -> None:
        self._builder.store((self.get() + value).ir, self._cell)


class Code:
    """Memory, control flow and the operations that take more than one instruction somewhere."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self._avx2 = "+avx2" in context.codegen().magic_tuple()[2].split(",")

    def constant(self, kind: ir.Type, values: float | Sequence[float]) -> Value:
        shape = ir.VectorType(kind, len(values)) if isinstance(values, list) else kind
        return Value(self.builder, ir.Constant(shape, values))

    def load(self, address: Value, kind: ir.Type, lanes: int = 0) -> Value:
        shape = ir.VectorType(kind, lanes) if lanes else kind
        pointer = self.builder.inttoptr(address.ir, shape.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1, typ=shape))

    def store(self, address: Value, value: Value, stream: bool = False) -> None:
        """With `stream`, 32 aligned bytes go past the cache, which saves reading them first."""
        pointer = self.builder.inttoptr(address.ir, value.ir.type.as_pointer())
        instruction = self.builder.store(value.ir, pointer, align=32 if stream else 1)
        if stream:
            instruction.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def gather(self, addresses: Sequence[Value]) -> Value:
        """Eight bytes from each of four addresses, as 32 bytes."""
        vector = ir.Constant(ir.VectorType(I64, 4), ir.Undefined)
        for lane, address in enumerate(addresses):
            vector = self.builder.insert_element(vector, self.load(address, I64).ir, I32(lane))
        return Value(self.builder, vector).view(I8)

    def prefetch(self, address: Value) -> None:
        pointer = Value(self.builder, self.builder.inttoptr(address.ir, I8.as_pointer()))
        read, second_level, data = (self.constant(I32, number) for number in (0, 2, 1))
        pointer.call("llvm.prefetch.p0", ir.VoidType(), read, second_level, data)

    @contextlib.contextmanager
    def loop(self, stop: Value, step: int = 1) -> Iterator[Value]:
        with cgutils.for_range_slice(self.builder, I64(0), stop.ir, I64(step)) as (index, _):
            yield Value(self.builder, index)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[object]:
        return self.builder.if_then(condition.ir)

    def dot_pairs(self, levels: Value, weights: Value) -> Value:
        """32 unsigned bytes times 32 signed ones, neighbours added: 16 lanes of 16 bits."""
        if self._avx2:
            return levels.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weights)
        products = levels.to(I16) * weights.to(I16, signed=True)
        return products.pick(range(0, 32, 2)) + products.pick(range(1, 32, 2))

    def scale_q15(self, values: Value, fractions: Value) -> Value:
        """16 lanes of `values * fractions / 32768`, rounded."""
        if self._avx2:
            return values.call("llvm.x86.avx2.pmul.hr.sw", values.ir.type, fractions)
        wide = values.to(I32, signed=True) * fractions.to(I32, signed=True)
        return ((wide + 0x4000) >> 15).to(I16)

    def narrow(self, first: Value, second: Value) -> Value:
        """Two vectors of 16 levels as bytes: half of the first, half of the second, and again."""
        if self._avx2:
            return first.call("llvm.x86.avx2.packuswb", ir.VectorType(I8, 32), second)
        order = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]
        return first.pick(order, second).to(I8)


def routine(write: Callable[..., Value | None]) -> Callable[..., int]:
    """Make `write(code, ...)` callable from kernels, where it is inlined.

    Parameters annotated `Real` arrive as float32 and all others as int64. It returns an int64.
    """
    parameters = list(inspect.signature(write).parameters.values())[1:]
    wanted = [types.float32 if each.annotation == "Real" else types.int64 for each in parameters]

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: list[ir.Value]
    ) -> ir.Value:
        result = write(Code(context, builder), *(Value(builder, each) for each in arguments))
        return I64(0) if result is None else result.ir

    def resolve(typing_context: object, *given: types.Type) -> tuple[object, object]:
        return types.int64(*wanted), generate

    names = ["typing_context", *(each.name for each in parameters)]
    resolve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    resolve.__name__ = write.__name__
    return intrinsic(resolve)


Real = Value
