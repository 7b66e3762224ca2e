"""The small arithmetic of a batch's plan: random numbers, matrices, points and boxes.

A matrix is the six numbers of its first two rows. numpy would spend more on calls than on work.
"""

import math

import numpy as np
from numba import types

from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.stages import (
    HEIGHT,
    MODE,
    OPEN,
    STAGES,
    WIDTH,
    own_stages,
    region,
    steps,
)

# Rounding leaves this much of a box that only touches the frame.
SLIVER = 1e-3
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_TABLE = types.float64[:, ::1]
_POINTS, _FLAGS = types.float32[:, :, ::1], types.boolean[:, ::1]
_BOXES = types.float32[:, ::1]
Matrix = tuple[float, float, float, float, float, float]
Box = tuple[float, float, float, float]


@helper
def mix(state: np.uint64) -> np.uint64:
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


@kernel(_TABLE(types.uint64, types.Array(types.int64, 1, "C", readonly=True), *[types.int64] * 2))
def uniform(key: int, positions: np.ndarray, stream: int, count: int) -> np.ndarray:
    """`count` rows of numbers in [0, 1): SplitMix64, started from key, position and stream."""
    out = np.empty((count, len(positions)))
    for sample in range(len(positions)):
        state = mix(key + np.uint64(positions[sample] + 1) * GOLDEN)
        state = mix(state + np.uint64(stream + 1) * GOLDEN)
        for row in range(count):
            state += GOLDEN
            out[row, sample] = (mix(state) >> np.uint64(11)) * 2.0**-53
    return out


@helper
def product(m: np.ndarray | Matrix, n: Matrix) -> Matrix:
    return (
        m[0] * n[0] + m[1] * n[3],
        m[0] * n[1] + m[1] * n[4],
        m[0] * n[2] + m[1] * n[5] + m[2],
        m[3] * n[0] + m[4] * n[3],
        m[3] * n[1] + m[4] * n[4],
        m[3] * n[2] + m[4] * n[5] + m[5],
    )


@helper
def inverse(m: np.ndarray) -> Matrix:
    scale = 1 / (m[0] * m[4] - m[1] * m[3])
    a, b, d, e = m[4] * scale, -m[1] * scale, -m[3] * scale, m[0] * scale
    return a, b, -a * m[2] - b * m[5], d, e, -d * m[2] - e * m[5]


@helper
def around(m: np.ndarray | Matrix, box: Box) -> Box:
    """Return the box around the moved corners."""
    u, v = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    w, h = (box[2] - box[0]) / 2, (box[3] - box[1]) / 2
    x, y = m[0] * u + m[1] * v + m[2], m[3] * u + m[4] * v + m[5]
    w, h = abs(m[0]) * w + abs(m[1]) * h, abs(m[3]) * w + abs(m[4]) * h
    return x - w, y - h, x + w, y + h


@helper
def cut(box: Box, to: Box) -> Box:
    """Return what two boxes share. It is inverted if that is nothing."""
    return max(box[0], to[0]), max(box[1], to[1]), min(box[2], to[2]), min(box[3], to[3])


@helper
def as_box(own: np.ndarray) -> Box:
    return np.float64(own[0]), np.float64(own[1]), np.float64(own[2]), np.float64(own[3])


@kernel(types.void(_TABLE, _TABLE, types.boolean[::1]))
def follow(matrices: np.ndarray, moves: np.ndarray, active: np.ndarray) -> None:
    """Follow each active sample's matrix by its move."""
    for sample in range(len(matrices)):
        if active[sample]:
            m = matrices[sample]
            m[0], m[1], m[2], m[3], m[4], m[5] = product(
                moves[sample], (m[0], m[1], m[2], m[3], m[4], m[5])
            )


@kernel(STAGES(_TABLE, STAGES))
def to_stages(matrices: np.ndarray, fences: np.ndarray) -> np.ndarray:
    """Stages from fences, whose matrices lead from the original image to their frame.

    A fence that is open for a sample gives it no stage, as even an identity would round its
    coordinates. Its stages stand last, after rows of zeros: see `own_stages`.
    """
    stages = np.zeros(fences.shape)
    for sample in range(len(matrices)):
        stage = 0
        for fence in fences[sample]:
            stage += fence[MODE] == OPEN
        back = inverse(matrices[sample])
        for fence in fences[sample]:
            if fence[MODE] != OPEN:
                m = stages[sample, stage]
                m[0], m[1], m[2], m[3], m[4], m[5] = product(fence, back)
                m[WIDTH], m[HEIGHT], m[MODE] = fence[WIDTH], fence[HEIGHT], fence[MODE]
                back, stage = inverse(fence), stage + 1
    return stages


@kernel(_TABLE(STAGES, _TABLE, types.int64))
def needs(stages: np.ndarray, sizes: np.ndarray, support: int) -> np.ndarray:
    """What is read of each original, as the numbers of a `codecs.codec.Window`."""
    out = np.empty((len(stages), 7))
    for sample in range(len(stages)):
        row, own = out[sample], own_stages(stages[sample])
        width, height = int(sizes[0, sample]), int(sizes[1, sample])
        row[0], row[1], row[2], row[3] = region(own, width, height)
        row[4], row[5] = steps(own)
        row[6] = support
    return out


