"""What a build asks of its workers, and what they answer."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings, Size, Subject
from loader_server.fields.kind import Facts, LabelKind, PixelKind
from loader_server.fields.table import having
from loader_server.sources.readers import Reader
from loader_server.sources.table import Table, as_utf8

_TASKS_A_JOB = 16


class Task(msgspec.Struct, array_like=True, gc=False):
    """A reference for each pixel field, and the subjects of all samples that have these files.

    `name` is what an error calls the first of those samples.
    """

    references: tuple[bytes, ...]
    subjects: list[Subject]
    name: str


class Encoded(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A digest, a blob and facts for each pixel field, and the image's quick renditions.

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
    orientation: int
    digests: list[bytes]
    blobs: list[Blob]
    facts: list[Facts]
    crops: list[Blob | None]
    copies: list[Blob | None] = []
    original_length: int = 0
    original_start: int = 0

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


class Job(msgspec.Struct):
    tasks: list[Task]
    fields: list[Field]
    settings: Settings
    reader: Reader


class Outcome(NamedTuple):
    """A record for each of a job's tasks, and the bytes that their blobs lie in."""

    records: list[Encoded | Failed]
    chunk: bytes | memoryview


# Gives the jobs' outcomes in the jobs' order, so that the same data gives the same shards.
Encoder = Callable[[Iterable[Job]], Generator[Outcome, None, None]]


class Work:
    """A table's distinct tasks, by number. Each is made when it is asked for.

    Attributes:
        places: Each sample's task, and its subject there or -1.
        firsts: Each task's first sample.
    """

    def __init__(self, table: Table, schema: Schema, reader: Reader) -> None:
        self.fields = [field for field, _ in having(schema, PixelKind)]
        self.reader, self._table = reader, table
        self._references = [table.references[field.name] for field in self.fields]
        joined = map(b"\0".join, zip(*self._references, strict=True))
        marks = np.fromiter(map(xxhash.xxh3_128_digest, joined), "S16", len(table))
        _, firsts, tasks = np.unique(marks, return_index=True, return_inverse=True)
        self.firsts = np.sort(firsts)
        self.places = np.full((len(table), 2), -1, np.int32)
        self.places[:, 0] = self.firsts.searchsorted(firsts)[tasks]
        self._subjects, self._subject_ends = np.zeros((0, 4)), np.zeros(0, np.int64)
        for field, kind in having(schema, LabelKind):
            if (boxes := kind.subjects(field, table.columns)) is not None:
                self._share_out(boxes)

    def _share_out(self, boxes: np.ndarray) -> None:
        """Give each task the distinct subjects of its samples, in their order."""
        rows = np.flatnonzero(boxes[:, 0] <= boxes[:, 2])
        tasks = self.places[rows, 0]
        pairs = np.column_stack([tasks, boxes[rows]])
        _, firsts, same = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        order = np.lexsort((firsts, tasks[firsts]))
        self._subjects = boxes[rows[firsts[order]]]
        self._subject_ends = tasks[firsts[order]].searchsorted(np.arange(len(self) + 1))
        self.places[rows, 1] = np.argsort(order)[same.ravel()] - self._subject_ends[tasks]

    def __len__(self) -> int:
        return len(self.firsts)

    def name(self, task: int) -> str:
        return self._table.paths[self.firsts[task]]

    def references(self, task: int) -> tuple[bytes, ...]:
        row = self.firsts[task]
        return tuple([each[row] for each in self._references])

    def subjects(self, task: int) -> list[Subject]:
        if not len(self._subjects):
            return []
        start, stop = self._subject_ends[task : task + 2]
        return list(map(tuple, self._subjects[start:stop].tolist()))

    def task(self, number: int) -> Task:
        name = as_utf8(f"{self.name(number)} of {self._table.file}")
        return Task(self.references(number), self.subjects(number), name)

    def jobs(self, numbers: np.ndarray, settings: Settings) -> Iterator[Job]:
        for at in range(0, len(numbers), _TASKS_A_JOB):
            tasks = list(map(self.task, numbers[at : at + _TASKS_A_JOB].tolist()))
            yield Job(tasks, self.fields, settings, self.reader)


def crashed(how: str) -> Failed:
    return Failed(0, "crash", f"stops the decoder ({how}). Replace it.")


def digest_of(file: bytes) -> bytes:
    return xxhash.xxh3_128_digest(file)
