"""Line a batch's columns up with those of the first rows, or refuse what those gave no idea of."""

import pyarrow as pa

from loader_client.protocol.fields import BOX_LABELS, BOX_LANDMARKS, IMAGE, IMAGE_ID, TEXT
from loader_server.sources.column_names import names_split
from loader_server.sources.mapping.classes import is_no_class
from loader_server.sources.mapping.column_map import (
    FILE_ROLES,
    NO_CELLS,
    OPTIONAL_TEXT,
    ColumnMap,
    ColumnRole,
    Numbering,
)
from loader_server.sources.mapping.columns import (
    LISTS,
    Bound,
    Column,
    having,
    unclear,
    unlike_first,
)
from loader_server.sources.mapping.named import has_several_names
from loader_server.sources.mapping.splitting import holds_splits
from loader_server.sources.reading.rows import Hint


def aligned(column_map: ColumnMap, columns: list[Column], starts_shard: bool) -> list[Bound]:
    """Pair the columns with their roles. One that is lacking is blank."""
    flags, by_name, bound = column_map.flags, {column.name: column for column in columns}, []
    for use in column_map.lists[0]:
        column = by_name.pop(use.name, None) or _lacking(use, columns)
        if (
            starts_shard
            and use.role in (IMAGE, "split")
            and not use.has_rival
            and column not in columns
        ):
            cause = "are lacking here, unlike in the first samples"
            raise unclear([column], cause, "--list with only the other shards", "skip")
        bound.append(Bound(column.widened(use.width), use))
    skips = [flag for flag in flags.columns if flag.role == "skip" and not flag.name.isdigit()]
    late = [x for x in by_name.values() if not any(flag.matched([x.name]) for flag in skips)]
    late += [x for x, use in bound if use.kind == "blank" and not _keeps_role(column_map, x, use)]
    if late := [column for column in late if not column.is_empty]:
        are_texts = all(column.kind == "text" and column.name != "label" for column in late)
        raise unlike_first(late, flags.assumed, *([TEXT] if are_texts else []))
    for column, use in bound:
        if column.holds_bytes and use.role not in (*FILE_ROLES, "name", "skip"):
            cause = "hold bytes, unlike in the first samples"
            raise unclear([column], cause, "--list with only the other shards", "skip")
    for column, use in having(bound, "label", BOX_LABELS):
        if column_map.numbering_of(use.role).by == "order":
            _check_names(column, use)
    return bound


def _check_names(column: Column, use: ColumnRole) -> None:
    """Refuse cells that would become further classes, although they are no names."""
    is_other = use.kind not in ("blank", column.kind) and not column.is_empty
    if is_other and not all(map(is_no_class, column.distinct)):
        cause = "have another type than the names of the first samples"
        raise unclear([column], cause, "--classes with a file of the names in their order", "skip")
    if use.role == "label" and use.origin == "rule" and has_several_names(column):
        raise unclear([column], "may hold several names in a cell", "label", "skip")


def _lacking(use: ColumnRole, columns: list[Column]) -> Column:
    """Return blanks in place of a column. Each part of empty lists is empty lists too."""
    rows, outer = columns[0].rows, use.name.rpartition(".")[0]
    lists = (column.array for column in columns if column.name == outer and column.is_empty)
    return Column(use.name, use.number, next(lists, pa.nulls(len(rows))), Hint(), rows)


def _keeps_role(column_map: ColumnMap, column: Column, use: ColumnRole) -> bool:
    """Return whether these cells fit the role that their column got while it was blank."""
    if use.role in (TEXT, OPTIONAL_TEXT) and use.origin == "rule":
        is_split = names_split(column.name) or holds_splits(column)
        return column.kind in ("text", "path") and not is_split
    if use.role in ("label", BOX_LABELS):
        numbering = column_map.numbering_of(use.role)
        has_new_names = column.kind in ("text", "names") and numbering == Numbering()
        return (column.kind in LISTS) == (use.role == BOX_LABELS) and not has_new_names
    return use.why != NO_CELLS and use.role not in (BOX_LANDMARKS, IMAGE_ID)