@kernel(_TABLE(_TABLE, _POINTS, _FLAGS))
def bounds(matrices: np.ndarray, points: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Rows of left, top, right and bottom around the labelled points, once they are moved."""
    out = np.empty((4, len(points)))
    for sample in range(len(points)):
        m = matrices[sample]
        left, top, right, bottom = math.inf, math.inf, -math.inf, -math.inf
        for point in range(points.shape[1]):
            if labelled[sample, point]:
                u, v = points[sample, point, 0] + 0.5, points[sample, point, 1] + 0.5
                x, y = m[0] * u + m[1] * v + m[2], m[3] * u + m[4] * v + m[5]
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
        out[0, sample], out[1, sample], out[2, sample], out[3, sample] = left, top, right, bottom
    return out


@helper
def _as_matrix(row: np.ndarray) -> Matrix:
    return row[0], row[1], row[2], row[3], row[4], row[5]


@helper
def _moved(m: Matrix, x: float, y: float) -> tuple[float, float]:
    """Take a landmark, which counts from a pixel's centre, to a place that counts from an edge."""
    u, v = x + 0.5, y + 0.5
    return m[0] * u + m[1] * v + m[2], m[3] * u + m[4] * v + m[5]


@kernel(
    types.void(_TABLE, STAGES, _TABLE, types.int64[::1], _POINTS, _FLAGS, _POINTS, _FLAGS, _FLAGS)
)
def move_landmarks(
    matrices: np.ndarray,
    fences: np.ndarray,
    sizes: np.ndarray,
    mirror: np.ndarray,
    points: np.ndarray,
    labelled: np.ndarray,
    out: np.ndarray,
    out_labelled: np.ndarray,
    out_visible: np.ndarray,
) -> None:
    for sample in range(len(points)):
        m, width, height = _as_matrix(matrices[sample]), sizes[0, sample], sizes[1, sample]
        mirrored = m[0] * m[4] < m[1] * m[3]
        for point in range(points.shape[1]):
            origin = np.uint64(mirror[point] if mirrored else point)
            known = out_labelled[sample, point] = labelled[sample, origin]
            x, y = _moved(m, points[sample, origin, 0], points[sample, origin, 1])
            out[sample, point, 0] = x - 0.5 if known else 0.0
            out[sample, point, 1] = y - 0.5 if known else 0.0
            out_visible[sample, point] = known & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
        for fence in fences[sample]:
            m, width, height = _as_matrix(fence), fence[WIDTH], fence[HEIGHT]
            for point in range(0 if fence[MODE] == OPEN else points.shape[1]):
                origin = np.uint64(mirror[point] if mirrored else point)
                x, y = _moved(m, points[sample, origin, 0], points[sample, origin, 1])
                out_visible[sample, point] &= (x >= 0) & (x <= width) & (y >= 0) & (y <= height)


@kernel(types.void(_TABLE, STAGES, _TABLE, _BOXES, _BOXES, types.float64[::1]))
def move_boxes(
    matrices: np.ndarray,
    fences: np.ndarray,
    sizes: np.ndarray,
    boxes: np.ndarray,
    out: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Take boxes from frame to frame, as torchvision does: around their corners, and then clamped.

    `shares` gets how much of each is left. One that has left a frame has no width or no height.
    """
    for at in range(len(boxes)):
        box, back, share = as_box(boxes[at]), (1.0, 0.0, 0.0, 0.0, 1.0, 0.0), 1.0
        for stage in range(fences.shape[1] - 1, -2, -1):
            m = fences[at, stage] if stage >= 0 else matrices[at]
            if stage >= 0 and m[MODE] == OPEN:
                continue
            right, bottom = (m[WIDTH], m[HEIGHT]) if stage >= 0 else (sizes[0, at], sizes[1, at])
            x1, y1, x2, y2 = around(product(m, back), box)
            area = (x2 - x1) * (y2 - y1)
            x1, y1 = min(max(x1, 0.0), right), min(max(y1, 0.0), bottom)
            x2, y2 = min(max(x2, x1), right), min(max(y2, y1), bottom)
            box, back = (x1, y1, x2, y2) if share else (x1, y1, x1, y1), inverse(m)
            share = share * (x2 - x1) * (y2 - y1) / area if min(x2 - x1, y2 - y1) > SLIVER else 0.0
        out[at, 0], out[at, 1], out[at, 2], out[at, 3] = box
        shares[at] = share


@kernel(types.void(_TABLE, types.float32[:, :, ::1]))
def to_affine(matrices: np.ndarray, out: np.ndarray) -> None:
    """The matrices between pixel centres, as landmarks count, in place of pixel edges."""
    for sample in range(len(matrices)):
        for row in range(2):
            a, b, c = matrices[sample, 3 * row : 3 * row + 3]
            out[sample, row, 0], out[sample, row, 1] = a, b
            out[sample, row, 2] = c + (a + b - 1) / 2
