"""Read the samples that a program hands to `build_store`."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOXES, IMAGE
from loader_server.problems import as_utf8
from loader_server.sources.reading import python_values, rereading, spool
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rereading import Indexed
from loader_server.sources.reading.rows import FILE, IMAGE_ID, Hint, Rows, rows_of

_FILE_NAME = "samples"


def read(
    samples: Iterable[object] | Indexed,
    spool_file: IO[bytes],
    has_classes: bool,
    mask_values: str = "auto",
) -> Rows:
    """Read all the samples. Their pixels go to `spool_file`, which must outlive the rows."""
    parse = functools.partial(python_values.parse, has_classes=has_classes, mask_values=mask_values)
    cells: dict[str, list[Any]] = defaultdict(list)
    objects, names, ids = ObjectColumn(), [], []
    first: dict[str, str] = {}
    for number, sample in enumerate(rereading.unchanging(samples, parse)):
        with python_values.naming_sample(number):
            types = {key: _type_of(key, value) for key, value in sample.fields.items()}
            _check_alike(types, first := first or types)
            for key, value in sample.fields.items():
                if key == BOXES:
                    for box, label, is_crowd, points in zip(*value, strict=True):
                        objects.add(number, _FILE_NAME, number + 1, box, label, is_crowd, points)
                else:
                    is_pixels = key in spool.KEYS
                    cells[key].append(spool.add(spool_file, key, value) if is_pixels else value)
        image = sample.fields[IMAGE]
        path = os.fsdecode(image) if isinstance(image, str | os.PathLike) else f"sample {number}"
        names.append(as_utf8(path if sample.name is None else sample.name))
        ids.append(sample.image_id)
    if not names:
        raise LoaderError("build_store got no samples.")
    spool_file.flush()
    columns = {"path": (pa.array(names, pa.large_string()), Hint("name"))}
    columns |= {key: _column(key, values) for key, values in cells.items()}
    if BOXES in first:
        columns[BOXES] = objects.finish(len(names)), Hint(OBJECTS)
    if any(image_id is not None for image_id in ids):
        if not all(isinstance(image_id, int | None) for image_id in ids):
            ids = [None if image_id is None else as_utf8(str(image_id)) for image_id in ids]
        columns[IMAGE_ID] = pa.array(ids), Hint(IMAGE_ID)
    arrays = {key: array for key, (array, _) in columns.items()}
    hints = {key: hint for key, (_, hint) in columns.items()}
    return rows_of(_FILE_NAME, "python", arrays, np.arange(len(names)) + 1, hints)


def _type_of(key: str, value: Any) -> str:
    """Describe what must be the same in every sample. The mapping counts the landmarks."""
    if key in (*spool.KEYS, BOXES, "landmarks"):
        return "given"
    if isinstance(value, str):
        return "text"
    return f"{value.dtype} of shape {value.shape}" if value.ndim else f"one {value.dtype}"


def _check_alike(types: Mapping[str, str], first: Mapping[str, str]) -> None:
    for key in () if types == first else (*types, *first):
        here, there = types.get(key, "missing"), first.get(key, "missing")
        if here != there:
            raise ValueError(
                f"{key!r} is {here}, and in sample 0 it is {there}. Give every sample the same "
                "keys, each with one type and one shape"
            )


def _column(key: str, values: list[Any]) -> tuple[pa.Array, Hint]:
    if key in spool.KEYS:
        return pa.array([(None, reference) for reference in values], FILE), Hint(key)
    has_role = key in python_values.KEYS
    if isinstance(values[0], str):
        return pa.array(values, pa.large_string()), Hint(key if has_role else "text")
    if key == "landmarks":
        offsets = np.cumsum([0, *map(len, values)])
        return pa.LargeListArray.from_arrays(offsets, np.concatenate(values)), Hint(key)
    column = pa.array(np.array(values).ravel())
    for size in reversed(values[0].shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    if key in ("attributes", "values"):
        return column, Hint(key, names=tuple(map(str, range(values[0].size))))
    names = ("xmin", "ymin", "xmax", "ymax") if key == "box" else ()
    return column, Hint(key if has_role else "array", names=names)
