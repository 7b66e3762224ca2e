"""Which source pixels a filter weighs along one axis, and by how much."""

from __future__ import annotations

import math

import numpy as np
from numba import types

from loader_server.kernels.code import Code, Double, routine
from loader_server.kernels.compiler import address_of, allocating, helper, keep, part
from loader_server.kernels.vector import F64, I32, Value, Variable

# In place of a reach: take the one pixel that the centre lies in.
NEAREST = -1.0
# A filter is a polynomial for each whole distance from the centre, of what is left of the distance.
# Each row has their terms of one degree, from the highest.
PIECES = types.float64[:, ::1]
CENTRES = types.float64[::1]
TABLE = types.int32[:, ::1]
MOST_PIECES = 3
# Tables have whole groups of so many centres.
GROUP = 16


def _weight(code: Code, along: Value, terms: Value, degrees: Value, support: Value) -> Value:
    piece, total = along.floor(), Variable(along.like(0.0))
    rest = along - piece
    with code.loop(degrees) as degree:
        row = terms + degree * support * 8
        term = along.like(code.load(row, F64))
        for later in range(1, MOST_PIECES):
            other = code.load(row + (support - 1).at_most(later) * 8, F64)
            term = (piece >= float(later)).choose(other, term)
        total.set(total.get() * rest + term)
    return (along < support.to(F64)).choose(total.get(), 0.0)


@routine
def _weigh(
    code: Code,
    table: Value,
    padded: Value,
    pairs: Value,
    centres: Value,
    size: Double,
    reach: Double,
    nearest: Value,
    step: Double,
    whole: Double,
    terms: Value,
    degrees: Value,
    support: Value,
    scratch: Value,
) -> None:
    lanes = code.width // 8
    slope, last = support.to(F64) / reach, (size + step - 1 - (pairs * 2).to(F64)).at_least(0.0)
    with code.loop(padded, lanes) as at:
        given = code.load(centres + at * 8, F64, lanes)
        centre = given.within(1e-3, size - 1e-3)
        centre = (nearest > 0).choose(centre.floor() + 0.5, centre)
        first = ((centre - reach + 0.5).within(0.0, last) * (step.like(1.0) / step)).floor() * step
        code.store(table + at * 4, given.equals(given).choose(first.to(I32), -1))
        total = Variable(centre.like(0.0))
        with code.loop(pairs * 2) as tap:
            along = (first + 0.5 - centre + tap.to(F64)).abs() * slope
            weight = _weight(code, along, terms, degrees, support)
            total.add((first + tap.to(F64) < size).choose(weight, 0.0))
            code.store(scratch + tap * code.width, total.get())
        # Rounding the running sum keeps the total exact and the centre in place.
        unit, before = centre.like(whole) / total.get(), Variable(code.constant(I32, [0] * lanes))
        with code.loop(pairs) as pair:
            one, two = (
                (code.load(scratch + (pair * 2 + tap) * code.width, F64, lanes) * unit + 0.5)
                .floor()
                .to(I32)
                for tap in (0, 1)
            )
            both = (one - before.get()) & 0xFFFF | (two - one) << 16
            code.store(table + ((pair + 1) * padded + at) * 4, both)
            before.set(two)


@part(TABLE, CENTRES, types.int64, types.float64, PIECES, types.int64, types.int64)
def fill_table(
    table: np.ndarray,
    centres: np.ndarray,
    size: int,
    reach: float,
    pieces: np.ndarray,
    bits: int,
    step: int,
) -> None:
    (rows, padded), (degrees, support) = table.shape, pieces.shape
    scratch = np.empty(padded + 16 * rows)
    for at in range(padded):
        scratch[at] = centres[min(at, len(centres) - 1)]
    start = address_of(scratch, 1)
    _weigh(
        table.ctypes.data, padded, rows - 1, start, size, max(reach, 1.0) * support,
        reach == NEAREST, step, 1 << bits, pieces.ctypes.data, degrees, support, start + padded * 8,
    )  # fmt: skip
    keep(scratch)


@allocating
def taps(
    centres: np.ndarray, size: int, reach: float, pieces: np.ndarray, bits: int, step: int
) -> np.ndarray:
    """A column for each centre: its first source pixel, or -1 for fill, and then its weights.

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
    """As many as the largest weight leaves in 16 bits, and the largest sum in 32."""
    bits = 14
    while reach >= 4 and bits < 22:
        reach, bits = reach / 2, bits + 1
    return bits
