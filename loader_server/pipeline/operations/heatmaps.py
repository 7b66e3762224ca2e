"""Landmarks as heatmaps: our own, or those of a paper's code."""

from dataclasses import dataclass

import numpy as np

from loader_client import ops
from loader_client.protocol.fields import Field
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import HEATMAP_WEIGHTS, HEATMAPS, NUMBERS
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Planner


def _gaussian(distances: np.ndarray, sigma: float) -> np.ndarray:
    exponents = (distances.astype(np.float32) / np.float32(sigma)) ** 2 / -2
    # Beyond this, products would be subnormal, and a hundred times as slow.
    return np.exp(np.maximum(exponents, -40)) * (exponents > -40)


def _ours(op: ops.Heatmaps, points: np.ndarray, size: int, side: int) -> np.ndarray:
    peaks = (points + 0.5) * np.float32(side / size) - 0.5
    peaks = np.floor(peaks + 0.5).clip(0, side - 1) if op.rounded else peaks
    return _gaussian(np.arange(side, dtype=np.float32) - peaks, op.sigma)


def _patched(
    op: ops.Heatmaps, points: np.ndarray, size: int, side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the profiles of a patch of three sigmas, and whether each patch reaches the map.

    The papers' code rounds towards zero, and so this does too.
    """
    is_unbiased, radius = op.convention == "udp", 3 * op.sigma
    stride = float(np.float32(max(size - 1, 1) / max(side - 1, 1))) if is_unbiased else size / side
    exact = points.astype(np.float64) / stride
    whole, cells = np.trunc(exact + 0.5), np.arange(side)
    low, high = np.trunc(whole - radius), np.trunc(whole + radius + 1)
    peaks = low + (2 * radius + 1) // 2 + (exact - whole if is_unbiased else 0)
    is_covered = (cells >= low) & (cells < high)
    return _gaussian(cells - peaks, op.sigma) * is_covered, ((low < side) & (high >= 0))[..., 0]


@dataclass(frozen=True)
class DrawHeatmaps:
    op: ops.Heatmaps

    def apply(self, outputs: Outputs) -> None:
        op, work, final = self.op, outputs.work, outputs.final
        if not final.keys() & {HEATMAPS, HEATMAP_WEIGHTS}:
            return
        points = np.moveaxis(work["landmarks"][..., None], -2, 0)
        axes = list(zip(points, outputs.size, op.size[::-1], strict=True))
        if op.convention is None:
            (across, down), weights = (_ours(op, *axis) for axis in axes), work[VISIBLE]
        else:
            (across, reach_x), (down, reach_y) = (_patched(op, *axis) for axis in axes)
            weights = work[LABELLED] & reach_x & reach_y
        if HEATMAP_WEIGHTS in final:
            final[HEATMAP_WEIGHTS][:] = weights
        if HEATMAPS in final:
            down = down * weights[..., None]
            np.multiply(down[..., None], across[..., None, :], out=final[HEATMAPS])


def heatmaps(op: ops.Heatmaps, plan: Planner, active: np.ndarray) -> None:
    # It needs the landmarks in pixels, so it goes before NormalizeLandmarks.
    plan.label_steps.insert(0, DrawHeatmaps(op))


def fields_of(op: ops.Heatmaps, landmarks: Field) -> list[Field]:
    count = landmarks.shape[0]
    maps = Field(HEATMAPS, NUMBERS.name, "float32", (count, *op.size), scale=1)
    return [maps, Field(HEATMAP_WEIGHTS, NUMBERS.name, shape=(count,))] if op.convention else [maps]
