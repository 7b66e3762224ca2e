"""The table of samples that every format is read into."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.protocol.errors import printable

_INTEGER_COLUMNS = ("label", "split", "stated_size")


@dataclass(frozen=True)
class Problem:
    """Why a sample is skipped. `cause` is a few words to count by; `line` is 0 if there is none."""

    file: str
    line: int
    cause: str
    message: str

    def __str__(self) -> str:
        return f"{location(self.file, self.line)}: {printable(self.message, 600)}"


def location(file: str, line: int) -> str:
    return printable(f"{file}:{line}" if line else file)


@dataclass
class Table:
    """Samples in list order.

    `columns` holds arrays by batch key, and `split` and `stated_size` (width, height). `texts`
    holds a string for each sample: `path` as listed, `second` of a pair, `class` until it is
    numbered, and, once they are found, `file` and `second_file`.
    """

    file: str
    format: str
    lines: np.ndarray
    texts: dict[str, list[str]]
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)
    fractions: bool = False
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def paths(self) -> list[str]:
        return self.texts["path"]

    def select(self, rows: Sequence[int] | np.ndarray) -> "Table":
        rows = np.asarray(rows, np.int64)
        if np.array_equal(rows, np.arange(len(self))):
            return self
        numbers = rows.tolist()
        return dataclasses.replace(
            self,
            lines=self.lines[rows],
            texts={key: [texts[row] for row in numbers] for key, texts in self.texts.items()},
            columns={key: column[rows] for key, column in self.columns.items()},
        )

    def problem(self, row: int, cause: str, message: str) -> Problem:
        return Problem(self.file, int(self.lines[row]), cause, message)


class Collector:
    """Gathers rows, and at the end skips those whose labels don't fit the others'."""

    def __init__(self, file: str, format_name: str) -> None:
        self.table = Table(file, format_name, np.zeros(0, np.int64), {})
        self._rows: list[tuple[int, str, str, dict[str, Any]]] = []

    def add(self, line: int, path: str, source: str = "", **labels: Any) -> None:
        """`landmarks` are flat x y numbers. `source` is where the labels stood, if not here."""
        for key, value in labels.items():
            if isinstance(value, list):
                with np.errstate(over="ignore"):
                    labels[key] = np.array(value, np.float32)
        self._rows.append((line, path, source or path, labels))

    def skip(self, line: int, cause: str, message: str) -> None:
        self.table.problems.append(Problem(self.table.file, line, cause, message))

    def finish(self) -> Table:
        shapes = [_shape(labels) for *_, labels in self._rows]
        usual = Counter(shapes).most_common(1)[0][0] if shapes else ()
        rows = []
        for row, shape in zip(self._rows, shapes, strict=True):
            if shape == usual:
                rows.append(row)
            else:
                self.skip(row[0], *_difference(row[2], dict(shape), dict(usual)))
        table = self.table
        table.lines = np.array([row[0] for row in rows], np.int64)
        table.texts["path"] = [row[1] for row in rows]
        finite = np.ones(len(rows), bool)
        for key, _ in usual:
            values = [row[3][key] for row in rows]
            if isinstance(values[0], str):
                table.texts[key] = values
                continue
            column = np.array(values)
            finite &= (np.abs(column) < 1e30).reshape(len(rows), -1).all(axis=1)
            table.columns[key] = column
        for bad in np.flatnonzero(~finite):
            message = f"{rows[bad][2]} has a number that is not finite. Correct it."
            self.skip(rows[bad][0], "number not finite", message)
        return _typed(table.select(np.flatnonzero(finite)))


def _shape(labels: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    return tuple((key, getattr(labels[key], "size", 1)) for key in sorted(labels))


def _difference(source: str, own: dict[str, int], usual: dict[str, int]) -> tuple[str, str]:
    if own.get("landmarks") != usual.get("landmarks"):
        has, others = (sizes.get("landmarks", 0) // 2 for sizes in (own, usual))
        message = f"{source} has {has} points, and the other samples have {others}."
        return "wrong number of points", message
    key = min(set(own.items()) ^ set(usual.items()))[0]
    message = (
        f"{source} has {own.get(key, 0)} for {key}, and the other samples have {usual.get(key, 0)}."
    )
    return "wrong number of fields", message


def _typed(table: Table) -> Table:
    columns = table.columns
    for key, column in columns.items():
        if key in _INTEGER_COLUMNS:
            columns[key] = column.clip(-(2**62), 2**62).astype(np.int64)
        else:
            columns[key] = column.astype(bool if key == "labelled" else np.float32)
    if "landmarks" in columns:
        points = columns["landmarks"]
        points = columns["landmarks"] = points.reshape(len(points), points.shape[1] // 2, 2)
        points[~columns.setdefault("labelled", np.ones(points.shape[:2], bool))] = 0
    if "attributes" in columns and np.isin(columns["attributes"], (-1, 1)).all():
        columns["attributes"] = np.maximum(columns["attributes"], 0)
    for key, names in (("attributes", "attribute_names"), ("values", "value_names")):
        if key in columns:
            table.names.setdefault(names, [str(at) for at in range(columns[key].shape[1])])
    return table
