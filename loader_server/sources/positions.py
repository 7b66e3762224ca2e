"""What the numbers of points and boxes mean: their order, their unit, and which are missing."""

import math
from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES
from loader_server.sources.assumptions import Assumptions, confirm_or
from loader_server.sources.roles.coordinates import HRNET
from loader_server.sources.table import Table, location

# Fractions may lie a little outside their image.
_LOWEST, _HIGHEST = -0.25, 1.5


def are_triples(values: np.ndarray) -> bool:
    """Whether every third number of the rows is a visibility or a score, unlike the others."""
    if not values.size or values.shape[1] % 3:
        return False
    triples = np.nan_to_num(values).reshape(-1, 3)
    places, thirds = triples[:, :2], triples[:, 2]
    if np.isin(thirds, (-1, 0, 1, 2)).all():
        return not np.isin(places, (-1, 0, 1, 2)).all()
    return bool(((thirds >= 0) & (thirds <= 1)).all() and np.median(places[places > 0]) > 2)


def unnamed_points(
    values: np.ndarray, assumed: Assumptions, where: str, is_told: bool
) -> np.ndarray:
    """Rows of x y, or of x y v, as [N, K, 2] with NaN for missing points, or else as they are.

    `is_told` says that a flag has called them pairs.
    """
    count, form = values.shape[1], assumed.get("points")
    if form is None and not (is_told and count % 2 == 0) and are_triples(values):
        doubt = f"{where}: every third number is read as a point's visibility, where 0 is missing."
        form = "xyv" if count % 2 else assumed.settle("points", "xyv", doubt)
    size = len(form or "xy")
    if count % size:
        return values
    points = values.reshape(len(values), count // size, size)
    return np.where(points[..., 2:] > 0, points[..., :2], np.nan) if size == 3 else points


def is_missing(points: np.ndarray) -> np.ndarray:
    """For each point, whether it is empty, -1 -1, or the like of -999 -999."""
    x, y = points[..., 0], points[..., 1]
    return np.isnan(x) & np.isnan(y) | (x == y) & ((x == -1) | (x <= -99) & (x > -1e30))


def missing_as_nan(points: np.ndarray) -> np.ndarray:
    return np.where(is_missing(points)[..., None], np.nan, points)


def settle_zeros(table: Table) -> None:
    """Many tools write 0 0 for a point that they don't have."""
    points, labelled = table.columns["landmarks"], table.columns["labelled"]
    zeros = labelled & ~points.any(axis=2)
    if zeros.any():
        row = int(zeros.any(axis=1).argmax())
        doubt = (
            f"{location(table.file, int(table.lines[row]))}: {printable(table.paths[row])} has a "
            f"point at 0, 0. All such points ({zeros.sum()}) are read as missing."
        )
        if table.assumed.settle("zeros", "missing", doubt) == "missing":
            labelled &= ~zeros


def are_fractions(values: np.ndarray) -> bool:
    known = values[np.isfinite(values)]
    inside = (known >= _LOWEST) & (known <= _HIGHEST)
    return bool(known.size and inside.mean() > 0.95 and (known % 1 > 0).any())


def box_form(
    values: np.ndarray, named: str, is_sure: bool, assumed: Assumptions, where: str
) -> str:
    """`named` is what the columns' names say, or corners. The numbers may speak against it."""
    if named == HRNET:
        return named
    x, y, third, fourth = values[np.isfinite(values).all(axis=1)].T
    inverted = ((third < x) | (fourth < y)).sum() if named == "xyxy" else 0
    guess = "xywh" if inverted > len(x) / 4 else named
    if guess == "xywh" and not (is_sure and named == guess) and are_fractions(values):
        overhangs = ((x + third > 1.01) | (y + fourth > 1.01)).any()
        fits_centred = ((third <= 2.02 * x) & (fourth <= 2.02 * y)).all()
        guess = "cxcywh" if overhangs and fits_centred else guess
    elif is_sure and not inverted:
        return assumed.get("box") or named
    means = {"xyxy": "two corners", "xywh": "a corner and a size", "cxcywh": "a centre and a size"}
    doubt = f"{where}: the box is read as {means[guess]}."
    if inverted and guess == named:
        doubt += f" In {inverted} of {len(x)} rows the second lies before the first."
    return assumed.settle("box", guess, doubt)


def corners(values: np.ndarray, form: str) -> np.ndarray:
    if form == HRNET:
        reach = values[:, :1] * 100
        return np.hstack([values[:, 1:] - reach, values[:, 1:] + reach])
    first, second = values[:, :2], values[:, 2:]
    if form == "cxcywh":
        first = first - second / 2
    if form == "yxyx":
        first, second = first[:, ::-1], second[:, ::-1]
    return np.hstack([first, first + second if form.endswith("wh") else second])


def upright(box: Sequence[float], degrees: float) -> tuple[float, ...]:
    """The corners around a box that is turned about its centre, as CVAT's may be."""
    if not degrees:
        return tuple(box)
    first, second = np.reshape(box, (2, 2))
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    centre, reach = (first + second) / 2, (second - first) @ [[cos, sin], [sin, cos]] / 2
    return (*(centre - reach), *(centre + reach))


def coordinates_of(table: Table) -> dict[str, np.ndarray]:
    """Its arrays of x and y by batch key, to be changed in place."""
    keys: list[str] = [key for key in ("landmarks", "box") if key in table.columns]
    found = {key: table.columns[key] for key in keys}
    if table.boxes is not None:
        found |= {BOXES: table.boxes.records["box"], BOX_LANDMARKS: table.boxes.records["points"]}
    return found


def settle_units(table: Table) -> None:
    """Note which fields are fractions of their images' sizes."""
    arrays = coordinates_of(table)
    # A missing point is 0, 0.
    small = [key for key, values in arrays.items() if are_fractions(values[values.any(axis=-1)])]
    unit = table.assumed.all().get("coordinates")
    if not unit and (unknown := [key for key in small if key not in table.fractions]):
        doubt = (
            f"{printable(table.file)}: the {' and the '.join(unknown)} would lie within one pixel, "
            "so the numbers are read as fractions of the image's width and height."
        )
        unit = table.assumed.settle("coordinates", "fractions", doubt, "pixels")
    if unit == "pixels":
        table.fractions = []
    elif unit == "percent":
        table.fractions = table.fractions or list(arrays)
        for key in arrays.keys() & table.fractions:
            arrays[key] /= np.float32(100)
    elif unit:
        table.fractions = [*table.fractions, *small] or _all_as_fractions(table, list(arrays))


def _all_as_fractions(table: Table, keys: list[str]) -> list[str]:
    """Though none looks so."""
    if keys and "coordinates" in table.assumed.inherited:
        table.notes.append(
            f"{printable(table.file)}: its coordinates look like pixels, and are read as "
            "fractions, as those of --like are. "
            + confirm_or("--assume coordinates=fractions", "--assume coordinates=pixels")
        )
    return keys
