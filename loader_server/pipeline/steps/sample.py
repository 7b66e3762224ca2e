"""One view of one sample, on its way through the steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.protocol import hashing
from loader_client.protocol.fields import BANDS, Schema
from loader_server.fields.image import Raster
from loader_server.fields.mask import Depth, Mask
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import IMAGE_SIZE
from loader_server.pipeline.steps import box_lists

POINTS = ("landmarks", LABELLED, VISIBLE)


class PixelKeys:
    """The names of the pixel fields that the steps get, by what happens to them.

    Attributes:
        inputs: The pictures that are augmented, with their scales. The first is the image.
        pictures: Those and the targets.
        planes: All others, which only follow the geometry.
        deep: The fields of the pictures that have other bands or bits than 8-bit RGB.
        bits: How many of its 16 bits such a picture uses.
    """

    def __init__(self, schema: Schema, bits: int) -> None:
        self.bits = bits
        self.inputs = {field.name: field.scale for field in schema.inputs}
        self.pictures = [field.name for field in schema.pictures]
        self.masks, self.depths, self.rasters = (
            [field.name for field in schema.of_kind(kind.name)] for kind in (Mask, Depth, Raster)
        )
        self.planes = [*self.masks, *self.depths, *self.rasters]
        self.deep = {field.name: field for field in schema.of_kind(BANDS)}

    def deep_of(self, reading: str) -> list[str]:
        return [name for name, field in self.deep.items() if field.reading == reading]


@dataclass
class Turn:
    """What the samples of one batch share. `plans` keeps what was planned for all of them."""

    seed: int
    epoch: int
    positions: np.ndarray
    partners: np.ndarray | None = None
    plans: dict[object, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


@dataclass
class Sample:
    """`values` is by batch key: pictures under those of `keys`, and else arrays and strings.

    Attributes:
        size: The width and the height of the frame that its labels lie in.
        place: In its batch.
        key: Its random numbers follow from this.
        seed: It seeds all the generators that a step may draw from.
        is_taken_back: False once a native end has had to run in Python.
        has_chosen_types: True once an `@op` function has returned both the image and its target.
    """

    values: dict[str, Any]
    size: tuple[int, int]
    place: int
    key: int
    turn: Turn
    keys: PixelKeys
    seed: Callable[[int], None]
    is_taken_back: bool = True
    has_chosen_types: bool = False
    _repeats: int = 0

    def repeat_draws(self, is_first: bool) -> None:
        """Let a step draw for this picture what it has drawn for the first."""
        self._repeats += is_first
        self.seed(hashing.key(self.key, 2**33 + self._repeats))

    def note_move(self, size: tuple[int, int]) -> None:
        """Its pixels may have moved, and its labels with them, into a frame of this size."""
        self.size, values = size, self.values
        if "affine" in values:
            values["affine"] = np.zeros((2, 3), np.float32)
        if "landmarks" in values:
            points = values["landmarks"]
            is_inside = ((points >= -0.5) & (points <= np.subtract(size, 0.5))).all(axis=-1)
            values[VISIBLE] = values[VISIBLE] & values[LABELLED] & is_inside
            values["landmarks"] = np.where(values[LABELLED][:, None], points, 0).astype(np.float32)
        box_lists.cut_to(values, size)
        if IMAGE_SIZE.name in values:  # Nothing tells any more where the padding lies.
            values[IMAGE_SIZE.name] = np.array(size[::-1], np.int64)
