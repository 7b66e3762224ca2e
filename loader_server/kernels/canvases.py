"""Turn a source's RGB into an RGBX canvas for colour changes, and a canvas into a source."""

from __future__ import annotations

import numpy as np
from numba import types

from loader_server.kernels import blocks
from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import kernel
from loader_server.kernels.emit import TARGET_TYPE
from loader_server.kernels.sources import SOURCE_TYPE, read_window
from loader_server.kernels.stages import STAGES, own_stages
from loader_server.kernels.vector import I8, Value

_INT = types.int64


@routine
def _widen(code: Code, out: Value, row: Value, width: Value) -> None:
    order = [3 * pixel + min(channel, 2) for pixel in range(4) for channel in range(4)]
    with code.loop(width, 8) as x:
        for half in (0, 4):
            code.store(out + (x + half) * 4, code.load(row + (x + half) * 3, I8, 16).pick(order))


@routine
def _narrow(code: Code, out: Value, canvas: Value, count: Value) -> None:
    """Each store spills four bytes, which the next one overwrites."""
    order = [4 * pixel + channel for pixel in range(4) for channel in range(3)] + [0] * 4
    with code.loop(count, 16) as x:
        quarters = [code.load(canvas + (x + at) * 4, I8, 16) for at in range(0, 16, 4)]
        for at, quarter in enumerate(quarters):
            code.store(out + (x + 4 * at) * 3, quarter.pick(order))


@kernel(types.UniTuple(_INT, 2)(SOURCE_TYPE[::1], STAGES, TARGET_TYPE[::1], *[_INT] * 4))
def from_source(
    sources: np.ndarray,
    stages: np.ndarray,
    targets: np.ndarray,
    sample: int,
    support: int,
    is_whole: int,
    canvas: int,
) -> tuple[int, int]:
    """Copy what a sample's drawing reads, or its whole source, and return the width and height.

    The sample's source then describes the canvas as `to_source` leaves it.
    """
    source = sources[sample]
    left, top, right, bottom = 0, 0, source["width"], source["height"]
    if not is_whole:
        own = own_stages(stages[sample])
        left, top, right, bottom = read_window(source, own, targets[sample], support)
    width, height = right - left, bottom - top
    shift_x, shift_y = source["shift_x"] - left, source["shift_y"] - top
    if source["unit"]:
        blocks.decode(source, left, top, right, bottom, source)
        left, top = round(source["shift_x"] - shift_x), round(source["shift_y"] - shift_y)
    for y in range(height):
        row = source["address"] + (top + y) * source["stride"] + 3 * left
        _widen(canvas + y * width * 4, row, width)
    source["address"], source["stride"] = canvas, 3 * width
    source["width"], source["height"] = width, height
    source["shift_x"], source["shift_y"] = shift_x, shift_y
    return width, height


@kernel("void(int64, int64, int64)")
def to_source(out: int, canvas: int, count: int) -> None:
    """Write so many RGBX pixels as RGB. `out` may be the canvas itself."""
    _narrow(out, canvas, count)
