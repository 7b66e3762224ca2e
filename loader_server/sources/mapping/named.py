"""The rules for columns that have names. Each takes what the earlier ones have left."""

import re

import numpy as np
import pyarrow.compute as pc
from msgspec.structs import replace

from loader_client.protocol.fields import (
    BOX_CROWD,
    BOX_LABELS,
    BOX_LANDMARKS,
    BOX_MASKS,
    BOXES,
    IMAGE,
    IMAGE_ID,
    TEXT,
)
from loader_server.fields.table import RESERVED
from loader_server.sources import column_names as names
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.column_map import CLASS_NAME, NO_CELLS, OPTIONAL_TEXT
from loader_server.sources.mapping.columns import LISTS, Column, first_as, flags_for, unclear
from loader_server.sources.mapping.coordinates import (
    fitting_roles,
    give_box,
    give_points,
    refuse_others,
)
from loader_server.sources.mapping.roles import Roles, give_files
from loader_server.sources.mapping.splitting import give_split
from loader_server.sources.reading.notation import PATH_END
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import FILE, Hint

CROWD = re.compile(r"(?i)(is.?)?(crowd|difficult|group.?of)|ignore")
_PLURAL = re.compile(r"(?i)tag|(label|classe|categorie|target|genre|attribute|keyword|finding)s")
_OTHER_FILE = re.compile(r"(?i)\.(txt|json|xml|csv|pts|mat|npz|pkl|pth?|h5|nii|gz|dcm|exr|flo)$")
_PREFIXED_CLASS = re.compile(r"(?!(is|has|n|id|count|pred\w*) ).* label( (id|name|text|str))?")
_ASIDE = re.compile(
    r"(?i)source|url|link|note|remark|comment|licen|author|annotator|photogr|date|time|created|"
    r"updated|hash|md5|sha\d|(\b|_)id\b"
)
_NO_LABELS = (IMAGE, "skip", "split", "values", OPTIONAL_TEXT)
# Fewer names than this are classes even if they do not repeat, as in a short list.
_FEW_CLASSES = 12


def give_by_names(roles: Roles) -> None:
    rules = _objects, give_files, give_box, give_points, _image_id, give_split, _class
    for rule in (*rules, refuse_others, _rest, _refuse_unlabelled):
        rule(roles)


def _objects(roles: Roles) -> None:
    """Find a list of boxes, and the lists beside it that say more of each box."""
    called = [x for x in roles.free() if "box" in names.words(x.name.rpartition(".")[2])]
    empty = [x for x in called if x.kind == "blank" and x.array.type.num_fields and "." in x.name]
    listed = [column for column in called if column.kind == "lists"] + empty
    roles.give(listed or [x for x in called if x.hint.role == OBJECTS], BOXES, "it lists boxes")
    for boxes in roles.having(BOXES):
        prefix = boxes.name[: boxes.name.rfind(".") + 1]
        flagged = [column for column in roles.having("label") if column.kind in LISTS]
        roles.give(flagged, BOX_LABELS, "it has a class for each box", origin="flag")
        for column in roles.free(*(() if prefix else LISTS)):
            if column.name.startswith(prefix):
                roles.give([column], _role_beside_boxes(column), "it belongs to a list of boxes")
    for column, use in roles.given.items():
        if column.hint.role == OBJECTS and use.origin == "rule":
            roles.given[column] = replace(use, origin="format")


def _image_id(roles: Roles) -> None:
    if roles.having(BOXES) or roles.flags.groups_boxes:
        ids = (column for column in roles.free("number", "text") if column.name == IMAGE_ID)
        roles.give(ids, IMAGE_ID, "a detector's targets have it")


def _role_beside_boxes(column: Column) -> str:
    name = column.name.rpartition(".")[2]
    if names.names_class(name) or names.says_only(name, "name"):
        return BOX_LABELS
    if CROWD.fullmatch(name):
        return BOX_CROWD
    if names.says_only(name, "point"):
        return BOX_LANDMARKS
    if column.hint.role == OBJECTS and name == "mask":
        return BOX_MASKS
    if column.hint.role == OBJECTS or names.says_only(name, "id", "area", "mask"):
        return "skip"
    raise unclear([column], "may say more of each box than we read", "skip", BOX_LABELS)


