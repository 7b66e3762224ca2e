"""A sample's one box, or any number of objects, each of which has the schema `members`.

The shape of a field of objects is the most in a sample and the points of each, and its names are
those of the classes. A store keeps a sample's records end to end, as it does a text's bytes, and
its masks as a further text.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from loader_client.protocol import fields as keys
from loader_client.protocol.fields import ANY_COUNT, ANY_LENGTH, BITS, BOX_KEYS, Field, Schema
from loader_server import kernels
from loader_server.fields.classes import Classes
from loader_server.fields.kind import BLANK_BYTES, Arrays, Geometry, Kind, LabelKind, Numbers
from loader_server.fields.points import Points


class Boxes(LabelKind):
    """A box is x1, y1, x2 and y2, counted on pixel edges."""

    name = "boxes"
    is_moved = True

    def write(self, field: Field, columns: Arrays, geometry: Geometry, out: Arrays) -> None:
        out[field.name][:] = self.moved(columns[field.name], geometry)[0]

    @staticmethod
    def moved(boxes: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes in their outputs, and the share that is left of each."""
        out, shares = np.empty_like(boxes), np.empty(len(boxes))
        kernels.frames.move_boxes(*geometry[:3], boxes, out, shares)
        return out, shares

    @staticmethod
    def shares(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return how much of each box lies on an image of its size."""
        box = boxes.astype(np.float64)
        cut = np.clip(box[:, 2:], 0, sizes) - np.clip(box[:, :2], 0, sizes)
        area = (box[:, 2:] - box[:, :2]).prod(axis=1)
        return np.where(area > 0, cut.prod(axis=1) / np.maximum(area, 1e-9), 1.0)


_CLASSES = Classes()
_KINDS = {kind.name: kind for kind in (Boxes(), _CLASSES, Numbers(), Points())}
_MASKS_SHAPE = ANY_COUNT, ANY_LENGTH, ANY_LENGTH
MASKS = Field(keys.BOX_MASKS, "instance masks", BITS, _MASKS_SHAPE, drawn="tints")


def key_of(name: str) -> str:
    """Return the batch key of what a member's kind writes under this name."""
    return name if name in BOX_KEYS else f"box_{name}"


@functools.cache
def record_type(points: int) -> np.dtype:
    of_points = [("points", "<f4", (points, 2)), ("labelled", "?", (points,))]
    return np.dtype([("box", "<f4", (4,)), ("label", "<i8"), ("crowd", "?"), *of_points])


@dataclass(frozen=True)
class BoxList:
    """Samples' boxes end to end. `records` have the fields of `record_type`, and perhaps more.

    In a build, `is_blank` may mark the samples whose boxes are unknown. `masks` has an entry for
    each box, or None: a `Segmentation` in a source, and an `InstanceMask` in a store.
    """

    records: np.ndarray
    counts: np.ndarray
    is_blank: np.ndarray | None = None
    masks: np.ndarray | None = None

    @property
    def owners(self) -> np.ndarray:
        """The number of each box's sample."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def num_points(self) -> int:
        return int(self.records["points"].shape[1])

    def select(self, samples: np.ndarray) -> "BoxList":
        starts, counts = (self.counts.cumsum() - self.counts)[samples], self.counts[samples]
        shifts = np.repeat(starts - (counts.cumsum() - counts), counts)
        is_blank = None if self.is_blank is None else self.is_blank[samples]
        boxes = np.arange(len(shifts)) + shifts
        masks = None if self.masks is None else self.masks[boxes]
        return BoxList(self.records[boxes], counts, is_blank, masks)

    @staticmethod
    def concatenate(parts: Sequence["BoxList"]) -> "BoxList":
        records, counts = [part.records for part in parts], [part.counts for part in parts]
        return BoxList(np.concatenate(records), np.concatenate(counts))


class Objects(Kind):
    name = "objects"
    other_keys = BOX_KEYS[1:]
    is_moved = True

    def field(self, name: str, boxes: BoxList, classes: Sequence[str], drawn: str) -> Field:
        shape = int(boxes.counts.max(initial=0)), boxes.num_points
        field = Field(name, self.name, shape=shape, names=tuple(classes), drawn=drawn)
        return replace(field, has_masks=boxes.masks is not None)

    def members(self, field: Field) -> Schema:
        """Return the fields of one object. The first is its box."""
        points = Field(keys.BOX_LANDMARKS, Points.name, shape=(field.shape[1], 2))
        members = (
            Field(keys.BOXES, Boxes.name, shape=(4,), drawn=field.drawn),
            Field(keys.BOX_LABELS, Classes.name, "int64", names=field.names),
            Field(keys.BOX_CROWD, Numbers.name, "bool"),
        )
        return Schema([*members, points] if field.shape[1] else members)

    def columns(self, field: Field, boxes: BoxList) -> Arrays:
        """Return what the members' kinds read. Their columns are in the order of a record's."""
        names = [x.name for one in self.members(field) for x in _KINDS[one.kind].columns(one)]
        in_record = zip(names, record_type(field.shape[1]).names or (), strict=False)
        return {name: boxes.records[part].copy() for name, part in in_record}

    def outputs(self, field: Field) -> tuple[Field, ...]:
        written = [x for member in self.members(field) for x in _KINDS[member.kind].outputs(member)]
        listed = [replace(x, name=key_of(x.name), shape=(ANY_COUNT, *x.shape)) for x in written]
        return *(x for x in listed if x.name in BOX_KEYS), *([MASKS] if field.has_masks else [])

    def encode(self, field: Field, boxes: BoxList) -> list[bytes]:
        """Return each sample's records as bytes."""
        records = np.empty(len(boxes.records), record_type(field.shape[1]))
        for name in records.dtype.names or ():
            records[name] = boxes.records[name]
        records["label"] = _CLASSES.encode(field, {field.name: records["label"]})[field.name]
        data, ends = records.tobytes(), (boxes.counts.cumsum() * records.itemsize).tolist()
        samples = [data[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]
        for row in () if boxes.is_blank is None else np.flatnonzero(boxes.is_blank):
            samples[row] = BLANK_BYTES
        return samples

    def decode(self, field: Field, samples: Sequence[bytes]) -> BoxList:
        """Undo `encode`, but leave the classes as they are stored: see `Classes.decoder`."""
        dtype = record_type(field.shape[1])
        counts = np.array([len(data) // dtype.itemsize for data in samples], np.int64)
        records = bytearray().join(data for data in samples if data != BLANK_BYTES)
        return BoxList(np.frombuffer(records, dtype), counts)
