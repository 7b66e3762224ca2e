"""Which source pixels an upright filter weighs along one axis, and their layout for vectors."""

import math
from typing import Annotated, Generic, NamedTuple

import numpy as np
from numba import types

from loader_server.kernels import emit
from loader_server.kernels.arrays import Floats, Rows
from loader_server.kernels.code import ArrayValue, Code, Number, routine
from loader_server.kernels.compiler import allocating, helper, part
from loader_server.kernels.emit import OutputRow
from loader_server.kernels.vector import F64, I8, I32, I64, Value, Variable

# In place of a reach: take the one pixel that the centre lies in.
NEAREST = -1.0
# A filter is a polynomial for each whole distance from the centre, in the rest of that distance.
# A column holds one polynomial's terms, from the highest degree.
Pieces = Rows
MOST_PIECES = 3
TapTable = Annotated[np.ndarray, types.int32[:, ::1]]
# A table's columns come in whole groups of so many.
GROUP = 16
_FAR = 1 << 29


class ColumnLayout(NamedTuple, Generic[Number]):
    """A table of taps across, and the addresses of its layout.

    Attributes:
        padded: The number of the table's columns.
        pairs: The number of pairs of weights for each column.
        offsets: Three arrays of `padded` 32-bit lanes: the offset of a column's first pixel in a
            row, whether the column is inside the image, and the least offset in its group.
        places: The vectors that pick a group's bytes from a window of the row.
    """

    table: Number
    padded: Number
    pairs: Number
    offsets: Number
    places: Number
    has_fill: Number


def _weight(code: Code, distance: Value, pieces: ArrayValue) -> Value:
    piece, total, support = distance.floor(), Variable(distance.like(0.0)), pieces.columns
    with code.loop(pieces.rows) as degree:
        row = pieces.address + degree * support * 8
        term = distance.like(code.load(row, F64))
        for later in range(1, MOST_PIECES):
            other = code.load(row + (support - 1).at_most(later) * 8, F64)
            term = (piece >= float(later)).choose(other, term)
        total.set(total.get() * (distance - piece) + term)
    return (distance < support.to(F64)).choose(total.get(), 0.0)


@routine
def _weigh(code: Code, out: ArrayValue, centres: Value, numbers: list, pieces: ArrayValue) -> None:
    """Fill a table of taps. Scratch memory for a column's weights must follow the `centres`."""
    size, shrink, step, whole = numbers
    table, padded, pairs, support = out.address, out.columns, out.rows - 1, pieces.columns
    reach, scratch = shrink.at_least(1.0) * support.to(F64), centres + padded * 8
    lanes = code.width // 8
    slope, last = support.to(F64) / reach, (size + step - 1 - (pairs * 2).to(F64)).at_least(0.0)
    with code.loop(padded, lanes) as x:
        given = code.load(centres + x * 8, F64, lanes)
        centre = given.within(1e-3, size - 1e-3)
        centre = shrink.equals(NEAREST).choose(centre.floor() + 0.5, centre)
        first = ((centre - reach + 0.5).within(0.0, last) * (step.like(1.0) / step)).floor() * step
        code.store(table + x * 4, given.equals(given).choose(first.to(I32), -1))
        total = Variable(centre.like(0.0))
        with code.loop(pairs * 2) as tap:
            distance = (first + 0.5 - centre + tap.to(F64)).abs() * slope
            weight = _weight(code, distance, pieces)
            total.add((first + tap.to(F64) < size).choose(weight, 0.0))
            code.store(scratch + tap * code.width, total.get())
        # Rounding the running sum keeps the total exact and the centre in place.
        unit, before = centre.like(whole) / total.get(), Variable(code.constant(I32, [0] * lanes))
        with code.loop(pairs) as pair:
            sums = code.load(scratch + pair * 2 * code.width, F64, 2 * lanes).split(2)
            one, two = ((running * unit + 0.5).floor().to(I32) for running in sums)
            both = (one - before.get()) & 0xFFFF | (two - one) << 16
            code.store(table + ((pair + 1) * padded + x) * 4, both)
            before.set(two)


@part
def fill_table(
    table: TapTable, centres: Floats, size: int, reach: float, pieces: Pieces, bits: int, step: int
) -> None:
    scratch = np.empty(table.shape[1] + 16 * len(table))
    for column in range(table.shape[1]):
        scratch[column] = centres[min(column, len(centres) - 1)]
    _weigh(table, scratch, (float(size), reach, float(step), float(1 << bits)), pieces)


