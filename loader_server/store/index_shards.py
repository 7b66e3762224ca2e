"""Cut a version's rows, and its record of the source's files, into shards.

The cuts follow the names and not their places, so an edit, an added line or a removed one changes
only the shards around it.
"""

import contextlib
import dataclasses
import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import xxhash

from loader_server.problems import Problem
from loader_server.sources.samples import Samples
from loader_server.store import shards
from loader_server.store.layout import RowLayout
from loader_server.store.manifest import Shard
from loader_server.store.reader import Store
from loader_server.store.staging import BuildStage
from loader_server.store.tally import RowPiece
from loader_server.store.versions import shard_file

_LEAST_ROWS = 1024
MOST_BYTES = 32 << 20


def cuts(names: Iterable[bytes], sizes: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """Yield the numbers of each piece, which has from `least` to twice as many."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(sizes))
    marks = np.append(np.flatnonzero(hashes % max(least // 4, 1) == 0), len(sizes))
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        marked = marks[min(int(marks.searchsorted(start + least)), len(marks) - 1)]
        full = ends.searchsorted(ends[start] + MOST_BYTES, "right")
        stop = int(min(marked, full, start + 2 * least))
        yield np.arange(start, stop)
        start = stop


def _lengths(strings: Sequence[bytes] | np.ndarray) -> np.ndarray:
    """A blank text, which is None, counts 0."""
    return np.fromiter(map(operator.length_hint, strings), np.int64, len(strings))


def cuts_of(samples: Samples, layout: RowLayout) -> Iterator[np.ndarray]:
    sizes = sum(map(_lengths, (samples.names, *samples.texts.values())), layout.dtype.itemsize)
    if samples.boxes:
        sizes += samples.boxes.counts * samples.boxes.records.itemsize
    if samples.boxes and samples.boxes.masks is not None:
        lengths = [8 * x.point_count + len(x.runs) if x else 0 for x in samples.boxes.masks]
        sizes += np.bincount(samples.boxes.owners, lengths, len(samples)).astype(np.int64)
    return cuts(map(os.fsencode, samples.names), np.asarray(sizes), _LEAST_ROWS)


class ShardWriter:
    """Writes a shard, unless the previous version has one with the same values."""

    def __init__(self, stage: BuildStage, old: Store | None) -> None:
        self._stage = stage
        self._known: dict[object, Shard] = {}
        if old is not None:
            listing = old.listing
            for shard in (*listing.index, *listing.sources, listing.report):
                file = shard_file(old.folder, shard)
                with contextlib.suppress(OSError, shards.BadShard), file.open("rb") as opened:
                    contents = shards.read_contents(opened.fileno(), shard)
                    self._known[shards.stored_signature(contents), shard.samples] = shard

    def __call__(self, values: shards.Values, samples: int = 0) -> Shard:
        known = self._known.get((shards.signature(values), samples))
        if known and shards.is_whole(shard_file(self._stage.folder, known), known):
            self._stage.renew()
            return known
        return self._stage.write(values, samples)


def of_rows(piece: RowPiece, numbers: np.ndarray, homes: Sequence[Shard]) -> shards.Values:
    """`numbers` are places in `homes`, with one for each row or one for each of its blobs."""
    rows, (used, places) = piece.rows, np.unique(numbers, return_inverse=True)
    pairs = [(homes[at].id, (homes[at].originals or homes[at]).id) for at in used.tolist()]
    blobs = rows["blobs"]
    blobs["shard"] = np.array(pairs, np.uint64)[places.reshape(len(rows), -1), blobs["shard"]]
    lengths = np.array(list(map(_lengths, piece.texts)))
    ends = lengths.cumsum().reshape(lengths.shape)
    rows["texts"] = np.stack([ends - lengths, ends]).T
    return {"rows": rows.view(np.uint8).data, "text": b"".join(map(b"".join, piece.texts))}


def of_sources(references: Sequence[bytes], versions: Iterable[int]) -> Iterator[shards.Values]:
    """Yield the values that say which files were read, and which versions they had."""
    numbers = np.fromiter(versions, "<u8", len(references))
    for rows in cuts(references, _lengths(references), _LEAST_ROWS):
        names = references[rows[0] : rows[-1] + 1]
        yield {"references": b"\0".join(names), "versions": numbers[rows].tobytes()}


def of_watched(watched: Mapping[bytes, int]) -> Iterator[shards.Values]:
    return of_sources(list(watched), watched.values())


def _packed(problems: Sequence[Problem]) -> bytes:
    return json.dumps(list(map(dataclasses.astuple, problems))).encode()


def of_report(problems: Sequence[Problem], dropped: Sequence[Problem] = ()) -> shards.Values:
    return {"problems": _packed(problems)} | ({"dropped": _packed(dropped)} if dropped else {})
