"""The quick upright filter: a triangle with weights of 7 bits, down first and then across.

It is for a reach up to `QUICK_REACH`. Weights are negated, because -128 fits a signed byte and 128
does not.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from loader_server.kernels import emit, taps
from loader_server.kernels.arrays import Source
from loader_server.kernels.code import ArrayValue, Code, narrowed, routine, zipped
from loader_server.kernels.compiler import address_of, keep, part
from loader_server.kernels.emit import Destination, OutputRow
from loader_server.kernels.records import QUICK_REACH
from loader_server.kernels.taps import GROUP, ColumnLayout, TapTable
from loader_server.kernels.vector import I8, I16, I64, Value, total

BITS = 7
# A pixel and its right neighbour, channel beside channel. Blue is there twice.
_NEIGHBOURS = (0, 3, 1, 4, 2, 5, 2, 5)
_WINDOW = 128


def to_levels(code: Code, first: Value, second: Value) -> Value:
    """Return two vectors of negated sums as bytes, in `narrowed` order."""
    return code.narrow(code.scale_q15(first, -256), code.scale_q15(second, -256))


def _in_order(pixels: Value) -> Value:
    """Put the bytes that `to_levels` gives for two runs of pixels into one run."""
    count = pixels.size // 8
    order = narrowed(range(count // 2), range(count // 2, count), pixels.size)
    return pixels.view(I64).pick([order.index(lane) for lane in range(count)])


def gathered(code: Code, addresses: list[Value]) -> Value:
    """Return the `_NEIGHBOURS` at each address."""
    order = [8 * pixel + byte for pixel in range(len(addresses)) for byte in _NEIGHBOURS]
    return code.gather(addresses).pick(order)


def _negated(code: Code, address: Value, count: int) -> Value:
    """Return pairs of a table's weights, negated, as pairs of bytes."""
    return (0 - code.load(address, I16, 2 * count)).to(I8).view(I16)


def _each_count(code: Code, pairs: Value) -> Iterator[range]:
    """Emit a branch for each number of pairs, so that the loops over them are unrolled."""
    for count in range(1, QUICK_REACH + 1):
        with code.when(pairs.equals(count)):
            yield range(count)


@routine
def _lay_out(code: Code, layout: ColumnLayout[Value], origin: Value) -> Value:
    """Lay the table out, with its weights after the places. Return if a window holds each group."""
    table, padded, pairs, _, places, _ = layout
    with code.loop(pairs) as pair, code.loop(padded, GROUP) as x:
        weights = _negated(code, table + ((pair + 1) * padded + x) * 4, GROUP)
        spread = weights.pick([lane for lane in range(GROUP) for _ in range(4)])
        code.store(places + ((pair + 1) * padded + x) * 8, spread)
    widest = taps.lay_out(code, layout, origin, 3, _NEIGHBOURS, 8 if code.is_wide else 0)
    return (widest + pairs * 6 <= _WINDOW).to(I64)


@routine
def _blend_rows(code: Code, out: Value, source: list, down: ArrayValue, y: Value) -> None:
    """Blend the source's rows for the output's row `y`. No row past the last is read."""
    top, last, stride, length = source
    for pairs in _each_count(code, down.rows - 1):
        rows = [(top + stride * tap).at_most(last) for tap in range(2 * len(pairs))]
        cells = (down.address + (down.columns * (pair + 1) + y) * 4 for pair in pairs)
        weights = [_negated(code, cell, 1).lane(0) for cell in cells]
        factors = [weight.spread(code.width // 2).view(I8) for weight in weights]
        with code.loop(length, code.width) as x:
            levels = [code.load(row + x, I8, code.width) for row in rows]
            halves = zip(*(zipped(*levels[2 * pair :][:2]) for pair in pairs), strict=True)
            sums = (total(map(code.dot_pairs, half, factors)) for half in halves)
            code.store(out + x, to_levels(code, *sums))


@routine
def _blend_columns(
    code: Code, out: OutputRow[Value], row: Value, layout: ColumnLayout[Value], is_near: Value
) -> None:
    def near(x: Value, pairs: range) -> list[Value]:
        window = code.load(row + taps.group_offset(code, layout, x), I8, _WINDOW)
        wanted = code.load(layout.places + x * 8, I8, 64)
        return [code.look_up(wanted + 6 * pair, window) for pair in pairs]

    def far(x: Value, pairs: range) -> list[Value]:
        starts = [row + taps.offset_of(code, layout, x + pixel) for pixel in range(4)]
        return [gathered(code, [start + 6 * pair for start in starts]) for pair in pairs]

    def blend(read: Callable, x: Value, pairs: range) -> Value:
        pixels = read(x, pairs)
        starts = (layout.places + ((pair + 1) * layout.padded + x) * 8 for pair in pairs)
        weights = (code.load(start, I8, pixels[0].lanes) for start in starts)
        return total(map(code.dot_pairs, pixels, weights))

    def pixels_at(read: Callable, count: int, pairs: range, x: Value) -> Value:
        return _in_order(to_levels(code, blend(read, x, pairs), blend(read, x + count, pairs)))

    for read, count in [(far, 4), (near, 8)] if code.is_wide else [(far, 4)]:
        with code.when(is_near.equals(int(read is near))):
            for sink in emit.sinks(code, out):
                for pairs in _each_count(code, layout.pairs):
                    sink(2 * count, functools.partial(pixels_at, read, count, pairs))


@part
def draw(source: Source, across: TapTable, down: TapTable, out: Destination) -> None:
    padded, pairs = across.shape[1], len(across) - 1
    first, count, has_fill = taps.span(across, source["width"])
    scratch = np.empty(padded * (24 + 8 * pairs) + 3 * count + 2 * _WINDOW, np.uint8)
    places = address_of(scratch, 64)
    offsets = places + padded * 8 * (pairs + 1)
    spare, blended = offsets + padded * 12, offsets + padded * 16
    layout = ColumnLayout(address_of(across), padded, pairs, offsets, places, has_fill)
    is_near = _lay_out(layout, first)

    stride, start = source["stride"], source["address"] + 3 * first
    last = start + (source["height"] - 1) * stride
    plane = 0 if has_fill else emit.plane_bytes(out)
    for y in range(out.target["height"]):
        top = down[0, y]
        row = emit.begin_row(out, y, plane if top >= 0 else 0, spare)
        if top >= 0:
            _blend_rows(blended, (start + top * stride, last, stride, 3 * count), down, y)
            _blend_columns(row, blended, layout, is_near)
        taps.end_row(out, row, layout, top)
    keep(scratch)
