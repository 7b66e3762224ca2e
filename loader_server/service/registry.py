"""This user's servers on this machine. One is alive for as long as it holds its file's lock."""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from loader_client.protocol import paths

_PATIENCE = 0.3


def name_for(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_of(name: str, suffix: str) -> Path:
    return paths.runtime_folder() / f"{name}.{suffix}"


def address_of(name: str) -> str:
    return f"ipc://{file_of(name, 'sock')}"


def hold(name: str, wait: bool = False) -> "contextlib.AbstractContextManager[IO[str]] | None":
    """Lock a name, or return None if another process has it. The file goes with the lock."""
    path, deadline = file_of(name, "lock"), time.monotonic() + _PATIENCE
    while True:
        file = path.open("a+")
        if wait:
            fcntl.flock(file, fcntl.LOCK_EX)
        # Someone who only looks holds the lock for a moment.
        elif not paths.try_lock(file.fileno()):
            file.close()
            if time.monotonic() > deadline:
                return None
            time.sleep(0.01)
            continue
        if os.fstat(file.fileno()).st_nlink:
            file.truncate(0)
            return _holding(path, file)
        file.close()


@contextlib.contextmanager
def _holding(path: Path, file: IO[str]) -> Iterator[IO[str]]:
    with file:
        try:
            yield file
        finally:
            path.unlink(missing_ok=True)


def pid_namespace() -> str | None:
    """Containers can share the runtime folder, and a pid means nothing outside its own."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def publish(file: IO[str], entry: dict[str, Any]) -> None:
    file.truncate(0)
    file.write(json.dumps(entry | {"pid": os.getpid(), "namespace": pid_namespace()}))
    file.flush()


@contextlib.contextmanager
def building(data: str, binds: Sequence[str]) -> Iterator[None]:
    """List a server that has yet to finish its store, so that `status` and `stop` know of it."""
    holder = hold(name_for("building", os.getpid(), pid_namespace()), wait=True)
    assert holder is not None
    with holder as file:
        publish(file, {"building": data, "addresses": list(binds)})
        yield


def running() -> list[dict[str, Any]]:
    entries = []
    for path in sorted(paths.runtime_folder().glob("*.lock")):
        # Locks on other things hold no entry, and a server may end while we look.
        with contextlib.suppress(OSError, ValueError), path.open() as file:
            entry = json.loads(file.read())
            if not paths.try_lock(file.fileno(), fcntl.LOCK_SH):
                entries.append(entry)
    return entries
