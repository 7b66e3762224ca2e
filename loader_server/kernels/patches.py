"""Put a patch of RGBX pixels onto a canvas."""

from __future__ import annotations

from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import kernel
from loader_server.kernels.vector import I32, Value

# A drawn pixel's spare byte is 0 or repeats its blue, so this fill is no pixel of any image.
NOTHING = 1 << 24


@routine
def _paste_row(code: Code, out: Value, row: Value, width: Value, has_gaps: Value) -> None:
    places = code.constant(I32, list(range(code.lanes)))
    with code.loop(width, code.lanes) as x:
        above, below = (code.load(each + x * 4, I32, code.lanes) for each in (row, out))
        is_gap = above.equals(NOTHING) & has_gaps.equals(1).spread(code.lanes)
        is_kept = is_gap | (places >= (width - x).to(I32))
        code.store(out + x * 4, is_kept.choose(below, above))


@kernel("void(int64, int64, int64, int64, int64, int64)")
def paste(corner: int, stride: int, patch: int, width: int, height: int, has_gaps: int) -> None:
    """At the address `corner`. With `has_gaps`, the canvas shows where the patch has `NOTHING`."""
    for y in range(height):
        _paste_row(corner + y * stride, patch + y * width * 4, width, has_gaps)
