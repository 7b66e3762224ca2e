"""What makes a table fit the data of `--like`: its fields, and their columns in its order."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TypeVar

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE, IMAGE_ID, Field
from loader_server.fields.table import ROLES
from loader_server.sources.boxes import gather
from loader_server.sources.column_names import are_numbers, find, listed
from loader_server.sources.like import NAMED_COLUMNS, Reading
from loader_server.sources.table import FILE_KEYS, SECOND, Table

_T = TypeVar("_T")
_NAME_THE_BOX = (
    "If a cell holds several boxes, write a row for each, or read the file in Python, for "
    "build_store. Otherwise name their columns, as in --column 2-5=box"
)


def lacks(file: str, columns: Sequence[str]) -> LoaderError:
    return LoaderError(
        f"{printable(file)} lacks these columns, which the data of --like has: {listed(columns)}. "
        "Add them, or do without them: --column NAME=skip."
    )


def check_columns(tables: Sequence[Table], like: Reading, flagged: Mapping[str, str]) -> None:
    """Refuse lists that lack a column of the other's. `flagged` are the roles of `--column`."""
    own = [name for table in tables for name in table.roles]
    if not own or are_numbers(own) and not are_numbers(list(like.roles)):
        return
    needed = (name for name in like.roles if _needs_column(name, like, flagged))
    if missing := [name for name in needed if not find(name, own)]:
        raise lacks(tables[0].file, missing)


def _needs_column(name: str, like: Reading, flagged: Mapping[str, str]) -> bool:
    role, field = like.roles[name], like.field(name)
    if role in (IMAGE, "skip") or field and _may_lack(field):
        return False
    if name in flagged:
        return flagged[name] == role
    # A flag may have given its role to another column.
    return role not in flagged.values() or role not in ("label", *FILE_KEYS)


def _may_lack(field: Field) -> bool:
    return field.is_optional or field.name == IMAGE_ID


def only_flags(table: Table, key: str, names: Sequence[str], blank: Decimal | None) -> Table:
    """Skip the samples that hold other numbers than 0 and 1 in these columns of `key`."""
    faults, allowed = {}, (0, 1, float(blank or 0))
    for name in names:
        column = table.columns[key][:, table.names[key].index(name)]
        for row in np.flatnonzero(~np.isin(column, allowed) & ~np.isnan(column)).tolist():
            faults[row] = (
                f"the column {name} holds {column[row]:g}, and is a flag of 0 or 1 in the data of "
                "--like. Correct it."
            )
    return table.without("not a flag", faults)


def conform(table: Table, like: Reading, flagged: Mapping[str, str]) -> Table:
    """Give the table the other's fields, in their order, except where `--column` overrules it."""
    if "tags" in table.roles.values() and (theirs := like.field("attributes")):
        table = _with_their_tags(table, theirs, like)
    lacking = [key for key in like.file_keys if key not in table.files]
    # The second file stands for the first that is lacking.
    second = lacking[0] if lacking and SECOND in table.files else None
    _leave_out_extras(table, like, flagged, keeps_second=bool(second))
    for field in like.schema:
        if field.name in table.columns and field.name in ("landmarks", *NAMED_COLUMNS):
            order_like(table, field, like, flagged)
        elif field.name not in (*table.keys, second) and _is_needed(field, like, flagged):
            raise _lacks_field(table, field)
    ranks = {field.name: at for at, field in enumerate(like.schema)}
    table.columns, table.texts = _in_order(table.columns, ranks), _in_order(table.texts, ranks)
    return table


def _in_order(fields: dict[str, _T], ranks: Mapping[str, int]) -> dict[str, _T]:
    return dict(sorted(fields.items(), key=lambda item: ranks.get(item[0], len(ranks))))


def _leave_out_extras(
    table: Table, like: Reading, flagged: Mapping[str, str], keeps_second: bool
) -> None:
    asked_for = {*flagged, *flagged.values()}
    if "tags" in flagged.values():
        asked_for.add("attributes")
    if keeps_second:
        asked_for.add(SECOND)
    for key in table.keys:
        if like.field(key) is None and key not in asked_for:
            table.remove(key)
            _doubt_left_out(table, f"its field {printable(key)} is")


def _doubt_left_out(table: Table, what: str) -> None:
    said = f"{printable(table.file)}: {what} left out, as the data of --like has none."
    table.doubt(said, "leave out --like")


def _lacks_field(table: Table, field: Field) -> LoaderError:
    if table.boxes is not None and field.name in ("box", "landmarks"):
        return LoaderError(
            f"{printable(table.file)} has a list of boxes for each image, and the data of --like "
            "has a sample for each object. Read both with --per-image, or neither."
        )
    if field.name in NAMED_COLUMNS or field.name not in ROLES:
        return lacks(table.file, field.names or [field.name])
    cure = f"name its column: --column NAME={field.name}" if table.header else "leave out --like"
    return LoaderError(
        f"{printable(table.file)} gives no {field.name}, which the data of --like has. "
        f"Add it, or {cure}."
    )


def _is_needed(field: Field, like: Reading, flagged: Mapping[str, str]) -> bool:
    if _may_lack(field):
        return False
    roles = like.column_roles
    if field.name in ROLES:
        own = (field.name, "tags") if field.name == "attributes" else (field.name,)
        sources = [name for name, role in roles.items() if role in own]
    else:
        sources = [field.name]
    if not sources:
        return "skip" not in flagged.values()
    return any(flagged.get(name, roles.get(name)) == roles.get(name) for name in sources)


