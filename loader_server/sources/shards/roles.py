"""The roles of a shard's columns: what their types say, and then the guesses of any list."""

import dataclasses

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.fields.table import RESERVED
from loader_server.sources import column_names as names
from loader_server.sources.roles.decide import Column, Decision, decide
from loader_server.sources.roles.evidence import ID, NUMBERS, OPTIONAL_TEXT, Verdict, Verdicts
from loader_server.sources.roles.overrides import Overrides, column_flag
from loader_server.sources.roots import Root
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.shards.samples import Header, Holds
from loader_server.sources.shards.webdataset import FIRST_DOT
from loader_server.sources.table import FILE_KEYS, SECOND, Table
from loader_server.sources.watch import Watch

FILE_ROLES = (IMAGE, SECOND, *FILE_KEYS)
_MOST_FILES = 8


class _Inside(Root):
    """A shard has each file that its cells name."""

    def knows(self, path: str) -> bool:
        return True


def _is_plain_text(name: str) -> bool:
    is_label = not {"label", "tag", "box", "point"}.isdisjoint(names.words(name))
    return bool(name) and not (
        is_label or name in RESERVED or names.names_class(name) or names.names_split(name)
    )


def _of_objects(sheet: Sheet) -> tuple[str, ...]:
    """How the columns start that stand beside a list of boxes, as `objects.bbox` is."""
    return tuple(
        name[: name.rfind(".") + 1] or name
        for at, name in enumerate(sheet.names)
        if "box" in names.words(name)
        and any(x.startswith("[[") and "], [" in x for x in sheet.column(at))
    )


def _stated(sheet: Sheet, header: Header, overrides: Overrides) -> Verdicts:
    verdicts: Verdicts = {}
    columns, objects = sheet.names, _of_objects(sheet)
    classes = [name for name in columns if header.columns.get(name) is Holds.CLASS]
    chosen = "label" if "label" in classes else next(iter(classes), None)
    is_chosen = len(classes) == 1 or chosen == "label"
    for at, name in enumerate(columns):
        holds = header.columns.get(name)
        if name == chosen:
            doubt = "" if is_chosen else "is one of several with classes, and is read as the class"
            verdicts[at] = Verdict("label", "its type says so", doubt, "integer")
        elif holds is Holds.UNREADABLE:
            verdicts[at] = Verdict(
                "skip", "we don't read its type", "is of a type that is not read", ""
            )
        elif name.startswith(objects):
            doubt = "speaks of several boxes, which we read from no shard: use build_store"
            verdicts[at] = Verdict("skip", "it belongs to a list of boxes", doubt, "text")
        elif not overrides.like and (verdict := _of_type(name, holds)):
            verdicts[at] = verdict
    return verdicts


def _of_type(name: str, holds: Holds | None) -> Verdict | None:
    if holds is Holds.CLASSES:
        return Verdict("tags", "its type says so")
    if name.startswith("__index_level_"):
        return Verdict("skip", "it is pandas' index")
    if holds is Holds.CLASS and name not in RESERVED:
        return Verdict("integer", "another column is the class")
    is_text = holds is Holds.TEXT and _is_plain_text(name)
    return Verdict("text", "its type says so") if is_text else None


def decide_roles(sheet: Sheet, header: Header, overrides: Overrides) -> Decision:
    if not sheet.files:
        raise LoaderError(
            f"{sheet.where} holds no images. Its columns are: {names.listed(sheet.names)}. An "
            "image is a tar's member such as 0001.jpg, or a Parquet cell with one file's bytes. "
            "Save a table of paths as CSV, and give lists of images to build_store, one at a time."
        )
    if len(sheet.files) > _MOST_FILES and not overrides.columns and not overrides.like:
        raise LoaderError(
            f"{sheet.where}: its samples have {len(sheet.files)} kinds of image. {FIRST_DOT} If "
            "they are views of one sample, pass --column '*=skip' and the roles of those to read."
        )
    stated = _stated(sheet, header, overrides)
    decision = decide(sheet, overrides, _Inside("", Watch()), None, stated)
    for column in decision.columns:
        is_file = column.at in sheet.files
        is_lost = header.columns.get(column.name) is Holds.UNREADABLE and column.role != "skip"
        if is_lost or column.role in FILE_ROLES and not is_file:
            raise LoaderError(
                f"{sheet.where}: the column {printable(column.name)} cannot be read as "
                f"{column.role}. Pass {column_flag(column.name, 'skip')}."
            )
    return decision._replace(columns=list(map(_in_batch, decision.columns)))


def _in_batch(column: Column) -> Column:
    """No earlier release read shards, so no loop is surprised by their text."""
    is_text = column.role == OPTIONAL_TEXT and column.origin == "guess" and not column.doubt
    return dataclasses.replace(column, role="text", why="it holds text") if is_text else column


def fixed(decision: Decision, table: Table) -> list[Column]:
    """The columns with the roles that the first samples' values gave them."""
    columns = []
    for column in decision.columns:
        role = table.roles.get(column.name, column.role)
        is_open = column.role in (ID, SECOND) or (column.role, role) == (NUMBERS, "values")
        if role == "values" and column.name in table.columns and column.name not in RESERVED:
            columns.append(dataclasses.replace(column, role="integer"))
        own = dataclasses.replace(column, role=role) if is_open or role == "skip" else column
        columns.append(dataclasses.replace(own, why="", doubt=""))
    return columns
