"""The last pass: RGBX rows become the batch's pixels, in its type and memory order."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple

from loader_server.kernels.arrays import Target, Targets
from loader_server.kernels.code import Code, Number, RecordValue, routine
from loader_server.kernels.compiler import address_of, helper, kernel, part
from loader_server.kernels.records import TARGET as TARGET
from loader_server.kernels.vector import F32, I8, I16, I32, I64, Value, joined

# In the order of fields.PIXEL_TYPES.
FLOAT32, FLOAT16, BFLOAT16, UINT8 = range(4)
_BYTES = (4, 2, 2, 1)
# A cache line holds so many floats.
_LINE = 16
# Runs of so many levels bypass the cache. A Python step often reads a smaller image again at once.
_STREAMED_LEVELS = 1 << 14

# It gives the pixels from a column on: as RGBX, or as a vector of 32-bit levels for each channel.
_Pixels = Callable[[Value], Value | list[Value]]


class Destination(NamedTuple):
    """Where an image is drawn: into its target, or onto the RGBX `canvas` if that is not 0.

    `ahead` names rows of the next source, which are prefetched meanwhile: their address, their
    stride, their length, and how many of them for each drawn row, in 65,536ths.
    """

    target: Target
    canvas: int
    fill: int
    ahead: tuple[int, int, int, int]


class OutputRow(NamedTuple, Generic[Number]):
    """A row of RGBX if `plane` is 0, or else a row of a target whose planes lie so far apart."""

    address: Number
    y: Number
    width: Number
    plane: Number
    terms: Number
    fill: Number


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


def _steps(
    code: Code, dtype: Value, out: Value, width: Value, is_packed: bool
) -> Iterator[tuple[int, Value, int, bool]]:
    """Emit a loop over a row for each way to store it, of which the first that applies runs.

    Yield the type, the column, the number of pixels, and whether the stores bypass the cache.
    """
    floats, ends = dtype.equals(FLOAT32), out | width * 4
    ways = {(FLOAT32, code.lanes, True): floats & (ends & code.width - 1).equals(0)}
    if code.is_wide:
        ways[FLOAT32, 8, True] = floats & (ends & 63).equals(32)
    if not is_packed:
        is_long = (width >= _STREAMED_LEVELS) & ((out | width) & 63).equals(0)
        ways[UINT8, code.width, True] = dtype.equals(UINT8) & is_long
        ways[UINT8, code.width, False] = dtype.equals(UINT8) & (width >= code.width)
    ways |= {(kind, _LINE, False): dtype.equals(kind) for kind in range(len(_BYTES))}
    is_open = width > 0
    for (kind, lanes, stream), applies in ways.items():
        with code.when(is_open & applies), code.loop(width, lanes) as x:
            # The last step overlaps the one before it, so that nothing is written past the row.
            yield kind, x if stream else x.at_most(width - lanes), lanes, stream
        is_open &= applies.equals(0)


@routine
def _write(
    code: Code, out: Value, row: Value, width: Value, target: RecordValue, terms: Value, band: Value
) -> None:
    """Write this channel of a row of RGBX, or all three side by side if `band` is negative."""
    with code.when(band >= 0):
        factor, offset = (code.load(terms + band * 4 + start, F32) for start in (0, 12))
        for kind, x, lanes, stream in _steps(code, target["dtype"], out, width, False):
            levels = (code.load(row + x * 4, I32, lanes) >> (band * 8).to(I32)) & 255
            code.store(out + x * _BYTES[kind], _convert(levels, kind, factor, offset), stream)
    with code.when(band < 0):
        factors, offsets = (code.load(terms + start, F32, 3) for start in (0, 12))
        for kind, x, lanes, stream in _steps(code, target["dtype"], out, width, True):
            pixels = code.load(row + x * 4, I8, 4 * lanes)
            for third in range(3):
                places = range(third * lanes, (third + 1) * lanes)
                channels = [place % 3 for place in places]
                levels = pixels.pick([place // 3 * 4 + place % 3 for place in places]).to(I32)
                values = _convert(levels, kind, factors.pick(channels), offsets.pick(channels))
                code.store(out + (x * 3 + third * lanes) * _BYTES[kind], values, stream)


def channels_of(pixels: Value) -> list[Value]:
    return [(pixels.view(I32) >> shift) & 255 for shift in (0, 8, 16)]


def sinks(code: Code, row: OutputRow[Value]) -> Iterator[Callable[[int, _Pixels], None]]:
    """Emit a branch for each form of row, and yield the function that writes such a row.

    Its first argument is how many pixels its second gives at a time. Floats go straight to the
    batch, so that filtering goes on while the memory takes them.
    """

    def to_rgbx(step: int, pixels_at: _Pixels) -> None:
        with code.loop(row.width, step) as x:
            if isinstance(pixels := pixels_at(x), list):
                pixels = pixels[0] | pixels[1] << 8 | pixels[2] << 16
            code.store(row.address + x * 4, pixels)

    def to_batch(step: int, pixels_at: _Pixels) -> None:
        # A whole cache line of one plane is written at a time.
        with code.loop(row.width, _LINE) as x:
            runs = [pixels_at(x + start) for start in range(0, _LINE, step)]
            planes = (run if isinstance(run, list) else channels_of(run) for run in runs)
            for channel, levels in enumerate(zip(*planes, strict=True)):
                floats = _convert(joined(levels), FLOAT32, terms[channel], terms[3 + channel])
                code.store(row.address + row.plane * channel + x * 4, floats, stream=True)

    with code.when(row.plane.equals(0)):
        yield to_rgbx
    if code.streams_in_turns:
        with code.when(row.plane > 0):
            terms = [code.load(row.terms + number * 4, F32) for number in range(6)]
            yield to_batch


@routine
def _streams_in_turns(code: Code) -> Value:
    return code.constant(I64, int(code.streams_in_turns))


@routine
def _prefetch(code: Code, y: Value, ahead: list) -> None:
    address, stride, length, rate = ahead
    first = y * rate >> 16
    with code.loop(((y + 1) * rate >> 16) - first) as run, code.loop(length, 64) as offset:
        code.prefetch(address + (first + run) * stride + offset)


@helper
def plane_bytes(out: Destination) -> int:
    """Return the size of the target's planes if `sinks` can write to them, or else 0."""
    target = out.target
    is_planar = target["dtype"] == FLOAT32 and target["channels"] == 3 and not target["packed"]
    is_aligned = (target["address"] | target["width"] * 4) & 63 == 0
    size = int(target["width"] * target["height"] * 4) * _streams_in_turns()
    return size * (is_planar and is_aligned and not out.canvas)


