"""Rows of Arrow, from Parquet or from a `Dataset`. A struct with `bytes` is an image."""

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server.codecs.errors import BadImage
from loader_server.messages import lacking_extra
from loader_server.sources import roots
from loader_server.sources.formats.records import cell_of
from loader_server.sources.readers import Files
from loader_server.sources.shards.samples import Fault, Header, Holds, Sample
from loader_server.sources.table import as_utf8
from loader_server.sources.watch import Watch
from loader_server.storage import tars
from loader_server.storage.objects import Blocks

_LEAST_ROWS, _MOST_ROWS, _BYTES_AT_ONCE, _READ_BYTES = 4, 64, 64 << 20, 1 << 20
# Hugging Face keeps these as it does an image.
_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")
_PARTITION, _NULL = re.compile(r"(\w+)=(.*)"), "__HIVE_DEFAULT_PARTITION__"


def load_arrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise lacking_extra("Reading Parquet", "parquet") from None
    return pyarrow


def read_parquet(blocks: Blocks, header: Header, root: str | None) -> Iterator[Sample]:
    arrow, stream = load_arrow(), io.BufferedReader(blocks)
    try:
        file = arrow.parquet.ParquetFile(stream, buffer_size=_READ_BYTES, pre_buffer=False)
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        tars.check_expansion(blocks.path, blocks.seen.size, sum(x.total_byte_size for x in groups))
        row_bytes = max((x.total_byte_size // max(x.num_rows, 1) for x in groups), default=0)
        rows = min(max(_BYTES_AT_ONCE // (row_bytes + 1), _LEAST_ROWS), _MOST_ROWS)
        batches = file.iter_batches(rows, use_threads=False)
        count, start = file.metadata.num_rows, root or os.path.dirname(blocks.path)
        name = os.path.basename(blocks.path)
        shared = _partition(blocks.path, file.schema_arrow.names)
        texts = dict.fromkeys(shared, Holds.TEXT)
        for sample in samples_of(file.schema_arrow, batches, range(count), header, name, start):
            header.columns |= texts  # Behind the file's own, which its first rows have added.
            sample.cells |= shared
            yield sample
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise shortages.stated_by(error) or tars.Damaged(blocks.path, error) from None
    finally:
        if not blocks.closed:
            stream.detach()


def _partition(path: str, columns: list[str]) -> dict[str, str]:
    """The cells that Spark and pyarrow keep only in folders' names, as in `label=cat/`."""
    folders = map(_PARTITION.fullmatch, path.split("/")[-2::-1])
    cells = {x[1]: as_utf8(unquote(x[2])) for x in itertools.takewhile(bool, folders) if x}
    return {name: "" if x == _NULL else x for name, x in cells.items() if name not in columns}


def _features(schema: Any) -> dict[str, Any]:
    """A list was once written as a list of its items' feature."""
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        own = {name: {"feature": x[0]} if type(x) is list else x for name, x in features.items()}
        return {name: each for name, each in own.items() if isinstance(each, dict)}
    return {}


def _is_image(kind: Any) -> bool:
    return load_arrow().types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _columns(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """A struct's values are called `outer.inner`."""
    if load_arrow().types.is_struct(array.type) and not _is_image(array.type):
        for field, inner in zip(array.type, array.flatten(), strict=True):
            yield from _columns(f"{name}.{field.name}", inner)
    else:
        yield name, array


def _holds(array: Any, feature: dict[str, Any]) -> Holds:
    kind = getattr(array.type, "value_type", None) if hasattr(array, "dictionary") else array.type
    if feature.get("_type") == "ClassLabel" or "num_classes" in feature:
        return Holds.CLASS
    if str(kind).partition("<")[0].endswith("list") and _class_names(feature.get("feature")):
        return Holds.CLASSES
    if _is_image(kind):
        return Holds.UNREADABLE if feature.get("_type") in _OTHER_MEDIA else Holds.FILES
    if str(kind) in ("string", "large_string", "string_view"):
        return Holds.TEXT
    if str(kind) in ("binary", "large_binary", "binary_view"):
        return Holds.FILES if any(map(_seems_image, array.to_pylist())) else Holds.UNREADABLE
    return Holds.UNREADABLE if "binary" in str(kind) else Holds.OTHER


def _class_names(feature: object) -> list[str]:
    names = feature.get("names") if isinstance(feature, dict) else None
    return [as_utf8(str(each)) for each in names] if isinstance(names, list) else []


def _seems_image(content: bytes | None) -> bool:
    from loader_server.codecs import images

    with contextlib.suppress(BadImage):
        return bool(content and images.read_header(content))
    return False


def samples_of(
    schema: Any, batches: Iterable[Any], rows: range, header: Header, name: str, start: str
) -> Iterator[Sample]:
    """`name` and a row's number stand for an image without a path. Paths count from `start`."""
    features, done = _features(schema), 0
    for batch in batches:
        numbers = rows[done : done + len(batch)]
        samples = [Sample(number + 1, f"{name}#{number}") for number in numbers]
        for outer, whole in zip(batch.schema.names, batch.columns, strict=True):
            for column, array in _columns(outer, whole):
                if column not in header.columns:
                    feature = features.get(column, {})
                    header.columns[column] = holds = _holds(array, feature)
                    names = _class_names(feature.get("feature", feature))
                    if names and holds in (Holds.CLASS, Holds.CLASSES):
                        header.class_names[column] = names
                _fill(samples, column, array, header, start)
        for done, sample in enumerate(samples, done + 1):  # noqa: B020
            header.share = done / len(rows)
            yield sample
    if done != len(rows):
        raise EOFError(f"it gave {done} of its {len(rows)} rows")


def _fill(samples: list[Sample], column: str, array: Any, header: Header, start: str) -> None:
    if (holds := header.columns[column]) is Holds.UNREADABLE:
        return
    for sample, value in zip(samples, array.to_pylist(), strict=True):
        if holds is not Holds.FILES:
            sample.put(column, cell_of(value))
            continue
        is_struct = isinstance(value, dict)
        content, path = (value["bytes"], value.get("path")) if is_struct else (value, None)
        if content is None and path:
            content = _read_named(str(path), start, header.watch)
        if content is not None:
            sample.cells[column], sample.files[column] = str(path or sample.name), content


def _read_named(path: str, start: str, watch: Watch) -> bytes | Fault:
    """Find, watch and read the file that a cell without bytes names."""
    file = roots.Root(start, watch).file_of(path)
    if scheme_of(path) and file != path:
        raise LoaderError(
            f"An image is only named, as {printable(path)}. Pass that host as --root."
        )
    watch.add(file)
    try:
        return Files().read(roots.reference_to(file))
    except BadImage as error:
        return error.cause, str(error)
