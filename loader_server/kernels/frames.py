"""The small arithmetic of a batch's plan: random numbers, matrices, points and boxes.

numpy would spend more on its calls than on this work.
"""

import math
from typing import Annotated

import numpy as np
from numba import types

from loader_server.kernels.arrays import BatchStages, Bools, Floats, Ints, Planes, Rows, Singles
from loader_server.kernels.compiler import helper, kernel
from loader_server.kernels.stages import HEIGHT, MODE, OPEN, WIDTH, region, steps, used_stages

# Rounding leaves this much of a box that only touches the frame.
SLIVER = 1e-3
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# A matrix is the six numbers of its first two rows.
Matrix = tuple[float, float, float, float, float, float]
Box = tuple[float, float, float, float]
_Flags = Annotated[np.ndarray, types.boolean[:, ::1]]
_Positions = Annotated[np.ndarray, types.Array(types.int64, 1, "C", readonly=True)]


@helper
def _split_mix(seed: np.uint64, number: int) -> np.uint64:
    """Return this number, from 0, of the SplitMix64 generator that starts at `seed`."""
    state = seed + np.uint64(number + 1) * _GOLDEN
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


@helper
def random_float(seed: np.uint64, number: int) -> float:
    return (_split_mix(seed, number) >> np.uint64(11)) * 2.0**-53


@kernel
def uniform(
    key: Annotated[int, types.uint64], positions: _Positions, stream: int, count: int
) -> np.ndarray:
    """Return `count` rows of numbers in [0, 1), which depend only on key, position and stream."""
    out = np.empty((count, len(positions)))
    for sample in range(len(positions)):
        seed = _split_mix(_split_mix(np.uint64(key), positions[sample]), stream)
        for row in range(count):
            out[row, sample] = random_float(seed, row)
    return out


@helper
def as_matrix(row: np.ndarray) -> Matrix:
    return row[0], row[1], row[2], row[3], row[4], row[5]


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
def as_box(row: np.ndarray) -> Box:
    return np.float64(row[0]), np.float64(row[1]), np.float64(row[2]), np.float64(row[3])


@kernel
def follow(matrices: Rows, moves: Rows, active: Bools) -> None:
    """Follow each active sample's matrix by its move."""
    for sample in range(len(matrices)):
        if active[sample]:
            m = matrices[sample]
            m[0], m[1], m[2], m[3], m[4], m[5] = product(moves[sample], as_matrix(m))


@kernel
def to_stages(matrices: Rows, fences: BatchStages) -> np.ndarray:
    """Return the stages for fences, whose matrices lead from the original image to their frame.

    A fence that is open for a sample gives it no stage, as even an identity would round its
    coordinates. Its stages stand last, after rows of zeros: see `used_stages`.
    """
    stages = np.zeros(fences.shape)
    for sample in range(len(matrices)):
        stage, back = 0, inverse(matrices[sample])
        for fence in fences[sample]:
            stage += fence[MODE] == OPEN
        for fence in fences[sample]:
            if fence[MODE] != OPEN:
                m = stages[sample, stage]
                m[0], m[1], m[2], m[3], m[4], m[5] = product(fence, back)
                m[WIDTH], m[HEIGHT], m[MODE] = fence[WIDTH], fence[HEIGHT], fence[MODE]
                back, stage = inverse(fence), stage + 1
    return stages


@kernel
def needs(stages: BatchStages, sizes: Rows, support: int) -> np.ndarray:
    """Return a row for each original: the box that is read, the two steps, and the support."""
    out = np.empty((len(stages), 7))
    for sample in range(len(stages)):
        row, used = out[sample], used_stages(stages[sample])
        width, height = int(sizes[0, sample]), int(sizes[1, sample])
        row[0], row[1], row[2], row[3] = region(used, width, height)
        row[4], row[5] = steps(used)
        row[6] = support
    return out


@helper
def _moved(m: Matrix, x: float, y: float) -> tuple[float, float]:
    """Take a landmark, which counts from a pixel's centre, to a place that counts from an edge."""
    u, v = x + 0.5, y + 0.5
    return m[0] * u + m[1] * v + m[2], m[3] * u + m[4] * v + m[5]


