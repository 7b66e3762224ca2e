"""`--like`: how other data was read, and what makes a table fit it."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

import msgspec
import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, TEXT, Field
from loader_server.fields.table import ROLES
from loader_server.sources.mirror import Mirror
from loader_server.sources.roles.column_names import are_numbers, find, listed
from loader_server.sources.table import FILE_KEYS, SECOND, Table

_NAMED_COLUMNS = ("attributes", "values")


class Reading(msgspec.Struct, frozen=True):
    """How a list was read.

    Attributes:
        roles: `Table.roles`, in its order. Empty if the columns are not known.
        assumed: As `--assume` would say it.
    """

    format: str
    roles: dict[str, str]
    schema: tuple[Field, ...]
    mirror: Mirror
    assumed: dict[str, str] = {}

    def field(self, name: str) -> Field | None:
        return next((field for field in self.schema if field.name == name), None)

    def names(self, key: str) -> list[str]:
        """Of that field's classes, columns or points, if they are more than numbers."""
        names = list(field.names) if (field := self.field(key)) else []
        return [] if are_numbers(names) else names

    @property
    def file_keys(self) -> list[str]:
        return [field.name for field in self.schema if field.name in FILE_KEYS]

    @property
    def column_roles(self) -> dict[str, str]:
        """`roles`, or else as many of them as the schema tells."""
        if self.roles:
            return self.roles
        roles: dict[str, str] = {}
        for field in self.schema:
            if field.name in _NAMED_COLUMNS:
                roles |= {name: field.name for name in field.names if not name.isdigit()}
            elif field.kind == TEXT:
                roles[field.name] = "text"
            elif field.name not in ROLES and (field.dtype, field.shape) == ("int64", ()):
                roles.setdefault(field.name, "integer")
        return roles

    def spelled(self, names: Sequence[str]) -> list[str]:
        """The names, each in the letter case that it has there."""
        roles = self.column_roles
        theirs = {name.casefold(): name for name in roles if name not in names}
        return [name if name in roles else theirs.get(name.casefold(), name) for name in names]

    def roles_of(self, names: Sequence[str]) -> dict[int, str]:
        roles = self.column_roles
        return {at: roles[name] for at, name in enumerate(self.spelled(names)) if name in roles}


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
    optional = {field.name for field in like.schema if field.is_optional}
    missing = [
        name
        for name, role in like.roles.items()
        if role not in (IMAGE, "skip")
        and name not in optional
        and flagged.get(name, role) == role
        and (name in flagged or role not in flagged.values() or role not in ("label", *FILE_KEYS))
        and not find(name, own)
    ]
    if missing:
        raise lacks(tables[0].file, missing)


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
    for key in table.keys:
        is_asked_for = key in flagged or key in flagged.values() or key == SECOND and second
        is_asked_for = is_asked_for or key == "attributes" and "tags" in flagged.values()
        if like.field(key) is None and not is_asked_for:
            table.remove(key)
            table.notes.append(
                f"{printable(table.file)}: its {printable(key)} is left out, as the data of "
                "--like has none."
            )
    for field in like.schema:
        if field.name in table.columns and field.name in ("landmarks", *_NAMED_COLUMNS):
            order_like(table, field, like, flagged)
        elif field.name not in (*table.keys, second) and _is_needed(field, like, flagged):
            if field.name in _NAMED_COLUMNS or field.name not in ROLES:
                raise lacks(table.file, field.names or [field.name])
            cure = (
                f"name its column: --column NAME={field.name}"
                if table.header
                else "leave out --like"
            )
            raise LoaderError(
                f"{printable(table.file)} gives no {field.name}, which the data of --like has. "
                f"Add it, or {cure}."
            )
    ranks = {field.name: at for at, field in enumerate(like.schema)}
    table.columns = dict(
        sorted(table.columns.items(), key=lambda item: ranks.get(item[0], len(ranks)))
    )
    table.texts = dict(sorted(table.texts.items(), key=lambda item: ranks.get(item[0], len(ranks))))
    return table


def _is_needed(field: Field, like: Reading, flagged: Mapping[str, str]) -> bool:
    if field.is_optional:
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
        if count != field.shape[0] and not is_overruled:
            raise LoaderError(
                f"{printable(table.file)} has {count} {key}, and the data of --like has "
                f"{field.shape[0]}. Give data with the same {key}, or leave out --like."
            )
        if count == field.shape[0] and not is_overruled:
            table.names[key] = list(field.names)
        return
    if key == "landmarks":
        # Release 1 parted a point's words only where its column had a separator.
        theirs = {name.replace("_", ""): name for name in field.names}
        names = [
            name if name in field.names else theirs.get(name.replace("_", ""), name)
            for name in names
        ]
    indices = {name: at for at, name in enumerate(names)}
    missing = [name for name in field.names if name not in indices]
    if key in _NAMED_COLUMNS:
        has_tags = "tags" in table.roles.values() or "tags" not in like.roles.values()
        missing = [
            name for name in missing if name not in flagged and (has_tags or name in like.roles)
        ]
        if missing:
            raise lacks(table.file, missing)
    elif missing and not is_overruled:
        raise LoaderError(
            f"{printable(table.file)} lacks these landmarks, which the data of --like has: "
            f"{listed(missing)}. Add them, or leave out --like."
        )
    order = [indices.pop(name) for name in field.names if name in indices]
    if indices and not flagged:
        table.notes.append(
            f"{printable(table.file)}: these {key} are left out, as the data of --like lacks "
            f"them: {listed(list(indices))}."
        )
    else:
        order += indices.values()
    table.names[key] = [names[at] for at in order]
    for each in (key, *ROLES[key].kind.other_keys):
        if each in table.columns:
            table.columns[each] = np.ascontiguousarray(table.columns[each][:, order])
