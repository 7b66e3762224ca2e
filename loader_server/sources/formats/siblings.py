"""`sibling`: each image's landmarks stand in a `.txt` or `.pts` file of the same stem."""

import dataclasses
import math
import os
import re

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources import positions
from loader_server.sources.collector import Collector, labels_of_points
from loader_server.sources.companions import Companions
from loader_server.sources.rows import cells, notation, text
from loader_server.sources.table import Table
from loader_server.sources.watch import LABEL_SUFFIXES, Watch

_PTS_HEADER = re.compile(r"(version|n_points)\s*:\s*(\S*)", re.IGNORECASE)
_PLAIN_POINT = re.compile(r"[ \t]+".join([r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?"] * 2))


def mostly_have_labels(table: Table, watch: Watch) -> bool:
    finder, files = Companions(LABEL_SUFFIXES), list(map(os.fsdecode, table.references[IMAGE]))
    found = sum(finder.label_of(file) is not None for file in files)
    if found <= len(files) / 2:
        for folder in {os.path.dirname(file) for file in files}:
            watch.add(folder)
        if found:
            table.doubt(
                f"Only {found} of {len(files)} images have a label file, so none is read.",
                "--format sibling, to use those images alone",
            )
    return found > len(files) / 2


def read_siblings(images: Table, watch: Watch) -> Table:
    """The images that have a label file, with its points."""
    finder, found = Companions(LABEL_SUFFIXES), Collector(images.file, "sibling")
    files = map(os.fsdecode, images.references[IMAGE])
    rows = []
    for row, file in enumerate(files):
        line, path = int(images.lines[row]), images.paths[row]
        label, stem = finder.label_of(file), os.path.splitext(path)[0]
        if label is None:
            watch.add(os.path.dirname(file))
            found.skip(line, "missing label file", f"{path} has no {stem}.txt or .pts beside it.")
            continue
        watch.add(label)
        listed = os.path.join(os.path.dirname(path), os.path.basename(label))
        try:
            marked = positions.missing_as_nan(np.reshape(read_points_file(label), (-1, 2)))
            found.add(line, path, labels_of_points(marked), listed)
            rows.append(row)
        except LoaderError as error:
            found.skip(line, "bad label file", str(error))
        except ValueError as error:
            found.skip(line, "bad label file", f"{listed}{error}")
    points = found.finish()
    table = images.select([rows[at] for at in found.kept])
    columns, problems = points.columns | table.columns, points.problems + table.problems
    table = dataclasses.replace(table, format="sibling", columns=columns, problems=problems)
    if len(table):
        _settle_points(table)
    return table


def _settle_points(table: Table) -> None:
    """Flat rows may have been triples, and zeros may be missing points."""
    flat = table.columns["landmarks"].reshape(len(table), -1)
    points = positions.unnamed_points(flat, table.assumed, printable(table.file), is_told=False)
    if points.ndim == 3 and points.size < flat.size:
        labelled = table.columns["labelled"] = ~positions.is_missing(points)
        table.columns["landmarks"] = np.where(labelled[..., None], points, 0)
    positions.settle_zeros(table)


def read_points_file(file: str) -> list[float]:
    """Flat x y numbers, from 0. A ValueError's text follows the file's name."""
    rows: list[list[float]] = []
    stated, is_ibug = None, False
    content = text.read_rows(file)
    is_alone = len(content) == 1
    for line, row in content:
        if _PLAIN_POINT.fullmatch(row):
            values = [*map(float, row.split())]  # As `_numbers` would, but much sooner.
        elif header := _PTS_HEADER.match(row):
            is_ibug = True
            stated = header[2].strip(",;") if header[1].lower() == "n_points" else stated
            continue
        else:
            is_ibug |= row == "{"
            values = _numbers(line, row.strip("{} \t"), is_alone, may_be_title=not rows)
        if len(values) == 1 and not rows and not is_alone:
            stated = f"{values[0]:g}"
        elif values:
            if rows and (len(values) != 2 or len(rows[0]) != 2):
                raise ValueError(f":{line}: write x y on each line, or all points on one.")
            rows.append(values)
    points = _as_points(rows, stated)
    is_missing, first_pixel = positions.is_missing(points)[:, None], int(is_ibug)
    return np.where(is_missing, points, points - first_pixel).ravel().tolist()


def _numbers(line: int, row: str, is_alone: bool, may_be_title: bool) -> list[float]:
    """Empty for a title, or the names of the columns. A point's visibility is applied."""
    if cells.commas_are_unclear(row):
        if is_alone:
            raise ValueError(
                f":{line}: the commas could be decimal marks, or stand between x and y. "
                "Write a point on each line."
            )
        row = row.replace(",", ".")
    written = cells.filled(row)
    if others := [cell for cell in written if not notation.is_number(cell)]:
        if may_be_title and others[0] == written[0] and not row[0].isdigit():
            return []
        raise ValueError(f":{line}: '{others[0]}' is not a number. Correct it.")
    values = [notation.number(cell, "") for cell in written]
    if len(values) == 3 and values[2] in (0, 1, 2):
        return values[:2] if values[2] else [math.nan] * 2
    return values


def _as_points(rows: list[list[float]], stated: str | None) -> np.ndarray:
    flat = [value for row in rows for value in row]
    if not flat or len(flat) % 2:
        raise ValueError(f" has {len(flat)} numbers. It needs an x and a y for each point.")
    if stated is not None and stated != str(len(flat) // 2):
        raise ValueError(f" states {stated} points, and has {len(flat) // 2}. Correct it.")
    return np.reshape(flat, (-1, 2))
