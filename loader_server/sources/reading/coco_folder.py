"""A folder with COCO's JSON for each split, as COCO, Roboflow and CVAT lay it out."""

import dataclasses
import os
import re

import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import annotated, coco
from loader_server.sources.reading.document import read_json
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Request, Rows, concatenate, file_column
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import split_in

# The first of these that any file has gives the files that are read.
_NAMES = (r"_annotations\.coco\.json", r"instances(_.*)?\.json", r"person_keypoints_.*\.json")


def claims(request: Request, source: Folder) -> bool:
    return bool(_files_of(request, source))


def _files_of(request: Request, source: Folder) -> list[str]:
    files = [file for file in source.files if file.endswith(".json")]
    for name in _NAMES:
        if named := [file for file in files if re.fullmatch(name, os.path.basename(file))]:
            return named
    return files if request.format == "coco" else []


def read(request: Request, source: Folder) -> Rows:
    files, present = _files_of(request, source), set(source.files)
    found = {file: _read_file(request, source.path, file, present) for file in files}
    parts = [part for part in found.values() if part is not None]
    if not parts or len(parts) < len(files) and not request.format:
        file = next(file for file, part in found.items() if part is None)
        raise LoaderError(
            f"{printable(f'{source.path}/{file}')}: its images are not in this folder. Give one "
            "file as the source, with --root DIR, or pass --format coco to read the other files."
        )
    rows = concatenate(parts)
    paths = map(os.fsdecode, rows.table["image"].combine_chunks().field("path").to_pylist())
    refuse_unread(request, sorted(present.difference(files, paths)), "coco")
    hints = [part.hint(OBJECTS) for part in parts]
    classes = {number: name for hint in hints for number, name in hint.classes.items()}
    names = max(hint.names for hint in hints)
    for part, hint in zip(parts, hints, strict=True):
        if not hint.classes.items() <= classes.items() or hint.names not in ((), names):
            raise LoaderError(
                f"{printable(part.files[0])}: its categories or their points are not numbered as "
                "in the folder's other files. Give one file as the source."
            )
    is_exploded = any(hint.is_exploded for hint in hints)
    hint = replace(hints[0], classes=classes, names=names, is_exploded=is_exploded)
    return dataclasses.replace(rows, hints={**rows.hints, OBJECTS: hint}, roots=())


def _read_file(request: Request, folder: str, file: str, present: set[str]) -> Rows | None:
    """Return a file's rows with paths from the folder, or None if it has none of the images."""
    request.watch.add(path := f"{folder}/{file}")
    rows = coco.read_content(request, path, read_json(path, request.assumed))
    names: pa.Array = rows.table["image"].combine_chunks().field("path")
    written = [os.fsdecode(name or b"") for name in names.to_pylist()]
    for root in ("", *rows.roots):
        paths = [os.path.normpath(os.path.join(os.path.dirname(file), root, x)) for x in written]
        if not paths or not present.isdisjoint(paths):
            table = rows.table.set_column(0, "image", file_column(paths))
            splits = [split_in(file)] * len(paths)
            return annotated.with_splits(dataclasses.replace(rows, table=table), splits)
    return None
