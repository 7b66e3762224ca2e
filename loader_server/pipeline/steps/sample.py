"""One view of one sample on its way through the steps, and how its labels are kept in order.

Its boxes have no padding here. Libraries move its landmarks, but do not swap left and right.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol import fields
from loader_client.protocol.fields import BOX_LANDMARKS, BOX_MASKS, BOX_VISIBLE, BOXES
from loader_server import kernels
from loader_server.fields.image import Raster
from loader_server.fields.mask import Depth, Mask
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import IMAGE_SIZE, kind_of

# These fractions of a frame show whether a transform mirrors it.
PROBES = np.array([[0.4, 0.4], [0.6, 0.4], [0.4, 0.6]], np.float32)


class Misfit(Exception):
    """A step's result cannot be used. Its text follows "The Python step NAME, on SAMPLE,"."""


class SampleKeys:
    """The keys that the steps get, by what happens to them.

    Attributes:
        mirror: Each landmark's mirror image, or None where the pairs are unknown.
        bits: How many of its 16 bits a deep picture uses.
        moved: The fields that must follow the image's pixels.
        inputs: The pictures that are augmented, with their scales. The first is the image.
        pictures: Those and the targets.
        planes: All other pixels, which only follow the geometry.
        deep: The fields of the pictures that have other bands or bits than 8-bit RGB.
    """

    def __init__(
        self, names: list[str], stored: fields.Schema, mirror: Sequence[int] | None, bits: int
    ) -> None:
        self.names, self.mirror, self.bits = names, mirror, bits
        schema = fields.Schema(field for field in stored if field.name in names)
        self.moved = [field for field in schema[1:] if kind_of(field).is_moved]
        self.inputs = {field.name: field.scale for field in schema.inputs}
        self.pictures = [field.name for field in schema.pictures]
        self.masks, self.depths, self.rasters = (
            [field.name for field in schema.of_kind(kind.name)] for kind in (Mask, Depth, Raster)
        )
        self.planes = [*self.masks, *self.depths, *self.rasters]
        self.deep = {field.name: field for field in schema.of_kind(fields.BANDS)}

    def deep_of(self, reading: str) -> list[str]:
        return [name for name, field in self.deep.items() if field.reading == reading]


