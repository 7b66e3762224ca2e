"""Notes of finished work, by key: in a stage as files, and in a version in one shard.

They are what a killed build goes on from, and why an added shard or line builds only its part.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from loader_server import plain_json
from loader_server.storage.watch import is_unchanged
from loader_server.store import cache, layout, shards, staging, versions
from loader_server.store.manifest import Manifest
from loader_server.store.parts.orders import Part
from loader_server.store.reader import Store, watched_in
from loader_server.store.staging import BuildStage

_ENDING = ".note"


class _Found(NamedTuple):
    """`folder` has the shards that it names. None stands for the version that we lease."""

    note: bytes
    folder: Path | None


def put(folder: Path, key: str, part: Part) -> None:
    draft = folder / f"{secrets.token_hex(8)}.draft"
    draft.write_text(plain_json.dumps(part))
    draft.replace(folder / f"{key}{_ENDING}")


def is_current(part: Part, folder: Path) -> bool:
    """Return whether this machine sees the part's source files. `folder` has its shards."""
    for shard in part.sources:
        try:
            file = folder / shard.file_name
            references, numbers = shards.read_values(file, shard, ("references", "versions"))
        except (OSError, shards.BadShard):
            return False
        if not all(
            is_unchanged(os.fsdecode(x), then) for x, then in watched_in(references, numbers)
        ):
            return False
    return True


def _of_version(folder: Path, listing: Manifest) -> dict[str, bytes]:
    with contextlib.suppress(OSError, shards.BadShard):
        if listing.parts:
            file = versions.shard_file(folder, listing.parts)
            (packed,) = shards.read_values(file, listing.parts, ["notes"])
            return msgspec.msgpack.decode(packed, type=dict[str, bytes])
    return {}


class Notes:
    """Those of the previous version, of builds that did not finish, and of the cache's stores."""

    def __init__(self, stage: BuildStage, old: Store | None) -> None:
        self._stage = stage
        self._found: dict[str, list[_Found]] = {}
        for key, found in self._all(old):
            self._found.setdefault(key, []).append(found)
        self._used: dict[str, bytes] = {}

    def _all(self, old: Store | None) -> Iterator[tuple[str, _Found]]:
        if old is not None:
            for key, note in _of_version(old.folder, old.listing).items():
                yield key, _Found(note, None)
        for stage in staging.stages(self._stage.folder):
            for file in stage.glob(f"*{_ENDING}"):
                with contextlib.suppress(OSError):
                    yield file.stem, _Found(file.read_bytes(), stage)
        for other, listing in cache.neighbours(self._stage.folder):
            for key, note in _of_version(other, listing).items():
                yield key, _Found(note, other / layout.SHARDS)

    def recall(self, key: str) -> Part | None:
        """Return a part whose files are unchanged. Its shards are then ours to commit."""
        for note, folder in self._found.get(key, ()):
            with contextlib.suppress(ValueError, OSError, shards.BadShard):
                part = plain_json.loads(os.fsdecode(note), Part)
                if self._take_over(part, folder):
                    self._used[key] = note
                    if folder:  # The stage that it came from may be deleted for room.
                        put(self._stage.path, key, part)
                    return replace(part, reused=part.tasks - len(part.failures))
        return None

    def _take_over(self, part: Part, folder: Path | None) -> bool:
        self._stage.renew()
        home, stage = folder or self._stage.folder / layout.SHARDS, self._stage.path
        if not is_current(part, home):
            return False
        if folder:
            return all(staging.adopt(stage, folder / x.file_name, x) for x in part.shards)
        # A list's rows are yet to be made, from the records.
        unindexed = () if part.index else part.pixels
        return all(list(shards.read_values(home / x.file_name, x, ["records"])) for x in unindexed)

    def take(self, key: str) -> Part:
        """Return a part that was just noted in our stage."""
        part = plain_json.loads((self._stage.path / f"{key}{_ENDING}").read_text(), Part)
        # The same data gives the same note, whether its pixels were reused or not.
        self._used[key] = plain_json.dumps(replace(part, reused=0, pixel_bytes=0)).encode()
        return part

    def as_values(self) -> shards.Values:
        return {"notes": msgspec.msgpack.encode(dict(sorted(self._used.items())))}
