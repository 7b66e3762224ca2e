"""What a build asks of its workers, and what they answer."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings, Size, Subject
from loader_server.fields.kind import Facts, LabelKind, PixelKind
from loader_server.fields.table import having
from loader_server.sources.readers import Carried, Files, Reader, Spool
from loader_server.sources.table import Table

_TASKS_A_JOB = 16


class Task(msgspec.Struct, array_like=True, gc=False):
    """A reference for each pixel field, and the subjects of all samples that have these files."""

    references: tuple[bytes, ...]
    subjects: list[Subject]


class Encoded(msgspec.Struct, array_like=True, tag=0, gc=False):
    """A digest, a blob and facts for each pixel field, and perhaps a crop for each subject.

    The blobs' offsets count from `start`, in the bytes that come with it.
    """

    start: int
    length: int
    size: Size
    orientation: int
    digests: list[bytes]
    blobs: list[Blob]
    facts: list[Facts]
    crops: list[Blob | None]

    def all_blobs(self) -> list[Blob]:
        return [*self.blobs, *filter(None, self.crops)]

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
    reader: Files | Spool | Carried


class Outcome(NamedTuple):
    """A record for each of a job's tasks, and the bytes that their blobs lie in."""

    records: list[Encoded | Failed]
    chunk: bytes | memoryview


# Gives the jobs' outcomes in the jobs' order, so that the same data gives the same shards.
Encoder = Callable[[Iterable[Job]], Generator[Outcome, None, None]]


class Work(NamedTuple):
    """A table's distinct tasks. `places` has each sample's task, and its subject there or -1."""

    tasks: list[Task]
    places: np.ndarray
    fields: list[Field]
    reader: Reader

    def jobs(self, numbers: Sequence[int], settings: Settings) -> Iterator[Job]:
        for at in range(0, len(numbers), _TASKS_A_JOB):
            tasks = [self.tasks[number] for number in numbers[at : at + _TASKS_A_JOB]]
            yield Job(tasks, self.fields, settings, self.reader)


def work_of(table: Table, schema: Schema, reader: Reader) -> Work:
    fields = [field for field, _ in having(schema, PixelKind)]
    subjects: list[Subject | None] = [None] * len(table)
    for field, kind in having(schema, LabelKind):
        if (boxes := kind.subjects(field, table.columns)) is not None:
            subjects = [tuple(box) if box[0] <= box[2] else None for box in boxes.tolist()]
    tasks: list[Task] = []
    numbers: dict[tuple[bytes, ...], int] = {}
    places = []
    files = zip(*(table.references[field.name] for field in fields), strict=True)
    for references, subject in zip(files, subjects, strict=True):
        number = numbers.setdefault(references, len(tasks))
        if number == len(tasks):
            tasks.append(Task(references, []))
        own = tasks[number].subjects
        if subject is not None and subject not in own:
            own.append(subject)
        places.append((number, -1 if subject is None else own.index(subject)))
    return Work(tasks, np.array(places, np.int64), fields, reader)


def crashed(how: str) -> Failed:
    return Failed(0, "crash", f"stops the decoder ({how}). Replace it.")


def digest_of(file: bytes) -> bytes:
    return xxhash.xxh3_128_digest(file)
