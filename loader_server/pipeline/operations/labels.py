"""Move the labels by the plan's matrices, and give them their last form."""

import numpy as np

from loader_client import ops
from loader_server.kernels import frames
from loader_server.pipeline.plan import Arrays, Plan


def move(plan: Plan, fences: np.ndarray, mirror: np.ndarray, out: Arrays) -> None:
    given = plan.labels
    frames.to_affine(plan.matrices, out["affine"])
    if "landmarks" in given:
        frames.move_landmarks(
            *(plan.matrices, fences, plan.sizes, mirror, given["landmarks"], given["labelled"]),
            *(out["landmarks"], out["labelled"], out["visible"]),
        )
    if "box" in given:
        frames.move_boxes(plan.matrices, fences, plan.sizes, given["box"], out["box"])


def one_hot(classes: np.ndarray, out: np.ndarray) -> None:
    """`[B, ...]` class numbers as `[B, classes, ...]` floats."""
    numbers = np.arange(out.shape[1]).reshape(-1, *[1] * (classes.ndim - 1))
    np.equal(classes[:, None], numbers, out=out, casting="unsafe")


def finish(plan: Plan, out: Arrays) -> None:
    size = plan.sizes[:, 0].astype(np.float32)
    if "heatmaps" in out:
        _draw_heatmaps(plan.program.find(ops.Heatmaps), size, out)
    if plan.program.find(ops.NormalizeLandmarks):
        out["landmarks"][:] = (out["landmarks"] + 0.5) / size * out["labelled"][..., None]


def _draw_heatmaps(op: ops.Heatmaps, size: np.ndarray, out: Arrays) -> None:
    profiles = []
    for axis, side in enumerate(op.size[::-1]):
        peaks = (out["landmarks"][..., axis, None] + 0.5) * (side / size[axis]) - 0.5
        exponents = ((np.arange(side, dtype=np.float32) - peaks) / op.sigma) ** 2 / -2
        # Beyond this, products would be subnormal, and a hundred times as slow.
        profiles.append(np.exp(np.maximum(exponents, -40)) * (exponents > -40))
    across, down = profiles[0], profiles[1] * out["visible"][..., None]
    np.multiply(down[..., None], across[..., None, :], out=out["heatmaps"])
