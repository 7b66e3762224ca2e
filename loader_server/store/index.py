"""Put a table and its tasks' records together: the index, the header, and what to warn of."""

import dataclasses
import json
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.settings import Settings
from loader_server.sources import mirror
from loader_server.sources.table import Problem, Table, place
from loader_server.store import layout
from loader_server.store.options import Options
from loader_server.store.writer import Record


@dataclass(frozen=True)
class Index:
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]
    problems: list[Problem]


def problem_of(table: Table, row: int, record: Record) -> Problem:
    path = table.texts["second" if record["second"] else "path"][row]
    return table.problem(row, record["cause"], f"{path} {record['error']}")


def check_enough(table: Table, problems: list[Problem], kept: int) -> None:
    if len(problems) > kept:
        causes = Counter(problem.cause for problem in problems)
        counts = ", ".join(f"{cause}: {count}" for cause, count in causes.most_common())
        raise LoaderError(
            f"{printable(table.file)}: {len(problems)} of {len(problems) + kept} samples would be "
            f"skipped, which is more than half ({counts}). `loader-server check` lists them all. "
            f"The first:\n" + "\n".join(map(str, problems[:3]))
        )


def skipped(
    table: Table, places: np.ndarray, records: list[Record]
) -> tuple[np.ndarray, list[Problem]]:
    """The rows that are kept, and every problem in line order."""
    failed = np.array(["error" in record for record in records])[places[:, 0]]
    found = [
        problem_of(table, row, records[places[row, 0]]) for row in np.flatnonzero(failed).tolist()
    ]
    return np.flatnonzero(~failed), sorted(table.problems + found, key=lambda each: each.line)


def assemble(
    table: Table, places: np.ndarray, records: list[Record], settings: Settings, options: Options
) -> Index:
    rows, problems = skipped(table, places, records)
    table, places = table.select(rows), places[rows]
    samples, blobs = _tables(places, records)
    sizes = np.stack([samples["width"], samples["height"]], axis=1)
    labels = {key: table.columns[key] for key in (*layout.LABELS, "split") if key in table.columns}
    if table.fractions:
        points = labels["landmarks"] * sizes[:, None] * labels["labelled"][..., None]
        labels["landmarks"] = points.astype(np.float32)
    paths = [os.fsencode(path) for path in table.paths]
    arrays = labels | {
        "samples": samples,
        "path_text": np.frombuffer(b"".join(paths), np.uint8),
        "path_ends": np.cumsum([len(path) for path in paths], dtype=np.int64),
    }

    notes = table.notes + _warnings(table, labels, sizes, [records[at] for at in places[:, 0]])
    scheme = mirror.Mirror(None, None)
    if "landmarks" in labels:
        names = table.names.get("keypoint_names", [])
        scheme = mirror.choose(
            options.landmark_scheme, labels["landmarks"], labels["labelled"], names
        )
    content = {
        "settings": dataclasses.asdict(settings),
        "names": {key: table.names[key] for key in sorted(table.names)},
        "num_classes": _count_classes(table),
        "mirror": dataclasses.asdict(scheme),
        "mask_threshold": _mask_threshold(records, settings),
    }
    changed = {
        "shrunk": bool((blobs["width"][samples["whole"]] < samples["width"]).any()),
        "recompressed": bool((blobs["kind"] == layout.TILED).any()),
    }
    header = content | changed | {"source_format": table.format, "notes": notes}
    header |= {"skipped": len(problems), "fingerprint": _fingerprint(content, arrays, blobs)}
    report = json.dumps([dataclasses.astuple(problem) for problem in problems]).encode()
    return Index(
        header, arrays | {"blobs": blobs, "problems": np.frombuffer(report, np.uint8)}, problems
    )


def _tables(places: np.ndarray, records: list[Record]) -> tuple[np.ndarray, np.ndarray]:
    blobs: list[tuple[Any, ...]] = []

    def number(blob: Any) -> int:
        if blob:
            blobs.append(tuple(blob))
        return len(blobs) - 1 if blob else -1

    numbered: dict[int, tuple[int, int, int, list[int]]] = {}
    samples = []
    for task, subject in places.tolist():
        record = records[task]
        if task not in numbered:
            whole, mask, target = (number(record.get(role)) for role in ("whole", "mask", "target"))
            numbered[task] = whole, mask, target, [*map(number, record["crops"]), -1]
        whole, mask, target, crops = numbered[task]
        samples.append((*record["size"], whole, crops[subject], mask, target))
    return np.array(samples, layout.SAMPLE), np.array(blobs, layout.BLOB)


