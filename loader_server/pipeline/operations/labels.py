"""Ops that give labels their last form. They run last, wherever they are written."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.protocol.fields import Field
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import NUMBERS
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Planner


def one_hot(classes: np.ndarray, out: np.ndarray) -> None:
    """`[B, ...]` class numbers as `[B, classes, ...]` floats."""
    numbers = np.arange(out.shape[1]).reshape(-1, *[1] * (classes.ndim - 1))
    np.equal(classes[:, None], numbers, out=out, casting="unsafe")


@dataclass(frozen=True)
class SplitMask:
    def apply(self, outputs: Outputs) -> None:
        if "mask" in outputs.final:
            one_hot(outputs.work["mask"], outputs.final["mask"])


def one_hot_mask(op: ops.OneHotMask, plan: Planner, active: np.ndarray) -> None:
    plan.label_steps.append(SplitMask())


def one_hot_field(op: ops.OneHotMask, mask: Field) -> Field:
    return replace(mask, dtype="float32", shape=(op.num_classes, *mask.shape))


@dataclass(frozen=True)
class ToFractions:
    def apply(self, outputs: Outputs) -> None:
        points, size = outputs.work["landmarks"], np.array(outputs.size, np.float32)
        points[:] = (points + 0.5) / size * outputs.work[LABELLED][..., None]


def normalize_landmarks(op: ops.NormalizeLandmarks, plan: Planner, active: np.ndarray) -> None:
    plan.label_steps.append(ToFractions())


@dataclass(frozen=True)
class DrawHeatmaps:
    sigma: float
    rounded: bool

    def apply(self, outputs: Outputs) -> None:
        if (out := outputs.final.get("heatmaps")) is None:
            return
        profiles, size = [], np.array(outputs.size, np.float32)
        for axis, side in enumerate(out.shape[:1:-1]):
            peaks = (outputs.work["landmarks"][..., axis, None] + 0.5) * (side / size[axis]) - 0.5
            peaks = np.floor(peaks + 0.5).clip(0, side - 1) if self.rounded else peaks
            exponents = ((np.arange(side, dtype=np.float32) - peaks) / self.sigma) ** 2 / -2
            # Beyond this, products would be subnormal, and a hundred times as slow.
            profiles.append(np.exp(np.maximum(exponents, -40)) * (exponents > -40))
        across, down = profiles[0], profiles[1] * outputs.work[VISIBLE][..., None]
        np.multiply(down[..., None], across[..., None, :], out=out)


def heatmaps(op: ops.Heatmaps, plan: Planner, active: np.ndarray) -> None:
    # It needs the landmarks in pixels, so it goes before NormalizeLandmarks.
    plan.label_steps.insert(0, DrawHeatmaps(op.sigma, op.rounded))


def heatmaps_field(op: ops.Heatmaps, landmarks: Field) -> Field:
    return Field("heatmaps", NUMBERS.name, "float32", (landmarks.shape[0], *op.size), scale=1)
