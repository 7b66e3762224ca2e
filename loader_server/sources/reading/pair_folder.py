"""Read images beside their masks, targets or depth maps, which are paired by their names."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator
from os.path import dirname
from typing import NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import (
    INPUT_WORDS,
    MASK_WORDS,
    PLAIN_WORDS,
    TARGET_WORDS,
    tokens,
)
from loader_server.sources.reading import annotated, image_folder, label_files
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.image_folder import meaning
from loader_server.sources.reading.rows import SECOND, Hint, Request, Rows, file_column
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import folder_split
from loader_server.storage.roots import stem_of
from loader_server.storage.watch import is_image

_KINDS = {"mask": {*MASK_WORDS, "ground"}, "depth": {"depth"}, "target": {*TARGET_WORDS}}
_KNOWN = {*INPUT_WORDS, *PLAIN_WORDS, "raw", "original"}.union(*_KINDS.values())
_SUFFIX = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|depth)(?:_\d+)?$", re.IGNORECASE)
# Unlike `clean` or `high`, these words hardly name a class, wherever they stand in a name.
_HINT = re.compile(
    r"mask|annot|truth|segmentation|trimap|\b(manual|label|gt|ann|seg|depth|hr|pfm)s?\b"
)
_NO_CLASS = re.compile(r"(labels?|depths?|gt|ground.?truths?|annotations?|masks)/", re.IGNORECASE)
# The masks are the labels, so a text at the top matters only if its name speaks of more.
_NOTE = re.compile(
    r"(?i)(?!.*(label|annot|instance|caption|train|val|test|split))[^/]*\.(txt|json)"
)
_NUMBER = re.compile(r"(?<![^\W_])\d+")


class _File(NamedTuple):
    """`place` is its folder without names such as `images`. `kind` is "" for an image."""

    path: str
    stem: str
    split: int | None
    place: str
    kind: str


# An image shares one of these with its second file. Only the first needs no flag.
_KEYS: tuple[Callable[[_File], Hashable], ...] = (
    lambda file: (file.split, file.place, file.stem),
    lambda file: (file.split, file.stem),
    lambda file: (file.split, *(_NUMBER.findall(file.stem) or [file.path])),
)


def claims(request: Request, source: Folder) -> bool:
    """Return whether some files make pairs, or whether a folder's name promises that."""
    if request.format or len({bool(_NO_CLASS.match(path)) for path in source.images}) > 1:
        return True
    seconds = [file for file in _files(source) if file.kind]
    return bool(seconds and _match([x for x in _files(source) if not x.kind], seconds)[0])


def read(request: Request, source: Folder) -> Rows:
    files = list(_files(source))
    images, seconds = [x for x in files if not x.kind], [x for x in files if x.kind]
    pairs, is_exact = _match(images, seconds)
    # A split without any second files is unlabelled, and says nothing against the pairs.
    labelled = {file.split for file in pairs}
    is_most = 2 * len(pairs) > sum(file.split in labelled for file in images)
    kind = next((file.kind for file in pairs.values()), "")
    is_even = len({file.split is None for file in images}) == 1
    if not pairs or not (request.format or (is_exact and is_most and is_even and kind != "target")):
        pair = printable(" with ".join(file.path for file in next(iter(pairs.items()), ())))
        advice = f"Pass --format pairs to pair {len(pairs)} of {len(images)} images, as {pair}"
        raise LoaderError(
            f"{printable(source.path)}: the names do not tell for sure which files make a pair. "
            f"{advice if pairs else 'Give a list with both paths on each line'}, or else pass "
            "--format folder for class folders or --format images."
        )
    stems, folders = {x.stem for x in images}, {dirname(x.path) for x in pairs.values()}
    strays = [x for x in seconds if x.stem not in stems and dirname(x.path) in folders]
    strays = [file for file in strays if is_exact and is_image(file.path)]
    known = {file.path for file in (*images, *pairs.values(), *strays)}
    unread = (path for path in source.files if path not in known and not _NOTE.fullmatch(path))
    refuse_unread(request, unread, "pairs")
    # Where few images have a second file, those few are the set, as VOC's segmentation is.
    kept = images if is_most else list(pairs)
    rows = annotated.image_rows(source.path, "pairs", [file.path for file in kept])
    column = file_column(pairs[file].path if file in pairs else None for file in kept)
    rows = rows.with_column(kind, column, Hint(role=SECOND))
    splits = [file.split if is_even else None for file in kept]
    labels = list(map(_class_of, (file.place if is_exact else "" for file in kept), splits))
    rows = image_folder.with_classes(rows, labels, labels) if all(labels) else rows
    rows = annotated.with_splits(rows, splits)
    return dataclasses.replace(
        rows,
        problems=[label_files.missing_image(f"{source.path}/{file.path}") for file in strays],
        remarks=[] if is_most else [f"{len(images) - len(kept)} images are in no pair."],
    )


def _class_of(place: str, split: int | None) -> str:
    return next(name for name in place.split("/") if split is None or folder_split(name) != split)


@functools.lru_cache(1 << 12)
def _kind(name: str) -> str:
    """Return what a folder's name or a suffix calls its files, or "" if it calls them images."""
    words, is_hinted = meaning(name), _HINT.search(" ".join(tokens(name)))
    found = [kind for kind in _KINDS if words & _KINDS[kind] and (is_hinted or words <= _KNOWN)]
    return found[-1] if found else "mask" if is_hinted and not words <= _KNOWN else ""


def _files(source: Folder) -> Iterator[_File]:
    """Yield the images and the second files. A PFM that pairs with an image is its depth."""
    for folder, names in source.listing.items():
        parts, place, split = folder.split("/")[:-1], "", None
        kind = next(filter(None, map(_kind, reversed(parts))), "")
        for part in parts:
            split = folder_split(part.replace("annot", " ")) if split is None else split
            place += "" if meaning(part) and meaning(part) <= _KNOWN else f"{part}/"
        for name in names:
            stem, *suffix = _SUFFIX.split(stem_of(name.removesuffix(".npy")))
            called = _kind(suffix[0]) if suffix else kind
            if is_image(name) or (called and name.endswith(".npy")):
                called = called or ("depth" if name.endswith(".pfm") else "")
                yield _File(folder + name, stem, split, place, called)


def _match(images: list[_File], seconds: list[_File]) -> tuple[dict[_File, _File], bool]:
    """Return each image's first second file, and whether both have one name and one place."""
    for key in _KEYS:
        keys, is_exact = set(map(key, images)), key is _KEYS[0]
        found = [file for file in seconds if key(file) in keys]
        if not is_exact:
            found = [file for file in found if _HINT.search(" ".join(tokens(file.path)))]
        kind = min((file.kind for file in found), key=list(_KINDS).index, default="")
        partners = {key(file): file for file in reversed(found) if file.kind == kind}
        is_clear = is_exact or (len(keys) == len(images) and 2 * len(found) > len(seconds))
        # A later folder of second files must not win because its names are more alike.
        if found and is_clear and dirname(found[0].path) == dirname(seconds[0].path):
            return {x: partners[key(x)] for x in images if key(x) in partners}, is_exact
    return {}, False
