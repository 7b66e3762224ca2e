"""One view of one sample, on its way through the steps."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.protocol.fields import BOXES
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import IMAGE_SIZE
from loader_server.pipeline.steps import box_lists

IMAGES = ("image", "target_image")
PLANES = ("mask", "depth")
POINTS = ("landmarks", LABELLED, VISIBLE)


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
    """`values` is by batch key: pictures under `IMAGES`, and else arrays and strings.

    Attributes:
        size: The width and the height of the frame that its labels lie in.
        place: In its batch.
        key: Its random numbers follow from this.
        is_taken_back: False once a native end has had to run in Python.
        has_chosen_types: True once an `@op` function has returned both the image and its target.
    """

    values: dict[str, Any]
    size: tuple[int, int]
    place: int
    key: int
    turn: Turn
    is_taken_back: bool = True
    has_chosen_types: bool = False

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
        if BOXES in values:
            box_lists.cut_to(values, size)
        if IMAGE_SIZE.name in values:  # Nothing tells any more where the padding lies.
            values[IMAGE_SIZE.name] = np.array(size[::-1], np.int64)
        if "box" in values:
            values["box"] = np.clip(values["box"], 0, size * 2).astype(np.float32)
