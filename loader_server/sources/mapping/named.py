"""The rules for columns that have names. Each takes what the earlier ones have left."""

import re

import numpy as np

from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS, BOXES, TEXT
from loader_client.protocol.urls import DATASET
from loader_server.fields.table import RESERVED
from loader_server.sources import column_names as names
from loader_server.sources.mapping import coordinates
from loader_server.sources.mapping.column_map import CLASS_NAME, OPTIONAL_TEXT
from loader_server.sources.mapping.columns import Column, flags_for, unclear
from loader_server.sources.mapping.roles import Roles, give_files
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.table import SHARD_FORMATS
from loader_server.sources.splits import are_splits, split_of

_CROWD = re.compile(r"(is_?)?(crowd|difficult|group_?of)|ignore")
_LISTS = ("numbers", "lists", "names")
# A name with one of the first words holds coordinates, unless it also has one of the second.
_PLACES = {"x", "y", "box", "left", "top", "right", "bottom", "centre", "point", "polygon", "coord"}
_ABOUT_PLACES = {"id", "size", "area", "score", "scores", "conf", "confidence", "label", "count"}
_NOT_THE_CLASS = {"is", "has", "n", "id", "pred", "predicted", "prediction", "count"}
# Fewer names than this are classes even if they do not repeat, as in a short list.
_FEW_CLASSES = 12
# With this many rows, a point that is never past a width shows that the width is the image's.
_MANY_ROWS = 20


def give_by_names(roles: Roles) -> None:
    for rule in (_objects, give_files, _box, _points, _split, _class, _rest):
        rule(roles)


def _objects(roles: Roles) -> None:
    """A list of boxes, and the lists beside it that say more of each box."""
    listed = [x for x in roles.free("lists", "blank") if "box" in names.words(_leaf(x))]
    stated = [x for x in roles.free() if x.hint.role == OBJECTS and _leaf(x) == "box"]
    listed = [column for column in listed if column.kind == "lists" or "." in column.name]
    roles.give(stated or listed, BOXES, "it holds a list of boxes")
    for boxes in roles.having(BOXES):
        prefix = boxes.name.removesuffix(_leaf(boxes))
        for column in roles.free(*(() if prefix else _LISTS)):
            if column.name.startswith(prefix):
                roles.give([column], _role_beside_boxes(column), "it belongs to a list of boxes")


def _leaf(column: Column) -> str:
    return column.name.rpartition(".")[2]


def _role_beside_boxes(column: Column) -> str:
    name, words = _leaf(column), names.words(_leaf(column))
    if names.names_class(name) or words == ("name",):
        return BOX_LABELS
    if _CROWD.fullmatch(names.key_of(name)):
        return BOX_CROWD
    if words == ("point",):
        return BOX_LANDMARKS
    if column.hint.role == OBJECTS or words in (("id",), ("area",), ("mask",)):
        return "skip"
    raise unclear([column], "says more of each box than its class and points", "skip", BOX_LABELS)


def _box(roles: Roles) -> None:
    if roles.having("box", BOXES):
        return
    numeric = {column.number: column for column in roles.free("number")}
    for box in coordinates.find_boxes({number: x.name for number, x in numeric.items()}):
        columns = [numeric[number] for number in box.columns]
        if _is_box(roles, box, columns):
            roles.give(columns, "box", f"the names say {box.slots.replace(' ', ', ')}")
            if box.form == coordinates.HRNET:
                repeated = (column for column in roles.free() if column.words == ("box", "size"))
                roles.give(repeated, "skip", "HRNet's scale says the same")
            return
    called = [column for column in numeric.values() if "box" in column.words]
    listed = [column for column in roles.free("numbers") if "box" in column.words]
    if len(called) == 4 or (called := [x for x in listed if x.parsed[0].shape[1] == 4][:1]):
        roles.give(called, "box", "its name says so")


