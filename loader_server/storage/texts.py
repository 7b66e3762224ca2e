"""Read a file as text, as JSON or as XML, whichever UTF and line ends it was saved with."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

import chardet
import defusedxml.ElementTree

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.storage import tree

_UTFS = ["ascii", "utf-8", "utf-8-sig"]
_UTFS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_DEEPEST = 256
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", re.IGNORECASE)
_WESTERN = re.compile(r"iso-8859|windows|latin|us-", re.IGNORECASE)


def read_bytes(path: str, limit: int = -1) -> bytes:
    try:
        # A list on this machine may be of any size.
        return tree.read(path, sys.maxsize if limit < 0 and tree.is_here(path) else limit)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LoaderError(f"{printable(path)} cannot be read: {reason}. Check the path.") from None


def read_opening(path: str, assumed: Mapping[str, str]) -> str:
    """Return the start of a file's text, which is long enough to show a line past the limit."""
    data = read_bytes(path, 2 * limits.LINE_BYTES)
    return _decode(data, path, assumed.get("encoding"), errors="replace")


def read_text(path: str, assumed: Mapping[str, str] = {}) -> str:
    """Return a file's text with `\\n` as its line ends. None of its lines is past the limit."""
    text = _decode(read_bytes(path), path, assumed.get("encoding"))
    check_lengths(text, path)
    return text


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line's number and its stripped text, but no empty row of a spreadsheet."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip().strip(',;\t "'):
            yield number, line.strip()


def data_lines(text: str) -> list[tuple[int, str]]:
    """Return those of `lines_of` that are no comment."""
    return [(number, line) for number, line in lines_of(text) if line[0] != "#"]


def _decode(
    data: bytes, path: str, encoding: str | None, errors: str = "strict", declared: str = "utf-8"
) -> str:
    options: dict[str, Any] = {"max_bytes": len(data) + 1, "compat_names": False}
    options |= {"include_encodings": [*_UTFS, declared], "no_match_encoding": declared}
    encoding = encoding or chardet.detect(data, **options)["encoding"] or declared
    try:
        text = data.decode(encoding, errors)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise LoaderError(
            f"{location(path, line)}: this is not {printable(encoding)}. Save the file "
            "as UTF-8, or name its encoding, as in --assume encoding=cp1252."
        ) from None
    # Joined files have byte order marks and DOS end marks in their middle.
    text = text.replace("\ufeff", "").replace("\x1a", "").replace("\r\n", "\n").replace("\r", "\n")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise LoaderError(
            f"{location(path, line)}: this is not text. Give a list, an annotation file or a "
            "folder, and save a spreadsheet as CSV. Other files need loader_client.DataLoader."
        )
    return text


def check_lengths(text: str, path: str) -> None:
    # A character has at most four bytes, so a line past the limit covers one of these steps.
    for middle in range(0, len(text), limits.LINE_BYTES // 4):
        start, end = text.rfind("\n", 0, middle) + 1, text.find("\n", middle)
        if len(text[start : end if end >= 0 else None].encode()) > limits.LINE_BYTES:
            line = text.count("\n", 0, start) + 1
            raise LoaderError(
                f"{location(path, line)}: the line is past the limit of 1 MiB. A list has one "
                "sample on each line. Shorten its longest text."
            )


def read_json(path: str, assumed: Mapping[str, str] = {}) -> Any:
    try:
        return json.loads(_decode(read_bytes(path), path, assumed.get("encoding")))
    except json.JSONDecodeError as error:
        raise LoaderError(
            f"{location(path, error.lineno)}: this is not whole JSON ({error.msg}, column "
            f"{error.colno}). Correct it."
        ) from None
    except (RecursionError, ValueError):
        raise LoaderError(
            f"{printable(path)}: the JSON is too deep, or a number too long."
        ) from None


class _Element(ElementTree.Element):
    __slots__ = ("line",)
    line: int


def line_of(element: ElementTree.Element) -> int:
    return element.line if isinstance(element, _Element) else 0


def read_xml(path: str, assumed: Mapping[str, str] = {}) -> ElementTree.Element:
    """Return the root element. Its tags have no namespaces."""

    def make_element(tag: str, attributes: dict[str, str]) -> _Element:
        element = _Element(tag.rpartition("}")[2], attributes)
        element.line = expat.CurrentLineNumber
        return element

    builder = ElementTree.TreeBuilder(element_factory=make_element)
    parser = defusedxml.ElementTree.XMLParser(target=builder)
    expat, data, encoding = parser.parser, read_bytes(path), assumed.get("encoding")
    declared = found[1].decode() if (found := _DECLARED.match(data)) else None
    try:
        if declared and _WESTERN.match(declared):  # imglab and others then write UTF-8.
            parser.feed(_decode(data, path, encoding, declared=declared).lstrip())
        else:
            parser.feed(_decode(data, path, encoding or declared).lstrip())
        root: ElementTree.Element = parser.close()
    except defusedxml.DefusedXmlException:
        raise LoaderError(
            f"{location(path, expat.CurrentLineNumber)}: XML entities are refused, as they can "
            "expand without bound. Remove the DOCTYPE."
        ) from None
    except ElementTree.ParseError as error:
        where = location(path, error.position[0])
        raise LoaderError(f"{where}: this is not whole XML ({error}). Correct it.") from None
    except (LookupError, ValueError):
        raise LoaderError(f"{printable(path)}: unknown encoding. Save it as UTF-8.") from None
    level = [root]
    for _ in range(_DEEPEST):
        if not (level := [child for element in level for child in element]):
            return root
    where = location(path, line_of(level[0]))
    raise LoaderError(f"{where}: the XML nests past the limit of {_DEEPEST}. Flatten it.")
