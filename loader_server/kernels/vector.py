"""Scalars and vectors whose arithmetic, written in Python, emits LLVM IR. See `code`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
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
    """A scalar or a vector in the emitted code. `>>` shifts zeros in, and `halved` the sign."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.lanes: int = getattr(value.type, "count", 0)
        self.kind = value.type.element if self.lanes else value.type
        self.is_float = self.kind in (F32, F64)

    @property
    def size(self) -> int:
        """Return its size in bytes."""
        return max(self.lanes, 1) * _bits(self.kind) // 8

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__ = _binary("sdiv", "fdiv")
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __mod__, halved = _binary("srem"), _binary("ashr")
    __lt__, __gt__, __le__, __ge__ = map(_comparison, ("<", ">", "<=", ">="))
    equals = _comparison("==")

    def _new(self, value: ir.Value) -> "Value":
        return Value(self.builder, value)

    def like(self, other: Operand) -> "Value":
        """Return a number or a scalar with this value's type and lanes."""
        if not isinstance(other, Value):
            other = self._new(ir.Constant(self.kind, other))
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def spread(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.kind, 1), ir.Undefined)
        return self._new(self.builder.insert_element(empty, self.ir, I32(0))).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """Return these lanes. Those of `more` are numbered after this vector's."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.ir, (more or self).ir, mask))

    def split(self, count: int) -> list["Value"]:
        lanes = self.lanes // count
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def lane(self, number: int) -> "Value":
        return self._new(self.builder.extract_element(self.ir, I32(number)))

    def view(self, kind: ir.Type) -> "Value":
        """Return the same bits as lanes of another type."""
        lanes = max(self.lanes, 1) * _bits(self.kind) // _bits(kind)
        return self._new(self.builder.bitcast(self.ir, ir.VectorType(kind, lanes)))

    def to(self, kind: ir.Type, signed: bool = False) -> "Value":
        """Convert each lane. Floats are cut towards zero."""
        if self.kind == F64 and kind == F32:
            emit = self.builder.fptrunc
        elif self.is_float or kind in (F32, F64):
            emit = self.builder.fptosi if self.is_float else self.builder.sitofp
        elif kind.width < self.kind.width:
            emit = self.builder.trunc
        else:
            emit = self.builder.sext if signed else self.builder.zext
        return self._new(emit(self.ir, shaped(kind, self.lanes)))

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        model = model if model.lanes or not self.lanes else model.spread(self.lanes)
        sides = model.like(if_true).ir, model.like(if_false).ir
        return self._new(self.builder.select(self.ir, *sides))

    def at_least(self, low: Operand) -> "Value":
        """Return the larger of the two, or `low` for a NaN."""
        return (self > low).choose(self, low)

    def at_most(self, high: Operand) -> "Value":
        return (self < high).choose(self, high)

    def within(self, low: Operand, high: Operand) -> "Value":
        return self.at_least(low).at_most(high)

    def across(self, combine: _Operator, group: int = 0) -> "Value":
        """Combine each lane with all others, or with all in its `group` of lanes."""
        value, apart = self, 1
        while apart < (group or self.lanes):
            value = combine(value, value.pick([lane ^ apart for lane in range(self.lanes)]))
            apart *= 2
        return value

    def floor(self) -> "Value":
        return self.call(f"llvm.floor.v{self.lanes}f{_bits(self.kind)}", self.ir.type)

    def abs(self) -> "Value":
        if not self.is_float:
            return self.at_least(0 - self)
        return self.call(f"llvm.fabs.v{self.lanes}f{_bits(self.kind)}", self.ir.type)

    def call(self, name: str, result: ir.Type, *others: "Value") -> "Value":
        arguments = [value.ir for value in (self, *others)]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._new(self.builder.call(function, arguments))


def shaped(kind: ir.Type, lanes: int) -> ir.Type:
    """Return the type of a vector of so many lanes, or of a scalar for 0."""
    return ir.VectorType(kind, lanes) if lanes else kind


def _bits(kind: ir.Type) -> int:
    return 32 if kind == F32 else 64 if kind == F64 else kind.width


def total(values: Iterable[Value]) -> Value:
    """Add them from the first to the last."""
    return functools.reduce(Value.__add__, values)


def joined(parts: Sequence[Value]) -> Value:
    """Put vectors of one type end to end. Their number must be a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.pick(range(2 * first.lanes), second)


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._builder = first.builder
        self._cell = cgutils.alloca_once_value(first.builder, first.ir)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._cell))

    def set(self, value: Value) -> None:
        self._builder.store(value.ir, self._cell)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)
