"""A store at a URL: publish a version there, and copy one into this machine's cache."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import WEB, scheme_of
from loader_server.messages import megabytes, say
from loader_server.storage import asking, remote, tree
from loader_server.storage.remote import Look
from loader_server.store import cache, layout, progress, shards, staging, versions
from loader_server.store import folder as folders
from loader_server.store import manifest as manifests
from loader_server.store.manifest import Damaged, Shard
from loader_server.store.reader import Store
from loader_server.store.staging import Stage

_THREADS, _PIECE_BYTES, _COPIES = 4, 32 << 20, 2
_OPENING = b'{"format":'


def is_store(url: str) -> bool:
    """Other tools write a manifest too, and a web server may answer any path with a page."""
    manifest = f"{url}/{layout.MANIFEST}"
    if (seen := remote.probe(manifest)) is None or seen.is_folder:
        return False
    if scheme_of(url) not in WEB and remote.probe(f"{url}/{layout.MARKER}"):
        return True
    return tree.read(manifest, len(_OPENING)) == _OPENING


def manifest_at(url: str) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return remote.read(f"{url}/{layout.MANIFEST}")
    raise LoaderError(
        f"{printable(url)} holds no finished store. Check the URL, or publish one: loader-server "
        "build --list FILE --store URL"
    )


def _address(url: str, shard: Shard) -> str:
    return f"{url}/{layout.SHARDS}/{shard.file_name}"


def _for_each(action: str, some: Sequence[Shard], move: Callable[[Shard], None]) -> None:
    threads = ThreadPoolExecutor(_THREADS)
    try:
        with progress.progress_bar(action, sum(each.size for each in some), True) as advance:
            for shard, _ in zip(some, threads.map(move, some), strict=True):
                advance(shard.size)
    finally:
        threads.shutdown(cancel_futures=True)


def _write(url: str, content: bytes | Path) -> None:
    def send(system: Any, whole: str) -> None:
        if not system.async_impl:  # Object stores have no folders, and would make a bucket.
            system.makedirs(whole.rpartition("/")[0], exist_ok=True)
        if isinstance(content, Path):
            system.put_file(str(content), whole)
        else:
            system.pipe_file(whole, content)

    try:
        asking.ask(url, send, "written")
    except FileNotFoundError:
        raise LoaderError(
            f"{printable(url)} cannot be written, as its bucket or folder is missing. Create that."
        ) from None


def claim(url: str) -> None:
    """Make the place ours, unless it holds something that we did not put there."""
    if scheme_of(url) in WEB:
        raise LoaderError(
            f"A store cannot be published at {printable(url)}, as HTTP only reads. Build into a "
            "folder, and let the web server show that."
        )
    names = set(remote.listing(url) or ())
    if layout.MARKER not in names:
        if names and not is_store(url):
            raise LoaderError(
                f"{printable(url)} holds files that loader-server did not make. Give --store an "
                "empty or a new place."
            )
        _write(f"{url}/{layout.MARKER}", b"")


def publish(store: Store, url: str) -> None:
    """The manifest goes last, so that a reader finds the old version or the whole new one."""
    there = remote.listing(f"{url}/{layout.SHARDS}") or {}
    missing = [
        shard
        for shard in store.listing.shards
        if there.get(shard.file_name, Look(True)).size != shard.size
    ]

    def send(shard: Shard) -> None:
        store.renew()
        if not shards.is_whole(file := versions.shard_file(store.folder, shard), shard):
            raise store.damaged(f"its shard {shard.file_name} fails its checksum")
        _write(_address(url, shard), file)

    _for_each("Publishing", missing, send)
    with contextlib.suppress(FileNotFoundError):
        if not missing and remote.read(f"{url}/{layout.MANIFEST}") == store.manifest:
            return
    _write(f"{url}/{layout.MANIFEST}", store.manifest)
    size = megabytes(sum(shard.size for shard in missing))
    say(f"Published {printable(url)}: {len(missing)} new shards, {size}.")


def fetch(url: str) -> Store:
    """The version that is there now. Processes of one machine take turns, and share one copy."""
    wanted, name = manifest_at(url), hashlib.sha256(ascii(url).encode()).hexdigest()[:16]
    listing, folder = manifests.decode(wanted, url), cache.home() / f"{cache.COPY}{name}"
    with folders.locked(folder, lambda: None):
        if store := folders.previous(folder):
            if store.manifest == wanted:
                return store
            store.close()
        from loader_server.store.build import staged  # It loads OpenCV.

        with staged(folder) as (stage, old):
            here = set(old.listing.shards) if old is not None else set()
            earlier = {shard: file for file, shard in staging.offered(folder)}
            missing = [
                shard
                for shard in listing.shards
                if shard not in here
                and not (shard in earlier and stage.adopt(earlier[shard], shard))
            ]
            _for_each("Copying", missing, functools.partial(_copy, url, stage))
            return stage.commit_encoded(wanted)


def _copy(url: str, stage: Stage, shard: Shard) -> None:
    address = _address(url, shard)
    for _ in range(_COPIES):
        if (seen := remote.look(address)) is None:
            raise Damaged(url, f"its shard {shard.file_name} is missing")
        draft = stage.draft()
        try:
            with draft.open("wb") as file:
                while (at := file.tell()) < min(seen.size, shard.size):
                    stage.renew()
                    start, data = remote.read_range(
                        address, seen, at, min(at + _PIECE_BYTES, seen.size)
                    )
                    file.write(memoryview(data)[at - start :])
            if stage.accept(draft, shard):
                return stage.offer(shard)
        finally:
            draft.unlink(missing_ok=True)
    raise Damaged(url, f"its shard {shard.file_name} fails its checksum")
