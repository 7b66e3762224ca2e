"""The way from an output's pixels back to the original image.

Coordinates here lie on pixel edges: pixel i spans i to i + 1. Each of a sample's stages is a matrix
into an earlier frame (6 numbers), that frame's width and height, and what lies outside it. The
last frame is the image itself.
"""

import math

import numpy as np

from loader_server.kernels.code import ArrayValue, Code, routine
from loader_server.kernels.compiler import allocating, helper
from loader_server.kernels.vector import I8, Value, Variable, total

WIDTH, HEIGHT, MODE = 6, 7, 8
# What lies outside a frame. `CUT` fills as `CONSTANT` does, and marks the frame that is resampled.
OPEN, CONSTANT, CUT, EDGE, REFLECT, SYMMETRIC = range(6)
# A vector of coordinates for x under the key 0, for y under 1, or for both.
Coordinates = dict[int, Value]


@allocating
def used_stages(stages: np.ndarray) -> np.ndarray:
    """Return one sample's stages, without the rows that are there for others in its batch."""
    first = 0
    while stages[first, MODE] == OPEN:
        first += 1
    return stages[first:]


def _folded(point: Value, size: Value, mode: Value) -> Value:
    """Return the coordinate within a frame whose pixel is repeated at one outside it."""
    margin = mode.equals(REFLECT).choose(size.like(0.5), 0.0)
    span = (size - margin * 2).at_least(1e-3)
    turned = point - margin
    turned = turned - (turned / (span * 2)).floor() * (span * 2)
    mirrored = point.like(span) - (turned - span).abs() + margin
    return mode.equals(EDGE).choose(point.within(0.5, size - 0.5), mirrored)


def trace(
    code: Code, stages: ArrayValue, start: Coordinates, snaps: Value | None = None
) -> Coordinates:
    """Lead points through stages of their own float type. A point that meets a fill becomes NaN.

    One axis can be traced alone if no stage rotates. `snaps` is 0, or the address of a flag for
    each stage that ends on the centre of a pixel.
    """
    model = next(iter(start.values()))
    points, size = {axis: Variable(start[axis]) for axis in start}, model.size // model.lanes
    with code.loop(stages.rows) as stage:
        m = [code.load(stages.address + (stage * 9 + n) * size, model.kind) for n in range(9)]
        terms = {a: [points[b].get() * m[3 * a + b] for b in points] for a in points}
        moved = {a: total(terms[a]) + m[3 * a + 2] for a in points}
        low = (m[MODE] > OPEN).choose(m[MODE].like(0.0), -math.inf)
        outside = {a: (moved[a] < low) | (moved[a] > m[WIDTH + a]) for a in points}
        for a, point in points.items():
            point.set(outside[a].choose(math.nan, moved[a]))
        with code.when(m[MODE] > CUT):
            for a, point in points.items():
                point.set(outside[a].choose(_folded(moved[a], m[WIDTH + a], m[MODE]), moved[a]))
        if snaps is not None:
            with code.when(snaps > 0), code.when(code.load(snaps + stage, I8) > 0):
                for a, point in points.items():
                    pixel, last = point.get().floor(), m[WIDTH + a] - 1
                    point.set((pixel > last).choose(last, pixel) + 0.5)
    return {axis: point.get() for axis, point in points.items()}


@routine
def _trace_axis(code: Code, out: Value, stages: ArrayValue, request: list, placement: list) -> None:
    (axis, count), (scale, shift) = request, placement
    for number in (0, 1):
        with code.when(axis.equals(number)), code.loop(count, code.lanes) as first:
            points = trace(code, stages, {number: code.centres(first, code.lanes)})
            code.store(out + first * 8, points[number] * scale + shift)


@allocating
def trace_axis(stages: np.ndarray, axis: int, scale: float, shift: float, count: int) -> np.ndarray:
    """Return where so many columns or rows of an upright output lie in a source. NaN means fill."""
    out = np.empty(count + 16)
    _trace_axis(out, stages, (axis, count), (scale, shift))
    return out[:count]


@helper
def is_upright(stages: np.ndarray) -> bool:
    for stage in range(len(stages)):  # noqa: SIM110
        if stages[stage, 1] != 0 or stages[stage, 3] != 0:
            return False
    return True


@helper
def steps(stages: np.ndarray) -> tuple[float, float]:
    """Return how many of the original's pixels an output pixel spans, along each of its axes."""
    a, b, d, e = 1.0, 0.0, 0.0, 1.0
    for stage in range(len(stages)):
        m = stages[stage]
        a, d = m[0] * a + m[1] * d, m[3] * a + m[4] * d
        b, e = m[0] * b + m[1] * e, m[3] * b + m[4] * e
    return math.sqrt(a * a + b * b), math.sqrt(d * d + e * e)


@helper
def _fenced_range(low: float, high: float, size: float, mode: float) -> tuple[float, float]:
    if mode >= REFLECT:
        low, high = min(low, 2 * size - 1 - high), max(high, 1 - low)
    return min(max(low, 0.0), size - 0.5), max(min(high, size), 0.5)


@helper
def region(stages: np.ndarray, width: int, height: int) -> tuple[float, float, float, float]:
    """Return a box in the original image that holds every point that the output samples."""
    left, top, right, bottom = 0.0, 0.0, float(width), float(height)
    for stage in range(len(stages)):
        m = stages[stage]
        x, y, w, h = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
        x, y = m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]
        w, h = abs(m[0]) * w + abs(m[1]) * h, abs(m[3]) * w + abs(m[4]) * h
        left, right = _fenced_range(x - w, x + w, m[WIDTH], m[MODE])
        top, bottom = _fenced_range(y - h, y + h, m[HEIGHT], m[MODE])
    return left, top, right, bottom
