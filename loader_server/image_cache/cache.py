"""Reads and fills the cache for one loader in one process. A fault of the cache is only a miss.

A shard is an LMDB file with one writer at a time. Its room is allocated before it is written, with
the cache locked, so the sizes of the files are all the accounting that there is.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass

import lmdb
import numpy as np
import xxhash

from loader_client.protocol.errors import printable
from loader_server import locks
from loader_server.image_cache import folders, lease, upkeep
from loader_server.image_cache.folders import GUARD, SEALED, Handle
from loader_server.image_cache.index import ROW, DamagedCache, Index
from loader_server.kernels.records import SLACK
from loader_server.pages import MADV_POPULATE_READ, round_up
from loader_server.store.shards import put_value

_FAULTS = (OSError, lmdb.Error, DamagedCache)
_BAD_INDEX = (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError)
_EXPLANATIONS: dict[type | tuple[type, ...], str] = {
    (DamagedCache, *_BAD_INDEX): "was damaged, so some images are decoded again: if this recurs, "
    "set XDG_CACHE_HOME to a folder that no other program changes",
    FileNotFoundError: "was deleted, so images are decoded each time: a new loader starts it anew",
    BlockingIOError: "is locked by a job that seems stopped, so images are decoded: resume or end "
    "that job",
    Exception: "failed ({cause}), so images that it lacks are decoded each time: make room on its "
    "disk, or set XDG_CACHE_HOME to a local folder that you can write",
}
# The seconds until what has failed is tried again, and until a full cache is searched for room.
_FAULT_PAUSE, _FULL_PAUSE = 20.0, 1.0
_ROWS_IN_A_COMMIT = 256
# The clock that stamps files, which lags behind `time.time_ns`.
_CLOCK_REALTIME_COARSE = 5
_PAGE, _HUGE_PAGE = mmap.PAGESIZE, 2 << 20
# What LMDB may add to a value for its trees. It also leaves the kernels their slack.
_SPARE = 12 * _PAGE
_SHARDS, _SMALLEST_CAP, _LARGEST_STEP = 32, 1 << 20, 16 << 20


@dataclass(slots=True)
class Entry:
    """An entry's `size` bytes of pixels lie at `address`, in the read-only array `memory`."""

    facts: bytes
    address: int
    size: int
    memory: np.ndarray

    def pixels(self) -> np.ndarray:
        start = self.address - self.memory.ctypes.data
        return self.memory[start : start + self.size]


class _Mapped:
    """A shard as it was when it was mapped. Nothing closes the mapping while it is referenced."""

    # An entry that was last verified before this time must be verified again.
    doubted = 0

    def __init__(self, path: str) -> None:
        with open(path, "rb", 0) as file:
            self.path, self.size = path, os.fstat(file.fileno()).st_size
            self.data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if self.size else b""
        self.memory = np.frombuffer(self.data, np.uint8)
        self.address = self.memory.ctypes.data


