"""Read the rows of Parquet or of a `Dataset`, by Hugging Face's features."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader_client.protocol import arrow_sizes
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server.codecs import images
from loader_server.codecs.codec import BadImage
from loader_server.problems import as_utf8, encoded_path
from loader_server.sources.reading import rows as reading
from loader_server.sources.reading.records import MOST_KEYS
from loader_server.sources.reading.rows import FILE, UNREAD, Hint, Request, Rows
from loader_server.storage import arrow_socket, parquet
from loader_server.storage.objects import Blocks
from loader_server.storage.remote import Look
from loader_server.storage.texts import read_bytes

# Hugging Face keeps these as it keeps an image.
_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")
_BYTES = ("binary", "large_binary", "binary_view")
_PARTITION = re.compile(r"(\w+)=(?:__HIVE_DEFAULT_PARTITION__|(.*))")


def read(blocks: Blocks, most_rows: int, most_bytes: int) -> Iterator[tuple[Rows, float]]:
    """Yield batches, each with the share that is done. An image without a path gets a name."""
    path, done, is_dataset = blocks.path, 0, scheme_of(blocks.path) == DATASET
    format_name, prefix = (DATASET, "row") if is_dataset else ("parquet", os.path.basename(path))
    # Spark and pyarrow keep some cells only in the names of folders, as in `label=cat/`.
    folders = itertools.takewhile(bool, map(_PARTITION.fullmatch, path.split("/")[-2::-1]))
    partition = {match[1]: as_utf8(unquote(match[2] or "")) for match in folders if match}
    with (arrow_socket if is_dataset else parquet).opened(blocks) as (pieces, numbers):
        for table in _tables(pieces, most_rows, most_bytes):
            if table.num_columns > min(len(set(table.column_names)), MOST_KEYS):
                cure = f"Write it with at most {MOST_KEYS} columns, which have different names."
                raise LoaderError(f"{printable(path)} has {table.num_columns} columns. {cure}")
            if not done:
                hints, is_image = _stated(table.schema)
            lines = numbers.start + done + np.arange(1, len(table) + 1)
            names = pa.array([encoded_path(f"{prefix}#{line - 1}") for line in lines.tolist()])
            columns = {
                key: _with_files(key, table[key].combine_chunks(), names, is_image)
                for key in table.column_names
            }
            rows = reading.rows_of(path, format_name, columns, lines)
            rows.hints, done = dict(hints), done + len(table)
            for key, cell in partition.items():
                if key not in columns:
                    rows.add(key, pa.repeat(cell, len(table)), Hint(is_written=True))
            yield rows, done / max(len(numbers), done)
        if done != len(numbers):
            raise EOFError(f"it gave {done} of its {len(numbers)} rows")


def read_list(request: Request) -> Rows:
    """Read a Parquet file as a list. It may lie in an archive."""
    request.watch.add(path := request.path)
    data = read_bytes(path)
    with Blocks(path, Look(False, len(data)), [(0, data)]) as blocks:
        if not (batches := [rows for rows, _ in read(blocks, 1 << 16, 32 << 20)]):
            raise LoaderError(f"{printable(path)} lists no samples. Leave it out.")
    return reading.concatenate(batches)


def _tables(
    pieces: Iterable[pa.RecordBatch], most_rows: int, most_bytes: int
) -> Iterator[pa.Table]:
    """Yield the same rows in tables that end as soon as they reach a limit."""
    held, sizes = [], np.zeros(0, np.int64)
    for piece in pieces:
        held.append(piece)
        sizes = np.append(sizes, arrow_sizes.of_rows(piece))
        while len(sizes) >= most_rows or sizes.sum() >= most_bytes:
            count = min(most_rows, int(sizes.cumsum().searchsorted(most_bytes)) + 1)
            table = pa.Table.from_batches(held)
            held, sizes = table.slice(count).to_batches(), sizes[count:]
            yield table.slice(0, count)
    if len(sizes):
        yield pa.Table.from_batches(held)


def _stated(schema: pa.Schema) -> tuple[dict[str, Hint], dict[str, bool]]:
    """Return the hints of the features, and False for each column that only looks like images."""
    features = []
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
        info = json.loads(schema.metadata[b"huggingface"])["info"]
        features = list(_leaves("", info["features"]))
    top = schema.names
    hints = {name: Hint(role="skip") for name in top if name.startswith("__index_level_")}
    classes = [leaf for leaf in features if leaf[1]["_type"] == "ClassLabel"]
    single = [name for name, _, is_listed in classes if name in top and not is_listed]
    label = single[0] if len(single) == 1 else "label"
    for name, feature, is_listed in classes:
        role = "" if name not in top else "tags" if is_listed else "label" if name == label else ""
        names = [as_utf8(str(class_name)) for class_name in feature.get("names") or ()]
        hints[name] = Hint(role=role, classes=dict(enumerate(names)))
    return hints, {name: False for name, feature, _ in features if feature["_type"] in _OTHER_MEDIA}


def _leaves(name: str, feature: Any, is_listed: bool = False) -> Iterator[tuple[str, Any, bool]]:
    """Yield each innermost feature, with its flattened name and whether it is in a list."""
    if isinstance(feature, list):  # Older releases wrote a list so.
        yield from _leaves(name, feature[0], True)
    elif not isinstance(feature.get("_type"), str):
        for key, inner in feature.items():
            yield from _leaves(f"{name}.{key}" if name else key, inner, is_listed)
    elif "feature" in feature:
        yield from _leaves(name, feature["feature"], True)
    else:
        yield name, feature, is_listed


def _with_files(key: str, array: pa.Array, names: pa.Array, is_image: dict[str, bool]) -> pa.Array:
    """Return the array with its images as `FILE`. `is_image` keeps each column's verdict."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    parts = {}
    if pa.types.is_struct(array.type) and array.type.num_fields:
        parts = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
    if "bytes" in parts and str(parts["bytes"].type) in (*_BYTES, "null"):
        contents, paths = parts["bytes"], parts.get("path", pa.nulls(len(array)))
        is_image.setdefault(key, True)
    elif str(array.type) in _BYTES:
        contents, paths = array, pa.nulls(len(array))
        if key not in is_image:
            is_image[key] = any(_seems_image(cell.as_py()) for cell in array)
    elif parts:
        inner = [_with_files(f"{key}.{name}", x, names, is_image) for name, x in parts.items()]
        return pa.StructArray.from_arrays(inner, list(parts), mask=array.is_null())
    else:
        return array
    if not is_image[key]:
        return pa.array([b""] * len(array), UNREAD)
    paths = paths.cast(pa.binary())
    is_named = pc.or_(contents.is_null(), pc.binary_length(paths).fill_null(0).cast(pa.bool_()))
    fields = [contents.cast(FILE.field("bytes").type), pc.if_else(is_named, paths, names)]
    return pa.StructArray.from_arrays(fields, fields=list(FILE))


def _seems_image(content: bytes | None) -> bool:
    with contextlib.suppress(BadImage):
        return bool(content and images.read_header(content))
    return False
