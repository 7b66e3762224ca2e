"""Read a folder of images by its layout: metadata files, pairs of files, classes and splits."""

import dataclasses
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8
from loader_server.sources import notation
from loader_server.sources.notation import PLAIN_WORDS, clean_path, folder_split, listed, tokens
from loader_server.sources.reading import arrow, beside, delimited, foreign, label_files, records
from loader_server.sources.reading import rows as reading
from loader_server.sources.reading.rows import SECOND, Hint, Request, Rows, image_rows
from loader_server.storage import walk
from loader_server.storage.roots import Root, stem_of
from loader_server.storage.walk import refuse_lmdb
from loader_server.storage.watch import is_image

_METADATA_READERS = {"jsonl": records.read, "csv": delimited.read, "parquet": arrow.read_list}
# img2dataset writes these beside each of its numbered folders.
_SHARD_NOTES = re.compile(r"(\d+)(?:\.parquet|_stats\.json)")
_KINDS = {"mask": {*notation.MASK_WORDS, "ground"}, "depth": {"depth"}}
_KINDS["target"] = notation.TARGET_WORDS
_KNOWN = {*notation.INPUT_WORDS, *PLAIN_WORDS, "raw", "original"}.union(*_KINDS.values())
_SUFFIX = re.compile(r"[-_. ](mask|seg|segmentation|gt|label|depth)(?:_\d+)?$", re.IGNORECASE)
# Unlike `clean` or `high`, these words hardly name a class, wherever they stand in a name.
_HINT = re.compile(
    r"mask|annot|truth|segmentation|trimap|\b(manual|label|gt|ann|seg|depth|hr|pfm)s?\b"
)
_NO_CLASS = re.compile(r"(labels?|depths?|gt|ground.?truths?|annotations?|masks)/", re.IGNORECASE)
# Beside pairs, a text at the top is only a note, unless its name suggests more labels.
_NOTE = re.compile(
    r"(?i)(?!.*(label|annot|instance|caption|train|val|test|split))[^/]*\.(txt|json)"
)


class NoImages(LoaderError):
    """A folder holds no images."""


def read_metadata(request: Request) -> Rows | None:
    """Read Hugging Face's image folders, whose `metadata` files name the images beside them."""
    for ending in [request.format] if request.format else _METADATA_READERS:
        name = f"metadata.{ending}"
        if paths := [folder + name for folder, names in request.listing.items() if name in names]:
            break
    else:
        if request.format:
            raise LoaderError(f"{printable(request.path)} has no {name}.")
        return None
    parts, named = zip(*(_read_metadata_file(request, path, ending) for path in paths), strict=True)
    rows, images = reading.concatenate(parts), set(request.images)
    stems = {stem_of(os.path.normpath(name)) for names in named for name in names}
    unread = [path for path in request.files if stem_of(path) not in stems]
    foreign.refuse_unread(request, set(unread) - images - set(paths), rows.format)
    if stems and (unnamed := [path for path in unread if path in images]):
        example = printable(unnamed[0])
        rows.remarks.append(f"{len(unnamed)} images are not in the metadata, such as {example}.")
    return rows


def _read_metadata_file(request: Request, path: str, ending: str) -> tuple[Rows, list[str]]:
    """Return a file's rows with their paths from the source's folder, and all those paths."""

    def split_above(path: str) -> int | None:
        return next((x for x in map(folder_split, path.split("/")[:-1]) if x is not None), None)

    root = Root(f"{request.root}/{_folder_of(path)}".rstrip("/"), request.watch)
    part = dataclasses.replace(request, path=f"{request.path}/{path}", root=root.folder)
    part.format, folder, named = ending, as_utf8(_folder_of(path)), []
    rows = _METADATA_READERS[ending](part)
    for place, name in enumerate(names := rows.table.column_names):
        first = next(filter(None, rows.table[name][:200].to_pylist()), None)
        is_path = isinstance(first, str) and notation.PATH.search(first)
        if isinstance(first, str) and (
            name.endswith("file_name") or is_path and root.knows(clean_path(first))
        ):
            named.append([x and folder + clean_path(x) for x in rows.table[name].to_pylist()])
            rows.table = rows.table.set_column(place, name, pa.array(named[-1], pa.large_string()))
        role = "image" if name == "file_name" else rows.hint(name).role
        rows.hints[name] = replace(rows.hint(name), role=role, is_served=True)
    has_folders = sum(folder.count("/") == 1 for folder in request.listing) > 1
    if (split := split_above(path)) is not None:
        rows.named_splits = {part.path: split}
    elif has_folders and not any(name.endswith("file_name") for name in names):
        # Beside class folders, a table of another kind is not known to list the samples.
        foreign.refuse_unread(request, [path], "folder")
    # One of the class folders below the metadata may be called `train`, so all rows need a split.
    splits = {name: split_above(name) for column in named[:1] for name in column if name}
    if splits and None not in splits.values() and not any(map(notation.names_split, names)):
        rows.add_splits(list(map(splits.get, named[0])))
    return rows, [name for column in named for name in column if name]