def _count_classes(table: Table) -> int:
    highest = int(table.columns["label"].max()) if "label" in table.columns else -1
    return max(highest + 1, len(table.names.get("classes", ())))


def _mask_threshold(records: list[Record], settings: Settings) -> int:
    """Decided for the whole set: values from here up are class 1. 0 keeps the indices."""
    masks = [record for record in records if "mask" in record]
    if settings.mask_values == "binary":
        return 128 if any(record["mask_top"] >= 128 for record in masks) else 1
    only_two = masks and all(record["mask_binary"] for record in masks)
    return 128 if only_two and settings.mask_values == "auto" else 0


def _fingerprint(content: dict[str, Any], arrays: dict[str, np.ndarray], blobs: np.ndarray) -> str:
    """Of the content alone: not of where the files lay, or where the blobs lie."""
    placeless = blobs.copy()
    placeless["offset"] = 0
    digest = xxhash.xxh3_128(json.dumps(content, sort_keys=True).encode())
    for name, array in sorted((arrays | {"blobs": placeless}).items()):
        digest.update(f"{name}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _share_inside(labels: dict[str, np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """For each sample, how much of its points, or else of its box, lies on an image this large."""
    share = np.ones(len(sizes))
    if "box" in labels:
        box = labels["box"].astype(np.float64)
        cut = np.clip(box[:, 2:], 0, sizes) - np.clip(box[:, :2], 0, sizes)
        area = (box[:, 2:] - box[:, :2]).prod(axis=1)
        share = np.where(area > 0, cut.prod(axis=1) / np.maximum(area, 1e-9), 1.0)
    if "landmarks" in labels:
        points, known = labels["landmarks"], labels["labelled"]
        outside = ((points < -1) | (points > sizes[:, None])).any(axis=2) & known
        share = np.minimum(share, 1 - outside.sum(axis=1) / np.maximum(known.sum(axis=1), 1))
    return share


def _warnings(
    table: Table, labels: dict[str, np.ndarray], sizes: np.ndarray, records: list[Record]
) -> list[str]:
    turned = np.array([record["orientation"] > 4 for record in records]) & (
        sizes[:, 0] != sizes[:, 1]
    )
    share, share_unturned = _share_inside(labels, sizes), _share_inside(labels, sizes[:, ::-1])
    stated = table.columns.get("stated_size", sizes)
    differs = (stated != sizes).any(axis=1) & stated.all(axis=1)
    unturned = turned & (
        (share < 1) & (share_unturned == 1) | (stated == sizes[:, ::-1]).all(axis=1)
    )
    tiny = np.zeros(len(sizes), bool)
    if "landmarks" in labels:
        tiny = (np.abs(labels["landmarks"]).max(axis=(1, 2)) <= 1.5) & labels["labelled"].any(
            axis=1
        )
    findings = (
        (
            unturned,
            "is turned by its EXIF tag, and its labels fit the image before that turn. Labels "
            "must refer to the image as it is shown: turn them, or remove the tag",
        ),
        (
            (share < 0.5) & ~unturned,
            "has labels that lie mostly outside it. Look for swapped axes or another size of image",
        ),
        (differs & ~unturned, "is not of the size that the annotation states. Check for a resize"),
        (tiny, "has all its landmarks within one pixel. If they are fractions, make them pixels"),
        (
            np.array(["mask_turned" in record for record in records]),
            "is turned by its EXIF tag, and its mask fits it before that turn, so it is turned too",
        ),
    )
    notes = []
    for rows, text in findings:
        if rows.any():
            row, others = int(rows.argmax()), int(rows.sum()) - 1
            where, more = place(table.file, int(table.lines[row])), f" ({others} more like it)"
            notes.append(f"{where}: {printable(table.paths[row])} {text}{more if others else ''}.")
    return notes
