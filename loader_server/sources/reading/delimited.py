"""Read any list with a sample in each row, whose cells stand between blanks or a delimiter."""

import array
import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.sources import notation
from loader_server.sources.notation import PATH, PATH_END, SUFFIX, clean_path, is_number, names_path
from loader_server.sources.reading import foreign
from loader_server.sources.reading.rows import UNUSUAL, Hint, Request, Rows, rows_of
from loader_server.sources.spec import ambiguous
from loader_server.storage.roots import Root
from loader_server.storage.watch import is_image

# The default would refuse a long text in quotes.
csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))

_BLANK, _MARKS = " ", "\t;,|"
_PROBE, _MOST_COLUMNS, _CELLS_AT_ONCE = 200, 1 << 15, 1 << 16
# This matches a row that has more cells after its path.
_LABELLED = re.compile(rf"""{SUFFIX}["']?(?:[\t,;|]| +[^\s"'])""")
# This starts a comment behind the cells. `Room #1` is a name.
_COMMENT = re.compile(r"(?<=\d)\s+#|\s#(?!\d)")
# A cell in quotes that holds this has swallowed the next sample, between two stray quotes.
_SWALLOWED = re.compile(rf"\n.*(\t|{SUFFIX}[,;])")
_PAIRS = re.compile(rf"{SUFFIX}(( +-?\d+,-?\d+)+|(\t-?\d+,-?\d+){{2,}})\s*$")
# CelebA's first line is the number of samples. pandas writes 0, 1, 2 for columns without names.
_COUNT = re.compile(r"\W*\d+\W*")
_NO_NAMES = re.compile(r"\W*(\d+|(0\W+1|1\W+2)(\W+\d+)*)\W*")


@dataclass
class Dialect:
    """How a row falls into cells.

    Between blanks, the path may hold blanks itself, and `lead` cells stand before it. If the list
    `has_phrase`, all that follows the path is one cell, as a name or a caption is.
    """

    delimiter: str
    quote: str = '"'
    lead: int = 0
    has_phrase: bool = False

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        marks: dict[str, Any] = {"delimiter": self.delimiter, "quotechar": self.quote}
        return csv.reader(lines, skipinitialspace=True, strict=strict, **marks)

    def cells(self, row: str) -> list[str]:
        if self.delimiter != _BLANK:
            return [cell.strip() for cell in self._split(row)]
        *cells, rest = row.strip().split(None, self.lead) or [""]
        if rest[:1] != self.quote and (end := PATH_END.search(rest)):
            cells.append(rest[: end.end()])
            rest = _COMMENT.split(rest[end.end() :])[0].strip(_MARKS + _BLANK)
        elif self.has_phrase and (words := self._split(rest)) and rest.startswith(words[0]):
            cells, rest = words[:1], rest.removeprefix(words[0]).strip()
        words = self._split(rest)
        return cells + ([rest] if self.has_phrase and cells and len(words) > 1 else words)

    def plain_cells(self, rows: list[str], width: int) -> pa.ListArray | None:
        """Return the cells of many rows quickly, if each is a sample that has `width` of them."""
        texts = pc.utf8_trim(pa.array(rows, pa.string()), _BLANK)
        marks = f"|[#,;|{self.quote}]" if self.delimiter == _BLANK else ""
        if pc.any(pc.match_substring_regex(texts, f'^[{_MARKS} "]*$|^\\s*#{marks}')).as_py():
            return None
        if self.delimiter == _BLANK:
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
            line = row.strip().replace("\t", _BLANK) if self.delimiter == _BLANK else row
            # Where tabs or blanks part the cells, quotes that break CSV's rules are text.
            with contextlib.suppress(csv.Error):
                return next(self.reader([line], strict=self.delimiter.isspace()))
        return row.split(None if self.delimiter == _BLANK else self.delimiter)


def read(request: Request) -> Rows:
    return _ListReader(request).read()


