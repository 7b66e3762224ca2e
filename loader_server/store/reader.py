"""One version of a store, of any format, mapped and never turned into Python objects."""

import abc
import functools
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_server import machine
from loader_server.fields.classes import Classes
from loader_server.fields.objects import BoxList
from loader_server.fields.table import OBJECTS
from loader_server.messages import megabytes
from loader_server.sources.table import Problem
from loader_server.store.layout import RowLayout
from loader_server.store.manifest import Damaged, Description

_PIECE_BYTES = 1 << 19
_SMALLER = {
    "raw": "--encoding blocks is a quarter of the size, and --encoding jpeg a ninth.",
    "blocks": "--encoding jpeg is half the size.",
    "original": "--encoding jpeg with a --max-side is usually smaller.",
}


class Rows(NamedTuple):
    """Some samples. Blobs' offsets count in `Store.memory`. `shards` are those that they touch."""

    indices: np.ndarray
    records: np.ndarray
    shards: np.ndarray


class Store(abc.ABC):
    """Keeps its version from being deleted until it is closed.

    Attributes:
        descriptor: Whoever holds a copy of it keeps the version too.
        manifest: With the folder and the descriptor, what a worker opens the same version from.
    """

    descriptor: int
    manifest: bytes
    map: mmap.mmap
    memory: np.ndarray

    def __init__(self, folder: Path, description: Description) -> None:
        self.folder, self.description = folder, description
        self.fingerprint, self.schema = description.fingerprint, Schema(description.schema)
        self.layout = RowLayout(self.schema, description.settings)
        self.blob_count = description.count * self.layout.blobs_a_row

    def __len__(self) -> int:
        return self.description.count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def renew(self) -> None:
        """Show other machines that the version is in use. Call it at least once a minute."""

    @abc.abstractmethod
    def rows(self, indices: np.ndarray) -> Rows: ...

    @abc.abstractmethod
    def spans(self, rows: Rows, place: int) -> np.ndarray:
        """Where in `memory` each row's text at this place starts and stops."""

    @abc.abstractmethod
    def check_unchanged(self, rows: Rows) -> None:
        """Raise if another store was copied over what was read for these rows."""

    @abc.abstractmethod
    def verify_index(self) -> None: ...

    @abc.abstractmethod
    def verify_files(self) -> None:
        """Check what neither `verify_index` nor the blobs' checksums cover."""

    @abc.abstractmethod
    def files(self) -> list[Path]:
        """What this version takes on the disk."""

    @abc.abstractmethod
    def problems(self) -> list[Problem]: ...

    def dropped_boxes(self) -> list[Problem]:
        return []

    @abc.abstractmethod
    def watched(self) -> Iterator[tuple[bytes, int]]:
        """The references that it was built from, with the versions that they had."""

    def damaged(self, what: str) -> Damaged:
        return Damaged(self.folder, what)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files())

    def notes_on_size(self) -> list[str]:
        """A warning, if this job cannot keep the store in memory."""
        size, memory, settings = (
            len(self.memory),
            machine.usable_memory(),
            self.description.settings,
        )
        if size <= memory:
            return []
        cure = _SMALLER.get(settings.encoding, "a lower --max-side or --quality makes it smaller.")
        return [
            f"The store takes {megabytes(size)}, and this job has {megabytes(memory)} of memory, "
            f"so every epoch reads from the disk. If the trainer waits for it: {cure}"
        ]

    def pieces(self) -> Iterator[Rows]:
        """All rows, a few at a time, so that memory stays flat."""
        step = max(_PIECE_BYTES // self.layout.dtype.itemsize, 1)
        for start in range(0, len(self), step):
            rows = self.rows(np.arange(start, min(start + step, len(self))))
            self.check_unchanged(rows)
            yield rows

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([rows.records["labels"][name].copy() for rows in self.pieces()])

    def boxes(self, rows: Rows) -> BoxList:
        """Only of a store that has them."""
        (field,) = self.schema.of_kind(OBJECTS.name)
        boxes = OBJECTS.decode(field, texts_of(self, rows, self.layout.boxes or 0))
        if self._number_box_classes:
            boxes.records["label"] = self._number_box_classes(boxes.records["label"])
        return boxes

    @functools.cached_property
    def _number_box_classes(self) -> Callable[[np.ndarray], np.ndarray] | None:
        return Classes().decoder(*self.schema.of_kind(OBJECTS.name))

    def all_boxes(self) -> BoxList:
        return BoxList.concatenate([self.boxes(rows) for rows in self.pieces()])

    def splits(self) -> np.ndarray | None:
        if not self.description.has_splits:
            return None
        return np.concatenate([rows.records["split"].copy() for rows in self.pieces()])

    def is_intact(self, offset: int, size: int, checksum: int) -> bool:
        return xxhash.xxh3_64_intdigest(self.memory[offset : offset + size].data) == checksum

    def name_of(self, index: int) -> str:
        return printable(os.fsdecode(names_of(self, [index])[0]))


def texts_of(store: Store, rows: Rows, place: int) -> list[bytes]:
    return [store.map[start:stop] for start, stop in store.spans(rows, place).tolist()]


def names_of(store: Store, indices: Iterable[int]) -> list[bytes]:
    """The samples' paths, as they were listed."""
    rows = store.rows(np.fromiter(indices, np.int64))
    store.check_unchanged(rows)
    return texts_of(store, rows, 0)


def read_problems(data: bytes) -> list[Problem]:
    return [Problem(*fields) for fields in json.loads(data)]
