"""Move a store between machines: publish it at a URL, fetch it from one, or copy it in pieces."""

import contextlib
import fnmatch
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import WEB, scheme_of
from loader_server.messages import Failure, megabytes, say
from loader_server.storage import remote, snapshot, tree
from loader_server.store import cache, progress, shards, staging, versions
from loader_server.store import folder as folders
from loader_server.store.manifest import Damaged, Manifest
from loader_server.store.reader import Store
from loader_server.store.shards import Shard
from loader_server.store.versions import MANIFEST, MARKER, SHARDS

_THREADS, _PIECE_BYTES = 4, 32 << 20
_MEND = "Publish it again. If that uploads nothing, delete that file there first."
_OPENING = b'{"format":'


def is_store(url: str) -> bool:
    # Other tools write a manifest too, and a web server may answer any path with a page.
    if (seen := remote.probe(f"{url}/{MANIFEST}")) is None or seen.is_folder:
        return False
    is_marked = scheme_of(url) not in WEB and remote.probe(f"{url}/{MARKER}") is not None
    return is_marked or tree.read(f"{url}/{MANIFEST}", len(_OPENING)) == _OPENING


def _read_if_any(url: str) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return remote.read(url)
    return b""


def manifest_at(url: str) -> bytes:
    if not (manifest := _read_if_any(f"{url}/{MANIFEST}")):
        raise LoaderError(
            f"{printable(url)} holds no finished store. Check the URL, or publish one: "
            "loader-server build --list FILE --store URL"
        )
    return manifest


def _for_each(action: str, some: Sequence[Shard], move: Callable[[Shard], None]) -> None:
    with (
        progress.progress_bar(action, sum(shard.size for shard in some), True) as advance,
        snapshot.Threads(_THREADS, waits=True) as threads,
    ):
        for shard, _ in zip(some, threads.map(move, some), strict=True):
            advance(shard.size)


def _write(url: str, content: bytes | Path) -> None:
    def send(system: Any, whole: str) -> None:
        if not system.async_impl:  # Object stores have no folders, and would make a bucket.
            system.makedirs(whole.rpartition("/")[0], exist_ok=True)
        if isinstance(content, Path):
            system.put_file(str(content), whole)
        else:
            system.pipe_file(whole, content)

    try:
        remote.ask(url, send, "written")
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
    if MARKER not in (names := remote.listing(url) or {}):
        if names and not is_store(url):
            raise LoaderError(
                f"{printable(url)} holds files that loader-server did not make. Give --store an "
                "empty or a new place."
            )
        _write(f"{url}/{MARKER}", b"")


def _download(url: str, shard: Shard, renew: Callable[[], None], file: Path | None = None) -> None:
    """Read a published shard, into the file if there is one, and raise unless it is whole."""
    address, digest = f"{url}/{SHARDS}/{shard.file_name}", xxhash.xxh3_128()
    if (seen := remote.look_now(address)) is None:
        raise Damaged(url, f"its shard {shard.file_name} is missing", _MEND)
    has_its_size = seen.size in (-1, shard.size)  # A server may not tell it.
    with open(file or os.devnull, "wb") as out:
        for piece in remote.pieces(address, seen._replace(size=shard.size)) if has_its_size else ():
            renew()
            digest.update(piece)
            out.write(piece)
    if digest.hexdigest() != shard.name:
        raise Damaged(url, f"its shard {shard.file_name} fails its checksum", _MEND)


def publish(store: Store, url: str) -> None:
    """Upload a store. Its manifest goes last, so that no reader finds half of a version."""
    there, known, sent = remote.listing(f"{url}/{SHARDS}") or {}, {}, list[int]()
    # The marker has the version that each object had when it was last written or verified.
    with contextlib.suppress(msgspec.DecodeError):
        known = msgspec.json.decode(_read_if_any(f"{url}/{MARKER}"), type=dict[str, int])
    whole = {name: x.version for name, x in there.items() if known.get(name) == x.version != 0}

    def mend(shard: Shard) -> None:
        store.renew()
        with contextlib.suppress(Damaged):
            if seen := there.get(shard.file_name):
                _download(url, shard, store.renew)
                whole[shard.file_name] = seen.version
                return
        if not shards.is_whole(file := versions.shard_file(store.folder, shard), shard):
            raise store.damaged(f"its shard {shard.file_name} fails its checksum")
        _write(address := f"{url}/{SHARDS}/{shard.file_name}", file)
        sent.append(shard.size)
        if seen := remote.look_now(address):
            whole[shard.file_name] = seen.version

    if doubtful := [shard for shard in store.listing.shards if shard.file_name not in whole]:
        _for_each("Publishing", doubtful, mend)
        _write(f"{url}/{MARKER}", msgspec.json.encode(whole))
    if sent or _read_if_any(f"{url}/{MANIFEST}") != store.manifest:
        _write(f"{url}/{MANIFEST}", store.manifest)
        say(f"Published {printable(url)}: {len(sent)} new shards, {megabytes(sum(sent))}.")
        there = remote.listing(f"{url}/{SHARDS}") or {}
        if any(shard.file_name not in there for shard in store.listing.shards):
            raise Failure(
                f"Shards of {printable(url)} were deleted while it was being published, as by "
                "another build. Publish it again, with one build at a time."
            )


