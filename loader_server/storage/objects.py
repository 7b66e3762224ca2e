"""Look at one whole file, on this machine or at a URL, and read it in any order."""

import contextlib
import io
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, BinaryIO

import xxhash

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server.storage import remote, snapshot
from loader_server.storage.remote import Changed, Look

# A block is an offset in a file, and the bytes that start there.
Block = tuple[int, bytes]
_LEAST_BLOCK, _MOST_BLOCK, _KEPT_BLOCKS = 1 << 18, 1 << 23, 4


def look(path: str) -> Look | None:
    """Return None if it is missing, and raise OSError if this machine does not let us see."""
    if scheme_of(path):
        return remote.look(path)
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    times = b"%d %d %d" % (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return Look(stat.S_ISDIR(found.st_mode), found.st_size, xxhash.xxh3_64_intdigest(times))


def probe(path: str) -> Look | None:
    """Look for a file that may well be missing."""
    return remote.probe(path) if scheme_of(path) else look(path)


def check_unchanged(path: str, seen: Look) -> None:
    now = remote.look_now(path) if scheme_of(path) else look(path)
    if now and not now.is_folder and seen.is_hashed:
        now = remote.hashed(path, now)
    if now != seen:
        raise Changed(path)


@contextlib.contextmanager
def naming_unreadable(path: object, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        unreadable = LoaderError(f"{printable(path)} cannot be {verb}: {error.strerror}.")
        raise shortages.stated_by(error) or unreadable from None


def open_local(path: str) -> BinaryIO:
    """Open for reading, but never a pipe or a device, which could block for ever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "not a regular file")
    return os.fdopen(descriptor, "rb")


class Blocks(io.RawIOBase):
    """A file that is read in blocks. While it is read in order they grow, and one is fetched ahead.

    Attributes:
        known: Blocks that were read elsewhere, and are not read again.
        is_carried: `known` is all of it, and the file itself is on another machine.
        fetched: If it is a list, each block that is read is added.
    """

    def __init__(self, path: str, seen: Look, known: Iterable[Block] = ()) -> None:
        self.path, self.seen, self.known = path, seen, list(known)
        self.fetched: list[Block] | None = None
        self.is_carried = False
        self._kept: deque[Block] = deque(maxlen=_KEPT_BLOCKS)
        self._position, self._length = 0, _LEAST_BLOCK
        self._ahead: Future[Block] | None = None
        self._thread = snapshot.Threads(1)
        self._file: BinaryIO | None = None

    def check_unchanged(self) -> None:
        if not self.is_carried:
            check_unchanged(self.path, self.seen)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.seen.size)[whence]
        if position < 0:
            raise OSError(22, "it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.seen.size:
            return 0
        start, data = self._block()
        part = memoryview(data)[self._position - start :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _holding(self, position: int) -> Block | None:
        blocks = (*self._kept, *self.known)
        return next((x for x in blocks if 0 <= position - x[0] < len(x[1])), None)

    def _block(self) -> Block:
        if block := self._holding(self._position):
            return block
        is_next = bool(self._holding(self._position - _LEAST_BLOCK // 4))
        self._length = min(2 * self._length, _MOST_BLOCK) if is_next else _LEAST_BLOCK
        ahead, self._ahead = self._ahead, None
        if ahead:
            self._kept.appendleft(ahead.result())
        if not (block := self._holding(self._position)):
            self._kept.appendleft(block := self._fetch(self._position, self._stop(self._position)))
        end = block[0] + len(block[1])
        if is_next and end < self.seen.size and scheme_of(self.path) and not self._holding(end):
            self._ahead = self._thread.submit(self._fetch, end, self._stop(end))
        return block

    def _stop(self, start: int) -> int:
        later = (other for other, _ in (*self._kept, *self.known) if other > start)
        return min(start + self._length, self.seen.size, *later)

    def _fetch(self, start: int, stop: int) -> Block:
        if scheme_of(self.path):
            block = remote.read_range(self.path, self.seen, start, stop)
        else:
            block = start, self._read_here(start, stop)
        if self.fetched is not None:
            self.fetched.append(block)
        return block

    def _read_here(self, start: int, stop: int) -> bytes:
        with naming_unreadable(self.path):
            self._file = self._file or open_local(self.path)
            data = os.pread(self._file.fileno(), stop - start, start)
        if len(data) < stop - start:
            raise Changed(self.path)
        return data

    def close(self) -> None:
        if self.fetched is not None:
            self._thread.shutdown()
        self._thread.__exit__()
        if self._file:
            self._file.close()
        super().close()
