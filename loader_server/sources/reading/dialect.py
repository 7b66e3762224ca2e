"""How the rows of a list fall into cells. Quotes are left to the `csv` module."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader_client.protocol import limits
from loader_server.sources.assumptions import unsettled
from loader_server.sources.paths import clean_path
from loader_server.sources.reading.notation import BLANKS, PATH, PATH_END, SUFFIX, is_number
from loader_server.sources.reading.rows import Request
from loader_server.sources.splits import is_split
from loader_server.storage.roots import Root

# The default would refuse a long text in quotes.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))

BLANK, MARKS = " ", "\t;,|"
# `Room #1` is a name.
_COMMENT = re.compile(r"(?<=\d)\s+#|\s#(?!\d)")
_SWALLOWED = re.compile(rf"\n.*(\t|{SUFFIX}[,;])")
_PAIRS = re.compile(rf"{SUFFIX}(( +-?\d+,-?\d+)+|(\t-?\d+,-?\d+){{2,}})\s*$")


@dataclass(frozen=True)
class Dialect:
    """Between blanks, the path may hold blanks itself, and `lead` cells stand before it.

    If the list `has_phrase`, all that follows the path is one cell, as a name or a caption is.
    """

    delimiter: str
    quote: str = '"'
    lead: int = 0
    has_phrase: bool = False

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        marks: dict[str, Any] = {"delimiter": self.delimiter, "quotechar": self.quote}
        return csv.reader(lines, skipinitialspace=True, strict=strict, **marks)

    def cells(self, row: str) -> list[str]:
        if self.delimiter != BLANK:
            return [cell.strip() for cell in self._split(row)]
        *cells, rest = row.strip().split(None, self.lead) or [""]
        if rest[:1] != self.quote and (end := PATH_END.search(rest)):
            cells.append(rest[: end.end()])
            rest = _COMMENT.split(rest[end.end() :])[0].strip(MARKS + BLANK)
        elif self.has_phrase and (words := self._split(rest)) and rest.startswith(words[0]):
            cells, rest = words[:1], rest.removeprefix(words[0]).strip()
        words = self._split(rest)
        return cells + ([rest] if self.has_phrase and cells and len(words) > 1 else words)

    def plain_cells(self, rows: list[str], width: int) -> pa.ListArray | None:
        """Return the cells of many rows quickly, if each is a sample that has `width` of them."""
        texts = pc.utf8_trim(pa.array(rows, pa.string()), BLANK)
        marks = f"|[#,;|{self.quote}]" if self.delimiter == BLANK else ""
        if pc.any(pc.match_substring_regex(texts, f'^[{MARKS} "]*$|^\\s*#{marks}')).as_py():
            return None
        if self.delimiter == BLANK:
            cells = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))
            if width == 2 and len(cells.values) != 2 * len(rows):
                pattern = rf"({SUFFIX})\s+({'.+' if self.has_phrase else '[^ ]+'})$"
                texts = pc.replace_substring_regex(texts, pattern, "\\1\n\\2")
                cells = pc.split_pattern(texts, "\n")
        elif pc.any(pc.match_substring(texts, self.quote)).as_py():
            try:
                cells = pa.array(self.reader(rows), pa.list_(pa.string()))
            except csv.Error:
                return None
        else:
            cells = pc.split_pattern(texts, self.delimiter)
        return cells if np.array_equal(cells.offsets, np.arange(len(rows) + 1) * width) else None

    def _split(self, row: str) -> list[str]:
        if self.quote in row:
            line = row.strip().replace("\t", BLANK) if self.delimiter == BLANK else row
            # Where tabs or blanks part the cells, quotes that break CSV's rules are text.
            with contextlib.suppress(csv.Error):
                return next(self.reader([line], strict=self.delimiter.isspace()))
        return row.split(None if self.delimiter == BLANK else self.delimiter)


def rows_in(text: str) -> list[str]:
    """Return the lines. A quoted cell of several goes into its first, and empties the others."""
    lines, searched = text.rstrip("\n").split("\n"), 0
    for start, line in enumerate(lines if '"' in text else ()):
        if line.count('"') % 2 == 0 or start < searched or line.startswith("# "):
            continue
        for delimiter in MARKS + BLANK if delimiter_of(line) == BLANK else MARKS:
            reader = Dialect(delimiter).reader(f"{lines[x]}\n" for x in range(start, len(lines)))
            with contextlib.suppress(csv.Error):
                # Two stray quotes would swallow the samples between them.
                if not any(map(_SWALLOWED.search, next(reader))) and (count := reader.line_num) > 1:
                    row = "\n".join(lines[start : start + count])
                    lines[start : start + count] = [row] + [""] * (count - 1)
                    break
            searched = max(searched, start + reader.line_num - 1)
    return lines


def delimiter_of(row: str) -> str:
    """Return the mark behind the path, or else the first that stands outside of quotes."""
    row = row.strip().rstrip(MARKS + BLANK)
    if (end := PATH_END.search(row)) and (rest := row[end.end() :].lstrip("\"' ")):
        return rest[0] if rest[0] in MARKS else BLANK
    outside = "".join(row.split('"')[::2])
    return next((mark for mark in MARKS if mark in outside), BLANK)


def dialect_of(request: Request, probe: Sequence[str], above: str, where: str) -> Dialect:
    """Return the dialect of these samples. `above` is the row before them, if there is one."""
    root, delimiter = Root(request.root, request.watch), mode(map(delimiter_of, probe))
    # Rows whose cells behind the path are empty show the header's delimiter only at their ends.
    if delimiter == BLANK and any(row.rstrip(BLANK).endswith(delimiter_of(above)) for row in probe):
        delimiter = delimiter_of(above)
    dialect = Dialect(delimiter, "'" if re.search(f"{SUFFIX}'", probe[0]) else '"')
    has_pairs = all(map(_PAIRS.search, probe)) and not above
    if has_pairs and request.assumed.get("decimal") != "comma":
        doubt = f"{where}: the commas could part x and y, which need blanks, or be decimal marks"
        raise unsettled(doubt, "decimal", "comma")
    if delimiter != BLANK:
        return dialect
    heads = [row[: end.end()].strip() for row in probe if (end := PATH_END.search(row))]
    if heads and heads[0][0] != dialect.quote:
        dialect = replace(dialect, lead=_lead(heads, root))
    tails = [dialect.cells(row)[dialect.lead + 1 :] or [""] for row in probe]
    return replace(dialect, has_phrase=_is_phrase(request, tails, above, dialect.lead, root))


def _lead(heads: list[str], root: Root) -> int:
    """Return how many words stand before the path. Only the files tell `1 a.jpg` from a name."""
    rows = [head.split() for head in heads]
    if min(map(len, rows)) < 2 or any(root.knows(clean_path(head)) for head in heads[:8]):
        return 0
    numbers = min(len(list(itertools.takewhile(is_number, row))) for row in rows)
    return numbers or (min(map(len, rows)) - 1 if root.knows(clean_path(rows[0][-1])) else 0)


def _is_phrase(request: Request, tails: list[list[str]], above: str, lead: int, root: Root) -> bool:
    """Return whether the words behind the paths are one cell, and not columns."""
    first, last = (mode(_sort_of(tail[end]) for tail in tails) for end in (0, -1))
    if request.format == "class":
        return mode(sum(map(is_number, tail)) for tail in tails) < 2
    if last == "path":
        return first == "word" and not root.knows(clean_path(tails[0][-1]))
    names, widths = len(above.split()) - lead - 1, list(map(len, tails))
    is_grid = mode(widths) > 1 and names != 1 and (len(set(widths)) == 1 or names == mode(widths))
    return first == last == "word" and not is_grid


def _sort_of(cell: str) -> str:
    is_value = is_number(cell) or is_split(cell) or cell.lower() in BLANKS
    return "path" if PATH.search(cell) else "value" if is_value else "word"
