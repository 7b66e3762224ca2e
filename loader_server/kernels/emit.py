"""The last pass: RGBX rows become the batch's pixels, in its type and memory order."""

from __future__ import annotations

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils

from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.vector import F32, I8, I16, I32, LANES, Code, Value, routine

# In the order of fields.PIXEL_TYPES.
FLOAT32, FLOAT16, BFLOAT16, UINT8 = range(4)
_BYTES = (4, 2, 2, 1)

# Where one image goes. `terms` holds three factors, then three offsets.
TARGET = np.dtype(
    [
        *((name, "i8") for name in ("address", "width", "height", "channels", "dtype", "packed")),
        ("terms", "f4", (6,)),
    ],
    align=True,
)
TARGETS = from_dtype(TARGET)[::1]


def _to_float16(values: Value) -> Value:
    bits = values.view(I32)
    size = bits & 0x7FFFFFFF
    # Adding 0.5 shifts a subnormal half's bits to the end of the float, rounded to even.
    small = (size.view(F32) + 0.5).view(I32) - 0x3F000000
    normal = (size + (0xFFF - (112 << 23)) + ((size >> 13) & 1)) >> 13
    half = (size < (113 << 23)).choose(small, normal.at_most(0x7C00))
    return (half | (bits >> 16) & 0x8000).to(I16)


def _to_bfloat16(values: Value) -> Value:
    bits = values.view(I32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)


def _convert(levels: Value, dtype: int, factor: Value, offset: Value) -> Value:
    if dtype == UINT8:
        return levels.to(I8)
    values = levels.to(F32) * factor + offset
    if dtype == FLOAT32:
        return values
    return _to_float16(values) if dtype == FLOAT16 else _to_bfloat16(values)


def _variants(code: Code, dtype: Value, out: Value) -> list[tuple[int, bool, Value]]:
    """Each way to store, with the condition under which it applies."""
    floats = dtype.equals(FLOAT32)
    return [
        (FLOAT32, True, floats & (out & 31).equals(0)),
        (FLOAT32, False, floats & ((out & 31) > 0)),
        *((other, False, dtype.equals(other)) for other in (FLOAT16, BFLOAT16, UINT8)),
    ]


@routine
def _write_plane(
    code: Code, out: Value, row: Value, width: Value, dtype: Value, terms: Value, channel: Value
) -> None:
    factor, offset = (code.load(terms + channel * 4 + at, F32) for at in (0, 12))
    for kind, stream, applies in _variants(code, dtype, out):
        with code.when(applies), code.loop(width, LANES) as x:
            levels = (code.load(row + x * 4, I32, LANES) >> (channel * 8).to(I32)) & 255
            code.store(out + x * _BYTES[kind], _convert(levels, kind, factor, offset), stream)


@routine
def _write_packed(
    code: Code, out: Value, row: Value, width: Value, dtype: Value, terms: Value
) -> None:
    factors, offsets = (code.load(terms + at, F32, 3) for at in (0, 12))
    for kind, stream, applies in _variants(code, dtype, out):
        with code.when(applies), code.loop(width, LANES) as x:
            pixels = code.load(row + x * 4, I8, 32)
            for part in range(3):
                places = range(part * LANES, (part + 1) * LANES)
                channels = [place % 3 for place in places]
                levels = pixels.pick([place // 3 * 4 + place % 3 for place in places]).to(I32)
                values = _convert(levels, kind, factors.pick(channels), offsets.pick(channels))
                code.store(out + (x * 3 + part * LANES) * _BYTES[kind], values, stream)


@routine
def copy_bytes(code: Code, out: Value, source: Value, length: Value) -> None:
    pointers = [code.builder.inttoptr(each.ir, I8.as_pointer()) for each in (out, source)]
    cgutils.raw_memcpy(code.builder, *pointers, length.ir, 1)


@routine
def drain(code: Code) -> None:
    """Finish the streaming stores, before another process is told to read them."""
    code.builder.fence("seq_cst")


@helper
def emit_row(target: np.void, y: int, row: int | np.int64, spare: int) -> None:
    """Write row `y`. `spare` is room for the last pixels, where they don't fill a vector."""
    width, dtype = target["width"], target["dtype"]
    size, terms = _BYTES[dtype], target["terms"].ctypes.data
    whole = width & -LANES
    rest = row + whole * 4
    if target["packed"] and target["channels"] == 3:
        out = target["address"] + y * width * 3 * size
        _write_packed(out, row, whole, dtype, terms)
        if whole < width:
            _write_packed(spare | 4, rest, LANES, dtype, terms)
            copy_bytes(out + whole * 3 * size, spare | 4, (width - whole) * 3 * size)
        return
    for channel in range(target["channels"]):
        out = target["address"] + (channel * target["height"] + y) * width * size
        _write_plane(out, row, whole, dtype, terms, channel)
        if whole < width:
            _write_plane(spare | 4, rest, LANES, dtype, terms, channel)
            copy_bytes(out + whole * size, spare | 4, (width - whole) * size)


@kernel(types.void(TARGETS, types.int64, types.int64, types.int64))
def emit(targets: np.ndarray, sample: int, canvas: int, spare: int) -> None:
    """Write a whole RGBX canvas."""
    target = targets[sample]
    for y in range(target["height"]):
        emit_row(target, y, canvas + y * target["width"] * 4, spare)
    drain()


@routine
def _narrow(code: Code, out: Value, floats: Value, count: Value, dtype: Value) -> None:
    for kind, convert in ((FLOAT16, _to_float16), (BFLOAT16, _to_bfloat16)):
        with code.when(dtype.equals(kind)), code.loop(count, LANES) as at:
            code.store(out + at * 2, convert(code.load(floats + at * 4, F32, LANES)))


@kernel("void(int64, int64, int64, int64)")
def to_half(out: int, floats: int, count: int, dtype: int) -> None:
    """Round float32 to a 16-bit type. Both arrays must have room up to a whole vector."""
    _narrow(out, floats, count, dtype)
