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

import lmdb

from loader_server.image_cache import folders
from loader_server.image_cache.folders import GUARD, Handle

# An entry's row: its shard, its offset there, the sizes of its pixels and of the facts that follow
# them, its checksum, and when that was last compared, in ns since 1970. Its version comes last.
ROW = struct.Struct("<6Q")
# A shard's usage: its number, which is also the key, its live entries, and the others' bytes.
_USAGE, _NUMBER = struct.Struct("<3q"), struct.Struct("<q")
# The key under which the purge notes how far it has come.
_PURGED = b"purged"
_PURGES_FOR_A_ROW = 4
_PATIENCE = 2.0
# The size of the lock's file while the index is written. It is 0 otherwise.
_WRITING = 7
_INDEXES: "weakref.WeakValueDictionary[Path, Index]" = weakref.WeakValueDictionary()


class DamagedCache(Exception):
    """A file of the cache is not as the cache wrote it."""


class Index:
    """A folder's index. Threads share it, and it opens its files again after a fork."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, Handle(folder / folders.LOCK)
        self._file: Handle | None = None

    @staticmethod
    def of(folder: Path) -> "Index":
        """Return this process's one index of the folder, since LMDB allows no second."""
        with GUARD:
            return _INDEXES.get(folder) or _INDEXES.setdefault(folder, Index(folder))

    def _acquire(self, kind: int) -> None:
        """Take the lock, but never wait for good: its holder may have been stopped with Ctrl-Z."""
        waited = 0.0
        while True:
            try:
                return fcntl.flock(self._lock.descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                if waited > _PATIENCE:
                    raise
            time.sleep(pause := min(waited / 4 + 5e-5, 0.005))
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
        file, self._file = self._file, None
        if not (file and file.is_current()):
            if not (self.folder / folders.INDEX).exists():
                self.start_afresh()
            file = Handle(self.folder / folders.INDEX)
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
        with contextlib.closing(Handle(self.folder / "draft", os.O_CREAT | os.O_TRUNC)) as draft:
            draft.database()
            self._seal(draft)
        draft.path.rename(self.folder / folders.INDEX)

    def _seal(self, file: Handle) -> None:
        file.seal()
        os.ftruncate(self._lock.descriptor, 0)

    def find(self, key: bytes) -> bytes | None:
        """Return an entry's row. This spells out `locked`, which would double its time."""
        with GUARD:
            if not self._file or self._file.descriptor < 0:
                return None
            try:
                self._acquire(fcntl.LOCK_SH)
                with self._file.database().begin() as transaction:
                    return transaction.get(key)
            finally:
                fcntl.flock(self._lock.descriptor, fcntl.LOCK_UN)

    def usage(self, shards: Iterable[int]) -> dict[int, tuple[int, int]]:
        """Return each shard's live entries and dead bytes. The lock must be exclusive."""
        with self._open().database().begin() as transaction:
            return {shard: _usage(transaction, shard) for shard in shards}

    def commit(self, rows: Mapping[bytes, bytes]) -> None:
        """Write these rows. An empty one deletes its entry."""
        with self.locked():
            file = self._open()
            shards = {name.removesuffix(folders.SHARD) for name in os.listdir(self.folder)}
            os.ftruncate(self._lock.descriptor, _WRITING)
            try:
                with file.database().begin(write=True) as transaction:
                    for key, row in rows.items():
                        _replace(transaction, key, row)
                    _purge(transaction, _PURGES_FOR_A_ROW * len(rows), shards)
            finally:
                self._seal(file)


def _usage(transaction: lmdb.Transaction, shard: int) -> tuple[int, int]:
    return _USAGE.unpack(transaction.get(_NUMBER.pack(shard)) or bytes(_USAGE.size))[1:]


def _replace(transaction: lmdb.Transaction, key: bytes, row: bytes) -> None:
    """Write or delete a row, and keep the usage of the shards in step."""
    old = (transaction.replace(key, row) if row else transaction.pop(key)) or b""
    has_moved = old[: 2 * _NUMBER.size] != row[: 2 * _NUMBER.size]
    for data, change in (row, 1), (old, -1):
        if data and has_moved:
            shard, _, size, facts_size, *_ = ROW.unpack_from(data)
            images, dead = _usage(transaction, shard)
            dead += max(size + facts_size, mmap.PAGESIZE) if change < 0 else 0
            transaction.put(_NUMBER.pack(shard), _USAGE.pack(shard, images + change, dead))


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
