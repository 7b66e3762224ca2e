"""Lists with a header row, read by the names of their columns: `csv` and `celeba`."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import text
from loader_server.sources.listing import (
    IMAGE_END,
    Listing,
    clean_path,
    delimiter_of,
    split_fields,
    split_path,
)
from loader_server.sources.table import Collector, Table, location

_PATH = re.compile(r"((image|img|file|photo)s?_?(name|path|id|file)?|path|name|id)?")
_CLASS = re.compile(r"(label|class|category|target|identity)(_?(id|name|index))?")
_SPLIT = re.compile(r"partition|split|subset|set")
_COORDINATE = re.compile(r"([xy])_?(\d+)|(.*?(?:_|\d))([xy])|([xy])(?:_(.+))?")
_VISIBILITY = re.compile(r"(?:v|vis|visibility)_?(\d+)|(.*?(?:_|\d))(?:v|vis|visibility)")
_BOXES = (
    ("x1", "y1", "width", "height"),
    ("x", "y", "w", "h"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
    ("left", "top", "right", "bottom"),
    ("boxx1", "boxy1", "boxx2", "boxy2"),
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"),
    ("scale", "centerw", "centerh"),
)
_SPLITS = {"0": 0, "train": 0, "training": 0, "1": 1, "val": 1, "valid": 1, "validation": 1}
_SPLITS |= {"2": 2, "test": 2, "testing": 2}
_MISSING = ("", "na", "n/a", "null", "none")


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    counted: bool


@dataclass
class _Roles:
    """Column numbers by what the columns hold."""

    path: int
    second: int | None = None
    label: int | None = None
    split: int | None = None
    box: list[int] = field(default_factory=list)
    box_form: tuple[str, ...] = ()
    points: dict[str, dict[str, int]] = field(default_factory=dict)
    visibilities: dict[str, int] = field(default_factory=dict)
    shown_by: dict[int, int] = field(default_factory=dict)
    numbers: list[int] = field(default_factory=list)
    ignored: list[int] = field(default_factory=list)


def _key(name: str) -> str:
    return re.sub(r"[\s.\-]+", "_", name.strip().lower())


def _fields(row: str, delimiter: str) -> list[str]:
    if delimiter != " " or not IMAGE_END.search(row):
        return split_fields(row, delimiter)
    path, rest = split_path(row)
    return [path, *split_fields(rest, " ")]


def find_header(listing: Listing) -> Header | None:
    """The row above the samples that names their columns, as opposed to a title."""
    counted = any(row.strip(",; \t").isdigit() for _, row in listing.preamble)
    candidates = listing.preamble[::-1]
    # numpy's savetxt writes the header as a comment.
    above = listing.rows[0][0] - 1
    comment = listing.lines[above - 1].strip() if above else ""
    words = [_key(word) for word in text.cells(comment.lstrip("#"))]
    is_list = "," in comment or all(map(_is_known, words[1:]))
    if comment.startswith("#") and words and _PATH.fullmatch(words[0]) and is_list:
        candidates.append((above, comment.lstrip("# ")))
    for line, row in candidates:
        delimiter = delimiter_of(row)
        names = split_fields(row, delimiter)
        while names and not names[-1]:
            names.pop()
        if delimiter == " " and not IMAGE_END.search(split_path(listing.rows[0][1])[1]):
            delimiter = delimiter_of(split_path(listing.rows[0][1])[1] or " ")
        widths = {len(_trimmed(_fields(row, delimiter))) for _, row in listing.probe()}
        if not names or any(map(text.is_number, names)):
            continue
        if len(names) + 1 in widths and len(names) not in widths and (len(names) > 2 or counted):
            return Header(line, ["", *names], delimiter, counted)
        keys = [_key(name) for name in names]
        known = any(_CLASS.fullmatch(key) or _SPLIT.fullmatch(key) for key in keys[1:])
        plausible = delimiter != " " or known or counted or _PATH.fullmatch(keys[0])
        if len(names) > 1 and plausible and len(names) in widths:
            return Header(line, names, delimiter, counted)
    return None


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells = cells[:-1]
    return cells


def _number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def _is_number(cell: str) -> bool:
    return text.is_number(cell.replace(",", ".").replace("\u2212", "-"))


def _is_fraction(cells: list[str], at: int) -> bool:
    return at < len(cells) and _is_number(cells[at]) and _number(cells[at]) % 1 > 0


def _is_known(key: str) -> bool:
    patterns = _CLASS, _SPLIT, _COORDINATE
    return any(each.fullmatch(key) for each in patterns) or any(key in form for form in _BOXES)


def _roles(listing: Listing, header: Header, forced: bool) -> _Roles:
    keys = [_key(name) for name in header.names]
    probe = [_fields(row, header.delimiter) for _, row in listing.probe()]

    def mostly(column: int, holds: Any) -> bool:
        filled = [row[column] for row in probe if column < len(row) and row[column]]
        return sum(bool(holds(cell)) for cell in filled) > len(filled) / 2

    images = [at for at in range(len(keys)) if mostly(at, IMAGE_END.search)]
    named = [at for at, key in enumerate(keys) if key and _PATH.fullmatch(key)]
    images.sort(key=lambda at: bool(re.search("mask|target|label|seg|annot", keys[at])))
    roles = _Roles((images or named or [0])[0], second=images[1] if len(images) > 1 else None)
    free = {key: at for at, key in enumerate(keys) if at not in (roles.path, roles.second)}
    where = location(listing.file, header.line)
    names_path = bool(keys[roles.path] or header.delimiter != " ") and _PATH.fullmatch(
        keys[roles.path]
    )
    if not (forced or header.counted or names_path or any(map(_is_known, keys))):
        raise LoaderError(
            f"{where}: this could be a title or the columns' names. Start a title with #, or pass "
            "--format csv if they are names."
        )
    if twice := [key for at, key in enumerate(keys) if key and key in keys[:at]]:
        raise LoaderError(f"{where}: two columns are called {printable(twice[0])}. Rename one.")

    bare = {key.replace("_", ""): key for key in free}
    # A width that stands before the corner is the image's.
    fitting = (form for form in _BOXES if set(form) <= set(bare))
    roles.box_form = next(
        (
            form
            for form in fitting
            if form[2] != "width" or free[bare["width"]] > free[bare[form[0]]]
        ),
        (),
    )
    if roles.box_form[:1] == ("x1",) and "x2" in bare:
        roles.box_form = ()
    corners = {"x1", "y1", "x2", "y2"}, {"x0", "y0", "x1", "y1"}
    numbered = {key for key in bare if re.fullmatch(r"[xy]\d+", key)}
    if not roles.box_form and numbered in corners and not forced:
        raise LoaderError(
            f"{where}: these four columns could be a box or two points. Call a box's columns xmin, "
            "ymin, xmax, ymax; or pass --format csv for two points."
        )
    roles.box = [free.pop(bare[name]) for name in roles.box_form]

    for key, at in free.items():
        is_class = (
            _CLASS.fullmatch(key) or key == "id" and len(keys) == 2 and not mostly(at, _is_number)
        )
        if is_class and roles.label is None and not any(_is_fraction(row, at) for row in probe):
            roles.label = at
        elif _SPLIT.fullmatch(key) and roles.split is None:
            roles.split = at
        elif match := _VISIBILITY.fullmatch(key):
            roles.visibilities[(match[1] or match[2]).rstrip("_")] = at
        elif match := _COORDINATE.fullmatch(key):
            axis = match[1] or match[4] or match[5]
            name = (match[2] or match[3] or match[6] or "").rstrip("_")
            roles.points.setdefault(name, {})[axis] = at
        elif key in ("", "id", "index", "box_size") or key.startswith("unnamed"):
            continue
        else:
            (roles.numbers if mostly(at, _is_number) else roles.ignored).append(at)
    for name in roles.visibilities.keys() - roles.points.keys():
        roles.numbers = sorted([*roles.numbers, roles.visibilities.pop(name)])
    if lonely := [axes for axes in roles.points.values() if len(axes) != 2]:
        name = printable(header.names[min(lonely[0].values())])
        raise LoaderError(f"{where}: the column {name} has no partner for its other axis. Add it.")
    if len(keys) == 2 and roles.ignored:
        roles.label = roles.ignored.pop()
    roles.shown_by = {roles.points[name]["x"]: at for name, at in roles.visibilities.items()}
    return roles


def _box(form: tuple[str, ...], values: list[float]) -> list[float]:
    if form[0] == "scale":
        reach, x, y = values[0] * 100, values[1], values[2]
        return [x - reach, y - reach, x + reach, y + reach]
    if form[2] in ("width", "w", "bboxwidth"):
        return [values[0], values[1], values[0] + values[2], values[1] + values[3]]
    return values


def _labels(roles: _Roles, points: list[tuple[int, int]], cells: list[str]) -> dict[str, Any]:
    """Raises ValueError with what is wrong with the row."""

    def number(at: int) -> float:
        try:
            return _number(cells[at])
        except ValueError:
            raise ValueError(f"'{cells[at]}' in column {at + 1} is not a number") from None

    labels: dict[str, Any] = {}
    if points:
        known = [not all(cells[at].lower() in _MISSING for at in pair) for pair in points]
        for point, (x, y) in enumerate(points):
            shown = roles.shown_by.get(x)
            hidden = shown is not None and known[point] and not number(shown) > 0
            known[point] = known[point] and not hidden and (number(x), number(y)) != (-1, -1)
        labels["labelled"] = known
        labels["landmarks"] = [
            number(at) if has else 0.0
            for pair, has in zip(points, known, strict=True)
            for at in pair
        ]
    if roles.box:
        labels["box"] = _box(roles.box_form, [number(at) for at in roles.box])
    if roles.numbers:
        labels["values"] = [number(at) for at in roles.numbers]
    for key, at in (("class", roles.label), ("second", roles.second), ("split", roles.split)):
        if at is not None and not cells[at]:
            raise ValueError(f"column {at + 1} is empty")
        if at is not None:
            labels[key] = clean_path(cells[at]) if key == "second" else cells[at]
    if "split" in labels:
        if labels["split"].lower() not in _SPLITS:
            raise ValueError(f"the split '{labels['split']}' is not train, val, test, 0, 1 or 2")
        labels["split"] = _SPLITS[labels["split"].lower()]
    return labels


def read_columns(listing: Listing, forced: bool = True) -> Table:
    header = find_header(listing)
    if header is None:
        raise LoaderError(
            f"{location(listing.file, listing.rows[0][0])}: no header row names these columns. "
            "Add one, or pass another --format."
        )
    roles = _roles(listing, header, forced)
    point_names = list(roles.points)
    stems = [re.fullmatch(r"(\D*)(\d{1,9})", name) for name in point_names]
    if all(stems) and len({stem[1] for stem in stems if stem}) == 1:
        point_names.sort(key=lambda name: int(re.sub(r"\D", "", name)))
    points = [(roles.points[name]["x"], roles.points[name]["y"]) for name in point_names]

    is_celeba = header.counted or _key(header.names[roles.path]) in ("image_id", "")
    found = Collector(listing.file, "celeba" if is_celeba else "csv")
    width = len(header.names)
    for line, row in listing.rows:
        if header.delimiter == "\t":
            row = listing.lines[line - 1]
        cells = _fields(row, header.delimiter)
        if len(cells) < width and header.delimiter != "\t" or any(cells[width:]):
            message = f"the row has {len(cells)} fields, and the header {width}."
            found.skip(line, "wrong number of fields", message)
            continue
        cells += [""] * (width - len(cells))
        path = clean_path(cells[roles.path])
        try:
            found.add(line, path, **_labels(roles, points, cells))
        except ValueError as error:
            found.skip(line, "bad field", f"{path}: {error}. Correct it.")
    table = found.finish()
    table.names["keypoint_names"] = point_names
    if "values" in table.columns:
        _sort_numbers(table, [header.names[at] for at in roles.numbers])
    if roles.ignored:
        names = printable(", ".join(header.names[at] for at in roles.ignored))
        table.notes.append(
            f"{location(listing.file, header.line)}: these columns hold text and are not read: "
            f"{names}. Call a column of classes 'label'."
        )
    return table


def _sort_numbers(table: Table, names: list[str]) -> None:
    """Columns of flags become `attributes`, and the others stay `values`."""
    numbers = table.columns.pop("values")
    del table.names["value_names"]
    flags = np.isin(numbers, (-1, 1)).all(axis=0) | np.isin(numbers, (0, 1)).all(axis=0)
    for key, names_key, chosen in (
        ("attributes", "attribute_names", flags),
        ("values", "value_names", ~flags),
    ):
        if chosen.any():
            column = np.ascontiguousarray(numbers[:, chosen])
            table.columns[key] = np.maximum(column, 0) if key == "attributes" else column
            table.names[names_key] = [names[at] for at in np.flatnonzero(chosen)]
