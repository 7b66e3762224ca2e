"""Put samples and their tasks' records together, into rows of index shards."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import Gap, Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings
from loader_server.fields import instances
from loader_server.fields.kind import BLANK_BYTES, LabelKind
from loader_server.fields.table import OBJECTS, having
from loader_server.kernels.records import BLOB
from loader_server.problems import Problem, as_utf8, lost_with
from loader_server.sources.samples import Samples
from loader_server.storage import secrets
from loader_server.store import frames, index_shards, shards
from loader_server.store.layout import RowLayout, set_blobs
from loader_server.store.manifest import Shard
from loader_server.store.parts.orders import BuildPlan, Part
from loader_server.store.staging import BuildStage
from loader_server.store.tally import RowPiece, Tally
from loader_server.store.tasks import Encoded, Work

_ABSENT = Blob(0, 0, 0, 0, 1, 0, 0, 1.0, 1.0, 0.0, 0.0)
_MOST_ROWS = 1 << 14


def refuse_bad(
    skipped: Sequence[Problem], dropped: Sequence[Problem], blanks: Mapping[str, str]
) -> None:
    """Stop at the first bad sample, box or blank cell, as `--strict` asks."""
    if skipped:
        raise LoaderError(f"{skipped[0]} Without --strict, this sample is skipped.")
    if dropped:
        raise LoaderError(
            f"{dropped[0]} Without --strict, this {lost_with(dropped[0])} is dropped."
        )
    for key, note in blanks.items():
        raise LoaderError(f"{note} Without --strict, batches with {key} leave this sample out.")


def refuse_bad_samples(samples: Samples) -> None:
    refuse_bad(samples.skipped() + samples.problems, samples.dropped, samples.blanks)


class Indexer:
    """Adds samples to a part. Their rows wait until their shards of pixels have names."""

    def __init__(
        self, part: Part, plan: BuildPlan, write: Callable[[shards.Values, int], Shard]
    ) -> None:
        self._part, self._plan, self._write = part, plan, write
        self._pieces: list[RowPiece] = []
        self._homes: list[int] = []
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self._homes) >= _MOST_ROWS or self._bytes >= index_shards.MOST_BYTES

    def add(
        self, samples: Samples, subjects: np.ndarray, placed: Sequence[tuple[Encoded, int]]
    ) -> None:
        """`placed` has each usable sample's record, with the number of its shard of pixels."""
        part, schema, usable = self._part, Schema(self._plan.schema), samples.is_usable
        if samples.faults:
            part.problems += (skipped := samples.skipped())
            part.gap = part.gap or Gap(
                part.tally.count + min(samples.faults), as_utf8(str(skipped[0]))
            )
            samples = samples.select(np.flatnonzero(usable))
        if not placed:
            return
        records = [record for record, _ in placed]
        sizes = np.array([record.size for record in records])
        frames.place(samples, sizes, self._plan.assumed)
        part.dropped += frames.place_masks(samples, sizes, self._plan.assumed)
        piece = _piece_of(samples, schema, self._plan.settings, records, subjects[usable])
        part.tally.add(Tally.of(piece, samples, schema, records))
        self._pieces.append(piece)
        self._homes += [home for _, home in placed]
        self._bytes += piece.rows.nbytes + sum(sum(map(len, texts)) for texts in piece.texts)

    def flush(self, homes: Sequence[Shard]) -> None:
        if not self._pieces:
            return
        rows = np.concatenate([piece.rows.view(np.uint8) for piece in self._pieces])
        places = zip(*(piece.texts for piece in self._pieces), strict=True)
        texts = [[text for texts in place for text in texts] for place in places]
        whole = RowPiece(rows.view(self._pieces[0].rows.dtype), texts)
        values = index_shards.of_rows(whole, np.array(self._homes), homes)
        self._part.index.append(self._write(values, len(self._homes)))
        self._pieces, self._homes, self._bytes = [], [], 0


