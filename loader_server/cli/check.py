"""`loader-server check`: say how a list is read and what is wrong with it, or verify a store."""

import contextlib
import dataclasses
import json
import os
from collections import Counter
from typing import Any

import numpy as np

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.cli.build import store_of
from loader_server.cli.commands import CheckOptions
from loader_server.messages import megabytes
from loader_server.service.options import DataOptions
from loader_server.sources import read
from loader_server.sources.table import Problem, Table
from loader_server.sources.watch import Watch
from loader_server.store import build, index, layout, pool, progress, survey
from loader_server.store.reader import Store

Report = dict[str, Any]
_SHOWN_NAMES = 12


def run(flags: CheckOptions) -> int:
    report: Report = {"errors": []}
    try:
        if flags.data.source:
            _check_list(flags.data.source, flags.data, report)
        if flags.data.store:
            with store_of(DataOptions(store=flags.data.store)) as store:
                _check_store(store, report)
    except LoaderError as error:
        if len(report) == 1 and not flags.json or shortages.stated_by(error):
            raise
        report["errors"].append(str(error))
    print(json.dumps(report, indent=2) if flags.json else _as_text(report))
    return 2 if report["errors"] or flags.data.source and report["skipped"] else 0


def _check_list(source: read.Source, data: DataOptions, report: Report) -> None:
    options, watch = data.options, Watch()
    table = read.read_labels(source, watch)
    report |= _of_labels(table, table.problems)
    table = read.find_files(table, source, watch)
    report |= _of_labels(table, table.problems)
    tasks, places = survey.make_tasks(table)
    settings = survey.settle(table, tasks, options)
    records: list[Any] = [None] * len(tasks)
    groups, size = build.groups_of(list(range(len(tasks)))), 0
    with (
        progress.progress_bar("Checking", len(tasks)) as advance,
        contextlib.closing(
            pool.encode_locally(data.worker_count, tasks, groups, settings)
        ) as results,
    ):
        for group, fresh, chunk in results:
            for at, record in zip(group, fresh, strict=True):
                records[at] = record
            size += len(chunk)
            advance(len(group))
    kept, problems = index.skipped(table, places, records)
    report |= _of_labels(table.select(kept), problems)
    if len(kept):
        built = index.assemble(table, places, records, settings, options)
        size += sum(array.nbytes for array in built.arrays.values())
        report |= _of_index(built.header, built.arrays, size)
    index.check_enough(table, problems, len(kept))


def _check_store(store: Store, report: Report) -> None:
    if "format" not in report:
        header = store.header
        table = Table(
            "", header["source_format"], np.zeros(len(store)), {}, store.arrays, header["names"]
        )
        report |= _of_labels(table, store.problems())
        report |= _of_index(header, store.arrays, os.fstat(store.descriptor).st_size)
    with progress.progress_bar("Verifying", len(store.blobs)) as advance:
        damaged = []
        for number in range(len(store.blobs)):
            damaged += [] if store.is_intact(number) else [number]
            advance(1)
    hit = np.any([np.isin(store.samples[role], damaged) for role in layout.ROLES], axis=0)
    report["damaged"] = [store.name_of(at) for at in np.flatnonzero(hit).tolist()]
    if damaged:
        names = ", ".join(report["damaged"][:_SHOWN_NAMES])
        raise store.damaged(f"the pixels of {hit.sum()} samples fail their checksums ({names})")


def _of_labels(table: Table, problems: list[Problem]) -> Report:
    columns, names = table.columns, table.names
    classes = names.get("classes", [])
    counts = Counter(columns["label"].tolist() if "label" in columns else ())
    splits = np.bincount(columns["split"], minlength=3).tolist() if "split" in columns else None
    return {
        "format": table.format,
        "samples": len(table),
        "labels": [key for key in layout.LABELS if key in columns and key != "labelled"],
        "classes": {
            classes[label] if 0 <= label < len(classes) else str(label): counts[label]
            for label in sorted(counts)
        },
        "num_landmarks": columns["labelled"].shape[1] if "labelled" in columns else 0,
        "attribute_names": names.get("attribute_names", []),
        "value_names": names.get("value_names", []),
        "splits": splits and dict(zip(("train", "val", "test"), splits, strict=True)),
        "skipped": len(problems),
        "problems": [dataclasses.asdict(problem) for problem in problems],
        "warnings": table.notes,
    }


def _of_index(header: dict[str, Any], arrays: dict[str, np.ndarray], size: int) -> Report:
    samples, mirror, settings = arrays["samples"], header["mirror"], header["settings"]
    ranked = np.argsort(samples["width"].astype(np.int64) * samples["height"])
    picks = {"smallest": ranked[0], "median": ranked[len(ranked) // 2], "largest": ranked[-1]}
    second = {"mask": "binary" if header["mask_threshold"] else "index", "target": "image"}
    return {
        "image_sizes": {name: samples[at].item()[:2] for name, at in picks.items()},
        "landmark_scheme": mirror["scheme"],
        "mask_values": second.get(settings["second"]),
        "encoding": settings["encoding"],
        "max_side": settings["max_side"],
        "store_bytes": size,
        "fingerprint": header["fingerprint"],
        "warnings": header["notes"] + [mirror["note"]] * bool(mirror["note"]),
    }


def _some(names: list[str]) -> str:
    shown = ", ".join(printable(name, 40) for name in names[:_SHOWN_NAMES])
    return names and f"{len(names)}: {shown}{', ...' * (len(names) > _SHOWN_NAMES)}" or ""


def _as_text(report: Report) -> str:
    kind = report.get("mask_values")
    second = ["target_image" if kind == "image" else "mask"] if kind else []
    rows = {
        "Format": report["format"],
        "Samples": f"{report['samples']}, and {report['skipped']} skipped",
        "Labels": ", ".join(report["labels"] + second),
        "Classes": _some([f"{name} ({count})" for name, count in report["classes"].items()]),
        "Attributes": _some(report["attribute_names"]),
        "Values": _some(report["value_names"]),
        "Splits": ", ".join(f"{name} {count}" for name, count in (report["splits"] or {}).items()),
        "Landmarks": report["num_landmarks"],
    }
    if "encoding" in report:
        unknown = "unknown, so flips need --landmark-scheme" if report["num_landmarks"] else None
        sizes = report["image_sizes"].items()
        rows["Mirror"] = report["landmark_scheme"] or unknown
        rows["Mask values"] = report["mask_values"]
        rows["Image areas"] = ", ".join(f"{name} {size[0]} x {size[1]}" for name, size in sizes)
        shrunk = f", at most {report['max_side']} px" if report["max_side"] else ""
        rows["Store"] = f"{megabytes(report['store_bytes'])}, {report['encoding']}{shrunk}"
    if report.get("damaged") == []:
        rows["Checksums"] = "all right"
    lines = [f"{name:13}{value}" for name, value in rows.items() if value]
    lines += [f"Warning: {note}" for note in report["warnings"]]
    lines += [f"{Problem(**problem)} Skipped." for problem in report["problems"]]
    return "\n".join(lines + [f"Error: {error}" for error in report["errors"]])
