"""Open one of the versions in a store's folder, or make the folder ours to build in."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server import locks
from loader_server.messages import Failure, say
from loader_server.storage.objects import naming_unreadable
from loader_server.store import cache, upgrade, versions
from loader_server.store.manifest import Damaged, NewerStore
from loader_server.store.reader import Store
from loader_server.store.staging import BuildStage
from loader_server.store.versions import BUILDING, LEAVING, MANIFEST, MARKER, READERS, SHARDS


def is_store(folder: Path) -> bool:
    marked = any((folder / name).is_file() for name in (MARKER, upgrade.DATA))
    return marked or bool(versions.shard_files(folder))


def is_read_only(folder: Path) -> bool:
    return folder.is_dir() and not os.access(folder, os.W_OK, effective_ids=True)


def _leased(folder: Path, manifest: bytes) -> Store:
    lease = versions.Lease(folder, manifest)
    try:
        return Store(folder, manifest, lease)
    except BaseException:
        lease.release()
        versions.sweep(folder)
        raise


def _open_current(folder: Path) -> Store:
    file, where = folder / MANIFEST, printable(folder)
    while file.is_file() and is_store(folder):
        with naming_unreadable(file):
            manifest = file.read_bytes()
        try:
            return _leased(folder, manifest)
        except Damaged:
            if file.read_bytes() == manifest:  # Otherwise a build replaced it before our lease.
                raise
    if versions.shard_files(folder) and not versions.stages(folder):
        raise Damaged(folder, f"its {MANIFEST} is missing")
    if file.is_file():
        cure = "If it is a store, copy its whole folder."
        raise LoaderError(f"{where} has a {MANIFEST} and no {SHARDS}. {cure}")
    state = "holds only an unfinished build" if versions.stages(folder) else "is no store"
    raise LoaderError(f"{where} {state}. Build it: loader-server build --list FILE --store DIR")


def _open_copy(folder: Path) -> Store:
    """Open the copy of a store of format 1, which is made first if the cache lacks it."""
    header = upgrade.read_header(folder / upgrade.DATA)
    copy = cache.home() / (cache.COPY + xxhash.xxh3_64_hexdigest(repr(header).encode()))
    with locked(copy):
        if (store := previous(copy)) is not None:
            return store
        say(f"{printable(folder)} has format 1, so it is copied to {printable(copy)} once.")
        cache.require_room(copy, header.file_size)
        with staged(copy) as stage:
            return stage.commit(upgrade.copy(folder / upgrade.DATA, header, stage).encode())


def open_store(folder: Path, fingerprint: str | None = None) -> Store:
    """Open the current version, or the one with this fingerprint."""
    if not (folder / MANIFEST).exists() and (folder / upgrade.DATA).exists():
        return _open_copy(folder)
    for file in (folder / MANIFEST, *versions.leases(folder)) if fingerprint else ():
        if (listing := versions.read(file)) and listing.description.fingerprint == fingerprint:
            with contextlib.suppress(FileNotFoundError):  # Its holder has let go, and renamed it.
                return _leased(folder, file.read_bytes())
    if fingerprint in (None, (store := _open_current(folder)).fingerprint):
        return store
    store.close()
    raise LoaderError(f"{printable(folder)} no longer holds the version that this job reads.")


def previous(folder: Path) -> Store | None:
    """Open the current version, unless there is none or it is damaged."""
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(store := _open_current(folder)).verify_index()
            stack.pop_all()
    except LoaderError as error:
        if isinstance(error, Failure | NewerStore) or shortages.stated_by(error):
            raise
        return None
    return store


def _claim(folder: Path) -> None:
    """Make the folder ours, unless it holds something that we did not create."""
    cache.make_room_to_start(folder)
    if folder.parent == cache.home():
        paths.make_private(folder.parent)
    folder.mkdir(parents=True, exist_ok=True)
    if MARKER in (names := set(os.listdir(folder)) - {"lost+found"}):
        return
    if names and not upgrade.is_ours(folder):
        may_be_copy = names <= {MANIFEST, SHARDS, READERS, BUILDING, LEAVING}
        if not may_be_copy or (copy := previous(folder)) is None:
            raise LoaderError(
                f"{printable(folder)} holds files that loader-server did not make, or a damaged "
                "copy of a store. Give --store an empty or a new folder."
            )
        copy.close()
    (folder / MARKER).touch()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Claim and lock the folder. The lock only saves double work, as `flock` may be missing."""
    while True:
        try:
            _claim(folder)
        except OSError as error:
            raise LoaderError(
                f"No store can be made in {printable(folder)}: {error.strerror}. Pass another "
                "--store, or set XDG_CACHE_HOME to move the cache."
            ) from None
        with open(locks.open_to_lock(folder / MARKER), "rb", 0) as marker:
            if not locks.try_lock(marker.fileno()):
                if versions.stages(folder):
                    say(f"Waiting for another process to build {printable(folder)}.")
                locks.lock(marker.fileno())
            # `loader-server clean` may have deleted the store while we waited.
            if os.fstat(marker.fileno()).st_nlink:
                yield
                return


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[BuildStage]:
    """Yield a stage to commit from, and keep the version open that it will replace."""
    with (
        previous(folder) or contextlib.nullcontext() as old,
        cache.explaining_failures(folder),
        contextlib.closing(BuildStage(folder, old.listing if old else None)) as stage,
    ):
        yield stage
