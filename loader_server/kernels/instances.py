"""Instance masks: from COCO's run lengths to a bitmap, and from there through stages into bits."""

import numpy as np
from numba import types

from loader_server.kernels.compiler import allocating, helper, kernel
from loader_server.kernels.frames import around, cut, inverse
from loader_server.kernels.stages import (
    CUT,
    HEIGHT,
    MODE,
    OWN_STAGES,
    WIDTH,
    fence_all,
    is_upright,
    trace_points,
)

_RUNS, _BITS = types.int64[::1], types.uint8[:, ::1]
_FAR = 1e12


@kernel(_RUNS(types.Array(types.uint8, 1, "C", readonly=True)))
def runs_of(text: np.ndarray) -> np.ndarray:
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
def _painted(runs: np.ndarray, height: int) -> tuple[np.ndarray, int, int]:
    """Return the mask's rows within its box and an empty border, and that border's corner.

    Runs go down the columns, and every second one is set.
    """
    left, top, right, bottom, start = 1 << 40, height, 0, 0, 0
    for number, length in enumerate(runs):
        if number & 1 and length:
            first, last = start // height, (start + length - 1) // height
            left, right = min(left, first), last + 1
            top = min(top, start - first * height if first == last else 0)
            bottom = max(bottom, start + length - last * height if first == last else height)
        start += length
    left, top = min(left, right) - 1, min(top, bottom) - 1
    bitmap, start = np.zeros((bottom - top + 1, right - left + 1), np.uint8), 0
    for number, length in enumerate(runs):
        if number & 1 and length:
            for column in range(start // height, (start + length - 1) // height + 1):
                above = column * height
                bitmap[max(start - above, 0) - top, column - left] ^= 1
                bitmap[min(start + length - above, height) - top, column - left] ^= 1
        start += length
    for y in range(1, len(bitmap)):
        row, before = bitmap[y], bitmap[y - 1]
        for x in range(len(row)):
            row[x] ^= before[x]
    return bitmap, left, top


@helper
def _snap(points: np.ndarray, size: float) -> None:
    for at in range(len(points)):
        pixel = np.floor(points[at])
        points[at] = (size - 1 if pixel > size - 1 else pixel) + 0.5


@helper
def _trace(
    stages: np.ndarray, snaps: np.ndarray, upright: bool, us: np.ndarray, vs: np.ndarray
) -> None:
    for stage in range(len(stages)):
        m = stages[stage]
        if upright:
            for axis, points in enumerate((us, vs)):
                for at in range(len(points)):
                    points[at] = m[4 * axis] * points[at] + m[2 + 3 * axis]
                fence_all(points, m[WIDTH + axis], m[MODE])
        else:
            trace_points(m, us, vs)
        if snaps[stage]:
            _snap(us, m[WIDTH])
            _snap(vs, m[HEIGHT])


@helper
def _place(point: float, size: int, corner: int, length: int) -> int:
    """Return a coordinate's place in the bitmap. Whatever lies outside gets the empty border."""
    pixel = int(point if point >= 0 else -2.0)
    return min(max(min(pixel, size - 1) - corner, 0), length - 1)


@kernel(
    types.Tuple((_BITS, types.int64, types.int64))(
        _RUNS, types.int64, types.int64, OWN_STAGES, types.boolean[::1], types.int64, types.int64
    )
)
def draw(
    runs: np.ndarray,
    grid_width: int,
    grid_height: int,
    stages: np.ndarray,
    snaps: np.ndarray,
    width: int,
    height: int,
) -> tuple[np.ndarray, int, int]:
    """Return the bits of an output's part that may hold the mask, with its first byte and row.

    Each pixel takes the nearest one. Where `snaps` is set, a stage ends a pass, and so ends on the
    centre of a pixel.
    """
    bitmap, x0, y0 = _painted(runs, grid_height)
    rows, columns = bitmap.shape
    scale_x, scale_y = grid_width / stages[-1, WIDTH], grid_height / stages[-1, HEIGHT]
    box = x0 / scale_x, y0 / scale_y, (x0 + columns) / scale_x, (y0 + rows) / scale_y
    for stage in range(len(stages) - 1, -1, -1):
        m = stages[stage]
        box = cut(box, (0.0, 0.0, m[WIDTH], m[HEIGHT]))
        if box[0] > box[2] or box[1] > box[3]:
            return np.zeros((0, 0), np.uint8), 0, 0
        margin = _FAR if m[MODE] > CUT else 1.0
        box = around(
            inverse(m), (box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin)
        )
        box = box[0] - 1, box[1] - 1, box[2] + 1, box[3] + 1
    first, top = int(min(max(box[0], 0.0), width)) >> 3, int(min(max(box[1], 0.0), height))
    right, bottom = int(min(max(box[2], 0.0), width)), int(min(max(box[3], 0.0), height))
    bits = np.zeros((max(bottom - top, 0), max(((right + 7) >> 3) - first, 0)), np.uint8)
    count, upright = min(8 * bits.shape[1], width - 8 * first), is_upright(stages)
    places, flat = np.zeros(8 * bits.shape[1], np.uint32), bitmap.ravel()
    us, vs = np.empty(max(count, 0)), np.empty(len(bits) if upright else max(count, 0))
    for y in range(len(bits)):
        # Without a rotation, the axes are traced once, and the first row's columns serve all.
        if not (upright and y):
            for x in range(len(us)):
                us[x] = 8 * first + x + 0.5
            for at in range(len(vs)):
                vs[at] = top + (at if upright else y) + 0.5
            _trace(stages, snaps, upright, us, vs)
            for x in range(len(us)):
                places[x] = _place(us[x] * scale_x, grid_width, x0, columns)
            for x in range(0 if upright else len(us)):
                places[x] += _place(vs[x] * scale_y, grid_height, y0, rows) * columns
        start = _place(vs[y] * scale_y, grid_height, y0, rows) * columns if upright else 0
        source, out = flat[start:], bits[y]
        for byte in range(len(out)):
            value = 0
            for bit in range(8):
                value = value << 1 | source[places[np.uint64(8 * byte + bit)]]
            out[byte] = value
    return bits, first, top


@kernel(types.UniTuple(types.int64, 4)(_BITS))
def bounds(bits: np.ndarray) -> tuple[int, int, int, int]:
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
