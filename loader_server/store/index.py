"""Write a version's rows, and its record of the source's files, into shards.

The cuts between shards follow the names and not their places, so an edit, an added line or a
removed one changes only the shards around it.
"""

import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOXES, Gap, Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.table import CODECS
from loader_server.fields import instances
from loader_server.fields.kind import BLANK_BYTES, LabelKind, PixelKind, Sort
from loader_server.fields.table import OBJECTS, having
from loader_server.kernels.records import BLOB
from loader_server.problems import Problem, as_utf8, lost_with
from loader_server.sources.samples import Samples
from loader_server.storage import secrets
from loader_server.store import frames, shards
from loader_server.store.encode import Encoded, Work
from loader_server.store.manifest import RowLayout
from loader_server.store.parts import BASE, PRIME, BuildPlan, Part, Tally
from loader_server.store.shards import Shard
from loader_server.store.staging import BuildStage

_ABSENT = Blob(0, 0, 0, 0, 1, 0, 0, 1.0, 1.0, 0.0, 0.0)
_LEAST_ROWS, _MOST_ROWS, _MOST_BYTES = 1024, 1 << 14, 32 << 20
_LOSSY = [number for number, codec in CODECS.items() if codec.is_lossy]
# This is a blob with the `id` of its shard. Its offset counts from that shard's value `pixels`.
_BLOB_AND_SHARD = np.dtype([("blob", f"V{BLOB.itemsize}"), ("shard", "<u8")])
# For each span of text in a row, this has the strings of some samples.
Texts = list[list[bytes]]


def refuse_bad(
    skipped: Sequence[Problem], dropped: Sequence[Problem], blanks: Mapping[str, str]
) -> None:
    """Stop at the first bad sample, box or blank cell, as `--strict` asks."""
    if skipped:
        raise LoaderError(f"{skipped[0]} Without --strict, this sample is skipped.")
    if dropped:
        lost = lost_with(dropped[0])
        raise LoaderError(f"{dropped[0]} Without --strict, this {lost} is dropped.")
    for key, note in blanks.items():
        raise LoaderError(f"{note} Without --strict, batches with {key} leave this sample out.")


def refuse_bad_samples(samples: Samples) -> None:
    refuse_bad(samples.skipped() + samples.problems, samples.dropped, samples.blanks)


def set_blobs(stored: np.ndarray, blobs: np.ndarray) -> None:
    """Copy records of `BLOB` into records of `STORED_BLOB`."""
    stored.view(_BLOB_AND_SHARD)["blob"] = blobs.view(_BLOB_AND_SHARD["blob"])


def extents(sizes: np.ndarray) -> list[tuple[float, int]]:
    """Return the area of the largest image and the ratios of the widest and the tallest.

    Each comes with the number of its sample. A row of `sizes` starts with a width and a height.
    """
    widths, heights = sizes[:, :2].T * 1.0
    measures = widths * heights, widths / heights, heights / widths
    return [(float(values.max()), int(values.argmax())) for values in measures]


