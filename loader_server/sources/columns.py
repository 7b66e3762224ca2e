"""Lists that are read by the roles of their columns: `csv` and `celeba`."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import RESERVED, ROLES
from loader_server.sources import cells, coordinates, field_limits, roles
from loader_server.sources.collector import Collector, Labels
from loader_server.sources.column_names import key_of
from loader_server.sources.header import Header
from loader_server.sources.like import Reading, only_flags
from loader_server.sources.listing import Listing, clean_path
from loader_server.sources.overrides import Overrides, column_flag
from loader_server.sources.roles import NUMBERS, OPTIONAL_TEXT, Column
from loader_server.sources.table import FILE_KEYS, SECOND, Table, location

FORMATS = ("celeba", "csv")
_SPLITS = {"0": 0, "train": 0, "training": 0, "1": 1, "val": 1, "valid": 1, "validation": 1}
_SPLITS |= {"2": 2, "test": 2, "testing": 2}
_DIGITS = re.compile(r"[-+]?[0-9]+")
_MOST_TAG_FLAGS = 1 << 30


class _BadRow(Exception):
    """Its text follows the sample's name."""

    def __init__(self, message: str, cause: str = "bad field") -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class _Layout:
    """The columns by how their cells are read. `words` may not be empty, and `texts` may."""

    image: int
    points: list[coordinates.Point]
    box: coordinates.Box | None
    numbers: list[Column]
    integers: list[Column]
    words: list[Column]
    texts: list[Column]
    blank: Decimal | None


class _Rest(NamedTuple):
    """What a row holds beside its floats, in the order of the layout."""

    integers: list[int]
    words: list[str]
    texts: list[str]


def read_columns(listing: Listing, header: Header, overrides: Overrides, forced: bool) -> Table:
    notes: list[str] = []
    columns = roles.decide(listing, header, overrides, forced, notes)
    layout = _layout(columns, overrides, location(listing.file, header.line))
    is_celeba = header.counted or key_of(header.names[layout.image]) in ("image_id", "")
    table = _read_rows(listing, header, layout, "celeba" if is_celeba else "csv", overrides.like)
    table.header, table.notes = header.names, notes
    for column in columns:
        if column.name and table.roles.get(column.name, "skip") == "skip":
            table.roles[column.name] = "text" if column.role == OPTIONAL_TEXT else column.role
    if layout.points and header.line:
        table.names["landmarks"] = [point.name for point in layout.points]
    if "values" in table.columns:
        table = _sort_numbers(table, layout)
    for column in columns:
        if column not in layout.integers and _may_be_large(table, column, overrides.like):
            rows = (header.cells(_row_at(listing, header, line)) for line in table.lines.tolist())
            written = ["".join(row[column.at : column.at + 1]) for row in rows]
            if advice := _add_large_integers(table, column, written, overrides):
                notes.append(f"{location(listing.file, header.line)}: {advice} to get it exactly.")
    return table


def _layout(columns: list[Column], overrides: Overrides, where: str) -> _Layout:
    def having(*wanted: str) -> list[Column]:
        return [column for column in columns if column.role in wanted]

    keys = dict.fromkeys(column.role for column in having(*ROLES))
    field_limits.check_columns(where, [*keys, *(each.name for each in having("text", "integer"))])
    like = overrides.like
    # Values that have a field of their own there have one here, however small they are.
    exact = [
        column
        for column in having("values")
        if like and like.roles_of([column.name]) == {0: "values"} and column.name not in RESERVED
        if like.field(column.name)
    ]
    return _Layout(
        image=having(IMAGE)[0].at,
        points=coordinates.points_of(having("landmarks"), where),
        box=coordinates.box_of(having("box"), where) if having("box") else None,
        numbers=having(NUMBERS, "attributes", "values"),
        integers=having("integer") + exact,
        words=having("label", "split", SECOND, *FILE_KEYS),
        texts=having("text", OPTIONAL_TEXT, "tags"),
        blank=overrides.blank,
    )


def _row_at(listing: Listing, header: Header, line: int) -> str:
    # Tabs at the ends of a line stand for empty cells.
    row = listing.lines[line - 1]
    return row if header.delimiter == "\t" else row.strip()


