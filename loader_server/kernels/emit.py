"""The last pass: RGBX rows become the batch's pixels, in its type and memory order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numba import from_dtype, types

from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import helper, keep, kernel, part
from loader_server.kernels.vector import F32, I8, I16, I32, I64, LANES, Value, joined

# In the order of fields.PIXEL_TYPES.
FLOAT32, FLOAT16, BFLOAT16, UINT8 = range(4)
_BYTES = (4, 2, 2, 1)
_STREAMED_FROM, _LINE_FLOATS = 512, 16

# Where one image goes. `terms` holds three factors, then three offsets.
TARGET = np.dtype(
    [
        *((name, "i8") for name in ("address", "width", "height", "channels", "dtype", "packed")),
        ("terms", "f4", (6,)),
    ],
    align=True,
)
TARGET_TYPE = from_dtype(TARGET)
# The pixels from a column: as RGBX, or as 32-bit levels for each channel.
_Pixels = Callable[[Value], Value | list[Value]]
# It takes a row's length, and how many pixels its last argument gives at a time.
Sink = Callable[[Value, int, _Pixels], None]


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


def _variants(
    code: Code, dtype: Value, out: Value, width: Value
) -> Iterator[tuple[int, bool, int]]:
    """Code for each way to store: the type, whether it goes past the cache, and the lanes."""
    floats, aligned = dtype.equals(FLOAT32), out | width * 4
    conditions = {(FLOAT32, True, code.lanes): floats & (aligned & code.width - 1).equals(0)}
    if code.is_wide:
        conditions[FLOAT32, True, LANES] = floats & (aligned & 63).equals(32)
    conditions[FLOAT32, False, LANES] = floats & ((aligned & 31) > 0)
    conditions |= {
        (other, False, LANES): dtype.equals(other) for other in (FLOAT16, BFLOAT16, UINT8)
    }
    for variant, applies in conditions.items():
        with code.when(applies):
            yield variant


@routine
def _write_plane(
    code: Code, out: Value, row: Value, width: Value, dtype: Value, terms: Value, channel: Value
) -> None:
    factor, offset = (code.load(terms + channel * 4 + at, F32) for at in (0, 12))

    def write(kind: int, stream: bool, lanes: int) -> None:
        with code.loop(width, lanes) as x:
            levels = (code.load(row + x * 4, I32, lanes) >> (channel * 8).to(I32)) & 255
            code.store(out + x * _BYTES[kind], _convert(levels, kind, factor, offset), stream)

    # Small images of levels are often read again at once, by a Python step.
    is_large = dtype.equals(UINT8) & (width >= _STREAMED_FROM) & ((out | width) & 63).equals(0)
    with code.when(is_large):
        write(UINT8, True, code.width)
    with code.when(is_large.equals(0)):
        for variant in _variants(code, dtype, out, width):
            write(*variant)


@routine
def _write_packed(
    code: Code, out: Value, row: Value, width: Value, dtype: Value, terms: Value
) -> None:
    factors, offsets = (code.load(terms + at, F32, 3) for at in (0, 12))
    for kind, stream, lanes in _variants(code, dtype, out, width):
        with code.loop(width, lanes) as x:
            pixels = code.load(row + x * 4, I8, 4 * lanes)
            for third in range(3):
                places = range(third * lanes, (third + 1) * lanes)
                channels = [place % 3 for place in places]
                levels = pixels.pick([place // 3 * 4 + place % 3 for place in places]).to(I32)
                values = _convert(levels, kind, factors.pick(channels), offsets.pick(channels))
                code.store(out + (x * 3 + third * lanes) * _BYTES[kind], values, stream)


def channels_of(pixels: Value) -> list[Value]:
    return [(pixels.view(I32) >> shift) & 255 for shift in (0, 8, 16)]


def sinks(code: Code, out: Value, plane: Value, terms: Value) -> Iterator[Sink]:
    """Code for each way in which a filter's last loop hands on a row's pixels.

    With a `plane` from `plane_bytes` they go straight to the batch, as floats, so that filtering
    goes on while the memory takes them. With 0, `out` is a row of RGBX.
    """

    def to_row(length: Value, step: int, pixels_at: _Pixels) -> None:
        with code.loop(length, step) as x:
            if isinstance(pixels := pixels_at(x), list):
                pixels = pixels[0] | pixels[1] << 8 | pixels[2] << 16
            code.store(out + x * 4, pixels)

    def to_batch(length: Value, step: int, pixels_at: _Pixels) -> None:
        # A whole cache line of one plane at a time.
        with code.loop(length, _LINE_FLOATS) as x:
            runs = [pixels_at(x + at) for at in range(0, _LINE_FLOATS, step)]
            planes = (run if isinstance(run, list) else channels_of(run) for run in runs)
            for channel, levels in enumerate(zip(*planes, strict=True)):
                floats = _convert(joined(levels), FLOAT32, factors[channel], offsets[channel])
                code.store(out + plane * channel + x * 4, floats, stream=True)

    with code.when(plane.equals(0)):
        yield to_row
    if not code.streams_in_turns:
        return
    with code.when(plane > 0):
        factors, offsets = (
            [code.load(terms + start + channel * 4, F32) for channel in range(3)]
            for start in (0, 12)
        )
        yield to_batch


@routine
def _streams_in_turns(code: Code) -> Value:
    return code.constant(I64, int(code.streams_in_turns))


@helper
def plane_bytes(target: np.void, canvas: int) -> int:
    """The bytes in a plane of the target, if `sinks` can write to it, or else 0."""
    is_planar = target["dtype"] == FLOAT32 and target["channels"] == 3 and not target["packed"]
    is_aligned = (target["address"] | target["width"] * 4) & 63 == 0
    size = int(target["width"] * target["height"] * 4) * _streams_in_turns()
    return size * (is_planar and is_aligned and not canvas)


@helper
def row_address(target: np.void, y: int, canvas: int, plane: int, spare: int) -> int:
    """Where row `y` is drawn. If that is `spare`, `emit_row` must follow."""
    start = target["address"] if plane else canvas
    return int(start + y * target["width"] * 4) if start else spare


@routine
def copy_bytes(code: Code, out: Value, source: Value, length: Value) -> None:
    code.copy(out, source, length)


@routine
def drain(code: Code) -> None:
    """Finish the streaming stores, before another process is told to read them."""
    code.builder.fence("seq_cst")


@routine
def _spare(code: Code) -> Value:
    """Room for the last pixels, where they don't fill a vector. Nothing streams to this address."""
    return code.room(4 + 3 * LANES * 4) + 4


