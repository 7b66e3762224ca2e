"""An XML file as a tree whose elements know their lines."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl, InputSource, Locator

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.rows import text
from loader_server.sources.table import location

OPENING = re.compile(r"<(\?xml|!|dataset|annotations?[\s>])")
_DEEPEST = 256
_ASIAN = re.compile(
    rb"""\s*<\?xml[^>]*=["'](gbk|gb2312|gb18030|big5|shift_jis|euc-jp|euc-kr)["']""", re.I
)


@dataclass
class Element:
    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"] = field(default_factory=list)
    text: str = ""

    def child(self, tag: str) -> "Element | None":
        """The first right below it, in any letter case."""
        return next((each for each in self.children if each.tag.lower() == tag), None)

    def text_of(self, tag: str) -> str:
        return child.text.strip() if (child := self.child(tag)) else ""

    def find_all(self, tag: str) -> Iterator["Element"]:
        """Those with this tag at any depth, in the file's order."""
        waiting = self.children[::-1]
        while waiting:
            element = waiting.pop()
            waiting += element.children[::-1]
            if element.tag == tag:
                yield element


class _Builder(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.open = [Element("", {}, 0)]
        self._locator = Locator()
        self._texts: list[list[str]] = []

    def setDocumentLocator(self, locator: Locator) -> None:
        self._locator = locator

    @property
    def line(self) -> int:
        return self._locator.getLineNumber() or 0

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        if len(self.open) > _DEEPEST:
            raise SAXParseException(f"it nests past the limit of {_DEEPEST}", None, self._locator)
        element = Element(name, dict(attrs.items()), self.line)
        self.open[-1].children.append(element)
        self.open.append(element)
        self._texts.append([])

    def characters(self, content: str) -> None:
        if not self.open[-1].children:
            self._texts[-1].append(content)

    def endElement(self, name: str) -> None:
        self.open.pop().text = "".join(self._texts.pop())


def _declared(data: bytes) -> str | None:
    """An encoding of several bytes for a letter, which the parser would not take."""
    found = _ASIAN.match(data)
    return found[1].decode() if found else None


def read_xml(file: str) -> Element:
    import defusedxml.sax  # It loads urllib and ssl, which no server needs.

    data, source, builder = text.read_bytes(file), InputSource(), _Builder()
    content, encoding = text.decode(data, file, _declared(data))
    # The declaration decides among the older encodings. imglab declares one and writes UTF-8.
    if encoding == text.WINDOWS:
        source.setByteStream(io.BytesIO(data.lstrip()))
    else:
        source.setCharacterStream(io.StringIO(content.lstrip()))
    try:
        defusedxml.sax.parse(source, builder)
    except defusedxml.DefusedXmlException:
        raise LoaderError(
            f"{location(file, builder.line)}: XML entities are refused, as they can "
            "expand without bound. Remove the DOCTYPE."
        ) from None
    except SAXParseException as error:
        raise LoaderError(
            f"{location(file, error.getLineNumber() or 0)}: this is not whole XML "
            f"({error.getMessage()}). Correct it, and save it as UTF-8."
        ) from None
    except (LookupError, ValueError):
        raise LoaderError(f"{printable(file)}: unknown encoding. Save it as UTF-8.") from None
    return builder.open[0].children[0]