def prune(store: Store, url: str) -> None:
    """Delete the shards of earlier versions, which may hold samples that were removed."""
    names = fnmatch.filter(remote.listing(f"{url}/{SHARDS}") or (), versions.SHARD_NAMES)
    old = set(names) - {shard.file_name for shard in store.listing.shards}
    if not old or _read_if_any(f"{url}/{MANIFEST}") != store.manifest:
        return
    try:
        for name in sorted(old):
            with contextlib.suppress(FileNotFoundError):
                remote.ask(f"{url}/{SHARDS}/{name}", lambda fs, whole: fs.rm_file(whole), "deleted")
    except remote.Denied:
        say(
            f"{printable(url)} still holds shards of earlier versions, with any samples that you "
            "have removed. Allow these credentials to delete them, and build again."
        )


def fetch(url: str, verifies: bool = False) -> Store:
    """Return a copy of the version that is there now. The processes of one machine share it.

    With `verifies`, every byte is checked, at the URL and in the copy.
    """
    wanted, name = manifest_at(url), hashlib.sha256(ascii(url).encode()).hexdigest()[:16]
    Manifest.decode(wanted, url)
    with folders.locked(folder := cache.home() / f"{cache.COPY}{name}"):
        while True:
            try:
                return _fetch_version(url, wanted, folder, verifies)
            except (Damaged, remote.Changed):
                if (latest := manifest_at(url)) == wanted:
                    raise
                wanted = latest  # Its publisher has deleted the version that we were copying.


def _fetch_version(url: str, wanted: bytes, folder: Path, verifies: bool) -> Store:
    doubtful = Manifest.decode(wanted, url).shards
    if not verifies and (store := folders.previous(folder)):
        committed = (folder / MANIFEST).stat().st_ctime_ns
        files = (file for file in store.files() if file.exists())
        untouched = {file.name for file in files if file.stat().st_ctime_ns <= committed}
        doubtful = [shard for shard in doubtful if shard.file_name not in untouched]
        if store.manifest == wanted and not doubtful:
            return store
        store.close()

    def bring(shard: Shard) -> None:
        stage.renew()
        is_here = shards.is_whole(versions.shard_file(folder, shard), shard)
        earlier = (other / shard.file_name for other in versions.stages(folder))
        if not is_here and not any(staging.adopt(stage.path, file, shard) for file in earlier):
            try:
                _download(url, shard, stage.renew, stage.path / shard.file_name)
            except Damaged:  # The damage may have happened on the way.
                _download(url, shard, stage.renew, stage.path / shard.file_name)
        elif verifies:
            _download(url, shard, stage.renew)

    with folders.staged(folder) as stage:
        _for_each("Verifying" if verifies else "Copying", doubtful, bring)
        return stage.commit(wanted)


class Piece(NamedTuple):
    """Some bytes of the file that has this number in `Store.files`."""

    file: int
    offset: int
    data: bytes


def pieces(store: Store) -> Iterator[Piece]:
    for number, file in enumerate(store.files()):
        with file.open("rb") as opened:
            while data := opened.read(_PIECE_BYTES):
                yield Piece(number, opened.tell() - len(data), data)


class Copy(contextlib.ExitStack):
    """A copy that arrives in pieces. It holds the folder's lock until it is closed."""

    def __init__(self, folder: Path, manifest: bytes) -> None:
        super().__init__()
        self._manifest, self._shards = manifest, Manifest.decode(manifest, folder).shards
        self.enter_context(folders.locked(folder))
        self._stage = self.enter_context(folders.staged(folder))

    def is_needed(self) -> bool:
        return self._stage.old is None

    def write(self, piece: Piece) -> None:
        self._stage.renew()
        draft = self._stage.path / self._shards[piece.file].file_name
        with draft.open("r+b" if piece.offset else "wb") as file:
            file.seek(piece.offset)
            file.write(piece.data)

    def commit(self) -> None:
        for shard in self._shards:
            if not shards.is_whole(self._stage.path / shard.file_name, shard):
                raise Damaged("that is copied", f"{shard.file_name} fails its checksum")
        self._stage.commit(self._manifest).close()
