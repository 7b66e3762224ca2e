"""What the name of a column says about it, in any letter case and with any separators."""

import functools
import re
from collections.abc import Sequence

from loader_client.protocol.errors import printable

# These are the words that the rules use, each with its other spellings.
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
    "width": "w",
    "height": "h",
    "centre": "center mid",
    **dict.fromkeys(("min", "max", "x", "y"), ""),
}
_MEANINGS = {x: word for word, others in _SPELLINGS.items() for x in (word, *others.split())}
# Two of them may be written as one, as in `xmin` and `classid`.
_WORD = "|".join(x for x in _MEANINGS if len(x) > 2 or x in ("x", "y", "id"))
_TWO_WORDS = re.compile(f"({_WORD})({_WORD})")
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])(?!(?<=B)Box)")
_CAPTION = re.compile(
    r"(caption|text|txt|desc|description|prompt|sentence|title|summary|comment|question|answer"
    r"|transcript|transcription|report|alt)s?"
)
# These words call a file a mask, a target or an input, in the spelling that `words` gives.
# These say no more of a folder than that its files are images.
PLAIN_WORDS = ("image", "jpeg", "data", "rgb")
MASK_WORDS = frozenset(("mask", "label", "truth", "trimap", "matte"))
TARGET_WORDS = frozenset(("target", "output", "clean", "clear", "sharp", "hr", "hq", "high"))
CONTROL_WORDS = frozenset(("conditioning", "condition", "cond", "control"))
INPUT_WORDS = frozenset(
    ("input", "inputs", "source", "noisy", "blur", "blurry", "blurred", "degraded", "hazy")
) | {"lr", "lq", "low"}


def tokens(name: str) -> list[str]:
    """Return a name's words as they are written, in small letters. A number is a word."""
    return re.findall(r"[^\W\d_]+|\d+|%", _CAPITAL.sub(" ", name).lower())


@functools.lru_cache(1 << 14)
def words(name: str) -> tuple[str, ...]:
    """Return a name's words, each in the spelling that the rules use."""
    parts: list[str] = []
    for token in tokens(name):
        glued = token not in _MEANINGS and _TWO_WORDS.fullmatch(token)
        parts += glued.groups() if glued else [token]
    return tuple(_MEANINGS.get(part, part) for part in parts)


def says_only(name: str, *allowed: str) -> bool:
    return bool(words(name)) and set(words(name)) <= set(allowed)


def names_path(name: str) -> bool:
    return says_only(name, "image", "file", "name", "id")


def names_class(name: str) -> bool:
    """Return true for `label`, `ClassId` or `class_name`, but not `label_path` or `fine_label`."""
    said = set(words(name))
    allowed = {"label", "target", "id", "name", "text", "str", "image", "truth", "true", "object"}
    return bool(said & {"label", "target"}) and said <= allowed and said != {"target", "image"}


def names_split(name: str) -> bool:
    return says_only(name, "split", "data", "name", "id") and "split" in words(name)


def names_caption(name: str) -> bool:
    return any(map(_CAPTION.fullmatch, tokens(name)))


def is_known(name: str) -> bool:
    """Return whether a row with this cell is more likely a header than a title or a sample."""
    said = words(name)
    is_coordinate = len(said) < 5 and not {"x", "y", "cx", "cy"}.isdisjoint(said[:1] + said[-1:])
    is_side = says_only(name, "box", "left", "top", "right", "bottom", "width", "height")
    return is_coordinate or is_side or names_path(name) or names_class(name) or names_split(name)


def are_numbers(names: Sequence[str]) -> bool:
    """Return whether these are the columns of a list without a header."""
    return bool(names) and all(name.isdigit() for name in names)


def listed(names: Sequence[str]) -> str:
    return printable(", ".join(names))
