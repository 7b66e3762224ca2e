"""A folder with COCO's JSON for each split, as COCO, Roboflow and CVAT lay it out."""

import dataclasses
import os
import re

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import coco
from loader_server.sources.reading.annotated import with_splits
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Request, Rows, concatenate, file_column
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import split_in
from loader_server.storage.texts import read_json

# The first of these that any file has gives the files that are read.
_NAMES = (r"_annotations\.coco\.json", r"instances(_.*)?\.json", r"person_keypoints_.*\.json")


def claims(request: Request, source: Folder) -> bool:
    return bool(_files_of(source))


def _files_of(source: Folder) -> list[str]:
    files = [file for file in source.files if file.endswith(".json")]
    named = ([x for x in files if re.fullmatch(name, os.path.basename(x))] for name in _NAMES)
    return next(filter(None, named), [])


def read(request: Request, source: Folder) -> Rows:
    files, present = _files_of(source), set(source.files)
    unread, parts = present.difference(files), []
    for file in files:
        request.watch.add(path := f"{source.path}/{file}")
        rows = coco.read_content(request, path, read_json(path, request.assumed))
        if paths := _paths_in_folder(rows, file, present):
            table = rows.table.set_column(0, "image", file_column(paths))
            rows = dataclasses.replace(rows, table=table)
            parts.append(with_splits(rows, [split_in(file)] * len(paths)))
            unread.difference_update(paths)
        else:
            unread.add(file)
    if not parts or len({_meaning(part) for part in parts}) > 1:
        cause = "number their categories or points differently" if parts else "have no images here"
        raise LoaderError(
            f"{printable(source.path)}: COCO's files {cause}. Give one file as the source."
        )
    refuse_unread(request, unread, "coco")
    return dataclasses.replace(concatenate(parts), roots=())


def _meaning(rows: Rows) -> tuple[object, ...]:
    hint = rows.hint(OBJECTS)
    return frozenset(hint.classes.items()), hint.names


def _paths_in_folder(rows: Rows, file: str, present: set[str]) -> list[str]:
    """Return the paths of a file's images under the first of its roots that has any of them."""
    written = rows.table["image"].combine_chunks().field("path").fill_null(b"").to_pylist()
    for root in ("", *coco.usual_roots(file)):
        start = os.path.join(os.path.dirname(file), root)
        paths = [os.path.normpath(os.path.join(start, os.fsdecode(x))) for x in written]
        if not present.isdisjoint(paths):
            return paths
    return []