@kernel
def bounds(matrices: Rows, points: Planes, labelled: _Flags) -> np.ndarray:
    """Return rows of left, top, right and bottom around the moved points that are labelled."""
    out = np.empty((4, len(points)))
    for sample in range(len(points)):
        m = as_matrix(matrices[sample])
        left, top, right, bottom = math.inf, math.inf, -math.inf, -math.inf
        for point in range(points.shape[1]):
            if labelled[sample, point]:
                x, y = _moved(m, points[sample, point, 0], points[sample, point, 1])
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
        out[0, sample], out[1, sample], out[2, sample], out[3, sample] = left, top, right, bottom
    return out


@kernel
def move_landmarks(
    matrices: Rows,
    fences: BatchStages,
    sizes: Rows,
    mirror: Ints,
    points: Planes,
    labelled: _Flags,
    out: Planes,
    out_labelled: _Flags,
    out_visible: _Flags,
) -> None:
    """Move points into their outputs. One is visible if it lies within each frame on its way."""
    for sample in range(len(points)):
        m, width, height = as_matrix(matrices[sample]), sizes[0, sample], sizes[1, sample]
        mirrored = m[0] * m[4] < m[1] * m[3]
        for point in range(points.shape[1]):
            origin = np.uint64(mirror[point] if mirrored else point)
            known = out_labelled[sample, point] = labelled[sample, origin]
            x, y = _moved(m, points[sample, origin, 0], points[sample, origin, 1])
            out[sample, point, 0] = x - 0.5 if known else 0.0
            out[sample, point, 1] = y - 0.5 if known else 0.0
            out_visible[sample, point] = known & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
        for fence in fences[sample]:
            m, width, height = as_matrix(fence), fence[WIDTH], fence[HEIGHT]
            for point in range(0 if fence[MODE] == OPEN else points.shape[1]):
                origin = np.uint64(mirror[point] if mirrored else point)
                x, y = _moved(m, points[sample, origin, 0], points[sample, origin, 1])
                out_visible[sample, point] &= (x >= 0) & (x <= width) & (y >= 0) & (y <= height)


@kernel
def move_boxes(
    matrices: Rows, fences: BatchStages, sizes: Rows, boxes: Singles, out: Singles, shares: Floats
) -> None:
    """Take boxes from frame to frame, as torchvision does: around their corners, and then clamped.

    `shares` gets how much of each is left. One that has left a frame has no width or no height.
    """
    for row in range(len(boxes)):
        box, back, share = as_box(boxes[row]), (1.0, 0.0, 0.0, 0.0, 1.0, 0.0), 1.0
        for stage in range(fences.shape[1] - 1, -2, -1):
            m = fences[row, stage] if stage >= 0 else matrices[row]
            if stage >= 0 and m[MODE] == OPEN:
                continue
            right, bottom = (m[WIDTH], m[HEIGHT]) if stage >= 0 else (sizes[0, row], sizes[1, row])
            x1, y1, x2, y2 = around(product(m, back), box)
            area = (x2 - x1) * (y2 - y1)
            x1, y1 = min(max(x1, 0.0), right), min(max(y1, 0.0), bottom)
            x2, y2 = min(max(x2, x1), right), min(max(y2, y1), bottom)
            box, back = (x1, y1, x2, y2) if share else (x1, y1, x1, y1), inverse(m)
            share = share * (x2 - x1) * (y2 - y1) / area if min(x2 - x1, y2 - y1) > SLIVER else 0.0
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = box
        shares[row] = share


@kernel
def to_affine(matrices: Rows, out: Planes) -> None:
    """Write the matrices for coordinates that count from a pixel's centre, as landmarks do."""
    for sample in range(len(matrices)):
        for row in range(2):
            a, b, c = matrices[sample, 3 * row : 3 * row + 3]
            out[sample, row, 0], out[sample, row, 1] = a, b
            out[sample, row, 2] = c + (a + b - 1) / 2
