"""Lists whose rows hold a path and numbers without names, told apart by count and by shape."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.sources import shapes, text
from loader_server.sources.collector import Collector, Labels
from loader_server.sources.listing import IMAGE_END, Listing, clean_path, split_path, unquoted
from loader_server.sources.table import Table, location

_FLAGS = ["pose", "expression", "illumination", "make-up", "occlusion", "blur"]
_LEADING_NUMBERS = re.compile(r"""(?:"?[-+]?(?:[\d.,]++(?:[eE][-+]?\d+)?|nan|inf)"?[\s,;]++)++""")


def split_path_last(row: str) -> tuple[str, str]:
    row = row.rstrip(",; \t")
    if row.count(",") > 8 and ";" not in row and "\t" not in row:
        row = row.replace(",", ", ", row.count(",", 0, _first_letter(row)))
    numbers = _LEADING_NUMBERS.match(row)
    end = numbers.end() if numbers else 0
    return clean_path(unquoted(row[end:])), row[:end]


def _first_letter(row: str) -> int:
    letter = re.search(r"[^\d.,eE+\-\s\"]", row)
    return letter.start() if letter else len(row)


def _read(
    listing: Listing,
    name: str,
    interpret: Callable[[list[float]], Labels | None],
    wanted: str,
    split: Callable[[str], tuple[str, str]] = split_path,
) -> Table:
    found = Collector(listing.file, name)
    for line, row in listing.rows:
        path, rest = split(row)
        try:
            values = text.numbers(rest)
        except ValueError as cell:
            found.skip(line, "not a number", f"{path}: '{cell}' is not a number. Correct it.")
            continue
        if labels := interpret(values):
            found.add(line, path, labels)
        else:
            message = f"{path} has {len(values)} numbers, and {name} needs {wanted}."
            found.skip(line, "wrong number of points", message)
    return found.finish()


def read_points(listing: Listing) -> Table:
    def interpret(values: list[float]) -> Labels | None:
        return {"landmarks": values} if values and len(values) % 2 == 0 else None

    return _read(listing, "points", interpret, "an x and a y for each point")


def read_unnamed(listing: Listing, key: str) -> Table:
    return _read(listing, "csv", lambda values: {key: values} if values else None, "some")


def read_wflw(listing: Listing) -> Table:
    def interpret(values: list[float]) -> Labels | None:
        if len(values) in (206, 146):
            return {"landmarks": values[:-10], "box": values[-10:-6], "attributes": values[-6:]}
        return {"landmarks": values} if len(values) in (196, 136) else None

    table = _read(
        listing, "wflw", interpret, "196 or 136, with or without 10 more", split_path_last
    )
    if "attributes" in table.columns:
        table.names["attributes"] = _FLAGS
    return table


def read_pfld(listing: Listing) -> Table:
    def interpret(values: list[float]) -> Labels | None:
        if len(values) < 11 or len(values) % 2 == 0:
            return None
        return {"landmarks": values[:-9], "attributes": values[-9:-3], "values": values[-3:]}

    table = _read(listing, "pfld", interpret, "the points, 6 flags and 3 angles")
    table.names.update(attributes=_FLAGS, values=["pitch", "yaw", "roll"])
    table.fractions = True
    return table


def read_mtfl(listing: Listing) -> Table:
    def interpret(values: list[float]) -> Labels | None:
        if len(values) not in (10, 14):
            return None
        points = [values[axis + point] - 1 for point in range(5) for axis in (0, 5)]
        return {"landmarks": points} | ({"attributes": values[10:]} if values[10:] else {})

    table = _read(listing, "mtfl", interpret, "five x, five y and 4 attributes")
    if "attributes" in table.columns:
        table.names["attributes"] = ["gender", "smile", "glasses", "pose"]
    return table


def read_cuhk(listing: Listing) -> Table:
    def interpret(values: list[float]) -> Labels | None:
        if len(values) != 14:
            return None
        left, right, top, bottom = values[:4]
        return {"box": [left, top, right, bottom], "landmarks": values[4:]}

    return _read(listing, "cuhk", interpret, "a box and 5 points")


def is_retinaface(listing: Listing) -> bool:
    faces = sum(not IMAGE_END.search(row) for _, row in listing.probe())
    named = any(line.lstrip()[:1] == "#" and IMAGE_END.search(line) for line in listing.lines[:200])
    return named and faces > len(listing.probe()) / 2


def read_retinaface(listing: Listing) -> Table:
    found = Collector(listing.file, "retinaface")
    faces: list[tuple[int, str, list[float]]] = []
    path = ""
    for line, row in enumerate(map(str.strip, listing.lines), 1):
        if row.startswith("#"):
            if IMAGE_END.search(row):
                path = split_path(row.lstrip("# \t,;"), last=True)[0]
            continue
        cells = text.cells(row)
        if path and len(cells) in (4, 19, 20) and all(map(text.is_number, cells)):
            faces.append((line, path, text.numbers(row)))
        elif cells and (path or text.is_number(cells[0])):
            message = "a face needs a line '# path' above it, and 4 or 20 numbers."
            found.skip(line, "wrong number of fields", message)
    has_points = any(len(values) > 4 for *_, values in faces)
    for line, path, values in faces:
        x, y, width, height = values[:4]
        labels = {"box": [x, y, x + width, y + height]}
        if has_points:
            triples = np.reshape(values[4:19] or [-1.0] * 15, (5, 3))
            labels["landmarks"] = triples[:, :2].ravel().tolist()
            labels["labelled"] = (~(triples[:, :2] == -1).all(axis=1)).tolist()
        found.add(line, path, labels)
    return found.finish()


def detect(listing: Listing) -> str:
    """The format of rows of a path and several numbers, or `attributes` or `values`."""
    probe = [(line, split_path(row)[1]) for line, row in listing.probe()]
    where = location(listing.file, probe[0][0])
    if sum(text.commas_are_unclear(rest) for _, rest in probe) > len(probe) / 2:
        raise LoaderError(
            f"{where}: the commas could be decimal marks, or stand between x and y. If they stand "
            "between, pass --format points. Otherwise save the file with semicolons or points."
        )
    rows = [text.cells(rest) for _, rest in probe]
    count = Counter(map(len, rows)).most_common(1)[0][0]
    usable = [row for row in rows if len(row) == count and all(map(text.is_number, row))]
    values = np.array([[float(cell) for cell in row] for row in usable]).reshape(-1, count)
    values = values[(np.abs(values) < 1e30).all(axis=1)]
    if not len(values):
        return "points"
    if np.isin(values, (-1, 1)).all() or np.isin(values, (0, 1)).all():
        return "attributes"
    if count == 1:
        return "values"
    if count % 2 and count > 11 and np.isin(values[:, -9:-3], (0, 1)).all():
        return "pfld"
    if count == 14 and np.isin(values[:, 10:], range(6)).all() and _is_face(values[:, :10], True):
        return "mtfl"
    if count == 14 and _is_face(values[:, 4:], False) and _is_box_around(values):
        return "cuhk"
    if count % 2 or count == 4:
        raise LoaderError(
            f"{where}: {count} numbers follow the path, and could be several things. Add a header "
            "row that names them (label, x1, y1, xmin, ...), give their roles by number, as in "
            "--column 2-5=box, or pass --format points if they are x y pairs."
        )
    if _reads_better_by_axis(values):
        raise LoaderError(
            f"{where}: these look like all x and then all y. Pass --format mtfl for five such "
            "points that count from 1, add a header row (x1, x2, ..., y1, y2, ...), or pass "
            "--format points if they are x y pairs."
        )
    return "points"


def _as_points(values: np.ndarray, by_axis: bool) -> np.ndarray:
    if by_axis:
        return values.reshape(len(values), 2, -1).transpose(0, 2, 1)
    return values.reshape(len(values), -1, 2)


def _is_face(values: np.ndarray, by_axis: bool) -> bool:
    return shapes.face_misfit(_as_points(values, by_axis)) < 0.4


def _is_box_around(values: np.ndarray) -> bool:
    x, y = values[:, 8], values[:, 9]
    inside = (values[:, 0] < x) & (x < values[:, 1]) & (values[:, 2] < y) & (y < values[:, 3])
    return bool(inside.mean() > 0.9)


def _reads_better_by_axis(values: np.ndarray) -> bool:
    if values.shape[1] == 10 and _is_face(values, True) != _is_face(values, False):
        return _is_face(values, True)
    paired, by_axis = (
        np.ptp(_as_points(values, way), axis=1).prod(axis=1).mean() for way in (False, True)
    )
    return bool(by_axis < 0.5 * paired)
