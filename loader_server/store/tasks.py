"""The distinct images of some samples, and what encoding each of them gives."""

from collections.abc import Mapping

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.fields import Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Size, Subject
from loader_server.fields.kind import Facts, LabelKind, PixelKind
from loader_server.fields.table import having
from loader_server.sources.samples import Samples
from loader_server.store import frames
from loader_server.store.frames import Evidence, Exif


class Task(msgspec.Struct, array_like=True, gc=False):
    """An image with its further files, for all the samples that have these files.

    Attributes:
        references: There is one for each pixel field.
        subjects: These are in a `frame` of that size, or in pixels if it is zero.
        evidence: It is None if no label depends on the image's rotation.
    """

    references: tuple[bytes, ...]
    subjects: list[Subject] = []
    frame: tuple[float, float] = (0, 0)
    evidence: Evidence | None = None


class Encoded(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A blob and facts for each pixel field, and the image's quick renditions.

    The blobs' offsets count from `start`, in the bytes that come with it.

    Attributes:
        crops: There is one for each subject, or None.
        copies: There is one for each of `Settings.copy_sides`, or None.
        original_length: So many of the last bytes are the image's file, which lies behind quick
            renditions. A store keeps those bytes in a shard of originals, at `original_start`.
    """

    start: int
    length: int
    size: Size
    blobs: list[Blob]
    facts: list[Facts]
    crops: list[Blob | None]
    copies: list[Blob | None] = []
    original_length: int = 0
    original_start: int = 0
    exif: Exif = Exif.NO_MATTER

    def all_blobs(self) -> list[Blob]:
        return [*self.blobs, *filter(None, self.crops + self.copies)]

    def is_intact(self, data: memoryview) -> bool:
        """`data` starts at `start`."""
        return all(
            xxhash.xxh3_64_intdigest(data[blob.offset : blob.offset + blob.size]) == blob.checksum
            for blob in self.all_blobs()
        )


class Failed(msgspec.Struct, array_like=True, tag=1, gc=False):
    """`message` follows the name of the file of the pixel field with this number."""

    field: int
    cause: str
    message: str


class Work:
    """The tasks of the usable samples, by number. Each is made when it is asked for.

    Attributes:
        places: Each sample's task and its subject there, or -1 for none.
        firsts: Each task's first sample.
    """

    def __init__(self, samples: Samples, schema: Schema, assumed: Mapping[str, str]) -> None:
        self.samples, self._keys = samples, [field.name for field, _ in having(schema, PixelKind)]
        usable = np.flatnonzero(samples.is_usable)
        joined = map(
            b"\0".join, zip(*(samples.references[x][usable] for x in self._keys), strict=True)
        )
        marks = np.fromiter(map(xxhash.xxh3_128_digest, joined), "S16", len(usable))
        _, firsts, tasks = np.unique(marks, return_index=True, return_inverse=True)
        self.firsts = usable[np.sort(firsts)]
        self.places = np.full((len(samples), 2), -1, np.int32)
        self.places[usable, 0] = self.firsts.searchsorted(usable[firsts])[tasks]
        self._subjects, self._subject_ends = np.zeros((0, 4)), np.zeros(len(self) + 1, np.int64)
        self._frames = self._evidence = None
        for field, kind in having(schema, LabelKind):
            if (boxes := kind.subjects(field, samples.columns)) is not None:
                self._share_out(boxes)
                self._frames = frames.stated_frames(samples, field.name, assumed)[self.firsts]
        if samples.coordinates() and "exif" not in assumed:
            reach = np.full((len(self), 2), np.nan)
            np.fmax.at(reach, self.places[usable, 0], frames.reach_of(samples)[usable])
            stated = (
                reach * 0 if samples.stated_sizes is None else samples.stated_sizes[self.firsts]
            )
            # Where a size is stated, a corrected label then changes no task.
            self._evidence = np.hstack([stated, reach * ~np.diff(stated).astype(bool)])

    def _share_out(self, boxes: np.ndarray) -> None:
        """Give each task the distinct subjects of its samples, in their order."""
        rows = np.flatnonzero((boxes[:, 0] <= boxes[:, 2]) & (self.places[:, 0] >= 0))
        tasks = self.places[rows, 0]
        pairs = np.column_stack([tasks, boxes[rows]])
        _, firsts, same = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        order = np.lexsort((firsts, tasks[firsts]))
        self._subjects = boxes[rows[firsts[order]]]
        self._subject_ends = tasks[firsts[order]].searchsorted(np.arange(len(self) + 1))
        self.places[rows, 1] = np.argsort(order)[same.ravel()] - self._subject_ends[tasks]

    def __len__(self) -> int:
        return len(self.firsts)

    def tasks(self, numbers: np.ndarray) -> list[Task]:
        rows = self.firsts[numbers]
        files = zip(*(self.samples.references[key][rows] for key in self._keys), strict=True)
        tasks = list(map(Task, files))
        if self._frames is not None:
            for task, number in zip(tasks, numbers.tolist(), strict=True):
                start, stop = self._subject_ends[number : number + 2]
                task.subjects = list(map(tuple, self._subjects[start:stop].tolist()))
                task.frame = tuple(self._frames[number].tolist())
        if self._evidence is not None:
            for task, evidence in zip(tasks, self._evidence[numbers].tolist(), strict=True):
                task.evidence = None if np.isnan(evidence[2]) else tuple(evidence)
        return tasks

    def fail(self, failures: Mapping[int, Failed], first: int = 0) -> None:
        """Give the samples of these tasks their faults. The tasks count from `first`."""
        samples, tasks = self.samples, self.places[:, 0] - first
        for row in np.flatnonzero(np.isin(tasks, list(failures))).tolist():
            failure = failures[int(tasks[row])]
            listed = samples.paths[self._keys[failure.field]][row]
            samples.faults[row] = failure.cause, f"{listed} {failure.message}"
