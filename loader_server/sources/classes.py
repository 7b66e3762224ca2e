"""Give classes their numbers: as written, in sorted order, or as a flag has them."""

import functools
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field
from loader_server.sources import stray_classes
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import yolo_yaml
from loader_server.sources.column_names import listed
from loader_server.sources.folders import walk
from loader_server.sources.folders.names import may_be_split
from loader_server.sources.formats import detect
from loader_server.sources.request import Request
from loader_server.sources.roots import Root
from loader_server.sources.rows import notation, text
from loader_server.sources.rows.cells import unquoted
from loader_server.sources.rows.listing import IMAGE_END
from loader_server.sources.table import NAMED_NUMBERS, Table, location
from loader_server.sources.watch import Watch
from loader_server.storage import tree

_NOT_WHOLE = "is not a whole number, as the other classes are"


def numberer(names: str | None, watch: Watch, theirs: Field | None) -> Callable[[Table], Table]:
    """By `--classes`, else by the field of `--like`, else as they are written."""
    if names:
        return functools.partial(number_classes, known=read_class_names(names, watch))
    return functools.partial(number_classes_like, other=theirs) if theirs else number_classes


def number_classes(table: Table, known: list[str] | None = None) -> Table:
    """Turn the table's classes into `label`. `known` are the names of `--classes`."""
    if table.classes is not None or known and "label" in table.names:
        return _from_written(table, known or [])
    if known:
        table.names["label"] = known
    elif "label" in table.names:
        table.notes += _renumbered(table.file, table.names["label"]) + _around_pairs(table)
        _doubt_empty(table)
    return table


def are_numbers(written: Iterable[str]) -> bool:
    counts = Counter(written)
    return sum(map(counts.__getitem__, _wholes(counts))) > counts.total() / 2


def as_written(table: Table) -> Table:
    """Turn the table's classes, which `are_numbers`, into `label`."""
    written = _written(table)
    wholes = _wholes(dict.fromkeys(written))
    table.notes += _merged_codes(table.file, wholes)
    known = names_of_numbers(table.class_names)
    return _numbered(table, written, known, wholes, f"{_NOT_WHOLE}. Correct it.")


def _from_written(table: Table, told: list[str]) -> Table:
    may_be_numbers = table.classes is not None and not table.known_classes
    if table.class_names and set(table.class_names.values()) <= set(told):
        table.classes = [table.class_names.get(each, each) for each in _written(table)]
    written, known = _comparable(_written(table), told or table.known_classes)
    counts = Counter(written)
    wholes = _wholes(counts)
    if may_be_numbers and are_numbers(counts) and not set(counts) <= set(known):
        numbers, advice = wholes, _NOT_WHOLE
        known, doubts = (
            known or names_of_numbers(table.class_names),
            _merged_codes(table.file, wholes),
        )
    else:
        known = known or sorted(counts)
        numbers, advice = {name: at for at, name in enumerate(known)}, "is not in --classes"
        doubts = stray_classes.of_table(table, known, written, counts)
    table.notes += [] if told else doubts
    return _numbered(table, written, known, numbers, f"{advice}. Correct it.")


def _merged_codes(file: str, wholes: dict[str, int]) -> list[str]:
    """`007` beside `7` may be a text to read, and no number."""
    seen: dict[int, str] = {}
    for name in filter(str.isdigit, wholes):
        if (other := seen.setdefault(wholes[name], name)) != name:
            return [
                f"{printable(file)}: '{other}' and '{name}' are read as one class. If they are "
                "one, spell them alike. Otherwise pass --classes with a file of the names."
            ]
    return []


def names_of_numbers(names: dict[str, str]) -> list[str]:
    """A name for each number from 0. One that the list lacks is called by its digits."""
    named = {number: names[written] for written, number in _wholes(names).items()}
    count = max(named, default=-1) + 1
    return [named.get(at, str(at)) for at in range(count if count <= NAMED_NUMBERS else 0)]


def _renumbered(folder: str, names: list[str]) -> list[str]:
    """Class folders are numbered in the order of their names as text, also if those are numbers."""
    wholes = _wholes(names)
    moved = [(name, at) for at, name in enumerate(names) if wholes.get(name) != at]
    if len(wholes) < len(names) or not moved:
        return []
    return [
        f"{printable(folder)}: the folders are called by numbers, and are numbered as ImageFolder "
        f"does: {printable(moved[0][0], 40)} is class {moved[0][1]}. Pass --classes with this "
        "folder if that is right, or else with a file that has each class's name on a line, from 0."
    ]


