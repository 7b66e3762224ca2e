"""Sample the drawn pixels again, as the policies do that fill at the frame's own edge."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from loader_server.codecs.codec import Buffer
from loader_server.fields.kind import Arrays
from loader_server.kernels import emit, resample, rotated, stages
from loader_server.kernels.records import SOURCE
from loader_server.pipeline.filters import FILTERS, Filter
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Numbers, Planner

# Pillow's affine maps have a = -1, also where they only shift.
_CUBIC = Filter(np.array([[1.0, -1.0], [-2.0, 2.0], [0.0, -1.0], [1.0, 0.0]]), rotated.BICUBIC)
_FILTERS = FILTERS | {"bicubic": _CUBIC, "lanczos": _CUBIC}
_COPY = Buffer()
_UNWATCHED = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Warp:
    """`backs` has each sample's matrix from the new pixels to the old. `fills` is by field."""

    active: np.ndarray
    backs: np.ndarray
    filters: np.ndarray
    fills: dict[str, int]

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        if not self.active[sample]:
            return
        a, b, c, d, e, f = self.backs[sample].tolist()
        pieces, sampler = _FILTERS[self.filters[sample]]
        for name, canvas in canvases.items():
            height, width, _ = canvas.shape
            scale = width // outputs.size[0]
            copy = _COPY.get(height * width * 3).reshape(height, width, 3)
            cv2.cvtColor(canvas, cv2.COLOR_RGBA2RGB, copy)
            resample.draw(
                np.array([(copy.ctypes.data, width, height, 3 * width, 0, 0, 1, 1, 0, 0)], SOURCE),
                np.array([[[a, b, c * scale, d, e, f * scale, width, height, stages.CONSTANT]]]),
                np.array([(0, width, height, 3, emit.UINT8, 1, 0)], emit.TARGET),
                *(0, 1, canvas.ctypes.data, self.fills.get(name, 0), pieces, sampler, math.inf),
                _UNWATCHED,
            )


def warp(
    plan: Planner, active: np.ndarray, back: Numbers, filters: np.ndarray, fills: dict[str, int]
) -> None:
    """`back` leads from the new frame to the present one, and keeps areas. The labels follow."""
    if not active.any():
        return
    plan.end_drawing()
    plan.fence(active, stages.CONSTANT)
    a, b, c, d, e, f = back
    plan.move(active, (e, -b, b * f - e * c, -d, a, d * c - a * f))
    plan.canvas_steps.append(Warp(active, np.stack(np.broadcast_arrays(*back), 1), filters, fills))
