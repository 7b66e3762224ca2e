"""Text files as people save them: encodings, line ends and ways of writing numbers."""

import codecs
import os
import re
import stat
from typing import BinaryIO

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.table import location

_CHUNK = 1 << 18
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECIMAL_COMMAS = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
_SEPARATORS = str.maketrans({",": " ", ";": " ", '"': " ", "'": " ", "|": " ", "\u2212": "-"})


class LongLine(LoaderError):
    """`above` are the lines before it, and `start` is as much of it as the limit allows."""

    def __init__(self, path: str, above: list[str], start: str) -> None:
        self.where, self.above = location(path, len(above) + 1), above
        self.start = start[: limits.LINE_BYTES]
        super().__init__(
            f"{self.where}: the line is past the limit of 1 MiB. A list has one sample on each "
            "line."
        )


def open_file(path: str) -> BinaryIO:
    """Open for reading, but never a pipe or a device, which could block for ever."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "not a regular file")
    return os.fdopen(descriptor, "rb")


def read_bytes(path: str, limit: int = -1) -> bytes:
    try:
        with open_file(path) as file:
            return file.read(limit)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LoaderError(f"{printable(path)} cannot be read: {reason}. Check the path.") from None


def encoding_of(start: bytes) -> str:
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    sample = start[:2000]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_lines(path: str, notes: list[str] | None = None) -> list[str]:
    """The file's lines without their ends. A line past the limit is refused before it is read."""
    encoding = encoding_of(read_bytes(path, 2000))
    try:
        return _split(path, encoding, "strict")
    except UnicodeError:
        if encoding != "utf-8-sig":
            raise LoaderError(
                f"{printable(path)} is not whole {encoding}. Save it as UTF-8."
            ) from None
    if notes is not None:
        notes.append(f"{printable(path)} is not UTF-8, so it is read as Windows-1252.")
    return _split(path, "cp1252", "replace")


def _split(path: str, encoding: str, errors: str) -> list[str]:
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    lines: list[str] = []
    rest = ""
    with open_file(path) as file:
        while True:
            chunk = file.read(_CHUNK)
            text = rest + decoder.decode(chunk, final=not chunk)
            held = "\r" if chunk and text.endswith("\r") else ""
            text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
            *whole, rest = text.replace("\ufeff", "").replace("\x1a", "").split("\n")
            if len((whole[0] if whole else rest).encode()) > limits.LINE_BYTES:
                raise LongLine(path, lines, whole[0] if whole else rest)
            if "\0" in text:
                line = len(lines) + text.count("\n", 0, text.index("\0")) + 1
                raise LoaderError(
                    f"{location(path, line)}: this is not text. Give a list, an annotation file or "
                    "a folder; save a spreadsheet as CSV."
                )
            lines += whole
            rest += held
            if not chunk:
                return [*lines, rest]


def content(lines: list[str]) -> list[tuple[int, str]]:
    """Numbered lines, without blanks, comments and a spreadsheet's empty rows."""
    return [
        (number, text)
        for number, line in enumerate(lines, 1)
        if (text := line.strip()) and text[0] != "#" and text.strip(',;\t "')
    ]


def cells(text: str) -> list[str]:
    """Split a run of numbers, with commas as decimal marks where something else separates."""
    text = text.partition("#")[0].strip(",; \t")
    if "," in text:
        parts = text.replace(";", " ").replace('"', " ").replace("\u2212", "-").split()
        separated = ";" in text or text.startswith('"') and len(parts) > 1
        separated |= "\t" in text and not all("," in part for part in parts)
        parts = [part for part in parts if part != ","]
        if separated and all(_DECIMAL_COMMAS.fullmatch(part) for part in parts):
            return [part.replace(",", ".") for part in parts]
    return text.translate(_SEPARATORS).split()


def numbers(text: str) -> list[float]:
    """Raises ValueError with the cell that is no number."""
    parts = cells(text)
    try:
        return list(map(float, parts))
    except ValueError:
        raise ValueError(next(part for part in parts if not is_number(part))) from None


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def commas_are_unclear(text: str) -> bool:
    """`12,5 30,2` is two numbers with decimal commas, or two points."""
    parts = text.split()
    return (
        "," in text
        and len(parts) > 1
        and ("\t" not in text or all("," in part for part in parts))
        and all(_DECIMAL_COMMAS.fullmatch(part) for part in parts)
    )
