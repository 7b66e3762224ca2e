"""Ops that overwrite parts of the finished images: erasing, MixUp and CutMix."""

import functools
import math
import statistics
from dataclasses import dataclass

import numpy as np

from loader_client import ops
from loader_client.ops._rules import erases_floats
from loader_client.ops.converted import TimmFlatErasing
from loader_server.fields.kind import Arrays
from loader_server.kernels import mixing
from loader_server.pipeline.operations.labels import one_hot
from loader_server.pipeline.plan import Outputs, generator
from loader_server.pipeline.planner import Planner, tried_rectangles


@dataclass(frozen=True)
class EraseLevels:
    active: np.ndarray
    boxes: np.ndarray
    values: np.ndarray

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name in canvases.keys() & outputs.inputs.keys() if self.active[sample] else ():
            left, top, right, bottom = (self.boxes[sample] * outputs.inputs[name]).tolist()
            patch = canvases[name][top:bottom, left:right]
            if patch.itemsize == 1:
                patch[..., :3] = np.rint(self.values * 255)
            else:
                patch[...] = self.values


@functools.cache
def _normal_quantiles() -> np.ndarray:
    quantile = statistics.NormalDist().inv_cdf
    return np.array([quantile((at + 0.5) / 2**16) for at in range(2**16)], np.float32)


def _noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    count = math.prod(shape)
    places = np.asarray(rng.bit_generator.random_raw(count // 4 + 1)).view(np.uint16)[:count]
    return _normal_quantiles().take(places, mode="wrap").reshape(shape)


@dataclass(frozen=True)
class EraseFloats:
    """Without `values` it is noise. They count as the floats do if `is_normalized`, else to 1."""

    active: np.ndarray
    boxes: np.ndarray
    values: np.ndarray | None
    seeds: np.ndarray
    is_flat: bool
    is_normalized: bool

    def apply(self, images: Arrays, outputs: Outputs) -> None:
        for name, batch in images.items():
            for sample in np.flatnonzero(self.active).tolist():
                self.erase(batch[sample], sample, outputs.level_terms, outputs.inputs[name])

    def erase(
        self, image: np.ndarray, sample: int, level_terms: tuple[float, ...], scale: int = 1
    ) -> None:
        left, top, right, bottom = (self.boxes[sample] * scale).tolist()
        patch, values = image[:, top:bottom, left:right], self.values
        if values is None:
            rng = generator(self.seeds, sample)
            values = (
                rng.standard_normal((len(patch), 1, 1), np.float32)
                if self.is_flat
                else _noise(rng, patch.shape)
            )
        if not self.is_normalized:
            factors, offsets = (
                np.resize(terms, (len(image), 1, 1)) for terms in np.reshape(level_terms, (2, -1))
            )
            values = values * 255 * factors + offsets
        patch[:] = values


@dataclass(frozen=True)
class Rescale:
    """`Normalize`, for images that are floats already."""

    op: ops.Normalize

    def apply(self, images: Arrays, outputs: Outputs) -> None:
        for batch in images.values():
            self.rescale(batch)

    def rescale(self, images: np.ndarray) -> None:
        if self.op.scale != 1:
            images *= np.float32(self.op.scale)
        images -= np.array(self.op.mean, np.float32)[:, None, None]
        images /= np.array(self.op.std, np.float32)[:, None, None]


def random_erasing(op: ops.RandomErasing, plan: Planner, active: np.ndarray) -> None:
    tries = tried_rectangles(plan, op.scale, op.ratio)[::-1]
    fits = (tries < plan.sizes[:, None]).all(axis=0)
    extent = tries[:, fits.argmax(axis=0), np.arange(plan.count)]
    uniform, seeds = plan.uniform(3), plan.seeds()
    corner = np.floor(uniform[:2] * (plan.sizes - extent + 1))
    boxes = np.concatenate([corner, corner + extent]).T.astype(np.int64)
    chosen = active & fits.any(axis=0) & (uniform[2] < op.p)
    if not erases_floats(op, plan.is_normalized or bool(plan.float_steps)):
        plan.colour(chosen, EraseLevels(chosen, boxes, np.array(op.value)))
        return
    values = None if op.value == "random" else np.array(op.value, np.float32).reshape(-1, 1, 1)
    is_flat = isinstance(op, TimmFlatErasing)
    plan.float_steps.append(EraseFloats(chosen, boxes, values, seeds, is_flat, plan.is_normalized))


@dataclass(frozen=True)
class _Mix:
    """It is drawn once for the batch. The label becomes a share for each class in any case."""

    is_active: bool
    alpha: float
    classes: int
    seeds: np.ndarray

    def apply(self, images: Arrays, outputs: Outputs) -> None:
        labels = outputs.work["label"]
        if labels.ndim == 1:
            shares = outputs.final.get("label", np.empty((len(labels), self.classes), np.float32))
            one_hot(labels, shares)
            labels = outputs.work["label"] = shares
        if self.is_active:
            own = self._mix(images, outputs, generator(self.seeds, 0))
            labels[:] = np.roll(labels, 1, axis=0) * np.float32(1 - own) + labels * np.float32(own)

    def _mix(self, images: Arrays, outputs: Outputs, rng: np.random.Generator) -> float:
        """Returns the share that each image keeps of itself."""
        raise NotImplementedError


class Blend(_Mix):
    def _mix(self, images: Arrays, outputs: Outputs, rng: np.random.Generator) -> float:
        own = rng.beta(self.alpha, self.alpha)
        for batch in images.values():
            mixing.mix_up(batch.ravel("K").reshape(len(batch), -1), own, 1 - own)
        return own


class Paste(_Mix):
    def _mix(self, images: Arrays, outputs: Outputs, rng: np.random.Generator) -> float:
        reach = math.sqrt(1 - rng.beta(self.alpha, self.alpha)) / 2
        width, height = outputs.size
        spans = [(int(rng.integers(side)), int(reach * side)) for side in (height, width)]
        ends = np.array([[centre - half, centre + half] for centre, half in spans])
        ends = ends.clip(0, [[height], [width]])
        for name, batch in images.items():
            (top, bottom), (left, right) = (ends * outputs.inputs[name]).tolist()
            patches = batch[:, :, top:bottom, left:right]
            patches[:] = np.roll(patches, 1, axis=0)
        return 1 - int(np.diff(ends).prod()) / (width * height)


def mix_up(op: ops.MixUp, plan: Planner, active: np.ndarray) -> None:
    plan.float_steps.append(Blend(bool(active[0]), op.alpha, plan.mixed_classes, plan.seeds()))


def cut_mix(op: ops.CutMix, plan: Planner, active: np.ndarray) -> None:
    plan.float_steps.append(Paste(bool(active[0]), op.alpha, plan.mixed_classes, plan.seeds()))


def normalize(op: ops.Normalize, plan: Planner, active: np.ndarray) -> None:
    """The kernels apply it as they write the floats: see `Program.level_terms`."""
    if plan.has_floats:
        plan.float_steps.append(Rescale(op))
    plan.is_normalized = True
