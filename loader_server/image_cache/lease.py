"""A running loader's claim on the cache: its bound, and the shards that it has used.

A lease is a file that the trainer keeps locked, so it ends with the trainer. The bound is in the
file's name, so that a loader can start on a full disk, and the file lists the shards.
"""

import contextlib
import fcntl
import math
import os
import shutil
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_server import locks, machine
from loader_server.image_cache import folders
from loader_server.image_cache.folders import Handle

# The share of the disk that the cache may take, of what is free or the cache's already. Even a
# bound that the user gives leaves some, since a full disk would fail the job's checkpoints.
_DEFAULT_PERCENT, _MOST_PERCENT = 50, 90


class Ticket(NamedTuple):
    """What a process needs to read the cache for a loader. `began` is in ns since 1970."""

    file: Path
    began: int


class Claims(NamedTuple):
    """What all running loaders ask for together."""

    loaders: int
    bound: int
    shards: set[int]


class CacheLease:
    """A lease, which ends with `close`, with garbage collection, or with its process."""

    def __init__(self, cache_bytes: int | None) -> None:
        folder = folders.make()
        bound = machine.usable_memory() // 2 if cache_bytes is None else int(cache_bytes)
        percent = _DEFAULT_PERCENT if cache_bytes is None else _MOST_PERCENT
        ending = f"{bound}_{percent}{folders.LEASE}"
        while True:  # Until it is locked, another process may take it for a dead loader's.
            handle = Handle(folder / f"{os.urandom(8).hex()}_{ending}", os.O_CREAT)
            self.close = weakref.finalize(self, _end, handle)
            with contextlib.suppress(BlockingIOError):
                if not locks.lock(handle.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    self.close()
                    raise LoaderError(
                        f"The image cache in {printable(folder)} needs file locks, which its file "
                        "system lacks. Set XDG_CACHE_HOME to a folder on a local disk."
                    )
                if handle.is_current():
                    break
        self.ticket = Ticket(handle.path, time.time_ns())

    def cache_bytes(self) -> int:
        return folders.size(self.ticket.file.parent)


def _end(handle: Handle) -> None:
    if handle.descriptor >= 0:  # A forked child has closed it.
        with contextlib.suppress(OSError):
            handle.path.unlink()
        handle.close()


def shards_of(file: Path) -> set[int]:
    """Return the shards that a lease claims."""
    return {int(word) for word in file.read_bytes().split() if word.isdigit()}


def claim(ticket: Ticket, shard: int) -> None:
    """Keep a shard from eviction for as long as the loader runs. The index must be locked."""
    if shard not in shards_of(ticket.file):
        with open(os.open(ticket.file, os.O_WRONLY | os.O_APPEND), "wb", 0) as file:
            file.write(b" %d" % shard)


def claims(folder: Path) -> Claims:
    """Return the running loaders' claims, and delete the leases of those that have ended."""
    total, _, free = shutil.disk_usage(folder)
    # Some network file systems report no size.
    disk = free + folders.size(folder) if total else math.inf
    bounds, shards = [], set[int]()
    for file in folders.leases(folder):
        with contextlib.suppress(FileNotFoundError, ValueError):
            _, bound, percent = file.stem.split("_")
            with contextlib.closing(Handle(file)) as handle:
                if locks.try_lock(handle.descriptor, fcntl.LOCK_SH):
                    file.unlink()
                    continue
            shards |= shards_of(file)
            bounds.append(min(int(bound), disk * int(percent) / 100))
    return Claims(len(bounds), int(max(bounds, default=0)), shards)
