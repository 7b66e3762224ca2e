"""Find pixels that were encoded before, by the content of their files.

They come from the folder's previous version, from builds in it that did not finish, and, for a
store in the cache, from the other stores there. A shard is kept only while all of it is in use, so
that nothing of a removed sample stays. Otherwise the blobs in use are copied.

The build writes a table of these donors into its stage, which its workers map.
"""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loader_server import plain_json
from loader_server.codecs.settings import Settings
from loader_server.store import cache, pixel_shards, shards, staging, versions
from loader_server.store.manifest import Shard, with_originals
from loader_server.store.reader import Store
from loader_server.store.tasks import Encoded

_DONORS, _KEYS = "donors", "donors.npy"
# Big-endian numbers behind the key let a row sort as its bytes do.
_ROW = np.dtype([("key", "S16"), ("place", ">u4"), ("donor", ">u4")])
_ROW_BYTES = f"S{_ROW.itemsize}"
_UNUSABLE = (OSError, shards.BadShard)
# Equal files may start many shards. So many of those are compared.
_MOST_COMPARED = 8


class Donor(NamedTuple):
    """`is_leased` says that it belongs to the previous version, which the build keeps open."""

    file: str
    shard: Shard
    is_leased: bool = False

    def files(self) -> list[tuple[Path, Shard]]:
        """Return its shard of pixels, and then that of its originals if it has one."""
        return [(Path(self.file).with_name(x.file_name), x) for x in with_originals([self.shard])]

    def keys(self) -> np.ndarray:
        with contextlib.suppress(*_UNUSABLE):
            (keys,) = shards.read_values(Path(self.file), self.shard, ["keys"])
            return np.frombuffer(keys, "S16")
        return np.zeros(0, "S16")


def _of_version(folder: Path, listed: Iterable[Shard], is_leased: bool = False) -> list[Donor]:
    return [Donor(str(versions.shard_file(folder, x)), x, is_leased) for x in listed]


def write_donors(
    stage: Path,
    old: Store | None,
    settings: Settings,
    taken: Collection[Shard],
    probes: list[bytes],
) -> float:
    """Write the table of all shards that are not `taken`.

    Return the share of `probes` that will need no room. An unfinished build's shards do not count,
    since they may be deleted to make some.
    """
    folder = stage.parents[1]
    is_alike = old and old.description.settings == settings
    donors = _of_version(folder, old.listing.pixels, is_leased=True) if old and is_alike else []
    keys = {donor: donor.keys() for donor in donors if donor.shard not in taken}
    for other, listing in cache.neighbours(folder):
        if listing.description.settings == settings:
            theirs = {
                x: x.keys() for x in _of_version(other, listing.pixels) if x.shard not in taken
            }
            # A few files tell whether it has our data.
            if any(np.isin(probes, found).any() for found in theirs.values()):
                keys |= theirs
    is_found = np.any([np.isin(probes, found) for found in keys.values()], axis=0)
    offered = (Donor(str(file), x) for file, x in staging.offered(folder) if x not in taken)
    if not (keys := keys | {donor: donor.keys() for donor in offered}):
        return 0
    table = np.empty(sum(map(len, keys.values())), _ROW)
    table["key"] = np.concatenate(list(keys.values()))
    table["place"] = np.concatenate([np.arange(len(found)) for found in keys.values()])
    table["donor"] = np.repeat(np.arange(len(keys)), list(map(len, keys.values())))
    table.view(_ROW_BYTES).sort()
    np.save(stage / _KEYS, table)
    (stage / _DONORS).write_text(plain_json.dumps(list(keys)))
    return float(is_found.mean()) if probes else 0


class Donors:
    """The table in a stage, which is empty if the build has written none."""

    def __init__(self, stage: Path) -> None:
        self._stage, self._table, self._donors = stage, np.zeros(0, _ROW), list[Donor]()
        with contextlib.suppress(FileNotFoundError):
            self._donors = plain_json.loads((stage / _DONORS).read_text(), list[Donor])
            self._table = np.load(stage / _KEYS, "r")
        self._records = functools.lru_cache(8)(pixel_shards.read_records)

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
                    records = self._records(Path(donor.file), donor.shard)
                    if donor.is_leased:
                        return donor.shard, records
                    if all(staging.adopt(self._stage, *pair) for pair in donor.files()):
                        staging.offer(self._stage, donor.shard)
                        return donor.shard, records
        return None

    def blobs(self, key: bytes) -> tuple[Encoded, bytes] | None:
        """Return a task's record and its bytes. A damaged or vanished shard gives nothing."""
        for donor, place in self.having(key):
            with contextlib.suppress(*_UNUSABLE):
                record = self._records(Path(donor.file), donor.shard)[place]
                quick = record.start, record.length - record.original_length
                spans = quick, (record.original_start, record.original_length)
                data = b"".join(
                    _read(*x, *span) for x, span in zip(donor.files(), spans, strict=False)
                )
                if record.is_intact(memoryview(data)):
                    return record, data
        return None


def _read(file: Path, shard: Shard, start: int, length: int) -> bytes:
    with file.open("rb", 0) as opened:
        offset = shards.read_contents(opened.fileno(), shard)["pixels"].offset
        return os.pread(opened.fileno(), length, offset + start)
