"""Tell what YOLO's rows hold behind their class: a box, a pose or a polygon."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.problems import location
from loader_server.sources.assumptions import unsettled
from loader_server.sources.reading import annotated
from loader_server.sources.reading.annotated import MISSING_POINT, Box
from loader_server.sources.samples import LARGEST_FRACTION

_BOX_FORMS = ("cxcywh", "xyxy", "xywh")


class LabelRow(NamedTuple):
    """One line of the label file of an image. `numbers` are those behind the class."""

    image: int
    file: str
    line: int
    label: str
    numbers: tuple[float, ...]


@dataclass(frozen=True)
class RowForm:
    """A row of more than four numbers is a box with so many points, or else a polygon."""

    point_count: int = 0
    point_size: int = 3

    def shape_of(self, numbers: Sequence[float], box_form: str) -> tuple[Box, list[float]] | None:
        """Return a row's box and points, or None if it has another count of numbers."""
        if len(numbers) == 4 + self.point_count * self.point_size or len(numbers) == 4:
            box = annotated.corners_of(numbers[:4], box_form)
            return box, [value for pair in _points(numbers, self.point_size) for value in pair]
        is_polygon = not self.point_count and len(numbers) % 2 == 0
        return (annotated.box_around(numbers), []) if is_polygon else None


def parse(line: str) -> tuple[str, tuple[float, ...]] | None:
    """Return a line's class and numbers, or None unless it has at least four."""
    cells = line.split()
    if re.search('[,;"]', line):
        spaced = re.findall(r'[^\s;",]+(?:,[^\s;",]+)*', line)
        cells = [x.replace(",", ".") for x in spaced] if len(spaced) > 4 else line.split(",")
        cells = [cell.strip('" ') for cell in cells if cell]
    try:
        numbers = tuple(map(float, cells[1:]))
        # NumPy writes the class 1 as 1.000e+00.
        is_float = cells[0][0].isdigit() and "." in cells[0] and float(cells[0]).is_integer()
    except (ValueError, IndexError):
        return None
    label = str(int(float(cells[0]))) if is_float else cells[0]
    return (label, numbers) if len(numbers) >= 4 else None


def _points(numbers: Sequence[float], size: int) -> list[tuple[float, float]]:
    points = (numbers[start : start + size] for start in range(4, len(numbers), size))
    return [(x, y) if max(flag or (x, y)) > 0 else MISSING_POINT for x, y, *flag in points]


def has_visibilities(numbers: Sequence[float]) -> bool:
    return len(numbers) % 3 == 1 and set(numbers[6::3]) <= {0, 1, 2}


def _holds_points(numbers: Sequence[float]) -> bool:
    """Return whether these could be a box in the image, and x y pairs in that box."""
    x, y, width, height = numbers[:4]
    is_inside = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) < 0.55
    return is_inside and not any(
        abs(point[0] - x) > 0.6 * width or abs(point[1] - y) > 0.6 * height
        for point in _points(numbers, 2)
    )


def _are_polygons(rows: Sequence[LabelRow], has_yaml: bool) -> bool:
    """Return whether Ultralytics' rule for polygons cannot misread a pose in these long rows."""
    lengths = {len(row.numbers) for row in rows}
    if lengths == {6} or any(length % 2 for length in lengths):
        return False
    if any(max(row.numbers) > LARGEST_FRACTION or min(row.numbers) <= -1 for row in rows):
        return False
    could_be_poses = (_holds_points(row.numbers[:6]) for row in rows)
    # Poses all have one length, and so have the four corners of Ultralytics' oriented boxes.
    if len(lengths) > 1 or has_yaml and lengths == {8}:
        return not all(could_be_poses)
    return not any(could_be_poses)


def form_of(
    rows: Sequence[LabelRow],
    kpt_shape: tuple[int, int] | None,
    has_yaml: bool,
    assumed: Mapping[str, str],
) -> RowForm:
    """Return the form that a flag or a convention gives these rows, or refuse them."""
    kind, long = assumed.get("yolo"), [row for row in rows if len(row.numbers) > 4]
    if kind in ("box", "polygon") or not (long or kpt_shape):
        return RowForm()
    extras = {len(row.numbers) - 4 for row in long}
    if kpt_shape and (not long or kpt_shape[0] * kpt_shape[1] in extras):
        return RowForm(*kpt_shape)
    if not kpt_shape and len(extras) == 1:
        extra, size = min(extras), _point_size(long, kind == "pose", assumed)
        if size and extra % size == 0:
            return RowForm(extra // size, size)
    if not kpt_shape and not kind and _are_polygons(long, has_yaml):
        return RowForm()
    row = max(long, key=lambda row: len(row.numbers) % 2)  # No polygon has an odd count.
    raise LoaderError(
        f"{location(row.file, row.line)}: the row has {len(row.numbers)} numbers "
        "behind its class, and no kpt_shape in a data.yaml says what follows the first four. "
        "Pass --assume yolo=pose, or --assume yolo=polygon, or --assume yolo=box to read those "
        "four alone. A pose may need --assume points=xy or xyv, and a score or an id at the end "
        "needs --assume trailing=1 or 2."
    )


def box_form_of(rows: Sequence[LabelRow], assumed: Mapping[str, str]) -> str:
    """Return YOLO's own form, unless many boxes overhang in it, and all would fit in another."""
    numbers = np.reshape([row.numbers for row in rows if len(row.numbers) == 4], (-1, 4))
    if "box" in assumed or not len(numbers):
        return assumed.get("box", "cxcywh")
    where, are_fractions = (
        location(rows[0].file, rows[0].line),
        abs(numbers).max() <= LARGEST_FRACTION,
    )
    if not are_fractions and (numbers[:, :2] < numbers[:, 2:]).all():
        raise unsettled(f"{where}: each box could be two corners", "box", *_BOX_FORMS)
    if len(numbers) < 2 or not are_fractions:
        return "cxcywh"
    corners = (np.array(annotated.corners_of(list(numbers.T), form)) for form in _BOX_FORMS)
    own, *others = (((abs(x - 0.5) < 0.52).all(0) & (x[:2] < x[2:]).all(0)).mean() for x in corners)
    if own < 0.75 and max(others) == 1:
        doubt = "as a centre and a size, many boxes reach past their images"
        raise unsettled(f"{where}: {doubt}", "box", *_BOX_FORMS)
    return "cxcywh"


def _point_size(rows: Sequence[LabelRow], is_pose: bool, assumed: Mapping[str, str]) -> int | None:
    """Return how many numbers a point has in rows of one length, or None if nothing tells."""
    extra = len(rows[0].numbers) - 4
    if is_pose and "points" in assumed:
        return len(assumed["points"])
    # No polygon has an odd count of numbers, or a 2 among them.
    if all(has_visibilities(row.numbers) for row in rows):
        is_sure = extra % 2 or any(2 in row.numbers[6::3] for row in rows)
        return 3 if is_pose or is_sure else None
    if not is_pose:
        return None
    if extra % 6:
        return 3 if extra % 2 else 2
    return 2 if all(_holds_points(row.numbers) for row in rows) else None
