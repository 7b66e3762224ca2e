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
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError
from loader_server import locks, plain_json
from loader_server.service.options import ServeOptions

_PATIENCE, _PAUSE = 0.3, 0.02
_UNREADABLE = (OSError, ValueError, msgspec.ValidationError, LoaderError)


class _Process(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """What every entry has. `path` names the data, and `publish` fills in the last three."""

    path: str
    addresses: tuple[str, ...]
    pid: int = 0
    namespace: str | None = None
    owner: str = ""


class Building(_Process, frozen=True, tag="building"):
    """A server that has yet to finish its store."""


class Serving(_Process, frozen=True, tag="serving"):
    """A server that runs. `version` is the store's fingerprint and the plugins' digest."""

    address: str
    options: ServeOptions
    for_clients: bool
    version: tuple[str, str]


class OnRay(_Process, frozen=True, tag="ray"):
    """The command that keeps replicas alive on a Ray cluster."""

    cluster: str
    needs_token: bool


Entry = Serving | Building | OnRay


class Taken(LoaderError):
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
    """Hold a name, and give the file for its entry. Without `wait`, this may raise `Taken`."""
    path, deadline = file_of(name, "lock"), time.monotonic() + _PATIENCE
    while True:
        with path.open("a+") as file, contextlib.ExitStack() as stack:
            if wait:
                locks.lock(file.fileno())
            if (wait or locks.try_lock(file.fileno())) and (claim := _claim(name)):
                stack.callback(claim.unlink, missing_ok=True)
                if not _is_at(path, file):  # Its last holder has deleted it since we opened it.
                    continue
                stack.callback(path.unlink, missing_ok=True)
                file.truncate(0)
                yield file
                return
        # Someone who only looks holds the lock for a moment, and two claims may have met.
        if not wait and time.monotonic() > deadline:
            raise Taken(f"A server with these flags is running already, at {address_of(name)}.")
        time.sleep(random.uniform(0, _PAUSE))


def _is_at(path: Path, file: IO[str]) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def _claim(name: str) -> Path | None:
    """Make and return our claim to the name, unless there is another."""
    if _living_claims(name):
        return None
    claim = file_of(name, f"{locks.own_name()}.claim")
    claim.touch()
    if _living_claims(name) - {claim}:
        claim.unlink(missing_ok=True)
        return None
    return claim


def _living_claims(name: str) -> set[Path]:
    """Return the claims whose owners run, and delete the rest. `flock` covers other containers."""
    living = set()
    for claim in paths.runtime_folder().glob(f"{name}.*.claim"):
        if locks.is_running(claim.name.split(".")[-2]):
            living.add(claim)
        else:
            claim.unlink(missing_ok=True)
    return living


def publish(file: IO[str], entry: Entry) -> None:
    signed = msgspec.structs.replace(
        entry, pid=os.getpid(), namespace=locks.pid_namespace(), owner=locks.own_name()
    )
    print(plain_json.dumps(signed), file=file, flush=True)


def running() -> list[Entry]:
    found = []
    for path in sorted(paths.runtime_folder().glob("*.lock")):
        # Locks on other things hold no entry, and a server may end while we look.
        with contextlib.suppress(*_UNREADABLE), path.open() as file:
            entry = msgspec.convert(json.loads(file.read()), Entry)
            if locks.is_running(entry.owner) or not locks.try_lock(file.fileno(), fcntl.LOCK_SH):
                found.append(entry)
    return found


def serving() -> list[Serving]:
    return [entry for entry in running() if isinstance(entry, Serving)]
