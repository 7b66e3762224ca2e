"""Who reads which version. A lease is a copy of the manifest, named after its holder's process.

It is in force while that process runs, or while anybody has it locked, as the clients of a killed
server do. A holder on another machine shows that it runs by touching the file.
"""

import contextlib
import fcntl
import os
import secrets
import time
import weakref
from pathlib import Path

from loader_server import locks
from loader_server.store import layout

_RENEW_SECONDS = 60.0
_LAPSE_SECONDS = 15 * 60.0
# In a lease's name, for a holder that has let go.
NOBODY = "nobody"


def new_name(owner: str = "") -> str:
    return f"{owner or locks.own_name()}.{secrets.token_hex(4)}"


def has_holder(path: Path) -> bool:
    """Whether the process runs that this file or folder is named after."""
    owner = path.name.partition(".")[0]
    is_running = owner != NOBODY and locks.is_running(owner)
    if is_running is not None:
        return is_running
    try:
        return time.time() - path.stat().st_mtime < _LAPSE_SECONDS
    except FileNotFoundError:
        return False


def is_in_force(lease: Path) -> bool:
    return has_holder(lease) or locks.is_locked(lease)


def all_in(folder: Path) -> list[Path]:
    return sorted((folder / layout.READERS).glob("*.*"))


def keep_for_lockers(folder: Path) -> None:
    """Before the manifest is replaced: readers that cannot write here have locked it instead."""
    with contextlib.suppress(OSError):  # There is none yet, or the file system has no links.
        os.link(folder / layout.MANIFEST, folder / layout.READERS / new_name(NOBODY))


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._path, self._due = path, time.monotonic() + _RENEW_SECONDS

    def __call__(self) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _RENEW_SECONDS
            with contextlib.suppress(OSError):
                os.utime(self._path)


class Lease:
    """Where the folder cannot be written, it is only a lock on the manifest itself."""

    def __init__(self, folder: Path, manifest: bytes) -> None:
        file = folder / layout.READERS / new_name()
        try:
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(manifest)
            self.descriptor = os.open(file, os.O_RDONLY)
        except OSError:
            with contextlib.suppress(OSError):
                file.unlink()
            self.descriptor = os.open(folder / layout.MANIFEST, os.O_RDONLY)
        self.renew = Heartbeat(file)
        self.release = weakref.finalize(self, _let_go, file, self.descriptor, os.getpid())
        locks.lock(self.descriptor, fcntl.LOCK_SH)


def _let_go(file: Path, descriptor: int, holder: int) -> None:
    os.close(descriptor)
    if os.getpid() == holder:  # Not a forked child.
        with contextlib.suppress(OSError):
            file.rename(file.with_name(new_name(NOBODY)))
