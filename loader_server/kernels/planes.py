"""Draw a plane through the image's stages, by the nearest pixel, so that no value is blended."""

import math

import numpy as np
from numba import types

from loader_server.kernels.compiler import kernel
from loader_server.kernels.stages import (
    HEIGHT,
    MODE,
    WIDTH,
    fenced,
    is_upright,
    own_stages,
    trace_axis,
)

_SIGNATURES = [
    types.void(
        types.Array(stored, 2, "C", readonly=True),
        types.float64[:, ::1],
        out[:, ::1],
        types.int64,
        types.int64,
    )
    for stored, out in (
        (types.uint8, types.int64),
        (types.uint8, types.uint8),
        (types.int32, types.int64),
        (types.int32, types.uint8),
        (types.int32, types.int32),  # The bits of any 4-byte values.
    )
]


@kernel(_SIGNATURES)
def draw_plane(
    plane: np.ndarray, stages: np.ndarray, out: np.ndarray, fill: int, threshold: int
) -> None:
    """With a `threshold` above 0, values from it upwards are class 1 and the others class 0."""
    height, width = plane.shape
    stages = own_stages(stages)
    scale_x, scale_y = width / stages[-1, WIDTH], height / stages[-1, HEIGHT]
    if is_upright(stages):
        xs, ys = np.empty(out.shape[1]), np.empty(out.shape[0])
        trace_axis(stages, 0, scale_x, 0.0, xs)
        trace_axis(stages, 1, scale_y, 0.0, ys)
        columns = np.empty(len(xs), np.int64)
        for x in range(len(xs)):
            columns[x] = -1 if math.isnan(xs[x]) else min(int(xs[x]), width - 1)
        for y in range(len(ys)):
            outside = math.isnan(ys[y])
            row = 0 if outside else min(int(ys[y]), height - 1)
            for x in range(len(xs)):
                if outside or columns[x] < 0:
                    out[y, x] = fill
                else:
                    value = plane[row, np.uint64(columns[x])]
                    out[y, x] = value >= threshold if threshold else value
        return
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            u, v = x + 0.5, y + 0.5
            for stage in range(len(stages)):
                m = stages[stage]
                u, v = m[0] * u + m[1] * v + m[2], m[3] * u + m[4] * v + m[5]
                u, v = fenced(u, m[WIDTH], m[MODE]), fenced(v, m[HEIGHT], m[MODE])
            if math.isnan(u + v):
                out[y, x] = fill
            else:
                value = plane[min(int(v * scale_y), height - 1), min(int(u * scale_x), width - 1)]
                out[y, x] = value >= threshold if threshold else value
