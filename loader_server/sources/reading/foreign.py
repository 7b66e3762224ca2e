"""Know the label files of other tools, so that they are refused by name."""

import re

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading.document import UNUSUAL
from loader_server.storage.texts import read_bytes

_OPENING_BYTES = 1 << 16
_NUMBER = r"-?\d[\d.e+-]*"
# Each pattern is searched for in the start of a file, whose lines it may match whole.
_TOOLS = {
    "LabelMe's JSON": r'"shapes"\s*:\s*\[|"imagePath"\s*:',
    "LabelMe's XML": r"<polygon>\s*<(pt|username)>",
    "VIA's JSON": r'"_via_\w+"\s*:|"shape_attributes"\s*:',
    "VIA's CSV": r"\bregion_shape_attributes\b",
    "Label Studio's export": r'"(from_name|rectanglelabels)"+\s*:',
    "CreateML's JSON": r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',
    "Supervisely's JSON": r'"classTitle"\s*:',
    "Cityscapes' JSON": r'"imgHeight"\s*:',
    "BDD100K's JSON": r'"box2d"\s*:',
    "KITTI's format": rf"^[A-Za-z_]+ {_NUMBER} -?\d( {_NUMBER}){{12,13}}\s*$",
    "VisDrone's format": r"^(\d+,){4}[01],\d+,-?\d,-?\d,?\s*$",
    "DOTA's format": rf"^({_NUMBER} ){{8}}[A-Za-z][\w-]* [012]\s*$",
    "keras-yolo3's list": r"\.\w+( \d[\d.]*(,\d[\d.]*){4}){2,}\s*$",
}
ADVICE = f"Export the labels as COCO, YOLO or VOC, or as CSV with one box a row. {UNUSUAL}"


def name_of(path: str) -> str | None:
    """Return the name of this file's format if it is another tool's, such as `LabelMe's JSON`."""
    text = read_bytes(path, _OPENING_BYTES).decode(errors="replace")
    return next((x for x, sign in _TOOLS.items() if re.search(sign, text, re.MULTILINE)), None)


def refuse(path: str) -> None:
    if name := name_of(path):
        raise LoaderError(f"{printable(path)} is {name}, which we don't read. {ADVICE}")
