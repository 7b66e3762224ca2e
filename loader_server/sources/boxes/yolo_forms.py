"""What the numbers of YOLO's rows are: a box, a pose or a polygon, and what trails them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import gather
from loader_server.sources.table import location, spread

# Fractions may lie a little outside their image.
LARGEST_FRACTION = 1.5
_PROBE = 2000
# So many polygons hardly all look like boxes by chance.
_MANY = 5


class Row(NamedTuple):
    """`numbers` are those behind the class, `name`."""

    image: int
    file: str
    line: int
    name: str
    numbers: list[float]

    @property
    def where(self) -> str:
        return location(self.file, self.line)


@dataclass(frozen=True)
class Form:
    """A box, with so many points of `size` numbers; or else a polygon.

    The last `trailing` numbers are not read, and with `is_box` only the first four are.
    """

    points: int = 0
    size: int = 3
    is_box: bool = False
    trailing: int = 0

    def read(self, numbers: list[float]) -> list[float]:
        return numbers[: 4 if self.is_box else max(4, len(numbers) - self.trailing)]


def form_of(rows: list[Row], shape: tuple[int, int] | None, assumed: Assumptions) -> Form:
    """`shape` is the count and the size of the points, if that is known."""
    told = assumed.get("yolo")
    if told == "box":
        return Form(is_box=True)
    longer = [row for row in rows if len(row.numbers) > 4]
    probe = [longer[at] for at in spread(len(longer), _PROBE)]
    if not told and not shape and (row := _box_with_more(probe)):
        _doubt_box(row, assumed)
        return Form(is_box=True)
    long = [row for row in probe if len(row.numbers) > 5]
    # A tool ends all its rows alike, so among plain boxes an odd row is only a bad one.
    are_plain = len(rows) - len(longer) >= sum(len(row.numbers) > 5 for row in longer)
    trailing = _settle_trailing([] if are_plain else long, shape, assumed)
    return Form(*(shape or _shape_of(long, trailing, assumed)), trailing=trailing)


def _doubt_box(row: Row, assumed: Assumptions) -> None:
    doubt = f"{row.where}: what follows the box is not read: a score, an angle or an outline."
    if len(row.numbers) == 6:
        assumed.settle("yolo", "box", f"{doubt} The row may be a triangle.", "polygon")
    else:
        assumed.settle("yolo", "box", doubt, "polygon, once you have written only its corners")


def _shape_of(long: list[Row], trailing: int, assumed: Assumptions) -> tuple[int, int]:
    """The count and the size of the points. Rows of many lengths are polygons, and have none."""
    told, usual = assumed.get("yolo"), _usual(long)
    if told == "polygon" or not long or len(usual) <= len(long) / 2 and not told:
        return 0, 3
    values = np.array([row.numbers[: len(row.numbers) - trailing] for row in usual])
    return _points_of(values, usual[0].where, assumed)


def _usual(rows: Sequence[Row]) -> list[Row]:
    """Those of the most common length."""
    width = np.bincount([len(row.numbers) for row in rows] or [0]).argmax()
    return [row for row in rows if len(row.numbers) == width]


def _box_with_more(longer: list[Row]) -> Row | None:
    """One of these rows, if most are a box and then neither points nor a polygon's rest."""
    fives, sixes = ([row for row in longer if len(row.numbers) == n] for n in (5, 6))
    if len(sixes) > len(longer) / 2:
        values = np.array([row.numbers for row in sixes])
        is_outside = values[:, :4].max() <= LARGEST_FRACTION and abs(values[:, 4] - 0.5).max() > 1
        is_triangle = not is_outside and (len(sixes) < _MANY or not _fit_their_images(values))
        is_point = _lie_in_their_boxes(values, 2)
        return sixes[0] if (values[:, 5] % 1 == 0).all() or not (is_triangle or is_point) else None
    # In rows of one length, a box around its points is a pose.
    outlined = list(filter(_is_outlined, longer)) if len(_usual(longer)) < 0.9 * len(longer) else []
    return next((own[0] for own in (fives, outlined) if len(own) > len(longer) / 2), None)


