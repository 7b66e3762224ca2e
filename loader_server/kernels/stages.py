"""The way from an output's pixels back to the original image.

Coordinates here lie on pixel edges: pixel i spans i to i + 1. Each of a sample's stages is a matrix
into an earlier frame (6 numbers), that frame's width and height, and what lies outside it. The
last frame is the image itself.
"""

import math

import numpy as np
from numba import types

from loader_server.kernels.compiler import allocating, helper

WIDTH, HEIGHT, MODE = 6, 7, 8
# What lies outside a frame. `CUT` fills as `CONSTANT` does, and marks the frame that is resampled.
OPEN, CONSTANT, CUT, EDGE, REFLECT, SYMMETRIC = range(6)
STAGES, OWN_STAGES = types.float64[:, :, ::1], types.float64[:, ::1]


@allocating
def own_stages(stages: np.ndarray) -> np.ndarray:
    """One sample's stages, without the rows that are there for others in its batch."""
    first = 0
    while stages[first, MODE] == OPEN:
        first += 1
    return stages[first:]


@helper
def fenced(point: float, size: float, mode: float) -> float:
    """`points.fence` for one coordinate."""
    if not (point < 0 or point > size):
        return point
    if mode <= CUT:
        return math.nan
    if mode == EDGE:
        return min(max(point, 0.5), size - 0.5)
    margin = 0.5 if mode == REFLECT else 0.0
    span = max(size - 2 * margin, 1e-3)
    turned = point - margin
    return span - abs(turned - np.floor(turned / (2 * span)) * (2 * span) - span) + margin


@helper
def fence_all(points: np.ndarray, size: float, mode: float) -> None:
    if mode <= CUT:  # The usual mode gets a loop of its own, which the compiler vectorises.
        for at in range(len(points)):
            points[at] = math.nan if (points[at] < 0) | (points[at] > size) else points[at]
    else:
        for at in range(len(points)):
            points[at] = fenced(points[at], size, mode)


@helper
def trace_points(stage: np.ndarray, us: np.ndarray, vs: np.ndarray) -> None:
    """Lead points through one stage, in place."""
    a, b, c, d, e, f = stage[0], stage[1], stage[2], stage[3], stage[4], stage[5]
    for at in range(len(us)):
        us[at], vs[at] = a * us[at] + b * vs[at] + c, d * us[at] + e * vs[at] + f
    fence_all(us, stage[WIDTH], stage[MODE])
    fence_all(vs, stage[HEIGHT], stage[MODE])


@helper
def is_upright(stages: np.ndarray) -> bool:
    for stage in range(len(stages)):  # noqa: SIM110
        if stages[stage, 1] != 0 or stages[stage, 3] != 0:
            return False
    return True


@helper
def steps(stages: np.ndarray) -> tuple[float, float]:
    """How many of the original's pixels an output pixel spans, along the original's two axes."""
    a, b, d, e = 1.0, 0.0, 0.0, 1.0
    for stage in range(len(stages)):
        m = stages[stage]
        a, b, d, e = (
            m[0] * a + m[1] * d,
            m[0] * b + m[1] * e,
            m[3] * a + m[4] * d,
            m[3] * b + m[4] * e,
        )
    return math.sqrt(a * a + b * b), math.sqrt(d * d + e * e)


@helper
def _fenced_range(low: float, high: float, size: float, mode: float) -> tuple[float, float]:
    if mode >= REFLECT:
        low, high = min(low, 2 * size - 1 - high), max(high, 1 - low)
    return min(max(low, 0.0), size - 0.5), max(min(high, size), 0.5)


@helper
def region(stages: np.ndarray, width: int, height: int) -> tuple[float, float, float, float]:
    """A box in the original image that holds every point that the output samples."""
    left, top, right, bottom = 0.0, 0.0, float(width), float(height)
    for stage in range(len(stages)):
        m = stages[stage]
        x, y, w, h = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
        x, y = m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]
        w, h = abs(m[0]) * w + abs(m[1]) * h, abs(m[3]) * w + abs(m[4]) * h
        left, right = _fenced_range(x - w, x + w, m[WIDTH], m[MODE])
        top, bottom = _fenced_range(y - h, y + h, m[HEIGHT], m[MODE])
    return left, top, right, bottom


@helper
def trace_axis(stages: np.ndarray, axis: int, scale: float, shift: float, out: np.ndarray) -> None:
    """Where each output column or row lies in the source, without rotation. NaN means fill."""
    for at in range(len(out)):
        out[at] = at + 0.5
    for stage in range(len(stages)):
        m = stages[stage]
        for at in range(len(out)):
            out[at] = fenced(m[4 * axis] * out[at] + m[3 * axis + 2], m[WIDTH + axis], m[MODE])
    for at in range(len(out)):
        out[at] = out[at] * scale + shift
