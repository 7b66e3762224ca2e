"""Rows of Arrow, from Parquet or from a `Dataset`. A struct with `bytes` is an image."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from loader_client.protocol import arrow_sizes, limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.errors import BadImage
from loader_server.messages import lacking_extra
from loader_server.sources import roots
from loader_server.sources.formats.records import cell_of
from loader_server.sources.readers import Files
from loader_server.sources.shards.samples import Fault, Header, Holds, Sample, too_long
from loader_server.sources.table import as_utf8
from loader_server.sources.watch import Watch

# An item of a list counts for 8 bytes, and takes at least 3 as text.
_SURELY_TOO_LONG = 3 * limits.TEXT_BYTES
# Hugging Face keeps these as it does an image.
_OTHER_MEDIA = ("Audio", "Video", "Pdf", "Nifti")


def load_arrow() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise lacking_extra("Reading Parquet", "parquet") from None
    return pyarrow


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
        if len(numbers) < len(batch):
            raise EOFError(f"it has more than its {len(rows)} rows")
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
    if holds is not Holds.FILES:
        return _fill_cells(samples, column, array)
    for sample, value in zip(samples, array.to_pylist(), strict=True):
        is_struct = isinstance(value, dict)
        content, path = (value["bytes"], value.get("path")) if is_struct else (value, None)
        if content is None and path:
            content = _read_named(str(path), start, header.watch)
        if content is not None:
            sample.cells[column], sample.files[column] = str(path or sample.name), content


def _fill_cells(samples: list[Sample], column: str, array: Any) -> None:
    """A value that is far too long for a cell never becomes Python's objects."""
    if np.max(arrow_sizes.of_values(array)) <= _SURELY_TOO_LONG:
        for sample, value in zip(samples, array.to_pylist(), strict=True):
            sample.put(column, cell_of(value))
    elif len(samples) == 1:
        samples[0].fault = too_long(f"{samples[0].name}: its {column}")
    else:
        for at, sample in enumerate(samples):
            _fill_cells([sample], column, array.slice(at, 1))


def _read_named(path: str, start: str, watch: Watch) -> bytes | Fault:
    """Find, watch and read the file that a cell without bytes names."""
    root = roots.Root(start, watch)
    if root.lacks_host_of(path):
        raise LoaderError(
            f"An image is only named, as {printable(path)}. Pass that host as --root."
        )
    watch.add(file := root.file_of(path))
    try:
        return Files().read(roots.reference_to(file))
    except BadImage as error:
        return error.cause, str(error)
