"""A store's folder: open one of its versions, or make it ours to build in."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server import locks
from loader_server.messages import Failure, say
from loader_server.store import cache, disk, layout, leases, staging, upgrade, versions
from loader_server.store.manifest import Damaged, NewerStore
from loader_server.store.reader import Store

# What a copy of a store may hold, beside no marker.
_COPIED = {layout.MANIFEST, layout.SHARDS, layout.READERS, layout.BUILDING, layout.LEAVING}


def is_store(folder: Path) -> bool:
    marked = any((folder / name).is_file() for name in (layout.MARKER, upgrade.DATA))
    return marked or bool(versions.shard_files(folder))


def is_read_only(folder: Path) -> bool:
    return folder.is_dir() and not os.access(folder, os.W_OK, effective_ids=True)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        unreadable = LoaderError(f"{printable(file)} cannot be read: {error.strerror}.")
        raise shortages.stated_by(error) or unreadable from None


def _leased(folder: Path, manifest: bytes) -> Store:
    lease = leases.Lease(folder, manifest)
    try:
        return Store(folder, manifest, lease)
    except BaseException:
        lease.release()
        versions.sweep(folder)
        raise


def _open_current(folder: Path) -> Store:
    file = folder / layout.MANIFEST
    while file.is_file() and is_store(folder):
        manifest = _read(file)
        try:
            return _leased(folder, manifest)
        except Damaged:
            if _read(file) == manifest:  # Otherwise a build has replaced it before our lease.
                raise
    if versions.shard_files(folder) and not staging.stages(folder):
        raise Damaged(folder, f"its {layout.MANIFEST} is missing")
    if file.is_file():
        raise LoaderError(
            f"{printable(folder)} has a {layout.MANIFEST} and no {layout.SHARDS}. If it is a "
            "store, copy its whole folder."
        )
    state = "holds only an unfinished build" if staging.stages(folder) else "is no store"
    raise LoaderError(
        f"{printable(folder)} {state}. Build it: loader-server build --list FILE --store DIR"
    )


def _open_copy(folder: Path) -> Store:
    """Open the copy of a store of format 1, which is made first if the cache lacks it."""
    header = upgrade.read_header(folder / upgrade.DATA)
    copy = cache.home() / (cache.COPY + xxhash.xxh3_64_hexdigest(repr(header).encode()))
    with locked(copy, lambda: None):
        if (store := previous(copy)) is not None:
            return store
        say(f"{printable(folder)} has format 1, so it is copied to {printable(copy)} once.")
        disk.require_room(copy, header.file_size)
        with staged(copy) as (stage, _):
            return stage.commit(upgrade.copy(folder / upgrade.DATA, header, stage))


def open_store(folder: Path, fingerprint: str | None = None) -> Store:
    """The current version, or the one with this fingerprint."""
    if not (folder / layout.MANIFEST).exists() and (folder / upgrade.DATA).exists():
        return _open_copy(folder)
    if fingerprint is None:
        return _open_current(folder)
    for file in (folder / layout.MANIFEST, *leases.all_in(folder)):
        listing = versions.read(file)
        if listing and listing.description.fingerprint == fingerprint:
            with contextlib.suppress(FileNotFoundError):  # Its holder has let go, and renamed it.
                return _leased(folder, file.read_bytes())
    store = _open_current(folder)
    if store.fingerprint == fingerprint:
        return store
    store.close()
    raise LoaderError(f"{printable(folder)} no longer holds the version that this job reads.")


def previous(folder: Path) -> Store | None:
    """The current version, unless there is none or it is damaged."""
    store = None
    try:
        store = _open_current(folder)
        store.verify_index()
    except NewerStore:
        raise
    except LoaderError as error:
        if store is not None:
            store.close()
        if isinstance(error, Failure) or shortages.stated_by(error):
            raise
        return None
    return store


def claim(folder: Path) -> None:
    """Make the folder ours, unless it holds something that we did not create."""
    try:
        disk.make_room_to_start(folder)
        if folder.parent == cache.home():
            paths.make_private(folder.parent)
        folder.mkdir(parents=True, exist_ok=True)
        names = set(os.listdir(folder)) - {"lost+found"}
        if names and layout.MARKER not in names and not upgrade.is_ours(folder):
            ours = previous(folder) if names <= _COPIED else None
            if ours is None:
                raise LoaderError(
                    f"{printable(folder)} holds files that loader-server did not make, or a "
                    "damaged copy of a store. Give --store an empty or a new folder."
                )
            ours.close()
        if layout.MARKER not in names:
            (folder / layout.MARKER).touch()
    except OSError as error:
        raise LoaderError(
            f"No store can be made in {printable(folder)}: {error.strerror}. Pass another --store, "
            "or set XDG_CACHE_HOME to move the cache."
        ) from None


@contextlib.contextmanager
def locked(folder: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Take turns at checking and building, where `flock` works. That only saves double work."""
    while True:
        claim(folder)
        with open(locks.open_to_lock(folder / layout.MARKER), "rb", 0) as marker:
            if not locks.try_lock(marker.fileno()):
                waiting()
                locks.lock(marker.fileno())
            # `loader-server clean` may have deleted the store while we waited.
            if os.fstat(marker.fileno()).st_nlink:
                yield
                return


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[tuple[staging.BuildStage, Store | None]]:
    """Give a stage to commit from, and the version that it will replace."""
    with contextlib.ExitStack() as stack:
        if (old := previous(folder)) is not None:
            stack.enter_context(old)
        stack.enter_context(disk.explaining_failures(folder))
        yield stack.enter_context(contextlib.closing(staging.BuildStage(folder))), old