def _is_box(roles: Roles, box: coordinates.Box, columns: list[Column]) -> bool:
    if any({"top", "right", "x"} <= set(column.words) for column in roles.free("number")):
        return False  # These are four corners, which are points.
    if roles.flags.groups_boxes or all("box" in column.words for column in columns):
        return True
    if box.is_numbered:
        if not roles.flags.format:
            raise unclear(columns, "could be a box or two points", "box", "landmarks")
        return False
    x, y, width, height = (column.parsed[0] for column in (*columns, columns[0])[:4])
    is_size_first = box.slots == "x y w h" and columns[2].number < columns[0].number
    if not is_size_first or ((x > width) | (y > height)).any():
        return True
    if len(x) < _MANY_ROWS and (np.ptp(width) or np.ptp(height)):
        point = f"{flags_for(columns[:2], 'landmarks')} {flags_for(columns[2:], 'values')}"
        raise unclear(columns, "could be a box, or a point and the image's size", "box", point)
    return False


def _points(roles: Roles) -> None:
    """A column that a flag calls landmarks brings its partner along."""
    columns = {x.number: x for x in roles.free("number", "truth", "blank")}
    columns |= {column.number: column for column in roles.having("landmarks")}
    found = []
    for point in coordinates.find_points({number: x.name for number, x in columns.items()}):
        # `dx` and `dy` are no point.
        if "x" in columns[point.x].words or len(point.name.rstrip("_0123456789")) > 2:
            found += [columns[number] for number in point.columns]
    if any(column.kind == "number" for column in found):
        free = (column for column in found if column not in roles.given)
        roles.give(free, "landmarks", "the names differ in x and y")
    elif not roles.having("landmarks", BOXES):
        called = [x for x in roles.free("numbers", "lists") if _is_place(x) and "point" in x.words]
        roles.give(called[:1], "landmarks", "it is a list that is called points")


def _is_place(column: Column) -> bool:
    words = set(column.words)
    return bool(words & _PLACES) and words.isdisjoint({*_ABOUT_PLACES, "visible"})


def _split(roles: Roles) -> None:
    for column in roles.free("text", "number") if not roles.having("split") else ():
        is_called = names.names_split(column.name)
        if is_called and all(split_of(cell.strip()) is None for cell in column.distinct):
            raise unclear([column], "holds other splits than train, val and test", TEXT, "skip")
        # A train may be a class, but not the only one.
        is_worded = column.kind == "text" and are_splits(column.distinct)
        if is_called or is_worded and (column.distinct[1:] or not names.names_class(column.name)):
            roles.give([column], "split", "its name or its cells say so")
            return


def _stem(column: Column) -> tuple[str, ...]:
    return tuple(word for word in column.words if word not in ("id", "name", "text", "str"))


def _class(roles: Roles) -> None:
    if roles.having("label"):
        return
    usable = roles.free("text", "truth", *_LISTS)
    usable += [column for column in roles.free("number") if not (column.known % 1).any()]
    usable.sort(key=lambda column: column.number)
    # These are names such as `fine_label`, but not `num_classes` or `predicted_class`.
    prefixed = [x for x in usable if _stem(x)[-1:] == ("label",) and x.words[0] != "id"]
    prefixed = [column for column in prefixed if _NOT_THE_CLASS.isdisjoint(_stem(column))]
    found = [column for column in usable if names.names_class(column.name)] or prefixed
    texts = [x for x in usable if x.kind == "text" and (x in found or x.words == ("name",))]
    numbers = [column for column in found if column.kind == "number"]
    if len(numbers) == 1 and texts and {*found} <= {*numbers, texts[0]}:
        pairs = set(zip(numbers[0].texts(), texts[0].texts(), strict=True))
        named = [number for number, name in pairs if number and name]
        if len(named) == len(set(named)):
            roles.give(numbers, "label", "its name says so")
            roles.give(texts[:1], CLASS_NAME, f"it names each number of {numbers[0].name}")
            return
    if len(found) > 1 and not all(x.kind == "number" and x.holds_only(0, 1) for x in found):
        others = f"{flags_for(found[:1], 'label')} {flags_for(found[1:], 'skip')}"
        raise unclear(found, "could each be the class", others)
    if len(found) == 1:
        give_class(roles, found[0], "its name says so")


