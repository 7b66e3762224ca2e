"""A label file, with each view of it that a reader may ask for."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, Literal
from xml.etree import ElementTree

from loader_server.sources.reading.rows import Request
from loader_server.storage import texts

UNUSUAL = "For unusual data, give your own Dataset to loader_client.DataLoader."
# JSON has no comments, but a file with one should hear so.
_JSON = re.compile(r"\s*+(?:(?://|#|```).*+\s++)*+(?:\{|\[\s*+[{\]])")
_XML = re.compile(r"\s*<(\?xml|!|dataset|annotations?[\s>])")


class Document:
    """The file of a request. Each view of it is made when it is first asked for."""

    def __init__(self, request: Request) -> None:
        self.path, self._assumed = request.path, request.assumed
        request.watch.add(self.path)

    @functools.cached_property
    def opening(self) -> str:
        """Return the start of the text, which is enough to tell its format by."""
        return texts.read_opening(self.path, self._assumed)

    @functools.cached_property
    def syntax(self) -> Literal["json", "xml", "text"]:
        if _JSON.match(self.opening):
            return "json"
        return "xml" if _XML.match(self.opening) else "text"

    @functools.cached_property
    def text(self) -> str:
        # A huge line is refused before all of the file is held.
        texts.check_lengths(self.opening, self.path)
        return texts.read_text(self.path, self._assumed)

    def lines(self) -> Iterator[tuple[int, str]]:
        return texts.lines_of(self.text)

    @functools.cached_property
    def json(self) -> Any:
        """Return the file's one value, or None if it is JSON Lines."""
        return None if _is_jsonl(self.opening) else texts.read_json(self.path, self._assumed)

    @functools.cached_property
    def xml(self) -> ElementTree.Element:
        return texts.read_xml(self.path, self._assumed)


def _is_jsonl(text: str) -> bool:
    """Return whether the first line is a whole object, and more follows."""
    first = re.match(r"\s*+(\{.*+)\s++\S", text)
    try:
        return bool(first and isinstance(json.loads(first[1].rstrip(", \t")), dict))
    except (ValueError, RecursionError):
        return False
