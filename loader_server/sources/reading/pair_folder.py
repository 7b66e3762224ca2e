"""Read images beside their masks, targets or depth maps, which are paired by their names."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import tokens
from loader_server.sources.paths import stem_of
from loader_server.sources.reading import annotated, folder_names, label_files
from loader_server.sources.reading.folder import Folder, is_image
from loader_server.sources.reading.folder_names import meaning, split_named
from loader_server.sources.reading.rows import SECOND, Hint, Request, Rows, file_column
from loader_server.sources.reading.unread import refuse_unread

_TARGETS = {"target", "output", "clean", "clear", "sharp", "hr", "hq", "high"}
_MASKS = {"mask", "label", "ground", "truth", "trimap", "matte"}
_INPUTS = {"input", "inputs", "noisy", "blur", "blurry", "blurred", "degraded", "hazy", "lr", "lq"}
_KNOWN = {
    *_TARGETS,
    *_MASKS,
    *_INPUTS,
    *folder_names.PLAIN_WORDS,
    "low",
    "raw",
    "original",
    "depth",
}
_SUFFIX = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|depth)(?:_\d+)?$", re.IGNORECASE)
# Unlike `clean` or `high`, these words hardly name a class, wherever they stand in a name.
_HINT = re.compile(r"mask|annot|truth|segmentation|trimap|\b(manual|label|gt|ann|seg|depth|hr)s?\b")
_NO_CLASS = re.compile(r"(labels?|depths?|gt|ground.?truths?|annotations?)/", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![^\W_])\d+")


class _File(NamedTuple):
    """`place` is its folder without names such as `images` or `masks`, but for their splits."""

    path: str
    stem: str
    place: str
    split: str | None
    kind: str


# An image shares one of these with its second file. Only the first needs no flag.
_KEYS: tuple[Callable[[_File], Hashable], ...] = (
    lambda file: (file.place, file.stem),
    lambda file: (file.split, file.stem),
    lambda file: (file.split, *(_NUMBER.findall(file.stem) or [file.path])),
)


def claims(request: Request, source: Folder) -> bool:
    """Return whether some files make pairs, or whether the folders' names promise that."""
    if request.format or not (seconds := [file for file in _files(source) if file.kind]):
        return request.format == "pairs"
    names = set(map(meaning, source.listing))
    is_promised = any(_NO_CLASS.match(file.path) for file in seconds)
    is_promised |= {frozenset(["image"]), frozenset(["mask"])} <= names
    images = [file for file in _files(source) if not file.kind]
    return bool(images) and (is_promised or bool(_match(images, seconds)[0]))


def read(request: Request, source: Folder) -> Rows:
    images, seconds = ([x for x in _files(source) if bool(x.kind) == y] for y in (False, True))
    pairs, is_exact = _match(images, seconds)
    if not pairs:
        raise LoaderError(
            f"{printable(source.path)}: the files' names do not tell which make a pair. In place "
            "of the folder, give a list with 'image mask' on each line, or pass --format folder."
        )
    (first, second), is_most = next(iter(pairs.items())), 2 * len(pairs) > len(images)
    if not request.format and not (is_exact and is_most and second.kind != "target"):
        raise LoaderError(
            f"{printable(source.path)}: {printable(first.path)} and {printable(second.path)} may "
            f"be a pair. Pass --format pairs, which pairs {len(pairs)} of {len(images)} images, "
            "or else --format folder for class folders or --format images."
        )
    stems = {file.stem for file in (*images, *pairs.values())}
    strays = [file.path for file in seconds if file.stem not in stems and is_image(file.path)]
    known = {*strays, *(file.path for file in (*images, *pairs.values()))}
    refuse_unread(request, (path for path in source.files if path not in known), "pairs")
    # Where few images have a second file, the others are no fault.
    kept = images if is_most else list(pairs)
    rows = annotated.image_rows(source.path, "pairs", [file.path for file in kept])
    column = file_column(pairs[file].path if file in pairs else None for file in kept)
    fault = "missing file", f"no file of its name is called '{second.kind}', to make a pair."
    rows = dataclasses.replace(
        rows.with_column(second.kind, column, Hint(role=SECOND)),
        faults={row: fault for row, file in enumerate(kept) if file not in pairs},
        problems=[label_files.missing_image(f"{source.path}/{path}") for path in strays],
        remarks=[] if is_most else [f"{len(images) - len(kept)} images are in no pair."],
    )
    if not is_exact:
        return folder_names.with_splits(rows, [file.split for file in kept])
    places = folder_names.places_of({file.place for file in kept}, is_told=True)
    splits, labels = zip(*(places[file.place][:2] for file in kept), strict=True)
    rows = folder_names.with_classes(rows, labels, labels) if all(labels) else rows
    return folder_names.with_splits(rows, splits)


def _kind(name: str) -> str:
    """Return what a folder's name or a suffix calls its files, or "" if it calls them images."""
    words = meaning(name)
    if not _HINT.search(" ".join(tokens(name))) and not words <= _KNOWN:
        return ""
    if words & _TARGETS or "depth" in words:
        return "depth" if "depth" in words else "target"
    return "mask" if words & _MASKS or not words <= _KNOWN else ""


@functools.lru_cache(1 << 12)
def _said_by(folder: str) -> tuple[str, str | None, str]:
    """Return the place, the split and the kind of a folder's files."""
    place, split, kind = "", None, ""
    for name in folder.split("/")[:-1]:
        kind, split = _kind(name) or kind, split or split_named(name.replace("annot", " "))
        if not meaning(name) <= _KNOWN or (place and not meaning(name)):
            place += f"{name}/"
        elif not place and (word := split_named(name)):
            place = f"{word}/"
    return place, split, kind


def _files(source: Folder) -> Iterator[_File]:
    for folder, names in source.listing.items():
        place, split, kind = _said_by(folder)
        for name in names:
            stem, *suffix = _SUFFIX.split(stem_of(name.removesuffix(".npy")))
            if is_image(name) or (name.endswith(".npy") and (kind or suffix)):
                yield _File(folder + name, stem, place, split, _kind(suffix[0]) if suffix else kind)


def _match(images: list[_File], seconds: list[_File]) -> tuple[dict[_File, _File], bool]:
    """Return each image's first second file, and whether both have one name and one place."""
    for key in _KEYS:
        keys, is_exact = set(map(key, images)), key is _KEYS[0]
        found = [
            x
            for x in seconds
            if key(x) in keys and (is_exact or _HINT.search(" ".join(tokens(x.path))))
        ]
        kind = min((file.kind for file in found), key=("mask", "depth", "target").index, default="")
        partners = {key(file): file for file in reversed(found) if file.kind == kind}
        if found and (is_exact or (len(keys) == len(images) and 2 * len(found) > len(seconds))):
            return {x: partners[key(x)] for x in images if key(x) in partners}, is_exact
    return {}, False
