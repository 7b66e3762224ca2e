"""The upright filter of any shape and reach, as Pillow applies it.

It goes across first and then down, and cuts to whole levels after each. Weights have 14 bits or
more, and a sign. Between the two passes a line holds two source rows, from an even one: for each
group of columns, a vector for each channel, with the rows' levels side by side as words.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numba import types

from loader_server.kernels import columns
from loader_server.kernels.code import Code, narrowed, routine
from loader_server.kernels.compiler import address_of, keep, part
from loader_server.kernels.emit import (
    TARGET_TYPE,
    channels_of,
    emit_row,
    plane_bytes,
    row_address,
    sinks,
)
from loader_server.kernels.sources import AHEAD, SOURCE_TYPE, Ahead, fetch
from loader_server.kernels.taps import GROUP, TABLE
from loader_server.kernels.vector import I8, I16, I32, I64, Value, Variable

# A pixel and its right neighbour, channel beside channel, as words. -128 stands for a zero.
_NEIGHBOURS = (0, -128, 3, -128, 1, -128, 4, -128, 2, -128, 5, -128, 2, -128, 5, -128)
# The same within one channel's plane.
_PLANAR = (0, -128, 1, -128)
_WINDOW = 64
_UNROLLED = (3, 4, 5)


def as_words(pixels: Value, pair: int) -> Value:
    """The `_NEIGHBOURS` that stand at this place, from each 16 bytes of RGB."""
    order = [
        start + (byte + 6 * pair if byte >= 0 else pixels.lanes)
        for start in range(0, pixels.lanes, 16)
        for byte in _NEIGHBOURS
    ]
    return pixels.pick(order, pixels.like(0)).view(I16)


def to_bytes(code: Code, levels: Sequence[Value]) -> Value:
    """Four vectors of 32-bit levels, cut to 0..255, in the order that `narrow` gives twice."""
    return code.narrow(code.narrow(*levels[:2]), code.narrow(*levels[2:]))


def in_order(pixels: Value) -> Value:
    """The bytes that `to_bytes` gives for four runs of RGBX pixels, as one run."""
    size, count = pixels.size, pixels.size // 16
    runs = [range(at * count, (at + 1) * count) for at in range(4)]
    order = narrowed(narrowed(runs[0], runs[1], size), narrowed(runs[2], runs[3], size), size)
    return pixels.view(I32).pick([order.index(at) for at in range(4 * count)])


def _sums(bits: Value, lanes: int, count: int) -> list[Variable]:
    return [Variable((bits.like(1) << bits - 1).to(I32).spread(lanes)) for _ in range(count)]


def _levels(sums: list[Variable], bits: Value) -> list[Value]:
    return [each.get().halved(bits.to(I32)) for each in sums]


def _in_line(line: Value, x: Value, channel: int) -> Value:
    return line + ((x & -GROUP) * 3 + channel * GROUP + (x & GROUP - 1)) * 4


@routine
def _lay_out(
    code: Code,
    layout: Value,
    places: Value,
    table: Value,
    padded: Value,
    pairs: Value,
    first: Value,
) -> Value:
    """Returns whether a window holds a group. If not, `places` gets the weights, once a channel."""
    widest = columns.lay_out(code, layout, places, table, padded, first, 1, _PLANAR)
    with code.when(widest + pairs * 2 > _WINDOW), code.loop(padded, GROUP) as x:
        code.store(layout + x * 4, code.load(layout + x * 4, I32, GROUP) * 3)
        with code.loop(pairs) as pair:
            weights = code.load(table + ((pair + 1) * padded + x) * 4, I32, GROUP)
            spread = weights.pick([lane for lane in range(GROUP) for _ in range(4)])
            code.store(places + (x * pairs + pair * GROUP) * 16, spread)
    return (widest + pairs * 2 <= _WINDOW).to(I64)


@routine
def _to_planes(code: Code, planes: Value, apart: Value, row: Value, length: Value) -> None:
    """`length` pixels of RGB as three rows of bytes. Only `_across_near` needs them."""
    if not code.is_wide:
        return
    with code.loop(length, 64) as x:
        # A vector that would start past the row is read from its start, to stay within the slack.
        starts = ((x * 3 + at < length * 3).choose(x * 3 + at, 0) for at in (0, 64, 128))
        first, second, third = (code.load(row + start, I8, 64) for start in starts)
        for channel in range(3):
            wanted = range(channel, 192, 3)
            early = first.pick([at % 128 for at in wanted], second)
            own = early.pick([n if at < 128 else at - 64 for n, at in enumerate(wanted)], third)
            code.store(planes + apart * channel + x, own)


@routine
def _across_near(
    code: Code,
    line: Value,
    planes: Value,
    apart: Value,
    layout: Value,
    places: Value,
    table: Value,
    padded: Value,
    pairs: Value,
    bits: Value,
) -> None:
    """From the six `planes` of two rows."""
    if not code.is_wide:
        return
    # Were the zeros' places known to the compiler, it would spend an instruction on them.
    is_level = code.load(places, I8, 64) >= 0
    with code.loop(padded, GROUP) as x:
        start, sums = planes + columns.base_of(code, layout, padded, x), _sums(bits, GROUP, 6)
        windows = [code.load(start + apart * at, I8, _WINDOW) for at in range(6)]
        wanted = Variable(code.load(places + x * 4, I8, 64))
        with code.loop(pairs) as pair:
            weights = code.load(table + ((pair + 1) * padded + x) * 4, I16, 2 * GROUP)
            for total, window in zip(sums, windows, strict=True):
                levels = is_level.choose(code.look_up(wanted.get(), window), 0).view(I16)
                total.add(code.dot_pairs(levels, weights))
            wanted.add(2)
        both = _levels(sums, bits)
        order = narrowed(range(0, 2 * GROUP, 2), range(1, 2 * GROUP, 2), 64)
        for channel in range(3):
            words = code.narrow(both[channel], both[3 + channel]).within(0, 255)
            code.store(_in_line(line, x, channel), words.pick([*map(order.index, range(32))]))


@routine
def _across_far(
    code: Code,
    line: Value,
    upper: Value,
    lower: Value,
    layout: Value,
    weights: Value,
    padded: Value,
    pairs: Value,
    bits: Value,
) -> None:
    def add(
        sums: list[Variable], starts: list[Value], own: Value, first: Value, count: int
    ) -> None:
        for at, total in enumerate(sums):
            pixels = code.gather([each + first * 6 for each in starts[2 * at :][:2]], 16)
            for pair in range(count):
                factors = code.load(own + (first + pair) * GROUP * 16 + at * 32, I16, 16)
                total.add(code.dot_pairs(as_words(pixels, pair), factors))

    with code.loop(padded, 8) as x:
        own, rows = weights + ((x & -GROUP) * pairs + (x & GROUP - 1)) * 16, []
        for row in (upper, lower):
            starts = [row + columns.offset_of(code, layout, x + pixel) for pixel in range(8)]
            sums = _sums(bits, 8, 4)
            with code.loop(pairs - 1, 2) as pair:
                add(sums, starts, own, pair, 2)
            with code.when((pairs & 1) > 0):
                add(sums, starts, own, pairs - 1, 1)
            rows.append(channels_of(in_order(to_bytes(code, _levels(sums, bits)))))
        for channel, (one, other) in enumerate(zip(*rows, strict=True)):
            code.store(_in_line(line, x, channel), one | other << 16)


@routine
def _down(
    code: Code,
    out: Value,
    plane: Value,
    terms: Value,
    lines: Value,
    padded: Value,
    weights: Value,
    apart: Value,
    pairs: Value,
    bits: Value,
) -> None:
    """`lines` has their addresses, and their pairs of weights lie `apart`."""

    def tap(pair: Value | int) -> tuple[Value, Value]:
        own = code.load(weights + apart * pair, I32).spread(code.lanes).view(I16)
        return code.load(lines + pair * 8, I64), own

    def add(sums: list[Variable], x: Value, line: Value, own: Value) -> None:
        for channel, total in enumerate(sums):
            levels = code.load(_in_line(line, x, channel), I16, 2 * code.lanes)
            total.add(code.dot_pairs(levels, own))

    def pixels_at(first: list[tuple[Value, Value]], x: Value) -> list[Value]:
        sums, count = _sums(bits, code.lanes, 3), len(first)
        for line, own in first:
            add(sums, x, line, own)
        if count in (0, _UNROLLED[-1]):
            with code.loop(pairs - count) as pair:
                add(sums, x, *tap(pair + count))
        return [each.within(0, 255) for each in _levels(sums, bits)]

    for sink in sinks(code, out, plane, terms):
        # The first few taps stay in registers for the whole row.
        for count in (0, *_UNROLLED):
            unrolled = (pairs < _UNROLLED[0]).choose(0, pairs.at_most(_UNROLLED[-1]))
            with code.when(unrolled.equals(count)):
                first = [tap(pair) for pair in range(count)]
                sink(padded, code.lanes, functools.partial(pixels_at, first))


@part(SOURCE_TYPE, TABLE, TABLE, *[types.int64] * 2, TARGET_TYPE, *[types.int64] * 2, AHEAD)
def draw(
    source: np.void,
    across: np.ndarray,
    down: np.ndarray,
    bits_x: int,
    bits_y: int,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    table, padded, pairs = across.ctypes.data, across.shape[1], len(across) - 1
    first, length = columns.span(across, source["width"])
    count, has_fill = len(down) - 1, columns.has_fill(table, padded)
    between = (length + 2 * _WINDOW) & -64
    scratch = np.empty(padded * (16 + 12 * count + 16 * pairs) + 6 * between + 64, np.uint8)
    layout = address_of(scratch, 64)
    row, planes = layout + padded * 12, layout + padded * 16
    ring = planes + 6 * between
    places = ring + padded * 12 * count
    is_near = _lay_out(layout, places, table, padded, pairs, first)

    # A line stays in the ring at its number modulo `count`. Those from `held` on are there.
    lines, held = np.empty(count, np.int64), -count
    stride, start = source["stride"], source["address"] + 3 * first
    last, apart = start + (source["height"] - 1) * stride, down.shape[1] * 4
    weights = address_of(down, 1) + apart
    direct, terms = plane_bytes(target, canvas) * (not has_fill), target["terms"].ctypes.data
    for y in range(target["height"]):
        top = int(np.int64(down[0, y])) >> 1
        plane = direct * (top >= 0)
        out = row_address(target, y, canvas, plane, row)
        fetch(y, ahead[0], ahead[1], ahead[2], ahead[3])
        if top < 0:
            columns.fill_row(out, padded, fill)
        else:
            place = top % count
            for number in range(top, top + count):
                lines[number - top] = line = ring + place * padded * 12
                place = place + 1 if place + 1 < count else 0
                if held <= number < held + count:
                    continue
                upper = start + 2 * number * stride
                lower = min(upper + stride, last)
                if is_near:
                    _to_planes(planes, between, upper, length)
                    _to_planes(planes + 3 * between, between, lower, length)
                    _across_near(
                        line, planes, between, layout, places, table, padded, pairs, bits_x
                    )
                else:
                    _across_far(line, upper, lower, layout, places, padded, pairs, bits_x)
            held = top
            _down(
                out, plane, terms, lines.ctypes.data, padded, weights + y * 4, apart, count, bits_y
            )
            if has_fill:
                columns.fill_outside(out, layout, padded, fill)
        if out == row:
            emit_row(target, y, out)
    keep(scratch), keep(lines)
