"""Tell whether a mapped shard may have changed, without reading it.

Any write sets a file's ctime before it changes a byte, and no program can set that back. So what
passed its checksum under a stamp is good while the stamp stays. A link or a chmod gives a new stamp
too, so that is a reason to verify again, and no error.

Asking for the times of a batch's shards costs a few percent of drawing it. So a server has inotify
tell when anybody opens or writes one, and while nobody does, its workers ask only once a second.
That is for writers on other machines, and for those that keep a shard mapped.
"""

import ctypes
import mmap
import os
import select
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from loader_server.store.manifest import Damaged
from loader_server.workers import memfd

STAMP = np.dtype(np.uint32)
# A write may still be under way after it has set the time, or share that time with the next one.
_SETTLING_NS = 10**9
# Calm returns later than a check is due, so no check from before an event is still trusted then.
_LOOK_SECONDS, _CALM_SECONDS = 1.0, 2.0
_WATCHED = 0x2 | 0x8 | 0x20  # These are IN_MODIFY, IN_CLOSE_WRITE and IN_OPEN.


class Stamps:
    """Keeps the latest stamp of each shard in `values`. A stamp is never 0."""

    def __init__(self, folder: Path, opened: Sequence[tuple[bytes, int, int, int]]) -> None:
        """`opened` has each shard's file, with the size, inode and ctime that it was mapped at."""
        self.files, self._sizes, self._inodes, times = zip(*opened, strict=True)
        self._folder, self._times, self._due = folder, list(times), np.zeros(len(opened))
        self.values = np.zeros(len(opened), STAMP)
        self.is_calm: Callable[[], bool] = lambda: False
        for number, changed_at in enumerate(times):
            self._set(number, changed_at)

    def _set(self, number: int, changed_at: int) -> None:
        # Workers that opened a path before and after it was replaced must not vouch for each other.
        self._times[number] = changed_at
        self.values[number] = (changed_at + self._inodes[number]) % (2**32 - 1) + 1

    def renew(self, numbers: np.ndarray) -> None:
        """Look at these shards. One that was deleted keeps its stamp, as the map keeps its data."""
        files, times, began = self.files, self._times, time.monotonic()
        if self.is_calm():
            numbers = numbers[self._due.take(numbers) < began]
        for number in set(numbers.tolist()):
            try:
                found = os.stat(files[number])
            except OSError:
                continue
            if found.st_ctime_ns != times[number]:
                if found.st_size < self._sizes[number]:
                    raise self.damaged(number, "was cut short")
                is_settled = abs((now := time.time_ns()) - found.st_ctime_ns) > _SETTLING_NS
                self._set(number, found.st_ctime_ns if is_settled else now)
        self._due[numbers] = began + _LOOK_SECONDS

    def file_name(self, number: int) -> str:
        return os.path.basename(self.files[number]).decode()

    def damaged(self, number: int, how: str = "was overwritten") -> Damaged:
        what = f"its shard {self.file_name(number)} {how} while it was being served"
        return Damaged(self._folder, what)


def _has_any(events: Sequence[int]) -> Callable[[], object]:
    poller = select.poll()
    for descriptor in events:
        poller.register(descriptor, select.POLLIN)
    return lambda: poller.poll(0)


class Sentry:
    """What a server shares with its workers: a store's `verified`, and whether all is calm.

    Calm means that nobody has opened or written a shard lately. Its flag is cleared before events
    are read, and a worker polls for events before it reads the flag, so it misses none.
    """

    def __init__(self, stamps: Stamps, verified: np.ndarray, known: int) -> None:
        self._shared = memfd.anonymous_file(STAMP.itemsize + verified.nbytes)
        os.pwrite(self._shared, verified[:known].tobytes(), STAMP.itemsize)
        # inotify sees a write through any link. Past the system's limits, all is never calm.
        libc, self._events = ctypes.CDLL(None), []
        if (events := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            if all(libc.inotify_add_watch(events, file, _WATCHED) >= 0 for file in stamps.files):
                self._events = [events]
            else:
                os.close(events)
        self._has_events, self._calm_at = _has_any(self._events), time.monotonic() + _CALM_SECONDS
        self.descriptors = self._shared, *self._events

    def tend(self) -> None:
        if self._has_events():
            os.pwrite(self._shared, b"\0", 0)
            os.read(self._events[0], 1 << 20)
            self._calm_at = time.monotonic() + _CALM_SECONDS
        elif self._events and time.monotonic() > self._calm_at:
            os.pwrite(self._shared, b"\1", 0)

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def join(stamps: Stamps, shared: int, *events: int) -> np.ndarray:
    """Follow the sentry with these descriptors, and return the shared `verified`."""
    memory, has_events = mmap.mmap(shared, 0), _has_any(events)
    stamps.is_calm = lambda: not has_events() and bool(memory[0])
    return np.frombuffer(memory, STAMP, offset=STAMP.itemsize)
