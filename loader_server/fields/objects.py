"""Any number of boxes for each sample, each with its class, its crowd flag and its points.

The field's shape is the most boxes in a sample and the points of each, and its names are those of
the classes. A store keeps a sample's records end to end, as it does a text's bytes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loader_client.protocol.fields import (
    ANY_COUNT,
    BOX_CROWD,
    BOX_KEYS,
    BOX_LABELS,
    BOX_LANDMARKS,
    BOX_VISIBLE,
    Field,
)
from loader_server.fields.boxes import Boxes
from loader_server.fields.classes import Classes
from loader_server.fields.kind import Kind
from loader_server.fields.numbers import Numbers
from loader_server.fields.points import Points
from loader_server.fields.text import BLANK_BYTES

_CLASSES = Classes()


@functools.cache
def record_type(points: int) -> np.dtype:
    of_points = [("points", "<f4", (points, 2)), ("labelled", "?", (points,))]
    return np.dtype([("box", "<f4", (4,)), ("label", "<i8"), ("crowd", "?"), *of_points])


@dataclass(frozen=True)
class BoxList:
    """Samples' boxes end to end. `records` have the fields of `record_type`, and perhaps more.

    In a build, `is_blank` may mark the samples whose boxes are unknown.
    """

    records: np.ndarray
    counts: np.ndarray
    is_blank: np.ndarray | None = None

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
        return BoxList(self.records[np.arange(len(shifts)) + shifts], counts, is_blank)

    def keeping(self, is_kept: np.ndarray) -> "BoxList":
        """The same samples, with only these of their boxes."""
        counts = np.bincount(self.owners[is_kept], minlength=len(self.counts))
        return BoxList(self.records[is_kept], counts)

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
        return Field(name, self.name, shape=shape, names=tuple(classes), drawn=drawn)

    def outputs(self, field: Field) -> tuple[Field, ...]:
        points = field.shape[1]
        keys = (
            Field(field.name, Boxes.name, shape=(ANY_COUNT, 4), drawn=field.drawn),
            Field(BOX_LABELS, Classes.name, "int64", (ANY_COUNT,), names=field.names),
            Field(BOX_CROWD, Numbers.name, "bool", (ANY_COUNT,)),
            Field(BOX_LANDMARKS, Points.name, shape=(ANY_COUNT, points, 2)),
            Field(BOX_VISIBLE, Numbers.name, "bool", (ANY_COUNT, points)),
        )
        return keys if points else keys[:3]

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
