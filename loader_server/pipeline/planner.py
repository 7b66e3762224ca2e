"""The plan of one view of one batch. Ops add to it in turn, each for its active samples."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from loader_client.protocol.changes import NUMPY, Change
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOX_MASKS
from loader_server.fields.kind import Arrays, Geometry
from loader_server.kernels import frames
from loader_server.pipeline.fills import Fills
from loader_server.pipeline.filters import Sampling
from loader_server.pipeline.objects import Routes, Scene
from loader_server.pipeline.passes import Framing, Numbers


class Layers(NamedTuple):
    """Each layer is a stored sample, drawn into one output over the layers before it.

    Layer i is output i's own sample. `samples` has the store's numbers of the further layers.
    `matrices` and `fences` are as in a `Pass`.
    """

    outputs: np.ndarray
    samples: np.ndarray
    matrices: np.ndarray
    fences: np.ndarray


@dataclass
class Outputs:
    """What a view's steps act on.

    Attributes:
        final: The arrays that the client gets.
        work: The fields as their kinds write them: those same arrays, unless an op reshapes them.
        level_terms: Factors and then offsets, for at least three bands, from grey levels to floats.
        inputs: The scale of each picture that is augmented, by its name. The first is the image.
        deferred: The changes that are left to the client, for each picture.
    """

    final: Arrays
    work: Arrays
    texts: dict[str, list[str]]
    size: tuple[int, int]
    level_terms: tuple[float, ...]
    name_of: Callable[[int], str]
    inputs: Mapping[str, int]
    mask_stride: int = 1
    deferred: dict[str, list[Change]] = field(default_factory=dict)

    def change(self, name: str, images: np.ndarray, change: Change) -> None:
        """Change a picture's floats, or leave that to the client if it is to make them."""
        if images.dtype == np.uint8:
            self.deferred.setdefault(name, []).append(change)
        else:
            change.apply(images, NUMPY)


class CanvasStep(Protocol):
    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        """Change one sample's canvases, which are by field: RGBX levels, or floats with bands."""


class FloatStep(Protocol):
    def apply(self, images: Arrays, outputs: Outputs) -> None:
        """Change the floats of the wanted `inputs`, which are [B, C, H, W] by field."""


@dataclass(eq=False)
class Planner(Framing):
    """One view's geometry so far, with its random numbers and its steps.

    Every op takes its random numbers whether or not it is active, so a sample's numbers never
    depend on the rest of its batch.

    Attributes:
        name_of: It names a sample in an error. Without it, this is a trial that refuses nothing.
        has_floats: The pixels are floats from the start.
        partners: The numbers, the sizes and the objects of the samples that a mosaic may add.
        fills: Each op's fills, by its `id`.
        unpadded: The `sizes` before `PadToBatch`.
        of_sources: The changes and amounts of the colour ops that come before all geometry.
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
    partners: tuple[np.ndarray, np.ndarray, Scene | None] | None = None
    default: Sampling = Sampling()
    fills: Mapping[int, Fills] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__(self.sizes, self.default)
        self.is_normalized, self.channels, self.draws = self.has_floats, 3, 0
        self.unpadded: np.ndarray | None = None
        self.pad_to_batch: Callable[[], None] | None = None
        # A mosaic's further layers have matrices into their outputs' own originals.
        self.further_layers: Layers | None = None
        self.float_steps: list[FloatStep] = []
        self.steps_after: dict[int, list[CanvasStep]] = defaultdict(list)
        self.of_sources: tuple[np.ndarray, np.ndarray] | None = None

    def uniform(self, count: int) -> np.ndarray:
        """Return `count` rows of fresh uniform numbers, with a column for each sample."""
        self.draws += 1
        return frames.uniform(self.key, self.positions, self.draws, count)

    def seeds(self) -> np.ndarray:
        """Return fresh seeds for `generator`."""
        return self.uniform(2) * 2.0**53

    def refuse(self, failing: np.ndarray, reason: Callable[[int], str]) -> None:
        if self.name_of is not None and failing.any():
            sample = int(failing.argmax())
            raise LoaderError(f"{self.name_of(sample)}: {reason(sample)}")

    @property
    def canvas_steps(self) -> list[CanvasStep]:
        """The steps that follow the last pass so far."""
        return self.steps_after[len(self._ended) - 1]

    def colour(self, active: np.ndarray, step: CanvasStep) -> None:
        """Add a step that changes the canvases of the active samples."""
        self._is_coloured |= active
        self.canvas_steps.append(step)

    def colour_sources(self, changes: np.ndarray, amounts: np.ndarray) -> None:
        """Make these changes to the stored pixels, in place of the canvas steps so far."""
        self.of_sources, self._is_coloured[:] = (changes, amounts), False
        self.steps_after.clear()

    def end_geometry(self) -> None:
        """Add the padding of `PadToBatch`, which waits so that ops plan for a sample's own size."""
        pad, self.pad_to_batch = self.pad_to_batch, None
        if pad is not None:
            pad()

    def layers(self, matrices: np.ndarray, fences: np.ndarray) -> Layers:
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
        layers = self.layers(self.matrices, np.concatenate(self.label_fences[::-1], axis=1))
        sizes, mirror = self.sizes.take(layers.outputs, axis=1), np.asarray(self.mirror, np.int64)
        return Geometry(layers.matrices, layers.fences, sizes, mirror)

    def routes(self) -> Routes | None:
        """Return how to draw the objects' masks into the present frame, if there are any."""
        if self.scene is None or BOX_MASKS not in self.scene.columns:
            return None
        first, *later = self.passes()
        _, _, matrices, fences = self.layers(first.matrices, first.fences)
        further = frames.to_stages(matrices[self.count :], fences[self.count :])
        return Routes(np.concatenate([first.stages(for_masks=True), further]), later, self.sizes)


def _after(matrices: np.ndarray, upright: np.ndarray) -> np.ndarray:
    """Return their products with matrices that come first, and only scale and shift."""
    a, b, c, d, e, f = np.moveaxis(matrices, -1, 0)
    across, _, x, _, down, y = np.moveaxis(upright, -1, 0)
    rows = a * across, b * down, a * x + b * y + c, d * across, e * down, d * x + e * y + f
    return np.stack(rows, axis=-1)


def size_text(sizes: np.ndarray, sample: int) -> str:
    return f"{sizes[0, sample]:.0f} x {sizes[1, sample]:.0f}"


def generator(seeds: np.ndarray, sample: int) -> np.random.Generator:
    """Return a sample's generator, for a step that needs more numbers than can be drawn ahead."""
    return np.random.default_rng(seeds[:, sample].astype(np.uint64))


def between(uniform: np.ndarray, interval: Numbers) -> np.ndarray:
    return interval[0] + uniform * (interval[1] - interval[0])


def tried_rectangles(plan: Planner, scale: Sequence[float], ratio: Sequence[float]) -> np.ndarray:
    """Return torchvision's ten tries at a rectangle of random area and shape: [2, 10, samples]."""
    uniform = plan.uniform(20)
    areas = between(uniform[:10], scale) * (plan.sizes[0] * plan.sizes[1])
    shapes = np.exp(between(uniform[10:], np.log(ratio)))
    return np.rint(np.sqrt([areas * shapes, areas / shapes]))
