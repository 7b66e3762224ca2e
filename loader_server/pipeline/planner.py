"""A plan in the making: ops change it one after another, each for the samples that are active."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOX_MASKS
from loader_server.fields.kind import Arrays, Geometry
from loader_server.kernels import frames
from loader_server.pipeline.fills import Fills
from loader_server.pipeline.filters import Sampling
from loader_server.pipeline.objects import Routes, Scene
from loader_server.pipeline.passes import Framing, Numbers, Pass
from loader_server.pipeline.plan import Adjustments, CanvasStep, FloatStep, Layers, Plan


class Partners(NamedTuple):
    """The further samples that a mosaic may take, in the order of their outputs."""

    samples: np.ndarray
    sizes: np.ndarray
    scene: Scene | None


@dataclass(eq=False)
class Planner(Framing):
    """One view's geometry so far, with its random numbers and its steps.

    Every op takes its random numbers whether or not it is active, so a sample's numbers never
    depend on the rest of its batch.

    Attributes:
        name_of: It names a sample in an error. Without it, this is a trial that refuses nothing.
        has_floats: The pixels are floats from the start.
        fills: Each op's fills, by its `id`.
    """

    key: int
    positions: np.ndarray
    sizes: np.ndarray
    labels: Arrays
    mixed_classes: int
    final_channels: int
    name_of: Callable[[int], str] | None
    mirror: Sequence[int] | np.ndarray = ()
    has_floats: bool = False
    scene: Scene | None = None
    partners: Partners | None = None
    default: Sampling = Sampling()
    fills: Mapping[int, Fills] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__(self.sizes, self.default)
        self.is_normalized, self.channels, self._draws = self.has_floats, 3, 0
        self.unpadded: np.ndarray | None = None
        self.pad_to_batch: Callable[[], None] | None = None
        # A mosaic's further layers have matrices into their outputs' own originals.
        self.further_layers: Layers | None = None
        self.float_steps: list[FloatStep] = []
        self._steps_after: dict[int, list[CanvasStep]] = defaultdict(list)
        self._of_sources: Adjustments | None = None

    def uniform(self, count: int) -> np.ndarray:
        """Return `count` rows of fresh uniform numbers, with a column for each sample."""
        self._draws += 1
        return frames.uniform(self.key, self.positions, self._draws, count)

    def seeds(self) -> np.ndarray:
        """Return fresh seeds for `plan.generator`."""
        return self.uniform(2) * 2.0**53

    def refuse(self, failing: np.ndarray, reason: Callable[[int], str]) -> None:
        if self.name_of is not None and failing.any():
            sample = int(failing.argmax())
            raise LoaderError(f"{self.name_of(sample)}: {reason(sample)}")

    @property
    def canvas_steps(self) -> list[CanvasStep]:
        """The steps that follow the last pass so far."""
        return self._steps_after[len(self._ended) - 1]

    def colour(self, active: np.ndarray, step: CanvasStep) -> None:
        """Add a step that changes the canvases of the active samples."""
        self._is_coloured |= active
        self.canvas_steps.append(step)

    def colour_sources(self, adjustments: Adjustments) -> None:
        """Make these adjustments to the stored pixels, in place of the canvas steps so far."""
        self._of_sources, self._is_coloured[:] = adjustments, False
        self._steps_after.clear()

    def end_geometry(self) -> None:
        """Add the padding of `PadToBatch`, which waits so that ops plan for a sample's own size."""
        pad, self.pad_to_batch = self.pad_to_batch, None
        if pad is not None:
            pad()

    def _layers(self, matrices: np.ndarray, fences: np.ndarray) -> Layers:
        """Return all layers. A further one shares its output's matrix, and all fences but one."""
        if (further := self.further_layers) is None:
            return Layers(np.arange(self.count), np.empty(0, np.int64), matrices, fences)
        their_fences = np.hstack([fences[further.outputs, :-1], further.fences])
        their_fences[:, :-1, :6] = _after(their_fences[:, :-1, :6], further.matrices[:, None])
        return Layers(
            np.concatenate([np.arange(self.count), further.outputs]),
            further.samples,
            np.concatenate([matrices, _after(matrices[further.outputs], further.matrices)]),
            np.concatenate([fences, their_fences]),
        )

    def geometry(self) -> Geometry:
        """Return how the labels of each layer move into the present frame."""
        layers = self._layers(self.matrices, np.concatenate(self.label_fences[::-1], axis=1))
        sizes, mirror = self.sizes.take(layers.outputs, axis=1), np.asarray(self.mirror, np.int64)
        return Geometry(layers.matrices, layers.fences, sizes, mirror)

    def routes(self) -> Routes | None:
        """Return the ways of the scene's masks into the present frame, if it has any."""
        if self.scene is None or BOX_MASKS not in self.scene.columns:
            return None
        first, *later = self.passes()
        _, _, matrices, fences = self._layers(first.matrices, first.fences)
        further = frames.to_stages(matrices[self.count :], fences[self.count :])
        return Routes(np.concatenate([first.stages(for_masks=True), further]), later, self.sizes)

    def finish(self) -> Plan:
        first, *later = self.passes()
        steps: list[CanvasStep | Pass] = list(self._steps_after[0])
        for number, next_pass in enumerate(later, 1):
            steps += [next_pass, *self._steps_after[number]]
        return Plan(
            sizes=self.sizes,
            geometry=self.geometry(),
            first=first,
            layers=self._layers(first.matrices, first.fences) if self.further_layers else None,
            of_sources=self._of_sources,
            canvas_steps=steps,
            float_steps=self.float_steps,
            scene=self.scene,
            routes=self.routes(),
            unpadded=self.unpadded,
            is_fixed=not self._draws and self.unpadded is None,
        )


def _after(matrices: np.ndarray, upright: np.ndarray) -> np.ndarray:
    """Return their products with matrices that come first, and only scale and shift."""
    a, b, c, d, e, f = np.moveaxis(matrices, -1, 0)
    across, _, x, _, down, y = np.moveaxis(upright, -1, 0)
    rows = a * across, b * down, a * x + b * y + c, d * across, e * down, d * x + e * y + f
    return np.stack(rows, axis=-1)


def between(uniform: np.ndarray, interval: Numbers) -> np.ndarray:
    return interval[0] + uniform * (interval[1] - interval[0])


def tried_rectangles(plan: Planner, scale: Sequence[float], ratio: Sequence[float]) -> np.ndarray:
    """Return torchvision's ten tries at a rectangle of random area and shape: [2, 10, samples]."""
    uniform = plan.uniform(20)
    areas = between(uniform[:10], scale) * (plan.sizes[0] * plan.sizes[1])
    shapes = np.exp(between(uniform[10:], np.log(ratio)))
    return np.rint(np.sqrt([areas * shapes, areas / shapes]))
