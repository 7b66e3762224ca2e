"""This user's servers on this machine. One is alive while its file is locked or its owner runs.

`flock` may be missing, or succeed for everyone. So whoever wants a name also makes a claim, which
is a file named after its owner, and has the name only if it then sees no other living claim. Two
who claim at once cannot both miss the other, and a dead owner's claim is never made again.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError
from loader_server import locks, plain_json
from loader_server.service import entries

_PATIENCE, _PAUSE = 0.3, 0.02
_UNREADABLE = (OSError, ValueError, msgspec.ValidationError, LoaderError)


class Taken(Exception):
    """Another process holds the name."""


def name_for(*parts: object) -> str:
    plain = msgspec.to_builtins(parts)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:20]


def file_of(name: str, suffix: str) -> Path:
    return paths.runtime_folder() / f"{name}.{suffix}"


def address_of(name: str) -> str:
    return f"ipc://{file_of(name, 'sock')}"


@contextlib.contextmanager
def hold(name: str, wait: bool = False) -> Iterator[IO[str]]:
    """Have a name, and the file for its entry. Without `wait`, raises `Taken` if another has it."""
    path, deadline = file_of(name, "lock"), time.monotonic() + _PATIENCE
    while True:
        with path.open("a+") as file:
            if wait:
                locks.lock(file.fileno())
            if (wait or locks.try_lock(file.fileno())) and (claim := _claim(name)):
                try:
                    # Its last holder may have deleted it since we opened it.
                    if _is_at(path, file):
                        try:
                            file.truncate(0)
                            yield file
                            return
                        finally:
                            path.unlink(missing_ok=True)
                finally:
                    claim.unlink(missing_ok=True)
                continue
        # Someone who only looks holds the lock for a moment, and two claims may have met.
        if not wait and time.monotonic() > deadline:
            raise Taken(name)
        time.sleep(random.uniform(0, _PAUSE))


def _is_at(path: Path, file: IO[str]) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _claim(name: str) -> Path | None:
    """Our claim to the name, or None if there is another."""
    if _living_claims(name):
        return None
    own = file_of(name, f"{locks.own_name()}.claim")
    own.touch()
    if _living_claims(name) - {own}:
        own.unlink(missing_ok=True)
        return None
    return own


def _living_claims(name: str) -> set[Path]:
    """Those of other containers cannot be judged, and are left to `flock`."""
    living = set()
    for claim in paths.runtime_folder().glob(f"{name}.*.claim"):
        if locks.is_running(claim.name.split(".")[-2]):
            living.add(claim)
        else:
            claim.unlink(missing_ok=True)
    return living


def pid_namespace() -> str | None:
    """Containers can share the runtime folder, and a pid means nothing outside its own."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def publish(file: IO[str], entry: entries.Entry) -> None:
    signed = msgspec.structs.replace(
        entry, pid=os.getpid(), namespace=pid_namespace(), owner=locks.own_name()
    )
    file.write(plain_json.dumps(signed))
    file.flush()


@contextlib.contextmanager
def building(path: str, binds: Sequence[str]) -> Iterator[None]:
    """List a server that has yet to finish its store, so that `status` and `stop` know of it."""
    with hold(name_for("building", os.getpid(), pid_namespace()), wait=True) as file:
        publish(file, entries.Building(path=path, addresses=tuple(binds)))
        yield


def running() -> list[entries.Entry]:
    found = []
    for path in sorted(paths.runtime_folder().glob("*.lock")):
        # Locks on other things hold no entry, and a server may end while we look.
        with contextlib.suppress(*_UNREADABLE), path.open() as file:
            entry = entries.read(file.read())
            if locks.is_running(entry.owner) or not locks.try_lock(file.fileno(), fcntl.LOCK_SH):
                found.append(entry)
    return found


def serving() -> list[entries.Serving]:
    return [entry for entry in running() if isinstance(entry, entries.Serving)]
