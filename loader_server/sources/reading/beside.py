"""Read the file of its own name that lies beside each image: points, a caption or a record."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.sources.assumptions import unsettled
from loader_server.sources.companions import Companions
from loader_server.sources.reading import foreign, records, voc, yolo
from loader_server.sources.reading.annotated import MISSING_POINT, point_at
from loader_server.sources.reading.notation import BOX, numbers_in
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.reading.unread import refuse_unread
from loader_server.storage.texts import lines_of, read_bytes, read_json, read_text

_WAIVERS = ("images", "folder", "splits")
_ENDINGS = {".txt", ".pts", ".json", ".xml", ".csv", ".mat", ".npy", ".npz", ".caption"}
_LOOKED_AT = 16
_IBUG = re.compile(r"^[ \t]*(version\s*:.*|n_points\s*:|\{)|\}", re.IGNORECASE | re.MULTILINE)


def attach(request: Request, rows: Rows, images: Sequence[str]) -> Rows:
    """Give a list of bare paths the labels of its images, whose whole paths are `images`."""
    for name, reader in ("yolo", yolo), ("voc", voc):
        if request.format == name or (not request.format and reader.has_labels(request, images)):
            return reader.attach(request, rows, images)
    rows, used = read(request, rows, images)
    endings = tuple(_ENDINGS - {os.path.splitext(file)[1].lower() for file in used})
    unread = map(Companions(endings, yolo.LABEL_FOLDERS, request.watch).label_of, images)
    refuse_unread(request, filter(None, unread), "sibling" if used else "images")
    return rows


def read(request: Request, rows: Rows, images: Sequence[str]) -> tuple[Rows, set[str]]:
    """Return the rows with the columns that the files beside their images give, and those files."""
    if request.format in _WAIVERS:
        return rows, set()
    texts = list(map(Companions((".txt", ".pts", ".caption"), (), request.watch).label_of, images))
    some = list(itertools.islice((x for x in texts if x and _can(_start_of, x)), _LOOKED_AT))
    if not request.format and yolo.are_labels(request, ((file, file) for file in some)):
        return rows, set()
    is_prose = 2 * sum(bool(BOX.search(_start_of(file))) for file in some) < len(some)
    if some and not (request.format or is_prose or "points" in request.assumed):
        if all(map(foreign.name_of, some)):
            return rows, set()
        if all(map(_is_one_box, some)):
            doubt = f"{printable(some[0])} may hold a box, and not two points"
            raise unsettled(doubt, "points", "xy")
    points_in = functools.partial(read_points, assumed=request.assumed)
    with_points = sum(_can(points_in, file) for file in some)
    # Among captions, a few such as `7 11` read as points too.
    are_points = 2 * with_points >= len(some) if is_prose else with_points or request.format
    if are_points:
        rows, points = _read_all(request, rows, texts, points_in)
        if all(each is None for each in points):
            fault = next((why for _, why in rows.faults.values()), "Add them, or leave that out.")
            raise LoaderError(
                f"{rows.where()}: no .txt or .pts beside an image has points for --format sibling. "
                f"{printable(fault, 600)}"
            )
        rows = rows.with_column("landmarks", pa.array(points), Hint(role="landmarks"))
        return dataclasses.replace(rows, format="sibling"), set(filter(None, texts))
    if is_prose:
        rows, captions = _read_all(request, rows, texts, _caption)
        rows = rows.with_column("txt", pa.array(captions, pa.large_string()), Hint(role="text"))
    used = set(filter(None, texts if is_prose else ()))
    files = list(map(Companions((".json",), (), request.watch).label_of, images))
    if not any(_can(_record, x) for x in itertools.islice(filter(None, files), _LOOKED_AT)):
        return rows, used
    rows, values = _read_all(request, rows, files, _record)
    table, hints = records.table_of([value or {} for value in values], rows.where())
    for name in table.column_names:
        key = f"json.{name}" if name in rows.table.column_names else name
        rows = rows.with_column(key, table[name], hints.get(name, Hint(is_served=True)))
    return rows, used.union(filter(None, files))


def _start_of(file: str) -> bytes:
    return read_bytes(file, 4096).strip()


def _is_one_box(file: str) -> bool:
    text = _start_of(file).decode(errors="replace")
    return "\n" not in text and len(numbers_in(text)) == 4


def _can(read_one: Callable[[str], Any], file: str) -> bool:
    with contextlib.suppress(LoaderError):
        return (value := read_one(file)) is not None and len(value) > 0
    return False


def _read_all(
    request: Request, rows: Rows, files: list[str | None], read_one: Callable[[str], Any]
) -> tuple[Rows, list[Any]]:
    """Return the rows with the faults of their files, and each file's value or None."""
    if not request.format and 2 * files.count(None) >= len(files):
        raise LoaderError(
            f"{rows.where()}: {files.count(None)} of {len(files)} images have no label file like "
            f"{printable(next(filter(None, files)))}. Pass --format sibling to read those that "
            f"are there, or --format {rows.format if rows.format in _WAIVERS else 'images'}."
        )
    values, faults = list[Any]([None] * len(files)), dict(rows.faults)
    for row, file in enumerate(files):
        try:
            if file and request.watch.add(file):
                values[row] = read_one(file)
        except LoaderError as error:
            faults[row] = "bad label file", str(error)
    return dataclasses.replace(rows, faults=faults), values


def read_points(file: str, assumed: Mapping[str, str]) -> np.ndarray | None:
    """Return an x and a y for each point, from 0. iBUG's header or braces mean from 1."""
    if not (text := read_text(file, assumed)).strip():
        return None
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


def _caption(file: str) -> str:
    """Return the text as it is, as a tar's member gives it."""
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeError:
        raise LoaderError(f"{printable(file)} is not text in UTF-8. Correct it.") from None


def _record(file: str) -> dict[str, Any]:
    if isinstance(value := read_json(file), dict) and {"key", "url", "status"} <= value.keys():
        return value
    raise LoaderError(f"{printable(file)} lacks img2dataset's key, url or status. Correct it.")
