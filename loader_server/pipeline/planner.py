"""A plan in the making: ops change it one after another, each for the samples that are active."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.fields.kind import Arrays
from loader_server.kernels import frames, stages
from loader_server.pipeline.boxes import Scene
from loader_server.pipeline.plan import CanvasStep, FloatStep, Inner, LabelStep, Layers, Plan

_IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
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
    from the start. `scene` has the boxes that are left.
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
    ) -> None:
        self.scene, self.partners = scene, partners
        self.unpadded: np.ndarray | None = None
        self._inner: Inner | None = None
        self._further: Layers | None = None
        self.mirror, self.has_floats = mirror, has_floats
        self._key, self._positions, self._name_of = key, positions, name_of
        self.labels, self.mixed_classes, self.count = labels, mixed_classes, len(positions)
        self.matrices = np.empty((self.count, 6))
        self.matrices[:] = _IDENTITY
        self.sizes = originals.copy()
        self.everyone = np.ones(self.count, bool)
        self.is_normalized, self.channels, self.final_channels = has_floats, 3, final_channels
        self.is_bilinear: np.ndarray | None = None
        self._drawn: tuple[np.ndarray, np.ndarray] | None = None
        self.canvas_steps: list[CanvasStep] = []
        self.float_steps: list[FloatStep] = []
        self.label_steps: list[LabelStep] = []
        self._fences: list[np.ndarray] = []
        self._streams = 0
        self.fence(self.everyone, stages.CONSTANT)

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
        if size is not None:
            sizes = np.empty_like(self.sizes)
            sizes[0], sizes[1] = size
            self.sizes = sizes if active is self.everyone else np.where(active, sizes, self.sizes)

    def fence(self, active: np.ndarray, mode: int) -> None:
        """From here on, what lies outside the present frame is padding."""
        self._fences.append(_fence(self.matrices, self.sizes, active * mode))

    def spare_padding(self, active: np.ndarray) -> None:
        """The canvas steps so far shall leave alone what lies outside the present frame."""
        frame = _fence(self.matrices, self.sizes, active * stages.CONSTANT)
        if self._inner:
            self._inner = Inner(self._inner.steps, np.hstack([frame, self._inner.fences]))
        elif self.canvas_steps:
            self._inner, self.canvas_steps = Inner(tuple(self.canvas_steps), frame), []

    def add_layers(
        self, outputs: np.ndarray, samples: np.ndarray, sizes: np.ndarray, into_own: np.ndarray
    ) -> None:
        """Samples of these `sizes`, with their matrices into their outputs' own originals."""
        own_fences = _fence(_IDENTITY, sizes, stages.CONSTANT)
        self._further = Layers(outputs, samples, into_own, own_fences)

    def placed_boxes(self) -> np.ndarray:
        """Those of `scene` in the present frame, with zeros for the ones that are gone."""
        assert self.scene is not None
        return self.scene.placed(self.matrices, self._clips(), self.sizes)

    def end_drawing(self) -> None:
        """Later moves are for the labels alone. Canvas steps do the same to the images."""
        self._drawn = self._drawn or (self.matrices.copy(), self._clips())

    def _clips(self) -> np.ndarray:
        return np.concatenate(self._fences[::-1], axis=1)

    def refuse(self, failing: np.ndarray, reason: Callable[[int], str]) -> None:
        if self._name_of is not None and failing.any():
            sample = int(failing.argmax())
            raise LoaderError(f"{self._name_of(sample)}: {reason(sample)}")

    def size_text(self, sample: int) -> str:
        return f"{self.sizes[0, sample]:.0f} x {self.sizes[1, sample]:.0f}"

    def finish(self, samples: np.ndarray) -> Plan:
        layers = self._layers(samples, self.matrices, self._clips())
        drawn = self._layers(samples, *self._drawn) if self._drawn else None
        steps = tuple(self.canvas_steps), tuple(self.float_steps), tuple(self.label_steps)
        return Plan(
            self.sizes,
            layers,
            *steps,
            drawn,
            self.is_bilinear,
            self.scene,
            self._inner,
            self.unpadded,
        )

    def _layers(self, samples: np.ndarray, matrices: np.ndarray, clips: np.ndarray) -> Layers:
        """A further layer shares its output's matrix and fences, but for the image's own."""
        own = Layers(np.arange(self.count), samples, matrices, clips)
        if (further := self._further) is None:
            return own
        outputs, into_own = further.outputs, further.matrices
        fences = np.hstack([clips[outputs, :-1], further.clips])
        fences[:, :-1, :6] = _after(fences[:, :-1, :6], into_own[:, None])
        further = further._replace(matrices=_after(matrices[outputs], into_own), clips=fences)
        return Layers._make(map(np.concatenate, zip(own, further, strict=True)))


def _fence(matrices: np.ndarray, sizes: np.ndarray, modes: Number) -> np.ndarray:
    fence = np.empty((sizes.shape[1], 1, 9))
    fence[:, 0, :6], fence[:, 0, 6:8], fence[:, 0, 8] = matrices, sizes.T, modes
    return fence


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
