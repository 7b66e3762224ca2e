"""Rows of cells under names or numbers: what a list or JSON Lines holds, before any role."""

import array
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from loader_server.sources.rows import cells
from loader_server.sources.table import location

# So few rows never set off the garbage collector, which would walk the whole list each time.
ROWS_AT_ONCE = 256
_PROBE = 1000


class Sheet:
    """Columns are kept packed, as strings for all cells would take ten times the file's size.

    A path and its class are not, as a table keeps those very strings.

    Attributes:
        line: That of the header, or 0.
        has_names: Otherwise the names are the columns' numbers.
        lines: Each row's line.
        widths: Each row's number of cells. Empty ones past the last column don't count.
        probe: For each column, its cells in rows from all over the sheet that have its width.
        units: What a row below the header says of each column, by index.
        files: The columns that hold files themselves, by index. None if cells can only name files.
        delimiter: What stood between the cells, or "" if no one mark did.
    """

    def __init__(
        self,
        file: str,
        line: int,
        names: list[str],
        rows: Iterable[Sequence[str]],
        lines: Sequence[int] | np.ndarray,
        delimiter: str = "",
        has_names: bool = False,
    ) -> None:
        self.file, self.line, self.names, self.delimiter = file, line, names, delimiter
        self.has_names = has_names or bool(line)
        self.units: dict[int, str] = {}
        self.files: set[int] | None = None
        self.lines = np.asarray(lines, np.int64)
        self._cells: list[list[Any]] = [[] for _ in names]
        self._is_packed = len(names) > 2
        self.probe: list[list[str]] = [[] for _ in names]
        widths = array.array("i")
        rows, step = iter(rows), len(lines) // _PROBE + 1
        while chunk := list(itertools.islice(rows, ROWS_AT_ONCE)):
            widths.extend(self._add(chunk, range(-len(widths) % step, len(chunk), step)))
        self.widths = np.asarray(widths)

    def _add(self, chunk: list[Sequence[str]], probed: Sequence[int]) -> list[int]:
        """Returns the rows' widths."""
        width, widths = len(self.names), list(map(len, chunk))
        if set(widths) != {width}:
            widths = [_width(row, width) for row in chunk]
            # A row of another width may be shifted, so it is no evidence while there are others.
            usual = Counter(widths).most_common(1)[0][0]
            probed = [at for at in probed if widths[at] in (usual, width)]
        columns = itertools.zip_longest(self.names, *chunk, fillvalue="")
        for kept, probe, (_, *column) in zip(self._cells, self.probe, columns, strict=False):
            kept += [msgspec.msgpack.encode(column)] if self._is_packed else column
            probe += [column[at] for at in probed]
        return widths

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def where(self) -> str:
        return location(self.file, self.line)

    @property
    def opening(self) -> str:
        """Where its names stand, or else its first row."""
        return self.where if self.has_names else location(self.file, int(self.lines[0]))

    def column(self, at: int) -> list[str]:
        """All its cells, not to be changed. A short row's are empty."""
        if not self._is_packed:
            return self._cells[at]
        return list(itertools.chain.from_iterable(map(msgspec.msgpack.decode, self._cells[at])))


def _width(row: Sequence[str], usual: int) -> int:
    return len(row) if len(row) <= usual else max(len(cells.trimmed(list(row))), usual)


def numbered(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def usual_width(rows: Sequence[list[str]]) -> int:
    """Of rows without a header. Cells that are empty at the end of all rows are no column."""
    filled = max(len(cells.trimmed(row)) for row in rows)
    return min(Counter(map(len, rows)).most_common(1)[0][0], filled)