class _ListReader:
    """Reads a list from top to bottom. A line is known by its index, which counts from 0."""

    def __init__(self, request: Request) -> None:
        self.request, self.root = request, Root(request.root, request.watch)
        self.lines = _rows_in(request.text())
        foreign.refuse(request.path)
        top = dict(itertools.islice(self._filled(range(len(self.lines))), _PROBE))
        start = _first_sample(list(top.values()))
        if start >= len(top):
            raise LoaderError(f"{printable(request.path)} lists no samples. It needs one a line.")
        first = list(top)[start]
        # These are the lines above the first sample. A comment there may be numpy's header.
        self.above = dict(itertools.islice(top.items(), start))
        if not self.above and first and _is_header(text := self.lines[first - 1].strip("# \t")):
            self.above = {first - 1: text}
        probe = self._probe(first)
        self.dialect = self._dialect(probe, first)
        self.samples = list(map(self.dialect.cells, probe))
        # This row has the usual width, and a cell wherever any such row has one.
        width = mode(map(len, self.samples))
        columns = zip(*(cells for cells in self.samples if len(cells) == width), strict=True)
        self.usual = [next(filter(None, column), "") for column in columns]

    def read(self) -> Rows:
        is_counted = any(map(_COUNT.fullmatch, self.above.values()))
        start, header, units, titles = self._header(is_counted)
        names = header or [str(number + 1) for number in range(_filled_width(self.usual))]
        if len(names) > _MOST_COLUMNS:
            count = f"{len(names):,} columns, past the limit of {_MOST_COLUMNS:,}"
            raise LoaderError(f"{printable(self.request.path)} has {count}. {UNUSUAL}")
        # A row may end early where only texts are missing, or where an editor has trimmed its tabs.
        numeric = [index + 1 for index, cell in enumerate(self.usual) if is_number(cell)]
        least = 0 if self.dialect.delimiter == "\t" and header else max(numeric, default=0)
        rows = self._rows(start, names, least)
        if not header and len(rows.faults) > max(2, len(rows) / 4):
            raise LoaderError(
                f"{rows.where(min(rows.faults))}: this row and many more don't have {len(names)} "
                f"cells, as the others do. Write one class or box a row. {UNUSUAL}"
            )
        mark = self._decimal_mark()
        for name, unit in zip(names, itertools.chain(units, itertools.repeat("")), strict=False):
            unit = "".join(notation.tokens(unit)[-1:])
            rows.hints[name] = Hint(is_written=True, decimal=mark, unit=unit)
        rows.format = "celeba" if is_counted else "csv"
        rows.remarks = [f"{self._where(index)} is taken for a title." for index in titles]
        return rows

    def _where(self, index: int) -> str:
        return location(self.request.path, index + 1)

    def _filled(self, indices: range, dialect: Dialect | None = None) -> Iterator[tuple[int, str]]:
        """Yield those of these lines that are neither empty nor a comment."""
        assumed = self.request.assumed.get("hash")
        for index in indices:
            line = self.lines[index]
            if (text := line.strip())[:1] != "#":
                is_sample = bool(text.strip(f'{_MARKS} "'))
            elif assumed or not text[1:2].strip():
                is_sample = assumed == "sample" and bool(text[1:2].strip())
            else:
                cells = map(clean_path, (dialect or Dialect(_delimiter_of(text))).cells(text))
                is_sample = self.root.knows(first := next(cells))
                others = filter(PATH.search, cells if dialect and not PATH.search(first) else ())
                if any(map(self.root.knows, others)):
                    raise ambiguous(f"{self._where(index)}: this may be a comment", "hash")
            if is_sample:
                yield index, line

    def _probe(self, first: int) -> list[str]:
        """Return rows from all over the list, without bare paths if other rows have labels."""
        indices = range(first, len(self.lines), len(self.lines) // _PROBE + 1)
        probe = [text for _, text in self._filled(indices)]
        labelled = list(filter(_LABELLED.search, probe))
        if len(labelled) == sum(1 for text in probe if PATH_END.search(text)):
            return probe
        if len(labelled) < 2:
            # Among so many paths, a stray `a.jpg (1).jpg` is a name and no pair.
            every = itertools.islice(self.lines, first, None)
            texts = (text for text in every if not is_image(text) and text[:1] != "#")
            labelled = list(itertools.islice(filter(_LABELLED.search, texts), _PROBE))
        return labelled if len(labelled) > 1 else probe

    def _dialect(self, probe: list[str], first: int) -> Dialect:
        above, delimiter = next(reversed(self.above.values()), ""), mode(map(_delimiter_of, probe))
        # Rows whose cells behind the path are empty show the header's delimiter only at their ends.
        ends = {row.rstrip(_BLANK)[-1:] for row in probe}
        if delimiter == _BLANK and _delimiter_of(above) in ends:
            delimiter = _delimiter_of(above)
        dialect = Dialect(delimiter, "'" if re.search(f"{SUFFIX}'", probe[0]) else '"')
        has_pairs = all(map(_PAIRS.search, probe)) and not above
        if has_pairs and self.request.assumed.get("decimal") != "comma":
            doubt = "the commas could part x and y, which need blanks, or be decimal marks"
            raise ambiguous(f"{self._where(first)}: {doubt}", "decimal", "comma")
        if delimiter != _BLANK:
            return dialect

        def exists(path: str) -> bool:
            return self.root.knows(clean_path(path))

        # Only the files tell an id and a path, as in `1 a.jpg`, from a name with a blank.
        heads = [row[: end.end()].strip() for row in probe if (end := PATH_END.search(row))]
        fewest = min((len(head.split()) for head in heads), default=0)
        if fewest > 1 and heads[0][0] != dialect.quote and not any(map(exists, heads[:8])):
            numbers = min(len(list(itertools.takewhile(is_number, x.split()))) for x in heads)
            dialect.lead = numbers or (fewest - 1 if exists(heads[0].split()[-1]) else 0)
        tails = [dialect.cells(row)[dialect.lead + 1 :] or [""] for row in probe]
        starts_with, ends_with = (mode(_sort_of(tail[end]) for tail in tails) for end in (0, -1))
        if self.request.format == "class":
            dialect.has_phrase = mode(sum(map(is_number, tail)) for tail in tails) < 2
        elif ends_with == "path":
            dialect.has_phrase = starts_with == "word" and not exists(tails[0][-1])
        elif starts_with == ends_with == "word":
            named, widths = len(above.split()) - dialect.lead - 1, list(map(len, tails))
            is_grid = mode(widths) > 1 and (len(set(widths)) == 1 or named == mode(widths))
            dialect.has_phrase = named == 1 or not is_grid
        return dialect

    def _header(self, is_counted: bool) -> tuple[int, list[str], list[str], list[int]]:
        """Return the line where the samples start, any names and units, and the titles' lines."""
        split = Dialect(self.dialect.delimiter, self.dialect.quote).cells
        texts = {index: text for index, text in self.above.items() if not _NO_NAMES.fullmatch(text)}
        rows = {index: [" ".join(x.split()) for x in split(text)] for index, text in texts.items()}
        is_wanted = self.request.format in (None, "csv", "celeba")
        is_sure = is_counted or self.request.format is not None
        found = {index: self._names(row, is_sure) for index, row in rows.items() if is_wanted}
        ranks = {x: (sum(map(_is_known, y)), sum(map(bool, y))) for x, y in found.items() if y}
        best = max(ranks, key=ranks.__getitem__, default=-1)
        start, units = max(self.above, default=-1) + 1, list[str]()
        for index, row in ((index, row) for index, row in rows.items() if index > best):
            if ranks and not units and _are_units(row, self.usual):
                units = row
            elif ranks or _is_sample(row, self.usual):
                start = index
                break
            elif is_wanted and (is_counted and len(rows) == 1 or not self._is_title(texts[index])):
                raise LoaderError(
                    f"{self._where(index)}: this could be a title or the columns' names. Start a "
                    f"title with #. A header needs a name for each of the "
                    f"{_filled_width(self.usual)} cells, and --format csv if we know none of them."
                )
        names, titles = found.get(best, []), [x for x in rows if x < (best if ranks else start)]
        # A name that repeats gets the cell above it as a prefix, so `x` below `nose` is `nose_x`.
        for row in (rows[x] for x in reversed(titles) if names and len(rows[x]) >= len(names)):
            counts = Counter(filter(None, names))
            # A merged cell is saved in the first of its columns.
            groups = itertools.accumulate(row, lambda left, cell: cell or str(left))
            triples = zip(row, groups, names, strict=False)
            names = [f"{group}_{x}" if counts[x] > 1 else x or cell for cell, group, x in triples]
        names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
        if twice := [printable(name) for name, count in Counter(names).items() if count > 1]:
            where = self._where(best)
            raise LoaderError(f"{where}: two columns are called {twice[0]}. Rename one.")
        return start, names, units, titles

    def _names(self, row: list[str], is_sure: bool) -> list[str]:
        """Return a name for each column, or none if this row is no header."""
        filled, width = _filled_width(row), _filled_width(self.usual)
        has_known = any(map(_is_known, row))
        if self.dialect.delimiter == _BLANK:
            is_sure = is_sure or names_path(row[0]) or any(map(_is_known, row[1:]))
            fits = filled == width
        else:
            is_sure = is_sure or has_known or len(row[0].split()) < 3
            fits = filled <= len(self.usual) and width <= len(row) or filled > width and has_known
        if not is_sure or filled < 2 or any(map(is_number, row)) and not has_known:
            return []
        # R and CelebA leave the first column without a name.
        names_first = names_path(row[0]) and PATH_END.search(self.usual[0])
        if filled == width - 1 and len(row) < len(self.usual) and not names_first:
            return ["", *row[:filled]]
        return row[: max(filled, width)] if fits else []

    def _is_title(self, text: str) -> bool:
        """Return whether a row has neither the samples' delimiter nor mostly names that we know."""
        words = re.split(rf"[\s{_MARKS}]+", text := text.strip(_MARKS + _BLANK))
        is_parted = self.dialect.delimiter != _BLANK and self.dialect.delimiter in text
        return not is_parted and (len(words) < 2 or 2 * sum(map(_is_known, words)) < len(words))

    def _rows(self, start: int, names: list[str], least: int) -> Rows:
        """Return the rows from this line on. A row with fewer than `least` cells is bad.

        A row that ends with its path is not, as it is plain which cells it lacks. Those are null.
        """
        bare = next((index + 1 for index, cell in enumerate(self.usual) if PATH.search(cell)), 1)
        repeated = {text for index, text in self.above.items() if index < start}
        lines, faults, unlabelled, width = array.array("q"), {}, [], len(names)
        # Growing buffers hold each cell once. Joining a column's pieces would take twice as much.
        is_large = sum(map(len, self.lines)) >= 1 << 29  # A character takes up to four bytes.
        code, kind = ("q", pa.LargeStringArray) if is_large else ("i", pa.StringArray)
        buffers = [(array.array(code, [0]), bytearray()) for _ in names]
        for first in range(start, len(self.lines), step := _CELLS_AT_ONCE // width + 1):
            texts = self.lines[first : first + step]
            indices = np.arange(first, first + len(texts))
            cells = self.dialect.plain_cells(texts, width) if repeated.isdisjoint(texts) else None
            if cells is None:
                filled = self._filled(range(first, first + len(texts)), self.dialect)
                kept = {index: self.dialect.cells(x) for index, x in filled if x not in repeated}
                indices = np.array(list(kept), np.int64)
                cells = pa.array(kept.values(), pa.list_(pa.string()))
            flat = pa.concat_arrays([pc.utf8_trim_whitespace(cells.values), pa.array([""])])
            starts, counts = np.array(cells.offsets[:-1]), np.diff(cells.offsets)
            for row in np.flatnonzero((counts < least) | (counts > width)).tolist():
                if counts[row] == bare:
                    unlabelled.append(len(lines) + row)
                elif counts[row] < least or _filled_width(cells[row].as_py()) > width:
                    message = f"it has {counts[row]} cells, and the other rows {width}. Correct it."
                    faults[len(lines) + row] = "wrong number of fields", message
            for place, (ends, text) in enumerate(buffers):
                column = flat.take(np.where(place < counts, starts + place, len(flat) - 1))
                offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1)
                ends.frombytes(np.add(offsets[1:], len(text), dtype=code).tobytes())
                text += column.buffers()[2][: offsets[-1]]
            lines.frombytes((indices + 1).tobytes())
        columns = [kind.from_buffers(len(lines), *map(pa.py_buffer, parts)) for parts in buffers]
        if unlabelled:
            is_null = np.isin(np.arange(len(lines)), unlabelled)
            columns[bare:] = [pc.if_else(is_null, None, column) for column in columns[bare:]]
        rows = rows_of(self.request.path, "csv", pa.table(columns, names), lines)
        rows.faults = faults
        return rows

    def _decimal_mark(self) -> str:
        """Return the decimal mark that all clear cells agree on, if there is one."""
        cells = (cell for row in self.samples for cell in row if "." in cell or "," in cell)
        found, delimiter = {x: notation.decimal_marks(x) for x in cells}, self.dialect.delimiter
        sure = {marks[0] for marks in found.values() if len(marks) == 1}
        unclear = [printable(cell) for cell, marks in found.items() if len(marks) == 2]
        # Where semicolons part the cells, even a point may stand before thousands.
        if delimiter == ";" and unclear and not sure and "decimal" not in self.request.assumed:
            doubt = f"the mark in {unclear[0]} could be a decimal one or separate thousands"
            raise ambiguous(f"{printable(self.request.path)}: {doubt}", "decimal")
        # Between commas, a cell such as "1,2" says nothing of the other columns.
        return sure.pop() if sure == {"point"} or sure == {"comma"} and delimiter != "," else ""


def _rows_in(text: str) -> list[str]:
    """Return the lines. A quoted cell of several goes into its first, and empties the others."""
    lines, searched = text.rstrip("\n").split("\n"), 0
    for start, line in enumerate(lines if '"' in text else ()):
        if line.count('"') % 2 == 0 or start < searched or line.startswith("# "):
            continue
        for delimiter in _MARKS + _BLANK if _delimiter_of(line) == _BLANK else _MARKS:
            reader = Dialect(delimiter).reader(f"{lines[x]}\n" for x in range(start, len(lines)))
            with contextlib.suppress(csv.Error):
                if not any(map(_SWALLOWED.search, next(reader))) and (count := reader.line_num) > 1:
                    row = "\n".join(lines[start : start + count])
                    lines[start : start + count] = [row] + [""] * (count - 1)
                    break
            searched = max(searched, start + reader.line_num - 1)
    return lines


def _delimiter_of(row: str) -> str:
    """Return the mark behind the path, or else the first that stands outside of quotes."""
    row = row.strip().rstrip(_MARKS + _BLANK)
    if (end := PATH_END.search(row)) and (rest := row[end.end() :].lstrip("\"' ")):
        return rest[0] if rest[0] in _MARKS else _BLANK
    outside = "".join(row.split('"')[::2])
    return next((mark for mark in _MARKS if mark in outside), _BLANK)


def _first_sample(rows: Sequence[str]) -> int:
    """Return the index of the first row with a path or, among bare ids, of the one below names."""
    if any(map(PATH_END.search, rows)):
        return next(index for index, row in enumerate(rows) if PATH_END.search(row))
    cells = [Dialect(_delimiter_of(row)).cells(row) for row in rows[:8]]
    are_worded = [not any(map(is_number, row)) for row in cells]
    for index, row in enumerate(cells):
        if are_worded[index] and (any(map(names_path, row[:1])) or sum(map(_is_known, row)) > 1):
            return index + (2 if are_worded[index + 1 : index + 3] == [True, False] else 1)
    return int(are_worded[:2] == [True, False] and "/" not in rows[0])


def _is_known(name: str) -> bool:
    """Return whether a row with this cell is more likely a header than a title or a sample."""
    said = notation.words(name)
    is_coordinate = len(said) < 5 and not {"x", "y", "cx", "cy"}.isdisjoint(said[:1] + said[-1:])
    is_side = notation.says_only(name, "box", "left", "top", "right", "bottom", "width", "height")
    is_role = names_path(name) or notation.names_class(name) or notation.names_split(name)
    return is_coordinate or is_side or is_role


def _is_header(comment: str) -> bool:
    names = Dialect(delimiter := _delimiter_of(comment)).cells(comment)
    are_names = any(map(names_path, names)) and (delimiter != _BLANK or all(map(_is_known, names)))
    return are_names and not PATH_END.search(comment)


def _are_units(row: Sequence[str], usual: Sequence[str]) -> bool:
    """Return whether a row has no number, and a word where the samples have a number."""
    pairs = zip(row, usual, strict=False)
    has_word = any(is_number(below) and x.lower() not in notation.BLANKS for x, below in pairs)
    return has_word and not any(map(is_number, row))


def _is_sample(row: Sequence[str], usual: Sequence[str]) -> bool:
    has_numbers = len(row) == len(usual) and is_number(row[-1]) and is_number(usual[-1])
    return has_numbers or bool(re.search(r"^\S*(\w\.[a-zA-Z]\w+$|\w[/\\]\w)", row[0]))


def _sort_of(cell: str) -> str:
    is_value = is_number(cell) or notation.is_split(cell) or cell.lower() in notation.BLANKS
    return "path" if PATH.search(cell) else "value" if is_value else "word"


def _filled_width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=1)
