"""What the data decides before a build: its tasks, what a pair's second file is, the encoding."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs import images
from loader_server.codecs.images import BadImage
from loader_server.codecs.settings import Settings, Task
from loader_server.sources.table import Table, place
from loader_server.store.encode import read_file
from loader_server.store.options import Options

RAW_BUDGET = 8 << 30
_SIZED, _LOOKED_AT = 500, 24


def make_tasks(table: Table) -> tuple[list[Task], np.ndarray]:
    """A task for each distinct image, and for each sample its task and its subject there."""
    files: list[Any] = table.texts["file"]
    seconds: list[Any] = table.texts.get("second_file") or [None] * len(table)
    subjects: list[Any] = [None] * len(table)
    if "landmarks" in table.columns:
        points, known = table.columns["landmarks"], table.columns["labelled"][..., None]
        low, high = np.where(known, points, np.inf), np.where(known, points, -np.inf)
        bounds = np.hstack([low.min(axis=1), high.max(axis=1)]).tolist()
        subjects = [box if box[0] <= box[2] else None for box in bounds]
    tasks: list[Task] = []
    numbers: dict[Any, int] = {}
    places = []
    for file, second, subject in zip(files, seconds, subjects, strict=True):
        number = numbers.setdefault((file, second), len(tasks))
        if number == len(tasks):
            tasks.append(Task(file, second, []))
        own = tasks[number].subjects
        if subject is not None and subject not in own:
            own.append(subject)
        places.append((number, -1 if subject is None else own.index(subject)))
    return tasks, np.array(places, np.int64)


def settle(table: Table, tasks: list[Task], options: Options) -> Settings:
    has = table.columns.keys()
    second = _second_kind(table, options.mask_values) if "second_file" in table.texts else None
    classifies = bool({"label", "attributes"} & has) and not ({"landmarks", "box"} & has or second)
    original = options.encoding == "original"
    max_side = 512 if classifies and not original else 0
    subject_side = 320 if "landmarks" in has and not original else 0
    settings = Settings(
        encoding="raw" if options.encoding == "auto" else options.encoding,
        automatic=options.encoding == "auto",
        quality=options.quality,
        max_side=max_side if options.max_side is None else options.max_side,
        subject_side=subject_side if options.subject_side is None else options.subject_side,
        subject_margin=options.subject_margin,
        fractions=table.fractions,
        second=second,
        mask_values=options.mask_values,
    )
    if settings.automatic and _raw_bytes(tasks, settings) >= RAW_BUDGET:
        return dataclasses.replace(settings, encoding="jpeg")
    return settings


def spread(count: int, most: int) -> list[int]:
    """At most that many evenly spaced numbers below `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()


def _raw_bytes(tasks: list[Task], settings: Settings) -> float:
    """An estimate from the headers of evenly spaced images, so it depends on the data alone."""
    if settings.max_side and not settings.subject_side:
        most = len(tasks) * settings.max_side**2 * (7 if settings.second else 3)
        if most < RAW_BUDGET:
            return most
    sizes = []
    for task in (tasks[at] for at in spread(len(tasks), _SIZED)):
        with contextlib.suppress(BadImage):
            data = read_file(task.image)
            header = images.read_header(data)
            size = header.width, header.height
            windows = filter(None, (settings.subject_window(box, size) for box in task.subjects))
            crops = sum(3 * window.size[0] * window.size[1] for window in windows)
            area = int(np.prod(settings.whole_size(size)))
            kept = (
                len(data) if settings.whole_encoding(header, crops > 0) == "original" else 3 * area
            )
            sizes.append(kept + crops + area * {None: 0, "mask": 1, "target": 3}[settings.second])
    return float(np.mean(sizes)) * len(tasks) if sizes else 0.0


def _second_kind(table: Table, mask_values: str) -> str:
    if mask_values != "auto" or table.format == "python":
        return "target" if mask_values == "image" else "mask"
    seen: dict[str, list[int]] = {"mask": [], "target": [], "unclear": [], "blank": []}
    for row in spread(len(table), _LOOKED_AT):
        with contextlib.suppress(BadImage):
            seen[_looks_like(read_file(table.texts["second_file"][row]))].append(row)
    masks, targets, unclear = (len(seen[kind]) for kind in ("mask", "target", "unclear"))
    if masks >= 3 * (targets + unclear):
        return "mask"
    if targets >= 3 * (masks + unclear):
        return "target"
    row = (seen["unclear"] or seen["target"])[0]
    raise LoaderError(
        f"{place(table.file, int(table.lines[row]))}: {printable(table.texts['second'][row])} "
        "could be a mask or a picture. Pass --mask-values index for class numbers, binary for "
        "black and white, or image for a picture or a mask in colours."
    )


def _looks_like(data: bytes) -> str:
    header = images.read_header(data)
    values = images.decode_mask(data)
    if values.min() == values.max():
        return "blank"
    flat = float((values[:, 1:] == values[:, :-1]).mean()) if values.shape[1] > 1 else 1.0
    sample = values[:: len(values) // 256 + 1, :: values.shape[1] // 256 + 1].astype(np.int64)
    levels = len(np.unique(sample @ (1, 256, 65536) if values.ndim == 3 else sample))
    if values.ndim == 3:
        return "unclear" if levels <= 64 and flat > 0.8 and not header.lossy else "target"
    extremes = float(((sample < 16) | (sample > 239)).mean())
    if header.lossy:
        return "unclear" if extremes > 0.9 else "target"
    has_palette = data[:4] == b"GIF8" or data[:4] == b"\x89PNG" and data[25] == 3
    soft_edged = levels > 16 and float(((sample == 0) | (sample == 255)).mean()) > 0.9
    if soft_edged and not has_palette:
        return "unclear"
    if levels <= 32 or flat > 0.8 and (has_palette or levels <= 100):
        return "mask"
    return "unclear" if flat > 0.8 else "target"
