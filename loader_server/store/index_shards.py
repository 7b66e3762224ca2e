"""Cut a version's rows, and its record of the source's files, into shards.

The cuts follow the names and not their places, so an edit, an added line or a removed one changes
only the shards around it.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from loader_server.store import shards
from loader_server.store.format2 import DIGEST_BYTES, ShardedStore
from loader_server.store.index import Index
from loader_server.store.manifest import Manifest, Shard
from loader_server.store.reader import Store
from loader_server.store.staging import Stage
from loader_server.store.versions import shard_file

_LEAST, _MOST, _ONE_IN = 1024, 2048, 512
_MOST_BYTES = 32 << 20


def _cuts(names: Sequence[bytes], sizes: np.ndarray) -> Iterator[slice]:
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(names))
    marks = np.append(np.flatnonzero(hashes % _ONE_IN == 0), len(names))
    ends, start = np.cumsum(sizes), 0
    while start < len(names):
        marked = marks[min(int(marks.searchsorted(start + _LEAST)), len(marks) - 1)]
        full = ends.searchsorted(ends[start] + _MOST_BYTES, "right")
        stop = int(min(marked, full, start + _MOST))
        yield slice(start, stop)
        start = stop


class _Writer:
    """Writes a shard, unless the previous version has one with the same values."""

    def __init__(self, stage: Stage, old: Store | None) -> None:
        self._stage = stage
        self._known: dict[object, Shard] = {}
        if isinstance(old, ShardedStore):
            listing = old.listing
            for shard in (*listing.index, *listing.sources, listing.report):
                file = shard_file(old.folder, shard)
                with contextlib.suppress(OSError, shards.BadShard), file.open("rb") as opened:
                    contents = shards.read_contents(opened.fileno(), shard)
                    self._known[shards.stored_signature(contents), shard.samples] = shard

    def __call__(self, values: shards.Values, samples: int = 0) -> Shard:
        self._stage.renew()
        known = self._known.get((shards.signature(values), samples))
        if known and shards.is_whole(shard_file(self._stage.folder, known), known):
            return known
        return self._stage.write(values, samples)


def write(
    stage: Stage,
    old: Store | None,
    index: Index,
    homes: Mapping[int, Shard],
    versions: Mapping[bytes, int],
    digests: Mapping[bytes, bytes],
) -> Manifest:
    """`homes` has each task's shard of pixels, and `versions` every reference that was read."""
    writer, own = _Writer(stage, old), [homes[task] for task in index.tasks.tolist()]
    ids = {shard: shard.id for shard in dict.fromkeys(own)}
    index.rows["blobs"]["shard"] = np.array([ids[shard] for shard in own], np.uint64)[:, None]
    report = {"problems": index.problems} | ({"dropped": index.dropped} if index.dropped else {})
    return Manifest(
        index.description,
        index=[writer(values, samples) for values, samples in _of_rows(index)],
        pixels=list(ids),
        sources=[writer(values) for values in _of_sources(versions, digests)],
        report=writer(
            {
                key: json.dumps(list(map(dataclasses.astuple, own))).encode()
                for key, own in report.items()
            }
        ),
    )


def _of_rows(index: Index) -> Iterator[tuple[shards.Values, int]]:
    lengths = np.array([[*map(len, strings)] for strings in index.texts], np.int64)
    for part in _cuts(index.texts[0], lengths.sum(axis=0) + index.rows.itemsize):
        rows, own = index.rows[part], lengths[:, part]
        ends = own.cumsum().reshape(own.shape)
        rows["texts"] = np.stack([ends - own, ends]).T
        text = b"".join(string for strings in index.texts for string in strings[part])
        yield {"rows": rows.view(np.uint8).data, "text": text}, len(rows)


def _of_sources(
    versions: Mapping[bytes, int], digests: Mapping[bytes, bytes]
) -> Iterator[shards.Values]:
    references = [each for each in versions if b"\0" not in each]
    for part in _cuts(references, np.array([*map(len, references)])):
        own = references[part]
        yield {
            "references": b"\0".join(own),
            "versions": np.array([versions[each] for each in own], "<u8").tobytes(),
            "digests": b"".join(digests.get(each, bytes(DIGEST_BYTES)) for each in own),
        }
