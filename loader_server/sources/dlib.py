"""`dlib`: imglab's XML, with a sample for each box."""

import io
import re
from dataclasses import dataclass, field
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl, Locator

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import text
from loader_server.sources.collector import Collector
from loader_server.sources.listing import clean_path
from loader_server.sources.table import Table, location


@dataclass
class _Box:
    line: int
    image: dict[str, str]
    attributes: dict[str, str]
    parts: list[dict[str, str]] = field(default_factory=list)


class _Reader(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.boxes: list[_Box] = []
        self._image: dict[str, str] = {}
        self._locator = Locator()

    def setDocumentLocator(self, locator: Locator) -> None:
        self._locator = locator

    @property
    def line(self) -> int:
        return self._locator.getLineNumber() or 0

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        if name == "image":
            self._image = dict(attrs.items())
        elif name == "box":
            self.boxes.append(_Box(self.line, self._image, dict(attrs.items())))
        elif name == "part" and self.boxes:
            self.boxes[-1].parts.append(dict(attrs.items()))


def _boxes(file: str) -> list[_Box]:
    import defusedxml.sax  # It loads urllib and ssl, which no server needs.

    data = text.read_bytes(file)
    encoding = text.encoding_of(data)
    try:
        # An editor that saves in another encoding leaves the old declaration standing.
        data = re.sub(r"^\s*<\?xml [^>]*>", "", data.decode(encoding)).encode()
    except UnicodeError:
        data = data.lstrip()
    reader = _Reader()
    try:
        defusedxml.sax.parse(io.BytesIO(data), reader)
    except defusedxml.DefusedXmlException:
        raise LoaderError(
            f"{location(file, reader.line)}: XML entities are refused, as they can "
            "expand without bound. Remove the DOCTYPE."
        ) from None
    except SAXParseException as error:
        where = location(file, error.getLineNumber() or 0)
        raise LoaderError(f"{where}: this is not whole XML ({error.getMessage()}).") from None
    except (LookupError, ValueError):
        raise LoaderError(f"{printable(file)}: unknown encoding. Save it as UTF-8.") from None
    return [box for box in reader.boxes if box.attributes.get("ignore", "0") == "0"]


def _part_name(part: dict[str, str]) -> str:
    name = part.get("name", "")
    return str(int(name)) if re.fullmatch("[0-9]{1,3}", name) else name


def read_dlib(file: str) -> Table:
    boxes = _boxes(file)
    names = sorted({_part_name(part) for box in boxes for part in box.parts})
    if names and all(re.fullmatch("[0-9]{1,3}", name) for name in names):
        numbers = [int(name) for name in names]
        # A part that no box has still holds its place.
        names = [str(number) for number in range(min(*numbers, 1), max(numbers) + 1)]
    found = Collector(file, "dlib")
    for box in boxes:
        try:
            left, top, width, height = (
                float(box.attributes[key]) for key in ("left", "top", "width", "height")
            )
            parts = {_part_name(part): (float(part["x"]), float(part["y"])) for part in box.parts}
            labels: dict[str, list[float]] = {
                "box": [left, top, left + width, top + height],
                "stated_size": [float(box.image.get(side, 0)) for side in ("width", "height")],
            }
            if names:
                labels["landmarks"] = [xy for name in names for xy in parts.get(name, (0.0, 0.0))]
                labels["labelled"] = [name in parts for name in names]
            found.add(box.line, clean_path(box.image["file"]), labels)
        except (KeyError, ValueError):
            message = (
                "a box needs an image with a file; left, top, width, height; and x, y in parts."
            )
            found.skip(box.line, "bad annotation", message)
    table = found.finish()
    table.names["landmarks"] = names
    return table
