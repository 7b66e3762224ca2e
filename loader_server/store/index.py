"""Put a table and its tasks' records together: each sample's row, and the store's description."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings
from loader_server.codecs.table import CODECS
from loader_server.fields.kind import Facts, LabelKind
from loader_server.fields.table import OBJECTS, having, kind_of, num_points
from loader_server.kernels.records import BLOB
from loader_server.sources import mirror
from loader_server.sources.mirror import Mirror
from loader_server.sources.table import Problem, Table, as_utf8
from loader_server.store import doubts
from loader_server.store.layout import RowLayout, extremes, set_blobs
from loader_server.store.manifest import READING, Description
from loader_server.store.tasks import Encoded, Failed, Work

_ABSENT = Blob(0, 0, 0, 0, 1, 0, 0, 1.0, 1.0, 0.0, 0.0)


@dataclass(frozen=True)
class Index:
    """The samples that are kept. `rows` lack their blobs' shards and their spans of text.

    `texts` has the samples' strings for each place in a row, and `tasks` each sample's task.
    """

    description: Description
    rows: np.ndarray
    texts: list[list[bytes]]
    tasks: np.ndarray
    problems: list[Problem]
    dropped: list[Problem]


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


def check_enough(table: Table, problems: list[Problem], kept: int) -> None:
    if len(problems) > kept:
        causes = Counter(problem.cause for problem in problems)
        counts = ", ".join(f"{cause}: {count}" for cause, count in causes.most_common())
        raise LoaderError(
            f"{printable(table.file)}: {len(problems)} of {len(problems) + kept} samples would be "
            f"skipped, which is more than half ({counts}). `loader-server check` lists them all. "
            f"The first:\n" + "\n".join(map(str, problems[:3]))
        )


def assemble(
    table: Table,
    schema: Schema,
    work: Work,
    settings: Settings,
    records: Mapping[int, Encoded],
    failures: Mapping[int, Failed],
    pairs: str | Mirror | None,
    recipe: str = "",
) -> Index:
    """`pairs` is `--landmark-scheme`, or the mirror of the data that this is read like."""
    kept, problems = skipped(table, work, failures)
    table, places = table.select(kept), work.places[kept]
    own = [records[task] for task in places[:, 0].tolist()]
    facts: dict[str, list[Facts]] = {
        field.name: [record.facts[at] for record in own] for at, field in enumerate(work.fields)
    }
    unsettled = schema
    schema = Schema(
        kind_of(field).settled(field, table.columns, facts.get(field.name, ())) for field in schema
    )
    layout = RowLayout(schema, settings)
    rows = _rows(table, schema, layout, own, places[:, 1].tolist())
    texts = [[os.fsencode(path) for path in table.paths]]
    texts += [[text.encode() for text in table.texts[name]] for name in layout.texts]
    if table.boxes is not None:
        texts.append(OBJECTS.encode(schema.of_kind(OBJECTS.name)[0], table.boxes))
    chosen = _mirror(table, schema, pairs)
    orientations = np.array([record.orientation for record in own])
    notes = table.warnings + doubts.of_samples(table, unsettled, rows["size"], orientations, facts)
    description = Description(
        fingerprint=_fingerprint((tuple(schema), settings, chosen), rows, texts),
        count=len(table),
        schema=tuple(schema),
        settings=settings,
        mirror=chosen,
        has_splits=table.splits is not None,
        extremes=extremes(rows["size"]),
        altered=_altered(rows),
        skipped=len(problems),
        source_format=table.format,
        roles=table.roles,
        notes=list(map(as_utf8, notes)),
        recipe=recipe,
        remarks=list(map(as_utf8, table.remarks)),
        of_skipped=list(map(as_utf8, doubts.of_problems(problems, table.dropped))),
        assumed={name: as_utf8(value) for name, value in table.assumed.all().items()},
        reading=READING,
        dropped=len(table.dropped),
    )
    rows["blobs"]["offset"] += np.array([record.start for record in own])[:, None]
    return Index(description, rows, texts, places[:, 0], problems, table.dropped)


def _rows(
    table: Table, schema: Schema, layout: RowLayout, records: list[Encoded], subjects: list[int]
) -> np.ndarray:
    rows = np.zeros(len(table), layout.dtype)
    rows["size"] = [record.size for record in records]
    rows["split"] = -1 if table.splits is None else table.splits
    blobs = rows["blobs"]
    for place in layout.blobs.values():
        set_blobs(blobs[:, place], np.array([record.blobs[place] for record in records], BLOB))
    if layout.crop is not None:
        crops = [
            (record.crops[subject] if subject >= 0 else None) or _ABSENT
            for record, subject in zip(records, subjects, strict=True)
        ]
        set_blobs(blobs[:, layout.crop], np.array(crops, BLOB))
    for field, kind in having(schema, LabelKind):
        for name, column in kind.encode(field, table.columns).items():
            rows["labels"][name] = column
    return rows


def _mirror(table: Table, schema: Schema, pairs: str | Mirror | None) -> Mirror:
    if not num_points(schema):
        return Mirror(None, None)
    return pairs if isinstance(pairs, Mirror) else mirror.of_table(pairs, table)


def _altered(rows: np.ndarray) -> list[str]:
    blobs = rows["blobs"]
    is_shrunk = (blobs["width"][:, 0] < rows["size"][:, 0]).any()
    lossy = [number for number, codec in CODECS.items() if codec.is_lossy]
    return ["shrunk"] * bool(is_shrunk) + ["recompressed"] * bool(
        np.isin(blobs["codec"], lossy).any()
    )


def _fingerprint(common: object, rows: np.ndarray, texts: list[list[bytes]]) -> str:
    placeless = rows.view(np.uint8).copy()
    placeless.view(rows.dtype)["blobs"]["offset"] = 0
    digest = xxhash.xxh3_128(msgspec.msgpack.encode(common))
    digest.update(placeless.data)
    for strings in texts:
        digest.update(msgspec.msgpack.encode(strings))
    return digest.hexdigest()
