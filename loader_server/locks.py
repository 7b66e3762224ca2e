"""Who still uses a file: by `flock` where that works, and by its owner's name where it does not.

On clusters `flock` may be missing, or local to each node. So it only ever adds to what the owner's
name tells.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import socket
from pathlib import Path

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Wait for the lock. Return False if the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Take the lock without waiting. Return False only if somebody is known to hold it."""
    try:
        lock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def open_to_lock(file: Path) -> int:
    """Open a file for writing if we may, since an exclusive lock on NFS needs that."""
    return os.open(file, os.O_RDWR if os.access(file, os.W_OK) else os.O_RDONLY)


def is_locked(file: Path) -> bool:
    """Return whether somebody holds the lock. A file that we cannot ask about counts as locked."""
    try:
        with open(open_to_lock(file), "rb", 0) as opened:
            return not try_lock(opened.fileno())
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def pid_namespace() -> str | None:
    """Return the name of our container's pids, which mean nothing outside it."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


@functools.cache
def _machine() -> str:
    """Return a name for all processes whose ids mean the same as ours: one boot, one container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), pid_namespace() or ""]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _name_of(pid: str) -> str | None:
    """Return a running process's name. It has the start time, since ids are used again."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else f"{_machine()}-{pid}-{int(rest[18])}"


def own_name() -> str:
    """Return a name for this process that can be part of a file's name."""
    return _name_of(str(os.getpid())) or f"unknown-{os.getpid()}-0"


def is_running(owner: str) -> bool | None:
    """Return whether the process with this `own_name` runs, or None if it is another machine's."""
    machine, _, rest = owner.partition("-")
    pid = rest.partition("-")[0]
    if machine != _machine() or not pid.isdecimal():
        return None
    try:
        return _name_of(pid) == owner
    except PermissionError:
        return None
