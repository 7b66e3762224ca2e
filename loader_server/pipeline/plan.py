"""What one view of one batch will be. It is plain data, so any back end could carry it out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from loader_client.protocol.changes import NUMPY, Change
from loader_server.fields.kind import Arrays, Geometry
from loader_server.pipeline.objects import Routes, Scene
from loader_server.pipeline.passes import Pass

# These are the changes and the amounts that `colour.adjust` takes.
Adjustments = tuple[np.ndarray, np.ndarray]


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


class Plan(NamedTuple):
    """A finished `Planner`.

    Attributes:
        sizes: A row of the outputs' widths, and one of their heights.
        geometry: How the labels of each layer move. The outputs' own come first.
        first: The pass that reads the store. Any further ones stand among `canvas_steps`.
        layers: What that pass draws, if its outputs are put together from several samples.
        of_sources: The colour changes that come before all geometry.
        unpadded: The `sizes` before `PadToBatch`.
        is_fixed: No op drew a random number, and no sample depends on the rest of its batch.
    """

    sizes: np.ndarray
    geometry: Geometry
    first: Pass
    layers: Layers | None
    of_sources: Adjustments | None
    canvas_steps: Sequence[CanvasStep | Pass]
    float_steps: Sequence[FloatStep]
    scene: Scene | None
    routes: Routes | None
    unpadded: np.ndarray | None
    is_fixed: bool

    @property
    def passes(self) -> list[Pass]:
        return [self.first, *(step for step in self.canvas_steps if isinstance(step, Pass))]


def generator(seeds: np.ndarray, sample: int) -> np.random.Generator:
    """Return a sample's generator, for a step that needs more numbers than can be drawn ahead."""
    return np.random.default_rng(seeds[:, sample].astype(np.uint64))
