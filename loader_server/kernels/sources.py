"""Pixels in memory, and the window of them that an output needs."""

from __future__ import annotations

import math

import numpy as np
from numba import from_dtype, types

from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import helper
from loader_server.kernels.records import SOURCE
from loader_server.kernels.stages import region, steps
from loader_server.kernels.vector import Value

SOURCE_TYPE = from_dtype(SOURCE)
# Runs of bytes to ask for while drawing: the address, the stride, the length, and how many of them
# for each row of the output, in 65,536ths.
Ahead = tuple[int, int, int, int]
AHEAD = types.UniTuple(types.int64, 4)


@helper
def window(
    source: np.void, stages: np.ndarray, target: np.void, margin_x: float, margin_y: float
) -> tuple[int, int, int, int]:
    """The source's pixels under the output: left, top, right and bottom."""
    left, top, right, bottom = region(stages, target["width"], target["height"])
    width, height = float(source["width"]), float(source["height"])
    x = np.floor(min(max(left * source["scale_x"] + source["shift_x"] - margin_x, 0.0), width - 1))
    y = np.floor(min(max(top * source["scale_y"] + source["shift_y"] - margin_y, 0.0), height - 1))
    x2 = min(max(right * source["scale_x"] + source["shift_x"] + margin_x, x + 1), width)
    y2 = min(max(bottom * source["scale_y"] + source["shift_y"] + margin_y, y + 1), height)
    return int(x), int(y), math.ceil(x2), math.ceil(y2)


@helper
def read_window(
    source: np.void, stages: np.ndarray, target: np.void, support: int
) -> tuple[int, int, int, int]:
    """Return the `window` with all that a filter of this support reads around it."""
    step_x, step_y = steps(stages)
    across, down = max(step_x * source["scale_x"], 1.0), max(step_y * source["scale_y"], 1.0)
    return window(source, stages, target, support * (1.5 * across + 1), support * (1.5 * down + 1))


@routine
def fetch(code: Code, y: Value, address: Value, stride: Value, length: Value, rate: Value) -> None:
    """Ask for this row's share of an `Ahead`, so that it is cached in time."""
    first = y * rate >> 16
    with code.loop(((y + 1) * rate >> 16) - first) as run, code.loop(length, 64) as at:
        code.prefetch(address + (first + run) * stride + at)
