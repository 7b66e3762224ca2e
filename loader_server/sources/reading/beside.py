"""Read the file of its own name that lies beside each image: points, a caption or a record."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.sources.notation import BOX, numbers_in
from loader_server.sources.reading import foreign, label_files, records, yolo
from loader_server.sources.reading.annotated import MISSING_POINT, point_at
from loader_server.sources.reading.label_files import LabelFinder
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.spec import ambiguous
from loader_server.storage.texts import lines_of, read_bytes, read_json, read_text

_WAIVERS = ("images", "folder", "splits")
_ENDINGS = {".txt", ".pts", ".json", ".xml", ".csv", ".mat", ".npy", ".npz", ".caption"}
_LOOKED_AT = 16
_PLAIN_POINTS = re.compile(r"({0}[ \t]{0}(\n|\Z))++".format(r"-?\d++(\.\d++)?+(e[-+]\d++)?+"))
_IBUG = re.compile(r"^[ \t]*(version\s*:.*|n_points\s*:|\{)|\}", re.IGNORECASE | re.MULTILINE)


def attach(request: Request, rows: Rows, images: Sequence[str]) -> None:
    """Give a list of bare paths the labels of its images, whose whole paths are `images`."""
    for name, attach_format in ("yolo", yolo.attach), ("voc", label_files.attach_voc):
        if request.format in (None, name) and attach_format(request, rows, images):
            return
    used = read(request, rows, images)
    endings = " ".join(_ENDINGS - {os.path.splitext(file)[1].lower() for file in used})
    unread = (file for file, _ in LabelFinder(request, endings, yolo.LABEL_FOLDERS).labels(images))
    foreign.refuse_unread(request, list(unread), "sibling" if used else "images")


def read(request: Request, rows: Rows, images: Sequence[str]) -> set[str]:
    """Give the rows the columns of the files beside their images, and return those files."""
    if request.format in _WAIVERS:
        return set()
    texts = list(map(LabelFinder(request, ".txt .pts .caption").label_of, images))
    sorts = (_sort_of(request, file) for file in filter(None, texts))
    # Some files may be broken, so the commonest sort among the first holds for all.
    counted = list(itertools.islice(filter(None, sorts), _LOOKED_AT))
    sort = max(("", "objects", "points", "box", "other", "caption"), key=counted.count)
    if sort == "box":
        doubt = f"{printable(next(filter(None, texts)))} may hold a box, and not two points"
        raise ambiguous(doubt, "points", "xy")
    if sort == "points" or request.format and sort != "caption":
        points = _read_all(request, rows, texts, lambda file: read_points(file, request.assumed))
        if all(found is None for found in points):
            fault = next((why for _, why in rows.faults.values()), "Add them, or leave that out.")
            raise LoaderError(
                f"{rows.where()}: no .txt or .pts beside an image has points for --format sibling. "
                f"{printable(fault, 600)}"
            )
        rows.format = "sibling"
        rows.add("landmarks", pa.array(points), Hint("landmarks"))
        return set(filter(None, texts))
    used = set(filter(None, texts if sort == "caption" else ()))
    if used:
        captions = _read_all(request, rows, texts, _read_caption)
        rows.add("txt", pa.array(captions, pa.large_string()), Hint("text"))
    files = list(map(LabelFinder(request, ".json").label_of, images))
    if any(_attempt(_read_record, x) for x in itertools.islice(filter(None, files), _LOOKED_AT)):
        values = _read_all(request, rows, files, _read_record)
        columns, hints = records.columns_from([value or {} for value in values], rows.where())
        for name, column in columns.items():
            key = f"json.{name}" if name in rows.hints else name
            rows.add(key, column, hints.get(name, Hint(is_served=True)))
        used.update(filter(None, files))
    return used


def _sort_of(request: Request, file: str) -> str:
    """Return what a text beside an image seems to hold, or "" if it is empty."""
    if not (start := _attempt(lambda path: read_bytes(path, 4096).strip(), file)):
        return ""
    if not request.format and yolo.is_label_file(request, file, is_beside=True):
        return "objects"
    if _attempt(lambda path: read_points(path, request.assumed), file) is None:
        return "other" if BOX.search(start) else "caption"
    if request.format or "points" in request.assumed or not BOX.search(start):
        return "points"
    if foreign.name_of(file):
        return "other"
    is_box = b"\n" not in start and len(numbers_in(start.decode(errors="replace"))) == 4
    return "box" if is_box else "points"


def _attempt(read_file: Callable[[str], Any], file: str) -> Any:
    with contextlib.suppress(LoaderError):
        return read_file(file)
    return None


def _read_all(
    request: Request, rows: Rows, files: list[str | None], read_file: Callable[[str], Any]
) -> list[Any]:
    """Return the content of each row's file, or None."""
    if not request.format and 2 * files.count(None) >= len(files):
        raise LoaderError(
            f"{rows.where()}: {files.count(None)} of {len(files)} images have no label file like "
            f"{printable(next(filter(None, files)))}. Pass --format sibling to read those that "
            f"are there, or --format {rows.format if rows.format in _WAIVERS else 'images'}."
        )
    found = {row: value for row, _, value in label_files.read_each(request, rows, files, read_file)}
    return list(map(found.get, range(len(files))))


def read_points(file: str, assumed: Mapping[str, str]) -> np.ndarray | None:
    """Return an x and a y for each point, from 0. iBUG's header or braces mean from 1."""
    if not (text := read_text(file, assumed)).strip():
        return None
    if _PLAIN_POINTS.fullmatch(text):  # Most files are so, and this is ten times as fast.
        return np.array(text.split(), float)
    text, is_ibug = _IBUG.subn("", text)
    rows: list[Sequence[float]] = []
    for number, line in lines_of(text):
        if len(row := numbers_in(line)) == 3 and row[2] in (0, 1, 2):
            rows.append(row[:2] if row[2] else MISSING_POINT)
        elif row:
            rows.append(row)
        elif line[0] != "#" and (rows or line[0].isdigit()):  # A title may come first.
            raise LoaderError(f"{location(file, number)}: this is no row of numbers. Correct it.")
    stated = rows.pop(0)[0] if len(rows) > 1 and len(rows[0]) == 1 else None
    values = [value for row in rows for value in row]
    is_regular = len(rows) == 1 or set(map(len, rows)) == {2}
    if not is_regular or len(values) % 2 or stated not in (None, len(values) / 2):
        points = f"its {stated:g} points" if stated else "its points"
        raise LoaderError(f"{printable(file)} needs a line of x y for each of {points}.")
    if is_ibug:
        return np.ravel(list(map(point_at, values[::2], values[1::2]))) - 1
    return np.array(values)


def _read_caption(file: str) -> str:
    """Return the text as it is, as a tar's member gives it."""
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeError:
        raise LoaderError(f"{printable(file)} is not text in UTF-8. Correct it.") from None


def _read_record(file: str) -> dict[str, Any]:
    if isinstance(value := read_json(file), dict) and {"key", "url", "status"} <= value.keys():
        return value
    raise LoaderError(f"{printable(file)} lacks img2dataset's key, url or status. Correct it.")