@part(TARGET_TYPE, types.int64, types.int64)
def emit_row(target: np.void, y: int, row: int) -> None:
    width, dtype, spare = target["width"], target["dtype"], _spare()
    is_packed = target["packed"] and target["channels"] == 3
    size, terms = _BYTES[dtype] * (3 if is_packed else 1), target["terms"].ctypes.data
    whole = width & -LANES
    for channel in range(1 if is_packed else target["channels"]):
        out = target["address"] + (channel * target["height"] + y) * width * size
        to, start, count = out, row, whole
        for _ in range(1 + (whole < width)):
            if is_packed:
                _write_packed(to, start, count, dtype, terms)
            else:
                _write_plane(to, start, count, dtype, terms, channel)
            to, start, count = spare, row + whole * 4, LANES
        if whole < width:
            copy_bytes(out + whole * size, spare, (width - whole) * size)


@kernel(types.void(TARGET_TYPE[::1], types.int64, types.int64))
def emit(targets: np.ndarray, sample: int, canvas: int) -> None:
    """Write a whole RGBX canvas."""
    joined = targets[sample : sample + 1].copy()
    target = joined[0]
    # Rows that are put end to end may fill whole cache lines, where one does not.
    while target["width"] % 16 and target["height"] % 2 == 0:
        target["width"], target["height"] = target["width"] * 2, target["height"] // 2
    for y in range(target["height"]):
        emit_row(target, y, canvas + y * target["width"] * 4)
    drain()
    keep(joined)


@kernel(types.void(TARGET_TYPE[::1], types.int64, types.uint8[:, :, ::1], types.int64))
def emit_band(targets: np.ndarray, sample: int, band: np.ndarray, start: int) -> None:
    """Write the RGBX rows from `start` on."""
    for y in range(len(band)):
        emit_row(targets[sample], start + y, band.ctypes.data + y * band.shape[1] * 4)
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
