"""Make a canvas of patches of RGBX pixels."""

from loader_server.kernels.arrays import IntRows, Rgbx
from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import address_of, kernel
from loader_server.kernels.emit import fill_row
from loader_server.kernels.vector import I32, Value

# A drawn pixel's spare byte is 0 or repeats its blue, so this fill is no pixel of any image.
NOTHING = 1 << 24


@routine
def _paste_row(code: Code, out: Value, row: Value, width: Value) -> None:
    with code.loop(width, code.lanes) as x:
        above, below = (code.load(start + x * 4, I32, code.lanes) for start in (row, out))
        is_kept = above.equals(NOTHING) | (code.counting(x, code.lanes) >= width.to(I32))
        code.store(out + x * 4, is_kept.choose(below, above))


@kernel
def compose(canvas: Rgbx, fill: int, places: IntRows, first: int) -> None:
    """Fill a canvas, and paste patches on it.

    A patch's place is its left, top, width and height, and its address counted from `first`. What
    lies below shows where it has `NOTHING`.
    """
    height, width, _ = canvas.shape
    for y in range(height):
        row = address_of(canvas) + y * width * 4
        fill_row(row, width, fill)
        for patch in range(len(places)):
            left, top, across, down, offset = places[patch]
            if top <= y < top + down:
                _paste_row(row + left * 4, first + offset + (y - top) * across * 4, across)
