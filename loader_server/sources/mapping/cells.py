"""Turn a column of any Arrow type into numbers, lists or texts."""

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from loader_server.sources import notation
from loader_server.sources.reading.rows import Hint, list_column

_PROBE = 300
_BETWEEN_NUMBERS = r"[\s,;\[\]()]+"
_BETWEEN_LISTS = r"[\s,;]*[\[\]()][\s,;\[\]()]*"
_BARE_LIST = re.compile(r"-?[\d.]++([ ,;]++-?[\d.]++)++")
_NESTED = r"^[\[(]\s*[\[(]"
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
NUMBER_LISTS, LISTS = ("numbers", "lists"), ("numbers", "lists", "names")
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class AmbiguousMark(ValueError):
    """A comma may be a decimal mark or stand before thousands. The argument is its row."""


def kind_of(column: pa.Array, hint: Hint) -> str:
    """Return blank, number, truth, numbers, lists, names, path, file, text or other."""
    column = _decoded(column)
    if not _is_string(column.type):
        kind = kind_of_type(column.type)
        is_empty = kind in ("number", "numbers", "file") and not is_filled(column).any()
        return "blank" if is_empty or column.null_count == len(column) else kind
    # Only a column that is mostly blank is searched whole.
    probe = _filled(_probe(column)).drop_null()
    probe = (probe if len(probe) > _PROBE else _probe(_filled(column).drop_null())).to_pylist()
    counts = Counter(_kind_of_cell(cell, hint.is_written) for cell in probe)
    del counts["blank"]
    return counts.most_common(1)[0][0] if counts else "blank"


def is_filled(column: pa.Array) -> np.ndarray:
    """Return which cells are neither blank nor an empty list."""
    column = _decoded(column)
    if isinstance(column.type, LIST_TYPES):
        return lengths(column) > 0
    if types.is_struct(column.type):
        return np.any([part.is_valid() for part in column.flatten()], axis=0)
    cells = _filled(column) if _is_string(column.type) else column
    return ~np.array(cells.is_null(nan_is_null=True))


def lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _probe(column: pa.Array) -> pa.Array:
    spread = column.take(np.arange(0, len(column), len(column) // _PROBE + 1))
    return pa.concat_arrays([column[:_PROBE], spread])


def kind_of_type(kind: pa.DataType) -> str:
    if isinstance(kind, LIST_TYPES):
        item = _decoded(pa.nulls(0, kind.value_type)).type
        inner = "text" if _is_string(item) else kind_of_type(item)
        kinds = {"number": "numbers", "truth": "numbers", "numbers": "lists", "text": "names"}
        return "blank" if types.is_null(item) else kinds.get(inner, "other")
    if types.is_struct(kind):
        return "file" if {"bytes", "path"} & {field.name for field in kind} else "other"
    if types.is_temporal(kind):
        return "text"
    if types.is_binary(kind) or types.is_large_binary(kind):
        return "file"
    return "truth" if types.is_boolean(kind) else "number" if _is_number(kind) else "other"


def _kind_of_cell(cell: str, is_written: bool) -> str:
    if notation.PATH.search(cell):
        return "path"
    if not is_written:
        return "text"
    if notation.is_number(cell):
        return "number"
    if cell[0] + cell[-1] not in ("[]", "()") and not _BARE_LIST.fullmatch(cell):
        return "truth" if cell.lower() in notation.TRUTHS else "text"
    parts = [x for x in re.split(_BETWEEN_NUMBERS, cell) if x.lower() not in notation.BLANKS]
    if all(notation.is_number(part) or part.lower() in notation.TRUTHS for part in parts):
        return "blank" if not parts else "lists" if re.match(_NESTED, cell) else "numbers"
    if re.match(r"\[\s*[{\[(]", cell):
        return "other"
    return "names" if cell[0] == "[" else "text"


def numbers(column: pa.Array, hint: Hint) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers with NaN for blanks, and which cells are no number."""
    column, is_bad = _spelled(_decoded(column), hint)
    return np.array(column.cast(pa.float64(), safe=False)), is_bad


def wholes(column: pa.Array, hint: Hint) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the exact whole numbers, which cells are blank, and which are neither."""
    column, is_bad = _spelled(_decoded(column), hint)
    is_blank = np.array(column.is_null(nan_is_null=True)) & ~is_bad
    try:
        exact = column.cast(pa.int64())
    except pa.ArrowInvalid:
        distinct = column.unique()
        found = pa.array(map(_whole, distinct.to_pylist()), pa.int64())
        exact = found.take(pc.index_in(column, distinct))
    return np.array(exact.fill_null(0)), is_blank, np.array(exact.is_null()) & ~is_blank


def _whole(cell: str | float | None) -> int | None:
    with contextlib.suppress(TypeError, ArithmeticError):
        value = Decimal(cell)  # type: ignore[arg-type]
        if -(2**63) <= value < 2**63 and value == value.to_integral_value():
            # A spreadsheet's 2.02E+11 has lost its last digits.
            is_rounded = int(value.as_tuple().exponent) > 0 and abs(value) > 2**24
            return None if is_rounded else int(value)
    return None


def _spelled(column: pa.Array, hint: Hint) -> tuple[pa.Array, np.ndarray]:
    """Return the cells as numbers or as Python writes those, and which of them are no number."""
    cells = column if _is_number(column.type) else _filled(column)
    with contextlib.suppress(pa.ArrowInvalid):
        if cells is column or hint.decimal != "comma":
            cells.cast(pa.float64(), safe=False)
            return cells, np.zeros(len(cells), bool)
    plain = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-").fill_null("")
    forms = notation.NUMBERS.values()
    point, comma = (np.array(pc.match_substring_regex(plain, form.pattern)) for form in forms)
    has_point, has_comma = (point & ~comma).any(), (comma & ~point).any()
    if not hint.decimal and has_point == has_comma:
        unclear = point & comma & np.array(pc.match_substring(plain, ","))
        if unclear.any():
            raise AmbiguousMark(int(unclear.argmax()))
    prefers_comma = hint.decimal == "comma" or not hint.decimal and has_comma and not has_point
    with_point = pc.replace_substring_regex(plain, f"[,{notation.GROUPING}]", "")
    with_comma = pc.replace_substring_regex(plain, f"[.{notation.GROUPING}]", "")
    is_comma = comma if prefers_comma else comma & ~point
    spelled = pc.if_else(is_comma, pc.replace_substring(with_comma, ",", "."), with_point)
    truth = pc.index_in(pc.ascii_lower(plain), pa.array(notation.TRUTHS, plain.type))
    truths = pa.array(notation.TRUTHS.values(), plain.type).take(truth)
    spelled = pc.if_else(point | comma, spelled, truths)
    return spelled, np.array(spelled.is_null()) & np.array(cells.is_valid())


def lists(column: pa.Array, hint: Hint) -> tuple[pa.LargeListArray, np.ndarray]:
    """Return a list for each cell, or null for a blank, and which cells hold more than numbers."""
    column, is_bad = _decoded(column), np.zeros(len(column), bool)
    if isinstance(column.type, LIST_TYPES):
        counts, items = lengths(column), column.flatten()
    else:
        is_nested = pc.any(pc.match_substring_regex(column := _filled(column), _NESTED)).as_py()
        marks = _BETWEEN_LISTS if is_nested else _BETWEEN_NUMBERS
        parts = _without_blanks(pc.split_pattern_regex(column.fill_null(""), marks))
        items, is_bad_item = (lists if is_nested else numbers)(parts.values, Hint(decimal="point"))
        is_bad[np.array(pc.list_parent_indices(parts))[is_bad_item]] = True
        counts, items = lengths(parts), items if is_nested else pa.array(items)
    if isinstance(items.type, LIST_TYPES) and 0 < items.null_count < len(items):
        # A point that is null has as many missing numbers as another has numbers.
        items = items.fill_null(pa.scalar([None] * len(items.drop_null()[0]), items.type))
    return list_column(counts, items, column), is_bad


def tags(column: pa.Array, hint: Hint, known: Iterable[str] = ()) -> pa.LargeListArray:
    """Return the names in each cell. Blanks part names unless marks do, or `known` has some."""
    if isinstance(_decoded(column).type, LIST_TYPES):
        listed = lists(column, hint)[0]
        return _without_blanks(list_column(lengths(listed), texts(listed.values)))
    cells = pc.utf8_trim_whitespace(texts(column)).dictionary_encode()
    distinct = cells.dictionary.to_pylist()
    has_marks = any(" " in name for name in known) or any(
        re.search(r"""[|;,]|^\[['"]""", cell) for cell in distinct
    )
    names = [_names(cell, r"[|;,]" if has_marks else r"\s") for cell in distinct]
    return _without_blanks(pa.array(names, pa.large_list(pa.large_string())).take(cells.indices))


def _names(cell: str, marks: str) -> list[str]:
    inner = cell[1:-1] if cell[:1] + cell[-1:] == "[]" else cell
    # numpy writes a list without commas, so its strings are read one by one.
    is_list = inner != cell and not _QUOTED.sub("", inner).strip(", \n")
    parts = _QUOTED.findall(inner) if is_list else re.split(marks, inner)
    return [_unquoted(part.strip()) for part in parts]


def _unquoted(name: str) -> str:
    if not _QUOTED.fullmatch(name):
        return name
    with contextlib.suppress(ValueError, SyntaxError):
        if "\\" in name:
            return (json.loads if name[0] == '"' else ast.literal_eval)(name).encode().decode()
    return name[1:-1]


def texts(column: pa.Array) -> pa.Array:
    """Return large strings, with "" for null. Lists and structs are written as JSON."""
    column = _decoded(column)
    if types.is_floating(column.type):
        column = pc.if_else(column.is_null(nan_is_null=True), None, column)
    try:
        return column.cast(pa.large_string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        values = column.to_pylist()
    written = ["" if x is None else json.dumps(x, ensure_ascii=False, default=str) for x in values]
    return pa.array(written, pa.large_string())


def _decoded(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    column = column.dictionary_decode() if types.is_dictionary(column.type) else column
    return column.cast(pa.float32()) if types.is_float16(column.type) else column


def _is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def _filled(column: pa.Array) -> pa.Array:
    """Return the cells as stripped texts, with null for each way to write a blank."""
    cells = pc.utf8_trim_whitespace(texts(column))
    is_blank = pc.is_in(pc.ascii_lower(cells), pa.array(notation.BLANKS, cells.type))
    return pc.if_else(is_blank, None, cells)


def _without_blanks(parts: pa.Array) -> pa.LargeListArray:
    items = pc.utf8_trim_whitespace(parts.flatten())
    is_kept = np.array(pc.binary_length(items)) > 0
    rows = np.array(pc.list_parent_indices(parts))[is_kept]
    return list_column(np.bincount(rows, minlength=len(parts)), items.filter(pa.array(is_kept)))
