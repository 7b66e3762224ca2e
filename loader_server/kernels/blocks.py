"""Encode and decode the block code, whose layout `codecs.blocks` describes.

In the decoder, levels are words with 6 bits of fraction, and a vector is one row of a unit.
"""

from collections.abc import Sequence

from loader_server.kernels.arrays import Source
from loader_server.kernels.code import Code, narrowed, routine
from loader_server.kernels.compiler import kernel, part
from loader_server.kernels.records import COLOUR_BYTES, GREY_BYTES, UNIT_HEIGHT, UNIT_WIDTH
from loader_server.kernels.sources import WholeBox, describe_window
from loader_server.kernels.vector import F32, I8, I16, I32, Value, total

# Where the parts of a unit start, after the luma's steps.
_LUMA_ENDS, _CHROMA_ENDS, _CHROMA_STEPS = 128, 144, 160
# Half of a unit's width is encoded at a time.
_LANES = UNIT_WIDTH // 2
_PLANE = UNIT_HEIGHT * UNIT_WIDTH * 4


def _ends(code: Code, address: Value, first: int) -> tuple[Value, Value]:
    """Return four blocks' lows times 64, and their ranges times 128, each in eight lanes."""
    ends = code.load(address, I16, 8).pick([first + lane // 8 for lane in range(UNIT_WIDTH)])
    return (ends & 255) << 6, (ends >> 8) << 7


def _field(words: Value, first: int, bits: int) -> Value:
    """Return so many bits from the `first` on, moved up to just below the sign."""
    shift = 15 - bits - first
    return (words << shift if shift >= 0 else words >> -shift) & ((1 << bits) - 1 << 15 - bits)


def _tints(code: Code, unit: Value) -> list[list[Value]]:
    """Return, for each two rows, what red, green and blue add to the luma."""
    steps = code.load(unit + _CHROMA_STEPS, I16, 16).pick([x // 2 for x in range(UNIT_WIDTH)])
    planes = []
    for plane in (0, 1):
        low, span = _ends(code, unit + _CHROMA_ENDS, 4 * plane)
        low, step = low - 128 * 64, code.scale_q15(span, round(32768 * 2 / 3))
        fields = (_field(steps, 8 * plane + 2 * row, 2) for row in range(4))
        planes.append([low + code.scale_q15(field, step) for field in fields])

    def times(values: Value, factor: float) -> Value:
        return code.scale_q15(values, round(factor * 32768))

    tints = []
    for blue, red in zip(*planes, strict=True):
        green = times(blue, -0.344136) + times(red, -0.714136)
        tints.append([red + times(red, 0.402), green, blue + times(blue, 0.772)])
    return tints


def _store_row(code: Code, out: Value, channels: list[Value]) -> None:
    """Write 32 pixels as RGB, from a vector for each channel."""
    pieces = zip(*(levels.halved(6).split(64 // code.width) for levels in channels), strict=True)
    for number, (red, green, blue) in enumerate(pieces):
        count = red.lanes
        first, second = code.narrow(red, green), code.narrow(blue, blue)
        # These give the place in the row of each narrowed byte.
        red_at, green_at, blue_at = (range(channel, 3 * count, 3) for channel in range(3))
        has = narrowed(red_at, green_at, code.width) + narrowed(blue_at, blue_at, code.width)
        order, start = [has.index(byte) for byte in range(3 * count)], out + number * 3 * count
        if code.is_wide:
            code.store(start, first.pick(order[:64], second))
            code.store(start + 64, first.pick(order[64:], second))
            continue
        # Each half of a register holds 8 pixels, and bytes move cheaply only within a half.
        heads, tails = (
            first.pick([byte + half for half in (0, 16) for byte in run], second)
            for run in (order[:16], order[16:24] * 2)
        )
        for half, (head, tail) in enumerate(zip(heads.split(2), tails.split(2), strict=True)):
            code.store(start + 24 * half, head)
            code.store(start + 24 * half + 16, tail.split(2)[0])


def _decode_unit(code: Code, out: Value, stride: Value, unit: Value, has_colour: bool) -> None:
    tints = _tints(code, unit) if has_colour else None
    for half in (0, 1):
        steps = code.load(unit + 64 * half, I16, UNIT_WIDTH)
        low, span = _ends(code, unit + _LUMA_ENDS, 4 * half)
        low, step = low + 32, code.scale_q15(span, round(32768 * 8 / 15))
        for row in range(4):
            luma, y = low + code.scale_q15(_field(steps, 4 * row, 4), step), 4 * half + row
            channels = [luma + tint for tint in tints[y // 2]] if tints else [luma] * 3
            _store_row(code, out + stride * y, channels)


@routine
def _decode(
    code: Code, out: Value, units: Value, stride: Value, across: Value, down: Value, size: Value
) -> None:
    length = across * (3 * UNIT_WIDTH)
    for unit in (COLOUR_BYTES, GREY_BYTES):
        with code.when(size.equals(unit)), code.loop(down) as y, code.loop(across) as x:
            start = out + y * UNIT_HEIGHT * length + x * (3 * UNIT_WIDTH)
            _decode_unit(code, start, length, units + y * stride + x * unit, unit == COLOUR_BYTES)


@part
def decode(source: Source, box: WholeBox, out: Source) -> None:
    """Decode the units that hold this box into the source's room, and describe them in `out`."""
    x, y = box[0] // UNIT_WIDTH, box[1] // UNIT_HEIGHT
    across, down = (box[2] - 1) // UNIT_WIDTH + 1 - x, (box[3] - 1) // UNIT_HEIGHT + 1 - y
    first = source["address"] + y * source["stride"] + x * source["unit"]
    _decode(source["room"], first, source["stride"], across, down, source["unit"])
    right = min((x + across) * UNIT_WIDTH, source["width"])
    bottom = min((y + down) * UNIT_HEIGHT, source["height"])
    decoded = x * UNIT_WIDTH, y * UNIT_HEIGHT, right, bottom
    describe_window(source, decoded, source["room"], across * 3 * UNIT_WIDTH, out)


def _fit(rows: Sequence[Value], width: int, bits: int) -> tuple[Value, Value]:
    """Encode blocks of four rows by `width` lanes. Return each column's steps, and their ends.

    The steps between the least and the greatest value are found, the ends are fitted to those by
    least squares, and the steps are found again.
    """
    most, count = (1 << bits) - 1, 4 * width

    def summed(values: Sequence[Value]) -> Value:
        return total(values).across(Value.__add__, width)

    def steps_in(low: Value, high: Value) -> list[Value]:
        scale = low.like(most) / (high - low).at_least(1e-3)
        return [((row - low) * scale + 0.5).within(0, most).floor() for row in rows]

    low, high = (
        pick(pick(rows[0], rows[1]), pick(rows[2], rows[3])).across(pick, width)
        for pick in (Value.at_most, Value.at_least)
    )
    steps = steps_in(low, high)
    step_sum, level_sum = summed(steps), summed(rows)
    spread = summed([step * step for step in steps]) * count - step_sum * step_sum
    together = summed([step * row for step, row in zip(steps, rows, strict=True)]) * count
    slope = (spread > 0).choose((together - step_sum * level_sum) / spread, 0.0)
    start = (level_sum - slope * step_sum) * (1 / count)
    low = (start + 0.5).within(0, 255).floor()
    high = (start + slope * most + 0.5).within(low, 255).floor()
    packed = total(step.to(I32) << bits * y for y, step in enumerate(steps_in(low, high)))
    ends = low.to(I32) | (high - low).to(I32) << 8
    return packed, ends.pick(range(0, _LANES, width)).to(I16)


def _to_planes(code: Code, planes: Value, pixels: Value, stride: Value) -> None:
    """Write a unit as three planes of floats: its luma, and what blue and red add to that."""
    with code.loop(stride.like(2 * UNIT_HEIGHT)) as half:
        taken = code.load(pixels + (half >> 1) * stride + (half & 1) * 3 * _LANES, I8, 3 * _LANES)
        red, green, blue = (taken.pick(range(n, 3 * _LANES, 3)).to(I32).to(F32) for n in range(3))
        luma = green + (red - green) * 0.299 + (blue - green) * 0.114
        for plane, values in enumerate((luma, blue - luma, red - luma)):
            code.store(planes + plane * _PLANE + half * _LANES * 4, values)


def _encode_luma(code: Code, unit: Value, planes: Value) -> None:
    with code.loop(unit.like(4)) as quarter:
        start = planes + ((quarter >> 1) * 4 * UNIT_WIDTH + (quarter & 1) * _LANES) * 4
        rows = [code.load(start + y * UNIT_WIDTH * 4, F32, _LANES) for y in range(4)]
        steps, ends = _fit(rows, 8, 4)
        code.store(unit + quarter * _LANES * 2, steps.to(I16))
        code.store(unit + _LUMA_ENDS + quarter * 4, ends)


def _encode_chroma(code: Code, unit: Value, planes: Value) -> None:
    code.store(unit + _CHROMA_STEPS, code.constant(I16, [0] * _LANES))
    with code.loop(unit.like(2)) as plane:
        start, rows = planes + (plane + 1) * _PLANE, []
        scale = plane.equals(0).choose(code.constant(F32, 0.25 / 1.772), 0.25 / 1.402)
        for y in range(0, UNIT_HEIGHT, 2):
            upper, lower = code.load(start + y * UNIT_WIDTH * 4, F32, 2 * UNIT_WIDTH).split(2)
            even, odd = ((upper + lower).pick(range(first, UNIT_WIDTH, 2)) for first in (0, 1))
            rows.append((even + odd) * scale + 128)
        steps, ends = _fit(rows, 4, 2)
        others = code.load(unit + _CHROMA_STEPS, I16, _LANES)
        code.store(unit + _CHROMA_STEPS, others | steps.to(I16) << (plane * 8).to(I16))
        code.store(unit + _CHROMA_ENDS + plane * 8, ends)


@routine
def _encode(code: Code, out: Value, pixels: Value, across: Value, down: Value, size: Value) -> None:
    stride, planes = across * (3 * UNIT_WIDTH), code.room(3 * _PLANE)
    with code.loop(down) as y, code.loop(across) as x:
        unit = out + (y * across + x) * size
        _to_planes(code, planes, pixels + y * UNIT_HEIGHT * stride + x * (3 * UNIT_WIDTH), stride)
        _encode_luma(code, unit, planes)
        with code.when(size.equals(COLOUR_BYTES)):
            _encode_chroma(code, unit, planes)


@kernel
def encode(out: int, pixels: int, across: int, down: int, size: int) -> None:
    """Encode RGB rows, which are padded to whole units, into units of `size` bytes."""
    _encode(out, pixels, across, down, size)