@helper
def begin_row(out: Destination, y: int, plane: int, spare: int) -> OutputRow[int]:
    """Return where a row is drawn: in the target, on the canvas, or else at `spare`."""
    _prefetch(y, out.ahead)
    start, width = out.target["address"] if plane else out.canvas, out.target["width"]
    address = start + y * width * 4 if start else spare
    return OutputRow(address, y, width, plane, address_of(out.target["terms"]), out.fill)


@routine
def copy_bytes(code: Code, out: Value, source: Value, length: Value) -> None:
    code.copy(out, source, length)


@routine
def fill_row(code: Code, out: Value, width: Value, fill: Value) -> None:
    """Fill a row of RGBX, and on to the end of a vector."""
    with code.loop(width, code.lanes) as x:
        code.store(out + x * 4, fill.to(I32).spread(code.lanes))


@routine
def drain(code: Code) -> None:
    """Finish the streaming stores, before another process is told to read them."""
    code.builder.fence("seq_cst")


@routine
def _spare(code: Code) -> Value:
    """Return room for a vector of pixels. Its address is odd, so that nothing streams to it."""
    return code.room(4 + 3 * _LINE * 4) + 4


@part
def emit_run(target: Target, first: int, count: int, pixels: int) -> None:
    """Write so many RGBX pixels, from the target's pixel `first` on."""
    dtype, terms, spare = target["dtype"], target["terms"], _spare()
    is_packed = target["packed"] and target["channels"] == 3
    size = _BYTES[dtype] * (3 if is_packed else 1)
    for channel in range(1 if is_packed else target["channels"]):
        out = target["address"] + (channel * target["height"] * target["width"] + first) * size
        start = 0
        while start < count:
            # A long run is cut where its cache lines begin and end, so that its middle can stream.
            length, address = count - start, out + start * size
            if length >= _STREAMED_LEVELS and not is_packed:
                length = (-address & 63) // size or length & -64
            to, width = (address, length) if length >= _LINE else (spare, _LINE)
            _write(to, pixels + start * 4, width, target, terms, -1 if is_packed else channel)
            if to == spare:
                copy_bytes(address, spare, length * size)
            start += length


@helper
def end_row(out: Destination, row: OutputRow[int]) -> None:
    """Write a row that was drawn at the spare address to its target."""
    if not (row.plane or out.canvas):
        emit_run(out.target, row.y * row.width, row.width, row.address)


@kernel
def emit(targets: Targets, sample: int, canvas: int) -> None:
    """Write a whole RGBX canvas."""
    emit_run(targets[sample], 0, targets[sample]["width"] * targets[sample]["height"], canvas)
    drain()


@routine
def _round_floats(code: Code, out: Value, floats: Value, count: Value, dtype: Value) -> None:
    for kind, convert in ((FLOAT16, _to_float16), (BFLOAT16, _to_bfloat16)):
        with code.when(dtype.equals(kind)), code.loop(count, 8) as first:
            code.store(out + first * 2, convert(code.load(floats + first * 4, F32, 8)))


@kernel
def to_half(out: int, floats: int, count: int, dtype: int) -> None:
    """Round float32 to a 16-bit type. Both arrays must have room up to a whole vector."""
    _round_floats(out, floats, count, dtype)
