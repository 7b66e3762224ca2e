"""YOLO's `data.yaml` and lists of names: the classes, the points, and each split's place."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
import yaml

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8, location
from loader_server.sources.reading.document import read_bytes, read_text
from loader_server.sources.reading.rows import Request
from loader_server.sources.splits import is_split, split_in
from loader_server.storage import tree

ENDINGS = (".yaml", ".yml")
USUAL_NAMES = [f"{stem}{ending}" for stem in ("data", "dataset") for ending in ENDINGS]
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LARGEST = 1 << 22


class Settings(msgspec.Struct):
    """The keys of a `data.yaml`. `subsets` has those that say where images lie."""

    subsets: dict[str, str | list[str]]
    path: str = ""
    names: list[str] | dict[int, str] | str = ""
    nc: str = ""
    kpt_shape: tuple[int, int] | None = None
    flip_idx: tuple[int, ...] = ()

    def places(self) -> list[tuple[str, int | None, str]]:
        """Return each key with its split and one of its places, in the order of the splits."""
        found = [
            (key, split_in(key), place)
            for key, value in self.subsets.items()
            for place in ([value] if isinstance(value, str) else value)
        ]
        return sorted(found, key=lambda entry: (entry[1] is None, entry[1]))


@dataclass(frozen=True)
class YoloSet:
    """What a set states beside its rows."""

    classes: dict[int, str] = field(default_factory=dict)
    is_yaml: bool = False
    kpt_shape: tuple[int, int] | None = None
    mirror: tuple[int, ...] = ()


def load(request: Request, file: str) -> Settings:
    request.watch.add(file)
    if len(read_bytes(file, _LARGEST + 1)) > _LARGEST:
        raise LoaderError(f"{printable(file)} is past the limit of 4 MiB for YOLO's data.yaml.")
    try:
        content = _parse(read_text(file, request.assumed, has_lines=False))
        # CVAT has a key for each of its subsets, which names a list of the same name.
        subsets = {key: x for key, x in content.items() if is_split(key) or x == f"{key}.txt"}
        return msgspec.convert({**content, "subsets": subsets}, Settings, strict=False)
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", -1) + 1
        problem = printable(getattr(error, "problem", "") or "it cannot be read, or nests too deep")
        raise LoaderError(
            f"{location(file, line)}: this is not whole YAML ({problem}). Correct it, and put "
            "quotes around names that start with a sign."
        ) from None
    except msgspec.ValidationError as error:
        raise LoaderError(
            f"{printable(file)} is not YOLO's data.yaml, which has train, val and names: "
            f"{printable(error)}. Correct it."
        ) from None


class _TextLoader(yaml.BaseLoader):
    """Every value stays a text, so that a class may be called `no`, `1.0` or `!`."""

    def fetch_tag(self) -> None:
        self.fetch_plain()


def _parse(text: str) -> dict[str, Any]:
    content = yaml.load(text, _TextLoader)
    pairs = content.items() if isinstance(content, dict) else ()
    return {key: value for key, value in pairs if value not in ("", "null", "~")}


def describe(request: Request, labels: str) -> YoloSet:
    """Return what the source states, or else a file near it or near this folder of label files."""
    top = request.path if tree.is_folder(request.path) else os.path.dirname(request.path)
    folders = [top, labels]
    # `labels/train` and `train/labels` lie two folders below the set's own.
    if "labels" in labels.lower().split("/")[-2:]:
        folders += [os.path.dirname(labels), os.path.dirname(os.path.dirname(labels))]
    near = (f"{folder}/{name}" for folder in folders for name in (*USUAL_NAMES, *NAME_LISTS))
    is_yaml = request.path.lower().endswith(ENDINGS)
    file = request.path if is_yaml else next(filter(request.watch.add, near), None)
    if not file or not file.lower().endswith(ENDINGS):
        return YoloSet(_listed_names(request, file) if file else {})
    settings = load(request, file)
    _check_points(file, settings)
    return YoloSet(_names(request, file, settings), True, settings.kpt_shape, settings.flip_idx)


def _listed_names(request: Request, file: str) -> dict[int, str]:
    lines = filter(None, map(str.strip, read_text(file, request.assumed).split("\n")))
    return dict(enumerate(re.sub(r'^"(.+)"$', r"\1", line) for line in lines))


def _names(request: Request, file: str, settings: Settings) -> dict[int, str]:
    if not isinstance(names := settings.names, str):
        numbered = names if isinstance(names, dict) else dict(enumerate(names))
        if not all(numbered.values()):
            raise LoaderError(f"{printable(file)}: a name is empty. Put quotes around one like #.")
        return {number: as_utf8(name) for number, name in numbered.items()}
    if not names:
        count = int(settings.nc) if re.fullmatch("[0-9]{1,6}", settings.nc) else 0
        return {number: str(number) for number in range(count)}
    if request.watch.add(listed := os.path.join(os.path.dirname(file), names)):
        return _listed_names(request, listed)
    raise LoaderError(
        f"{printable(file)}: names is no list, no map and no file. Write it as [cat, dog], or as "
        "lines such as '0: cat', with a blank behind the colon."
    )


def _check_points(file: str, settings: Settings) -> None:
    if settings.kpt_shape is None:
        return
    count, size = settings.kpt_shape
    if not 0 < count <= 4096 or size not in (2, 3):
        raise LoaderError(f"{printable(file)}: kpt_shape must be [the count of points, 2 or 3].")
    points = list(range(count))
    order = settings.flip_idx or points
    if sorted(order) != points or [order[partner] for partner in order] != points:
        raise LoaderError(
            f"{printable(file)}: flip_idx must give each of the {count} points its partner in a "
            "mirror, from 0. Correct it."
        )
