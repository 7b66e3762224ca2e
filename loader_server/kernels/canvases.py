"""Copy pixels without resampling: between sources and RGBX canvases, and through a table."""

import numpy as np
from numba import types

from loader_server.kernels import blocks, emit
from loader_server.kernels.arrays import BatchStages, IntRows, Rgbx, Sources, Targets
from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import address_of, kernel, kernel_for
from loader_server.kernels.sources import describe_window, read_window
from loader_server.kernels.stages import used_stages
from loader_server.kernels.vector import I8, I32, Value

# A drawn pixel's spare byte is 0 or repeats its blue, so this fill is no pixel of any image.
NOTHING = 1 << 24
_LEVELS = types.Array(types.uint8, 3, "A", readonly=True)
_WORDS = types.uint8, types.uint16, types.uint32, types.uint64


@routine
def _widen(code: Code, out: Value, row: Value, width: Value) -> None:
    order = [3 * pixel + min(channel, 2) for pixel in range(4) for channel in range(4)]
    with code.loop(width, 8) as x:
        for half in (0, 4):
            code.store(out + (x + half) * 4, code.load(row + (x + half) * 3, I8, 16).pick(order))


@routine
def _narrow(code: Code, out: Value, canvas: Value, count: Value) -> None:
    """Write RGBX as RGB. Each store spills four bytes, which the next one overwrites."""
    order = [4 * pixel + channel for pixel in range(4) for channel in range(3)] + [0] * 4
    with code.loop(count, 16) as x:
        quarters = [code.load(canvas + (x + start) * 4, I8, 16) for start in range(0, 16, 4)]
        for number, quarter in enumerate(quarters):
            code.store(out + (x + 4 * number) * 3, quarter.pick(order))


@kernel
def from_source(
    sources: Sources,
    stages: BatchStages,
    targets: Targets,
    sample: int,
    support: int,
    is_whole: int,
    canvas: int,
) -> tuple[int, int]:
    """Copy what a sample's drawing reads, or its whole source, and return the width and height.

    The sample's source then describes the canvas as `to_source` leaves it.
    """
    source = sources[sample]
    box = 0, 0, source["width"], source["height"]
    if not is_whole:
        box = read_window(source, used_stages(stages[sample]), targets[sample], support)
    if source["unit"]:
        shift_x, shift_y = source["shift_x"], source["shift_y"]
        blocks.decode(source, box, source)
        x, y = round(source["shift_x"] - shift_x), round(source["shift_y"] - shift_y)
        box = box[0] + x, box[1] + y, box[2] + x, box[3] + y
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    for y in range(height):
        row = source["address"] + (top + y) * source["stride"] + 3 * left
        _widen(canvas + y * width * 4, row, width)
    describe_window(source, box, canvas, 3 * width, source)
    return width, height


@kernel
def to_source(out: int, canvas: int, count: int) -> None:
    """Write so many RGBX pixels as RGB. `out` may be the canvas itself."""
    _narrow(out, canvas, count)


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
        emit.fill_row(row, width, fill)
        for patch in range(len(places)):
            left, top, across, down, offset = places[patch]
            if top <= y < top + down:
                _paste_row(row + left * 4, first + offset + (y - top) * across * 4, across)


@kernel_for([(_LEVELS, word[:, ::1], word[:, :, :]) for word in _WORDS])
def look_up(levels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Look up [H, W, 3] levels in a [3, 256] table, and write them as [3, H, W]."""
    for y in range(levels.shape[0]):
        for x in range(levels.shape[1]):
            red, green, blue = levels[y, x, 0], levels[y, x, 1], levels[y, x, 2]
            out[0, y, x] = table[0, red]
            out[1, y, x] = table[1, green]
            out[2, y, x] = table[2, blue]
