"""A plan in the making: ops change it one after another, each for the samples that are active."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOX_MASKS
from loader_server.fields.kind import Arrays, Geometry
from loader_server.kernels import frames, stages
from loader_server.pipeline import boxes
from loader_server.pipeline.boxes import MovedBoxes, Scene
from loader_server.pipeline.fills import Fills
from loader_server.pipeline.filters import Sampling
from loader_server.pipeline.instances import Routes
from loader_server.pipeline.passes import IDENTITY, Pass, Passes, fence
from loader_server.pipeline.plan import CanvasStep, Changes, FloatStep, LabelStep, Layers, Plan

_USUAL = Sampling()
# One number for all samples, or a row with one for each.
Number = float | np.ndarray
# Several of those, such as an x and a y.
Numbers = Sequence[Number] | np.ndarray


class Partners(NamedTuple):
    """The further samples that a mosaic may take, those of each output in a row.

    `sizes` has a row of their widths and one of their heights. `scene` numbers them in this order.
    """

    samples: np.ndarray
    sizes: np.ndarray
    scene: Scene | None


class Planner:
    """`matrices` lead from the original image to the frame so far, and `sizes` are that frame's.

    Every op takes its random numbers whether or not it is active, so a sample's numbers never
    depend on the rest of its batch. Without `name_of` it is a trial, which refuses nothing.
    `mirror[k]` is the point that a mirror puts in place k. With `has_floats`, the pixels are floats
    from the start. `scene` has the boxes that are left. `default` is the sampling of the ops that
    name no filter, and `fills` has each op's by its `id`.

    An op that moves pixels first says how, with `crop`, `pad`, `resize`, `warp` or `open`.
    """

    def __init__(
        self,
        key: int,
        positions: np.ndarray,
        originals: np.ndarray,
        labels: Arrays,
        mixed_classes: int,
        final_channels: int,
        name_of: Callable[[int], str] | None,
        mirror: Sequence[int] | np.ndarray = (),
        has_floats: bool = False,
        scene: Scene | None = None,
        partners: Partners | None = None,
        default: Sampling = _USUAL,
        fills: Mapping[int, Fills] | None = None,
    ) -> None:
        self.scene, self.partners = scene, partners
        self.unpadded: np.ndarray | None = None
        self.default, self.fills = default, fills or {}
        self.of_sources: Changes | None = None
        self.pad_to_batch: Callable[[], None] | None = None
        self._further: Layers | None = None
        self.mirror, self.has_floats = mirror, has_floats
        self._key, self._positions, self._name_of = key, positions, name_of
        self.labels, self.mixed_classes, self.count = labels, mixed_classes, len(positions)
        self.matrices = np.empty((self.count, 6))
        self.matrices[:] = IDENTITY
        self.sizes = originals.copy()
        self.everyone = np.ones(self.count, bool)
        self.is_normalized, self.channels, self.final_channels = has_floats, 3, final_channels
        self._passes = Passes(self.sizes, default)
        # For each pass after the first, how many canvas steps come before it.
        self._starts: list[int] = []
        self.canvas_steps: list[CanvasStep] = []
        self.float_steps: list[FloatStep] = []
        self.label_steps: list[LabelStep] = []
        self._fences = [fence(self.matrices, self.sizes, stages.CONSTANT)]
        self._has_new_frame = False
        self._streams = 0

    def uniform(self, count: int) -> np.ndarray:
        """`count` rows of fresh uniform numbers, a column for each sample."""
        self._streams += 1
        return frames.uniform(self._key, self._positions, self._streams, count)

    def seeds(self) -> np.ndarray:
        """What `plan.generator` takes."""
        return self.uniform(2) * 2.0**53

    def move(self, active: np.ndarray, matrix: Numbers, size: Numbers | None = None) -> None:
        """Follow with a matrix of six numbers, into a frame of `size` (width, height)."""
        moves = np.empty((self.count, 6))
        for column, values in enumerate(matrix):
            moves[:, column] = values
        frames.follow(self.matrices, moves, active)
        self._passes.move(moves, active)
        self._starts += [len(self.canvas_steps)] * (len(self._passes) - 1 - len(self._starts))
        self._has_new_frame = True
        if size is not None:
            sizes = np.empty_like(self.sizes)
            sizes[0], sizes[1] = size
            self.sizes = sizes if active is self.everyone else np.where(active, sizes, self.sizes)

    def _fence(self, active: np.ndarray) -> None:
        """Labels outside the present frame are gone from here on."""
        if self._has_new_frame and active.any():
            self._fences.append(fence(self.matrices, self.sizes, active * stages.CONSTANT))

    def close(self, active: np.ndarray) -> None:
        """Later ops shall not see past the present frame."""
        self._passes.is_open &= ~active

    def crop(self, active: np.ndarray) -> None:
        self._passes.crop(active, self.sizes)

    def pad(self, active: np.ndarray, mode: int, fills: Fills) -> None:
        self._fence(active)
        self._passes.pad(active, self.sizes, mode, fills)

    def resize(
        self, active: np.ndarray, sampling: Sampling, enlarges: np.ndarray, nudges: Number = 0.0
    ) -> None:
        """`nudges` are as in `Pass`."""
        if self._passes.is_open.any():
            self.close(active & enlarges)
            self._passes.stay_open(active, sampling, None)
            active = active & ~self._passes.is_open
        self._fence(active)
        self._passes.resize(active, self.sizes, sampling, nudges)

    def warp(
        self, active: np.ndarray, sampling: Sampling, fills: Fills, is_soft: bool = False
    ) -> None:
        self._passes.stay_open(active, sampling, fills)
        if (active := active & ~self._passes.is_open).any():
            self._fence(active)
            self._passes.warp(active, self.sizes, sampling, fills, is_soft)

    def open(self, active: np.ndarray, fills: Fills) -> None:
        passes = self._passes
        self._fence(active & ~(passes.is_open & ~passes.is_coloured))
        passes.open(active, self.sizes, fills)

    def fence_window(self, active: np.ndarray) -> None:
        """An open window stays so, but there is only fill beyond it."""
        self._fence(active)
        self._passes.fence_frame(active, self.sizes)

    def colour(self, active: np.ndarray, step: CanvasStep, replaces_last: bool = False) -> None:
        """Add a step that changes the canvases of the active samples."""
        self._passes.is_coloured |= active
        self.canvas_steps[len(self.canvas_steps) - replaces_last :] = [step]

    @property
    def pass_start(self) -> int:
        """The first of the canvas steps that follow every pass."""
        return self._starts[-1] if self._starts else 0

    def colour_sources(self, changes: Changes) -> None:
        """Make the canvas steps so far, which are these changes, on the stored pixels instead."""
        self.of_sources, self.canvas_steps = changes, []
        self._passes.is_coloured[:] = False

    def end_geometry(self) -> None:
        """Add the padding of `PadToBatch`, which waits so that ops plan for a sample's own size."""
        if (pad := self.pad_to_batch) is not None:
            self.pad_to_batch = None
            pad()

    def add_layers(
        self, outputs: np.ndarray, samples: np.ndarray, sizes: np.ndarray, into_own: np.ndarray
    ) -> None:
        """Samples of these `sizes`, with their matrices into their outputs' own originals."""
        own_fences = fence(IDENTITY, sizes, stages.CONSTANT)
        self._further = Layers(outputs, samples, into_own, own_fences)

    def moved_boxes(self, scene: Scene) -> MovedBoxes:
        """Return a scene's boxes in the present frame."""
        has_masks = BOX_MASKS in scene.columns
        routes = self._routes(self._passes.finish(self.sizes)) if has_masks else None
        return boxes.move(scene, self._geometry(), routes)

    def _geometry(self) -> Geometry:
        matrices, clips, sizes = self.matrices, self._clips(), self.sizes
        if layers := self._layers(self._positions, matrices, clips):
            matrices, clips, sizes = (
                layers.matrices,
                layers.clips,
                sizes.take(layers.outputs, axis=1),
            )
        return Geometry(matrices, clips, sizes, np.asarray(self.mirror, np.int64))

    def _routes(self, passes: Sequence[Pass]) -> Routes:
        first, own = passes[0], passes[0].plane_stages(1)
        if layers := self._layers(self._positions, first.matrices, first.clips):
            further = frames.to_stages(layers.matrices[self.count :], layers.clips[self.count :])
            own = np.concatenate([own, further])
        return Routes(own, passes[1:], self.sizes)

    def _clips(self) -> np.ndarray:
        return np.concatenate(self._fences[::-1], axis=1)

    def refuse(self, failing: np.ndarray, reason: Callable[[int], str]) -> None:
        if self._name_of is not None and failing.any():
            sample = int(failing.argmax())
            raise LoaderError(f"{self._name_of(sample)}: {reason(sample)}")

    def size_text(self, sample: int) -> str:
        return f"{self.sizes[0, sample]:.0f} x {self.sizes[1, sample]:.0f}"

    def finish(self, samples: np.ndarray) -> Plan:
        first, *later = self._passes.finish(self.sizes)
        steps: list[CanvasStep | Pass] = list(self.canvas_steps)
        for start, each in reversed(list(zip(self._starts, later, strict=True))):
            steps.insert(start, each)
        has_masks = self.scene is not None and BOX_MASKS in self.scene.columns
        return Plan(
            sizes=self.sizes,
            samples=samples,
            geometry=self._geometry(),
            first=first,
            layers=self._layers(samples, first.matrices, first.clips),
            of_sources=self.of_sources,
            canvas_steps=tuple(steps),
            float_steps=tuple(self.float_steps),
            label_steps=tuple(self.label_steps),
            scene=self.scene,
            routes=self._routes([first, *later]) if has_masks else None,
            unpadded=self.unpadded,
            is_fixed=not self._streams and self.unpadded is None,
        )

    def _layers(
        self, samples: np.ndarray, matrices: np.ndarray, clips: np.ndarray
    ) -> Layers | None:
        """A further layer shares its output's matrix and fences, but for the image's own."""
        if (further := self._further) is None:
            return None
        own = Layers(np.arange(self.count), samples, matrices, clips)
        outputs, into_own = further.outputs, further.matrices
        fences = np.hstack([clips[outputs, :-1], further.clips])
        fences[:, :-1, :6] = _after(fences[:, :-1, :6], into_own[:, None])
        further = further._replace(matrices=_after(matrices[outputs], into_own), clips=fences)
        return Layers._make(map(np.concatenate, zip(own, further, strict=True)))


def _after(matrices: np.ndarray, upright: np.ndarray) -> np.ndarray:
    """Their products with matrices that come first, and only scale and shift."""
    a, b, c, d, e, f = np.moveaxis(matrices, -1, 0)
    across, _, x, _, down, y = np.moveaxis(upright, -1, 0)
    rows = a * across, b * down, a * x + b * y + c, d * across, e * down, d * x + e * y + f
    return np.stack(rows, axis=-1)


def between(uniform: np.ndarray, interval: Numbers) -> np.ndarray:
    return interval[0] + uniform * (interval[1] - interval[0])


def tried_rectangles(plan: Planner, scale: Sequence[float], ratio: Sequence[float]) -> np.ndarray:
    """torchvision's ten tries at a rectangle of random area and shape: [2, 10, samples]."""
    uniform = plan.uniform(20)
    areas = between(uniform[:10], scale) * (plan.sizes[0] * plan.sizes[1])
    shapes = np.exp(between(uniform[10:], np.log(ratio)))
    return np.rint(np.sqrt([areas * shapes, areas / shapes]))
