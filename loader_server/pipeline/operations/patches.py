"""Ops that overwrite parts of the finished images: erasing, MixUp and CutMix."""

import math

import numpy as np

from loader_client import ops
from loader_server.kernels import mixing
from loader_server.pipeline.plan import Arrays, Plan, tried_rectangles
from loader_server.pipeline.program import erases_floats


def random_erasing(op: ops.RandomErasing, plan: Plan, active: np.ndarray) -> None:
    tries = tried_rectangles(plan, op.scale, op.ratio)[::-1]
    fits = (tries < plan.sizes[:, None]).all(axis=0)
    extent = tries[:, fits.argmax(axis=0), np.arange(plan.count)]
    uniform, generator = plan.uniform(3), plan.generators()
    corner = np.floor(uniform[:2] * (plan.sizes - extent + 1))
    boxes = np.concatenate([corner, corner + extent]).T.astype(np.int64).tolist()
    chosen = active & fits.any(axis=0) & (uniform[2] < op.p)
    normalized = plan.normalized

    def erase_levels(canvas: np.ndarray, sample: int, _: Arrays) -> None:
        if chosen[sample]:
            left, top, right, bottom = boxes[sample]
            canvas[top:bottom, left:right, :3] = np.rint(np.multiply(op.value, 255))

    def erase_floats(images: np.ndarray, _: Arrays) -> None:
        factors, offsets = np.reshape(plan.program.affine, (2, 3, 1, 1))[:, : images.shape[1]]
        for sample in np.flatnonzero(chosen).tolist():
            left, top, right, bottom = boxes[sample]
            patch = images[sample, :, top:bottom, left:right]
            if op.value == "random":
                values = generator(sample).standard_normal(patch.shape, np.float32)
            else:
                values = np.array(op.value, np.float32).reshape(-1, 1, 1)
            patch[:] = values if normalized else values * 255 * factors + offsets

    if erases_floats(op, normalized or bool(plan.float_steps)):
        plan.float_steps.append(erase_floats)
    else:
        plan.canvas_steps.append(erase_levels)


def _blend_labels(arrays: Arrays, own: float) -> None:
    labels = arrays["label"]
    labels[:] = np.roll(labels, 1, axis=0) * np.float32(1 - own) + labels * np.float32(own)


def mix_up(op: ops.MixUp, plan: Plan, active: np.ndarray) -> None:
    generator = plan.generators()

    def mix(images: np.ndarray, arrays: Arrays) -> None:
        if active[0]:
            own = generator(0).beta(op.alpha, op.alpha)
            mixing.mix_up(images.ravel("K").reshape(len(images), -1), own, 1 - own)
            _blend_labels(arrays, own)

    plan.float_steps.append(mix)


def cut_mix(op: ops.CutMix, plan: Plan, active: np.ndarray) -> None:
    generator = plan.generators()

    def cut(images: np.ndarray, arrays: Arrays) -> None:
        if active[0]:
            rng = generator(0)
            reach = math.sqrt(1 - rng.beta(op.alpha, op.alpha)) / 2
            spans = [(int(rng.integers(side)), int(reach * side)) for side in images.shape[2:]]
            rows, columns = (slice(max(centre - half, 0), centre + half) for centre, half in spans)
            patches = images[:, :, rows, columns]
            patches[:] = np.roll(patches, 1, axis=0)
            _blend_labels(arrays, 1 - patches.size / images.size)

    plan.float_steps.append(cut)