def _class(roles: Roles) -> None:
    """Find the column that is called a class, with any other that names its numbers."""
    # The first samples of shards may be those of a split without labels.
    blank = [x for x in roles.free("blank") if x.rows.is_shard and not x.array.type.num_fields]
    free = [] if roles.having("label") else roles.free("text", "truth", "number", *LISTS) + blank
    found = [column for column in free if names.names_class(column.name)]
    found = found or [x for x in free if _PREFIXED_CLASS.fullmatch(" ".join(x.words))]
    numbers = [column for column in found if column.kind == "number"]
    texts = [x for x in free if x.kind == "text" and (x in found or x.words == ("name",))]
    if len(numbers) == 1 and texts and {*found} <= {*numbers, texts[0]}:
        pairs = set(zip(numbers[0].texts(), texts[0].texts(), strict=True))
        named = [number for number, name in pairs if number and name]
        if len(named) == len(set(named)) and not numbers[0].has_fractions:
            roles.give(numbers, "label", "its name says so")
            roles.give(texts[:1], CLASS_NAME, f"it names each number of {numbers[0].name}")
            return
    if len(found) == 1:
        give_class(roles, found[0], "its name says so")
    elif not all(x in numbers and (x.holds_only(0, 1) or x.has_fractions) for x in found):
        raise unclear(found, "could each be the class", first_as(found, "label"))


def give_class(roles: Roles, column: Column, why: str) -> None:
    """Give a column that holds a sample's classes the role that fits its cells."""
    flags, role = roles.flags, "label"
    if column.kind in LISTS:
        role = _role_of_classes(column)
    elif column.kind == "number" and column.has_fractions and not _has_marks(column, "[ ,]"):
        role = "values"
    elif not (flags.classes or flags.like or flags.format == "class"):
        if column.kind == "number" and np.unique(column.known).tolist() == [-1, 1]:
            raise unclear([column], "may be a flag, or a class with gaps", "attributes", "label")
        if doubt := _against_classes(column):
            raise unclear(
                [column], doubt, "tags", TEXT, "label" if column.kind == "text" else "skip"
            )
    roles.give([column], role, why)


def _has_marks(column: Column, pattern: str) -> bool:
    """Return whether a number is written with such marks, unless the file has decimal commas."""
    is_open = column.hint.is_written and column.hint.decimal != "comma"
    return is_open and pc.any(pc.match_substring_regex(column.array, rf"\d{pattern}\d")).as_py()


def _role_of_classes(column: Column) -> str:
    if column.kind == "names":
        return "tags"
    is_even, has_fractions = not column.parsed[1].any(), (np.modf(column.items()[1])[0] > 0).any()
    if has_fractions and is_even and np.allclose(column.known.sum(axis=1), 1, atol=0.02):
        return "values"
    if column.kind == "lists":
        raise unclear([column], "hold lists of lists", "skip")
    if has_fractions or column.hint.is_written and column.distinct[0][0] not in "[(":
        raise unclear([column], "hold several numbers", *fitting_roles([column]), "tags")
    is_flags = is_even and column.known.shape[1] > 1 and column.holds_only(0, 1)
    return "attributes" if is_flags else "tags"


def has_several_names(column: Column) -> bool:
    is_single = column.kind == "text" and not _PLURAL.search(column.name)
    marks = re.compile(r"[|;\t]|,\S" if is_single else r"[|;,\s]")
    return any(marks.search(cell.strip()) for cell in column.distinct)


def _against_classes(column: Column) -> str:
    """Return why a column's cells may not be one class each, or nothing."""
    is_text, written = column.kind == "text", column.distinct
    if has_several_names(column):
        return "may hold several names in a cell"
    has_paths = is_text and any(PATH_END.search(x) or _OTHER_FILE.search(x) for x in written)
    if has_paths or is_text and "file" in column.words:
        return "may name files"
    is_short = len(written) < _FEW_CLASSES and all(len(cell.split()) < 4 for cell in written)
    is_rare = is_text and 2 * len(written) > len(column.rows) and not is_short
    return "may be no class, as its cells hardly repeat" if is_rare else ""


