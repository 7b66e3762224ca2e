"""Where the cache lies, what its folder holds, and its open files.

Each boot of each machine has a folder of its own. So what a process has written is what the others
read, whether or not it has reached the disk, and nothing needs `fsync`.
"""

import contextlib
import os
import shutil
import socket
import sys
import threading
import weakref
from pathlib import Path

import lmdb
import xxhash

from loader_client.protocol import paths
from loader_server import locks

INDEX, LOCK, SHARD, LEASE = "index.mdb", "lock", ".shard", ".lease"
# The cache gives each file this time of change after writing it. So any other time shows that a
# write is under way, that its writer was killed, or that another program has changed the file.
SEALED = 10**18
# This is held while a file is locked or in a transaction, so that no thread forks meanwhile.
GUARD = threading.RLock()
_FORMAT = 1
_OPEN: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_DATABASES: "weakref.WeakValueDictionary[Path, lmdb.Environment]" = weakref.WeakValueDictionary()


def current() -> Path:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return paths.cache_home().resolve() / f"images-{_FORMAT}-{boot}"


def existing() -> list[Path]:
    """Return this boot's cache, those of earlier boots, and those of machines that share a home."""
    return sorted(folder for folder in current().parent.glob("images-*") if folder.is_dir())


def _host_note(folder: Path) -> Path:
    return folder / f"{xxhash.xxh3_64_hexdigest(os.fsencode(socket.gethostname()))}.host"


def make() -> Path:
    paths.make_private(folder := current())
    for file in (_host_note(folder), folder / LOCK):
        file.touch(0o600)
    return folder


def is_outlived(folder: Path) -> bool:
    """Return whether a cache is from an earlier boot of this machine."""
    is_earlier = folder != current() and _host_note(folder).exists()
    return is_earlier and not any(map(locks.is_locked, leases(folder)))


def delete(folder: Path) -> None:
    delete_images(folder)  # The host's note goes later, so a deletion that is cut short is resumed.
    shutil.rmtree(folder)


def delete_images(folder: Path) -> None:
    for file in (*folder.glob(f"*{SHARD}"), folder / INDEX):
        file.unlink(missing_ok=True)


def leases(folder: Path) -> list[Path]:
    return list(folder.glob(f"*{LEASE}"))


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard}{SHARD}"


def shard_sizes(folder: Path) -> dict[int, int]:
    """Return each shard's size by its number, which is the time at which it was made."""
    files = (file for file in folder.glob(f"*{SHARD}") if file.stem.isdecimal())
    return {int(file.stem): size_of(file) for file in files}


def size_of(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def size(folder: Path) -> int:
    return size_of(folder / INDEX) + sum(shard_sizes(folder).values())


class Handle:
    """An open file of the cache, and perhaps an LMDB environment of it.

    A forked child closes it at once. The child would otherwise keep its parent's locks alive, and
    LMDB forbids it the parent's environments.
    """

    descriptor = -1
    _database: lmdb.Environment | None = None

    def __init__(self, path: Path, flags: int = 0) -> None:
        self.path = path
        with GUARD:
            self.descriptor = os.open(path, os.O_RDWR | flags, 0o600)
            _OPEN.add(self)

    def database(self) -> lmdb.Environment:
        """Return the file's environment. Callers lock it with `flock`.

        LMDB's own lock file is written through a mapping, which ends in SIGBUS on a full disk, and
        takes containers with equal process ids for one process.
        """
        if self._database is None:
            room = 2 * self.size() + (1 << 30)
            with GUARD:
                # LMDB allows no second one, and another thread may be just letting go of the last.
                if (last := _DATABASES.get(self.path)) is not None:
                    last.close()
                self._database = _DATABASES[self.path] = lmdb.open(
                    bytes(self.path), room, subdir=False, lock=False, sync=False, lib_version=0
                )
        return self._database

    def is_current(self) -> bool:
        """Return whether the file is open, and still has its name."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except OSError:
            return False

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def is_sealed(self) -> bool:
        return os.fstat(self.descriptor).st_mtime_ns == SEALED

    def seal(self) -> None:
        os.utime(self.descriptor, ns=(SEALED, SEALED))

    def close(self) -> None:
        # As Python ends, it stops other threads where they are, even with the guard in hand.
        with contextlib.nullcontext() if sys.is_finalizing() else GUARD:
            descriptor, self.descriptor = self.descriptor, -1
            if descriptor >= 0:
                if self._database is not None:
                    self._database.close()
                os.close(descriptor)

    __del__ = close


def _close_inherited() -> None:
    GUARD.release()
    for handle in list(_OPEN):
        handle.close()
    for database in list(_DATABASES.values()):
        database.close()


os.register_at_fork(
    before=GUARD.acquire, after_in_parent=GUARD.release, after_in_child=_close_inherited
)
