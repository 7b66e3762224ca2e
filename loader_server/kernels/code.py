"""Vector code written as Python expressions, and emitted as LLVM IR inside numba.

A `@routine` runs once, at compile time: its arithmetic on `Value`s writes instructions. Memory
is reached by plain addresses. Floats are never fused or reordered, and each x86
instruction named here has a portable twin, so every CPU gives the same bits.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, get_origin, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext

from loader_server.kernels.compiler import inlined
from loader_server.kernels.vector import F64, I8, I16, I32, I64, Value, joined, shaped

# A routine's parameter that is annotated `Value` arrives as int64: a number, or an array's address.
Real = Annotated[Value, types.float32]
# A tuple arrives as a list. With this annotation, its floats are rounded to float32.
Reals = list[Value]
# A record arrives as its numbers by name.
RecordValue = dict[str, Value]
# A named tuple arrives as itself, so its members are ints in a kernel and `Value`s in a routine.
Number = TypeVar("Number", int, Value)


class ArrayValue(NamedTuple):
    """An array of two dimensions, as it arrives in a routine."""

    address: Value
    rows: Value
    columns: Value


class Code:
    """Emits memory access, control flow, and the operations whose instructions depend on the CPU.

    Attributes:
        is_wide: The CPU has registers of 64 bytes, and can `look_up` across them.
        width: The size of its vectors in bytes.
        lanes: The number of 32-bit lanes in those.
        streams_in_turns: It is quick to stream to several planes between a filter's loads. On
            AMD's CPUs without AVX-512, writing one plane at a time is 1.5 times as fast.
    """

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.builder = builder
        features = set(context.codegen().magic_tuple()[2].split(","))
        self.has_avx2 = "+avx2" in features
        self.is_wide = features >= {"+avx2", "+avx512bw", "+avx512vbmi"}
        self.width = 64 if self.is_wide else 32
        self.lanes = self.width // 4
        self.streams_in_turns = self.is_wide or "+sse4a" not in features

    def constant(self, kind: ir.Type, values: float | Sequence[float]) -> Value:
        lanes = len(values) if isinstance(values, list) else 0
        return Value(self.builder, ir.Constant(shaped(kind, lanes), values))

    def counting(self, start: Value, lanes: int) -> Value:
        """Return a vector of the whole numbers from `start` on, as 32 bits."""
        return self.constant(I32, list(range(lanes))) + start.to(I32)

    def centres(self, first: Value, lanes: int) -> Value:
        """Return the centres of so many pixels from this one on, as float64."""
        return self.counting(first, lanes).to(F64) + 0.5

    def room(self, size: int) -> Value:
        """Return the address of so many bytes on the stack, which start a cache line."""
        cell = cgutils.alloca_once(self.builder, ir.ArrayType(I8, size + 64))
        return (Value(self.builder, self.builder.ptrtoint(cell, I64)) + 63) & -64

    def load(self, address: Value, kind: ir.Type, lanes: int = 0) -> Value:
        shape = shaped(kind, lanes)
        pointer = self.builder.inttoptr(address.ir, shape.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1, typ=shape))

    def store(self, address: Value, value: Value, stream: bool = False) -> None:
        """Write a value. With `stream`, an aligned vector bypasses the cache, to save a read."""
        pointer = self.builder.inttoptr(address.ir, value.ir.type.as_pointer())
        instruction = self.builder.store(value.ir, pointer, align=value.size if stream else 1)
        if stream:
            instruction.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def copy(self, out: Value, source: Value, length: Value) -> None:
        pointers = [self.builder.inttoptr(end.ir, I8.as_pointer()) for end in (out, source)]
        cgutils.raw_memcpy(self.builder, *pointers, length.ir, 1)

    def gather(self, addresses: Sequence[Value], size: int = 8) -> Value:
        """Return 8 or 16 bytes from each address, as one vector of bytes."""
        if size == 16:
            return joined([self.load(address, I8, 16) for address in addresses])
        vector = ir.Constant(ir.VectorType(I64, len(addresses)), ir.Undefined)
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

    def _x86(self, names: tuple[str, str], kind: ir.Type, first: Value, second: Value) -> Value:
        """Emit an instruction that works within each 16 bytes, by its AVX2 and AVX-512 names."""
        size = min(first.size, self.width)
        name = f"llvm.x86.avx2.{names[0]}" if size == 32 else f"llvm.x86.avx512.{names[1]}.512"
        result = ir.VectorType(kind, size * 8 // kind.width)
        pieces = zip(*(side.split(side.size // size) for side in (first, second)), strict=True)
        return joined([one.call(name, result, other) for one, other in pieces])

    def dot_pairs(self, levels: Value, weights: Value) -> Value:
        """Multiply unsigned by signed bytes, or signed words, and add each two neighbours."""
        is_bytes = levels.kind == I8
        kind = I16 if is_bytes else I32
        if self.has_avx2:
            names = ("pmadd.ub.sw", "pmaddubs.w") if is_bytes else ("pmadd.wd", "pmaddw.d")
            return self._x86(names, kind, levels, weights)
        products = levels.to(kind, signed=not is_bytes) * weights.to(kind, signed=True)
        return products.pick(range(0, levels.lanes, 2)) + products.pick(range(1, levels.lanes, 2))

    def scale_q15(self, values: Value, fractions: Value | int) -> Value:
        """Return `values * fractions / 32768` as rounded words."""
        fractions = values.like(fractions)
        if self.has_avx2:
            return self._x86(("pmul.hr.sw", "pmul.hr.sw"), I16, values, fractions)
        wide = values.to(I32, signed=True) * fractions.to(I32, signed=True)
        return ((wide + 0x4000) >> 15).to(I16)

    def narrow(self, first: Value, second: Value) -> Value:
        """Clamp words to unsigned bytes, or 32 bits to signed words, in `narrowed` order."""
        kind, low, high = (I8, 0, 255) if first.kind == I16 else (I16, -32768, 32767)
        if self.has_avx2:
            name = "packuswb" if kind == I8 else "packssdw"
            return self._x86((name, name), kind, first, second)
        order = narrowed(range(first.lanes), range(first.lanes, 2 * first.lanes), first.size)
        return first.pick(order, second).within(low, high).to(kind)

    def look_up(self, places: Value, table: Value) -> Value:
        """Return the bytes at 64 places of a table of 64 or 128. It needs `is_wide`.

        With 32 places it needs AVX2, each half has its own table, and a negative place gives 0.
        """
        if places.lanes == 32:
            return table.call("llvm.x86.avx2.pshuf.b", table.ir.type, places)
        if table.lanes == 64:
            return table.call("llvm.x86.avx512.permvar.qi.512", table.ir.type, places)
        low, high = table.split(2)
        return low.call("llvm.x86.avx512.vpermi2var.qi.512", low.ir.type, places, high)


def narrowed(first: Sequence[int], second: Sequence[int], size: int) -> list[int]:
    """Return the order in which `narrow` gives the lanes of two vectors of `size` bytes.

    It takes 16 bytes of the first, 16 of the second, and so on.
    """
    run = len(first) * 16 // size
    starts = range(0, len(first), run)
    return [lane for start in starts for side in (first, second) for lane in side[start:][:run]]


def zipped(first: Value, second: Value) -> list[Value]:
    """Return their lanes in turns, as two vectors whose order `narrow` undoes."""
    half, count = 8 * first.lanes // first.size, first.lanes
    runs = ([lane for lane in range(count) if lane & half == side] for side in (0, half))
    orders = ([lane + more for lane in run for more in (0, count)] for run in runs)
    return [first.pick(order, second) for order in orders]


def _parameter_type(hint: Any, given: types.Type) -> types.Type:
    if get_origin(hint) is Annotated:
        return hint.__metadata__[0]
    if hint == Reals:
        return types.UniTuple(types.float32, len(given))
    is_whole = isinstance(given, types.Integer | types.Boolean)
    return types.int64 if is_whole else types.unliteral(given)


def _argument(context: BaseContext, code: Code, hint: Any, kind: types.Type, raw: ir.Value) -> Any:
    """Return one of numba's values in the form in which a routine takes it."""
    builder = code.builder
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, raw)
        values = [builder.ptrtoint(array.data, I64), *cgutils.unpack_tuple(builder, array.shape)]
        address, *shape = (Value(builder, value) for value in values)
        return ArrayValue(address, *shape) if hint is ArrayValue else address
    if isinstance(kind, types.Record):
        start = Value(builder, builder.ptrtoint(raw, I64))
        names = [name for name in kind.fields if kind.typeof(name) == types.int64]
        return {name: code.load(start + kind.offset(name), I64) for name in names}
    if isinstance(kind, types.BaseTuple):
        members = [Value(builder, member) for member in cgutils.unpack_tuple(builder, raw)]
        return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else members
    return Value(builder, raw)


def routine(write: Callable[..., Value | None]) -> Callable[..., int]:
    """Make `write(code, ...)` callable from kernels, where it is inlined and returns an int64."""

    @functools.cache
    def hints() -> list:
        return list(get_type_hints(write, include_extras=True).values())[1:-1]

    def signature_for(given: Sequence[types.Type]) -> object:
        return types.int64(*map(_parameter_type, hints(), given))

    def generate(context: BaseContext, builder: ir.IRBuilder, call: Any, raws: list) -> ir.Value:
        code = Code(context, builder)
        convert = functools.partial(_argument, context, code)
        result = write(code, *map(convert, hints(), call.args, raws))
        return I64(0) if result is None else result.ir

    return inlined(
        write.__name__, len(inspect.signature(write).parameters) - 1, signature_for, generate
    )
