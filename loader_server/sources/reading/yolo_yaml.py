"""YOLO's `data.yaml` and lists of names: the classes, the points, and each split's place."""

import os
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8, location
from loader_server.sources.reading.rows import Request
from loader_server.sources.splits import is_split
from loader_server.storage import tree
from loader_server.storage.texts import lines_of, read_bytes, read_text

ENDINGS = (".yaml", ".yml")
USUAL_NAMES = [f"{stem}{ending}" for stem in ("data", "dataset") for ending in ENDINGS]
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LARGEST = 1 << 22
_QUOTE = "Correct it, and put quotes around a name that starts with a sign."
_Name = Annotated[str, Meta(min_length=1)]


class DataYaml(msgspec.Struct):
    """The keys of a `data.yaml`. `subsets` has those that say where images lie."""

    subsets: dict[str, str | list[str]] = {}
    path: str = ""
    names: list[_Name] | dict[int, _Name] = []
    nc: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    kpt_shape: tuple[Annotated[int, Meta(gt=0, le=4096)], Literal[2, 3]] | None = None
    flip_idx: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        points, order = list(range(self.kpt_shape[0] if self.kpt_shape else 0)), self.flip_idx
        if points and order and (sorted(order) != points or [order[x] for x in order] != points):
            raise ValueError("flip_idx must give each point its partner in a mirror, from 0")

    @property
    def classes(self) -> dict[int, str]:
        names = self.names or list(map(str, range(self.nc)))
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {number: as_utf8(name) for number, name in pairs}


def load(request: Request, file: str) -> DataYaml:
    request.watch.add(file)
    if len(read_bytes(file, _LARGEST + 1)) > _LARGEST:
        raise LoaderError(f"{printable(file)} is past the limit of 4 MiB for YOLO's data.yaml.")
    try:
        content = _parse(read_text(file, request.assumed))
        # CVAT has a key for each of its subsets, which names a list of the same name.
        subsets = {key: x for key, x in content.items() if is_split(key) or x == f"{key}.txt"}
        return msgspec.convert({**content, "subsets": subsets}, DataYaml, strict=False)
    except (yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", -1) + 1
        problem = printable(getattr(error, "problem", "") or "it cannot be read, or nests too deep")
        raise LoaderError(
            f"{location(file, line)}: this is not whole YAML ({problem}). {_QUOTE}"
        ) from None
    except msgspec.ValidationError as error:
        raise LoaderError(
            f"{printable(file)} is not YOLO's data.yaml, which has train, val and names: "
            f"{printable(error)}. {_QUOTE}"
        ) from None


class _TextLoader(yaml.BaseLoader):
    """Every value stays a text, so that a class may be called `no`, `1.0` or `!`."""

    def fetch_tag(self) -> None:
        self.fetch_plain()


def _parse(text: str) -> dict[str, Any]:
    content = yaml.load(text, _TextLoader)
    pairs = content.items() if isinstance(content, dict) else ()
    return {key: value for key, value in pairs if value not in ("", "null", "~")}


def settings_for(request: Request, labels: str) -> DataYaml:
    """Return what the source states, or else a file near it or near this folder of label files."""
    top = request.path if tree.is_folder(request.path) else os.path.dirname(request.path)
    folders = [top, labels]
    # `labels/train` and `train/labels` lie two folders below the set's own.
    if "labels" in labels.lower().split("/")[-2:]:
        folders += [os.path.dirname(labels), os.path.dirname(os.path.dirname(labels))]
    near = (f"{folder}/{name}" for folder in folders for name in (*USUAL_NAMES, *_NAME_LISTS))
    is_yaml = request.path.lower().endswith(ENDINGS)
    file = request.path if is_yaml else next(filter(request.watch.add, near), "")
    if file.lower().endswith(ENDINGS):
        return load(request, file)
    lines = lines_of(read_text(file, request.assumed)) if file else ()
    return DataYaml(names=[line.strip('"') or line for _, line in lines])
