"""The rows of an annotation format: its images, and the boxes around its shapes."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE_ID, SPLITS
from loader_server.problems import Fault, Problem, as_utf8
from loader_server.sources.column_names import listed
from loader_server.sources.paths import clean_path
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rows import (
    STATED_SIZE,
    Hint,
    Request,
    Rows,
    file_column,
    rows_of,
)

Box = Sequence[float]
Size = tuple[float, float]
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
    if any(map(math.isnan, polygon)):
        return (math.nan,) * 4
    xs, ys = polygon[0::2], polygon[1::2]
    return min(xs), min(ys), max(xs), max(ys)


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


def chosen_skeleton(request: Request, path: str, names: list[str], differ: bool) -> str | None:
    """Return the one of these classes whose points are read, or None for all of them."""
    wanted = request.assumed.get("skeleton")
    if wanted in names or wanted == "all" or not (wanted or differ):
        return wanted if wanted in names else None
    cause = f"no skeleton {printable(wanted)}" if wanted else "skeletons with different points"
    raise LoaderError(
        f"{printable(path)} has {cause}. Pass --assume skeleton=NAME for one of "
        f"{listed(names[:9])}, or --assume skeleton=all to pad them all to the longest."
    )


def with_splits(rows: Rows, splits: Sequence[int | None]) -> Rows:
    """Add a column for these places in `SPLITS`, unless no row has one."""
    words = pa.array(SPLITS).take(pa.array(splits, pa.int8()))
    return rows.with_column("split", words, Hint(role="split")) if words.drop_null() else rows


def size_of(width: str | None, height: str | None) -> Size | None:
    try:
        return float(width or 0), float(height or 0)
    except (TypeError, ValueError, OverflowError):
        return None


def with_sizes(rows: Rows, sizes: Sequence[Size | None]) -> Rows:
    column = pa.array(sizes, pa.list_(pa.float64()))
    return rows.with_column(STATED_SIZE, column, Hint(role=STATED_SIZE))


def image_rows(
    file: str, format_name: str, paths: Sequence[str | None], lines: Sequence[int] | None = None
) -> Rows:
    columns, hints = {"image": file_column(paths)}, {"image": Hint(role="image")}
    return rows_of(file, format_name, columns, lines, hints)


class ImageList:
    """The images that one annotation file lists, and their objects."""

    def __init__(self, file: str, format_name: str) -> None:
        self.file, self._format = file, format_name
        self.paths: list[str | None] = []
        self.objects = ObjectColumn()
        self._lines: list[int] = []
        self._sizes: list[Size | None] = []
        self._ids: list[str | None] = []
        self._faults: dict[int, Fault] = {}
        self._dropped: list[Problem] = []

    def add(self, line: int, path: object, fields: Mapping[str, str], image_id: str | None) -> int:
        """Add an image whose `fields` may state its width and height, and return its row."""
        row = len(self.paths)
        if not path:
            self._faults[row] = "bad annotation", "an image needs the name of its file."
        self.paths.append(clean_path(str(path)) if path else None)
        self._lines.append(line)
        self._sizes.append(size_of(fields.get("width"), fields.get("height")))
        self._ids.append(image_id)
        return row

    def drop(self, row: int | None, line: int, cause: str) -> None:
        """Count an object that cannot be parsed."""
        image = "" if row is None else f"{self.paths[row]}: "
        message = f"{image}{cause} Correct it, or remove it."
        self._dropped.append(Problem(self.file, line, "bad annotation", message))

    def finish(self, hint: Hint | None, roots: Sequence[str] = ()) -> Rows:
        """Return the rows. They have a column of objects if there is a hint for it."""
        rows = image_rows(self.file, self._format, self.paths, self._lines)
        if hint:
            rows = rows.with_column(OBJECTS, self.objects.finish(len(rows)), hint)
        if any(self._ids):
            rows = rows.with_column(IMAGE_ID, _id_column(self._ids), Hint(role=IMAGE_ID))
        rows = with_sizes(rows, self._sizes)
        roots = [f"{os.path.dirname(self.file)}/{root}" for root in roots]
        return dataclasses.replace(rows, faults=self._faults, dropped=self._dropped, roots=roots)


def _id_column(ids: Sequence[str | None]) -> pa.Array:
    """Return whole numbers if all ids are written as such, and else texts."""
    texts = pa.array([text and as_utf8(text) for text in ids], pa.string())
    try:
        numbers = texts.cast(pa.int64())
    except pa.ArrowInvalid:
        return texts
    return numbers if numbers.cast(pa.string()).equals(texts) else texts
