"""Label files as text, in whatever encoding and with whatever line ends they were saved."""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.table import location
from loader_server.storage import tree

# The one encoding that is a guess: any bytes are text in it.
WINDOWS = "cp1252"
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be", WINDOWS),
)
_OPENING_BYTES = 1 << 16
# A long file's lines are checked in starts of these sizes, before all of it is held.
_START_BYTES = 4 << 20, 32 << 20, 256 << 20
_LINE_END = re.compile(rb"[\r\n]")


class Text(NamedTuple):
    content: str
    encoding: str


class LongLine(LoaderError):
    """`above` are the lines before it, and `start` is as much of it as the limit allows."""

    def __init__(self, path: str, above: list[str], start: str) -> None:
        self.where, self.above = location(path, len(above) + 1), above
        self.start = start[: limits.LINE_BYTES]
        super().__init__(
            f"{self.where}: the line is past the limit of 1 MiB. A list has one sample on each "
            "line."
        )


def read_bytes(path: str, limit: int = -1) -> bytes:
    try:
        # A list on this machine may be of any size.
        return tree.read(path, sys.maxsize if limit < 0 and tree.is_here(path) else limit)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LoaderError(f"{printable(path)} cannot be read: {reason}. Check the path.") from None


def read(path: str, encoding: str | None = None, has_lines: Callable[[str], bool] = bool) -> Text:
    """Raise LongLine early for a huge line, unless `has_lines` says that this is one document."""
    step = limits.LINE_BYTES // 2
    for size in _START_BYTES:
        if len(data := read_bytes(path, size)) < size:
            return decode(data, path, encoding)
        # A line past the limit covers one of these steps.
        if not all(_LINE_END.search(data, at, at + step) for at in range(0, size, step)):
            if not has_lines(start := decode(data, path, encoding, is_cut=True).content):
                break
            lines_of(start, path)
    return decode(read_bytes(path), path, encoding)


def decode(data: bytes, path: str, encoding: str | None = None, is_cut: bool = False) -> Text:
    """`encoding` is that of `--assume`. Data that `is_cut` may end within a character."""
    import chardet  # A server that only opens a store has no use for it.

    options: dict[str, Any] = {
        "max_bytes": len(data) + 1,
        "include_encodings": _ENCODINGS,
        "compat_names": False,
    }
    errors = "replace" if is_cut or encoding in (None, WINDOWS) else "strict"
    encoding = encoding or chardet.detect(data, **options)["encoding"] or "utf-8"
    try:
        # Files that were put end to end keep their marks.
        content = data.decode(encoding, errors).replace("\ufeff", "")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise LoaderError(
            f"{location(path, line)}: this is not {printable(encoding)}. Give --assume encoding "
            "another name, or save the file as UTF-8 and leave that flag out."
        ) from None
    if (at := content.find("\0")) >= 0:
        line = content.count("\n", 0, at) + 1
        raise LoaderError(
            f"{location(path, line)}: this is not text. Give a list, an annotation file or a "
            "folder. Save a spreadsheet as CSV in UTF-8, and read any other file in Python, for "
            "build_store."
        )
    return Text(content, encoding)


def opening(path: str) -> str:
    """The start of a file, to tell its kind by. A large file that is no text is refused here."""
    return decode(read_bytes(path, _OPENING_BYTES), path).content.lstrip()


def lines_of(content: str, path: str) -> list[str]:
    """Without their ends."""
    content = content.replace("\r\n", "\n").replace("\r", "\n").replace("\x1a", "")
    lines = content.split("\n")
    if max(map(len, lines)) * 4 > limits.LINE_BYTES:
        for at, line in enumerate(lines):
            if len(line.encode()) > limits.LINE_BYTES:
                raise LongLine(path, lines[:at], line)
    return lines


def read_rows(path: str) -> list[tuple[int, str]]:
    """A small file's numbered lines, without blanks, comments and a spreadsheet's empty rows."""
    lines = lines_of(read(path).content, path)
    rows = ((number, line.strip()) for number, line in enumerate(lines, 1))
    return [(number, row) for number, row in rows if not is_empty(row) and row[0] != "#"]


def is_empty(line: str) -> bool:
    return not line.strip().strip(',;\t "')
