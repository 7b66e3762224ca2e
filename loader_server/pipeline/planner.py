"""A plan in the making: ops change it one after another, each for the samples that are active."""

from collections.abc import Callable, Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.fields.kind import Arrays
from loader_server.kernels import frames, stages
from loader_server.pipeline.plan import CanvasStep, FloatStep, LabelStep, Layers, Plan

_IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
# One number for all samples, or a row with one for each.
Number = float | np.ndarray
# Several of those, such as an x and a y.
Numbers = Sequence[Number] | np.ndarray


class Planner:
    """`matrices` lead from the original image to the frame so far, and `sizes` are that frame's.

    Every op takes its random numbers whether or not it is active, so a sample's numbers never
    depend on the rest of its batch. Without `name_of` it is a trial, which refuses nothing.
    `mirror[k]` is the point that a mirror puts in place k. With `has_floats`, the pixels are floats
    from the start.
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
    ) -> None:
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
        fence = np.empty((self.count, 1, 9))
        fence[:, 0, :6], fence[:, 0, 6:8] = self.matrices, self.sizes.T
        fence[:, 0, 8] = active * mode
        self._fences.append(fence)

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
        outputs = np.arange(self.count)
        layers = Layers(outputs, samples, self.matrices, self._clips())
        drawn = Layers(outputs, samples, *self._drawn) if self._drawn else None
        steps = tuple(self.canvas_steps), tuple(self.float_steps), tuple(self.label_steps)
        return Plan(self.sizes, layers, *steps, drawn, self.is_bilinear)


def between(uniform: np.ndarray, interval: Numbers) -> np.ndarray:
    return interval[0] + uniform * (interval[1] - interval[0])


def tried_rectangles(plan: Planner, scale: Sequence[float], ratio: Sequence[float]) -> np.ndarray:
    """torchvision's ten tries at a rectangle of random area and shape: [2, 10, samples]."""
    uniform = plan.uniform(20)
    areas = between(uniform[:10], scale) * (plan.sizes[0] * plan.sizes[1])
    shapes = np.exp(between(uniform[10:], np.log(ratio)))
    return np.rint(np.sqrt([areas * shapes, areas / shapes]))
