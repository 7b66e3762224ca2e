"""Rows of cells under names or numbers: what a list or JSON Lines holds, before any role."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from loader_server.sources.rows import cells
from loader_server.sources.table import location

_ROWS_AT_ONCE, _PROBE = 4096, 1000


class Sheet:
    """Columns are kept packed, as strings for all cells would take ten times the file's size.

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
        lines: Sequence[int],
        delimiter: str = "",
        has_names: bool = False,
    ) -> None:
        self.file, self.line, self.names, self.delimiter = file, line, names, delimiter
        self.has_names = has_names or bool(line)
        self.units: dict[int, str] = {}
        self.files: set[int] | None = None
        self.lines = np.array(lines, np.int64)
        self._packed: list[list[bytes]] = [[] for _ in names]
        self.probe: list[list[str]] = [[] for _ in names]
        width, widths, rows = len(names), [], iter(rows)
        step = len(lines) // _PROBE + 1
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            own = [
                len(row) if len(row) <= width else max(len(cells.trimmed(list(row))), width)
                for row in chunk
            ]
            widths += own
            # A row of another width may be shifted, so it is no evidence while there are others.
            usual = Counter(own).most_common(1)[0][0]
            probed = [at for at in range(0, len(chunk), step) if own[at] in (usual, width)]
            columns = itertools.zip_longest(names, *chunk, fillvalue="")
            for packed, probe, (_, *column) in zip(self._packed, self.probe, columns, strict=False):
                packed.append(msgspec.msgpack.encode(column))
                probe += [column[at] for at in probed]
        self.widths = np.array(widths, np.int64)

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
        """All its cells. A short row's are empty."""
        return [cell for packed in self._packed[at] for cell in msgspec.msgpack.decode(packed)]


def numbered(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def usual_width(rows: Sequence[list[str]]) -> int:
    """Of rows without a header. Cells that are empty at the end of all rows are no column."""
    filled = max(len(cells.trimmed(row)) for row in rows)
    return min(Counter(map(len, rows)).most_common(1)[0][0], filled)
