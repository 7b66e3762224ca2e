"""Pixels in memory, the window of them that an output needs, and the frame that is resampled.

A filter must see nothing past a crop, and must see the fill of a padding.
"""

import math

import numpy as np

from loader_server.kernels.compiler import address_of, allocating, helper
from loader_server.kernels.emit import copy_bytes
from loader_server.kernels.frames import Box, Matrix, around, cut, product
from loader_server.kernels.records import SLACK
from loader_server.kernels.stages import CONSTANT, CUT, HEIGHT, MODE, WIDTH, region, steps

WholeBox = tuple[int, int, int, int]
_ROUNDING = 1e-3


@helper
def placement_of(source: np.void) -> Matrix:
    """Return the matrix from the original image into the source's pixels."""
    return source["scale_x"], 0.0, source["shift_x"], 0.0, source["scale_y"], source["shift_y"]


@helper
def spanning(stages: np.ndarray, width: int, height: int) -> Matrix:
    """Return the matrix from the original image into a grid of this size that spans it."""
    return width / stages[-1, WIDTH], 0.0, 0.0, 0.0, height / stages[-1, HEIGHT], 0.0


@helper
def describe_window(
    source: np.void, box: WholeBox, address: int, stride: int, out: np.void
) -> None:
    """Describe in `out` this box of the source, whose RGB rows start at `address`."""
    left, top, right, bottom = box
    out["address"], out["stride"], out["unit"] = address, stride, 0
    out["width"], out["height"] = right - left, bottom - top
    out["scale_x"], out["shift_x"] = source["scale_x"], source["shift_x"] - left
    out["scale_y"], out["shift_y"] = source["scale_y"], source["shift_y"] - top


@helper
def window(
    source: np.void, stages: np.ndarray, target: np.void, margin_x: float, margin_y: float
) -> WholeBox:
    """Return the box of the source's pixels that lie under the output, with these margins."""
    left, top, right, bottom = region(stages, target["width"], target["height"])
    width, height = float(source["width"]), float(source["height"])
    x = np.floor(min(max(left * source["scale_x"] + source["shift_x"] - margin_x, 0.0), width - 1))
    y = np.floor(min(max(top * source["scale_y"] + source["shift_y"] - margin_y, 0.0), height - 1))
    x2 = min(max(right * source["scale_x"] + source["shift_x"] + margin_x, x + 1), width)
    y2 = min(max(bottom * source["scale_y"] + source["shift_y"] + margin_y, y + 1), height)
    return int(x), int(y), math.ceil(x2), math.ceil(y2)


@helper
def read_window(source: np.void, stages: np.ndarray, target: np.void, support: int) -> WholeBox:
    """Return the `window` with all that a filter of this support reads around it."""
    step_x, step_y = steps(stages)
    across, down = max(step_x * source["scale_x"], 1.0), max(step_y * source["scale_y"], 1.0)
    return window(source, stages, target, support * (1.5 * across + 1), support * (1.5 * down + 1))


@helper
def resampled_stage(stages: np.ndarray) -> int:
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
    """Return the matrix from this stage's frame into a source, and two boxes in that source.

    The first is the frame, and the second is the part of it that shows the image, which may be
    empty. The later stages only crop, mirror and fill.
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


@allocating
def spaced(start: float, stop: float, step: float) -> np.ndarray:
    """Return the centres of pixels of this size, which cover the span. There is at least one."""
    centres = np.empty(max(math.ceil((stop - start) / step), 1))
    for number in range(len(centres)):
        centres[number] = start + (number + 0.5) * step
    return centres


@allocating
def framed(
    source: np.void, stages: np.ndarray, across: int, down: int, fill: int, out: np.void
) -> tuple[np.ndarray, np.ndarray]:
    """Describe the resampled frame in `out`. Return the stages into it, and its memory.

    A cropped frame is a view of the source. A padded one is a copy, with only the fill that the
    filter can reach: `across` and `down` pixels of it.
    """
    first = resampled_stage(stages)
    back, whole, image = extents(stages, first, placement_of(source))
    left, top = max(image[0], 0), max(image[1], 0)
    right, bottom = min(image[2], source["width"]), min(image[3], source["height"])
    is_empty = left >= right or top >= bottom
    if is_empty:  # Every point lies outside, so any one pixel will do.
        left, top, right, bottom = 0, 0, 1, 1
    start = source["address"] + top * source["stride"] + 3 * left
    if is_empty or whole == image:
        describe_window(source, (left, top, right, bottom), start, source["stride"], out)
        return stages, np.empty(0, np.uint8)

    x, y = max(left - across, whole[0]), max(top - down, whole[1])
    width, height = min(right + across, whole[2]) - x, min(bottom + down, whole[3]) - y
    stride = 3 * width
    pixels = np.empty(stride * (height + 1) + SLACK, np.uint8)
    for column in range(width):
        for channel in range(3):
            pixels[3 * column + channel] = fill >> 8 * channel & 255
    filled = address_of(pixels)
    for row in range(y, y + height):
        address = filled + (row - y + 1) * stride
        copy_bytes(address, filled, stride)
        if top <= row < bottom:
            inside = address + 3 * (left - x)
            copy_bytes(inside, start + (row - top) * source["stride"], 3 * (right - left))
    out["address"], out["stride"] = filled + stride, stride
    out["width"], out["height"] = width, height
    out["scale_x"], out["scale_y"], out["shift_x"], out["shift_y"] = 1.0, 1.0, 0.0, 0.0
    shortened = stages[: first + 2].copy()
    m = shortened[first + 1]
    m[0], m[1], m[2], m[3], m[4], m[5] = back[0], 0.0, back[2] - x, 0.0, back[4], back[5] - y
    m[WIDTH], m[HEIGHT], m[MODE] = width, height, CONSTANT
    return shortened, pixels
