"""Decode a window of the block code, whose layout `codecs.blocks` describes.

Levels are words with 6 bits of fraction, and a vector is one row of a unit.
"""

from __future__ import annotations

import numpy as np
from numba import types

from loader_server.kernels.code import Code, narrowed, routine
from loader_server.kernels.compiler import part
from loader_server.kernels.sources import SOURCE_TYPE
from loader_server.kernels.units import (
    CHROMA_ENDS,
    CHROMA_STEPS,
    COLOUR_BYTES,
    GREY_BYTES,
    LUMA_ENDS,
    UNIT_HEIGHT,
    UNIT_WIDTH,
)
from loader_server.kernels.vector import I16, Value


def _ends(code: Code, address: Value, first: int) -> tuple[Value, Value]:
    """The lows, times 64, and the ranges, times 128, of four blocks: each in eight lanes."""
    ends = code.load(address, I16, 8).pick([first + lane // 8 for lane in range(UNIT_WIDTH)])
    return (ends & 255) << 6, (ends >> 8) << 7


def _field(words: Value, at: int, bits: int) -> Value:
    """The bits from `at`, moved to the top below the sign."""
    shift = 15 - bits - at
    return (words << shift if shift >= 0 else words >> -shift) & ((1 << bits) - 1 << 15 - bits)


def _tints(code: Code, unit: Value) -> list[list[Value]]:
    """For each two rows: what red, green and blue have more than the luma."""
    steps = code.load(unit + CHROMA_STEPS, I16, 16).pick([x // 2 for x in range(UNIT_WIDTH)])
    planes = []
    for plane in (0, 1):
        low, span = _ends(code, unit + CHROMA_ENDS, 4 * plane)
        low, step = low - 128 * 64, code.scale_q15(span, round(32768 * 2 / 3))
        fields = (_field(steps, 8 * plane + 2 * row, 2) for row in range(4))
        planes.append([low + code.scale_q15(field, step) for field in fields])

    def times(values: Value, factor: float) -> Value:
        return code.scale_q15(values, round(factor * 32768))

    return [
        [
            red + times(red, 0.402),
            times(blue, -0.344136) + times(red, -0.714136),
            blue + times(blue, 0.772),
        ]
        for blue, red in zip(*planes, strict=True)
    ]


def _store_row(code: Code, out: Value, channels: list[Value]) -> None:
    """32 pixels, from a vector for each channel, as RGB."""
    pieces = zip(*(each.halved(6).split(64 // code.width) for each in channels), strict=True)
    for number, (red, green, blue) in enumerate(pieces):
        count = red.lanes
        first, second = code.narrow(red, green), code.narrow(blue, blue)
        # Each byte by its place in the row.
        red_at, green_at, blue_at = (range(channel, 3 * count, 3) for channel in range(3))
        has = narrowed(red_at, green_at, code.width) + narrowed(blue_at, blue_at, code.width)
        order, start = [has.index(at) for at in range(3 * count)], out + number * 3 * count
        if code.is_wide:
            code.store(start, first.pick(order[:64], second))
            code.store(start + 64, first.pick(order[64:], second))
            continue
        # Each half of a register holds 8 pixels, and bytes move cheaply only within a half.
        heads, tails = (
            first.pick([at + half for half in (0, 16) for at in own], second)
            for own in (order[:16], order[16:24] * 2)
        )
        for half, (head, tail) in enumerate(zip(heads.split(2), tails.split(2), strict=True)):
            code.store(start + 24 * half, head)
            code.store(start + 24 * half + 16, tail.split(2)[0])


def _decode_unit(code: Code, out: Value, stride: Value, unit: Value, has_colour: bool) -> None:
    tints = _tints(code, unit) if has_colour else None
    for half in (0, 1):
        steps = code.load(unit + 64 * half, I16, UNIT_WIDTH)
        low, span = _ends(code, unit + LUMA_ENDS, 4 * half)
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
    for own in (COLOUR_BYTES, GREY_BYTES):
        with code.when(size.equals(own)), code.loop(down) as y, code.loop(across) as x:
            start = out + y * UNIT_HEIGHT * length + x * (3 * UNIT_WIDTH)
            _decode_unit(code, start, length, units + y * stride + x * own, own == COLOUR_BYTES)


@part(SOURCE_TYPE, *[types.int64] * 4, SOURCE_TYPE)
def decode(source: np.void, left: int, top: int, right: int, bottom: int, out: np.void) -> None:
    """Decode the units that hold this window into the source's room, and describe them in `out`."""
    x, y = left // UNIT_WIDTH, top // UNIT_HEIGHT
    across, down = (right - 1) // UNIT_WIDTH + 1 - x, (bottom - 1) // UNIT_HEIGHT + 1 - y
    first = source["address"] + y * source["stride"] + x * source["unit"]
    _decode(source["room"], first, source["stride"], across, down, source["unit"])
    out["address"], out["stride"], out["unit"] = source["room"], across * 3 * UNIT_WIDTH, 0
    out["width"] = min(across * UNIT_WIDTH, source["width"] - x * UNIT_WIDTH)
    out["height"] = min(down * UNIT_HEIGHT, source["height"] - y * UNIT_HEIGHT)
    out["scale_x"], out["shift_x"] = source["scale_x"], source["shift_x"] - x * UNIT_WIDTH
    out["scale_y"], out["shift_y"] = source["scale_y"], source["shift_y"] - y * UNIT_HEIGHT
