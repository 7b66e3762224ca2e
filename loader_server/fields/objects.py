"""Any number of objects for each sample. One object has a schema of its own, its `members`.

The field's shape is the most objects in a sample and the points of each, and its names are those
of the classes. A store keeps a sample's records end to end, as it does a text's bytes, and its
masks as a further text.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import (
    ANY_COUNT,
    ANY_LENGTH,
    BITS,
    BOX_CROWD,
    BOX_KEYS,
    BOX_LABELS,
    BOX_LANDMARKS,
    BOX_MASKS,
    BOXES,
    Field,
    Schema,
)
from loader_server.fields.boxes import Boxes
from loader_server.fields.classes import Classes
from loader_server.fields.kind import Arrays, Kind
from loader_server.fields.numbers import Numbers
from loader_server.fields.points import LABELLED, Points
from loader_server.fields.text import BLANK_BYTES

_CLASSES = Classes()
_KINDS = {kind.name: kind for kind in (Boxes(), _CLASSES, Numbers(), Points())}
# A record has these names for the columns of an object's members.
_IN_RECORD = {BOXES: "box", BOX_LABELS: "label", BOX_CROWD: "crowd", BOX_LANDMARKS: "points"}
MASKS = Field(BOX_MASKS, "instance masks", BITS, (ANY_COUNT, ANY_LENGTH, ANY_LENGTH), drawn="tints")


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
        """Each box's sample."""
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
        points = Field(BOX_LANDMARKS, Points.name, shape=(field.shape[1], 2))
        members = (
            Field(BOXES, Boxes.name, shape=(4,), drawn=field.drawn),
            Field(BOX_LABELS, Classes.name, "int64", names=field.names),
            Field(BOX_CROWD, Numbers.name, "bool"),
        )
        return Schema([*members, points] if field.shape[1] else members)

    def columns(self, field: Field, boxes: BoxList) -> Arrays:
        """Return what the members' kinds read, with a row for each object."""
        names = {key: _IN_RECORD[key] for key in self.members(field).names}
        names |= {LABELLED: LABELLED} if field.shape[1] else {}
        return {key: boxes.records[name].copy() for key, name in names.items()}

    def outputs(self, field: Field) -> tuple[Field, ...]:
        written = (
            key for member in self.members(field) for key in _KINDS[member.kind].outputs(member)
        )
        keys = [
            replace(key, name=key_of(key.name), shape=(ANY_COUNT, *key.shape)) for key in written
        ]
        return *(key for key in keys if key.name in BOX_KEYS), *([MASKS] if field.has_masks else [])

    def encode(self, field: Field, boxes: BoxList) -> list[bytes]:
        """Each sample's records."""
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
        """With the classes as they are stored: see `Classes.decoder`."""
        dtype = record_type(field.shape[1])
        counts = np.array([len(each) // dtype.itemsize for each in samples], np.int64)
        return BoxList(
            np.frombuffer(bytearray().join(x for x in samples if x != BLANK_BYTES), dtype), counts
        )
