"""Make a canvas of patches of RGBX pixels."""

from __future__ import annotations

import numpy as np

from loader_server.kernels.code import Code, routine
from loader_server.kernels.columns import fill_row
from loader_server.kernels.compiler import kernel
from loader_server.kernels.vector import I32, Value

# A drawn pixel's spare byte is 0 or repeats its blue, so this fill is no pixel of any image.
NOTHING = 1 << 24


@routine
def _paste_row(code: Code, out: Value, row: Value, width: Value) -> None:
    places = code.constant(I32, list(range(code.lanes)))
    with code.loop(width, code.lanes) as x:
        above, below = (code.load(each + x * 4, I32, code.lanes) for each in (row, out))
        is_kept = above.equals(NOTHING) | (places >= (width - x).to(I32))
        code.store(out + x * 4, is_kept.choose(below, above))


@kernel("void(uint8[:, :, ::1], int64, int64[:, ::1], int64, int64)")
def compose(canvas: np.ndarray, fill: int, places: np.ndarray, first: int, start: int) -> None:
    """The rows from `start` on, each written once.

    A patch's place is its left, top, width and height, and its address counted from `first`. What
    lies below shows where it has `NOTHING`.
    """
    height, width, _ = canvas.shape
    for y in range(start, start + height):
        row = canvas.ctypes.data + (y - start) * width * 4
        fill_row(row, width, fill)
        for at in range(len(places)):
            left, top, across, down, offset = places[at]
            if top <= y < top + down:
                _paste_row(row + left * 4, first + offset + (y - top) * across * 4, across)