@dataclass
class Turn:
    """What the samples of one batch share. `plans` keeps what was planned for all of them."""

    seed: int
    epoch: int
    positions: np.ndarray
    partners: np.ndarray | None
    name_of: Callable[[int], str]
    plans: dict[object, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


class PointRows(NamedTuple):
    """A sample's landmarks, or the points of all its boxes, as rows.

    `pairs` has the row of each point's mirror image, or is None if the pairs are unknown.
    """

    places: np.ndarray
    is_labelled: np.ndarray
    pairs: np.ndarray | None

    def infer_move(self, after: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return the row that each point came from, and whether the pairs have yet to swap.

        This is for the user's own code, which may have swapped the pairs itself.
        """
        (places, is_labelled, pairs), is_kept = self, np.isfinite(after).all(axis=1)
        may_be_done = pairs is not None and is_kept.all() and is_mirrored(places[pairs], after)
        if may_be_done and _residual(places[pairs], after) + 1e-3 < _residual(places, after) / 2:
            return np.asarray(pairs), False
        witnesses = is_kept & is_labelled if (is_kept & is_labelled).sum() >= 3 else is_kept
        return np.arange(len(places)), is_mirrored(places[witnesses], after[witnesses])


@dataclass
class Sample:
    """One view of one sample.

    Attributes:
        values: Its pictures, arrays and strings, by batch key.
        size: The width and the height of the frame that its labels lie in.
        place: Its place in its batch.
        key: The number from which all its random numbers follow.
        repeats: How many steps have been called for each of its pictures in turn.
        is_taken_back: False once a native end has had to run in Python.
        has_chosen_types: True once an `@op` function has returned both the image and its target.
    """

    values: dict[str, Any]
    size: tuple[int, int]
    place: int
    key: int
    turn: Turn
    repeats: int = 0
    is_taken_back: bool = True
    has_chosen_types: bool = False

    def note_move(self, size: tuple[int, int]) -> None:
        """Cut the labels to a frame of this size, into which a step may have moved them."""
        self.size, values = size, self.values
        if "affine" in values:
            values["affine"] = np.zeros((2, 3), np.float32)
        if IMAGE_SIZE.name in values:  # Nothing tells any more where the padding lies.
            values[IMAGE_SIZE.name] = np.array(size[::-1], np.int64)
        if "landmarks" in values:
            points = values["landmarks"]
            values[VISIBLE] = values[VISIBLE] & values[LABELLED] & are_inside(points, size)
            values["landmarks"] = np.where(values[LABELLED][:, None], points, 0).astype(np.float32)
        for key in values.keys() & {"box", BOXES}:
            values[key] = np.clip(values[key], 0, size * 2).astype(np.float32)
        if BOXES in values:
            self.keep_boxes(have_area(values[BOXES]))
        if BOX_LANDMARKS in values:
            values[BOX_VISIBLE] = values[BOX_VISIBLE] & are_inside(values[BOX_LANDMARKS], size)

    def keep_boxes(self, which: np.ndarray) -> None:
        """Keep these boxes, given by flags or by numbers, with all that belongs to them."""
        for key in self.values.keys() & fields.BOX_KEYS:
            self.values[key] = self.values[key][which]

    def fit_boxes_to_masks(self, before: np.ndarray | None) -> None:
        """If a step has changed the masks, make each box that is left the box of its mask."""
        if before is not None and not np.array_equal(before, masks := self.values[BOX_MASKS]):
            bounds = [kernels.instances.bounds(np.packbits(mask, axis=-1)) for mask in masks]
            is_left = have_area(self.values[BOXES])[:, None]
            self.values[BOXES] = np.reshape(bounds, (-1, 4)).astype(np.float32) * is_left

    def points(self, mirror: Sequence[int] | None) -> PointRows | None:
        if BOX_LANDMARKS in self.values:  # A point without a label is 0, 0, and not visible.
            places = self.values[BOX_LANDMARKS]
            is_labelled = self.values[BOX_VISIBLE] | places.any(axis=-1)
        elif "landmarks" in self.values:
            places, is_labelled = self.values["landmarks"], self.values[LABELLED]
        else:
            return None
        rows = np.arange(is_labelled.size).reshape(is_labelled.shape)
        pairs = None if mirror is None else rows.take(mirror, axis=-1).ravel()
        return PointRows(places.reshape(-1, 2), is_labelled.ravel(), pairs)

    def put_points(
        self, before: PointRows, after: np.ndarray, origins: np.ndarray, must_swap: bool
    ) -> None:
        """Store moved points, each with the flags of its origin. A NaN loses its label."""
        if must_swap:
            if before.pairs is None:
                raise Misfit(
                    "mirrors the image, and it is not known which landmarks swap. Start the server "
                    "with --landmark-scheme FILE (a pair a line) or --landmark-scheme none."
                )
            after, origins = after[before.pairs], origins[before.pairs]
        values, of_boxes = self.values, BOX_VISIBLE in self.values
        key, visible = (BOX_LANDMARKS, BOX_VISIBLE) if of_boxes else ("landmarks", VISIBLE)
        shape = values[visible].shape
        is_labelled = (before.is_labelled[origins] & np.isfinite(after).all(axis=1)).reshape(shape)
        values[key] = np.where(is_labelled[..., None], after.reshape(*shape, 2), 0).astype("f4")
        values[visible] = values[visible].ravel()[origins].reshape(shape) & is_labelled
        if not of_boxes:
            values[LABELLED] = is_labelled


def are_inside(points: np.ndarray, size: tuple[int, int]) -> Any:
    return ((points >= -0.5) & (points <= np.subtract(size, 0.5))).all(axis=-1)


def have_area(boxes: np.ndarray) -> Any:
    return (boxes[:, 2:4] > boxes[:, :2]).all(axis=1)


def is_mirrored(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether the linear map that fits these points best turns them over."""
    if len(before) < 3 or len(before) != len(after):
        return False
    (a, b), (d, e) = (before - before.mean(axis=0)).T @ (after - after.mean(axis=0))
    return bool(a * e - b * d < -1e-6 * (abs(a * e) + abs(b * d)))


def _residual(before: np.ndarray, after: np.ndarray) -> float:
    """Return how far the best affine map leaves these points from their places."""
    given = np.column_stack([before, np.ones(len(before))])
    return float(np.abs(given @ np.linalg.lstsq(given, after, rcond=None)[0] - after).mean())