def _doubt_empty(table: Table) -> None:
    names = table.names["label"] if table.format == "folder" else []
    for label in np.setdiff1d(range(len(names)), table.columns["label"])[:5].tolist():
        table.doubt(
            f"{printable(table.file)}: the folder {printable(names[label])} holds no images, and "
            f"still is class {label}.",
            "--classes with a file of the others' names",
        )


def _around_pairs(table: Table) -> list[str]:
    """Folders that each hold images and their masks may be classes, or parts of the set."""
    names = table.names["label"]
    if table.format != "pairs" or not any(map(may_be_split, names)):
        return []
    return [
        f"{printable(table.file)}: {listed(names[:4])} are read as classes, and may be splits. "
        "Pass --classes with a file of their names if that is right, or else give one of these "
        "folders as the source."
    ]


def number_classes_like(table: Table, other: Field) -> Table:
    """Give the classes the numbers that they have in the field of `--like`."""
    if table.classes is None and "label" not in table.names:
        return table
    written, known = _comparable(_written(table), list(other.names))
    numbers = {name: at for at, name in enumerate(known)}
    if table.class_names or numbers.keys().isdisjoint(written):
        lowest, end = min(other.span[0], 0), max(other.span[1], len(known))
        wholes = {name: at for name, at in _wholes(set(written)).items() if lowest <= at < end}
        # A name outweighs its number, where that number has another name there.
        names, theirs = (
            _comparable(list(table.class_names.values()), known)[0],
            dict(enumerate(known)),
        )
        renamed = {
            number: name
            for number, name in zip(table.class_names, names, strict=True)
            if number not in wholes or theirs.get(at := wholes[number], name) not in (name, str(at))
        }
        written = [renamed.get(number, number) for number in written]
        numbers = {name: numbers[name] for name in renamed.values() if name in numbers} | wholes
    advice = "is no class of --like. Correct it, or add it to that data."
    return _numbered(table, written, known, numbers, advice)


def _written(table: Table) -> list[str]:
    if table.classes is not None:
        return table.classes
    return [table.names["label"][label] for label in table.columns["label"]]


def _comparable(written: list[str], known: list[str]) -> tuple[list[str], list[str]]:
    if all(name.isascii() for name in set(written)):
        return written, known
    # macOS writes an accent as a letter of its own, and other systems don't.
    written = [unicodedata.normalize("NFC", name) for name in written]
    return written, [unicodedata.normalize("NFC", name) for name in known]


def _wholes(names: Iterable[str]) -> dict[str, int]:
    return {
        name: value
        for name in names
        if (value := notation.whole(notation.plain(name, ""))) is not None
    }


def _numbered(
    table: Table, written: list[str], known: list[str], numbers: dict[str, int], advice: str
) -> Table:
    table.classes = None
    table.names.pop("label", None)
    if known:
        table.names["label"] = known
    table.columns["label"] = np.array([numbers.get(name, 0) for name in written], np.int64)
    if numbers.keys() >= set(written):
        return table
    unknown = ((row, name) for row, name in enumerate(written) if name not in numbers)
    faults = {row: f"the class '{name}' {advice}" for row, name in unknown}
    return table.without("unknown class", faults)


def read_class_names(source: str, watch: Watch) -> list[str]:
    """From a folder of class folders, a file with a name on each line, or a list with classes."""
    if source.lower().endswith(yolo_yaml.ENDINGS):
        watch.add(source)
        names = names_of_numbers(yolo_yaml.describe(source, [], watch, Assumptions()).names)
    elif tree.is_folder(source):
        names = walk.class_folders(source, watch)
    else:
        watch.add(source)
        rows = text.read_rows(source)
        if any(IMAGE_END.search(row) for _, row in rows[:20]):
            request = Request(source, Root(os.path.dirname(source), watch), watch)
            names = number_classes(detect.parse(request)).names.get("label", [])
        else:
            lines: dict[str, int] = {}
            for line, row in rows:
                if lines.setdefault(unquoted(row.rstrip(",;")), line) != line:
                    raise LoaderError(f"{location(source, line)}: this class is named twice.")
            names = list(lines)
    if not names:
        raise LoaderError(
            f"--classes {printable(source)} names no classes. Give a file with a name on each "
            "line, or a folder of class folders."
        )
    return names
