"""Find what earlier builds have made: whole parts by their notes, and pixels by their content.

Both come from the folder's previous version, from builds in it that did not finish, and, for a
store in the cache, from the other stores there. A stage has its notes as files, and a version has
them in one shard. A shard of pixels is kept only while all of it is in use, so that nothing of a
removed sample stays. Otherwise the blobs in use are copied.
"""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from loader_server import plain_json
from loader_server.codecs.settings import Settings
from loader_server.storage.watch import is_unchanged
from loader_server.store import cache, encode, shards, staging, versions
from loader_server.store.encode import Encoded
from loader_server.store.parts import Part
from loader_server.store.reader import watched_in
from loader_server.store.shards import Shard, with_originals
from loader_server.store.staging import BuildStage

_DONORS, _KEYS = "donors", "donors.npy"
# Big-endian numbers behind the key let a row sort as its bytes do.
_ROW = np.dtype([("key", "S16"), ("place", ">u4"), ("donor", ">u4")])
_ROW_BYTES = f"S{_ROW.itemsize}"
_UNUSABLE = (OSError, shards.BadShard)
# Equal files may start many shards. So many of those are compared.
_MOST_COMPARED = 8


def put_note(stage: Path, key: str, part: Part) -> None:
    (draft := shards.draft_in(stage)).write_text(plain_json.dumps(part))
    draft.replace(stage / f"{key}.note")


def is_current(part: Part, folder: Path) -> bool:
    """Return whether this machine sees the part's source files. `folder` has its shards."""
    with contextlib.suppress(*_UNUSABLE):
        watched = (pair for x in part.sources for pair in watched_in(folder / x.file_name, x))
        return all(is_unchanged(os.fsdecode(reference), then) for reference, then in watched)
    return False


class Notes:
    """The notes of earlier builds by their parts' keys, and in `used` those of this one."""

    def __init__(self, stage: BuildStage) -> None:
        self._stage, self.used, folder = stage, dict[str, bytes](), stage.folder
        # Each note comes with the folder that has its shards.
        self._found: defaultdict[str, list[tuple[bytes, Path]]] = defaultdict(list)
        for other, listing in cache.earlier_versions(folder, stage.old):
            with contextlib.suppress(*_UNUSABLE):
                if shard := listing.parts:
                    notes = shards.read_value(versions.shard_file(other, shard), shard, "notes")
                    for key, note in msgspec.msgpack.decode(notes).items():
                        self._found[key].append((note, other / versions.SHARDS))
        for file in (folder / versions.BUILDING).glob("*.*/*.note"):
            with contextlib.suppress(OSError):
                self._found[file.stem].append((file.read_bytes(), file.parent))

    def recall(self, key: str) -> Part | None:
        """Return a part whose files are unchanged. Its shards are then ours to commit."""
        stage = self._stage
        for note, home in self._found.get(key, ()):
            stage.renew()
            with contextlib.suppress(ValueError, *_UNUSABLE):
                if not is_current(part := plain_json.loads(os.fsdecode(note), Part), home):
                    continue
                if home == stage.folder / versions.SHARDS:
                    for shard in () if part.index else part.pixels:  # A list's rows need these.
                        shards.read_value(home / shard.file_name, shard, "records")
                elif all(staging.adopt(stage.path, home / x.file_name, x) for x in part.shards):
                    put_note(stage.path, key, part)  # Its stage may be deleted for room.
                else:
                    continue
                self.used[key] = note
                return replace(part, reused=part.tasks - len(part.failures))
        return None

    def take(self, key: str) -> Part:
        """Return a part that was just noted in our stage."""
        part = plain_json.loads((self._stage.path / f"{key}.note").read_text(), Part)
        # The same data gives the same note, whether its pixels were reused or not.
        self.used[key] = plain_json.dumps(replace(part, reused=0, pixel_bytes=0)).encode()
        return part


class Donor(NamedTuple):
    """A shard of pixels to reuse. One that `is_leased` is the old version's, and needs no link."""

    file: str
    shard: Shard
    is_leased: bool = False

    def files(self) -> list[tuple[Path, Shard]]:
        """Return its shard of pixels, and then that of its originals if it has one."""
        return [(Path(self.file).with_name(x.file_name), x) for x in with_originals([self.shard])]

    def keys(self) -> np.ndarray:
        with contextlib.suppress(*_UNUSABLE):
            return np.frombuffer(shards.read_value(Path(self.file), self.shard, "keys"), "S16")
        return np.zeros(0, "S16")

    def records(self) -> list[Encoded]:
        records = shards.read_value(Path(self.file), self.shard, "records")
        return msgspec.msgpack.decode(records, type=list[Encoded])


