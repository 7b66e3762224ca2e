"""Reads and fills the cache for one loader in one process. A fault of the cache is only a miss."""

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

import lmdb
import numpy as np
import xxhash

from loader_client.protocol.errors import printable
from loader_server.image_cache import folders, lease
from loader_server.image_cache.handles import SEALED
from loader_server.image_cache.index import ROW, DamagedCache, Index, Row
from loader_server.image_cache.writer import Writer, shrink
from loader_server.kernels.records import SLACK

_FAULTS = (OSError, lmdb.Error, DamagedCache)
_BAD_INDEX = (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError)
# After a fault, what failed is not tried again for so many seconds.
_PAUSE = 20.0
_ROWS_IN_A_COMMIT = 256
# The clock that stamps files, which lags behind `time.time_ns`.
_CLOCK_REALTIME_COARSE = 5


@dataclass(slots=True)
class Entry:
    """`size` bytes of pixels at `address`, in the read-only array `memory` that keeps them."""

    facts: bytes
    address: int
    size: int
    memory: np.ndarray

    def pixels(self) -> np.ndarray:
        start = self.address - self.memory.ctypes.data
        return self.memory[start : start + self.size]


class _Mapped:
    """A shard as it was when it was mapped. Nothing closes the mapping while it is referenced."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb", 0) as file:
            is_empty = not os.fstat(file.fileno()).st_size
            self.data = b"" if is_empty else mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.memory = np.frombuffer(self.data, np.uint8)
        self.address, self.size = self.memory.ctypes.data, len(self.data)
        # An entry that was last checked before this time must be checked again.
        self.doubted = 0


class ImageCache:
    """One thread at a time may use it, and only inside `reading`."""

    def __init__(self, ticket: lease.Ticket) -> None:
        self.failure = ""
        self._ticket = ticket
        self._folder = ticket.file.parent
        self._writer = Writer(ticket)
        self._index: Index | None = None
        self._is_tidied = self._is_checked = False
        self._mapped: dict[int, _Mapped] = {}
        # The shards whose files were looked at in this batch.
        self._seen: dict[int, _Mapped] = {}
        self._fresh: dict[bytes, Row] = {}
        self._dropped: dict[bytes, Row] = {}
        self._no_gets_until = self._no_puts_until = self._no_commits_until = 0.0
        self._next_release = 0.0

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Surround one batch. Files are checked once in it, and its puts are shared as it ends."""
        try:
            yield
        finally:
            self._commit()
            self._is_checked = False
            self._seen.clear()

    def get(self, key: bytes, version: bytes) -> Entry | None:
        """Return the entry, unless it is missing, damaged or of another version."""
        try:
            if not (index := self._index if self._is_checked else self._check()):
                return None
            if not (data := self._fresh[key].pack() if key in self._fresh else index.find(key)):
                return None
            shard, offset, size, facts_size, _, checked = ROW.unpack_from(data)
            if data[ROW.size :] == version:
                end = offset + size + facts_size
                mapped = self._seen.get(shard)
                if not mapped or end + SLACK > mapped.size:
                    mapped = self._map(index, shard)
                if not mapped:
                    return None
                if end + SLACK <= mapped.size and (
                    checked > mapped.doubted or self._verify(key, Row.unpack(data), mapped)
                ):
                    facts = mapped.data[offset + size : end]
                    return Entry(facts, mapped.address + offset, size, mapped.memory)
                self._report(DamagedCache())
            if key in self._fresh:
                self._commit()
            self._dropped[key] = Row.unpack(data)
        except _FAULTS as error:
            self._index, self._no_gets_until = None, self._pause(error)
        return None

    def put(self, key: bytes, version: bytes, facts: bytes, pixels: np.ndarray) -> None:
        """Store an entry if there is room. `pixels` is a C-contiguous array of uint8."""
        if time.monotonic() < self._no_puts_until:
            return
        try:
            index = self._index if self._is_checked else self._check()
            if index and self._writer.has_room(index, pixels.nbytes + len(facts)):
                value, now = b"".join((pixels.data, facts)), self._now()
                shard, offset = self._writer.append(value)
                checksum = _checksum(key, version, value)
                row = Row(shard, offset, pixels.nbytes, len(facts), checksum, now, version)
                self._note(key, row)
        except _FAULTS as error:
            self._no_puts_until = self._pause(error)

    def _verify(self, key: bytes, row: Row, mapped: _Mapped) -> bool:
        """Compare the checksum, and note the time, which spares the other workers and epochs."""
        now = self._now()
        value = mapped.memory.data[row.offset : row.offset + row.size + row.facts_size]
        if is_whole := _checksum(key, row.version, value) == row.checksum:
            self._note(key, row._replace(checked=now))
        return is_whole

    def _now(self) -> int:
        """Return a time that is after the lease began, and not after a later change of a file."""
        return max(time.clock_gettime_ns(_CLOCK_REALTIME_COARSE), self._ticket.began + 1)

    def _check(self) -> Index | None:
        """Open or check the index for this batch."""
        self._is_checked = True
        now = time.monotonic()
        if now > self._next_release:  # An evicted shard takes its room for as long as it is mapped.
            self._next_release = now + 1
            self._mapped = {n: old for n, old in self._mapped.items() if os.path.exists(old.path)}
        if now < self._no_gets_until:
            return None
        try:
            os.stat(self._ticket.file)
            self._index = self._index or Index.of(self._folder)
            try:
                self._index.check()
            except DamagedCache as error:  # It has been started afresh.
                self._report(error)
            if not self._is_tidied:
                folders.delete_outlived()
                shrink(self._index)
                self._is_tidied = True
        except _FAULTS as error:
            self._index, self._no_gets_until = None, self._pause(error)
        return self._index

    def _map(self, index: Index, shard: int) -> _Mapped | None:
        """Return a mapping of the whole shard, or None if it was evicted."""
        mapped = self._mapped.get(shard)
        try:
            if not mapped:
                with index.locked(fcntl.LOCK_SH):
                    mapped = _Mapped(str(folders.shard_path(self._folder, shard)))
                    with contextlib.suppress(OSError):  # A full disk can still be read.
                        lease.claim(self._ticket, shard)
            found = os.stat(mapped.path)
            if found.st_size != mapped.size:
                mapped = _Mapped(mapped.path)
        except FileNotFoundError:
            return None
        changed = 0 if found.st_mtime_ns == SEALED else found.st_ctime_ns
        mapped.doubted = max(self._ticket.began, changed)
        self._mapped[shard] = self._seen[shard] = mapped
        return mapped

    def _note(self, key: bytes, row: Row) -> None:
        # A row that this one replaces is committed too, so that its bytes are counted as dead.
        if key in self._fresh or len(self._fresh) >= _ROWS_IN_A_COMMIT:
            self._commit()
        self._fresh[key] = row

    def _commit(self) -> None:
        if not (self._fresh or self._dropped):
            return
        fresh, dropped, self._fresh, self._dropped = self._fresh, self._dropped, {}, {}
        if self._index and time.monotonic() >= self._no_commits_until:
            try:
                self._index.commit(fresh, dropped)
            except _FAULTS as error:
                self._no_puts_until = self._no_commits_until = self._pause(error)
            if dropped:
                self._writer.look_again()

    def _pause(self, error: Exception) -> float:
        """Deal with a fault, and return the time until which to leave alone what failed."""
        self._report(error)
        self._writer.close()
        if isinstance(error, _BAD_INDEX):
            with contextlib.suppress(OSError):  # Without its seal, it is started afresh.
                os.utime(self._folder / folders.INDEX)
        # What raised `DamagedCache` has mended it.
        return 0.0 if isinstance(error, DamagedCache) else time.monotonic() + _PAUSE

    def _report(self, error: Exception) -> None:
        self.failure = self.failure or (
            f"The image cache in {printable(self._folder)} {_explain(error)}."
        )


def _checksum(key: bytes, version: bytes, value: bytes | memoryview) -> int:
    """It covers the key and the version, so that a wrong row cannot lead to another image."""
    return xxhash.xxh3_64_intdigest(value, xxhash.xxh3_64_intdigest(key + version))


def _explain(error: Exception) -> str:
    if isinstance(error, (DamagedCache, *_BAD_INDEX)):
        return (
            "was damaged, so some images are decoded again: if this recurs, set XDG_CACHE_HOME "
            "to a folder that no other program changes"
        )
    if isinstance(error, FileNotFoundError):
        return "was deleted, so images are decoded each time: a new loader starts it afresh"
    if isinstance(error, BlockingIOError):
        return (
            "is locked by a job that seems stopped, so images are decoded: resume or end that job"
        )
    cause = printable(getattr(error, "strerror", None) or error)
    return (
        f"failed ({cause}), so images that it lacks are decoded each time: make room on its disk, "
        "or set XDG_CACHE_HOME to a local folder that you can write"
    )
