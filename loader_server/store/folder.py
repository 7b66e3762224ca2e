"""A store's folder: its current version, those that jobs still read, and a build in progress.

A version is one file, so one rename replaces it. The marker file says that the folder is ours.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.read import Source
from loader_server.sources.watch import stamp
from loader_server.store import layout
from loader_server.store.options import Options
from loader_server.store.reader import NewerStore, Store

MARKER = paths.STORE_MARKER
BUILDING = "building.mdb"
# Plugins and mirror pairs that came with a replica's copy.
CARRIED_FILES = "files"


def recipe(source: Source, options: Options) -> str:
    """What a store was asked to be, as text to compare."""
    return json.dumps(dataclasses.asdict(source) | dataclasses.asdict(options), sort_keys=True)


def in_cache(source: Source, options: Options) -> Path:
    name = re.sub(r"[^A-Za-z0-9]+", "-", Path(source.lists[0]).stem).strip("-")[:32] or "data"
    digest = hashlib.sha256(recipe(source, options).encode()).hexdigest()[:16]
    return paths.cache_home() / "stores" / f"{name}-{digest}"


def is_store(folder: Path) -> bool:
    return (folder / MARKER).is_file() or (folder / layout.DATA).is_file()


def is_read_only(folder: Path) -> bool:
    return folder.is_dir() and not os.access(folder, os.W_OK, effective_ids=True)


def open_store(folder: Path, fingerprint: str | None = None) -> Store:
    """The current version, or the one with this fingerprint."""
    if not (folder / layout.DATA).exists():
        state = "holds only an unfinished build" if (folder / BUILDING).exists() else "is no store"
        raise LoaderError(
            f"{printable(folder)} {state}. Build it: loader-server build --list FILE --store DIR"
        )
    store = Store(folder / layout.DATA)
    if fingerprint in (None, store.fingerprint):
        return store
    store.close()
    for version in (folder / paths.SUPERSEDED).glob(f"{fingerprint}-*.mdb"):
        return Store(version)
    raise LoaderError(f"{printable(folder)} no longer holds the version that this job reads.")


def previous(folder: Path) -> Store | None:
    """The current version, unless there is none or it is damaged."""
    store = None
    try:
        store = open_store(folder)
        store.verify_index()
    except NewerStore:
        raise
    except LoaderError as error:
        if store is not None:
            store.close()
        if shortages.stated_by(error):
            raise
        return None
    return store


def is_fresh(store: Store, wanted: str, asked_at: float) -> bool:
    """Whether nothing that it was built from has changed.

    A scan that began after the question was asked answers it, so ranks that ask together share.
    """
    if store.header["recipe"] != wanted:
        return False
    found = os.fstat(store.descriptor)
    note = _scan_note(store.path.parent)
    version = f"{found.st_ino} {found.st_mtime_ns}"
    with contextlib.suppress(OSError, ValueError):
        scanned, began = note.read_text().rsplit(" ", 1)
        if scanned == version and asked_at <= float(began) <= time.time():
            return True
    now = time.time()
    if any(stamp(path) != then for path, then in store.watched()):
        return False
    note.write_text(f"{version} {now}")
    return True


def _scan_note(folder: Path) -> Path:
    return paths.runtime_folder() / f"{hashlib.sha256(bytes(folder)).hexdigest()[:16]}.scan"


def claim(folder: Path) -> None:
    """Make the folder ours, unless it holds something that we did not create."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = set(os.listdir(folder)) - {"lost+found"}
        if names and MARKER not in names:
            ours = previous(folder) if names <= {layout.DATA, "lock.mdb"} else None
            if ours is None:
                raise LoaderError(
                    f"{printable(folder)} holds files that loader-server did not make. "
                    "Give --store an empty or a new folder."
                )
            ours.close()
        if MARKER not in names:
            (folder / MARKER).touch()
    except OSError as error:
        raise LoaderError(
            f"No store can be made in {printable(folder)}: {error.strerror}. Pass another --store."
        ) from None


@contextlib.contextmanager
def locked(folder: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """One process at a time checks or builds a store. The lock ends with its holder."""
    file = folder / MARKER
    while True:
        claim(folder)
        with file.open("r+b" if os.access(file, os.W_OK) else "rb") as marker:
            if not paths.try_lock(marker.fileno()):
                waiting()
                fcntl.flock(marker, fcntl.LOCK_EX)
            # `loader-server clean` may have deleted the store while we waited.
            if os.fstat(marker.fileno()).st_nlink:
                yield
                return


def publish(folder: Path, old: Store | None) -> None:
    """Make the finished build the current version. The old one stays while jobs read it."""
    current = folder / layout.DATA
    if old is not None:
        (folder / paths.SUPERSEDED).mkdir(exist_ok=True)
        kept = folder / paths.SUPERSEDED / f"{old.fingerprint}-{time.time_ns()}.mdb"
        try:
            os.link(current, kept)
        except OSError:  # A file system without hard links.
            current.rename(kept)
    (folder / BUILDING).replace(current)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
