"""A sheet's cells as numbers, a column at a time, with the fault of each row that has one."""

import contextlib
import copy
import math
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.roles.decide import Column
from loader_server.sources.roles.overrides import column_flag
from loader_server.sources.rows import notation
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.table import location


class CellReader:
    """`faults` has a cause and a message for each bad row. The first that is found stays."""

    def __init__(self, sheet: Sheet, columns: Sequence[Column], assumed: Assumptions) -> None:
        self.sheet, self._assumed = sheet, assumed
        self.faults: dict[int, tuple[str, str]] = {}
        # The decimal marks that each column is sure to have.
        self._marks = {
            column.at: _sure_marks(sheet.probe[column.at][:200])
            for column in columns
            if column.holds_numbers
        }
        self._all_marks = {mark for marks in self._marks.values() for mark in marks}

    def apart(self) -> "CellReader":
        """The same cells, with faults of their own."""
        other = copy.copy(self)
        other.faults = {}
        return other

    def fault(self, is_bad: Sequence[bool] | np.ndarray, cause: str, message: str) -> None:
        for row in np.flatnonzero(is_bad).tolist():
            self.faults.setdefault(row, (cause, message))

    def plain(self, column: Column) -> list[str]:
        """Its cells, with the numbers among them as Python writes them."""
        cells = self.sheet.column(column.at)
        sure = self._marks.get(column.at) or self._all_marks
        mark = self._assumed.get("decimal") or (min(sure) if len(sure) == 1 else None)
        is_european = mark == "comma" or mark is None and self.sheet.delimiter == ";"
        joined = "".join(cells)
        marks = ", '." if is_european else ", '"
        if joined.isascii() and not any(each in joined for each in marks):
            return cells
        mark = mark or self._guess_mark(column, cells)
        spelled = {cell: notation.plain(cell, mark) for cell in set(cells)}
        return [spelled[cell] for cell in cells]

    def _guess_mark(self, column: Column, cells: list[str]) -> str:
        sure = _sure_marks(cells)
        row = next((row for row, cell in enumerate(cells) if notation.is_unclear(cell)), None)
        if len(sure) == 1 or row is None:
            return min(sure, default="point")
        # Three decimals are usual in coordinates, and thousands are not.
        if "," not in cells[row] and column.role in ("landmarks", "box"):
            return "point"
        # Where commas part the cells, one in a number usually stands before thousands.
        guess = "comma" if "," in cells[row] and self.sheet.delimiter in (";", "\t") else "point"
        doubt = (
            f"{self._where(row)}: in '{cells[row]}' of the column {printable(column.name)}, the "
            "mark could be a decimal one or separate thousands. It is read as "
            f"{notation.plain(cells[row], guess)}."
        )
        return self._assumed.settle("decimal", guess, doubt)

    def _where(self, row: int) -> str:
        return location(self.sheet.file, int(self.sheet.lines[row]))

    def numbers(self, columns: Sequence[Column]) -> np.ndarray:
        """Side by side, with NaN for blanks. A column of lists gives as many as each list has."""
        parts = [self._lists(each) if each.holds_lists else self._numbers(each) for each in columns]
        numbers = np.hstack(parts)
        is_huge = (np.abs(numbers) >= 1e30).any(axis=1)
        self.fault(is_huge, "number not finite", "it has a number that is not finite. Correct it.")
        return np.where(is_huge[:, None], np.nan, numbers)

    def _numbers(self, column: Column) -> np.ndarray:
        cells = self.plain(column)
        if "_" not in "".join(cells):
            with contextlib.suppress(ValueError):
                return np.array(cells, np.float64)[:, None]
        known: dict[str, float] = {}
        for cell in set(cells):
            with contextlib.suppress(ValueError):
                truth = notation.TRUTHS.get(cell.lower())
                known[cell] = notation.number(cell) if truth is None else truth
        for row, cell in enumerate(cells):
            if cell not in known:
                message = f"'{cell}' in column {column.at + 1} is not a number. Correct it."
                self.faults.setdefault(row, ("not a number", message))
        return np.array([known.get(cell, math.nan) for cell in cells])[:, None]

    def _lists(self, column: Column) -> np.ndarray:
        lists = [
            [] if notation.is_blank(cell) else notation.numbers_in(cell) or []
            for cell in self.sheet.column(column.at)
        ]
        lengths = np.array(list(map(len, lists)))
        usual = int(np.bincount(lengths[lengths > 0], minlength=2)[1:].argmax()) + 1
        message = f"the column {column.name} needs {usual} numbers, as it has in other rows."
        self.fault(lengths != usual, "wrong number of fields", message)
        gap = [math.nan] * usual
        return np.array([list(map(notation.number, x)) if len(x) == usual else gap for x in lists])

    def blanks(self, rows: np.ndarray, column: Column, fills: str) -> None:
        name = column.name or str(column.at + 1)
        message = (
            f"the column {name} holds no number. Fill it, or pass {fills}. If you don't need the "
            f"column, pass {column_flag(name, 'skip')}."
        )
        self.fault(rows, "empty number", message)

    def integers(self, column: Column, blank: Decimal | None) -> np.ndarray:
        cells = self.plain(column)
        is_blank = np.array(list(map(notation.is_blank, cells)))
        if blank is None:
            self.blanks(is_blank, column, "--blank with a whole number")
        elif is_blank.any() and whole_blank(blank) is None:
            raise LoaderError(
                f"{self._where(int(is_blank.argmax()))}: the column {printable(column.name)} is "
                f"empty, and --blank {str(blank).lower()} cannot be an integer. Pass a whole "
                "number, as in --blank=-1, or --blank skip."
            )
        wholes = list(map(notation.whole, cells))
        for row, cell in enumerate(cells):
            if wholes[row] is None and not is_blank[row]:
                message = (
                    f"'{cell}' in the column {column.name} is not a whole number of 64 bits, with "
                    "all its digits. Correct it."
                )
                self.faults.setdefault(row, ("bad field", message))
        fill = whole_blank(blank) or 0
        return np.array([fill if each is None else each for each in wholes], np.int64)

    def filled(self, column: Column) -> list[str]:
        """Its cells, none of which may be empty."""
        cells = self.plain(column) if column.holds_numbers else self.sheet.column(column.at)
        if not all(cells):
            message = f"it has no {column.role} in column {column.at + 1}. Write it there."
            self.fault([not cell for cell in cells], "bad field", message)
        return cells


def _sure_marks(cells: list[str]) -> set[str]:
    return {marks[0] for marks in map(notation.decimal_marks, set(cells)) if len(marks) == 1}


def whole_blank(blank: Decimal | None) -> int | None:
    return None if blank is None else notation.whole(f"{blank.normalize():f}")
