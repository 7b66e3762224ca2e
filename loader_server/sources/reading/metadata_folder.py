"""Read Hugging Face's image folders, whose `metadata` files name the images beside them."""

import dataclasses
import os

import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8
from loader_server.sources.column_names import names_split
from loader_server.sources.paths import clean_path
from loader_server.sources.reading import annotated, arrow, delimited, jsonl
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.notation import PATH
from loader_server.sources.reading.rows import Request, Rows, concatenate
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import folder_split
from loader_server.storage.roots import Root, stem_of


def claims(request: Request, source: Folder) -> bool:
    return bool(_metadata(request, source))


def read(request: Request, source: Folder) -> Rows:
    if not (paths := _metadata(request, source)):
        raise LoaderError(f"{printable(source.path)} has no metadata.{request.format}.")
    parts, named = zip(*(_read_part(request, source, path) for path in paths), strict=True)
    rows, images = concatenate(parts), set(source.images)
    stems = {stem_of(os.path.normpath(name)) for names in named for name in names}
    unread = [path for path in source.files if stem_of(path) not in stems]
    refuse_unread(request, set(unread) - images - set(paths), rows.format)
    if stems and (unnamed := [path for path in unread if path in images]):
        remark = f"{len(unnamed)} images are not in the metadata, such as {printable(unnamed[0])}."
        rows = dataclasses.replace(rows, remarks=[*rows.remarks, remark])
    return rows


def _metadata(request: Request, source: Folder) -> list[str]:
    """Return the paths of the metadata files of the first format that has any."""
    for ending in [request.format] if request.format else ["jsonl", "csv", "parquet"]:
        name = f"metadata.{ending}"
        if paths := [folder + name for folder, names in source.listing.items() if name in names]:
            return paths
    return []


def _read_part(request: Request, source: Folder, path: str) -> tuple[Rows, list[str]]:
    """Return a file's rows with their paths from the source's folder, and all those paths."""
    folder, ending = path[: path.rfind("/") + 1], path.rpartition(".")[2]
    root = Root(f"{request.root}/{folder}".rstrip("/"), request.watch)
    file = f"{source.path}/{path}"
    rows = _read_file(dataclasses.replace(request, path=file, root=root.folder, format=ending))
    columns, hints, named = {}, {}, []
    for name, column in zip(rows.table.column_names, rows.table.columns, strict=True):
        first = next(filter(None, column[:200].to_pylist()), None)
        is_path = isinstance(first, str) and PATH.search(first) and root.knows(clean_path(first))
        if is_path or (isinstance(first, str) and name.endswith("file_name")):
            named.append([x and as_utf8(folder) + clean_path(x) for x in column.to_pylist()])
            column = pa.array(named[-1], pa.large_string())
        role = "image" if name == "file_name" else rows.hint(name).role
        columns[name], hints[name] = column, replace(rows.hint(name), role=role, is_served=True)
    split = _split_of(path)
    # Beside class folders, a table of another kind is not known to list the samples.
    may_be_classes = split is None and sum(x.count("/") == 1 for x in source.listing) > 1
    if may_be_classes and not any(name.endswith("file_name") for name in columns):
        refuse_unread(request, [path], "folder")
    named_splits = {} if split is None else {file: split}
    rows = dataclasses.replace(
        rows, table=pa.table(columns), hints=hints, named_splits=named_splits
    )
    # One of the class folders below the metadata may be called `train`, so all rows need a split.
    splits = {name: _split_of(name) for names in named[:1] for name in names if name}
    if splits and None not in splits.values() and not any(map(names_split, columns)):
        rows = annotated.with_splits(rows, list(map(splits.get, named[0])))
    return rows, [name for names in named for name in names if name]


def _split_of(path: str) -> int | None:
    return next((x for x in map(folder_split, path.split("/")[:-1]) if x is not None), None)


def _read_file(request: Request) -> Rows:
    if request.format == "parquet":
        return arrow.read_whole(request.path, request.watch)
    return (jsonl if request.format == "jsonl" else delimited).read(request, Document(request))
