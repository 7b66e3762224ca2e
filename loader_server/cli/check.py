"""`loader-server check`: say how a list is read and what is wrong with it, or verify a store."""

import contextlib
import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import Schema
from loader_server.cli.build import store_of
from loader_server.cli.commands import CheckOptions
from loader_server.cli.explanation import explain
from loader_server.cli.report import Report, some
from loader_server.fields.classes import Classes
from loader_server.service.options import DataOptions
from loader_server.sources.lists import read_labels
from loader_server.sources.spec import ListSpec
from loader_server.sources.table import Problem, Table, schema_of
from loader_server.sources.watch import Watch
from loader_server.storage import snapshot
from loader_server.store import build, freshness, index, pool, progress, requests
from loader_server.store.parts.build import ShardRequest, build_parts
from loader_server.store.parts.opening import first_samples
from loader_server.store.parts.pool import build_locally
from loader_server.store.reader import Store
from loader_server.store.results import Results
from loader_server.store.tally import Piece
from loader_server.store.tasks import Encoded


def run(flags: CheckOptions) -> int:
    report, data = Report(), flags.data
    try:
        if data.source:
            _check_list(data.source, data, report)
        if data.store:
            with store_of(DataOptions(store=data.store), verifies=True) as store:
                _check_store(store, report)
    except LoaderError as error:
        if report.labels is None and not flags.json or shortages.stated_by(error):
            raise
        report.errors.append(str(error))
    if flags.json or report.labels is None:
        print(json.dumps(report.as_json(), indent=2))
    else:
        print(report.as_text(report.labels))
    labels = report.labels if data.source else None
    would_fail = labels and (labels.skipped or data.strict and labels.dropped_boxes)
    return 2 if report.errors or would_fail else 0


def _add_table(
    report: Report, spec: ListSpec, table: Table, schema: Schema, problems: list[Problem]
) -> None:
    report.add_labels(
        *(table.format, len(table), schema, table.columns, table.splits),
        *(problems, table.warnings, table.remarks),
    )
    if table.boxes is not None:
        report.add_boxes(table.boxes, table.dropped)
    report.explanation = explain(table, spec)


@snapshot.taken()
def _check_list(spec: ListSpec, data: DataOptions, report: Report) -> None:
    encoder = functools.partial(pool.encode_locally, data.worker_count)
    freshness.require_lists(spec)
    try:
        request = requests.request_for(spec, data.options)
    except LoaderError:
        # The labels may be readable, where the images are not.
        with contextlib.suppress(LoaderError):
            table = read_labels(spec, Watch(), requests.read_like(spec, data.options, Watch()))
            _add_table(report, spec, table, schema_of(table), table.problems)
        raise
    if isinstance(request, ShardRequest):
        return _check_shards(request, data.worker_count, report)
    (table, work, settings, _), schema = build.prepare(request), request.source.schema
    _add_table(report, spec, table, schema, table.problems)
    sizes, size = [], 0

    def take(piece: Piece, _: np.ndarray) -> None:
        nonlocal size
        sizes.append(piece.rows["size"].copy())
        size += piece.rows.nbytes + sum(len(text) for texts in piece.texts for text in texts)

    with contextlib.closing(Results(work)) as results:
        tasks = np.arange(len(work))
        for task, record, _ in build.encode("Checking", work, tasks, settings, encoder):
            if isinstance(record, Encoded):
                results.keep(task, record, 0)
                size += record.length
            else:
                results.failures[task] = record
        kept, problems = index.skipped(table, work, results.failures)
        usable = table.select(kept)
        _add_table(report, spec, usable, schema, problems)
        if len(kept):
            built = index.assemble(table, schema, work, settings, results, request.pairs, take)
            report.add_pixels(built, np.concatenate(sizes), size)
            report.explanation = explain(usable, spec, built)
    index.check_enough(table.file, problems, len(kept))


def _check_shards(request: ShardRequest, workers: int, report: Report) -> None:
    """All is read and encoded as in a build, and only the labels are written, for a moment."""
    request = dataclasses.replace(request, keeps_pixels=False)
    with tempfile.TemporaryDirectory() as folder:
        store, size = build_parts(request, Path(folder), functools.partial(build_locally, workers))
        with store:
            _add_store(report, store, size + store.size())
    first = first_samples(request.asked, request.shards.each[0])[1].table
    report.explanation = explain(first, request.asked.spec, store.description)


def _add_store(report: Report, store: Store, size: int) -> None:
    described, schema = store.description, store.schema
    classes = {field.name: store.column(field.name) for field in schema.of_kind(Classes.name)}
    report.add_labels(
        *(described.source_format, len(store), schema, classes, store.splits()),
        *(store.problems(), described.notes, described.remarks),
    )
    if store.layout.boxes:
        report.add_boxes(store.all_boxes(), store.dropped_boxes())
    sizes = np.concatenate([rows.records["size"].copy() for rows in store.pieces()])
    report.add_pixels(described, sizes, size)


def _check_store(store: Store, report: Report) -> None:
    if report.labels is None:
        _add_store(report, store, store.size())
    report.damaged = []
    with progress.progress_bar("Verifying", len(store)) as advance:
        for rows in store.pieces():
            for sample, blobs in zip(rows.indices, rows.records["blobs"].tolist(), strict=True):
                if not all(store.is_intact(*blob[:3]) for blob in blobs if blob[1]):
                    report.damaged.append(store.name_of(sample))
            advance(len(rows.indices))
    if report.damaged:
        raise store.damaged(f"samples' pixels fail their checksums ({some(report.damaged)})")
    store.verify_files()
