"""`--per-image` for a list with a row for each box."""

import os
from dataclasses import replace

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES
from loader_server.sources.boxes import gather, label_files, numbering
from loader_server.sources.column_names import key_of, listed, words
from loader_server.sources.like import NAMED_COLUMNS
from loader_server.sources.roles.overrides import column_flag
from loader_server.sources.table import Table

# A row's cause and message. An empty message marks a row that only names its image.
Faults = dict[int, tuple[str, str]]
_CROWD_NAMES = (
    "iscrowd",
    "is_crowd",
    "crowd",
    "difficult",
    "is_difficult",
    "isgroupof",
    "is_group_of",
)
_NO_CLASS = {"width", "height", "area", "occluded", "truncated", "occlusion", "truncation", "is"}


def grouped(rows: Table, faults: Faults, asked_for: set[str]) -> Table:
    """A sample for each path. `faults` go by line. A flag names the columns `asked_for`."""
    rows.paths = list(map(os.path.normpath, rows.paths))
    found, numbers = gather.Gatherer(rows.file, rows.format), {}
    crowds, lines, firsts = _take_crowds(rows), rows.lines.tolist(), []
    points = None
    if "landmarks" in rows.columns:
        points = np.where(rows.columns["labelled"][..., None], rows.columns["landmarks"], np.nan)
    for row, (path, box) in enumerate(zip(rows.paths, rows.columns["box"].tolist(), strict=True)):
        if path not in numbers:
            numbers[path] = found.add_image(lines[row], path)
            firsts.append(row)
        if (fault := faults.get(lines[row])) is None:
            name, own = (
                rows.classes[row] if rows.classes else "0",
                None if points is None else points[row],
            )
            found.add(numbers[path], lines[row], box, name, crowds[row], own)
        elif fault[1]:
            found.drop(
                numbers[path], lines[row], fault[0], fault[1].partition(". ")[0].rstrip(".") + "."
            )
    boxes = found.finish(0 if points is None else points.shape[1])
    boxes.names[BOX_LANDMARKS] = rows.names.get("landmarks", [])
    numbering.declare(boxes, rows.class_names)
    renamed = {"box": BOXES, "landmarks": BOX_LANDMARKS}
    of_image = np.array(firsts)[[numbers[path] for path in rows.paths]]
    if not rows.classes:
        _doubt_classless(rows, of_image, asked_for)
    rows.classes, rows.fractions = None, [renamed[x] for x in rows.fractions]
    roles = dict(rows.roles)
    rows.remove(*renamed)
    rows.roles = roles
    _leave_out_varying(rows, of_image, asked_for)
    table = replace(rows.select(firsts), left_out=rows.left_out, first_left_out=rows.first_left_out)
    boxes.stated_sizes = table.stated_sizes
    return label_files.attach(table, boxes)


def _take_crowds(rows: Table) -> list[bool]:
    for key in NAMED_COLUMNS:
        for at, name in enumerate(rows.names.get(key, ())):
            if key_of(name) in _CROWD_NAMES:
                flags = (rows.columns[key][:, at] > 0).tolist()
                _keep_columns(rows, key, np.arange(len(rows.names[key])) != at)
                return flags
    return [False] * len(rows)


def _keep_columns(rows: Table, key: str, is_kept: np.ndarray) -> None:
    rows.names[key] = [name for name, kept in zip(rows.names[key], is_kept, strict=True) if kept]
    rows.columns[key] = rows.columns[key][:, is_kept]
    if not rows.names[key]:
        del rows.columns[key], rows.names[key]


def _doubt_classless(rows: Table, firsts: np.ndarray, asked_for: set[str]) -> None:
    """Tags may be the boxes' classes, and so may whole numbers that differ among an image's."""
    for name in (x for x, role in rows.roles.items() if role == "tags" and x not in asked_for):
        rows.notes.append(
            f"{printable(rows.file)}: all boxes get the class 0, and the column {printable(name)} "
            f"is read as the image's tags. Pass {column_flag(name, 'tags')} if that is right, or "
            f"else {column_flag(name, 'label')}."
        )
    for key in NAMED_COLUMNS:
        for at, name in enumerate(rows.names.get(key, ())):
            column = np.nan_to_num(rows.columns[key][:, at])
            may_be = not (column % 1).any() and len(np.unique(column)) < len(column)
            may_be &= name in rows.roles and _NO_CLASS.isdisjoint(words(name))
            if may_be and name not in asked_for and (column != column[firsts]).any():
                rows.notes.append(
                    f"{printable(rows.file)}: all boxes get the class 0, and the column "
                    f"{printable(name)} is left out. Pass {column_flag(name, 'skip')} if that is "
                    f"right, or else {column_flag(name, 'label')}."
                )


def _leave_out_varying(rows: Table, firsts: np.ndarray, asked_for: set[str]) -> None:
    """A column is the image's if all its rows agree on it. `firsts` has each row's first."""
    left_out = []
    for key, column in list(rows.columns.items()):
        agrees = (column == column[firsts]).all(axis=0)
        if key in NAMED_COLUMNS:
            left_out += [
                name for name, same in zip(rows.names[key], agrees, strict=True) if not same
            ]
            _keep_columns(rows, key, agrees)
        elif not agrees.all():
            left_out.append(key)
            del rows.columns[key]
    for key, cells in list((rows.texts | rows.files).items()):
        if cells != [cells[first] for first in firsts.tolist()]:
            left_out.append(key)
            rows.remove(key)
    rows.roles |= dict.fromkeys(rows.roles.keys() & left_out, "skip")
    why = "it is not the same in all rows of an image"
    rows.reasons = [
        replace(x, role="skip", why=why) if x.name in left_out else x for x in rows.reasons
    ]
    if left_out:
        said = rows.remarks if asked_for.isdisjoint(left_out) else rows.notes
        said.append(
            f"{printable(rows.file)}: these columns are left out, as an image's rows differ in "
            f"them or leave them empty: {listed(left_out)}. A box has only a class, a crowd flag "
            "and points."
        )
    if rows.splits is not None and (differs := rows.splits != rows.splits[firsts]).any():
        raise LoaderError(
            str(
                rows.problem(
                    int(differs.argmax()), "", "this image has rows in two splits. Correct it."
                )
            )
        )
