"""Ops that overwrite parts of the finished images: erasing, MixUp and CutMix."""

import math
from dataclasses import dataclass

import numpy as np

from loader_client import ops
from loader_server.fields.kind import Arrays
from loader_server.kernels import mixing
from loader_server.pipeline.operations.labels import one_hot
from loader_server.pipeline.plan import Outputs, generator
from loader_server.pipeline.planner import Planner, tried_rectangles


def erases_floats(op: ops.RandomErasing, is_late: bool) -> bool:
    """Whether this erasing cannot be done on the uint8 pixels."""
    return is_late or isinstance(op.value, str) or not all(0 <= value <= 1 for value in op.value)


@dataclass(frozen=True)
class EraseLevels:
    active: np.ndarray
    boxes: np.ndarray
    levels: np.ndarray

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        if self.active[sample] and "image" in canvases:
            left, top, right, bottom = self.boxes[sample].tolist()
            canvases["image"][top:bottom, left:right, :3] = self.levels


@dataclass(frozen=True)
class EraseFloats:
    """Without `values` it is noise. They count as the floats do if `is_normalized`, else to 1."""

    active: np.ndarray
    boxes: np.ndarray
    values: np.ndarray | None
    seeds: np.ndarray
    is_normalized: bool

    def apply(self, images: np.ndarray, outputs: Outputs) -> None:
        factors, offsets = np.reshape(outputs.level_terms, (2, 3, 1, 1))[:, : images.shape[1]]
        for sample in np.flatnonzero(self.active).tolist():
            left, top, right, bottom = self.boxes[sample].tolist()
            patch, values = images[sample, :, top:bottom, left:right], self.values
            if values is None:
                values = generator(self.seeds, sample).standard_normal(patch.shape, np.float32)
            patch[:] = values if self.is_normalized else values * 255 * factors + offsets


def random_erasing(op: ops.RandomErasing, plan: Planner, active: np.ndarray) -> None:
    tries = tried_rectangles(plan, op.scale, op.ratio)[::-1]
    fits = (tries < plan.sizes[:, None]).all(axis=0)
    extent = tries[:, fits.argmax(axis=0), np.arange(plan.count)]
    uniform, seeds = plan.uniform(3), plan.seeds()
    corner = np.floor(uniform[:2] * (plan.sizes - extent + 1))
    boxes = np.concatenate([corner, corner + extent]).T.astype(np.int64)
    chosen = active & fits.any(axis=0) & (uniform[2] < op.p)
    if not erases_floats(op, plan.is_normalized or bool(plan.float_steps)):
        plan.canvas_steps.append(EraseLevels(chosen, boxes, np.rint(np.multiply(op.value, 255))))
        return
    values = None if op.value == "random" else np.array(op.value, np.float32).reshape(-1, 1, 1)
    plan.float_steps.append(EraseFloats(chosen, boxes, values, seeds, plan.is_normalized))


@dataclass(frozen=True)
class _Mix:
    """It is drawn once for the batch. The label becomes a share for each class in any case."""

    is_active: bool
    alpha: float
    classes: int
    seeds: np.ndarray

    def apply(self, images: np.ndarray, outputs: Outputs) -> None:
        labels = outputs.work["label"]
        if labels.ndim == 1:
            shares = outputs.final.get("label", np.empty((len(labels), self.classes), np.float32))
            one_hot(labels, shares)
            labels = outputs.work["label"] = shares
        if self.is_active:
            own = self._mix(images, generator(self.seeds, 0))
            labels[:] = np.roll(labels, 1, axis=0) * np.float32(1 - own) + labels * np.float32(own)

    def _mix(self, images: np.ndarray, rng: np.random.Generator) -> float:
        """Returns the share that each image keeps of itself."""
        raise NotImplementedError


class Blend(_Mix):
    def _mix(self, images: np.ndarray, rng: np.random.Generator) -> float:
        own = rng.beta(self.alpha, self.alpha)
        mixing.mix_up(images.ravel("K").reshape(len(images), -1), own, 1 - own)
        return own


class Paste(_Mix):
    def _mix(self, images: np.ndarray, rng: np.random.Generator) -> float:
        reach = math.sqrt(1 - rng.beta(self.alpha, self.alpha)) / 2
        spans = [(int(rng.integers(side)), int(reach * side)) for side in images.shape[2:]]
        rows, columns = (slice(max(centre - half, 0), centre + half) for centre, half in spans)
        patches = images[:, :, rows, columns]
        patches[:] = np.roll(patches, 1, axis=0)
        return 1 - patches.size / images.size


def mix_up(op: ops.MixUp, plan: Planner, active: np.ndarray) -> None:
    plan.float_steps.append(Blend(bool(active[0]), op.alpha, plan.mixed_classes, plan.seeds()))


def cut_mix(op: ops.CutMix, plan: Planner, active: np.ndarray) -> None:
    plan.float_steps.append(Paste(bool(active[0]), op.alpha, plan.mixed_classes, plan.seeds()))


def normalize(op: ops.Normalize, plan: Planner, active: np.ndarray) -> None:
    """The kernels apply it as they write the floats: see `Program.level_terms`."""
    plan.is_normalized = True
