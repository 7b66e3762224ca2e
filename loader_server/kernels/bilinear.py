"""The quick upright filter: a triangle with weights of 7 bits, down first and then across.

It is for a reach up to `QUICK_REACH`. Weights are negated, because -128 fits a signed byte and 128
does not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
from numba import types

from loader_server.kernels import columns
from loader_server.kernels.code import Code, narrowed, routine, zipped
from loader_server.kernels.compiler import address_of, keep, part
from loader_server.kernels.emit import TARGET_TYPE, emit_row, plane_bytes, row_address, sinks
from loader_server.kernels.records import QUICK_REACH
from loader_server.kernels.sources import AHEAD, SOURCE_TYPE, Ahead, fetch
from loader_server.kernels.taps import GROUP, TABLE
from loader_server.kernels.vector import I8, I16, I64, Value, total

BITS = 7
# A pixel and its right neighbour, channel beside channel. Blue is there twice.
NEIGHBOURS = (0, 3, 1, 4, 2, 5, 2, 5)
_WINDOW = 128


def to_levels(code: Code, first: Value, second: Value) -> Value:
    """Two vectors of negated sums as bytes, in `narrowed` order."""
    return code.narrow(code.scale_q15(first, -256), code.scale_q15(second, -256))


def in_order(pixels: Value) -> Value:
    """The bytes that `to_levels` gives for two runs of pixels, as one run."""
    count = pixels.size // 8
    order = narrowed(range(count // 2), range(count // 2, count), pixels.size)
    return pixels.view(I64).pick([order.index(at) for at in range(count)])


def gathered(code: Code, addresses: list[Value]) -> Value:
    """The `NEIGHBOURS` at each address."""
    order = [8 * pixel + byte for pixel in range(len(addresses)) for byte in NEIGHBOURS]
    return code.gather(addresses).pick(order)


def _negated(code: Code, address: Value, count: int) -> Value:
    """Pairs of a table's weights as pairs of bytes."""
    return (0 - code.load(address, I16, 2 * count)).to(I8).view(I16)


def _each_count(code: Code, pairs: Value) -> Iterator[range]:
    """Code for each number of pairs, with its loops unrolled."""
    for count in range(1, QUICK_REACH + 1):
        with code.when(pairs.equals(count)):
            yield range(count)


@routine
def _lay_out(
    code: Code,
    layout: Value,
    places: Value,
    table: Value,
    padded: Value,
    pairs: Value,
    origin: Value,
) -> Value:
    """`places` is followed by the weights of each pair. Returns whether a window holds a group."""
    with code.loop(pairs) as pair, code.loop(padded, GROUP) as x:
        weights = _negated(code, table + ((pair + 1) * padded + x) * 4, GROUP)
        spread = weights.pick([lane for lane in range(GROUP) for _ in range(4)])
        code.store(places + ((pair + 1) * padded + x) * 8, spread)
    widest = columns.lay_out(code, layout, places, table, padded, origin, 3, NEIGHBOURS)
    return (widest + pairs * 6 <= _WINDOW).to(I64)


@routine
def _blend_rows(
    code: Code,
    out: Value,
    top: Value,
    last: Value,
    stride: Value,
    length: Value,
    weights: Value,
    apart: Value,
    pairs: Value,
) -> None:
    """Rows from the address `top`, but none past `last`. Their pairs of weights lie `apart`."""
    for each in _each_count(code, pairs):
        rows = [(top + stride * tap).at_most(last) for tap in range(2 * len(each))]
        factors = [
            _negated(code, weights + apart * pair, 1).lane(0).spread(code.width // 2).view(I8)
            for pair in each
        ]
        with code.loop(length, code.width) as x:
            levels = [code.load(row + x, I8, code.width) for row in rows]
            halves = zip(*(zipped(*levels[2 * pair : 2 * pair + 2]) for pair in each), strict=True)
            sums = (total(map(code.dot_pairs, half, factors)) for half in halves)
            code.store(out + x, to_levels(code, *sums))


@routine
def _blend_columns(
    code: Code,
    out: Value,
    plane: Value,
    terms: Value,
    row: Value,
    layout: Value,
    places: Value,
    padded: Value,
    pairs: Value,
    is_near: Value,
) -> None:
    def near(x: Value, each: range) -> list[Value]:
        window = code.load(row + columns.base_of(code, layout, padded, x), I8, _WINDOW)
        wanted = code.load(places + x * 8, I8, 64)
        return [code.look_up(wanted + 6 * pair, window) for pair in each]

    def far(x: Value, each: range) -> list[Value]:
        starts = [row + columns.offset_of(code, layout, x + pixel) for pixel in range(4)]
        return [gathered(code, [start + 6 * pair for start in starts]) for pair in each]

    def blend(read: Callable[[Value, range], list[Value]], x: Value, each: range) -> Value:
        pixels = read(x, each)
        starts = (places + ((pair + 1) * padded + x) * 8 for pair in each)
        weights = (code.load(start, I8, pixels[0].lanes) for start in starts)
        return total(map(code.dot_pairs, pixels, weights))

    def pixels_at(
        read: Callable[[Value, range], list[Value]], count: int, each: range, x: Value
    ) -> Value:
        return in_order(to_levels(code, blend(read, x, each), blend(read, x + count, each)))

    for read, count in [(far, 4), (near, 8)][: 1 + code.is_wide]:
        with code.when(is_near.equals(int(read is near))):
            for sink in sinks(code, out, plane, terms):
                for each in _each_count(code, pairs):
                    sink(padded, 2 * count, functools.partial(pixels_at, read, count, each))


@part(SOURCE_TYPE, TABLE, TABLE, TARGET_TYPE, types.int64, types.int64, AHEAD)
def draw(
    source: np.void,
    across: np.ndarray,
    down: np.ndarray,
    target: np.void,
    canvas: int,
    fill: int,
    ahead: Ahead,
) -> None:
    table, padded, pairs = across.ctypes.data, across.shape[1], len(across) - 1
    first, count = columns.span(across, source["width"])
    length, has_fill = 3 * count, columns.has_fill(table, padded)
    scratch = np.empty(padded * (24 + 8 * pairs) + length + 2 * _WINDOW, np.uint8)
    places = address_of(scratch, 64)
    layout = places + padded * 8 * (pairs + 1)
    row, blended = layout + padded * 12, layout + padded * 16
    is_near = _lay_out(layout, places, table, padded, pairs, first)

    stride, start = source["stride"], source["address"] + 3 * first
    last, apart = start + (source["height"] - 1) * stride, down.shape[1] * 4
    weights = address_of(down, 1) + apart
    direct, terms = plane_bytes(target, canvas) * (not has_fill), target["terms"].ctypes.data
    for y in range(target["height"]):
        plane = direct * (down[0, y] >= 0)
        out = row_address(target, y, canvas, plane, row)
        fetch(y, ahead[0], ahead[1], ahead[2], ahead[3])
        if down[0, y] < 0:
            columns.fill_row(out, padded, fill)
        else:
            top = start + down[0, y] * stride
            _blend_rows(blended, top, last, stride, length, weights + y * 4, apart, len(down) - 1)
            _blend_columns(out, plane, terms, blended, layout, places, padded, pairs, is_near)
            if has_fill:
                columns.fill_outside(out, layout, padded, fill)
        if out == row:
            emit_row(target, y, out)
    keep(scratch)