def _read_rows(
    listing: Listing, header: Header, layout: _Layout, format_name: str, like: Reading | None
) -> Table:
    found, rests, width = Collector(listing.file, format_name), {}, len(header.names)
    needs_whole_texts = any(column.role != OPTIONAL_TEXT for column in layout.texts)
    for line, _ in listing.rows:
        written = _row_at(listing, header, line)
        row = header.cells(written)
        if len(row) < width and header.delimiter != "\t" or any(row[width:]):
            others = "the header" if header.line else "the others"
            message = f"the row has {len(row)} fields, and {others} {width}."
            found.skip(line, "wrong number of fields", message)
            continue
        row += [""] * (width - len(row))
        path = clean_path(row[layout.image])
        try:
            if needs_whole_texts and header.ends_in_quotes(written):
                raise _BadRow("a text in quotes does not end on its line. Write it on one line.")
            labels, words = _labels(layout, row), [_word(column, row) for column in layout.words]
            texts = header.texts(written, row) if layout.texts else row
            rests[line] = _Rest(
                [_integer(each, row, layout.blank, listing.file, line) for each in layout.integers],
                words,
                [texts[column.at] for column in layout.texts],
            )
        except _BadRow as error:
            found.skip(line, error.cause, f"{path}: {error}")
        else:
            found.add(line, path, labels)
    table = found.finish(values_may_be_nan=layout.blank is not None)
    _add_rest(table, layout, [rests[line] for line in table.lines.tolist()], like)
    return table


def _number(row: list[str], at: int) -> float:
    try:
        return cells.number(row[at])
    except ValueError:
        raise _BadRow(f"'{row[at]}' in column {at + 1} is not a number. Correct it.") from None


def _empty(column: Column, fills: str) -> _BadRow:
    message = (
        f"the column {column.name or column.at + 1} holds no number. Fill it, or pass {fills}."
    )
    return _BadRow(message, "empty number")


def _labels(layout: _Layout, row: list[str]) -> Labels:
    labels: dict[str, Sequence[float]] = {}
    if layout.points:
        points = [_point(point, row) for point in layout.points]
        labels["labelled"] = [point is not None for point in points]
        labels["landmarks"] = [value for point in points for value in point or (0.0, 0.0)]
    if layout.box:
        labels["box"] = layout.box.corners([_number(row, at) for at in layout.box.columns])
    if layout.numbers:
        labels["values"] = _values(layout, row)
    return labels


def _point(point: coordinates.Point, row: list[str]) -> tuple[float, float] | None:
    if row[point.x].lower() in cells.MISSING and row[point.y].lower() in cells.MISSING:
        return None
    if point.visibility is not None and not _number(row, point.visibility) > 0:
        return None
    position = _number(row, point.x), _number(row, point.y)
    return None if position == (-1, -1) else position


def _values(layout: _Layout, row: list[str]) -> list[float]:
    # Most rows hold plain numbers, and this takes half the time.
    with contextlib.suppress(ValueError):
        values = [float(row[column.at]) for column in layout.numbers]
        if not math.isnan(sum(values)):
            return values
    return [_value(column, row, layout.blank) for column in layout.numbers]


def _value(column: Column, row: list[str], blank: Decimal | None) -> float:
    """NaN for an empty cell, which is filled only once the column's role is known."""
    if not cells.is_blank(row[column.at]):
        return _number(row, column.at)
    if blank is None:
        raise _empty(column, "--blank nan or --blank NUMBER")
    return math.nan


def _integer(column: Column, row: list[str], blank: Decimal | None, file: str, line: int) -> int:
    cell = row[column.at]
    if not cells.is_blank(cell):
        if (value := cells.whole(cell)) is None:
            raise _BadRow(
                f"'{cell}' in the column {column.name} is not a whole number of 64 bits, with all "
                "its digits and no separators. Correct it."
            )
        return value
    if blank is None:
        raise _empty(column, "--blank with a whole number")
    if (value := _whole_blank(blank)) is None:
        raise LoaderError(
            f"{location(file, line)}: the column {printable(column.name)} is empty, and --blank "
            f"{str(blank).lower()} cannot be an integer. Pass a whole number, as in --blank=-1, "
            "or --blank skip."
        )
    return value


def _word(column: Column, row: list[str]) -> str:
    cell = row[column.at]
    if not cell:
        raise _BadRow(f"column {column.at + 1} is empty. Correct it.")
    if column.role == "split" and cell.lower() not in _SPLITS:
        raise _BadRow(f"the split '{cell}' is not train, val, test, 0, 1 or 2. Correct it.")
    return cell


def _add_rest(table: Table, layout: _Layout, rests: list[_Rest], like: Reading | None) -> None:
    for at, column in enumerate(layout.integers):
        table.columns[column.name] = np.array([rest.integers[at] for rest in rests], np.int64)
    for at, column in enumerate(layout.words):
        words = [rest.words[at] for rest in rests]
        if column.role == "label":
            table.classes = words
        elif column.role == "split":
            table.splits = np.array([_SPLITS[word.lower()] for word in words], np.int64)
        else:
            table.files[column.role] = list(map(clean_path, words))
    theirs = like and like.field("attributes")
    known = [name for name in theirs.names if name not in like.roles] if like and theirs else []
    tags: list[list[list[str]]] = []
    for at, column in enumerate(layout.texts):
        texts = [rest.texts[at] for rest in rests]
        if column.role == "tags":
            tags.append(cells.tags(texts, known))
        else:
            table.texts[column.name] = texts
        if column.role == OPTIONAL_TEXT:
            table.optional.add(column.name)
    _add_tags(table, tags)


