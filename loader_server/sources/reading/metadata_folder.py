"""Read Hugging Face's image folders, whose `metadata` files name the images beside them."""

import dataclasses
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import as_utf8
from loader_server.sources.column_names import names_split
from loader_server.sources.paths import Root, clean_path, stem_of
from loader_server.sources.reading import delimited, folder_names, jsonl
from loader_server.sources.reading.document import Document, read_bytes
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.rows import Hint, Request, Rows, concatenate, rows_of
from loader_server.sources.reading.unread import refuse_unread

_FORMATS = ("jsonl", "csv", "parquet")
_PROBE = 200


def claims(request: Request, source: Folder) -> bool:
    return bool(_metadata(request, source))


def read(request: Request, source: Folder) -> Rows:
    paths = _metadata(request, source)
    parts, named = zip(*(_read_part(request, source, path) for path in paths), strict=True)
    rows, images = concatenate(parts), set(source.images)
    stems = {stem_of(os.path.normpath(name)) for names in named for name in names}
    unread = [path for path in source.files if stem_of(path) not in stems]
    refuse_unread(request, set(unread) - images - set(paths), paths[0].rpartition(".")[2])
    if stems and (unnamed := [path for path in unread if path in images]):
        remark = f"{len(unnamed)} images are not in the metadata, such as {printable(unnamed[0])}."
        rows = dataclasses.replace(rows, remarks=[*rows.remarks, remark])
    columns, sizes = rows.table.column_names, list(map(len, parts))
    splits = np.repeat(np.array(list(map(_split_of, paths)), object), sizes).tolist()
    # Metadata above the splits' folders leaves the split to each image's path.
    if not any(splits) and "file_name" in columns and not any(map(names_split, columns)):
        splits = [_split_of(str(name)) for name in rows.table["file_name"].to_pylist()]
        splits = splits if all(splits) else []
    return folder_names.with_splits(rows, splits, "__split__")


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
    file, root = (
        f"{source.path}/{path}",
        Root(f"{request.root}/{folder}".rstrip("/"), request.watch),
    )
    rows = _read_file(dataclasses.replace(request, path=file, root=root.folder, format=ending))
    # The name of a lone column is taken for a title.
    table = (
        rows.table.rename_columns(["file_name"]) if rows.table.column_names == ["1"] else rows.table
    )
    names = [name for name in table.column_names if name.endswith("file_name")]
    if not names and not request.format and sum(x.count("/") == 1 for x in source.listing) > 1:
        raise LoaderError(
            f"{printable(file)} has no column file_name. Give it as the source if it lists the "
            "images, or pass --format folder or splits to leave it out."
        )
    named: list[str] = []
    for index, name in enumerate(table.column_names):
        first = next(filter(None, table[name][:_PROBE].to_pylist()), None)
        if isinstance(first, str) and (name in names or root.has(clean_path(first))):
            paths = [
                cell and as_utf8(folder) + clean_path(cell) for cell in table[name].to_pylist()
            ]
            table = table.set_column(index, name, pa.array(paths, pa.large_string()))
            named += filter(None, paths)
    hints = {**rows.hints, "file_name": Hint(role="image")}
    return dataclasses.replace(rows, table=table, hints=hints), named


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
