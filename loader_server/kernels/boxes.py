"""The pixels that a mosaic's layers cover, and SSD's search for a crop among boxes."""

import math

import numpy as np
from numba import types

from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.frames import (
    GOLDEN,
    Box,
    around,
    as_box,
    cut,
    inverse,
    mix,
    product,
)
from loader_server.kernels.stages import CUT, HEIGHT, MODE, OPEN, STAGES, WIDTH

_TABLE, _NUMBERS = types.float64[:, ::1], types.int64[::1]
_BOXES = types.float32[:, ::1]
# torchvision draws overlaps until one is met, which may be never.
_MOST_OVERLAPS = 100


@kernel(types.int64[:, ::1](_TABLE, STAGES, types.int64[:, ::1]))
def covered(matrices: np.ndarray, fences: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each layer, the pixels within its `limits` that it may draw: left, top, right, bottom."""
    out = limits.copy()
    for at in range(len(matrices)):
        box = float(out[at, 0]), float(out[at, 1]), float(out[at, 2]), float(out[at, 3])
        for fence in fences[at]:
            if fence[MODE] > CUT:  # It repeats its pixels anywhere.
                break
            if fence[MODE] != OPEN:
                frame = 0.0, 0.0, fence[WIDTH], fence[HEIGHT]
                box = cut(box, around(product(matrices[at], inverse(fence)), frame))
        for axis in range(2):
            low, high = float(limits[at, axis]), float(limits[at, axis + 2])
            first = math.ceil(min(box[axis], high) - 0.5 - 1e-6)
            out[at, axis] = first
            out[at, axis + 2] = max(math.floor(max(box[axis + 2], low) + 0.5 + 1e-6), first)
    return out


@helper
def _draw(seed: np.uint64, number: int) -> float:
    return (mix(seed + np.uint64(number + 1) * GOLDEN) >> np.uint64(11)) * 2.0**-53


@helper
def _best_overlap(boxes: np.ndarray, first: int, stop: int, window: Box) -> float:
    """Among the boxes whose centres lie in the window, or -1."""
    best, area = -1.0, (window[2] - window[0]) * (window[3] - window[1])
    for at in range(first, stop):
        box = as_box(boxes[at])
        x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        if window[0] < x < window[2] and window[1] < y < window[3]:
            left, top, right, bottom = cut(box, window)
            shared = (right - left) * (bottom - top)
            best = max(best, shared / (area + (box[2] - box[0]) * (box[3] - box[1]) - shared))
    return best


@kernel(_TABLE(_TABLE, _BOXES, _NUMBERS, *[types.float64[::1]] * 3, types.int64))
def iou_windows(
    sizes: np.ndarray,
    boxes: np.ndarray,
    starts: np.ndarray,
    seeds: np.ndarray,
    bounds: np.ndarray,
    overlaps: np.ndarray,
    trials: int,
) -> np.ndarray:
    """Rows of left, top, width and height, which are 0 for a sample that stays whole.

    A sample's boxes run from its start to the next. `bounds` are the scales and aspect ratios.
    """
    out = np.zeros((4, len(seeds)))
    for sample in range(len(seeds)):
        seed, first, stop = np.uint64(seeds[sample] * 2.0**53), starts[sample], starts[sample + 1]
        width, height, least = sizes[0, sample], sizes[1, sample], 0.0
        for trial in range(_MOST_OVERLAPS * trials if first < stop else 0):
            if trial % trials == 0:
                least = overlaps[int(_draw(seed, 5 * trial) * len(overlaps))]
                if least >= 1:
                    break
            reach = bounds[1] - bounds[0]
            w = np.floor(width * (bounds[0] + reach * _draw(seed, 5 * trial + 1)))
            h = np.floor(height * (bounds[0] + reach * _draw(seed, 5 * trial + 2)))
            if w == 0 or h == 0 or not bounds[2] <= w / h <= bounds[3]:
                continue
            x = np.floor((width - w) * _draw(seed, 5 * trial + 3))
            y = np.floor((height - h) * _draw(seed, 5 * trial + 4))
            if _best_overlap(boxes, first, stop, (x, y, x + w, y + h)) >= least:
                out[0, sample], out[1, sample], out[2, sample], out[3, sample] = x, y, w, h
                break
    return out
