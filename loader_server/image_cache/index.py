"""The LMDB database that says where each entry lies, and the lock on the whole cache.

The lock is shared for a look-up, and exclusive to change the index or the size of any file. It is
never held while a user's code runs.
"""

import contextlib
import fcntl
import mmap
import os
import struct
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import lmdb

from loader_server.image_cache import folders
from loader_server.image_cache.handles import GUARD, Handle

# The numbers of a `Row`, which its version follows.
ROW = struct.Struct("<6Q")
# A shard's number and its `ShardUsage`. The number alone is the key.
_TALLY, _NUMBER = struct.Struct("<3q"), struct.Struct("<q")
# The key under which the purge notes how far it has come.
_PURGED = b"purged"
_PURGES_FOR_A_ROW = 4
_PATIENCE = 2.0
# The size of the lock's file while the index is written. It is 0 otherwise.
_WRITING = 7


class Row(NamedTuple):
    """An entry's pixels lie at `offset`, and its facts follow. `checked` is in ns since 1970."""

    shard: int
    offset: int
    size: int
    facts_size: int
    checksum: int
    checked: int
    version: bytes

    @classmethod
    def unpack(cls, data: bytes | memoryview) -> "Row":
        return cls._make((*ROW.unpack_from(data), bytes(data[ROW.size :])))

    def pack(self) -> bytes:
        return ROW.pack(*self[:-1]) + self.version

    def is_at(self, other: "Row") -> bool:
        return self.shard == other.shard and self.offset == other.offset


class ShardUsage(NamedTuple):
    """The entries of a shard that rows lead to, and about how many bytes the others take."""

    images: int = 0
    dead_bytes: int = 0


class DamagedCache(Exception):
    """A file of the cache is not as the cache wrote it."""


class Index:
    """Threads share it, and it opens its files again after a fork or their replacement."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = Handle(folder / folders.LOCK)
        self._file: Handle | None = None

    @staticmethod
    def of(folder: Path) -> "Index":
        """Return this process's one index of the folder, since LMDB allows no second."""
        with GUARD:
            index = _INDEXES[folder] = _INDEXES.get(folder) or Index(folder)
            return index

    def _acquire(self, kind: int) -> None:
        """Take the lock, but never wait for good: its holder may have been stopped with Ctrl-Z."""
        waited = 0.0
        while True:
            try:
                return fcntl.flock(self._lock.descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                if waited > _PATIENCE:
                    raise
            pause = min(waited / 4 + 5e-5, 0.005)
            time.sleep(pause)
            waited += pause

    @contextlib.contextmanager
    def locked(self, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
        with GUARD:
            if not self._lock.is_current():
                self._lock = Handle(self.folder / folders.LOCK)
            try:
                self._acquire(kind)
                yield
            finally:
                fcntl.flock(self._lock.descriptor, fcntl.LOCK_UN)

    def check(self) -> None:
        """Make sure that LMDB, which trusts its file, may read it."""
        with self.locked(fcntl.LOCK_SH):
            if self._file and self._file.is_current() and self._file.is_sealed():
                return
        with self.locked():
            self._open()

    def _open(self) -> Handle:
        """Return the checked file. The lock must be exclusive."""
        path = self.folder / folders.INDEX
        file, self._file = self._file, None
        if not (file and file.is_current()):
            if file:
                file.close()
            if not path.exists():
                self.start_afresh()
            file = Handle(path)
        if not file.is_sealed():
            # A commit that was cut short leaves the index whole, and its mark on the lock.
            if self._lock.size() != _WRITING:
                file.close()
                self.start_afresh()
                raise DamagedCache
            self._seal(file)
        file.database()
        self._file = file
        return file

    def start_afresh(self) -> None:
        """Delete all entries. The lock must be exclusive."""
        folders.delete_images(self.folder)
        draft = self.folder / "draft"
        with contextlib.closing(Handle(draft, os.O_CREAT | os.O_TRUNC)) as file:
            file.database()
            self._seal(file)
        draft.rename(self.folder / folders.INDEX)

    def _seal(self, file: Handle) -> None:
        file.seal()
        os.ftruncate(self._lock.descriptor, 0)

    def find(self, key: bytes) -> bytes | None:
        """Return a packed `Row`. This spells out `locked`, which would double its time."""
        with GUARD:
            if not self._file or self._file.descriptor < 0:
                return None
            try:
                self._acquire(fcntl.LOCK_SH)
                with self._file.database().begin() as transaction:
                    return transaction.get(key)
            finally:
                fcntl.flock(self._lock.descriptor, fcntl.LOCK_UN)

    def tallies(self, shards: Iterable[int]) -> dict[int, ShardUsage]:
        """Return the tally of each shard. The lock must be exclusive."""
        with self._open().database().begin() as transaction:
            return {shard: _tally(transaction, shard) for shard in shards}

    def commit(self, fresh: Mapping[bytes, Row], dropped: Mapping[bytes, Row]) -> None:
        """Delete the rows that are `dropped`, and write those that are new or newly checked."""
        with self.locked():
            file = self._open()
            shards = {name.removesuffix(folders.SHARD) for name in os.listdir(self.folder)}
            os.ftruncate(self._lock.descriptor, _WRITING)
            try:
                with file.database().begin(write=True) as transaction:
                    _change(transaction, fresh, dropped)
                    _purge(transaction, _PURGES_FOR_A_ROW * len(fresh), shards)
            finally:
                self._seal(file)


_INDEXES: "weakref.WeakValueDictionary[Path, Index]" = weakref.WeakValueDictionary()


def _tally(transaction: lmdb.Transaction, shard: int) -> ShardUsage:
    data = transaction.get(_NUMBER.pack(shard))
    return ShardUsage(*_TALLY.unpack(data)[1:]) if data else ShardUsage()


def _change(
    transaction: lmdb.Transaction, fresh: Mapping[bytes, Row], dropped: Mapping[bytes, Row]
) -> None:
    def count(row: Row, change: int) -> None:
        images, dead = _tally(transaction, row.shard)
        if change < 0:
            dead += max(row.size + row.facts_size, mmap.PAGESIZE)
        transaction.put(_NUMBER.pack(row.shard), _TALLY.pack(row.shard, images + change, dead))

    for key, row in dropped.items():
        if (data := transaction.get(key)) and Row.unpack(data).is_at(row):
            transaction.delete(key)
            count(row, -1)
    for key, row in fresh.items():
        data = transaction.replace(key, row.pack())
        if not data:
            count(row, 1)
        elif not (old := Row.unpack(data)).is_at(row):
            count(row, 1)
            count(old, -1)


def _purge(transaction: lmdb.Transaction, count: int, shards: set[str]) -> None:
    """Look at the next few rows in turn, and delete those of evicted shards.

    That keeps such rows to a small share of the index, and nobody ever waits for a pass over it.
    """
    cursor = transaction.cursor()
    cursor.set_range((transaction.get(_PURGED) or b".")[1:])
    for _ in range(count):
        if not (key := cursor.key()):
            break
        if key != _PURGED and str(_NUMBER.unpack_from(cursor.value())[0]) not in shards:
            cursor.delete()
        else:
            cursor.next()
    transaction.put(_PURGED, b"." + cursor.key())