def _is_outlined(row: Row) -> bool:
    """Whether a polygon follows that has this box."""
    if len(row.numbers) < 10 or len(row.numbers) % 2:
        return False
    box = gather.corners_of(row.numbers[:4], "cxcywh")
    return bool(np.allclose(box, gather.around(row.numbers[4:]), atol=0.02))


def _settle_trailing(long: list[Row], shape: tuple[int, int] | None, assumed: Assumptions) -> int:
    """Predictions end in a score, a track's id or both."""
    if not long or not (guess := _trailing(long, shape)):
        return int(assumed.get("trailing") or 0)
    what = "last number is" if guess == 1 else "last two numbers are"
    doubt = f"{long[0].where}: a row's {what} not read, as a score or an id stands there."
    return int(assumed.settle("trailing", str(guess), doubt))


def _trailing(long: list[Row], shape: tuple[int, int] | None) -> int:
    values = np.array([row.numbers for row in _usual(long)])
    if shape:
        surplus = values.shape[1] - 4 - shape[0] * shape[1]
        return surplus if surplus in (1, 2) else 0
    ends = np.array([row.numbers[-1] for row in long])
    has_ids = (ends % 1 == 0).all() and ends.max() > LARGEST_FRACTION >= values[:, :4].max()
    if len(values) > len(long) / 2:
        # No visibility is above 2.
        for count in (1, 2) if has_ids and ends.max() > 2 else (0, 1, 2):
            if _is_pose(values[:, : values.shape[1] - count], 3 if count else 1):
                return count
    is_odd = np.mean([len(row.numbers) % 2 for row in long]) > 0.5
    return 1 if is_odd else 2 * int(has_ids)


def _is_pose(values: np.ndarray, fewest: int) -> bool:
    """Without visibilities, it takes `fewest` points to tell."""
    count, flags = values.shape[1] - 4, values[:, 6::3]
    are_flags = count % 3 == 0 and np.isin(flags, (0, 1, 2)).all()
    if are_flags and ((flags == 2).any() or fewest == 1 and count % 2):
        return True
    return any(count >= fewest * size and _lie_in_their_boxes(values, size) for size in (2, 3))


def _points_of(values: np.ndarray, where: str, assumed: Assumptions) -> tuple[int, int]:
    """Their count and size, in rows of one length. A polygon has an even count, and no 2."""
    count, flags = values.shape[1] - 4, values[:, 6::3]
    has_scores = _lie_in_their_boxes(values, 3) and not _lie_in_their_boxes(values, 2)
    has_flags = count % 3 == 0 and (count % 2 or np.isin(flags, (0, 1, 2)).all() or has_scores)
    size = 3 if has_flags and assumed.get("points") != "xy" else 2
    if size == 3 and (count % 2 or (flags == 2).any()) or assumed.get("yolo") and not count % size:
        return count // size, size
    if not _lie_in_their_boxes(values, size):
        return 0, size
    doubt = f"{where}: the row is read as a box and {count // size} points, and may be a polygon."
    assumed.settle("yolo", "pose", doubt, "polygon")
    return count // size, size


def _fit_their_images(values: np.ndarray) -> bool:
    """Whether the first four numbers of nearly all rows do, as a centre and a size."""
    reach = np.abs(values[:, :2] - 0.5) + values[:, 2:4] / 2
    return bool((reach < 0.55).all(axis=1).mean() > 0.9)


def _lie_in_their_boxes(values: np.ndarray, size: int) -> bool:
    """Whether the numbers behind the first four are points in that box, or missing ones."""
    if values.shape[1] <= 4 or (values.shape[1] - 4) % size:
        return False
    points = values[:, 4:].reshape(len(values), -1, size)[..., :2]
    points = np.concatenate([values[:, None, 2:4], points], axis=1)
    is_within = (np.abs(points - values[:, None, :2]) <= values[:, None, 2:4] * 0.6).all(axis=2)
    # A small polygon lies in the "box" of its first two corners, but then the second does too.
    may_be_box = is_within[:, 0].mean() < 0.5 or _fit_their_images(values)
    return may_be_box and bool((is_within | (points <= 0).all(axis=2))[:, 1:].mean() > 0.9)