def _rest(roles: Roles) -> None:
    """Make numbers flags or values. A list's text is in a batch only if `fields=` asks for it."""
    unnamed = [x for x in roles.free() if re.fullmatch(r"(?i)(unnamed\b.*)?", x.name.strip())]
    empty = [x for x in roles.free("blank") if x.name in RESERVED or x.array.type == FILE]
    roles.give(unnamed, "skip", "it has no name")
    roles.give(empty, "skip", NO_CELLS)
    is_shard = roles.columns[0].rows.is_shard
    is_lone = len({*roles.columns} - {*roles.free("blank"), *roles.having("skip")}) == 2
    for column in roles.free():
        is_caption = names.names_caption(column.name)
        is_part = column.kind in LISTS and column.name not in column.rows.table.column_names
        if is_part or column.kind in ("other", "lists"):
            raise unclear([column], "may hold labels that we cannot read", "skip")
        is_text = is_shard or is_caption or column.hint.is_served and column.kind == "text"
        if is_lone and not is_text and column.kind in ("text", "truth", "names"):
            give_class(roles, column, "it is the only label")
        elif column.kind in ("number", "truth", "numbers"):
            _give_numbers(roles, column)
        elif is_shard or is_caption and (is_lone or not column.hint.is_written):
            roles.give([column], TEXT, "it holds text")
        else:
            _give_text(roles, column)


def _refuse_unlabelled(roles: Roles) -> None:
    """Refuse a list that gives nothing to train on but numbers, beside words that repeat."""
    # A flag that never changes, such as an annotator's number, is nothing to train on.
    constant = [x for x in roles.having("attributes") if x.holds_only(0) or x.holds_only(1)]
    if all(use.role in _NO_LABELS or x in constant for x, use in roles.given.items()):
        texts = (x for x in roles.having(OPTIONAL_TEXT) if not _ASIDE.search(x.name))
        if found := [x for x in texts if 1 < len(x.distinct) < cells.is_filled(x.array).sum()]:
            raise unclear(found, "may hold the class", flags_for(found[:1], "label"), "skip")


def _give_text(roles: Roles, column: Column) -> None:
    if column.kind == "text" and any(map(_OTHER_FILE.search, column.texts(20))):
        raise unclear([column], "may name label files, which we do not read", "skip", TEXT)
    is_number = cells.kind_of(column.array, Hint(is_written=True)) in ("number", "truth")
    if column.hint.is_served:
        roles.give([column], TEXT, "it holds text")
    elif is_number and not names.names_path(column.name):
        raise unclear([column], "hold numbers as strings", "values", TEXT, "skip")
    else:
        why = "it holds other text, which fields= or --column can ask for"
        roles.give([column], "skip" if roles.flags.like else OPTIONAL_TEXT, why)


def _give_numbers(roles: Roles, column: Column) -> None:
    name = column.name.strip().lower()
    if name in ("id", "index"):
        is_large = name == "id" and (abs(column.known) > 2**24).any() and not roles.flags.like
        exact = TEXT if column.wholes[1].any() or column.wholes[2].any() else "integer"
        roles.give([column], exact if is_large else "skip", "it numbers the rows")
    elif column.hint.is_written and names.names_caption("".join(column.words[-1:])):
        raise unclear([column], "are called a text, but the cells are numbers", TEXT, "values")
    elif column.kind == "numbers" and column.parsed[1].any():
        raise unclear([column], "hold lists of several lengths", "tags", TEXT, "skip")
    elif column.holds_only(0, 1) or column.holds_only(-1, 1):
        roles.give([column], "attributes", "its cells are flags")
    elif column.kind == "number" and _has_marks(column, " "):
        raise unclear([column], "may hold several numbers in a cell", "values", TEXT)
    else:
        roles.give([column], "values", "its cells are numbers")
