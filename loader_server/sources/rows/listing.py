"""A text list, taken apart: what stands above the samples, and the path in each row."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.column_names import is_known, names_path, words
from loader_server.sources.roots import Root
from loader_server.sources.rows import cells, notation, text
from loader_server.sources.table import Problem, location
from loader_server.sources.watch import IMAGE_SUFFIXES

SUFFIX = rf"\.(?i:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)})"
IMAGE_END = re.compile(rf"""{SUFFIX}(?=["']?(?:[\s,;|]|$))""")
ARRAY_END = re.compile(r"""\.(?i:npy)(?=["']?(?:[\s,;|]|$))""")
_BREAK = re.compile(r"[\t,;]")
_MARK = re.compile(r"[\s,;|]")
# `Room #1` is a name.
_COMMENT = re.compile(r"(?<=\d)\s+#|\s#(?!\d)")
_PROBE = 200

# A line's number and its text, which holds line ends where a cell in quotes does.
Row = tuple[int, str]


@dataclass(frozen=True)
class Listing:
    """`comments` start with `#`. `problems` are rows among the samples that name no image."""

    file: str
    root: Root
    preamble: list[Row]
    rows: list[Row]
    comments: list[Row]
    problems: list[Problem]

    @functools.cached_property
    def probe(self) -> list[str]:
        """Rows from all over the list, to tell its format by."""
        return [row.strip() for _, row in self.rows[:: len(self.rows) // _PROBE + 1]]

    @property
    def where(self) -> str:
        return location(self.file, self.rows[0][0])

    @functools.cached_property
    def quote(self) -> str:
        """Python's `repr` and some databases put paths in single quotes."""
        return "'" if re.search(f"{SUFFIX}'", self.probe[0]) else '"'

    @functools.cached_property
    def path_leads(self) -> bool:
        """Whether no cell stands before the path. Only the files tell `1 a.jpg` from a name."""
        heads = [row[: end.end()] for row in self.probe if (end := IMAGE_END.search(row))]
        parted = [head for head in heads if _MARK.search(head) and head[0] not in "\"'"]
        parted += [head for head in heads if head[0] == '"' and head.count('"') > 1]
        if len(parted) <= len(heads) / 2 or any(self.root.knows(clean_path(h)) for h in parted):
            return True
        parts = _MARK.split(parted[0])
        last = clean_path(parts[-1].strip("\"'"))
        is_cell = notation.is_number(parts[0]) or self.root.knows(last)
        return not (is_cell or all(map(_BREAK.search, parted)))


def read_rows(file: str, root: Root, assumed: Assumptions) -> tuple[list[Row], list[Row]]:
    """The rows that hold anything, and the comments."""
    rows, comments = [], []
    for row in _records(_read_lines(file, assumed)):
        if row[1][:1].isalnum():  # As nearly all do.
            rows.append(row)
        elif row[1].lstrip()[:1] == "#" and not _is_sample(row[1], root, assumed):
            comments.append(row)
        elif not text.is_empty(row[1]):
            rows.append(row)
    if not rows:
        raise LoaderError(f"{printable(file)} lists no samples. It needs one on each line.")
    return rows, comments


def take_apart(file: str, root: Root, rows: list[Row], comments: list[Row]) -> Listing:
    start = _first_sample(rows)
    if start == len(rows):
        raise LoaderError(
            f"{location(file, rows[-1][0])}: no sample follows this header. The list needs one on "
            "each line."
        )
    samples, problems = _without_strays(file, rows[start:], rows[:start], root)
    return Listing(file, root, rows[:start], samples, comments, problems)


def read_text(file: str, assumed: Assumptions, has_lines: Callable[[str], bool] = bool) -> str:
    content, encoding = text.read(file, assumed.get("encoding"), has_lines)
    if encoding == text.WINDOWS and not content.isascii():
        doubt = f"{printable(file)} is not UTF-8, so it is read as Windows-1252."
        assumed.settle("encoding", encoding, doubt, "NAME, such as shift_jis")
    return content


def _read_lines(file: str, assumed: Assumptions) -> list[str]:
    try:
        return text.lines_of(read_text(file, assumed), file)
    except text.LongLine as error:
        raise _long_text(error) or error from None


def _long_text(error: text.LongLine) -> LoaderError | None:
    """If one cell makes most of the line, an error that names its column."""
    above = (row for row in error.above if not text.is_empty(row) and row[0] != "#")
    first = next(above, error.start[:_PROBE])
    delimiter = cells.delimiter_of(first)
    sizes = [len(cell.encode()) for cell in cells.split(error.start, delimiter)]
    if len(sizes) < 2 or max(sizes) < limits.LINE_BYTES / 2:
        return None
    at, names = sizes.index(max(sizes)), cells.split(first, delimiter)
    is_named = at < len(names) and not IMAGE_END.search(first)
    return LoaderError(
        f"{error.where}: the text in column {printable(names[at], 60) if is_named else at + 1} "
        "takes the line past the limit of 1 MiB. Shorten it, or close its quotes."
    )


def _records(lines: list[str]) -> list[Row]:
    """The lines, joined where a cell in quotes goes on."""
    rows, end = list(enumerate(lines, 1)), 0
    for at in [at for at, line in enumerate(lines) if '"' in line and line.count('"') % 2]:
        if at < end or lines[at].startswith("# "):
            continue
        found, count = cells.record_at(lines, at)
        # Two stray quotes would swallow the samples between them.
        is_stray = any(
            "\n" in cell and ("\t" in cell or IMAGE_END.search(cell) and _BREAK.search(cell))
            for cell in found
        )
        if not is_stray:
            end = at + count
            rows[at:end] = [(at + 1, "\n".join(lines[at:end]))] + [(0, "")] * (count - 1)
    return rows


def _is_sample(row: str, root: Root, assumed: Assumptions) -> bool:
    """Whether a line that starts with `#` is no comment: it is one where it names no file."""
    row = row.strip()
    if assumed.get("hash"):
        return assumed.get("hash") == "sample" and not row[1:2].isspace()
    path = split_path(row)[0]
    return root.has(path) or lacks_ending(path) and bool(root.with_endings(path))


def lacks_ending(path: str) -> bool:
    return not path.lower().endswith(IMAGE_SUFFIXES)


def _first_sample(rows: list[Row]) -> int:
    texts = [row for _, row in rows[:_PROBE]]
    has_endings = any(map(IMAGE_END.search, texts))
    for at, row in enumerate(texts):
        first, *others = cells.split(row, cells.delimiter_of(row)) or [""]
        numbers = cells.filled(row)[1:]
        if IMAGE_END.search(row) or re.fullmatch(r"\S*[/\\]\S*", first):
            return at
        if _are_names(first, others):
            if not has_endings and not any(map(notation.is_number, numbers[:1])):
                return at + (2 if _starts_with_units(texts[at + 1 :]) else 1)
        elif _are_values(numbers, may_count_columns=has_endings or not first):
            return at
    # No name has a known ending, so only a row without any number can stand above the samples.
    return next((at for at, row in enumerate(texts[:3]) if _has_number(cells.filled(row)[1:])), 0)


def _starts_with_units(rows: list[str]) -> bool:
    """A row without numbers, above one that has some."""
    return [_has_number(cells.filled(row)) for row in rows[:2]] == [False, True]


def _has_number(row: list[str]) -> bool:
    return any(map(notation.is_number, row))


def _are_names(first: str, others: list[str]) -> bool:
    # Behind an id, `photo` is a class.
    later = [name for name in others if len(others) > 1 or words(name) != ("image",)]
    is_named = bool(others) and any(map(names_path, [first, *later]))
    return is_named or sum(map(is_known, [first, *others])) > 1


def _are_values(row: list[str], may_count_columns: bool) -> bool:
    """Several numbers, unless they count up as a header's do."""
    is_header = may_count_columns and notation.counts_up(row)
    return len(row) > 1 and all(map(notation.is_number, row)) and not is_header


def _without_strays(
    file: str, rows: list[Row], preamble: list[Row], root: Root
) -> tuple[list[Row], list[Problem]]:
    """A repeated header or a row of totals must neither sway a guess nor become a class."""
    has_ending, above = IMAGE_END.search, {row.strip() for _, row in preamble}
    others = {line: row for line, row in rows if "/" not in row and not has_ending(row)}
    repeated = {line for line, row in others.items() if row.strip() in above}
    problems = []
    if len(others) - len(repeated) < len(rows) / 2:  # Or else the list names its images by ids.
        unknown = ((line, row) for line, row in others.items() if line not in repeated)
        problems = list(_without_images(file, unknown, root))
    strays = repeated | {problem.line for problem in problems}
    if 0 < len(strays) < len(rows):
        rows = [row for row in rows if row[0] not in strays]
    return rows, problems


def _without_images(file: str, rows: Iterable[Row], root: Root) -> Iterator[Problem]:
    for line, row in rows:
        if not any(map(root.has, [split_path(row)[0], *cells.filled(row)])):
            message = f"'{row.strip()[:60]}' names no image. Correct it, or start it with '# '."
            yield Problem(file, line, "no image", message)


def split_path(row: str, last: bool = False) -> tuple[str, str]:
    """A row's leading path, and the rest from its delimiter on.

    The path ends at its first image ending, or its `last`.
    """
    row = row.strip()
    if row[:1] in ('"', "'") and (found := _quoted_path(row)):
        path, rest = found
        if (end := IMAGE_END.search(path)) and end.end() < len(path) and not rest.strip(",; \t"):
            return split_path(path, last)  # A spreadsheet took the whole row for one cell.
    elif ending := IMAGE_END.search(row):
        while last and (later := IMAGE_END.search(row, ending.end())):
            ending = later
        path, rest = row[: ending.end()], row[ending.end() :]
    elif gap := _BREAK.search(row):
        path, rest = row[: gap.start()], row[gap.start() :]
    else:
        parts = row.split()
        count = len(parts)
        while count > 1 and notation.is_number(parts[count - 1]):
            count -= 1
        path = row.rsplit(None, len(parts) - count)[0] if parts else ""
        rest = row[len(path) :]
    return clean_path(path), _COMMENT.split(rest)[0] if "#" in rest else rest


def _quoted_path(row: str) -> tuple[str, str] | None:
    """The first cell and the rest, under whichever delimiter ends that cell."""
    quote = row[0]
    for delimiter in ",;\t| ":
        path = cells.split(row, delimiter, quote)[0]
        written = quote + path.replace(quote, quote * 2) + quote
        if row.startswith(written):
            return path, row[len(written) :]
    return None


def bare(rest: str) -> str:
    """The rest of a row, without the delimiters around it."""
    return rest.strip().strip(",;| \t")


def clean_path(path: str) -> str:
    return path.strip().replace("\\", "/")
