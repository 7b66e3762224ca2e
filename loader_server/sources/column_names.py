"""What the name of a column says about it."""

import re
from collections.abc import Sequence

from loader_client.protocol.errors import printable

PATH = re.compile(r"((image|img|file|photo)s?_?(name|path|id|file)?|path|name|id)?")
CLASS = re.compile(r"(label|class|category|target|identity)(_?(id|name|index))?")
DEPTH = re.compile(r"depth(_?(map|image|img))?(_?(path|file|name|filename))?")
SPLIT = re.compile(r"partition|split|subset|set")
_COORDINATE = re.compile(r"([xy])_?(\d+)|(.*?(?:_|\d))([xy])|([xy])(?:_(.+))?")
_VISIBILITY = re.compile(r"(?:v|vis|visibility)_?(\d+)|(.*?(?:_|\d))(?:v|vis|visibility)")
BOXES = (
    ("x1", "y1", "width", "height"),
    ("x", "y", "w", "h"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("x", "y", "width", "height"),
    ("left", "top", "width", "height"),
    ("left", "top", "right", "bottom"),
    ("boxx1", "boxy1", "boxx2", "boxy2"),
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"),
    ("scale", "centerw", "centerh"),
)
CAPTION = re.compile(
    r"(.*_)?(caption|text|txt|desc|description|prompt|sentence|title|summary|comment|question"
    r"|answer|transcript|transcription|report|alt)s?(\d+|_.*)?"
)


def key_of(name: str) -> str:
    """The name as the patterns here expect it."""
    return re.sub(r"[\s.\-]+", "_", name.strip().lower())


def is_known(key: str) -> bool:
    patterns = CLASS, SPLIT, _COORDINATE
    return any(each.fullmatch(key) for each in patterns) or any(key in form for form in BOXES)


def coordinate_of(key: str) -> tuple[str, str] | None:
    """The point that the column belongs to, and `x`, `y`, or `v` for its visibility."""
    if match := _VISIBILITY.fullmatch(key):
        return (match[1] or match[2]).rstrip("_"), "v"
    if match := _COORDINATE.fullmatch(key):
        point = match[2] or match[3] or match[6] or ""
        return point.rstrip("_"), match[1] or match[4] or match[5]
    return None


def find(name: str, names: Sequence[str]) -> list[int]:
    """The indices of the columns of this name: as written, or else in any letter case."""
    exact = [at for at, each in enumerate(names) if each == name]
    folded = name.casefold()
    return exact or [at for at, each in enumerate(names) if each.casefold() == folded]


def are_numbers(names: Sequence[str]) -> bool:
    """Whether these are the columns of a list without a header. A header names none by number."""
    return bool(names) and all(name.isdigit() for name in names)


def listed(names: Sequence[str]) -> str:
    return printable(", ".join(names))
