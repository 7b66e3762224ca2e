"""Open files of the cache, which a forked child closes at once.

A child would else keep its parent's locks alive, and LMDB forbids it the parent's environments.
"""

import contextlib
import os
import sys
import threading
import weakref
from pathlib import Path

import lmdb

# Held while a file is locked or in a transaction, so that no thread forks in the middle of one.
GUARD = threading.RLock()
# The cache gives each file this time of change after writing it. So any other time shows that a
# write is under way, that its writer was killed, or that another program has changed the file.
SEALED = 10**18
_OPEN: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_DATABASES: "weakref.WeakValueDictionary[Path, lmdb.Environment]" = weakref.WeakValueDictionary()


class Handle:
    """A descriptor, and perhaps an LMDB environment of the same file."""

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
