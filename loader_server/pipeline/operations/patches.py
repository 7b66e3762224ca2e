"""Ops that overwrite parts of the finished images: erasing, MixUp and CutMix."""

import math
from dataclasses import dataclass

import numpy as np

from loader_client import ops
from loader_client.ops.contract import erases_floats
from loader_client.ops.converted import TimmFlatErasing
from loader_client.protocol.changes import NOISE_STARTS, NUMPY, Blend, Erase, Paste, Patch
from loader_server.fields.kind import Arrays
from loader_server.pipeline import fills
from loader_server.pipeline.operations.labels import one_hot
from loader_server.pipeline.planner import Outputs, Planner, generator, tried_rectangles


@dataclass(frozen=True)
class EraseLevels:
    """Erasing with a colour, which is done on the canvas."""

    active: np.ndarray
    boxes: np.ndarray
    values: np.ndarray

    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        for name in canvases.keys() & outputs.inputs.keys() if self.active[sample] else ():
            left, top, right, bottom = (self.boxes[sample] * outputs.inputs[name]).tolist()
            patch = canvases[name][top:bottom, left:right]
            if patch.itemsize == 1:
                levels = np.rint(np.broadcast_to(self.values, 3) * 255)
                patch.view(np.int32)[...] = fills.packed(levels)
            else:
                patch[...] = self.values


@dataclass(frozen=True)
class EraseFloats:
    """Erasing with `values`, or with noise if there are none.

    They are in the units of the floats if `is_normalized`, and else run from 0 to 1.
    """

    active: np.ndarray
    boxes: np.ndarray
    values: tuple[float, ...] | None
    starts: np.ndarray
    is_flat: bool
    is_normalized: bool

    def apply(self, images: Arrays, outputs: Outputs) -> None:
        samples = np.flatnonzero(self.active).tolist()
        for name, batch in images.items() if samples else ():
            patches = [self._patch(sample, sample, outputs.inputs[name]) for sample in samples]
            outputs.change(name, batch, self._change(patches, outputs.level_terms))

    def erase(self, image: np.ndarray, sample: int, level_terms: tuple[float, ...]) -> None:
        """Erase one sample's image, which stands alone."""
        self._change([self._patch(sample, 0, 1)], level_terms).apply(image[None], NUMPY)

    def _patch(self, sample: int, place: int, scale: int) -> Patch:
        return Patch(place, tuple((self.boxes[sample] * scale).tolist()), int(self.starts[sample]))

    def _change(self, patches: list[Patch], level_terms: tuple[float, ...]) -> Erase:
        terms = np.reshape(level_terms, (2, -1)) * [[255], [1]]
        factors, offsets = np.array([[1.0], [0.0]]) if self.is_normalized else terms
        if self.values is None:
            return Erase(patches, tuple(offsets.tolist()), tuple(factors.tolist()), self.is_flat)
        count = max(len(self.values), len(factors))
        values = np.resize(self.values, count) * np.resize(factors, count)
        return Erase(patches, tuple((values + np.resize(offsets, count)).tolist()))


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
    values = None if op.value == "random" else op.value
    starts, is_flat = seeds[0].astype(np.int64) % NOISE_STARTS, isinstance(op, TimmFlatErasing)
    plan.float_steps.append(EraseFloats(chosen, boxes, values, starts, is_flat, plan.is_normalized))


@dataclass(frozen=True)
class Mixing:
    """A mix is drawn once for the batch. Labels become shares of classes even if it is inactive."""

    op: ops.MixUp | ops.CutMix
    is_active: bool
    classes: int
    seeds: np.ndarray

    def apply(self, images: Arrays, outputs: Outputs) -> None:
        labels = outputs.work["label"]
        if labels.ndim == 1:
            shares = outputs.final.get("label", np.empty((len(labels), self.classes), np.float32))
            one_hot(labels, shares)
            labels = outputs.work["label"] = shares
        if not self.is_active:
            return
        rng = generator(self.seeds, 0)
        share = float(rng.beta(self.op.alpha, self.op.alpha))
        if isinstance(self.op, ops.CutMix):
            share = _paste(images, outputs, share, rng)
        else:
            for name, batch in images.items():
                outputs.change(name, batch, Blend(share))
        Blend(share).apply(labels, NUMPY)


def _paste(images: Arrays, outputs: Outputs, share: float, rng: np.random.Generator) -> float:
    """Paste over all but about this share of each image, and return the share that is left."""
    reach, (width, height) = math.sqrt(1 - share) / 2, outputs.size
    spans = [(int(rng.integers(side)), int(reach * side)) for side in (height, width)]
    ends = np.array([[centre - half, centre + half] for centre, half in spans])
    ends = ends.clip(0, [[height], [width]])
    for name, batch in images.items():
        (top, bottom), (left, right) = (ends * outputs.inputs[name]).tolist()
        outputs.change(name, batch, Paste((left, top, right, bottom)))
    return 1 - int(np.diff(ends).prod()) / (width * height)


def mix(op: ops.MixUp | ops.CutMix, plan: Planner, active: np.ndarray) -> None:
    plan.float_steps.append(Mixing(op, bool(active[0]), plan.mixed_classes, plan.seeds()))


def normalize(op: ops.Normalize, plan: Planner, active: np.ndarray) -> None:
    """Rescale floats. Levels need no step, as `Program.level_terms` makes their floats."""
    if plan.has_floats:
        plan.float_steps.append(Rescale(op))
    plan.is_normalized = True
