"""Read Hugging Face's image folders, whose `metadata` files name the images beside them."""

import dataclasses
import os

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.column_names import names_split
from loader_server.sources.paths import Root, clean_path, stem_of
from loader_server.sources.reading import delimited, folder_names, jsonl
from loader_server.sources.reading.document import Document, read_bytes
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Hint, Request, Rows, concatenate, rows_of
from loader_server.sources.reading.unread import refuse_unread

_FORMATS = ("jsonl", "csv", "parquet")


def claims(request: Request, source: Folder) -> bool:
    return bool(_metadata(request, source))


def read(request: Request, source: Folder) -> Rows:
    if not (paths := _metadata(request, source)):
        raise LoaderError(
            f"{printable(source.path)} holds no metadata.{request.format}. Give the list itself, "
            "or leave out --format."
        )
    parts = [_read_part(request, source, path) for path in paths]
    rows = concatenate([rows for rows, _ in parts])
    named = [name for _, names in parts for name in names]
    stems = {stem_of(os.path.normpath(name)) for name in named}
    unread = [path for path in source.files if stem_of(path) not in stems and path not in paths]
    images = set(source.images)
    refuse_unread(request, (path for path in unread if path not in images), paths[0].split(".")[-1])
    if unnamed := [path for path in unread if path in images]:
        remark = f"{len(unnamed)} images are not in the metadata, such as {printable(unnamed[0])}."
        rows = dataclasses.replace(rows, remarks=[*rows.remarks, remark])
    splits = [
        _split_of(path) for path, (part, _) in zip(paths, parts, strict=True) for _ in part.lines
    ]
    # Metadata above the splits' folders leaves the split to each image's path.
    if not any(splits) and "file_name" in rows.table.column_names:
        splits = [_split_of(name or "") for name in rows.table["file_name"].to_pylist()]
        splits = splits if all(splits) else []
    if any(map(names_split, rows.table.column_names)):
        return rows
    return folder_names.with_splits(rows, splits)


def _metadata(request: Request, source: Folder) -> list[str]:
    """Return the paths of the metadata files of the first format that has any."""
    for ending in [request.format] if request.format else _FORMATS:
        name = f"metadata.{ending}"
        if paths := [folder + name for folder, names in source.listing.items() if name in names]:
            return paths
    return []


def _split_of(path: str) -> str | None:
    return next(filter(None, map(folder_names.split_named, path.split("/")[:-1])), None)


def _read_part(request: Request, source: Folder, path: str) -> tuple[Rows, list[str]]:
    """Return a file's rows with their paths from the source's folder, and all those paths."""
    folder, ending = path[: path.rfind("/") + 1], path.rpartition(".")[2]
    root = Root(f"{request.root}/{folder}".rstrip("/"), request.watch)
    rows = _read_file(
        dataclasses.replace(request, path=f"{source.path}/{path}", root=root.folder, format=ending)
    )
    # The name of a lone column is taken for a title.
    table = rows.table.rename_columns(["file_name"]) if rows.table.num_columns == 1 else rows.table
    named: list[str] = []
    is_plain_list = not any(name.endswith("file_name") for name in table.column_names)
    if is_plain_list and not request.format and sum(x.count("/") == 1 for x in source.listing) > 1:
        raise LoaderError(
            f"{printable(rows.files[0])} has no column file_name. Give it as the source if it "
            "lists the images, or pass --format folder or splits to leave it out."
        )
    for index, name in enumerate(table.column_names):
        if table[name].type not in (pa.string(), pa.large_string()):
            continue
        cells = table[name].drop_null()
        if name.endswith("file_name") or (len(cells) and root.knows(clean_path(cells[0].as_py()))):
            column = pc.replace_substring_regex(
                table[name], r"^\s*(\S)", folder.replace("\\", r"\\") + r"\1"
            )
            table = table.set_column(index, name, column)
            named += map(clean_path, column.drop_null().to_pylist())
    hints = {"file_name": Hint(role="image")} if "file_name" in table.column_names else {}
    return dataclasses.replace(rows, table=table, hints={**rows.hints, **hints}), named


def _read_file(request: Request) -> Rows:
    if request.format != "parquet":
        return (jsonl if request.format == "jsonl" else delimited).read(request, Document(request))
    request.watch.add(request.path)
    try:
        table = pq.ParquetFile(pa.BufferReader(read_bytes(request.path))).read()
    except (pa.ArrowException, OSError) as error:
        raise LoaderError(
            f"{printable(request.path)} is not whole Parquet ({printable(error)}). Write it again."
        ) from None
    return rows_of(request.path, "parquet", table, range(1, len(table) + 1))
