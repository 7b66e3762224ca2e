"""Read the samples that a program hands to `build_store`."""

import functools
from collections import defaultdict
from typing import IO, Any

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE, IMAGE_ID
from loader_server.problems import as_utf8
from loader_server.sources.reading import python_values, records, rereading, spool
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.python_values import Rules
from loader_server.sources.reading.rows import FILE, Hint, Rows, rows_of


def read(samples: object, spool_file: IO[bytes], rules: Rules) -> Rows:
    """Read all the samples. Their pixels go to `spool_file`, which must outlive the rows."""
    parse = functools.partial(python_values.parse, rules=rules)
    cells: dict[str, list[Any]] = defaultdict(list)
    objects, names, ids = ObjectColumn(), [], []
    types: dict[str, str] = {}
    for number, (fields, image_id) in enumerate(rereading.unchanging(samples, parse)):
        name = fields[IMAGE] if isinstance(fields[IMAGE], str) else f"sample {number}"
        names.append(as_utf8(fields.pop("path", name)))
        ids.append(image_id)
        _check_types(number, fields, types, rules)
        for box in fields.pop(BOXES, ()):
            objects.add(number, "samples", number + 1, *box)
        for key, value in fields.items():
            cells[key].append(
                spool.add(spool_file, value)
                if rules.pixel_role(key) and value is not None
                else value
            )
    if not names:
        raise LoaderError("build_store got no samples.")
    if absent := rules.kinds.keys() - types.keys():
        raise LoaderError(f"kinds names {printable(repr(min(absent)))}, which the samples lack.")
    spool_file.flush()
    columns = {"path": (pa.array(names, pa.large_string()), Hint("name"))}
    if any(isinstance(value, dict) for value in cells.get(OBJECTS, ())):
        table, _ = records.table_of([{OBJECTS: value} for value in cells.pop(OBJECTS)], "samples")
        columns |= {name: (table[name].combine_chunks(), Hint()) for name in table.column_names}
        # Beside Hugging Face's objects, these go by their names, as they do in its files.
        for key in (key for key in ("width", "height", IMAGE_ID) if key in cells):
            columns[key] = _column(key, cells.pop(key))[0], Hint()
    filled = [key for key in cells if types[key] != "None"]
    for key in filled:
        values = cells.pop(key)
        if role := rules.pixel_role(key):
            columns[key] = pa.array([(None, place) for place in values], FILE), Hint(role)
        else:
            columns[key] = _column(key, values)
    if BOXES in types:
        columns[BOXES] = objects.finish(len(names)), Hint(OBJECTS)
    if any(image_id is not None for image_id in ids):
        if any(isinstance(image_id, str) for image_id in ids):
            ids = [None if image_id is None else str(image_id) for image_id in ids]
        columns[IMAGE_ID] = pa.array(ids), Hint(IMAGE_ID)
    arrays = {key: array for key, (array, _) in columns.items()}
    hints = {key: hint for key, (_, hint) in columns.items()}
    return rows_of("samples", "python", arrays, np.arange(len(names)) + 1, hints)


def _check_types(number: int, fields: dict[str, Any], known: dict[str, str], rules: Rules) -> None:
    """Note the types of a sample's values, and refuse those that differ from earlier ones."""
    for key in {**known, **fields}:
        found = _type_of(key, fields[key], rules) if key in fields else "missing"
        earlier = known.setdefault(key, "missing" if number else found)
        others = {earlier, found} - {"None"}
        may_be_blank = (
            others <= {"text"}
            or key in (*python_values.KEYS, *rules.kinds, OBJECTS)
            and "missing" not in others
        )
        if earlier != found and (len(others) > 1 or not may_be_blank):
            raise LoaderError(
                f"Sample {number}: {key!r} is {found}, and in earlier samples it is {earlier}. "
                "Give all samples the same keys, types and shapes. Under other keys than ours, "
                "a blank number is NaN, and pixels need kinds=."
            )
        known[key] = min(others, default="None")


def _type_of(key: str, value: Any, rules: Rules) -> str:
    """Describe what must be the same in every sample. The mapping counts the landmarks."""
    if value is None:
        return "None"
    if rules.pixel_role(key) or key in (BOXES, "landmarks") or isinstance(value, dict):
        return "given"
    return "text" if isinstance(value, str) else f"{value.dtype} of shape {value.shape}"


def _column(key: str, values: list[Any]) -> tuple[pa.Array, Hint]:
    has_role = key in python_values.KEYS
    if key == "label":
        return pa.array([x.item() if isinstance(x, np.ndarray) else x for x in values]), Hint(key)
    model = next((value for value in values if value is not None), "")
    if isinstance(model, str):
        return pa.array(values, pa.large_string()), Hint(key if has_role else "text")
    is_null = pa.array([value is None for value in values])
    values = [np.full_like(model, np.nan) if value is None else value for value in values]
    if key == "landmarks":
        offsets, numbers = np.cumsum([0, *map(len, values)]), np.concatenate(values)
        return pa.LargeListArray.from_arrays(offsets, numbers, mask=is_null), Hint(key)
    column = pa.array(np.array(values).ravel())
    for size in reversed(values[0].shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    names = map(str, range(values[0].size)) if key in ("attributes", "values") else ()
    return column, Hint(key if has_role else "array", names=tuple(names))