def add_list(
    whole: Part, work: Work, plan: BuildPlan, stage: BuildStage, write: index_shards.ShardWriter
) -> None:
    """Write a list's rows. The records wait in a file, since rows far apart may share a task."""
    samples, decode = work.samples, msgspec.msgpack.Decoder(Encoded).decode
    work.fail(whole.failures)
    indexer, of_shards = Indexer(whole, plan, write), [np.zeros(0, np.int64)]
    # A task's record has the place that the task has among those that have not failed.
    places = np.cumsum(~np.isin(np.arange(len(work)), list(whole.failures))) - 1
    with tempfile.TemporaryFile(dir=stage.path) as file:
        for shard in whole.pixels:
            (packed,) = shards.read_values(stage.file_of(shard), shard, ["records"])
            records = msgspec.msgpack.decode(packed, type=list[msgspec.Raw])
            of_shards.append(np.fromiter(map(file.write, records), np.int64))
        file.flush()
        lengths = np.concatenate(of_shards)
        homes = np.repeat(np.arange(len(whole.pixels)), list(map(len, of_shards[1:])))
        spans = np.column_stack([lengths, lengths.cumsum() - lengths, homes])
        for rows in index_shards.cuts_of(samples, RowLayout(Schema(plan.schema), plan.settings)):
            some = samples.select(rows)
            found = spans[places[work.places[rows[some.is_usable], 0]]].tolist()
            placed = [(decode(os.pread(file.fileno(), n, start)), home) for n, start, home in found]
            indexer.add(some, work.places[rows, 1], placed)
            indexer.flush(whole.pixels)
    whole.problems += samples.problems
    whole.dropped += samples.dropped


def _piece_of(
    samples: Samples,
    schema: Schema,
    settings: Settings,
    records: list[Encoded],
    subjects: np.ndarray,
) -> RowPiece:
    """Make the samples' rows, as yet without their spans of text."""
    layout = RowLayout(schema, settings)
    # A class's hash is that of the name which its number has among these samples.
    names = samples.item_names
    schema = Schema(replace(x, names=tuple(names.get(x.name, x.names))) for x in schema)
    rows = np.zeros(len(samples), layout.dtype)
    rows["size"] = [record.size for record in records]
    rows["split"] = -1 if samples.splits is None else samples.splits
    blobs = rows["blobs"]
    for place in layout.blobs.values():
        set_blobs(blobs[:, place], np.array([record.blobs[place] for record in records], BLOB))
    if layout.crop is not None:
        crops = [
            (record.crops[subject] if subject >= 0 else None) or _ABSENT
            for record, subject in zip(records, subjects.tolist(), strict=True)
        ]
        set_blobs(blobs[:, layout.crop], np.array(crops, BLOB))
    for at, place in enumerate(layout.copies):
        copies = [record.copies[at] or _ABSENT for record in records]
        set_blobs(blobs[:, place], np.array(copies, BLOB))
    blobs["offset"] += np.array([record.start for record in records])[:, None]
    for row, record in enumerate(records):
        if record.original_length:
            blobs["offset"][row, 0], blobs["shard"][row, 0] = record.original_start, 1
    for field, kind in having(schema, LabelKind):
        for name, column in kind.encode(field, samples.columns).items():
            rows["labels"][name] = column
    texts = [[os.fsencode(secrets.name_of(path)) for path in samples.names]]
    texts += [
        [BLANK_BYTES if x is None else secrets.text_of(x).encode() for x in samples.texts[name]]
        for name in layout.texts
    ]
    if samples.boxes is not None:
        texts.append(OBJECTS.encode(schema.of_kind(OBJECTS.name)[0], samples.boxes))
        if (masks := samples.boxes.masks) is not None:
            of_samples = np.split(masks, samples.boxes.counts.cumsum()[:-1])
            texts.append([instances.encode(own.tolist()) for own in of_samples])
    return RowPiece(rows, texts)
