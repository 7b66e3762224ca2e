"""`sibling`: each image's landmarks stand in a `.txt` or `.pts` file of the same stem."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import IMAGE
from loader_server.sources import text
from loader_server.sources.collector import Collector
from loader_server.sources.table import Table
from loader_server.sources.watch import LABEL_SUFFIXES, Watch

_PTS_HEADER = re.compile(r"(version|n_points)\s*:\s*(\S*)", re.IGNORECASE)


class _Finder:
    """Looks up label files in each folder's listing, so that any letter case is found."""

    def __init__(self) -> None:
        self._labels_in = functools.cache(self._list)

    @staticmethod
    def _list(folder: str) -> dict[str, str]:
        try:
            names = os.listdir(folder)
        except (OSError, ValueError) as error:
            if shortages.stated_by(error):
                raise
            return {}
        # Sorted, so that .txt wins over .pts.
        labels = sorted(
            (name for name in names if name[-4:].lower() in LABEL_SUFFIXES), key=str.lower
        )
        return {name[:-4]: name for name in labels}

    def label_of(self, image: str) -> str | None:
        folder, name = os.path.split(image)
        label = self._labels_in(folder).get(os.path.splitext(name)[0])
        return os.path.join(folder, label) if label else None


def mostly_have_labels(table: Table, watch: Watch) -> bool:
    finder, files = _Finder(), list(map(os.fsdecode, table.references[IMAGE]))
    found = sum(finder.label_of(file) is not None for file in files)
    if found <= len(files) / 2:
        for folder in {os.path.dirname(file) for file in files}:
            watch.add(folder)
        if found:
            table.notes.append(
                f"Only {found} of {len(files)} images have a label file, so none is read. "
                "Pass --format sibling to use those images alone."
            )
    return found > len(files) / 2


def read_siblings(images: Table, watch: Watch) -> Table:
    """The images that have a label file, with its points."""
    finder, found = _Finder(), Collector(images.file, "sibling")
    files = map(os.fsdecode, images.references[IMAGE])
    for line, path, file in zip(images.lines.tolist(), images.paths, files, strict=True):
        label, stem = finder.label_of(file), os.path.splitext(path)[0]
        if label is None:
            watch.add(os.path.dirname(file))
            found.skip(line, "missing label file", f"{path} has no {stem}.txt or .pts beside it.")
            continue
        watch.add(label)
        listed = stem + label[-4:]
        try:
            found.add(line, path, {"landmarks": read_points_file(label)}, listed)
        except LoaderError as error:
            found.skip(line, "bad label file", str(error))
        except ValueError as error:
            found.skip(line, "bad label file", f"{listed}{error}")
    points = found.finish()
    rows = {sample: row for row, sample in enumerate(_samples(images))}
    table = images.select([rows[sample] for sample in _samples(points)])
    columns, problems = points.columns | table.columns, points.problems + table.problems
    return dataclasses.replace(table, format="sibling", columns=columns, problems=problems)


def _samples(table: Table) -> Iterator[tuple[int, str]]:
    return zip(table.lines.tolist(), table.paths, strict=True)


def read_points_file(file: str) -> list[float]:
    """Flat x y numbers, from 0. A ValueError's text follows the file's name."""
    rows: list[list[float]] = []
    stated, is_ibug = None, False
    content = text.content(text.read_lines(file))
    for line, row in content:
        if header := _PTS_HEADER.match(row):
            is_ibug = True
            stated = header[2].strip(",;") if header[1].lower() == "n_points" else stated
            continue
        is_ibug |= row == "{"
        row = row.strip("{} \t")
        if text.commas_are_unclear(row):
            if len(content) == 1:
                raise ValueError(
                    f":{line}: the commas could be decimal marks, or stand between x and y. "
                    "Write a point on each line."
                )
            row = row.replace(",", ".")
        try:
            values = text.numbers(row)
        except ValueError as cell:
            if not rows and not text.is_number(text.cells(row)[0]) and not row[0].isdigit():
                continue  # A title, or the names of the columns.
            raise ValueError(f":{line}: '{cell}' is not a number. Correct it.") from None
        if len(values) == 1 and not rows and len(content) > 1:
            stated = f"{values[0]:g}"
        elif values:
            if rows and (len(values) != 2 or len(rows[0]) != 2):
                raise ValueError(f":{line}: write x y on each line, or all points on one.")
            rows.append(values)
    flat = [value for row in rows for value in row]
    if not flat or len(flat) % 2:
        raise ValueError(f" has {len(flat)} numbers. It needs an x and a y for each point.")
    if stated is not None and stated != str(len(flat) // 2):
        raise ValueError(f" states {stated} points, and has {len(flat) // 2}. Correct it.")
    return [value - 1 for value in flat] if is_ibug else flat
