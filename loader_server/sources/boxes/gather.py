"""Gather images and their boxes. A bad box is dropped and counted, and its image stays."""

import array
import functools
import math
from collections.abc import Sequence

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.objects import BoxList, record_type
from loader_server.sources.rows import notation
from loader_server.sources.table import Problem, Table, as_utf8, location


@functools.cache
def _with_origin(points: int) -> np.dtype:
    """`file` is a place in `Table.names[FILES]`."""
    own = record_type(points)
    return np.dtype(
        [*((name, own[name]) for name in own.names or ()), ("file", "i4"), ("line", "i8")]
    )


# Until they are numbered, a box's label is a place in the table's names under this key.
WRITTEN = "classes of boxes, as written"
FILES = "files of boxes"


def check_count(where: str, name: str, count: int) -> None:
    if count > limits.BOXES:
        raise LoaderError(
            f"{where}: {printable(name)} has {count} boxes, past the limit of {limits.BOXES} an "
            "image. Cut it into tiles, or remove some."
        )


def _fault(box: Sequence[float]) -> tuple[str, str] | None:
    if not all(abs(value) < 1e30 for value in box):
        return "box not finite", "has a number that is not finite"
    left, top, right, bottom = box
    if right < left or bottom < top:
        return "inverted box", "ends before it starts"
    return ("empty box", "has no area") if right == left or bottom == top else None


@functools.lru_cache(1 << 12)
def _plain_class(name: str) -> str:
    """Programs write the class 1 as `1.0` too."""
    number = notation.whole(name) if "." in name else None
    return name if number is None else str(number)


class Images:
    """The images of an annotation file, to which its reader then adds objects in any order."""

    def __init__(self, file: str, format_name: str) -> None:
        self.file, self.format = file, format_name
        self.paths: list[str] = []
        self.lines: list[int] = []
        self.sizes: list[tuple[float, float]] = []
        self.ids: list[object] = []
        self.problems: list[Problem] = []

    def add_image(
        self, line: int, path: str, size: tuple[float, float] = (0, 0), image_id: object = None
    ) -> int:
        """Returns its number. `size` is the width and height that the labels state."""
        self.paths.append(path)
        self.lines.append(line)
        self.sizes.append(size)
        self.ids.append(image_id)
        return len(self.paths) - 1

    def skip(self, line: int, cause: str, message: str) -> None:
        self.problems.append(Problem(self.file, line, cause, message))

    def bad_object(
        self, image: int | None, line: int, cause: str, why: str, file: str = ""
    ) -> Problem:
        whose = "" if image is None else f"{self.paths[image]}: "
        return Problem(file or self.file, line, cause, f"{whose}{why} Correct it, or remove it.")


