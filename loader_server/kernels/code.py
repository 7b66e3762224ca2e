"""Vector code written as Python expressions, and emitted as LLVM IR inside numba.

A `@routine` runs once, at compile time: its arithmetic on `Value`s writes instructions. Memory
is reached by plain addresses. Floats are never fused or reordered, and each x86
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

from loader_server.kernels.compiler import inlined
from loader_server.kernels.vector import I8, I16, I32, I64, Value, joined

Real: TypeAlias = Value
Double: TypeAlias = Value
_TYPES = {"Real": types.float32, "Double": types.float64}


class Code:
    """Memory, control flow and the operations that take more than one instruction somewhere.

    Attributes:
        is_wide: The CPU has registers of 64 bytes, and can `look_up` in them.
        width: The bytes of the vectors that suit it.
        lanes: The 32-bit lanes of those.
        streams_in_turns: It is quick to stream to several planes between a filter's loads. On
            AMD's CPUs without AVX-512, a row of one plane at a time is half as fast again.
    """

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.builder = builder
        features = set(context.codegen().magic_tuple()[2].split(","))
        self._avx2 = "+avx2" in features
        self.is_wide = features >= {"+avx2", "+avx512bw", "+avx512vbmi"}
        self.width = 64 if self.is_wide else 32
        self.lanes = self.width // 4
        self.streams_in_turns = self.is_wide or "+sse4a" not in features

    def constant(self, kind: ir.Type, values: float | Sequence[float]) -> Value:
        shape = ir.VectorType(kind, len(values)) if isinstance(values, list) else kind
        return Value(self.builder, ir.Constant(shape, values))

    def room(self, size: int) -> Value:
        """The address of so many bytes, on a cache line, which last until the caller returns."""
        cell = cgutils.alloca_once(self.builder, ir.ArrayType(I8, size + 64))
        return (Value(self.builder, self.builder.ptrtoint(cell, I64)) + 63) & -64

    def load(self, address: Value, kind: ir.Type, lanes: int = 0) -> Value:
        shape = ir.VectorType(kind, lanes) if lanes else kind
        pointer = self.builder.inttoptr(address.ir, shape.as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1, typ=shape))

    def store(self, address: Value, value: Value, stream: bool = False) -> None:
        """With `stream`, an aligned vector goes past the cache, which saves reading it first."""
        pointer = self.builder.inttoptr(address.ir, value.ir.type.as_pointer())
        instruction = self.builder.store(value.ir, pointer, align=value.size if stream else 1)
        if stream:
            instruction.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def copy(self, out: Value, source: Value, length: Value) -> None:
        pointers = [self.builder.inttoptr(each.ir, I8.as_pointer()) for each in (out, source)]
        cgutils.raw_memcpy(self.builder, *pointers, length.ir, 1)

    def gather(self, addresses: Sequence[Value], size: int = 8) -> Value:
        """8 or 16 bytes from each address, as one vector of bytes."""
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
        """An instruction that works within each 16 bytes, by its names in AVX2 and AVX-512."""
        size = min(first.size, self.width)
        name = f"llvm.x86.avx2.{names[0]}" if size == 32 else f"llvm.x86.avx512.{names[1]}.512"
        result = ir.VectorType(kind, size * 8 // kind.width)
        pieces = zip(*(each.split(each.size // size) for each in (first, second)), strict=True)
        return joined([one.call(name, result, other) for one, other in pieces])

    def dot_pairs(self, levels: Value, weights: Value) -> Value:
        """Products with neighbours added: of unsigned bytes by signed ones, or of signed words."""
        is_bytes = levels.kind == I8
        kind = I16 if is_bytes else I32
        if self._avx2:
            names = ("pmadd.ub.sw", "pmaddubs.w") if is_bytes else ("pmadd.wd", "pmaddw.d")
            return self._x86(names, kind, levels, weights)
        products = levels.to(kind, signed=not is_bytes) * weights.to(kind, signed=True)
        return products.pick(range(0, levels.lanes, 2)) + products.pick(range(1, levels.lanes, 2))

    def scale_q15(self, values: Value, fractions: Value | int) -> Value:
        """Words of `values * fractions / 32768`, rounded."""
        fractions = values.like(fractions)
        if self._avx2:
            return self._x86(("pmul.hr.sw", "pmul.hr.sw"), I16, values, fractions)
        wide = values.to(I32, signed=True) * fractions.to(I32, signed=True)
        return ((wide + 0x4000) >> 15).to(I16)

    def narrow(self, first: Value, second: Value) -> Value:
        """Words cut to 0..255 as bytes, or 32 bits to signed words, in `narrowed` order."""
        kind, low, high = (I8, 0, 255) if first.kind == I16 else (I16, -32768, 32767)
        if self._avx2:
            name = "packuswb" if kind == I8 else "packssdw"
            return self._x86((name, name), kind, first, second)
        order = narrowed(range(first.lanes), range(first.lanes, 2 * first.lanes), first.size)
        return first.pick(order, second).within(low, high).to(kind)

    def look_up(self, places: Value, table: Value) -> Value:
        """The bytes at 64 places of a table of 64 or 128. Only where `is_wide`."""
        if table.lanes == 64:
            return table.call("llvm.x86.avx512.permvar.qi.512", table.ir.type, places)
        low, high = table.split(2)
        return low.call("llvm.x86.avx512.vpermi2var.qi.512", low.ir.type, places, high)


def narrowed(first: Sequence[int], second: Sequence[int], size: int) -> list[int]:
    """The order in which `narrow` gives the lanes of two vectors of `size` bytes.

    It takes 16 bytes of the first, 16 of the second, and so on.
    """
    run = len(first) * 16 // size
    starts = range(0, len(first), run)
    return [lane for at in starts for each in (first, second) for lane in each[at : at + run]]


def zipped(first: Value, second: Value) -> list[Value]:
    """Their lanes in turn, as two vectors whose order `narrow` undoes."""
    half = 8 * first.lanes // first.size
    return [
        first.pick(
            [
                start + lane + other
                for start in range(offset, first.lanes, 2 * half)
                for lane in range(half)
                for other in (0, first.lanes)
            ],
            second,
        )
        for offset in (0, half)
    ]


def routine(write: Callable[..., Value | None]) -> Callable[..., int]:
    """Make `write(code, ...)` callable from kernels, where it is inlined.

    Parameters annotated `Real` arrive as float32, `Double` as float64, and all others as int64. It
    returns an int64.
    """
    parameters = list(inspect.signature(write).parameters.values())[1:]
    wanted = [_TYPES.get(each.annotation, types.int64) for each in parameters]

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: list[ir.Value]
    ) -> ir.Value:
        result = write(Code(context, builder), *(Value(builder, each) for each in arguments))
        return I64(0) if result is None else result.ir

    return inlined(write, types.int64(*wanted), generate, skip=1)
