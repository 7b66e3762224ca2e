"""The upright filter of any shape and reach, as Pillow applies it.

It goes across first and then down, and cuts to whole levels after each. Weights have 14 bits or
more, and a sign. Between the two passes a line holds two source rows, from an even one: for each
group of columns, a vector for each channel, with the rows' levels side by side as words.
"""

import functools
from collections.abc import Sequence

import numpy as np

from loader_server.kernels import emit, taps
from loader_server.kernels.arrays import Source
from loader_server.kernels.code import ArrayValue, Code, narrowed, routine
from loader_server.kernels.compiler import address_of, keep, part
from loader_server.kernels.emit import Destination, OutputRow
from loader_server.kernels.taps import GROUP, ColumnLayout, TapTable
from loader_server.kernels.vector import I8, I16, I32, I64, Value, Variable, joined

# A pixel and its right neighbour, channel beside channel, as words. -128 stands for a zero.
_NEIGHBOURS = (0, -128, 3, -128, 1, -128, 4, -128, 2, -128, 5, -128, 2, -128, 5, -128)
# The same within one channel's plane.
_PLANAR = (0, -128, 1, -128)
_WINDOW = 64
_UNROLLED = (3, 4, 5)


def as_words(pixels: Value, pair: int) -> Value:
    """Return the first or the second pair of pixels in each 16 bytes of RGB, as `_NEIGHBOURS`."""
    order = [
        start + (byte + 6 * pair if byte >= 0 else pixels.lanes)
        for start in range(0, pixels.lanes, 16)
        for byte in _NEIGHBOURS
    ]
    return pixels.pick(order, pixels.like(0)).view(I16)


def to_bytes(code: Code, levels: Sequence[Value]) -> Value:
    """Clamp four vectors of 32-bit levels to bytes, in the order that `narrow` gives twice."""
    return code.narrow(code.narrow(*levels[:2]), code.narrow(*levels[2:]))


def _in_order(pixels: Value) -> Value:
    """Put the bytes that `to_bytes` gives for four runs of RGBX pixels into one run."""
    size, count = pixels.size, pixels.size // 16
    runs = [range(run * count, (run + 1) * count) for run in range(4)]
    order = narrowed(narrowed(runs[0], runs[1], size), narrowed(runs[2], runs[3], size), size)
    return pixels.view(I32).pick([order.index(lane) for lane in range(4 * count)])


def _sums(bits: Value, lanes: int, count: int) -> list[Variable]:
    return [Variable((bits.like(1) << bits - 1).to(I32).spread(lanes)) for _ in range(count)]


def _levels(sums: list[Variable], bits: Value) -> list[Value]:
    return [total.get().halved(bits.to(I32)) for total in sums]


def _in_line(line: Value, x: Value, channel: int) -> Value:
    return line + ((x & -GROUP) * 3 + channel * GROUP + (x & GROUP - 1)) * 4


@routine
def _lay_out(code: Code, layout: ColumnLayout[Value], origin: Value) -> Value:
    """Lay the table out, and return whether a window holds each group.

    If not, the offsets count bytes of RGB, and the places hold each weight once for each channel.
    """
    table, padded, pairs, offsets, places, _ = layout
    group = 16 if code.is_wide else 4 if code.has_avx2 else 0
    is_near = taps.lay_out(code, layout, origin, 1, _PLANAR, group) + pairs * 2 <= 4 * group
    with code.when(is_near.equals(0)), code.loop(padded, GROUP) as x:
        code.store(offsets + x * 4, code.load(offsets + x * 4, I32, GROUP) * 3)
        with code.loop(pairs) as pair:
            weights = code.load(table + ((pair + 1) * padded + x) * 4, I32, GROUP)
            spread = weights.pick([lane for lane in range(GROUP) for _ in range(4)])
            code.store(places + (x * pairs + pair * GROUP) * 16, spread)
    return is_near.to(I64)