class _PairFile(NamedTuple):
    """An image, whose `kind` is "", or a second file. `place` is its folder without `images`."""

    path: str
    stem: str
    split: int | None
    place: str
    kind: str


# An image shares one of these with its second file. Only the first needs no flag.
_PAIR_KEYS: tuple[Callable[[_PairFile], Hashable], ...] = (
    lambda file: (file.split, file.place, file.stem),
    lambda file: (file.split, file.stem),
    lambda file: (file.split, *(re.findall(r"(?<![^\W_])\d+", file.stem) or [file.path])),
)


def read_pairs(request: Request) -> Rows | None:
    """Read images beside their masks, targets or depth maps, which are paired by their names."""
    images, seconds = _pair_files(request)
    pairs, is_exact = _match(images, seconds)
    is_promised = len({bool(_NO_CLASS.match(path)) for path in request.images}) > 1
    if not (pairs or is_promised or request.format):
        return None
    # A split without any second files is unlabelled, and says nothing against the pairs.
    labelled = {file.split for file in pairs}
    is_most = 2 * len(pairs) > sum(file.split in labelled for file in images)
    kind = next((file.kind for file in pairs.values()), "")
    is_even = len({file.split is None for file in images}) == 1
    if not pairs or not (request.format or (is_exact and is_most and is_even and kind != "target")):
        pair = printable(" with ".join(file.path for file in next(iter(pairs.items()), ())))
        advice = f"Pass --format pairs to pair {len(pairs)} of {len(images)} images, as {pair}"
        raise LoaderError(
            f"{printable(request.path)}: the names do not tell for sure which files make a pair. "
            f"{advice if pairs else 'Give a list with both paths on each line'}, or else pass "
            "--format folder for class folders or --format images."
        )
    stems, folders = {x.stem for x in images}, {_folder_of(x.path) for x in pairs.values()}
    strays = [x.path for x in seconds if x.stem not in stems and _folder_of(x.path) in folders]
    strays = list(filter(is_image, strays)) if is_exact else []
    known = {file.path for file in (*images, *pairs.values())}.union(strays)
    unread = (path for path in request.files if path not in known and not _NOTE.fullmatch(path))
    foreign.refuse_unread(request, unread, "pairs")
    # Where few images have a second file, those few are the set, as VOC's segmentation is.
    kept = images if is_most else list(pairs)
    rows = image_rows(request.path, "pairs", [file.path for file in kept])
    column = reading.file_column(pairs[file].path if file in pairs else None for file in kept)
    rows.add(kind, column, Hint(SECOND))
    splits, labels = [file.split if is_even else None for file in kept], []
    for file, split in zip(kept, splits, strict=True):
        names = file.place.split("/")
        labels.append(next(x for x in names if split is None or folder_split(x) != split))
    if is_exact and all(labels):
        rows.add_classes(labels, labels)
    rows.add_splits(splits)
    rows.problems = [label_files.missing_image(f"{request.path}/{path}") for path in strays]
    rows.remarks = [] if is_most else [f"{len(images) - len(kept)} images are in no pair."]
    return rows


@functools.lru_cache(1 << 12)
def _kind_of(name: str) -> str:
    """Return what a folder's name or a suffix calls its files, or "" if it calls them images."""
    words, is_hinted = _meaning(name), _HINT.search(" ".join(tokens(name)))
    found = [kind for kind in _KINDS if words & _KINDS[kind] and (is_hinted or words <= _KNOWN)]
    return found[-1] if found else "mask" if is_hinted and not words <= _KNOWN else ""


