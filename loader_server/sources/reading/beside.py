"""Read the file of its own name that lies beside each image: points, a caption or a record."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.companions import Companions
from loader_server.sources.reading import records, voc, yolo
from loader_server.sources.reading.document import read_bytes, read_json
from loader_server.sources.reading.points_file import read_points
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.reading.unread import refuse_unread
from loader_server.storage.watch import LABEL_SUFFIXES

_WAIVERS = ("images", "folder", "splits")
_LOOKED_AT = 16
# No caption has four numbers in a row, as the boxes of most tools do.
_BOX = re.compile(rb"(?:(?<![^\s,;])-?[\d.]++(?:[\s,;]++|$)){4}")
_OTHER_ENDINGS = (*LABEL_SUFFIXES, ".json", ".xml", ".csv", ".mat", ".npy", ".npz", ".caption")
_LABEL_FOLDERS = ("labels", "label", "annotations")


def attach(request: Request, rows: Rows, images: Sequence[str]) -> Rows:
    """Give a list of bare paths the labels of its images, whose whole paths are `images`."""
    if request.format in _WAIVERS:
        return rows
    for name, reader in ("yolo", yolo), ("voc", voc):
        if request.format == name or (not request.format and reader.has_labels(request, images)):
            return reader.attach(request, rows, images)
    rows, used = read(request, rows, images)
    others = tuple(set(_OTHER_ENDINGS) - {os.path.splitext(file)[1].lower() for file in used})
    unread = [] if request.format else _files_beside(request, images, others, _LABEL_FOLDERS)
    refuse_unread(request, filter(None, unread), "sibling" if used else "images")
    return rows


def read(request: Request, rows: Rows, images: Sequence[str]) -> tuple[Rows, set[str]]:
    """Return the rows with the columns that the files beside their images give, and those files."""
    if request.format in _WAIVERS:
        return rows, set()
    texts, used = _files_beside(request, images, LABEL_SUFFIXES), set[str]()
    read_one = functools.partial(read_points, assumed=request.assumed)
    some = list(itertools.islice((x for x in texts if x and _can(_start_of, x)), _LOOKED_AT))
    if not request.format and yolo.are_labels(request, ((file, file) for file in some)):
        return rows, used
    is_prose = bool(some) and not any(_BOX.search(_start_of(file)) for file in some)
    if any(_can(read_one, file) for file in some) or (request.format and not is_prose):
        rows, points = _read_all(request, rows, texts, read_one, is_needed=True)
        column = pa.array(points, pa.large_list(pa.float64()))
        rows = rows.with_column("landmarks", column, Hint(role="landmarks"))
        return dataclasses.replace(rows, format="sibling"), set(filter(None, texts))
    if is_prose:
        rows, captions = _read_all(request, rows, texts, _caption)
        rows = rows.with_column("txt", pa.array(captions, pa.large_string()), Hint(role="text"))
        used.update(filter(None, texts))
    files = _files_beside(request, images, (".json",))
    if any(_can(_record, file) for file in [file for file in files if file][:_LOOKED_AT]):
        rows, values = _read_all(request, rows, files, _record)
        table, hints = records.table_of([value or {} for value in values], rows.where())
        for name in table.column_names:
            key = f"json.{name}" if name in rows.table.column_names else name
            rows = rows.with_column(key, table[name], hints.get(name, Hint()))
        used.update(filter(None, files))
    return rows, used


def _files_beside(
    request: Request, images: Sequence[str], endings: tuple[str, ...], folders: tuple[str, ...] = ()
) -> list[str | None]:
    finder = Companions(endings, folders, request.watch)
    parents = {image.rpartition("/")[0] for image in images if image}
    if not any(finder.files_in(x) for parent in parents for x in finder.folders_for(parent)):
        return [None] * len(images)
    return [finder.label_of(image) if image else None for image in images]


def _start_of(file: str) -> bytes:
    return read_bytes(file, 4096).strip()


def _can(read_one: Callable[[str], Any], file: str) -> bool:
    with contextlib.suppress(LoaderError):
        return bool(read_one(file))
    return False


def _read_all(
    request: Request,
    rows: Rows,
    files: list[str | None],
    read_one: Callable[[str], Any],
    is_needed: bool = False,
) -> tuple[Rows, list[Any]]:
    """Return the rows with the faults of their files, and each file's value or None."""
    count = len(files) - files.count(None)
    if not request.format and 2 * count <= len(files):
        raise LoaderError(
            f"{rows.where()}: only {count} of {len(files)} images have a label file, such as "
            f"{printable(next(filter(None, files)))}. Pass --format sibling to read those files, "
            f"or --format {rows.format} to leave them out."
        )
    values: list[Any] = [None] * len(files)
    faults = {}
    for row, file in enumerate(files):
        if file:
            request.watch.add(file)
            try:
                values[row] = read_one(file)
            except LoaderError as error:
                faults[row] = "bad label file", str(error)
        elif is_needed:
            faults[row] = "missing label file", "it has no .txt or .pts of its name beside it."
    return dataclasses.replace(rows, faults={**faults, **rows.faults}), values


def _caption(file: str) -> str:
    """Return the text as it is, as a tar's member gives it."""
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeError:
        raise LoaderError(f"{printable(file)} is not text in UTF-8. Correct it.") from None


def _record(file: str) -> dict[str, Any]:
    """Return what img2dataset says of an image."""
    value = read_json(file)
    if not isinstance(value, dict) or not {"key", "url", "status"} <= value.keys():
        raise LoaderError(f"{printable(file)} lacks img2dataset's key, url or status. Correct it.")
    return value
