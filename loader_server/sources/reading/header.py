"""Which of the rows above a list's samples name its columns, and which are titles or units."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.sources.column_names import is_known, names_path
from loader_server.sources.reading.dialect import BLANK, MARKS, Dialect, delimiter_of
from loader_server.sources.reading.notation import BLANKS, PATH_END, is_number
from loader_server.sources.reading.rows import Request

# A line's number, from 1, and its text.
Line = tuple[int, str]
# CelebA's first line counts the samples, and pandas counts the columns that have no names.
_COUNT = re.compile(r"\W*\d+\W*")
_NO_NAMES = re.compile(r"\W*(\d+|(0\W+1|1\W+2)(\W+\d+)*)\W*")


@dataclass(frozen=True)
class HeaderRows:
    """The samples start behind the line `end`. A list without a header has no `names`."""

    end: int
    names: Sequence[str]
    units: Sequence[str]
    titles: Sequence[int]
    is_counted: bool


def first_sample(rows: Sequence[str]) -> int:
    """Return the index of the first row with a path or, among bare ids, of the one below names."""
    if any(map(PATH_END.search, rows)):
        return next(index for index, row in enumerate(rows) if PATH_END.search(row))
    cells = [Dialect(delimiter_of(row)).cells(row) for row in rows[:8]]
    are_worded = [not any(map(is_number, row)) for row in cells]
    for index, row in enumerate(cells):
        if are_worded[index] and (any(map(names_path, row[:1])) or sum(map(is_known, row)) > 1):
            return index + (2 if are_worded[index + 1 : index + 3] == [True, False] else 1)
    return int(are_worded[:2] == [True, False] and "/" not in rows[0])


def header_of(
    request: Request, above: list[Line], dialect: Dialect, sample: list[str]
) -> HeaderRows:
    """Return the header among the rows `above` the first path. `sample` is a usual row."""
    is_counted = any(_COUNT.fullmatch(text) for _, text in above)
    is_sure, width = is_counted or request.format is not None, filled_width(sample)
    split = Dialect(dialect.delimiter, dialect.quote).cells
    texts = {line: text for line, text in above if not _NO_NAMES.fullmatch(text)}
    rows = {line: [" ".join(cell.split()) for cell in split(text)] for line, text in texts.items()}
    is_wanted = request.format in (None, "csv", "celeba")
    found = {line: _names(row, sample, dialect, is_sure) for line, row in rows.items() if is_wanted}
    ranks = {x: (sum(map(is_known, row)), sum(map(bool, row))) for x, row in found.items() if row}
    best = max(ranks, key=ranks.__getitem__, default=0)
    end = above[-1][0] if above else 0
    units: list[str] = []
    for line, row in rows.items():
        if line <= best:
            continue
        if best and not units and _are_units(row, sample):
            units = row
        elif best or _is_sample(row, sample):
            end = line - 1
            break
        elif is_wanted and (is_counted and len(rows) == 1 or not _is_title(texts[line], dialect)):
            raise LoaderError(
                f"{location(request.path, line)}: this could be a title or the columns' names. "
                f"Start a title with #. A header needs a name for each of the {width} cells of a "
                "row, and --format csv if we know none of them."
            )
    upper = [row for line, row in rows.items() if line < best and len(row) >= len(found[best])]
    names = _distinct(_stacked(upper, found[best]), location(request.path, best)) if best else ()
    titles = [line for line in rows if line < (best or end + 1)]
    return HeaderRows(end, names, units, titles, is_counted)


def filled_width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=1)


def _is_title(text: str, dialect: Dialect) -> bool:
    """Return whether a row has neither the samples' delimiter nor mostly names that we know."""
    words = re.split(rf"[\s{MARKS}]+", text := text.strip(MARKS + BLANK))
    is_parted = dialect.delimiter != BLANK and dialect.delimiter in text
    return not is_parted and (len(words) < 2 or 2 * sum(map(is_known, words)) < len(words))


def _names(row: list[str], sample: list[str], dialect: Dialect, is_sure: bool) -> list[str]:
    """Return a name for each column, or none if this row is no header."""
    filled, width, has_known = filled_width(row), filled_width(sample), any(map(is_known, row))
    if dialect.delimiter == BLANK:
        is_sure = is_sure or names_path(row[0]) or any(map(is_known, row[1:]))
        fits = filled == width
    else:
        is_sure = is_sure or has_known or len(row[0].split()) < 3
        fits = filled <= len(sample) and width <= len(row) or filled > width and has_known
    if not is_sure or filled < 2 or any(map(is_number, row)) and not has_known:
        return []
    # R and CelebA leave the first column without a name.
    names_first = names_path(row[0]) and PATH_END.search(sample[0])
    if filled == width - 1 and len(row) < len(sample) and not names_first:
        return ["", *row[:filled]]
    return row[: max(filled, width)] if fits else []


def _are_units(row: Sequence[str], sample: Sequence[str]) -> bool:
    """Return whether a row has no number, and a word where the samples have a number."""
    pairs = zip(row, sample, strict=False)
    has_word = any(is_number(below) and cell.lower() not in BLANKS for cell, below in pairs)
    return has_word and not any(map(is_number, row))


def _is_sample(row: Sequence[str], sample: Sequence[str]) -> bool:
    has_numbers = len(row) == len(sample) and is_number(row[-1]) and is_number(sample[-1])
    return has_numbers or bool(re.search(r"^\S*(\w\.[a-zA-Z]\w+$|\w[/\\]\w)", row[0]))


def _stacked(above: Sequence[list[str]], names: list[str]) -> list[str]:
    """Return the names, where those that repeat take the rows above them along: `nose` and `x`."""
    for row in reversed(above):
        counts = Counter(filter(None, names))
        # A merged cell is saved in the first of its columns.
        groups = itertools.accumulate(row, lambda left, cell: cell or str(left))
        names = [
            f"{group}_{name}" if counts[name] > 1 else name or cell
            for cell, group, name in zip(row, groups, names, strict=False)
        ]
    return names


def _distinct(names: Sequence[str], where: str) -> list[str]:
    names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise LoaderError(f"{where}: two columns are called {printable(name)}. Rename one.")
    return names
