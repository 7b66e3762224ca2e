"""A store at a URL: publish a version there, and copy one into this machine's cache."""

import contextlib
import fnmatch
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import WEB, scheme_of
from loader_server.messages import Failure, megabytes, say
from loader_server.storage import asking, remote, snapshot, tree
from loader_server.storage.remote import Look
from loader_server.store import cache, layout, progress, shards, staging, versions
from loader_server.store import folder as folders
from loader_server.store import manifest as manifests
from loader_server.store.manifest import Damaged, Shard
from loader_server.store.reader import Store
from loader_server.store.staging import BuildStage

_THREADS, _PIECE_BYTES, _COPIES = 4, 32 << 20, 2
_MEND = "Publish it again. If that uploads nothing, delete that file there first."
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
    threads = snapshot.Threads(_THREADS)
    try:
        with progress.progress_bar(action, sum(each.size for each in some), True) as advance:
            for shard, _ in zip(some, threads.map(move, some), strict=True):
                advance(shard.size)
    finally:
        threads.dismiss()
        threads.shutdown()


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


def _look(url: str, shard: Shard) -> Look | None:
    """Look at a shard now, and read none of it, even if its server tells no version or size."""
    seen = remote.look_again(_address(url, shard), Look(False))
    return seen._replace(size=shard.size) if seen and seen.size < 0 else seen


def _pieces(url: str, shard: Shard, renew: Callable[[], None]) -> Iterator[memoryview]:
    """Yield the shard's bytes at the URL, and then raise unless they were whole."""
    address, digest, at = _address(url, shard), xxhash.xxh3_128(), 0
    if (seen := _look(url, shard)) is None:
        raise Damaged(url, f"its shard {shard.file_name} is missing", _MEND)
    while at < seen.size == shard.size:
        renew()
        start, data = remote.read_range(address, seen, at, min(at + _PIECE_BYTES, seen.size))
        digest.update(piece := memoryview(data)[at - start :])
        at += len(piece)
        yield piece
    if digest.hexdigest() != shard.name:
        raise Damaged(url, f"its shard {shard.file_name} fails its checksum", _MEND)


def _verify(url: str, shard: Shard, renew: Callable[[], None]) -> None:
    for _ in _pieces(url, shard, renew):
        pass


def _known_whole(url: str) -> dict[str, int]:
    """Return the version that each object had when it was last written or verified, or 0."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(remote.read(f"{url}/{layout.MARKER}"), type=dict[str, int])
    return {}


def _is_current(store: Store, url: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return remote.read(f"{url}/{layout.MANIFEST}") == store.manifest
    return False


def publish(store: Store, url: str) -> None:
    """The manifest goes last, so that a reader finds the old version or the whole new one."""
    there, known = remote.listing(f"{url}/{layout.SHARDS}") or {}, _known_whole(url)
    whole = {name: x.version for name, x in there.items() if known.get(name) == x.version != 0}
    sent: list[Shard] = []

    def mend(shard: Shard) -> None:
        store.renew()
        if seen := there.get(shard.file_name):
            try:
                _verify(url, shard, store.renew)
            except Damaged:
                seen = None
        if seen is None:
            if not shards.is_whole(file := versions.shard_file(store.folder, shard), shard):
                raise store.damaged(f"its shard {shard.file_name} fails its checksum")
            _write(_address(url, shard), file)
            sent.append(shard)
        if seen := seen or _look(url, shard):
            whole[shard.file_name] = seen.version

    if doubtful := [each for each in store.listing.shards if each.file_name not in whole]:
        _for_each("Publishing", doubtful, mend)
        _write(f"{url}/{layout.MARKER}", msgspec.json.encode(whole))
    if sent or not _is_current(store, url):
        _write(f"{url}/{layout.MANIFEST}", store.manifest)
        size = megabytes(sum(shard.size for shard in sent))
        say(f"Published {printable(url)}: {len(sent)} new shards, {size}.")
        there = remote.listing(f"{url}/{layout.SHARDS}") or {}
        if any(shard.file_name not in there for shard in store.listing.shards):
            raise Failure(
                f"Shards of {printable(url)} were deleted while it was being published, as by "
                "another build. Publish it again, with one build at a time."
            )


def prune(store: Store, url: str) -> None:
    """Delete the shards of earlier versions, which may hold samples that were removed."""
    names = fnmatch.filter(remote.listing(f"{url}/{layout.SHARDS}") or (), versions.SHARD_NAMES)
    old = set(names) - {shard.file_name for shard in store.listing.shards}
    for name in sorted(old) if old and _is_current(store, url) else ():
        address = f"{url}/{layout.SHARDS}/{name}"
        try:
            with contextlib.suppress(FileNotFoundError):
                asking.ask(address, lambda system, whole: system.rm_file(whole), "deleted")
        except asking.Denied:
            say(
                f"{printable(url)} still holds shards of earlier versions, with any samples that "
                "you have removed. Allow these credentials to delete them, and build again."
            )
            return


def fetch(url: str, verifies: bool = False) -> Store:
    """The version that is there now. Processes of one machine take turns, and share one copy.

    With `verifies`, every byte is checked, at the URL and in the copy.
    """
    wanted, name = manifest_at(url), hashlib.sha256(ascii(url).encode()).hexdigest()[:16]
    folder = cache.home() / f"{cache.COPY}{name}"
    manifests.decode(wanted, url)
    with folders.locked(folder, lambda: None):
        while True:
            try:
                return _fetch_version(url, wanted, folder, verifies)
            except (Damaged, remote.Changed):
                if (latest := manifest_at(url)) == wanted:
                    raise
                wanted = latest  # Its publisher has deleted the version that we were copying.


def _untouched(store: Store) -> set[Shard]:
    """Return the shards that nothing has changed since the copy was committed."""
    committed = (store.folder / layout.MANIFEST).stat().st_ctime_ns
    files = zip(store.listing.shards, store.files(), strict=True)
    return {x for x, file in files if file.exists() and file.stat().st_ctime_ns <= committed}


def _fetch_version(url: str, wanted: bytes, folder: Path, verifies: bool) -> Store:
    listed, trusted = manifests.decode(wanted, url).shards, set[Shard]()
    if not verifies and (store := folders.previous(folder)):
        trusted = _untouched(store)
        if store.manifest == wanted and trusted.issuperset(listed):
            return store
        store.close()
    with folders.staged(folder) as (stage, _):
        earlier = {shard: file for file, shard in staging.offered(folder)}

        def bring(shard: Shard) -> None:
            stage.renew()
            is_here = shards.is_whole(versions.shard_file(folder, shard), shard)
            if not (
                is_here or shard in earlier and staging.adopt(stage.path, earlier[shard], shard)
            ):
                _copy(url, stage, shard)
            elif verifies:
                _verify(url, shard, stage.renew)

        doubtful = [shard for shard in listed if shard not in trusted]
        _for_each("Verifying" if verifies else "Copying", doubtful, bring)
        return stage.commit_encoded(wanted)


def _copy(url: str, stage: BuildStage, shard: Shard, tries: int = _COPIES) -> None:
    draft = stage.draft()
    try:
        with draft.open("wb") as file:
            file.writelines(_pieces(url, shard, stage.renew))
        staging.sync(draft)
        draft.replace(stage.path / shard.file_name)
        staging.offer(stage.path, shard)
    except Damaged:
        if tries == 1:
            raise
        _copy(url, stage, shard, tries - 1)
    finally:
        draft.unlink(missing_ok=True)