@routine
def _to_planes(code: Code, planes: Value, apart: Value, row: Value, length: Value) -> None:
    """Split a row of RGB into three rows of bytes, for `_across_near`."""
    # Bytes move cheaply only within a run, so each run of a vector gets pixels of its own.
    width, run = code.width, 64 if code.is_wide else 16
    with code.loop(length, width) as x:
        # A run that would start past the row is read from its start, to stay within the slack.
        offsets = [x * 3 + offset for offset in range(0, 3 * width, run)]
        runs = [code.load(row + (n < length * 3).choose(n, 0), I8, run) for n in offsets]
        first, second, third = (joined(runs[number::3]) for number in range(3))
        for channel in range(3):
            # For each lane: which of the three vectors has its byte, and in which lane.
            wanted = [3 * (lane % run) + channel for lane in range(width)]
            homes = [(byte // run, n // run * run + byte % run) for n, byte in enumerate(wanted)]
            early = first.pick([lane + width * (home > 0) for home, lane in homes], second)
            order = [lane + width if home == 2 else n for n, (home, lane) in enumerate(homes)]
            code.store(planes + apart * channel + x, early.pick(order, third))


@routine
def _across_near(
    code: Code, line: Value, planes: Value, apart: Value, layout: ColumnLayout[Value], bits: Value
) -> None:
    """Filter two rows into a line, by looking their bytes up in their six `planes`."""
    if not code.has_avx2:
        return
    (table, padded, pairs, _, places, _), lanes = layout, code.lanes
    # The mask of zeros is loaded, as the compiler would spend an instruction on a constant one.
    is_level = code.load(places, I8, code.width) >= 0
    with code.loop(padded, lanes) as x:
        starts = [planes + taps.group_offset(code, layout, x + first) for first in (0, 4)]
        if code.is_wide:
            windows = [code.load(starts[0] + apart * plane, I8, _WINDOW) for plane in range(6)]
        else:
            windows = [code.gather([s + apart * plane for s in starts], 16) for plane in range(6)]
        sums, wanted = _sums(bits, lanes, 6), Variable(code.load(places + x * 4, I8, code.width))
        with code.loop(pairs) as pair:
            weights = code.load(table + ((pair + 1) * padded + x) * 4, I16, 2 * lanes)
            for total, window in zip(sums, windows, strict=True):
                levels = code.look_up(wanted.get(), window)
                levels = is_level.choose(levels, 0) if code.is_wide else levels
                total.add(code.dot_pairs(levels.view(I16), weights))
            wanted.add(2)
        both = _levels(sums, bits)
        order = narrowed(range(0, 2 * lanes, 2), range(1, 2 * lanes, 2), code.width)
        for channel in range(3):
            words = code.narrow(both[channel], both[3 + channel]).within(0, 255)
            code.store(
                _in_line(line, x, channel), words.pick([*map(order.index, range(2 * lanes))])
            )


@routine
def _across_far(
    code: Code, line: Value, upper: Value, lower: Value, layout: ColumnLayout[Value], bits: Value
) -> None:
    """Filter two rows of RGB into a line, by loading each column's pixels from their address."""
    pairs = layout.pairs

    def add(sums: list[Variable], starts: list[Value], first: Value, count: int) -> None:
        for number, total in enumerate(sums):
            pixels = code.gather([start + first * 6 for start in starts[2 * number :][:2]], 16)
            for pair in range(count):
                factors = code.load(weights + (first + pair) * GROUP * 16 + number * 32, I16, 16)
                total.add(code.dot_pairs(as_words(pixels, pair), factors))

    with code.loop(layout.padded, 8) as x:
        weights, rows = layout.places + ((x & -GROUP) * pairs + (x & GROUP - 1)) * 16, []
        for row in (upper, lower):
            starts = [row + taps.offset_of(code, layout, x + pixel) for pixel in range(8)]
            sums = _sums(bits, 8, 4)
            with code.loop(pairs - 1, 2) as pair:
                add(sums, starts, pair, 2)
            with code.when((pairs & 1) > 0):
                add(sums, starts, pairs - 1, 1)
            rows.append(emit.channels_of(_in_order(to_bytes(code, _levels(sums, bits)))))
        for channel, (one, other) in enumerate(zip(*rows, strict=True)):
            code.store(_in_line(line, x, channel), one | other << 16)


@routine
def _down(code: Code, out: OutputRow[Value], lines: Value, down: ArrayValue, bits: Value) -> None:
    """Filter a row of the output from the lines whose addresses are listed at `lines`."""
    pairs = down.rows - 1

    def tap(pair: Value | int) -> tuple[Value, Value]:
        weights = code.load(down.address + (down.columns * (pair + 1) + out.y) * 4, I32)
        return code.load(lines + pair * 8, I64), weights.spread(code.lanes).view(I16)

    def add(sums: list[Variable], x: Value, line: Value, weights: Value) -> None:
        for channel, total in enumerate(sums):
            levels = code.load(_in_line(line, x, channel), I16, 2 * code.lanes)
            total.add(code.dot_pairs(levels, weights))

    def pixels_at(first: list[tuple[Value, Value]], x: Value) -> list[Value]:
        sums, count = _sums(bits, code.lanes, 3), len(first)
        for line, weights in first:
            add(sums, x, line, weights)
        if count in (0, _UNROLLED[-1]):
            with code.loop(pairs - count) as pair:
                add(sums, x, *tap(pair + count))
        return [levels.within(0, 255) for levels in _levels(sums, bits)]

    for sink in emit.sinks(code, out):
        # The first few taps stay in registers for the whole row.
        for count in (0, *_UNROLLED):
            unrolled = (pairs < _UNROLLED[0]).choose(0, pairs.at_most(_UNROLLED[-1]))
            with code.when(unrolled.equals(count)):
                first = [tap(pair) for pair in range(count)]
                sink(code.lanes, functools.partial(pixels_at, first))


@part
def draw(
    source: Source, across: TapTable, down: TapTable, bits: tuple[int, int], out: Destination
) -> None:
    padded, pairs, count = across.shape[1], len(across) - 1, len(down) - 1
    first, length, has_fill = taps.span(across, source["width"])
    apart = (length + 2 * _WINDOW) & -64
    scratch = np.empty(padded * (16 + 12 * count + 16 * pairs) + 6 * apart + 64, np.uint8)
    offsets = address_of(scratch, 64)
    spare, planes = offsets + padded * 12, offsets + padded * 16
    ring = planes + 6 * apart
    places = ring + padded * 12 * count
    layout = ColumnLayout(address_of(across), padded, pairs, offsets, places, has_fill)
    is_near = _lay_out(layout, first)

    # A line lies in the ring at its number modulo `count`. The ring has those from `held` on.
    lines, held = np.empty(count, np.int64), -count
    stride, start = source["stride"], source["address"] + 3 * first
    last = start + (source["height"] - 1) * stride
    plane = 0 if has_fill else emit.plane_bytes(out)
    for y in range(out.target["height"]):
        top = int(np.int64(down[0, y])) >> 1
        row = emit.begin_row(out, y, plane if top >= 0 else 0, spare)
        if top >= 0:
            place = top % count
            for number in range(top, top + count):
                lines[number - top] = line = ring + place * padded * 12
                place = place + 1 if place + 1 < count else 0
                if held <= number < held + count:
                    continue
                upper = start + 2 * number * stride
                lower = min(upper + stride, last)
                if is_near:
                    _to_planes(planes, apart, upper, length)
                    _to_planes(planes + 3 * apart, apart, lower, length)
                    _across_near(line, planes, apart, layout, bits[0])
                else:
                    _across_far(line, upper, lower, layout, bits[0])
            held = top
            _down(row, lines, down, bits[1])
        taps.end_row(out, row, layout, top)
    keep(scratch)
