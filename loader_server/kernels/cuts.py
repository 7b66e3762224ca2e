"""Give a filter the frame that it resamples: nothing past a crop, and the fill of a padding."""

import math

import numpy as np

from loader_server.kernels.compiler import allocating, helper
from loader_server.kernels.emit import copy_bytes
from loader_server.kernels.frames import Box, Matrix, around, cut, product
from loader_server.kernels.records import SLACK
from loader_server.kernels.stages import CONSTANT, CUT, HEIGHT, MODE, WIDTH

_ROUNDING = 1e-3
WholeBox = tuple[int, int, int, int]


@helper
def place_of(stages: np.ndarray) -> int:
    """Return the stage whose frame is resampled, or -1 if that frame is the source's own."""
    for stage in range(len(stages)):
        if stages[stage, MODE] == CUT:
            return stage
    return -1


@helper
def _whole_pixels(box: Box) -> WholeBox:
    left, top = math.floor(box[0] + _ROUNDING), math.floor(box[1] + _ROUNDING)
    return left, top, math.ceil(box[2] - _ROUNDING), math.ceil(box[3] - _ROUNDING)


@helper
def extents(stages: np.ndarray, first: int, placement: Matrix) -> tuple[Matrix, WholeBox, WholeBox]:
    """Return the matrix from this stage's frame into a source, the frame there, and its image.

    The later stages only crop, mirror and fill. Where they leave no image, that box is empty.
    """
    frame = seen = 0.0, 0.0, stages[first, WIDTH], stages[first, HEIGHT]
    back, is_empty = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0), False
    for stage in range(first + 1, len(stages)):
        m = stages[stage]
        back = product(m, back)
        seen = cut(around(m, seen), (0.0, 0.0, m[WIDTH], m[HEIGHT]))
        is_empty |= seen[0] >= seen[2] or seen[1] >= seen[3]
    back = product(placement, back)
    image = (0, 0, 0, 0) if is_empty else _whole_pixels(around(placement, seen))
    return back, _whole_pixels(around(back, frame)), image


@helper
def smoothing(shrink: float, size: int, pieces: np.ndarray) -> tuple[float, float]:
    """Return the step between a smoothed copy's pixels along one axis, and their filter's reach."""
    shrink = min(shrink, size)
    if pieces.shape[1] > 1:
        return max(shrink, 1.0), max(shrink, 1.0)
    # With the samples' own triangle, it is as wide as one triangle of the whole shrink.
    step = max(shrink / 2, 1.0)
    return step, math.sqrt(max(shrink * shrink - step * step, 1.0))


@allocating
def framed(
    source: np.void, stages: np.ndarray, across: int, down: int, fill: int, out: np.void
) -> tuple[np.ndarray, np.ndarray]:
    """Describe the resampled frame in `out`. Return the stages into it, and its memory.

    A cropped frame is a view of the source. A padded one is a copy, with only as much fill as the
    filter can tell: `across` and `down`.
    """
    first = place_of(stages)
    placement = source["scale_x"], 0.0, source["shift_x"], 0.0, source["scale_y"], source["shift_y"]
    back, whole, image = extents(stages, first, placement)
    left, top = max(image[0], 0), max(image[1], 0)
    right, bottom = min(image[2], source["width"]), min(image[3], source["height"])
    is_empty = left >= right or top >= bottom
    if is_empty:  # Every point lies outside, so any one pixel will do.
        left, top, right, bottom = 0, 0, 1, 1
    start = source["address"] + top * source["stride"] + 3 * left
    if is_empty or whole == image:
        out["address"], out["stride"] = start, source["stride"]
        out["width"], out["height"] = right - left, bottom - top
        out["scale_x"], out["shift_x"] = source["scale_x"], source["shift_x"] - left
        out["scale_y"], out["shift_y"] = source["scale_y"], source["shift_y"] - top
        return stages, np.empty(0, np.uint8)

    x, y = max(left - across, whole[0]), max(top - down, whole[1])
    width, height = min(right + across, whole[2]) - x, min(bottom + down, whole[3]) - y
    stride = 3 * width
    pixels = np.empty(stride * (height + 1) + SLACK, np.uint8)
    for at in range(width):
        for channel in range(3):
            pixels[3 * at + channel] = fill >> 8 * channel & 255
    filled = np.int64(pixels.ctypes.data)
    before, length = 3 * (left - x), 3 * (right - left)
    for row in range(y, y + height):
        address = filled + (row - y + 1) * stride
        if top <= row < bottom:
            copy_bytes(address, filled, before)
            copy_bytes(address + before, start + (row - top) * source["stride"], length)
            copy_bytes(address + before + length, filled, stride - before - length)
        else:
            copy_bytes(address, filled, stride)
    out["address"], out["stride"] = filled + stride, stride
    out["width"], out["height"] = width, height
    out["scale_x"], out["scale_y"], out["shift_x"], out["shift_y"] = 1.0, 1.0, 0.0, 0.0
    own = stages[: first + 2].copy()
    m = own[first + 1]
    m[0], m[1], m[2], m[3], m[4], m[5] = back[0], 0.0, back[2] - x, 0.0, back[4], back[5] - y
    m[WIDTH], m[HEIGHT], m[MODE] = width, height, CONSTANT
    return own, pixels
