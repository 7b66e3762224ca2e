"""What the name of a column says about it, in any letter case and with any separators."""

import functools
import re
from collections.abc import Sequence

from loader_client.protocol.errors import printable

# Each word that we go by, with its other spellings.
_SPELLINGS = {
    "image": "images img imgs im photo photos picture pic frame",
    "file": "files filename fname path paths filepath",
    "name": "names",
    "id": "ids idx index uid uuid guid key num number nr code",
    "label": "labels lbl class classes cls category categories identity",
    "target": "targets",
    "tag": "tags",
    "split": "partition subset set",
    "mask": "masks seg segmentation segmentations annot annotation annotations",
    "truth": "gt groundtruth",
    "depth": "depths",
    "box": "boxes bbox bboxes bb bnd bounding rect rectangle roi",
    "point": "points landmark landmarks keypoint keypoints kp kps kpt kpts pt pts lm joint joints",
    "visible": "v vis visibility",
    "width": "w",
    "height": "h",
    "min": "minimum",
    "max": "maximum",
    "top": "upper",
    "bottom": "lower",
    "centre": "center mid ctr",
    **dict.fromkeys(("left", "right", "start", "end", "x", "y"), ""),
}
_SHORT = {
    **{f"c{axis}": ("centre", axis) for axis in "xy"},
    **{f"{axis}c": (axis, "centre") for axis in "xy"},
    "tl": ("top", "left"),
    "br": ("bottom", "right"),
}
_MEANINGS = _SHORT | {
    spelling: (word,) for word, others in _SPELLINGS.items() for spelling in (word, *others.split())
}
# Words that are also written without a separator. Shorter ones would match inside other words.
_GLUED = "|".join(
    sorted({each for each in _MEANINGS if len(each) > 2} | {*"xy", "id", "tl", "br"}, key=len)[::-1]
)
_GLUED_WORDS = re.compile(rf"(?:{_GLUED})++[wh]?")
_GLUED_WORD = re.compile(rf"{_GLUED}|[wh]")
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])(?!(?<=B)Box)")
_PLURAL = re.compile(r"(label|tag|classe|categorie|target|genre|attribute|keyword|finding)s")
_CAPTIONS = frozenset(
    word + plural
    for word in (
        *("caption", "text", "txt", "desc", "description", "prompt", "sentence", "title"),
        *("summary", "comment", "question", "answer", "transcript", "transcription", "report"),
        "alt",
    )
    for plural in ("", "s")
)


_ASIDES = re.compile(
    r"(source|.*url|link|note|remark|comment|licen[cs]e|author|annotator|photographer|date|time"
    r"|timestamp|created|updated|hash|md|sha)s?"
)
# These words call a file a mask, a target or an input, in the spelling that `words` gives.
MASK_WORDS = frozenset(("mask", "label", "truth", "trimap", "matte"))
TARGET_WORDS = frozenset(("target", "output", "clean", "clear", "sharp", "hr", "hq", "high"))
INPUT_WORDS = frozenset(
    ("input", "inputs", "source", "noisy", "blur", "blurry", "blurred", "degraded", "hazy")
) | {"lr", "lq", "low"}


def tokens(name: str) -> list[str]:
    """A name's words as they are written, in small letters. A number is a word."""
    return re.findall(r"[^\W\d_]+|\d+|%", _CAPITAL.sub(" ", name).lower())


@functools.lru_cache(1 << 14)
def words(name: str) -> tuple[str, ...]:
    """A name's words, each in the spelling that we go by."""
    found: list[str] = []
    for token in tokens(name):
        is_glued = token not in _MEANINGS and _GLUED_WORDS.fullmatch(token)
        for part in _GLUED_WORD.findall(token) if is_glued else [token]:
            found += _MEANINGS.get(part, (part,))
    return tuple(found)


def says_only(name: str, *allowed: str) -> bool:
    return bool(words(name)) and set(words(name)) <= set(allowed)


def names_path(name: str) -> bool:
    return says_only(name, "image", "file", "name", "id")


def names_class(name: str) -> bool:
    """`label`, `ClassId` or `class_name`, but not `label_path` or `fine_label`."""
    own = set(words(name))
    allowed = "label", "target", "id", "name", "text", "str", "image", "truth", "true", "object"
    return bool(own & {"label", "target"}) and own <= set(allowed) and own != {"target", "image"}


def names_split(name: str) -> bool:
    return says_only(name, "split", "data", "name", "id") and "split" in words(name)


def names_caption(name: str) -> bool:
    return not _CAPTIONS.isdisjoint(tokens(name))


def names_aside(name: str) -> bool:
    """Whether it says which sample this is, where it is from, or the like."""
    is_id = words(name)[-1:] == ("id",) or names_path(name)
    return is_id or any(map(_ASIDES.fullmatch, tokens(name)))


def is_plural(name: str) -> bool:
    """Whether it promises several names in a cell."""
    return "tag" in words(name) or any(map(_PLURAL.fullmatch, tokens(name)))


def is_known(name: str) -> bool:
    """Whether a row with this cell is more likely a header than a title or a sample."""
    own = words(name)
    is_coordinate = len(own) < 5 and not {"x", "y"}.isdisjoint(own[:1] + own[-1:])
    is_side = says_only(name, "box", "left", "top", "right", "bottom", "width", "height")
    is_role = names_path(name) or names_class(name) or names_split(name)
    return is_coordinate or is_side or is_role


def key_of(name: str) -> str:
    """Names with the same key are too alike to tell apart."""
    return re.sub(r"[\s.\-]+", "_", name.strip().lower())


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