class ImageCache:
    """A process's access to the cache. One thread at a time may use it, inside `reading`."""

    def __init__(self, ticket: lease.Ticket) -> None:
        self.failure, self._ticket, self._folder = "", ticket, ticket.file.parent
        self._writer = _ShardWriter(ticket)
        self._index: Index | None = None
        self._is_tidied = self._is_checked = False
        # All mapped shards, and those whose files were looked at in this batch.
        self._mapped: dict[int, _Mapped] = {}
        self._seen: dict[int, _Mapped] = {}
        self._uncommitted: dict[bytes, bytes] = {}
        self._no_gets_until = self._no_puts_until = self._no_commits_until = 0.0
        self._next_release = 0.0

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Surround one batch. Files are checked once in it, and its puts are shared as it ends."""
        try:
            yield
        finally:
            self._commit()
            self._is_checked, self._seen = False, {}

    def get(self, key: bytes, version: bytes) -> Entry | None:
        """Return the entry, unless it is missing, damaged or of another version."""
        try:
            index = self._index if self._is_checked else self._check()
            if not (index and (row := self._uncommitted.get(key) or index.find(key))):
                return None
            shard, offset, size, facts_size, checksum, verified = ROW.unpack_from(row)
            if row[ROW.size :] == version:
                mapped, end = self._seen.get(shard), offset + size + facts_size
                if not mapped or end + SLACK > mapped.size:
                    mapped = self._map(index, shard)
                if not mapped:
                    return None
                is_whole = end + SLACK <= mapped.size
                if is_whole and verified <= mapped.doubted:
                    # The time is noted, which spares the other workers and epochs this check.
                    row = ROW.pack(shard, offset, size, facts_size, checksum, self._now()) + version
                    is_whole = _checksum(key, version, mapped.memory.data[offset:end]) == checksum
                    self._note(key, row if is_whole else b"")
                if is_whole:
                    facts = mapped.data[offset + size : end]
                    return Entry(facts, mapped.address + offset, size, mapped.memory)
                self._report(DamagedCache())
            self._note(key, b"")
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
                numbers = *self._writer.append(value), pixels.nbytes, len(facts)
                self._note(key, ROW.pack(*numbers, _checksum(key, version, value), now) + version)
        except _FAULTS as error:
            self._no_puts_until = self._pause(error)

    def _now(self) -> int:
        """Return a time that is after the lease began, and not after a later change of a file."""
        return max(time.clock_gettime_ns(_CLOCK_REALTIME_COARSE), self._ticket.began + 1)

    def _check(self) -> Index | None:
        """Open or check the index for this batch."""
        self._is_checked, now = True, time.monotonic()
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
                upkeep.tidy(self._index)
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

    def _note(self, key: bytes, row: bytes) -> None:
        # A row that this one replaces is committed too, so that its bytes are counted as dead.
        if self._uncommitted.get(key) or len(self._uncommitted) >= _ROWS_IN_A_COMMIT:
            self._commit()
        self._uncommitted[key] = row

    def _commit(self) -> None:
        rows, self._uncommitted = self._uncommitted, {}
        if rows and self._index and time.monotonic() >= self._no_commits_until:
            try:
                self._index.commit(rows)
            except _FAULTS as error:
                self._no_puts_until = self._no_commits_until = self._pause(error)
            if not all(rows.values()):  # The deleted entries may have made room.
                self._writer.full_until = 0.0

    def _pause(self, error: Exception) -> float:
        """Deal with a fault, and return the time until which to leave alone what failed."""
        self._report(error)
        self._writer.close()
        if isinstance(error, _BAD_INDEX):
            with contextlib.suppress(OSError):  # Without its seal, it is started afresh.
                os.utime(self._folder / folders.INDEX)
        # What raised `DamagedCache` has mended it.
        return 0.0 if isinstance(error, DamagedCache) else time.monotonic() + _FAULT_PAUSE

    def _report(self, error: Exception) -> None:
        text = next(text for kinds, text in _EXPLANATIONS.items() if isinstance(error, kinds))
        text = text.format(cause=printable(getattr(error, "strerror", None) or error))
        self.failure = self.failure or f"The image cache in {printable(self._folder)} {text}."


def _checksum(key: bytes, version: bytes, value: bytes | memoryview) -> int:
    """Hash the key and the version too, so that a wrong row cannot lead to another image."""
    return xxhash.xxh3_64_intdigest(value, xxhash.xxh3_64_intdigest(key + version))


class _ShardWriter:
    """Owns the shard to which one process appends for one loader."""

    def __init__(self, ticket: lease.Ticket) -> None:
        self._ticket, self._folder = ticket, ticket.file.parent
        self._shard: Handle | None = None
        self._room, self._refused_size, self.full_until = 0, 0, 0.0

    def has_room(self, index: Index, size: int) -> bool:
        """Return whether a value of this size can be appended, after making room if need be."""
        size += _SPARE
        if size > self._room and size >= self._refused_size and time.monotonic() < self.full_until:
            return False
        if self._shard and not (self._shard.is_current() and self._shard.is_sealed()):
            self.close()
        if size > self._room:
            self._grow(index, size)
        if size > self._room:
            self._refused_size, self.full_until = size, time.monotonic() + _FULL_PAUSE
        return size <= self._room

    def append(self, value: bytes) -> tuple[int, int]:
        """Write a value that `has_room`, and return its shard and its offset."""
        assert self._shard
        with GUARD:
            database = self._shard.database()
            key = database.info()["last_txnid"].to_bytes(8, "big")
            with database.begin(write=True, buffers=True) as transaction:
                offset = put_value(transaction, database.stat()["psize"], key, value)
            self._shard.seal()
            self._room = self._shard.size() - _end_of(self._shard)
        return int(self._shard.path.stem), offset

    def close(self) -> None:
        if self._shard:
            self._shard.close()
        self._shard, self._room = None, 0

    def _grow(self, index: Index, size: int) -> None:
        new_shard = size + 3 * _PAGE
        with index.locked():
            claims = lease.claims(self._folder)
            if (free := upkeep.make_room(index, claims, new_shard)) < new_shard:
                total, _, unused = shutil.disk_usage(self._folder)
                if total and unused < new_shard:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return
            cap = max(claims.bound // _SHARDS, _SMALLEST_CAP)
            if not (self._shard and self._shard.is_current() and self._shard.size() < cap):
                self.close()
                self._shard = self._next_shard(cap)
                lease.claim(self._ticket, int(self._shard.path.stem))
            shard, before = self._shard, self._shard.size()
            if (needed := round_up(_end_of(shard) + size, _PAGE)) > before:
                wanted = needed + min(needed // 8, _LARGEST_STEP)
                wanted = round_up(wanted, _HUGE_PAGE if wanted > _HUGE_PAGE // 2 else _PAGE)
                # Only a shard that is full reaches the cap.
                most = min(cap - 1, before + free - 2 * _PAGE) // _PAGE * _PAGE
                try:
                    length = max(needed, min(wanted, most)) - before
                    os.posix_fallocate(shard.descriptor, before, length)
                except OSError:  # It may have taken all that the disk had left.
                    os.ftruncate(shard.descriptor, before)
                    raise
                finally:
                    shard.seal()
        self._room = shard.size() - _end_of(shard)
        shard.database().set_mapsize(shard.size())
        _ask_for_huge_pages(shard, round_up(before, _HUGE_PAGE))

    def _next_shard(self, cap: int) -> Handle:
        """Take over a shard that has no writer, so that new workers add no files, or make one."""
        claimed = lease.shards_of(self._ticket.file)
        for number, size in folders.shard_sizes(self._folder).items():
            # Writing to a shard keeps all of it from eviction, so it must be ours or small.
            if size < (cap if number in claimed else cap // 8):
                shard = Handle(folders.shard_path(self._folder, number))
                if locks.try_lock(shard.descriptor) and shard.is_sealed():
                    return shard
        shard = Handle(folders.shard_path(self._folder, time.time_ns()), os.O_CREAT | os.O_EXCL)
        try:
            locks.lock(shard.descriptor)
            shard.database()
        except BaseException:
            shard.path.unlink()
            raise
        shard.seal()
        return shard


def _end_of(shard: Handle) -> int:
    return (shard.database().info()["last_pgno"] + 1) * shard.database().stat()["psize"]


def _ask_for_huge_pages(shard: Handle, start: int) -> None:
    """Bring new room into the page cache as huge pages, where the kernel can, for writes to fill.

    Each epoch's new workers then take one page fault for 2 MiB, and not several for each image.
    """
    if (size := (shard.size() - start) // _HUGE_PAGE * _HUGE_PAGE) > 0:
        with (
            contextlib.suppress(OSError, ValueError),
            mmap.mmap(shard.descriptor, size, prot=mmap.PROT_READ, offset=start) as room,
        ):
            for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_RANDOM, MADV_POPULATE_READ):
                room.madvise(advice)