def write_donors(
    stage: BuildStage, settings: Settings, taken: Collection[Shard], probes: list[bytes]
) -> float:
    """Write a table of the shards that are not `taken` into the stage, for its workers to map.

    Return the share of `probes` that will need no room. An unfinished build's shards do not count,
    since they may be deleted to make some.
    """
    folder, keys, is_found = stage.folder, dict[Donor, np.ndarray](), np.zeros(len(probes), bool)
    for other, listing in cache.earlier_versions(folder, stage.old):
        alike = listing.pixels if listing.description.settings == settings else []
        donors = (Donor(str(versions.shard_file(other, x)), x, other == folder) for x in alike)
        theirs = {donor: donor.keys() for donor in donors if donor.shard not in taken}
        has_probe = np.any([np.isin(probes, found) for found in theirs.values()], axis=0)
        if other == folder or has_probe.any():  # A few files tell whether it has our data.
            keys, is_found = keys | theirs, is_found | has_probe
    offered = (Donor(str(file), x) for file, x in encode.offered(folder) if x not in taken)
    if keys := keys | {donor: donor.keys() for donor in offered}:
        counts = list(map(len, keys.values()))
        table = np.empty(sum(counts), _ROW)
        table["key"] = np.concatenate(list(keys.values()))
        table["place"] = np.concatenate(list(map(np.arange, counts)))
        table["donor"] = np.repeat(np.arange(len(keys)), counts)
        table.view(_ROW_BYTES).sort()
        np.save(stage.path / _KEYS, table)
        (stage.path / _DONORS).write_text(plain_json.dumps(list(keys)))
    return float(is_found.mean()) if probes else 0


class Donors:
    """Finds pixels by their keys, in the table that `write_donors` may have left in a stage."""

    def __init__(self, stage: Path) -> None:
        self._stage, self._table, self._donors = stage, np.zeros(0, _ROW), list[Donor]()
        with contextlib.suppress(FileNotFoundError):
            self._donors = plain_json.loads((stage / _DONORS).read_text(), list[Donor])
            self._table = np.load(stage / _KEYS, "r")
        self._records = functools.lru_cache(8)(Donor.records)

    def __bool__(self) -> bool:
        return bool(self._donors)

    def having(self, key: bytes) -> list[tuple[Donor, int]]:
        """Return some donors of this key, each with its place there, from the lowest place on."""
        start = int(self._table.view(_ROW_BYTES).searchsorted(key))
        rows = self._table[start : start + _MOST_COMPARED]
        found = rows[rows["key"] == np.array(key, "S16")].tolist()
        return [(self._donors[donor], place) for _, place, donor in found]

    def whole_shard(self, keys: Sequence[bytes]) -> tuple[Shard, list[Encoded]] | None:
        """Take over a shard that holds exactly the first of these keys, in their order."""
        for donor, place in self.having(keys[0]):
            theirs = donor.keys() if place == 0 else ()
            if len(theirs) and np.array_equal(theirs, np.array(keys[: len(theirs)], "S16")):
                with contextlib.suppress(*_UNUSABLE):
                    records = self._records(donor)
                    if donor.is_leased:
                        return donor.shard, records
                    if all(staging.adopt(self._stage, *pair) for pair in donor.files()):
                        encode.offer(self._stage, donor.shard)
                        return donor.shard, records
        return None

    def blobs(self, key: bytes) -> tuple[Encoded, bytes] | None:
        """Return a task's record and its bytes. A damaged or vanished shard gives nothing."""
        for donor, place in self.having(key):
            with contextlib.suppress(*_UNUSABLE):
                record, data = self._records(donor)[place], b""
                quick = record.start, record.length - record.original_length
                spans = quick, (record.original_start, record.original_length)
                for (file, shard), (start, length) in zip(donor.files(), spans, strict=False):
                    with file.open("rb", 0) as opened:
                        offset = shards.read_contents(opened.fileno(), shard)["pixels"].offset
                        data += os.pread(opened.fileno(), length, offset + start)
                if record.is_intact(memoryview(data)):
                    return record, data
        return None
