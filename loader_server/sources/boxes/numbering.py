"""Give boxes' classes their numbers, by the rules for a sample's class."""

from collections.abc import Callable

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOXES
from loader_server.sources.boxes import gather
from loader_server.sources.table import NAMED_NUMBERS, Table, location

# Where a format's reader leaves the names of the numbers that its boxes may have.
DECLARED = "classes of boxes, as declared"


def declare(table: Table, names: dict[str, str]) -> None:
    """The file's own name for each class that it writes as a number."""
    table.class_names = names
    table.names[DECLARED] = list(names)


def number(table: Table, numbered: Callable[[Table], Table]) -> None:
    """`numbered` turns a table's `classes` into `label`, and skips the rows of unknown ones."""
    assert table.boxes is not None
    written, declared = table.names.pop(gather.WRITTEN), table.names.pop(DECLARED, [])
    if "" in written:
        _drop_classless(table, written.index(""))
        written.remove("")
    # A row for each class. Those that no box has still count, so that they keep their names.
    names = list(dict.fromkeys(written + declared))
    if not names:
        return
    rows = Table(table.file, table.format, np.arange(len(names)), names, classes=list(names))
    rows.class_names, rows.known_classes = table.class_names, table.known_classes
    rows = numbered(rows)
    numbers = np.full(len(names), -1)
    numbers[rows.lines] = rows.columns["label"]
    table.notes += rows.notes
    table.names[BOXES] = known = rows.names.get("label", [])
    whys = {each.line: each.message.partition(": the class")[2] for each in rows.problems}
    places = table.boxes.records["label"].copy()
    table.boxes.records["label"] = numbers[places]
    is_unknown = numbers[places] < 0
    said = [
        whys.get(at, f" '{names[at]}' is below 0. Correct it.")
        for at in places[is_unknown].tolist()
    ]
    is_undeclared = np.array([bool(declared) and name not in declared for name in names])[places]
    is_past = (numbers[places] >= len(known) if known else False) | is_undeclared
    _doubt_unnamed(table, is_past & ~is_unknown, len(declared or known))
    gather.drop(table, is_unknown, "unknown class", [f"a box's class{why}" for why in said])


def _drop_classless(table: Table, place: int) -> None:
    assert table.boxes is not None
    is_classless = table.boxes.records["label"] == place
    why = "a box has no class, as the others have. Give it one."
    gather.drop(table, is_classless, "no class", [why] * int(is_classless.sum()))
    table.boxes.records["label"] -= table.boxes.records["label"] > place


def _doubt_unnamed(table: Table, is_unnamed: np.ndarray, count: int) -> None:
    assert table.boxes is not None
    if not is_unnamed.any():
        return
    first, labels = int(is_unnamed.argmax()), table.boxes.records["label"]
    table.notes.append(
        f"{location(*gather.place_of(table, first))}: a box of "
        f"{printable(table.paths[table.boxes.owners[first]])} has the class {labels[first]}, "
        f"which is past the {count} names or not among them ({is_unnamed.sum()} such boxes). They "
        "are kept as written. Add the name, or correct them."
    )
    names = table.names[BOXES]
    names += map(str, range(len(names), min(int(labels.max()) + 1, NAMED_NUMBERS)))