def give_class(roles: Roles, column: Column, why: str) -> None:
    """Give a column that holds a sample's classes the role that fits its cells."""
    flags, role = roles.flags, "label"
    fixes = ("label", "tags", TEXT) if roles.has_header else ("--format class", "tags", TEXT)
    if column.kind == "numbers":
        numbers, is_ragged = column.known, column.parsed[1].any()
        has_fractions = np.nan_to_num(column.items()[1] % 1).any()
        if has_fractions and (is_ragged or not np.allclose(numbers.sum(axis=1), 1, atol=0.02)):
            raise unclear([column], "holds lists with fractions", "values", "tags")
        is_flags = not is_ragged and numbers.shape[1] > 1 and column.holds_only(0, 1)
        role = "values" if has_fractions else "attributes" if is_flags else "tags"
    elif column.kind == "names":
        role = "tags"
    elif column.kind == "lists":
        raise unclear([column], "holds lists of lists")
    elif column.kind == "text" and not (flags.classes or flags.like or flags.format == "class"):
        marks = r"[|;,\s]" if names.is_plural(column.name) else r"[|;\t]|,\S"
        if any(re.search(marks, cell.strip()) for cell in column.distinct):
            raise unclear([column], "may hold several names in a cell", *fixes)
        is_short = all(len(cell.split()) < 4 for cell in column.distinct)
        if not _repeats(column) and not (is_short and len(column.distinct) < _FEW_CLASSES):
            raise unclear([column], "hardly repeats, so it may be no class", *fixes)
    roles.give([column], role, why)


def _repeats(column: Column) -> bool:
    return 2 * len(column.distinct) <= len(column.rows)


def _rest(roles: Roles) -> None:
    """Numbers are flags or values. Text is in a shard's batches, and waits for `fields=` in a list."""
    format_name, used = roles.columns[0].rows.format, len(roles.given) - len(roles.having("skip"))
    is_shard = format_name in (*SHARD_FORMATS, DATASET)
    unnamed = (x for x in roles.free() if re.fullmatch(r"(?i)unnamed\b.*|", x.name.strip()))
    roles.give(unnamed, "skip", "it has no name")
    is_lone = used == 1 and len(roles.free()) - len(roles.free("blank")) == 1
    places = [x for x in roles.free("number") if _is_place(x) and not x.holds_only(-1, 0, 1)]
    is_located = roles.having("box", "landmarks") and any({"x", "y"} & {*x.words} for x in places)
    places = places if places[1:] or is_located else []
    if places := places or [x for x in roles.free("numbers", "lists") if _is_place(x)]:
        cause = "may hold coordinates, which no op would move"
        raise unclear(places, cause, "landmarks", "box", "values", "skip")
    for column in roles.free():
        is_caption = names.names_caption(column.name)
        is_served = is_shard or column.hint.is_served
        if (
            is_lone
            and not is_shard
            and not is_caption
            and column.kind in ("text", "truth", "names")
        ):
            give_class(roles, column, "it is the only label")
        elif column.kind in ("number", "truth", "numbers"):
            give_numbers(roles, column)
        elif (
            column.kind in ("other", "lists") or column.name in RESERVED and column.kind != "blank"
        ):
            raise unclear([column], "may hold labels that we cannot read", "skip")
        elif column.name in RESERVED:
            roles.give([column], "skip", "it is empty")
        elif is_served or is_caption and (is_lone or not column.hint.is_written):
            roles.give([column], TEXT, "it holds text")
        else:
            roles.give([column], OPTIONAL_TEXT, "it holds text, which fields= can ask for")


def give_numbers(roles: Roles, column: Column) -> None:
    key = names.key_of(column.name)
    if key in ("id", "index"):
        is_large = key == "id" and (abs(column.known) > 2**24).any() and not roles.flags.like
        roles.give([column], "integer" if is_large else "skip", "it numbers the rows")
    elif roles.flags.groups_boxes and roles.having("box") and _CROWD.fullmatch(key):
        roles.give([column], BOX_CROWD, "its name says so")
    elif names.names_caption(key.rpartition("_")[2]) and column.hint.is_written:
        raise unclear([column], "is called a text, and holds numbers", TEXT, "values")
    elif column.holds_only(0, 1) or column.holds_only(-1, 1):
        roles.give([column], "attributes", "its cells are flags")
    else:
        roles.give([column], "values", "its cells are numbers")
