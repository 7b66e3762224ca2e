"""Read class folders, folders of splits with or without classes, and images alone."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8
from loader_server.sources.column_names import PLAIN_WORDS, listed, says_only, words
from loader_server.sources.reading import annotated, beside, foreign
from loader_server.sources.reading.folder import Folder, NoImages
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import folder_split
from loader_server.storage import walk
from loader_server.storage.foreign_stores import refuse_lmdb
from loader_server.storage.watch import is_image

# img2dataset writes these beside each of its numbered folders.
_SHARD_NOTES = re.compile(r"(\d+)(?:\.parquet|_stats\.json)")


def claims(request: Request, source: Folder) -> bool:
    return True


def read(request: Request, source: Folder) -> Rows:
    arranged, paths = _arranged(request, source)
    rows, labels = beside.read(request, arranged, [f"{source.path}/{path}" for path in paths])
    if not request.format:
        used = {*paths, *(label.removeprefix(f"{source.path}/") for label in labels)}
        unread = [x for x in source.files if x not in used and not _SHARD_NOTES.fullmatch(x)]
        keeps_labels = labels and not any(map(is_image, unread))
        # A folder such as `images` is no class, where the labels lie in a folder beside it.
        labels_found = arranged.table["label"].unique() if "label" in arranged.hints else ()
        is_bare = len(labels_found) == 1
        waiver = "images" if is_bare and not any(map(is_image, unread)) else arranged.format
        refuse_unread(request, unread, "sibling" if keeps_labels else waiver)
    return rows


def _arranged(request: Request, source: Folder) -> tuple[Rows, list[str]]:
    """Return the rows with what their folders say, and their paths."""
    wanted, loose = request.format, walk.entries(source.path, request.watch)[1]
    if wanted in ("images", "sibling") and (paths := list(filter(is_image, loose))):
        return annotated.image_rows(source.path, "images", paths), paths
    paths = [path for path in source.images if "/" in path]
    if not (paths if wanted == "folder" else source.images):
        for folder in list(source.listing)[:100]:
            refuse_lmdb(f"{source.path}/{folder}".rstrip("/"))
        raise NoImages(
            foreign.container_among(f"{source.path}/{path}" for path in source.files[:100])
            or f"{printable(source.path)} holds no images{' in folders' if source.images else ''}. "
            "Give a folder of class folders or of images, a list, an archive, or a Dataset."
        )
    folders = {_folder_of(path) for path in paths}
    shards = {f"{notes[1]}/" for notes in map(_SHARD_NOTES.fullmatch, loose) if notes}
    if wanted == "images" or (wanted in (None, "sibling") and folders <= shards):
        return annotated.image_rows(source.path, "images", source.images), source.images
    if wanted != "folder" and (places := _places_of(folders, is_told=wanted == "splits")):
        # Where a split has classes, an image of it that lies in none is no row.
        labelled = {split for split, label in places.values() if label}
        kept = {x for x, (split, label) in places.items() if label or split not in labelled}
        paths = [path for path in paths if _folder_of(path) in kept]
        splits, labels = zip(*(places[_folder_of(path)] for path in paths), strict=True)
        rows = annotated.image_rows(source.path, "splits", paths)
        rows = with_classes(rows, labels, filter(None, labels)) if labelled else rows
        return annotated.with_splits(rows, splits), paths
    if wanted in (None, "splits") and (cause := _doubt(folders, wanted)):
        may_be_splits = _places_of(folders, is_told=True)
        as_splits = "--format splits to take them for splits, or " if may_be_splits else ""
        raise LoaderError(
            f"{printable(source.path)}: its folders may be neither classes nor splits, as {cause}. "
            f"Give one of them as the source, or pass {as_splits}--format folder to take the "
            f"names of the top folders, such as {printable(_first_name(paths[0]))}, for classes."
        )
    rows = annotated.image_rows(source.path, "folder", paths)
    classes = map(_first_name, filter(None, source.listing))
    return with_classes(rows, list(map(_first_name, paths)), classes), paths


def _doubt(folders: Collection[str], wanted: str | None) -> str:
    """Return what speaks against taking the top folders for classes, or ""."""
    inner = collections.defaultdict(set)
    for folder in folders:
        inner[_first_name(folder)].add(_first_name(folder.partition("/")[2]))
    named = {(_kind(top), folder_split(top)) for top in inner if folder_split(top) is not None}
    if wanted == "splits" or len(dict(named)) < len(named):
        return f"{listed(sorted(inner)[:4])} are not one folder for each of train, val and test"
    shared = sorted(name for name in set.intersection(*inner.values()) if name.strip("0123456789"))
    if len(shared) > 1:
        return f"each has the folders {listed(shared[:3])}"
    return next((f"{printable(x)} may be a split" for x in _splits_among(folders)), "")


def _splits_among(folders: Collection[str]) -> Iterator[str]:
    """Yield each folder that is called only a split, and has classes or another split beside it.

    Among many others, `train` and `test_tube` are classes.
    """
    children = collections.defaultdict(set)
    for parts in (folder.split("/")[:-1] for folder in folders):
        for depth, name in enumerate(parts):
            children["".join(f"{x}/" for x in parts[:depth])].add(name)
    for parent, names in sorted(children.items()):
        splits = {name: x for name in sorted(names) if (x := folder_split(name)) is not None}
        has_classes = not parent and any(len(children.get(f"{x}/", ())) > 1 for x in names)
        if 2 * len(splits) >= len(names) and (has_classes or len(set(splits.values())) > 1):
            yield from (parent + name for name in splits if not _kind(name))


def _places_of(folders: Collection[str], is_told: bool) -> dict[str, tuple[int | None, str]]:
    """Return each folder's split and its class or "", or nothing unless all lie in splits.

    `toy_train` beside `test_tube` are no splits, unless a flag `is_told`.
    """
    top, groups = _common_start(folders, ""), collections.defaultdict(list)
    for folder in folders:
        groups[_first_name(folder.removeprefix(top))].append(folder)
    splits = set(map(folder_split, groups))
    is_clear = len(splits) == len(groups) and len(set(map(_kind, groups))) == 1
    if None in splits or not (is_told or is_clear):
        return {}
    starts = {name: _common_start(groups[name], f"{top}{name}/") for name in groups}
    found = {x: {f: _first_name(f.removeprefix(starts[x])) for f in groups[x]} for x in groups}
    counts = collections.Counter(label for x in found.values() for label in set(x.values()))
    has_classes = any(len(set(labels.values())) > 1 for labels in found.values())
    places: dict[str, tuple[int | None, str]] = {}
    for name, labels in found.items():
        # `test/unknown` is there only because `ImageFolder` wants a class.
        lone, *others = set(labels.values())
        is_dummy = has_classes and not others and counts[lone] == 1 and folder_split(name) == 2
        places |= {f: (folder_split(name), "" if is_dummy else x) for f, x in labels.items()}
    return places


def _common_start(folders: Collection[str], start: str) -> str:
    """Extend `start` by what all the folders share, if it says only `images` or its split again."""
    name, *others = {_first_name(folder.removeprefix(start)) for folder in folders}
    if others or not name or not (says_only(name, *PLAIN_WORDS) or name in start.split("/")):
        return start
    return _common_start(folders, f"{start}{name}/")


def meaning(name: str) -> frozenset[str]:
    """Return a name's words but for its split, so that `train_masks` and `val_masks` are alike."""
    return frozenset(word for word in words(name) if folder_split(word) is None)


def _kind(name: str) -> frozenset[str]:
    return frozenset(word for word in meaning(name) if not word.isdigit())


def _first_name(path: str) -> str:
    return path.partition("/")[0]


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def with_classes(rows: Rows, labels: Sequence[str], classes: Iterable[str]) -> Rows:
    """Add each row's class or "". They are numbered as `ImageFolder` numbers them."""
    hint = Hint(role="label", classes=dict(enumerate(map(as_utf8, sorted(set(classes))))))
    return rows.with_column("label", pa.array(map(as_utf8, labels), pa.string()), hint)
