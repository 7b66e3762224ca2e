"""The columns that are no file, no geometry, no class and no split."""

import re
from collections.abc import Sequence

from loader_server.fields.table import RESERVED
from loader_server.sources import column_names as names
from loader_server.sources.roles import doubts
from loader_server.sources.roles.evidence import (
    ID,
    NUMBERS,
    OPTIONAL_TEXT,
    Profile,
    Verdict,
    Verdicts,
)
from loader_server.sources.roles.geometry import role_for
from loader_server.sources.rows import notation

# As pandas calls a column without a name.
_UNNAMED = re.compile(r"(unnamed[\W\d_]*(level[\W\d_]*)?)?", re.IGNORECASE)


def guess(column: Profile, has_class: bool, wants_captions: bool) -> Verdict:
    """Text that no rule names stays out of batches until `fields=` asks for it."""
    is_unnamed = bool(_UNNAMED.fullmatch(column.name))
    if column.content == "numbers":
        return _numbers(column, is_unnamed)
    if is_unnamed:
        return Verdict("skip", "it has no name")
    if column.content == "nothing":
        is_field = not names.says_only(column.name, "id") and column.name not in RESERVED
        return Verdict(OPTIONAL_TEXT if is_field else "skip", "it is empty")
    if column.share(notation.is_truth) == 1:
        return Verdict("attributes", "its cells are true and false")
    if column.name in RESERVED:
        return Verdict("skip", "its name is a batch key", "holds text, and is not read", "label")
    if wants_captions and names.names_caption(column.name):
        return Verdict("text", "its name says so")
    left_out = Verdict(OPTIONAL_TEXT, "it holds text, which fields= can ask for")
    table = doubts.OF_TEXT if has_class else doubts.OF_TEXT_WITHOUT_CLASS
    return doubts.doubted(left_out, table, column)


def guess_objects(free: Sequence[Profile], is_alone: bool) -> Verdicts:
    """Records in a cell are neither a class nor tags, whatever their column is called."""
    doubt = "holds whole objects, and is in no batch. Write a row for each, or use build_store"
    return {
        column.at: Verdict(
            "skip" if column.name in RESERVED else OPTIONAL_TEXT,
            "it holds objects",
            doubt,
            role_for(column.length if column.content == "lists" else 0, "text"),
        )
        for column in free
        if is_alone or {"label", "target", "box"} & {*column.words} or names.is_plural(column.name)
        if column.share(notation.holds_objects) > column.share(lambda cell: cell != "[]") / 2
    }


def guess_beside_flags(column: Profile) -> Verdict:
    """A column without a name, where `--column` speaks of others and not of this one."""
    if column.content == "numbers":
        doubt = "has no name, and is read as numbers that no op moves"
        return Verdict(NUMBERS, "its cells are numbers", doubt, "landmarks")
    return Verdict(OPTIONAL_TEXT, "it holds text", "holds text, and is in no batch", "label")


def _numbers(column: Profile, is_unnamed: bool) -> Verdict:
    key = names.key_of(column.name)
    if is_unnamed or key in ("id", "index"):
        return Verdict(ID, "it only numbers the rows")
    if column.is_text_of_digits and any(map(notation.has_leading_zero, column.filled)):
        return Verdict("text", "its name says so, and its digits start with zeros")
    return doubts.doubted(Verdict(NUMBERS, "its cells are numbers"), doubts.OF_NUMBERS, column)
