"""What one view of one batch will be. It is plain data, so any back end could carry it out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from loader_server.fields.kind import Arrays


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


class Plan(NamedTuple):
    """Steps are values.

    Attributes:
        sizes: A row of the outputs' widths, and one of their heights.
        drawn: The layers by which images are drawn, if canvas steps take them the rest of the way.
        is_bilinear: For each output, whether that filter takes the place of the chain's.
    """

    sizes: np.ndarray
    layers: Layers
    canvas_steps: tuple[CanvasStep, ...]
    float_steps: tuple[FloatStep, ...]
    label_steps: tuple[LabelStep, ...]
    drawn: Layers | None = None
    is_bilinear: np.ndarray | None = None


def generator(seeds: np.ndarray, sample: int) -> np.random.Generator:
    """For the few steps that need more numbers than can be drawn ahead: see `Planner.seeds`."""
    return np.random.default_rng(seeds[:, sample].astype(np.uint64))