def _add_tags(table: Table, columns: list[list[list[str]]]) -> None:
    names = sorted({name for column in columns for cell in column for name in cell})
    if not names:
        return
    if len(names) * len(table) > _MOST_TAG_FLAGS:
        raise LoaderError(
            f"{printable(table.file)}: {len(names)} tags for {len(table)} samples are past the "
            f"limit of {_MOST_TAG_FLAGS} flags. Give their column the role text."
        )
    indices = {name: at for at, name in enumerate(names)}
    flags = np.zeros((len(table), len(names)), np.float32)
    for column in columns:
        for row, cell in enumerate(column):
            flags[row, [indices[name] for name in cell]] = 1
    table.columns["attributes"], table.names["attributes"] = flags, names


def _sort_numbers(table: Table, layout: _Layout) -> Table:
    """Columns of flags become `attributes`, before any tags, and the others stay `values`."""
    table.names["values"] = [column.name or str(column.at + 1) for column in layout.numbers]
    promised = [
        each.name for each in layout.numbers if (each.role, each.origin) == ("attributes", "like")
    ]
    table = only_flags(table, "values", promised)
    numbers, names = table.columns.pop("values"), table.names.pop("values")
    is_blank = np.isnan(numbers)
    is_signed = (np.isin(numbers, (-1, 1)) | is_blank).all(axis=0)
    holds_flags = is_signed | (np.isin(numbers, (0, 1)) | is_blank).all(axis=0)
    given = np.array([column.role for column in layout.numbers])
    is_attribute = np.where(given == NUMBERS, holds_flags, given == "attributes")
    numbers[(numbers == -1) & is_signed & is_attribute] = 0
    if layout.blank is not None:
        numbers[is_blank] = float(layout.blank)
    for key, chosen in (("attributes", is_attribute), ("values", ~is_attribute)):
        if not chosen.any():
            continue
        own, tags = [names[at] for at in np.flatnonzero(chosen)], table.names.get(key, [])
        if twice := set(own) & set(tags):
            raise LoaderError(
                f"{printable(table.file)}: {printable(min(twice))} is both a tag and a column of "
                f"flags. Rename one, or pass {column_flag(min(twice), 'skip')}."
            )
        parts = [numbers[:, chosen], table.columns[key]] if tags else [numbers[:, chosen]]
        table.columns[key], table.names[key] = np.ascontiguousarray(np.hstack(parts)), own + tags
        table.roles |= {name: key for name in own if name in table.roles}
    return table


def _may_be_large(table: Table, column: Column, like: Reading | None) -> bool:
    if (column.role, column.origin) == ("skip", "guess"):
        return like is None and key_of(column.name) == "id"
    names = table.names.get("values", [])
    if column.name not in names:
        return False
    rounded = table.columns["values"][:, names.index(column.name)]
    return bool((np.abs(rounded) >= cells.EXACT_IN_FLOAT32).any())


def _add_large_integers(
    table: Table, column: Column, written: list[str], overrides: Overrides
) -> str | None:
    """Whole numbers that float32 rounds get a field of their own. Returns why not, if it cannot."""
    exact = {cell: cells.whole(cell) for cell in written if not cells.is_blank(cell)}
    wholes = [value for value in exact.values() if value is not None]
    fill = _whole_blank(overrides.blank)
    values = [exact.get(cell, fill) for cell in written]
    if len(wholes) < len(exact):
        if not all(value is not None or _DIGITS.fullmatch(cell) for cell, value in exact.items()):
            return None
        advice = f"int64 cannot hold it. Pass {column_flag(column.name, 'text')}"
    elif all(int(np.float32(value)) == value for value in wholes):
        return None
    elif column.name in RESERVED:
        advice = "its name is a batch key. Rename it"
    elif overrides.like:
        flag = column_flag(column.name, "integer")
        advice = f"the data of --like has only small numbers there. Pass {flag} for both"
    elif None in values:
        advice = "its empty cells give no integer. Pass a whole number, as in --blank=-1,"
    else:
        table.columns[column.name] = np.array(values, np.int64)
        if column.role == "skip":
            table.roles[column.name] = "integer"
        return None
    fate = "left out" if column.role == "skip" else "only in values, where float32 rounds it"
    return f"the column {printable(column.name)} is {fate}, as {advice}"


def _whole_blank(blank: Decimal | None) -> int | None:
    return None if blank is None else cells.whole(f"{blank.normalize():f}")
