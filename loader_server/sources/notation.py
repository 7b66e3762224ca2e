"""How people write the names of columns and folders, and the splits, numbers and paths in cells."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from loader_client.protocol.errors import printable
from loader_server.storage.watch import IMAGE_SUFFIXES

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
# These words say what a file is, in the spelling that `words` gives.
PLAIN_WORDS = ("image", "jpeg", "data", "rgb")
MASK_WORDS = {"mask", "label", "truth", "trimap", "matte"}
TARGET_WORDS = {"target", "output", "clean", "clear", "sharp", "hr", "hq", "high"}
CONTROL_WORDS = {"conditioning", "condition", "cond", "control"}
INPUT_WORDS = {"input", "inputs", "source", "lr", "lq", "low"}
INPUT_WORDS |= {"noisy", "blur", "blurry", "blurred", "degraded", "hazy"}
_SPLITS = ("0 train training", "1 val valid validation dev", "2 test testing")
_SPLIT_BY_WORD = {word: index for index, words in enumerate(_SPLITS) for word in words.split()}

BLANKS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
GROUPING = " '’"
# These are the numbers that can have each decimal mark. Both Python and Arrow read the patterns.
NUMBERS = {
    name: re.compile(
        rf"^[-+]?(((\d+|[1-9]\d{{0,2}}([{group}{GROUPING}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?|(?i:inf|infinity))$"
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
SUFFIX = rf"\.(?i:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)}|npy|pfm)"
PATH = re.compile(rf"{SUFFIX}([?#]\S*)?$")
# This finds where a path ends within a row.
PATH_END = re.compile(rf"""{SUFFIX}(?=["']?(?:[\s,;|]|$))""")
# Few captions have four numbers in a row, as the boxes of most tools do.
BOX = re.compile(rb"(?:(?<![^\s,;(\[])-?[\d.]++(?:[\s,;()\[\]]++(?:- \()?|$)){4}")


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


def are_numbers(names: Sequence[str]) -> bool:
    """Return whether these are the columns of a list without a header."""
    return bool(names) and all(name.isdigit() for name in names)


def listed(names: Sequence[str]) -> str:
    return printable(", ".join(names))


def split_of(word: str) -> int | None:
    """Return the index in `SPLITS` that a word stands for."""
    return _SPLIT_BY_WORD.get(word.lower())


def is_split(word: str) -> bool:
    """Return whether a word names a split in letters. A 0, 1 or 2 may be anything."""
    return split_of(word) is not None and not word.isdigit()


@functools.lru_cache(1 << 12)
def split_in(name: str) -> int | None:
    """Return the one split that a name such as `seg_train` or `val2017` speaks of."""
    found = {split_of(token) for token in tokens(name) if is_split(token)}
    is_denied = not {"no", "non", "not"}.isdisjoint(tokens(name))
    return found.pop() if len(found) == 1 and not is_denied else None


@functools.lru_cache(1 << 12)
def folder_split(name: str) -> int | None:
    """Return the split of a folder. To Hugging Face, one called `eval` holds the test set."""
    parted = re.sub(r"(?i)^(train|val|test)set$", r"\1", name)
    return split_in(re.sub(r"(?<![a-z])eval(uation)?(?![a-z])", "test", parted))


def clean_path(path: str) -> str:
    return path.strip().replace("\\", "/")


def decimal_marks(cell: str) -> list[str]:
    """Return those of `point` and `comma` under which the cell is a number. `1,250` has both."""
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return [name for name, form in NUMBERS.items() if form.match(cell)]


def is_number(cell: str) -> bool:
    return bool(NUMBERS["point"].match(cell) or decimal_marks(cell)) or cell.lower() == "nan"


def numbers_in(line: str) -> list[float]:
    """Return the numbers of a line, between whatever marks, or none if it holds anything else."""
    line = line.partition("#")[0].replace('"', "").strip(" \t,;")
    if re.search(r"[;\t]", line) or "." not in line and re.search(r"\d \d.*,|,.*\d \d", line):
        line = line.replace(",", ".")
    try:
        return [float(word) for word in re.split(r"[\s,;]+", line.replace("_", "?"))]
    except ValueError:
        return []
