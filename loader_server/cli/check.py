"""`loader-server check`: say how a list is read and what is wrong with it, or verify a store."""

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
from loader_server.problems import Problem
from loader_server.service.options import DataOptions
from loader_server.sources import opening
from loader_server.sources.opening import Source
from loader_server.sources.spec import ListSpec
from loader_server.storage import snapshot
from loader_server.storage.watch import Watch
from loader_server.store import ensure, frames, freshness, progress
from loader_server.store.build import Build, build
from loader_server.store.describing import MostlyBad
from loader_server.store.parts.pool import local_builder
from loader_server.store.reader import Store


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
    fails_strictly = labels and (labels.dropped_boxes or report.has_blanks)
    would_fail = labels and labels.skipped or data.strict and fails_strictly
    return 2 if report.errors or would_fail else 0


def _add_source(report: Report, source: Source, problems: list[Problem]) -> None:
    """Report what the labels tell, where no store could be built."""
    column_map, samples = source.column_map, source.samples
    usable = samples.select(np.flatnonzero(samples.is_usable))
    report.add_labels(
        *(column_map.format, len(usable), Schema(column_map.schema), usable.columns, usable.splits),
        *(problems, [], list(source.remarks)),
    )
    if usable.boxes:
        report.add_boxes(usable.boxes, samples.dropped)
    report.explanation = explain(source, usable)


@snapshot.taken()
def _check_list(spec: ListSpec, data: DataOptions, report: Report) -> None:
    """All is read and encoded as in a build, and only the labels are written, for a moment."""
    freshness.require_lists(spec)
    watch, options, source = Watch(), data.options, None
    try:
        source = opening.read_labels(spec, watch, ensure.read_like(spec, options, watch))
        source = opening.with_files(source, spec)
        source = opening.with_fields(source, options.mask_values, options.landmark_scheme)
        with tempfile.TemporaryDirectory() as folder, local_builder(data.worker_count) as builder:
            store, size = build(Build(source, options, keeps_pixels=False), Path(folder), builder)
            with store:
                _add_store(report, store, size + store.size())
                usable = source.samples.select(np.flatnonzero(source.samples.is_usable)[:1])
                frames.place(
                    usable,
                    store.rows(np.zeros(1, int)).records["size"],
                    source.column_map.flags.assumed,
                )
                report.explanation = explain(source, usable, store.description)
    except LoaderError as error:
        # The labels may be readable, where the images are not.
        if source and not source.column_map.schema:
            source.samples.references.clear()
            source = opening.with_fields(source, options.mask_values, None)
        if source:
            skipped = error.problems if isinstance(error, MostlyBad) else source.samples.skipped()
            _add_source(report, source, skipped)
        raise


def _add_store(report: Report, store: Store, size: int) -> None:
    described, schema = store.description, store.schema
    classes = {field.name: store.column(field.name) for field in schema.of_kind(Classes.name)}
    report.has_blanks = bool(described.blanks)
    blanks = [
        f"{note} Batches with {key} leave such samples out: {store.blanks_in(key).sum()} in all."
        for key, note in described.blanks.items()
    ]
    report.add_labels(
        *(described.source_format, len(store), schema, classes, store.splits()),
        *(store.problems(), described.notes, [*described.remarks, *blanks]),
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