def _with_their_tags(table: Table, field: Field, like: Reading) -> Table:
    theirs = [name for name in field.names if like.roles.get(name) != "attributes"]
    if not theirs:
        return table
    names = table.names.get("attributes", [])
    flags = table.columns.get("attributes", np.zeros((len(table), 0), np.float32))
    is_known = [name in field.names or table.roles.get(name) == "attributes" for name in names]
    faults = {
        row: f"the tag '{name}' is no tag of --like. Correct it, or add it to that data."
        for at, name in enumerate(names)
        if not is_known[at]
        for row in np.flatnonzero(flags[:, at]).tolist()
    }
    kept = [name for name, known in zip(names, is_known, strict=True) if known]
    unused = sorted(set(theirs) - set(names))
    table.names["attributes"] = kept + unused
    table.columns["attributes"] = np.pad(
        flags[:, np.array(is_known, bool)], ((0, 0), (0, len(unused)))
    )
    return table.without("unknown tag", faults)


def order_like(table: Table, field: Field, like: Reading, flagged: Mapping[str, str]) -> None:
    """Put a field's columns or points in the other's order. Those of `--column` come last."""
    key, count = field.name, table.columns[field.name].shape[1]
    names = table.names.get(key, [])
    is_overruled = any(
        (like.roles.get(name) == key) != (role == key) for name, role in flagged.items()
    )
    has_names = len(set(names)) == count and len(set(field.names)) == field.shape[0]
    # Points that are only counted may count from 0 here and from 1 there.
    if not has_names or key == "landmarks" and are_numbers([*names, *field.names]):
        if not is_overruled:
            _match_by_place(table, field)
        return
    if key == "landmarks":
        names = _their_point_names(table, field, is_overruled)
    else:
        _check_named_columns(table, field, like, flagged)
    _reorder(table, field, names, keeps_others=bool(flagged))


def _match_by_place(table: Table, field: Field) -> None:
    key, count = field.name, table.columns[field.name].shape[1]
    if count != field.shape[0]:
        raise LoaderError(
            f"{printable(table.file)} has {count} {key}, and the data of --like has "
            f"{field.shape[0]}. Give data with the same {key}, or leave out --like."
        )
    table.names[key] = list(field.names)


def _their_point_names(table: Table, field: Field, may_lack: bool) -> list[str]:
    # A store of format 1 parts a point's words only where its column had a separator.
    theirs = {name.replace("_", ""): name for name in field.names}
    names = [
        name if name in field.names else theirs.get(name.replace("_", ""), name)
        for name in table.names[field.name]
    ]
    missing = [name for name in field.names if name not in names]
    if missing and not may_lack:
        raise LoaderError(
            f"{printable(table.file)} lacks these landmarks, which the data of --like has: "
            f"{listed(missing)}. Add them, or leave out --like."
        )
    return names


def _check_named_columns(
    table: Table, field: Field, like: Reading, flagged: Mapping[str, str]
) -> None:
    has_tags = "tags" in table.roles.values() or "tags" not in like.roles.values()
    present = {*table.names[field.name], *flagged}
    needed = (name for name in field.names if has_tags or name in like.roles)
    if missing := [name for name in needed if name not in present]:
        raise lacks(table.file, missing)


def _reorder(table: Table, field: Field, names: list[str], keeps_others: bool) -> None:
    key, others = field.name, {name: at for at, name in enumerate(names)}
    order = [others.pop(name) for name in field.names if name in others]
    if keeps_others:
        order += others.values()
    elif others:
        _doubt_left_out(table, f"the {key} {listed(list(others))} are")
    table.names[key] = [names[at] for at in order]
    for each in (key, *ROLES[key].kind.other_keys):
        if each in table.columns:
            table.columns[each] = np.ascontiguousarray(table.columns[each][:, order])


def conform_points(table: Table, theirs: Field) -> None:
    """Boxes without any points get as many missing ones as the other data's have."""
    assert table.boxes is not None
    own, wanted = table.boxes.num_points, theirs.shape[1]
    if own != wanted and own and wanted:
        raise LoaderError(
            f"{printable(table.file)} has {own} points for each box, and the data of --like has "
            f"{wanted}. Give data with the same points, or leave out --like."
        )
    if own > wanted:
        _doubt_left_out(table, "its boxes' points are")
    if own != wanted:
        table.boxes = gather.without_points(table.boxes, wanted)


def check_boxes(table: Table, are_wanted: bool, like: Reading | None) -> None:
    """Once all is read. `are_wanted` is `--per-image`."""
    if table.boxes is None and (are_wanted or like and like.field(BOXES)):
        flag = "--per-image" if are_wanted else "--like"
        cure = _NAME_THE_BOX if table.roles else "Pass the right --format"
        raise LoaderError(
            f"{printable(table.file)} is read as {table.format}, and gives no boxes, which {flag} "
            f"asks for. {cure}, or leave that flag out."
        )
    if table.boxes is not None and (single := table.columns.keys() & {"box", "landmarks"}):
        raise LoaderError(
            f"{printable(table.file)}: a sample with a list of boxes cannot also have "
            f"{min(single)} of its own. Leave one of them out."
        )
