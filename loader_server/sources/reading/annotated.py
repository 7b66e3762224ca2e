"""What the formats with objects share: shapes as boxes, and the column of each image's objects."""

import array
import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE_ID
from loader_server.fields.instances import Segmentation, encode
from loader_server.problems import as_utf8
from loader_server.sources.notation import clean_path, listed
from loader_server.sources.reading import rows as reading
from loader_server.sources.reading.rows import OBJECTS, STATED_SIZE, Hint, Request, Rows

Box = Sequence[float]
MISSING_POINT = (math.nan, math.nan)


def corners_of(numbers: Sequence[float], form: str) -> Box:
    """Return the two corners of a box whose form is a value of `--assume box`."""
    x, y, third, fourth = numbers
    if form == "cxcywh":
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    if form == "xywh":
        return x, y, x + third, y + fourth
    return (y, x, fourth, third) if form == "yxyx" else (x, y, third, fourth)


def box_around(polygon: Sequence[float]) -> Box:
    xs, ys = polygon[0::2], polygon[1::2]
    is_whole = not any(map(math.isnan, polygon))
    return (min(xs), min(ys), max(xs), max(ys)) if is_whole else MISSING_POINT * 2


def upright(box: Box, degrees: float) -> Box:
    """Return the box around one that is turned about its centre."""
    if not degrees:
        return box
    left, top, right, bottom = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = right - left, bottom - top
    size = width * cos + height * sin, width * sin + height * cos
    return corners_of(((left + right) / 2, (top + bottom) / 2, *size), "cxcywh")


def point_at(x: float, y: float) -> tuple[float, float]:
    """Return the point, unless it is written as a missing one: -1 -1, or the like of -999 -999."""
    return MISSING_POINT if x == y and (x == -1 or x <= -99) else (x, y)


def chosen_skeleton(request: Request, names: list[str], differ: bool) -> str | None:
    """Return the one of these classes whose points are read, or None for all of them."""
    wanted = request.assumed.get("skeleton")
    if wanted in names or wanted == "all" or not (wanted or differ):
        return wanted if wanted in names else None
    cause = f"no skeleton {printable(wanted)}" if wanted else "skeletons with different points"
    raise LoaderError(
        f"{printable(request.path)} has {cause}. Pass --assume skeleton=NAME for one of "
        f"{listed(names[:9])}, or --assume skeleton=all to pad them all to the longest."
    )


def add_sizes(rows: Rows, sizes: Sequence[tuple[Any, Any]]) -> None:
    """Add the width and the height that each image's labels state, as far as those are numbers."""
    numbers = np.zeros((len(sizes), 2))
    for row, (width, height) in enumerate(sizes):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            numbers[row] = float(width or 0), float(height or 0)
    rows.add(STATED_SIZE, pa.FixedSizeListArray.from_arrays(numbers.ravel(), 2), Hint(STATED_SIZE))


def listed_images(file: str, format_name: str, images: Sequence[Mapping[str, Any]]) -> Rows:
    """Return the rows of images that have a `path` and a `line`, and may have an id and a size."""
    paths = [clean_path(str(image["path"])) if image["path"] else None for image in images]
    rows = reading.image_rows(file, format_name, paths, [image["line"] for image in images])
    fault = "bad annotation", "an image needs the name of its file."
    rows.faults = {row: fault for row, path in enumerate(paths) if path is None}
    rows.roots = [f"{os.path.dirname(file)}/images"]
    if (ids := _texts([image.get("id") for image in images])).drop_null():
        # The ids are whole numbers only if all of them are written as such.
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = ids.cast(pa.int64())
            ids = numbers if numbers.cast(pa.string()).equals(ids) else ids
        rows.add(IMAGE_ID, ids, Hint(IMAGE_ID))
    add_sizes(rows, [(image.get("width"), image.get("height")) for image in images])
    return rows


class ObjectColumn:
    """Gathers objects, in any order, into a column that has a list of structs for each image.

    A struct has `box`, `label`, `crowd` and `points`, and `mask` if any object has one. Its `file`
    and `line` are for messages. Its `number` rises in the order in which the objects were added,
    and is -1 for one that is never a sample. The mapping drops bad boxes and masks, so a reader
    adds all that it can parse.
    """

    def __init__(self) -> None:
        self._labels: dict[str | None, int] = {}
        self._files: dict[str, int] = {}
        self._wholes = array.array("q")
        self._corners, self._points = array.array("d"), array.array("d")
        self._masks: list[bytes | None] = []

    def add(
        self,
        row: int,
        file: str,
        line: int,
        box: Box,
        label: str | None = None,
        is_crowd: bool = False,
        points: Sequence[float] = (),
        mask: Segmentation | None = None,
        is_sample: bool = True,
    ) -> None:
        """Add an object of the image in this row.

        `box` is two corners on pixel edges, or empty. `label` is a name, or the digits of a number.
        `points` has an x and a y for each point, which are NaN for a missing one.
        """
        self._corners.extend(box)
        self._points.extend(points)
        self._masks.append(encode(mask) if mask else None)
        label_index = self._labels.setdefault(label, len(self._labels))
        file_index = self._files.setdefault(file, len(self._files))
        number = len(self._wholes) if is_sample and not is_crowd else -1
        wholes = row, len(box), label_index, is_crowd, len(points), file_index, line, number
        self._wholes.extend(wholes)

    def add_to(self, rows: Rows, name: str = OBJECTS, **stated: Any) -> Rows:
        """Give the rows this column, with a `Hint` of these fields, and return them."""
        wholes = np.frombuffer(self._wholes, np.int64).reshape(-1, 8)
        owners, box_sizes, labels, crowds, point_sizes, files, lines, numbers = wholes.T
        fields = {
            "box": reading.list_column(box_sizes, pa.array(np.frombuffer(self._corners))),
            "label": _texts(list(self._labels)).take(labels),
            "crowd": pa.array(crowds),
            "points": reading.list_column(point_sizes, pa.array(np.frombuffer(self._points))),
            "file": pa.DictionaryArray.from_arrays(files, _texts(list(self._files))),
            "line": pa.array(lines),
            "number": pa.array(numbers),
        }
        if any(self._masks):
            fields["mask"], self._masks = pa.array(self._masks, pa.large_binary()), []
        objects = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        by_image = objects.take(owners.argsort(kind="stable"))
        counts = np.bincount(owners, minlength=len(rows))
        rows.add(name, reading.list_column(counts, by_image), Hint(OBJECTS, **stated))
        return rows


def _texts(texts: Sequence[str | None]) -> pa.Array:
    return pa.array([text and as_utf8(text) for text in texts], pa.string())
