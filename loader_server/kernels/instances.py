"""Instance masks: from COCO's run lengths to a bitmap, and from there through stages into bits."""

from typing import Annotated

import numpy as np
from numba import types

from loader_server.kernels.arrays import Bools, Ints, Stages, StoredBytes
from loader_server.kernels.compiler import address_of, allocating, helper, kernel
from loader_server.kernels.frames import Box, Matrix, around, cut, inverse
from loader_server.kernels.planes import draw_nearest, room_for
from loader_server.kernels.sources import spanning
from loader_server.kernels.stages import CUT, HEIGHT, MODE, WIDTH, is_upright

_FAR = 1e12
_NOWHERE = np.inf, np.inf, -np.inf, -np.inf
# A product with this gathers the lowest bits of eight bytes in its top byte, the first on top.
_PACKING = np.uint64(0x8040201008040201)


@kernel
def runs_of(text: StoredBytes) -> np.ndarray:
    """Return the lengths that COCO's compressed text holds, or a lone -1 if it is malformed.

    A length is groups of five bits, each with a flag for a further one. From the fourth on, it is
    the difference from the one before the last.
    """
    runs, count, value, shift = np.empty(len(text) + 1, np.int64), 0, 0, 0
    for letter in text:
        code = int(letter) - 48
        if not 0 <= code < 64 or shift > 35:
            shift = 1
            break
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code >> 4 & 1) << shift
            runs[count] = value + (runs[count - 2] if count > 2 else 0)
            count, value, shift = count + 1, 0, 0
    if shift:
        runs[0], count = -1, 1
    return runs[:count]


@allocating
def _strokes(runs: np.ndarray, height: int) -> np.ndarray:
    """Return the column, the top and the bottom of each vertical stroke of the mask.

    Runs go down the columns, and every second one is set.
    """
    strokes, count, start = np.empty((len(runs) + runs.sum() // height, 3), np.int64), 0, 0
    for number, length in enumerate(runs):
        if number & 1 and length:
            for column in range(start // height, (start + length - 1) // height + 1):
                top = start - column * height
                strokes[count] = column, max(top, 0), min(top + length, height)
                count += 1
        start += length
    return strokes[:count]


@helper
def _seen(box: Box, stages: np.ndarray, grid: Matrix) -> Box:
    """Return a box of the output that holds all that it shows of this box of the mask's grid."""
    box = box[0] / grid[0], box[1] / grid[4], box[2] / grid[0], box[3] / grid[4]
    for stage in range(len(stages) - 1, -1, -1):
        m, margin = stages[stage], _FAR if stages[stage, MODE] > CUT else 1.0
        left, top, right, bottom = cut(box, (0.0, 0.0, m[WIDTH], m[HEIGHT]))
        if left > right or top > bottom:
            return _NOWHERE
        box = around(inverse(m), (left - margin, top - margin, right + margin, bottom + margin))
        box = box[0] - 1, box[1] - 1, box[2] + 1, box[3] + 1
    return box


@allocating
def _painted(strokes: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return the mask's pixels within its box and an empty border, and that border's corner."""
    left, top = strokes[0, 0] - 1, strokes[:, 1].min() - 1
    bitmap = np.zeros((strokes[:, 2].max() - top + 1, strokes[-1, 0] - left + 2), np.uint8)
    for column, first, stop in strokes:
        bitmap[first - top, column - left] ^= 1
        bitmap[stop - top, column - left] ^= 1
    for y in range(1, len(bitmap)):
        row, before = bitmap[y], bitmap[y - 1]
        for x in range(len(row)):
            row[x] ^= before[x]
    return bitmap, left, top


@kernel
def draw(
    runs: Ints, grid_w: int, grid_h: int, stages: Stages, snaps: Bools, width: int, height: int
) -> tuple[np.ndarray, int, int]:
    """Return the bits of an output's part that may hold the mask, with its first byte and row.

    Each pixel takes the nearest one. A stage whose flag in `snaps` is set ends a pass, and so ends
    on the centre of a pixel.
    """
    strokes, grid = _strokes(runs, grid_h), spanning(stages, grid_w, grid_h)
    if not len(strokes):
        return np.zeros((0, 0), np.uint8), 0, 0
    bitmap, x0, y0 = _painted(strokes)
    rows, columns = bitmap.shape
    box = _seen((x0, y0, x0 + columns, y0 + rows), stages, grid)
    if not is_upright(stages) and 64 * len(strokes) < bitmap.size:
        # The box around the rotated strokes has about half the area of the rotated box.
        box = _NOWHERE
        for column, first, stop in strokes:
            left, top, right, bottom = _seen((column, first, column + 1, stop), stages, grid)
            box = min(box[0], left), min(box[1], top), max(box[2], right), max(box[3], bottom)
    byte, row = int(min(max(box[0], 0.0), width)) >> 3, int(min(max(box[1], 0.0), height))
    x2, y2 = int(min(max(box[2], 0.0), width)), int(min(max(box[3], 0.0), height))
    bits = np.empty((max(y2 - row, 0), max(((x2 + 7) >> 3) - byte, 0)), np.uint8)
    pixels = np.empty((len(bits), 8 * bits.shape[1]), np.uint8)
    across = grid[0], x0, min(x0 + columns, grid_w) - 1, 1
    down = grid[4], y0, min(y0 + rows, grid_h) - 1, columns
    route = stages, address_of(snaps), across, down, 8 * byte, row
    draw_nearest(bitmap.ravel(), route, room_for(pixels), pixels, 0, 0)
    pixels[:, width - 8 * byte :] = 0
    words, packed = pixels.ravel().view(np.uint64), bits.ravel()
    for word in range(len(packed)):
        packed[word] = words[word] * _PACKING >> np.uint64(56)
    return bits, byte, row


@kernel
def bounds(bits: Annotated[np.ndarray, types.uint8[:, ::1]]) -> tuple[int, int, int, int]:
    """Return the box around the set bits, or zeros."""
    merged, top, bottom = np.zeros(bits.shape[1], np.uint8), 0, 0
    for y in range(len(bits)):
        row, seen = bits[y], np.uint8(0)
        for byte in range(len(row)):
            merged[byte] |= row[byte]
            seen |= row[byte]
        if seen:
            top, bottom = top if bottom else y, y + 1
    left, right = 0, 0
    for x in range(8 * len(merged)):
        if merged[x >> 3] >> (7 - (x & 7)) & 1:
            left, right = left if right else x, x + 1
    return left, top, right, bottom
