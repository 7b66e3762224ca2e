"""The pixels that a mosaic's layers cover, and SSD's search for a crop among boxes."""

import math

import numpy as np

from loader_server.kernels.arrays import BatchStages, Floats, IntRows, Ints, Rows, Singles
from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.frames import Box, around, as_box, cut, inverse, product, random_float
from loader_server.kernels.stages import CUT, HEIGHT, MODE, OPEN, WIDTH

# torchvision draws overlaps until one is met, which may be never.
_MOST_OVERLAPS = 100


@kernel
def covered(matrices: Rows, fences: BatchStages, limits: IntRows) -> np.ndarray:
    """Return for each layer the box of whole pixels, within its `limits`, that it may draw."""
    out = limits.copy()
    for layer in range(len(matrices)):
        box = as_box(limits[layer])
        for fence in fences[layer]:
            if fence[MODE] > CUT:  # It repeats its pixels anywhere.
                break
            if fence[MODE] != OPEN:
                frame = 0.0, 0.0, fence[WIDTH], fence[HEIGHT]
                box = cut(box, around(product(matrices[layer], inverse(fence)), frame))
        for axis in range(2):
            low, high = float(limits[layer, axis]), float(limits[layer, axis + 2])
            first = math.ceil(min(box[axis], high) - 0.5 - 1e-6)
            out[layer, axis] = first
            out[layer, axis + 2] = max(math.floor(max(box[axis + 2], low) + 0.5 + 1e-6), first)
    return out


@helper
def _best_overlap(boxes: np.ndarray, first: int, stop: int, window: Box) -> float:
    """Return the window's largest IoU with a box whose centre it holds, or -1 if it holds none."""
    best, area = -1.0, (window[2] - window[0]) * (window[3] - window[1])
    for row in range(first, stop):
        box = as_box(boxes[row])
        x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        if window[0] < x < window[2] and window[1] < y < window[3]:
            left, top, right, bottom = cut(box, window)
            shared = (right - left) * (bottom - top)
            best = max(best, shared / (area + (box[2] - box[0]) * (box[3] - box[1]) - shared))
    return best


@kernel
def iou_windows(
    sizes: Rows,
    boxes: Singles,
    starts: Ints,
    seeds: Floats,
    bounds: Floats,
    overlaps: Floats,
    trials: int,
) -> np.ndarray:
    """Return rows of left, top, width and height, which are 0 for a sample that stays whole.

    A sample's boxes run from its start to the next. `bounds` are the scales and aspect ratios.
    """
    out = np.zeros((4, len(seeds)))
    for sample in range(len(seeds)):
        seed, first, stop = np.uint64(seeds[sample] * 2.0**53), starts[sample], starts[sample + 1]
        width, height, least = sizes[0, sample], sizes[1, sample], 0.0
        for trial in range(_MOST_OVERLAPS * trials if first < stop else 0):
            if trial % trials == 0:
                least = overlaps[int(random_float(seed, 5 * trial) * len(overlaps))]
                if least >= 1:
                    break
            reach = bounds[1] - bounds[0]
            w = np.floor(width * (bounds[0] + reach * random_float(seed, 5 * trial + 1)))
            h = np.floor(height * (bounds[0] + reach * random_float(seed, 5 * trial + 2)))
            if w == 0 or h == 0 or not bounds[2] <= w / h <= bounds[3]:
                continue
            x = np.floor((width - w) * random_float(seed, 5 * trial + 3))
            y = np.floor((height - h) * random_float(seed, 5 * trial + 4))
            if _best_overlap(boxes, first, stop, (x, y, x + w, y + h)) >= least:
                out[0, sample], out[1, sample], out[2, sample], out[3, sample] = x, y, w, h
                break
    return out
