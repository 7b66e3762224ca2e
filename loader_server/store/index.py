"""Put samples and their tasks' records together: each one's row, and the store's description."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Gap, Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import LabelKind
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import OBJECTS, having, kind_of, num_points
from loader_server.kernels.records import BLOB
from loader_server.sources import gaps, mirror
from loader_server.sources.table import Problem, Table, as_utf8
from loader_server.storage import secrets
from loader_server.store import doubts, index_shards
from loader_server.store.layout import RowLayout, set_blobs
from loader_server.store.manifest import READING, Description
from loader_server.store.results import Results
from loader_server.store.tally import Piece, Tally
from loader_server.store.tasks import Encoded, Failed, Work

_ABSENT = Blob(0, 0, 0, 0, 1, 0, 0, 1.0, 1.0, 0.0, 0.0)


def problem_of(table: Table, work: Work, row: int, failure: Failed) -> Problem:
    listed = table.files[work.fields[failure.field].name] if failure.field else table.paths
    return table.problem(row, failure.cause, f"{listed[row]} {failure.message}")


def skipped(
    table: Table, work: Work, failures: Mapping[int, Failed]
) -> tuple[np.ndarray, list[Problem]]:
    """The rows that are kept, and every problem in line order."""
    tasks = work.places[:, 0]
    has_failed = np.isin(tasks, list(failures))
    found = [
        problem_of(table, work, row, failures[int(tasks[row])])
        for row in np.flatnonzero(has_failed).tolist()
    ]
    return np.flatnonzero(~has_failed), sorted(table.problems + found, key=lambda each: each.line)


def check_enough(file: str, problems: list[Problem], kept: int) -> None:
    if len(problems) > kept:
        causes = Counter(problem.cause for problem in problems)
        counts = ", ".join(f"{cause}: {count}" for cause, count in causes.most_common())
        raise LoaderError(
            f"{printable(file)}: {len(problems)} of {len(problems) + kept} samples would be "
            f"skipped, which is more than half ({counts}). `loader-server check` lists them all. "
            f"The first:\n" + "\n".join(map(str, problems[:3]))
        )


def strict_error(problem: Problem) -> LoaderError:
    return LoaderError(f"{problem} Without --strict, this sample is skipped.")


def with_settled_labels(schema: Schema, table: Table) -> Schema:
    labels = {field.name for field, _ in having(schema, LabelKind)}
    return Schema(
        kind_of(field).settled(field, table.columns, ()) if field.name in labels else field
        for field in schema
    )


def piece_of(
    table: Table, schema: Schema, settings: Settings, records: list[Encoded], subjects: np.ndarray
) -> Piece:
    """Make the samples' rows, as yet without their spans of text. The labels are `settled`."""
    layout = RowLayout(schema, settings)
    rows = np.zeros(len(table), layout.dtype)
    rows["size"] = [record.size for record in records]
    rows["split"] = -1 if table.splits is None else table.splits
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
        for name, column in kind.encode(field, table.columns).items():
            rows["labels"][name] = column
    texts = [[os.fsencode(secrets.name_of(path)) for path in table.paths]]
    texts += [
        [secrets.text_of(text).encode() for text in table.texts[name]] for name in layout.texts
    ]
    if table.boxes is not None:
        texts.append(OBJECTS.encode(schema.of_kind(OBJECTS.name)[0], table.boxes))
    return Piece(rows, texts)


def assemble(
    table: Table,
    schema: Schema,
    work: Work,
    settings: Settings,
    results: Results,
    pairs: str | Mirror | None,
    take: Callable[[Piece, np.ndarray], None],
    recipe: str = "",
) -> Description:
    """`take` gets each index shard's samples, with the numbers of their shards of pixels."""
    kept, problems = skipped(table, work, results.failures)
    table, places = table.select(kept), work.places[kept]
    schema, tally = with_settled_labels(schema, table), Tally()
    for part in index_shards.cuts_of(table, RowLayout(schema, settings)):
        own, (tasks, subjects) = table.select(np.arange(part.start, part.stop)), places[part].T
        records = results.records(tasks)
        piece = piece_of(own, schema, settings, records, subjects)
        tally.add(Tally.of(piece, own, schema, records))
        take(piece, results.homes[tasks])
    pairs, gap = mirror_of(table, schema, pairs), gaps.first_gap(table, problems)
    return describe(table, schema, settings, tally, pairs, problems, gap, recipe)


def mirror_of(table: Table, schema: Schema, pairs: str | Mirror | None) -> Mirror:
    """`pairs` is `--landmark-scheme`, or the mirror of the data that this is read like."""
    if not num_points(schema):
        return Mirror(None, None)
    return pairs if isinstance(pairs, Mirror) else mirror.of_table(pairs, table)


def describe(
    reading: Table,
    schema: Schema,
    settings: Settings,
    tally: Tally,
    pairs: Mirror,
    problems: Sequence[Problem],
    gap: Gap | None,
    recipe: str,
) -> Description:
    """Of `reading`, only what it says of the whole source counts, and none of its rows."""
    notes = reading.warnings + tally.warnings(schema, reading.assumed)
    fields = tuple(map(tally.settled, schema))
    content = msgspec.msgpack.encode((fields, settings, pairs, tally.digest))
    return Description(
        fingerprint=xxhash.xxh3_128_hexdigest(content),
        count=tally.count,
        schema=fields,
        settings=settings,
        mirror=pairs,
        has_splits=reading.splits is not None,
        extremes=[at for _, at in tally.extents],
        altered=tally.altered,
        skipped=len(problems),
        source_format=reading.format,
        roles=reading.roles,
        notes=list(map(as_utf8, notes)),
        recipe=recipe,
        remarks=list(map(as_utf8, reading.remarks)),
        of_skipped=list(map(as_utf8, doubts.of_problems(problems, reading.dropped))),
        assumed={name: as_utf8(value) for name, value in reading.assumed.all().items()},
        reading=READING,
        dropped=len(reading.dropped),
        gap=gap,
        has_given_classes=reading.has_given_classes,
    )
