"""Read Hugging Face's image folders, whose `metadata` files name the images beside them."""

import dataclasses
import os

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8
from loader_server.sources.column_names import names_split
from loader_server.sources.paths import Root, clean_path, stem_of
from loader_server.sources.reading import annotated, delimited, jsonl
from loader_server.sources.reading.document import Document, read_bytes
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.notation import PATH
from loader_server.sources.reading.rows import Request, Rows, concatenate, rows_of
from loader_server.sources.reading.unread import refuse_unread
from loader_server.sources.splits import folder_split
from loader_server.storage import tars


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
    if "file_name" not in rows.table.column_names or any(map(names_split, rows.hints)):
        return rows
    splits = [_split_of(name or "") for name in rows.table["file_name"].to_pylist()]
    # One of the class folders below the metadata may be called `train`.
    is_split = None not in splits or any(_split_of(path) is not None for path in paths)
    return annotated.with_splits(rows, splits) if is_split else rows


def _metadata(request: Request, source: Folder) -> list[str]:
    """Return the paths of the metadata files of the first format that has any."""
    for ending in [request.format] if request.format else ["jsonl", "csv", "parquet"]:
        name = f"metadata.{ending}"
        if paths := [folder + name for folder, names in source.listing.items() if name in names]:
            return paths
    return []


def _split_of(path: str) -> int | None:
    return next((x for x in map(folder_split, path.split("/")[:-1]) if x is not None), None)


def _read_part(request: Request, source: Folder, path: str) -> tuple[Rows, list[str]]:
    """Return a file's rows with their paths from the source's folder, and all those paths."""
    folder, ending = path[: path.rfind("/") + 1], path.rpartition(".")[2]
    root = Root(f"{request.root}/{folder}".rstrip("/"), request.watch)
    file = f"{source.path}/{path}"
    rows = _read_file(dataclasses.replace(request, path=file, root=root.folder, format=ending))
    columns, hints, named = {}, {}, list[str]()
    for title, column in zip(rows.table.column_names, rows.table.columns, strict=True):
        # The name of a lone column is taken for a title.
        name = "file_name" if rows.table.column_names == ["1"] else title
        first = next(filter(None, column[:200].to_pylist()), None)
        is_path = isinstance(first, str) and PATH.search(first) and root.has(clean_path(first))
        if is_path or (isinstance(first, str) and name.endswith("file_name")):
            paths = [cell and as_utf8(folder) + clean_path(cell) for cell in column.to_pylist()]
            column, named = pa.array(paths, pa.large_string()), [*named, *filter(None, paths)]
        role = "image" if name == "file_name" else ""
        columns[name], hints[name] = column, replace(rows.hint(title), role=role, is_served=True)
    has_classes = sum(inner.count("/") == 1 for inner in source.listing) > 1
    if has_classes and not request.format and not any(x.endswith("file_name") for x in columns):
        refuse_unread(request, [path], "folder")
    return dataclasses.replace(rows, table=pa.table(columns), hints=hints), named


def _read_file(request: Request) -> Rows:
    if request.format != "parquet":
        return (jsonl if request.format == "jsonl" else delimited).read(request, Document(request))
    request.watch.add(request.path)
    try:
        table = pq.ParquetFile(pa.BufferReader(read_bytes(request.path))).read()
    except (pa.ArrowException, OSError) as error:
        raise tars.Damaged(request.path, error) from None
    return rows_of(request.path, "parquet", table, range(1, len(table) + 1))
