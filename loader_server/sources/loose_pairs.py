"""Images beside masks under any names, such as `img_dir/7_sat.jpg` and `ann_dir/7_gt.png`.

Such names may as well be classes, so they give a warning, and pairs only with `--format pairs`.
"""

import functools
import os
import re
from typing import NamedTuple

from loader_server.sources.column_names import tokens, words
from loader_server.sources.roots import stem_of
from loader_server.sources.table import split_of

_MASK = re.compile(
    r"masks?|annot\w*|(ground ?)?truths?|segmentations?|trimaps?|\b(manual|labels?|gt|anns?|seg)\b"
)
_PARTS = re.compile(r"\d+|[^\W\d_]+")
# More folders than these, with none that is called masks, are classes.
_FEW = 3


class Loose(NamedTuple):
    """What the names suggest.

    Attributes:
        called: The first file that is called a mask.
        pairs: Each image's mask, or None. Empty if the names do not pair them.
        has_images: Whether the other files' folders are called images.
    """

    called: str
    pairs: dict[str, str | None]
    has_images: bool


class _Folder(NamedTuple):
    """`train_masks` and `val_masks` have one `kind`, and `SegmentationObject` has another."""

    split: int | None
    kind: str | None


@functools.lru_cache(1 << 12)
def _folder(folder: str) -> _Folder:
    names = [" ".join(tokens(name)) for name in folder.split("/")]
    others = [word for word in _MASK.sub(" ", " ".join(names)).split() if not word.isdigit()]
    split = next((found for found in map(split_of, others) if found is not None), None)
    called = " ".join(filter(_MASK.search, names))
    kind = re.sub(r"train(ing)?|val(id(ation)?)?|test(ing)?| ", "", called)
    return _Folder(split, kind if called else None)


def split_at(path: str) -> int | None:
    return _folder(os.path.dirname(path)).split


def find(paths: list[str]) -> Loose | None:
    """None if no file is called a mask, or all are."""
    folders = [path.rpartition("/")[0] for path in paths]
    kinds = [_folder(folder).kind for folder in folders]
    if len({kind is None for kind in set(kinds)}) == 1:
        if len(set(folders)) > _FEW:
            return None
        names = (path.rpartition("/")[2].lower().replace("_", " ") for path in paths)
        kinds = ["" if _MASK.search(name) else None for name in names]
    first = min((kind for kind in set(kinds) if kind is not None), default=None)
    images, masks = (
        [path for path, kind in zip(paths, kinds, strict=True) if kind == wanted]
        for wanted in (None, first)
    )
    if first is None or not images:
        return None
    said = [set(words(os.path.dirname(own[0]))) for own in (images, masks)]
    splits = [list(map(split_at, own)) for own in (images, masks)]
    pairs: dict[str, str | None] = {}
    for keys_of in (_stems, _without_common_parts):
        own = list(zip(splits[0], keys_of(images), strict=True))
        theirs = dict(zip(zip(splits[1], keys_of(masks), strict=True), masks, strict=True))
        is_unique = len(set(own)) == len(own) and len(theirs) == len(masks)
        if is_unique and len(theirs.keys() & own) > len(masks) / 2:
            pairs = dict(zip(images, map(theirs.get, own), strict=True))
            break
    return Loose(masks[0], pairs, "image" in said[0] - said[1])


def _stems(paths: list[str]) -> list[tuple[str, ...]]:
    return [tuple(_PARTS.findall(stem_of(path.rpartition("/")[2]))) for path in paths]


def _without_common_parts(paths: list[str]) -> list[tuple[str, ...]]:
    """Of `img_7_sat` among its like, only the 7 is left."""
    stems = _stems(paths)
    start = len(os.path.commonprefix(stems))
    end = len(os.path.commonprefix([stem[::-1] for stem in stems]))
    return [stem[start : len(stem) - end] or stem for stem in stems]
