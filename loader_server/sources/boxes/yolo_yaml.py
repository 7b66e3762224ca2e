"""YOLO's `data.yaml`: where each split's images lie, and what their classes and points are."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import SPLITS
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.folders import walk
from loader_server.sources.roots import names_in
from loader_server.sources.rows import listing, text
from loader_server.sources.rows.cells import unquoted
from loader_server.sources.table import Table, as_utf8, location
from loader_server.sources.watch import Watch
from loader_server.storage import tree

ENDINGS = (".yaml", ".yml")
_NAMES = [f"{stem}{ending}" for stem in ("data", "dataset") for ending in ENDINGS]
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LARGEST = 1 << 22
_Places = str | list[str] | None


class _File(msgspec.Struct):
    path: str = ""
    train: _Places = None
    val: _Places = None
    valid: _Places = None
    validation: _Places = None
    test: _Places = None
    names: list[str] | dict[int, str] | str = ""
    nc: int | str = ""
    kpt_shape: tuple[int, int] | None = None
    flip_idx: list[int] | None = None


@dataclass(frozen=True)
class Description:
    """What is known of a YOLO set beside its rows. `names` go by their numbers, as text."""

    names: dict[str, str] = field(default_factory=dict)
    shape: tuple[int, int] | None = None
    mirror_order: list[int] | None = None


def file_in(folder: str, watch: Watch) -> str | None:
    """One that says where the images lie: `data.yaml`, or else the only YAML that there is."""
    others = [name for name in names_in(folder) if name.lower().endswith(ENDINGS)]
    names = [*_NAMES, *others] if len(others) == 1 else _NAMES
    name = next((name for name in names if watch.add(f"{folder}/{name}")), None)
    try:
        own = _load(f"{folder}/{name}") if name else _File()
    except LoaderError:
        return None  # Some other tool's. `describe` refuses it, if the labels turn out YOLO's.
    is_yolos = any(_places(own)) and (name in _NAMES or own.names)
    return f"{folder}/{name}" if is_yolos else None


def _load(file: str) -> _File:
    import yaml  # A server that only opens a store has no use for it.

    if tree.is_file(file) and len(text.read_bytes(file, _LARGEST + 1)) > _LARGEST:
        raise LoaderError(f"{printable(file)} is past the limit of 4 MiB for YOLO's data.yaml.")
    try:
        # Every value stays a text, so that a class may be called `no` or `1.0`.
        content = yaml.load(listing.read_text(file, Assumptions()), yaml.BaseLoader)
        if isinstance(content, dict):
            content = {
                key: value for key, value in content.items() if value not in ("", "null", "~")
            }
        return msgspec.convert(content, _File, strict=False)
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", -1) + 1
        problem = printable(getattr(error, "problem", "") or "it cannot be read, or nests too deep")
        raise LoaderError(
            f"{location(file, line)}: this is not whole YAML ({problem}). Correct it."
        ) from None
    except msgspec.ValidationError as error:
        raise LoaderError(
            f"{printable(file)} is not YOLO's data.yaml, which has train, val and names: "
            f"{printable(error)}. Correct it."
        ) from None


def _places(own: _File) -> list[list[str]]:
    given = own.train, own.val or own.valid or own.validation, own.test
    return [[each] if isinstance(each, str) else each or [] for each in given]


def describe(file: str, folders: list[str], watch: Watch, assumed: Assumptions) -> Description:
    """By `file` if it is a `data.yaml`, or else by the first such file or list of names there."""
    near = (f"{folder}/{name}" for folder in folders for name in (*_NAMES, *_NAME_LISTS))
    found = file if file.lower().endswith(ENDINGS) else next(filter(watch.add, near), None)
    if not found:
        return Description()
    if not found.lower().endswith(ENDINGS):
        return Description(_listed_names(found, assumed))
    own = _load(found)
    _check_points(found, own)
    names = _names_of(found, own, watch, assumed)
    return Description(names, own.kpt_shape, own.flip_idx if own.kpt_shape else None)


def _listed_names(file: str, assumed: Assumptions) -> dict[str, str]:
    lines = map(str.strip, text.lines_of(listing.read_text(file, assumed), file))
    return {str(at): as_utf8(unquoted(name)) for at, name in enumerate(filter(None, lines))}


def _names_of(file: str, own: _File, watch: Watch, assumed: Assumptions) -> dict[str, str]:
    if not isinstance(own.names, str):
        named = own.names if isinstance(own.names, dict) else dict(enumerate(own.names))
        return {str(at): as_utf8(name) for at, name in named.items()}
    if not own.names:
        count = int(own.nc) if re.fullmatch("[0-9]{1,6}", str(own.nc)) else 0
        return {str(at): str(at) for at in range(count)}
    if watch.add(listed := os.path.join(os.path.dirname(file), own.names)):
        return _listed_names(listed, assumed)
    raise LoaderError(
        f"{printable(file)}: names is no list, no map and no file. Write it as [cat, dog], or as "
        "lines such as '0: cat', with a blank behind the colon."
    )


def _check_points(file: str, own: _File) -> None:
    if own.kpt_shape is None:
        return
    count, size = own.kpt_shape
    if not 0 < count <= 4096 or size not in (2, 3):
        raise LoaderError(f"{printable(file)}: kpt_shape must be [the count of points, 2 or 3].")
    order = own.flip_idx or list(range(count))
    if sorted(order) != list(range(count)) or any(order[to] != at for at, to in enumerate(order)):
        raise LoaderError(
            f"{printable(file)}: flip_idx must give each of the {count} points its partner in a "
            "mirror, from 0. Correct it."
        )


def read_images(file: str, root: str, watch: Watch) -> Table:
    """Each split's, with their paths from `root`: the file's folder, or `--root`."""
    own = _load(file)
    if not any(_places(own)):
        raise LoaderError(
            f"{printable(file)} names no images. YOLO's data.yaml needs 'train: FOLDER'."
        )
    paths, splits, missing = [], [], []
    for split, places in enumerate(_places(own)):
        for place in places:
            found = next(
                filter(watch.add, _candidates(root, own.path, listing.clean_path(place))), None
            )
            images = _images_at(found, root, watch) if found else []
            paths += [os.path.relpath(image, root) for image in images]
            splits += [split] * len(images)
            missing += [] if images else [f"'{SPLITS[split]}: {printable(place)}'"]
    advice = "Correct it, or pass --root DIR, the folder where its paths start."
    if not paths:
        raise LoaderError(f"{printable(file)}: no images were found for {missing[0]}. {advice}")
    table = Table.without_lines(file, "yolo", paths)
    table.set_splits(splits)
    table.notes += [
        f"{printable(file)}: no images were found for {each}. {advice}" for each in missing
    ]
    if twice := len(paths) - len(set(paths)):
        table.remarks.append(f"{twice} images are in two splits, and are a sample in each.")
    return table


def _candidates(root: str, base: str, place: str) -> Iterator[str]:
    """Such a file is written for one machine's folders, and then lies beside its images."""
    base = os.path.expanduser(listing.clean_path(base))
    for start in (
        os.path.join(root, base),
        root,
        os.path.join(root, os.path.basename(base.rstrip("/"))),
    ):
        yield tree.normal(os.path.join(start, place))
    parts = place.strip("/").split("/")
    if place.startswith(("/", "../")) or place[1:3] == ":/":
        yield from (tree.normal(os.path.join(root, *parts[at:])) for at in range(1, len(parts)))


def _images_at(place: str, root: str, watch: Watch) -> list[str]:
    if tree.is_folder(place):
        return walk.images_under(place, watch)
    rows = [listing.clean_path(unquoted(row)) for _, row in text.read_rows(place)]
    starts = os.path.dirname(place), root
    # CVAT writes `data/` before each path, as Darknet wants it, and has no such folder.
    for own, start in itertools.product((rows, [x.removeprefix("data/") for x in rows]), starts):
        if own and tree.exists(os.path.join(start, own[0])):
            return [os.path.join(start, row) for row in own]
    return [os.path.join(root, row) for row in rows]