def cuts(names: Iterable[bytes], sizes: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """Cut items into runs of `least` to twice as many, or fewer if large. Yield their numbers."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, names), np.uint64, len(sizes))
    marks = np.append(np.flatnonzero(hashes % max(least // 4, 1) == 0), len(sizes))
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        marked = marks[min(int(marks.searchsorted(start + least)), len(marks) - 1)]
        full = ends.searchsorted(ends[start] + _MOST_BYTES, "right")
        stop = int(min(marked, full, start + 2 * least))
        yield np.arange(start, stop)
        start = stop


def _lengths(strings: Sequence[bytes] | np.ndarray) -> np.ndarray:
    """Return the strings' lengths. A blank text, which is None, counts 0."""
    return np.fromiter(map(operator.length_hint, strings), np.int64, len(strings))


def of_rows(
    rows: np.ndarray, texts: Texts, numbers: np.ndarray, homes: Sequence[Shard]
) -> shards.Values:
    """Complete the rows with their shards and spans, and return the values of their index shard.

    `numbers` are places in `homes`, with one for each row or one for each of its blobs. Until now,
    a blob's `shard` is 1 if it lies among the originals, and else 0.
    """
    used, places = np.unique(numbers, return_inverse=True)
    pairs = [(homes[n].id, (homes[n].originals or homes[n]).id) for n in used.tolist()]
    blobs = rows["blobs"]
    blobs["shard"] = np.array(pairs, np.uint64)[places.reshape(len(rows), -1), blobs["shard"]]
    lengths = np.array(list(map(_lengths, texts)))
    ends = lengths.cumsum().reshape(lengths.shape)
    rows["texts"] = np.stack([ends - lengths, ends]).T
    return {"rows": rows.view(np.uint8).data, "text": b"".join(map(b"".join, texts))}


def of_sources(references: Sequence[bytes], versions: Iterable[int]) -> Iterator[shards.Values]:
    """Yield the values that say which files were read, and which versions they had."""
    numbers = np.fromiter(versions, "<u8", len(references))
    for rows in cuts(references, _lengths(references), _LEAST_ROWS):
        names = references[rows[0] : rows[-1] + 1]
        yield {"references": b"\0".join(names), "versions": numbers[rows].tobytes()}


def of_watched(watched: Mapping[bytes, int]) -> Iterator[shards.Values]:
    return of_sources(list(watched), watched.values())


class Indexer:
    """Adds samples to a part. Their rows wait until their shards of pixels have names."""

    def __init__(
        self, part: Part, plan: BuildPlan, write: Callable[[shards.Values, int], Shard]
    ) -> None:
        self._part, self._plan, self._write = part, plan, write
        self._schema, self._bytes = Schema(plan.schema), 0
        self.layout = RowLayout(self._schema, plan.settings)
        self._rows, self._texts, self._homes = list[np.ndarray](), list[Texts](), list[int]()

    @property
    def is_full(self) -> bool:
        return len(self._homes) >= _MOST_ROWS or self._bytes >= _MOST_BYTES

    def add(
        self, samples: Samples, subjects: np.ndarray, placed: Sequence[tuple[Encoded, int]]
    ) -> None:
        """Add samples. `placed` has each usable one's record and the number of its pixel shard."""
        part, usable = self._part, samples.is_usable
        if samples.faults:
            part.problems += (skipped := samples.skipped())
            first = part.tally.count + min(samples.faults)
            part.gap = part.gap or Gap(first, as_utf8(str(skipped[0])))
            samples = samples.select(np.flatnonzero(usable))
        if not placed:
            return
        records = [record for record, _ in placed]
        sizes = np.array([record.size for record in records])
        frames.place(samples, sizes, self._plan.assumed)
        part.dropped += frames.place_masks(samples, sizes, self._plan.assumed)
        rows, texts = self._rows_of(samples, records, subjects[usable])
        part.tally.add(_tally_of(rows, texts, samples, self._schema, records))
        self._rows.append(rows.view(np.uint8))
        self._texts.append(texts)
        self._homes += [home for _, home in placed]
        self._bytes += rows.nbytes + sum(sum(map(len, strings)) for strings in texts)

    def flush(self, homes: Sequence[Shard]) -> None:
        if self._homes:
            rows = np.concatenate(self._rows).view(self.layout.dtype)
            spans = zip(*self._texts, strict=True)
            texts = [[text for strings in span for text in strings] for span in spans]
            values = of_rows(rows, texts, np.array(self._homes), homes)
            self._part.index.append(self._write(values, len(rows)))
            self._rows, self._texts, self._homes, self._bytes = [], [], [], 0

    def _rows_of(
        self, samples: Samples, records: list[Encoded], subjects: np.ndarray
    ) -> tuple[np.ndarray, Texts]:
        """Return the samples' rows and their texts, as `of_rows` takes them."""
        layout, names = self.layout, samples.item_names
        # A class's hash is that of the name which its number has among these samples.
        schema = Schema(replace(x, names=tuple(names.get(x.name, x.names))) for x in self._schema)
        rows, every = np.zeros(len(samples), layout.dtype), []
        rows["size"] = [record.size for record in records]
        rows["split"] = -1 if samples.splits is None else samples.splits
        for record, subject in zip(records, subjects.tolist(), strict=True):
            crop = [record.crops[subject] if subject >= 0 else None] if layout.crop else []
            every += [blob or _ABSENT for blob in (*record.blobs, *crop, *record.copies)]
        set_blobs(blobs := rows["blobs"], np.array(every, BLOB).reshape(len(rows), -1))
        blobs["offset"] += np.array([record.start for record in records])[:, None]
        for row, record in enumerate(records):
            if record.original_length:
                blobs["offset"][row, 0], blobs["shard"][row, 0] = record.original_start, 1
        for field, kind in having(schema, LabelKind):
            for name, column in kind.encode(field, samples.columns).items():
                rows["labels"][name] = column
        texts = [[os.fsencode(secrets.name_of(path)) for path in samples.names]]
        for cells in (samples.texts[name] for name in layout.texts):
            texts.append([BLANK_BYTES if x is None else secrets.text_of(x).encode() for x in cells])
        if samples.boxes is not None:
            texts.append(OBJECTS.encode(schema.of_kind(OBJECTS.name)[0], samples.boxes))
            if (masks := samples.boxes.masks) is not None:
                of_samples = np.split(masks, samples.boxes.counts.cumsum()[:-1])
                texts.append([instances.encode(some.tolist()) for some in of_samples])
        return rows, texts


def _tally_of(
    rows: np.ndarray, texts: Texts, samples: Samples, schema: Schema, records: list[Encoded]
) -> Tally:
    placeless, digest = rows.view(np.uint8).copy(), 0
    placeless.view(rows.dtype)["blobs"]["offset"] = 0
    for sample in zip(placeless.view(f"V{rows.itemsize}").tolist(), *texts, strict=True):
        digest = (digest * BASE + xxhash.xxh3_128_intdigest(msgspec.msgpack.encode(sample))) % PRIME
    verdicts = {record.exif: row for row, record in reversed(list(enumerate(records)))}
    tally = Tally(len(rows), str(digest), extents(rows["size"]), blanks=samples.blanks)
    tally.is_shrunk = bool((rows["blobs"]["width"][:, 0] < rows["size"][:, 0]).any())
    tally.is_lossy = bool(np.isin(rows["blobs"]["codec"][:, 0], _LOSSY).any())
    tally.has_splits = samples.splits is not None
    tally.most_boxes = int(samples.boxes.counts.max()) if samples.boxes else 0
    tally.exif = {verdict.name: samples.where(row) for verdict, row in verdicts.items() if verdict}
    for place, (field, _) in enumerate(having(schema, PixelKind)):
        sorts = tally.sorts[field.name] = {}
        for row, record in enumerate(records):
            if (key := str(record.facts[place])) not in sorts:
                sorts[key] = Sort(record.facts[place], samples.where(row), 0)
            sorts[key].count += 1
    if samples.boxes and samples.boxes.masks is not None:
        bare = samples.boxes.owners[[mask is None for mask in samples.boxes.masks]]
        tally.maskless = len(bare), as_utf8(samples.where(bare[0])) if len(bare) else ""
    for field in (field for field in schema if field.name in ("label", BOXES)):
        labels = samples.classes(field.name)
        if (labels := np.append(labels, 0) if field.name == BOXES else labels).size:
            tally.spans[field.name] = int(labels.min()), int(labels.max()) + 1
        if (names := tuple(samples.item_names.get(field.name, ()))) != field.names:
            tally.names[field.name] = [(0 if field.reading else n, x) for n, x in enumerate(names)]
    return tally


def add_list(whole: Part, work: Work, plan: BuildPlan, stage: BuildStage) -> None:
    """Write a list's rows. The records wait in a file, since rows far apart may share a task."""
    samples, decode = work.samples, msgspec.msgpack.Decoder(Encoded).decode
    work.fail(whole.failures)
    indexer, of_shards = Indexer(whole, plan, stage.write), [np.zeros(0, np.int64)]
    texts = samples.names, *samples.texts.values()
    sizes = np.asarray(sum(map(_lengths, texts), indexer.layout.dtype.itemsize))
    if boxes := samples.boxes:
        sizes += boxes.counts * boxes.records.itemsize
        if boxes.masks is not None:
            of_masks = [8 * x.point_count + len(x.runs) if x else 0 for x in boxes.masks]
            sizes += np.bincount(boxes.owners, of_masks, len(samples)).astype(np.int64)
    # A task's record has the place that the task has among those that have not failed.
    places = np.cumsum(~np.isin(np.arange(len(work)), list(whole.failures))) - 1
    with tempfile.TemporaryFile(dir=stage.path) as file:
        for shard in whole.pixels:
            packed = shards.read_value(stage.file_of(shard), shard, "records")
            records = msgspec.msgpack.decode(packed, type=list[msgspec.Raw])
            of_shards.append(np.fromiter(map(file.write, records), np.int64))
        file.flush()
        lengths = np.concatenate(of_shards)
        homes = np.repeat(np.arange(len(whole.pixels)), list(map(len, of_shards[1:])))
        spans = np.column_stack([lengths, lengths.cumsum() - lengths, homes])
        for rows in cuts(map(os.fsencode, samples.names), sizes, _LEAST_ROWS):
            some = samples.select(rows)
            found = spans[places[work.places[rows[some.is_usable], 0]]].tolist()
            placed = [(decode(os.pread(file.fileno(), n, start)), home) for n, start, home in found]
            indexer.add(some, work.places[rows, 1], placed)
            indexer.flush(whole.pixels)
    whole.problems += samples.problems
    whole.dropped += samples.dropped