@allocating
def taps(
    centres: np.ndarray, size: int, reach: float, pieces: np.ndarray, bits: int, step: int
) -> np.ndarray:
    """Return a column for each centre: its first source pixel, or -1 for fill, and its weights.

    The first pixel is a multiple of `step`, which is 1 or 2. The weights are pairs of 16 bits, and
    add up to `1 << bits`. Only the last of them can lie past the source, and is 0 then.
    """
    wanted = max(reach, 1.0) * pieces.shape[1] + (step - 1) / 2
    pairs = min(math.ceil(wanted - 1e-6), (size + 1) >> 1)
    table = np.empty((pairs + 1, (len(centres) + GROUP - 1) & -GROUP), np.int32)
    fill_table(table, centres, size, reach, pieces, bits, step)
    return table


@helper
def bits_for(reach: float) -> int:
    """Return the most bits with which each weight fits 16 bits, and each sum 32."""
    bits = 14
    while reach >= 4 and bits < 22:
        reach, bits = reach / 2, bits + 1
    return bits


@helper
def span(table: np.ndarray, width: int) -> tuple[int, int, int]:
    """Return the first source column that these taps read, how many, and whether any is fill."""
    first, last, least = width - 1, -1, 0
    for column in range(table.shape[1]):
        start = table[0, column]
        first = min(first, start if start >= 0 else _FAR)
        last, least = max(last, start), min(least, start)
    stop = min(last + 2 * len(table) - 2, width) if last >= 0 else 0
    return first, max(stop - first, 0), int(least < 0)


def lay_out(
    code: Code, layout: ColumnLayout[Value], origin: Value, size: int, pattern: tuple, group: int
) -> Value:
    """Fill a layout's offsets and places. Return the most bytes between two offsets of a group.

    A row starts at the pixel `origin`, and has `size` bytes for each. `pattern` has the bytes,
    counted from a column's offset, that its lanes of a vector take. `group` columns share a window.
    It is 0 where the CPU cannot look bytes up, and the groups then count as too wide.
    """
    table, padded, _, out, places, _ = layout
    widest = Variable(code.constant(I32, [0 if group else _FAR] * GROUP))
    with code.loop(padded, GROUP) as x:
        firsts = code.load(table + x * 4, I32, GROUP)
        inside = firsts >= 0
        offsets = inside.choose((firsts - origin.to(I32)) * size, 0)
        code.store(out + x * 4, offsets)
        code.store(out + (padded + x) * 4, inside.to(I32, signed=True))
        if group:
            least = inside.choose(offsets, _FAR).across(Value.at_most, group)
            code.store(out + (padded * 2 + x) * 4, (least < _FAR).choose(least, 0))
            within = inside.choose(offsets - least, 0)
            widest.set(widest.get().at_least(within))
            spread = within.to(I8).pick([lane for lane in range(GROUP) for _ in pattern])
            code.store(places + x * len(pattern), spread + code.constant(I8, [*pattern] * GROUP))
    return widest.get().across(Value.at_least).lane(0).to(I64)


def offset_of(code: Code, layout: ColumnLayout[Value], x: Value) -> Value:
    return code.load(layout.offsets + x * 4, I32).to(I64)


def group_offset(code: Code, layout: ColumnLayout[Value], x: Value) -> Value:
    return offset_of(code, layout, layout.padded * 2 + x)


@routine
def _fill_outside(code: Code, row: OutputRow[Value], inside: Value) -> None:
    with code.loop(row.width, code.lanes) as x:
        pixels = code.load(row.address + x * 4, I32, code.lanes)
        is_inside = code.load(inside + x * 4, I32, code.lanes) < 0
        code.store(row.address + x * 4, is_inside.choose(pixels, row.fill.to(I32)))


@helper
def end_row(
    out: emit.Destination, row: OutputRow[int], layout: ColumnLayout[int], top: int
) -> None:
    """Fill what lies outside the image, and write the row. `top` is its first tap, or -1."""
    if top < 0:
        emit.fill_row(row.address, row.width, row.fill)
    elif layout.has_fill:
        _fill_outside(row, layout.offsets + 4 * layout.padded)
    emit.end_row(out, row)
