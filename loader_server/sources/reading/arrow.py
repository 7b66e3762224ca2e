"""Turn the Arrow batches of Parquet or of a `Dataset` into rows, by Hugging Face's features."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loader_client.protocol import arrow_sizes
from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs import images
from loader_server.codecs.errors import BadImage
from loader_server.problems import as_utf8, encoded_path
from loader_server.sources.reading.rows import FILE, Hint, Rows, rows_of

# This is the type of a column that we cannot read. Its cells are empty.
UNREAD = pa.binary(0)
# Hugging Face keeps these as it keeps an image.
_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")
_BYTES = ("binary", "large_binary", "binary_view")


def batches_of(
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


def rows_in(
    tables: Iterable[pa.Table], path: str, format_name: str, numbers: range, name: str
) -> Iterator[tuple[Rows, float]]:
    """Yield rows with the share that is done. An image without a path is called `name#number`."""
    done, is_image = 0, dict[str, bool]()
    for table in tables:
        if len(set(table.column_names)) < table.num_columns:
            raise LoaderError(f"{printable(path)} has two columns of one name. Rename one.")
        if len(batch := numbers[done : done + len(table)]) < len(table):
            raise EOFError(f"it has more than its {len(numbers)} rows")
        if not done:
            features = _features(table.schema)
            hints = _hints(features, table.column_names)
            is_image |= {key: False for key, x, _ in features if x["_type"] in _OTHER_MEDIA}
        names = pa.array([encoded_path(f"{name}#{number}") for number in batch], pa.binary())
        columns = {}
        for key, column in zip(table.column_names, table.columns, strict=True):
            starts = np.cumsum([0, *map(len, column.chunks)])
            chunks = zip(column.chunks, starts, strict=False)
            columns[key] = pa.chunked_array(
                [_with_files(key, x, names.slice(start, len(x)), is_image) for x, start in chunks]
            )
        done += len(table)
        lines = np.arange(batch.start, batch.stop) + 1
        yield rows_of(path, format_name, columns, lines, hints), done / len(numbers)
    if done != len(numbers):
        raise EOFError(f"it gave {done} of its {len(numbers)} rows")


def _features(schema: pa.Schema) -> list[tuple[str, dict[str, Any], bool]]:
    """Return each innermost feature, with its flattened name and whether it is in a list."""

    def leaves(name: str, feature: Any, is_listed: bool) -> Iterator[tuple[str, Any, bool]]:
        if isinstance(feature, list):  # Older releases wrote a list so.
            yield from leaves(name, feature[0], True)
        elif not isinstance(feature.get("_type"), str):
            for key, inner in feature.items():
                yield from leaves(f"{name}.{key}" if name else key, inner, is_listed)
        elif "feature" in feature:
            yield from leaves(name, feature["feature"], True)
        else:
            yield name, feature, is_listed

    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(leaves("", features, False))
    return []


def _hints(features: list[tuple[str, dict[str, Any], bool]], top: list[str]) -> dict[str, Hint]:
    hints = {name: Hint(role="skip") for name in top if name.startswith("__index_level_")}
    classes = [entry for entry in features if entry[1]["_type"] == "ClassLabel"]
    single = [name for name, _, is_listed in classes if name in top and not is_listed]
    label = single[0] if len(single) == 1 else "label"
    for name, feature, is_listed in classes:
        role = "" if name not in top else "tags" if is_listed else "label" if name == label else ""
        names = [as_utf8(str(class_name)) for class_name in feature.get("names") or ()]
        hints[name] = Hint(role=role, classes=dict(enumerate(names)))
    return hints


def _with_files(key: str, array: pa.Array, names: pa.Array, is_image: dict[str, bool]) -> pa.Array:
    """Return the array with its images as `FILE`. `is_image` keeps what a column's start told."""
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