def _pair_files(request: Request) -> tuple[list[_PairFile], list[_PairFile]]:
    """Return the images and the second files. A PFM that pairs with an image is its depth."""
    files = []
    for folder, names in request.listing.items():
        parts, place, split = folder.split("/")[:-1], "", None
        kind = next(filter(None, map(_kind_of, reversed(parts))), "")
        for part in parts:
            split = folder_split(part.replace("annot", " ")) if split is None else split
            place += "" if _meaning(part) and _meaning(part) <= _KNOWN else f"{part}/"
        for name in names:
            stem, *suffix = _SUFFIX.split(stem_of(name.removesuffix(".npy")))
            called = _kind_of(suffix[0]) if suffix else kind
            if is_image(name) or (called and name.endswith(".npy")):
                called = called or ("depth" if name.endswith(".pfm") else "")
                files.append(_PairFile(folder + name, stem, split, place, called))
    return [file for file in files if not file.kind], [file for file in files if file.kind]


def _match(
    images: list[_PairFile], seconds: list[_PairFile]
) -> tuple[dict[_PairFile, _PairFile], bool]:
    """Return each image's first second file, and whether both have one name and one place."""
    for key in _PAIR_KEYS if seconds else ():
        keys, is_exact = set(map(key, images)), key is _PAIR_KEYS[0]
        found = [file for file in seconds if key(file) in keys]
        if not is_exact:
            found = [file for file in found if _HINT.search(" ".join(tokens(file.path)))]
        kind = min((file.kind for file in found), key=list(_KINDS).index, default="")
        partners = {key(file): file for file in reversed(found) if file.kind == kind}
        is_clear = is_exact or (len(keys) == len(images) and 2 * len(found) > len(seconds))
        # A later folder of second files must not win because its names are more alike.
        if found and is_clear and _folder_of(found[0].path) == _folder_of(seconds[0].path):
            return {x: partners[key(x)] for x in images if key(x) in partners}, is_exact
    return {}, False


def read_images(request: Request) -> Rows:
    """Read class folders, folders of splits with or without classes, and images alone."""
    rows, paths = _arranged(request)
    # A folder such as `images` is no class, where the labels lie in a folder beside it.
    is_bare = "label" in rows.hints and len(rows.table["label"].unique()) == 1
    layout, start = rows.format, f"{request.path}/"
    labels = beside.read(request, rows, [start + path for path in paths])
    if not request.format:
        used = {*paths, *(label.removeprefix(start) for label in labels)}
        unread = [x for x in request.files if x not in used and not _SHARD_NOTES.fullmatch(x)]
        waiver = "sibling" if labels else "images" if is_bare else layout
        foreign.refuse_unread(request, unread, layout if any(map(is_image, unread)) else waiver)
    return rows


def _arranged(request: Request) -> tuple[Rows, list[str]]:
    """Return the rows with what their folders say, and their paths."""
    wanted, loose = request.format, walk.entries(request.path, request.watch)[1]
    if wanted in ("images", "sibling") and (paths := list(filter(is_image, loose))):
        return image_rows(request.path, "images", paths), paths
    paths, where = [path for path in request.images if "/" in path], printable(request.path)
    if not (paths if wanted == "folder" else request.images):
        for folder in list(request.listing)[:100]:
            refuse_lmdb(f"{request.path}/{folder}".rstrip("/"))
        raise NoImages(
            foreign.container_among(f"{request.path}/{path}" for path in request.files[:100])
            or f"{where} holds no images{' in folders' if request.images else ''}. "
            "Give a folder of class folders or of images, a list, an archive, or a Dataset."
        )
    folders = set(map(_folder_of, paths))
    shards = {f"{notes[1]}/" for notes in map(_SHARD_NOTES.fullmatch, loose) if notes}
    if wanted == "images" or (wanted in (None, "sibling") and folders <= shards):
        return image_rows(request.path, "images", request.images), request.images
    if wanted != "folder" and (places := _places_of(folders, is_asked=wanted == "splits")):
        # Where a split has classes, an image of it that lies in none is no row.
        labelled = {split for split, label in places.values() if label}
        kept = {x for x, (split, label) in places.items() if label or split not in labelled}
        paths = [path for path in paths if _folder_of(path) in kept]
        splits, labels = zip(*(places[_folder_of(path)] for path in paths), strict=True)
        rows = image_rows(request.path, "splits", paths)
        if labelled:
            rows.add_classes(labels, filter(None, labels))
        rows.add_splits(splits)
        return rows, paths
    if wanted in (None, "splits") and (cause := _against_classes(folders, wanted)):
        as_splits = "--format splits to take them for splits, or "
        raise LoaderError(
            f"{where}: its folders may be neither classes nor splits, as {cause}. Give one of them "
            f"as the source, or pass {as_splits if _places_of(folders, True) else ''}--format "
            f"folder to take the top folders, such as {printable(_top_of(paths[0]))}, for classes."
        )
    rows = image_rows(request.path, "folder", paths)
    rows.add_classes(map(_top_of, paths), map(_top_of, filter(None, request.listing)))
    return rows, paths


