"""What one view of one batch will be. It is plain data, so any back end could carry it out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from loader_server.fields.kind import Arrays, Geometry
from loader_server.pipeline.boxes import Scene


class Layers(NamedTuple):
    """Each layer is a stored sample, drawn into one output over the layers before it.

    Layer i is output i's own sample, whose labels the output has. Any further layers follow those.

    Attributes:
        outputs: The output of each.
        samples: Its number in the store.
        matrices: From its original to the output, both counted on pixel edges.
        clips: Its fences, from the last to the image's own: frames outside which it is padding.
    """

    outputs: np.ndarray
    samples: np.ndarray
    matrices: np.ndarray
    clips: np.ndarray


@dataclass
class Outputs:
    """What a view's steps act on.

    Attributes:
        final: The arrays that the client gets.
        work: The fields as their kinds write them: those same arrays, unless an op reshapes them.
        texts: The text fields' strings.
        level_terms: Three factors and three offsets that take grey levels to floats.
    """

    final: Arrays
    work: Arrays
    texts: dict[str, list[str]]
    size: tuple[int, int]
    level_terms: tuple[float, ...]
    name_of: Callable[[int], str]


class CanvasStep(Protocol):
    def apply(self, canvases: Arrays, sample: int, outputs: Outputs) -> None:
        """Change one sample's RGBX canvases, which are by field. The first is the image's."""


class FloatStep(Protocol):
    def apply(self, images: np.ndarray, outputs: Outputs) -> None:
        """Change the float images, which are [B, C, H, W]."""


class LabelStep(Protocol):
    def apply(self, outputs: Outputs) -> None: ...


class Inner(NamedTuple):
    """`steps` see only what lies within these fences, which are as a layer's `clips`."""

    steps: tuple[CanvasStep, ...]
    fences: np.ndarray


class Plan(NamedTuple):
    """Steps are values.

    Attributes:
        sizes: A row of the outputs' widths, and one of their heights.
        drawn: The layers by which images are drawn, if canvas steps take them the rest of the way.
        is_bilinear: For each output, whether that filter takes the place of the chain's.
        scene: The outputs' boxes, of all their layers.
        inner: The steps that come first, and leave some padding alone.
        unpadded: The `sizes` before `PadToBatch`.
    """

    sizes: np.ndarray
    layers: Layers
    canvas_steps: tuple[CanvasStep, ...]
    float_steps: tuple[FloatStep, ...]
    label_steps: tuple[LabelStep, ...]
    drawn: Layers | None = None
    is_bilinear: np.ndarray | None = None
    scene: Scene | None = None
    inner: Inner | None = None
    unpadded: np.ndarray | None = None

    @property
    def is_composed(self) -> bool:
        """Whether an output is put together from several patches."""
        return self.inner is not None or len(self.layers.outputs) > self.sizes.shape[1]

    def geometry(self, mirror: np.ndarray) -> Geometry:
        """That of the outputs' own samples."""
        own = slice(self.sizes.shape[1])
        return Geometry(self.layers.matrices[own], self.layers.clips[own], self.sizes, mirror)


def generator(seeds: np.ndarray, sample: int) -> np.random.Generator:
    """For the few steps that need more numbers than can be drawn ahead: see `Planner.seeds`."""
    return np.random.default_rng(seeds[:, sample].astype(np.uint64))