class Gatherer(Images):
    """A sample for each image. Boxes are corners on pixel edges, or fractions."""

    def __init__(self, file: str, format_name: str) -> None:
        super().__init__(file, format_name)
        self._dropped: list[Problem] = []
        self._classes: dict[str, int] = {}
        self._files: dict[str, int] = {}
        # For each box: its image, class, crowd flag, file and line; its corners; its points.
        self._wholes, self._corners = array.array("q"), array.array("d")
        self._points: dict[int, np.ndarray] = {}

    def add(
        self,
        image: int,
        line: int,
        box: Sequence[float] | None,
        name: str = "0",
        is_crowd: bool = False,
        points: np.ndarray | None = None,
        file: str = "",
        called: str = "",
    ) -> None:
        """`points` are K x 2, with NaN for a missing one. `file` is its own, if it has one.

        Without a box it gets that of its points. Raises ValueError if it has none either.
        """
        box = around_points(points) if box is None else box
        if fault := _fault(box):
            subject = f"the box of {called}" if called else "a box"
            corners = ", ".join(f"{value:g}" for value in box)
            self.drop(image, line, fault[0], f"{subject} {fault[1]} ({corners}).", file)
            return
        if points is not None:
            self._points[len(self._corners) // 4] = points
        label = self._classes.setdefault(_plain_class(name), len(self._classes))
        origin = self._files.setdefault(file or self.file, len(self._files))
        self._wholes.extend((image, label, is_crowd, origin, line))
        self._corners.extend(box)

    def drop(self, image: int | None, line: int, cause: str, why: str, file: str = "") -> None:
        self._dropped.append(self.bad_object(image, line, cause, why, file))

    def finish(self, num_points: int = 0) -> Table:
        """A box with fewer points has the others missing."""
        owners, *wholes = np.reshape(self._wholes, (-1, 5)).astype(np.int64).T
        counts = np.bincount(owners, minlength=len(self.paths))
        if len(owners):
            most = int(counts.argmax())
            check_count(location(self.file, self.lines[most]), self.paths[most], int(counts[most]))
        num_points = max([num_points, *map(len, self._points.values())])
        records = np.zeros(len(owners), _with_origin(num_points))
        records["box"] = np.reshape(self._corners, (-1, 4))
        records["label"], records["crowd"], records["file"], records["line"] = wholes
        for at, points in self._points.items():
            known = (np.abs(points) < 1e30).all(axis=1)
            records["labelled"][at, : len(points)] = known
            records["points"][at, : len(points)] = np.where(known[:, None], points, 0)
        table = Table(self.file, self.format, np.array(self.lines, np.int64), self.paths)
        table.boxes = BoxList(records[owners.argsort(kind="stable")], counts)
        table.problems, table.dropped, table.image_ids = self.problems, self._dropped, self.ids
        table.stated_sizes = (
            np.nan_to_num(np.reshape(self.sizes, (-1, 2))).clip(0, 2**31).astype(np.int64)
        )
        # Beside boxes that have a class, one without is dropped when they are numbered.
        written = ["0"] if list(self._classes) == [""] else list(map(as_utf8, self._classes))
        table.names = {WRITTEN: written, FILES: list(self._files)}
        return table


def place_of(table: Table, box: int) -> tuple[str, int]:
    """The file and the line of a box, by its number among all of the table's."""
    assert table.boxes is not None
    record = table.boxes.records[box]
    return table.names[FILES][record["file"]], int(record["line"])


def drop(table: Table, is_dropped: np.ndarray, cause: str, whys: Sequence[str]) -> None:
    """`whys` has a sentence for each of these boxes."""
    assert table.boxes is not None
    owners = table.boxes.owners
    for box, why in zip(np.flatnonzero(is_dropped).tolist(), whys, strict=True):
        table.dropped.append(
            Problem(*place_of(table, box), cause, f"{table.paths[owners[box]]}: {why}")
        )
    table.boxes = table.boxes.keeping(~is_dropped)


def without_points(boxes: BoxList, count: int) -> BoxList:
    """With so many missing ones in the place of their own."""
    records = np.zeros(len(boxes.records), _with_origin(count))
    for name in ("box", "label", "crowd", "file", "line"):
        records[name] = boxes.records[name]
    return BoxList(records, boxes.counts)


def corners_of(numbers: Sequence[float], form: str) -> tuple[float, ...]:
    """`positions.corners` for one box."""
    x, y, third, fourth = numbers
    if form == "cxcywh":
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    if form == "xywh":
        return x, y, x + third, y + fourth
    return (y, x, fourth, third) if form == "yxyx" else (x, y, third, fourth)


def known_points(points: np.ndarray | None) -> np.ndarray:
    return np.empty((0, 2)) if points is None else points[~np.isnan(points).all(axis=1)]


def around_points(points: np.ndarray | None) -> tuple[float, ...]:
    """A pixel reaches one past its point, and a fraction does not."""
    left, top, right, bottom = around(known_points(points).ravel().tolist())
    reach = float(max(right, bottom) > 1)
    return left, top, right + reach, bottom + reach


def around(points: Sequence[float]) -> tuple[float, ...]:
    """The box of a polygon's x y numbers."""
    if any(map(math.isnan, points)):
        return (math.nan,) * 4
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)