def _against_classes(folders: Collection[str], wanted: str | None) -> str:
    """Return what speaks against taking the top folders for classes, or ""."""
    children = defaultdict(set)
    for parts in (folder.split("/")[:-1] for folder in folders):
        for depth, name in enumerate(parts):
            children["".join(f"{part}/" for part in parts[:depth])].add(name)
    tops = sorted(children[""])
    named = {(_sort_of(top), folder_split(top)) for top in tops if folder_split(top) is not None}
    if wanted == "splits" or len(dict(named)) < len(named):
        return f"{listed(tops[:4])} are not one folder for each of train, val and test"
    inner = [children.get(f"{top}/", set()) for top in tops]
    if len(shared := sorted(x for x in set.intersection(*inner) if x.strip("0123456789"))) > 1:
        return f"each has the folders {listed(shared[:3])}"
    # Among many others, `train` and `test_tube` are classes.
    for parent, names in sorted(children.items()):
        splits = {name: x for name in sorted(names) if (x := folder_split(name)) is not None}
        has_classes = not parent and max(map(len, inner)) > 1
        if 2 * len(splits) >= len(names) and (has_classes or len(set(splits.values())) > 1):
            for name in (name for name in splits if not _sort_of(name)):
                return f"{printable(parent + name)} may be a split"
    return ""


def _places_of(folders: Collection[str], is_asked: bool) -> dict[str, tuple[int | None, str]]:
    """Return each folder's split and its class or "", or nothing unless all lie in splits.

    `toy_train` beside `test_tube` are no splits, unless a flag has asked for splits.
    """
    top, groups = _common_start(folders, ""), defaultdict(list)
    for folder in folders:
        groups[_top_of(folder.removeprefix(top))].append(folder)
    splits = set(map(folder_split, groups))
    is_clear = len(splits) == len(groups) and len(set(map(_sort_of, groups))) == 1
    if None in splits or not (is_asked or is_clear):
        return {}
    places: dict[str, tuple[int | None, str]] = {}
    for name, group in groups.items():
        start = _common_start(group, f"{top}{name}/")
        places |= {x: (folder_split(name), _top_of(x.removeprefix(start))) for x in group}
    # `ImageFolder` wants a class, so people put unlabelled tests into a folder like `unknown`.
    tests = {label for split, label in places.values() if split == 2}
    others = Counter(split for split, _ in {*places.values()} if split != 2)
    is_known = any(split != 2 and label in tests for split, label in places.values())
    if len(tests) == 1 and max(others.values(), default=0) > 1 and not is_known:
        places |= {folder: (2, "") for folder, (split, _) in places.items() if split == 2}
    return places


def _common_start(folders: Collection[str], start: str) -> str:
    """Extend `start` by the shared folders that are called `images` or repeat an earlier name."""
    name, *others = {_top_of(folder.removeprefix(start)) for folder in folders}
    is_plain = notation.says_only(name, *PLAIN_WORDS) or name in start.split("/")
    return _common_start(folders, f"{start}{name}/") if name and is_plain and not others else start


def _meaning(name: str) -> frozenset[str]:
    """Return a name's words but for its split, so that `train_masks` and `val_masks` are alike."""
    return frozenset(word for word in notation.words(name) if folder_split(word) is None)


def _sort_of(name: str) -> frozenset[str]:
    return frozenset(word for word in _meaning(name) if not word.isdigit())


def _top_of(path: str) -> str:
    return path.partition("/")[0]


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]
