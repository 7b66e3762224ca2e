"""What both upright filters share: a table of `taps` laid out for rows of RGBX, and the fill.

A layout has three arrays with a 32-bit lane for each column, `padded` long, one after the other:
the offset of its first pixel in a row, whether it is inside the image, and at the first column of
each group the least of the group's offsets.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import helper
from loader_server.kernels.taps import GROUP
from loader_server.kernels.vector import I8, I32, I64, Value, Variable

_FAR = 1 << 29


def _extreme(code: Code, table: Value, padded: Value, sign: int) -> Value:
    least = Variable(code.constant(I32, [_FAR] * code.lanes))
    with code.loop(padded, code.lanes) as x:
        firsts = code.load(table + x * 4, I32, code.lanes)
        least.set(least.get().at_most((firsts < 0).choose(_FAR, firsts * sign)))
    return least.get().across(Value.at_most).lane(0).to(I64, signed=True) * sign


@routine
def _least_first(code: Code, table: Value, padded: Value) -> Value:
    """Of the columns that are no fill. It is far past any image if all are."""
    return _extreme(code, table, padded, 1)


@routine
def _greatest_first(code: Code, table: Value, padded: Value) -> Value:
    return _extreme(code, table, padded, -1)


@helper
def span(table: np.ndarray, width: int) -> tuple[int, int]:
    """The first of the source's columns that the taps read, and how many."""
    first = min(_least_first(table.ctypes.data, table.shape[1]), width - 1)
    stop = min(_greatest_first(table.ctypes.data, table.shape[1]) + 2 * len(table) - 2, width)
    return first, max(stop - first, 0)


def lay_out(
    code: Code,
    layout: Value,
    places: Value,
    table: Value,
    padded: Value,
    origin: Value,
    size: int,
    pattern: Sequence[int],
) -> Value:
    """Returns how many bytes lie between a group's offsets at most.

    A row starts at the pixel `origin`, and has `size` bytes for each. `pattern` has the bytes,
    from a column's offset, that its lanes of a wide vector take. `places` gets those vectors,
    counted from the group's least offset. Where the CPU cannot look them up, the groups count as
    too wide.
    """
    group, widest = 64 // len(pattern), Variable(code.constant(I32, [0] * GROUP))
    with code.loop(padded, GROUP) as x:
        firsts = code.load(table + x * 4, I32, GROUP)
        inside = firsts >= 0
        offsets = inside.choose((firsts - origin.to(I32)) * size, 0)
        code.store(layout + x * 4, offsets)
        code.store(layout + (padded + x) * 4, inside.to(I32, signed=True))
        if code.is_wide:
            least = inside.choose(offsets, _FAR).across(Value.at_most, group)
            code.store(layout + (padded * 2 + x) * 4, (least < _FAR).choose(least, 0))
            within = inside.choose(offsets - least, 0)
            widest.set(widest.get().at_least(within))
            spread = within.to(I8).pick([lane for lane in range(GROUP) for _ in pattern])
            code.store(places + x * len(pattern), spread + code.constant(I8, [*pattern] * GROUP))
    if not code.is_wide:
        return code.constant(I64, _FAR)
    return widest.get().across(Value.at_least).lane(0).to(I64)


def offset_of(code: Code, layout: Value, x: Value) -> Value:
    return code.load(layout + x * 4, I32).to(I64)


def base_of(code: Code, layout: Value, padded: Value, x: Value) -> Value:
    return offset_of(code, layout, padded * 2 + x)


@routine
def has_fill(code: Code, table: Value, padded: Value) -> Value:
    least = Variable(code.constant(I32, [0] * code.lanes))
    with code.loop(padded, code.lanes) as x:
        least.set(least.get().at_most(code.load(table + x * 4, I32, code.lanes)))
    return (least.get().across(Value.at_most).lane(0) < 0).to(I64)


@routine
def fill_outside(code: Code, out: Value, layout: Value, padded: Value, fill: Value) -> None:
    with code.loop(padded * 4, code.width) as at:
        inside = code.load(layout + padded * 4 + at, I32, code.lanes) < 0
        code.store(out + at, inside.choose(code.load(out + at, I32, code.lanes), fill.to(I32)))


@routine
def fill_row(code: Code, out: Value, padded: Value, fill: Value) -> None:
    with code.loop(padded * 4, code.width) as at:
        code.store(out + at, fill.to(I32).spread(code.lanes))
