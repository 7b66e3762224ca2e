"""Give classes their numbers: as they are written, in sorted order, or as a flag has them."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.column_map import CLASS_NAME, Flags, Numbering
from loader_server.sources.mapping.columns import Columns, Series, flags_for, unclear
from loader_server.sources.reading.rows import Hint

# Past this number, a class has no name.
_MOST_NAMES = 1 << 20
_NO_CLASS = ("nan", "na", "n/a", "#n/a", "<na>", "null")
# These are quotes, and characters without width.
_UNSEEN = re.compile("[\"'`\u00ad\u200b-\u200f\u2018-\u201f\u2060\ufeff]")
_LIST = re.compile(r"""\[(["'\d-].*)?\]""")
_ADVICE = "Correct that, or pass --classes with a file that has each class's name on a line."


def is_no_class(cell: str) -> bool:
    """Return whether a cell means "no class", unless a class has this very name."""
    return cell.strip().lower() in ("", "-1", *_NO_CLASS)


def class_column(columns: Columns) -> Series | None:
    """Return the column of classes, with the names that another column gives its numbers."""
    labels, names, stated = columns.having("label"), columns.having(CLASS_NAME), dict[int, str]()
    if not (labels and names):
        return labels[0] if labels else None
    numbers, is_blank, is_bad = labels[0].wholes
    pairs = zip(numbers.tolist(), names[0].texts(), strict=True)
    for number, name in itertools.compress(pairs, ~(is_blank | is_bad)):
        stated[number] = name or stated.get(number, str(number))
    return dataclasses.replace(labels[0], hint=replace(labels[0].hint, classes=stated))


def check_names(where: str, names: Sequence[str]) -> None:
    """Refuse names that may be slips, since one class too many shifts the others' numbers."""
    if word := next((name for name in names if name.lower() in _NO_CLASS), None):
        raise LoaderError(f"{where}: '{word}' may be a class, or stand for none. {_ADVICE}")
    if listed := next(filter(_LIST.fullmatch, names), None):
        raise LoaderError(
            f"{where}: the class {printable(listed, 60)} is a list. Write one class a sample, "
            "or pass --column NAME=tags for the column that has them."
        )
    folded = {x: _UNSEEN.sub("", unicodedata.normalize("NFKC", x)).casefold() for x in names}
    _refuse_twins(where, {name: key.strip(" .") for name, key in folded.items() if key[1:]})


def _refuse_twins(where: str, keys: Mapping[str, object]) -> None:
    first: dict[object, str] = {}
    for name, key in keys.items():
        if first.setdefault(key, name) != name:
            pair = f"'{printable(first[key], 60)}' and '{printable(name, 60)}'"
            raise LoaderError(f"{where}: {pair} could be one class or two. {_ADVICE}")


def _plain(name: str) -> str:
    """Return the name with plain blanks, and with the accents joined that macOS writes apart."""
    return unicodedata.normalize("NFC", re.sub(r"[^\S\t\n]", " ", name).strip())


def _holds_names(column: Series) -> bool:
    """Return whether the cells are names that the reader has numbered, as for class folders."""
    hint = column.hint
    is_named = hint.role == "label" and not hint.is_written and bool(hint.classes)
    return is_named and column.kind == "text"


def _numbers(column: Series) -> dict[str, int]:
    """Return the number that each distinct cell spells, or that the format gives to its name."""
    stated = {name: number for number, name in column.hint.classes.items()}
    written = [] if _holds_names(column) else column.encoded[0]
    wholes, is_blank, is_bad = cells.wholes(pa.array(written, pa.string()), Hint(decimal="point"))
    spelled = zip(written, wholes.tolist(), is_blank | is_bad, strict=True)
    return stated | {cell: n for cell, n, lacks in spelled if not lacks and not cell[0].isalpha()}


def names_by_number(stated: Mapping[int, str]) -> tuple[str, ...]:
    count = max(stated, default=-1) + 1
    return tuple(stated.get(n, str(n)) for n in range(count if count <= _MOST_NAMES else 0))


def choose_numbering(column: Series | None, flags: Flags, key: str, takes_flag: bool) -> Numbering:
    """Decide how the column's classes are numbered. `--classes` counts only with `takes_flag`."""
    listed, theirs = flags.classes if takes_flag else (), flags.like and flags.like.field(key)
    known = tuple(map(_plain, listed or (theirs.names if theirs else ())))
    giver = "--classes" if listed else "--like" if theirs else ""
    if column is None:
        return Numbering("number", known)
    written, stated, numbers = column.distinct, column.hint.classes, _numbers(column)
    word_count = sum(cell not in numbers for cell in written)
    names = {_plain(stated.get(numbers.get(cell, -1), cell)) for cell in written}
    # Bare numbers are the names of `--classes` only if it has all of them.
    are_known = not names.isdisjoint(known) if stated or not listed else names <= set(known)
    if known and (are_known or word_count or _holds_names(column)):
        return Numbering("name", known, giver=giver)
    if theirs and not listed:
        span = min(theirs.span[0], 0), max(theirs.span[1], len(known))
        return Numbering("number", known, span, giver)
    if _holds_names(column):
        return Numbering("name", names_by_number(stated))
    # Where a sample's classes are all blank so far, only their type tells. Boxes then have class 0.
    is_text = column.array.type in (pa.string(), pa.large_string())
    is_unseen = is_text and not written and (key != BOXES or not len(column.rows))
    if not stated and (2 * word_count > len(written) or is_unseen):
        return Numbering("order")
    return Numbering("number", known or names_by_number(stated), giver=giver)


def _check_numbers(column: Series, numbers: Mapping[str, int], names: tuple[str, ...]) -> None:
    """Refuse classes that keep their numbers, if some have no number or share one."""
    (written, places), stated = column.encoded, column.hint.classes
    # A class without a name goes by its number.
    if any(len({name, stated.get(n, name)} - {str(n)}) > 1 for n, name in enumerate(names)):
        cause = "have other names for the classes than the first samples"
        raise unclear([column], cause, "--classes with a file of all the names", "values")
    if not stated:
        _refuse_twins(column.rows.where(), {x: n for x, n in numbers.items() if x.isdigit()})
        for word in (x for x in column.distinct if x not in numbers and not is_no_class(x)):
            where = column.rows.where(int((places == written.index(word)).argmax()))
            raise LoaderError(
                f"{where}: '{printable(word, 60)}' stands among whole numbers. {_ADVICE} If they "
                f"are measurements, pass {flags_for([column], 'values')}."
            )


def numbered(column: Series, numbering: Numbering) -> tuple[np.ndarray, list[str], dict[int, str]]:
    """Return each row's number, the classes' names, and why some rows have no known class."""
    (written, places), stated = column.encoded, column.hint.classes
    numbers, names = _numbers(column), numbering.names
    if numbering.by == "order":
        numbers, names = {}, tuple(sorted(set(map(_plain, column.distinct)) - {"-1"}))
    elif numbering.by == "number" and not numbering.giver:
        _check_numbers(column, numbers, names)
        names = names_by_number(stated) or names
    # Some shards may have the numbers of the names that others spell out.
    has_words = numbering.by == "name" and not stated and not any(map(str.isdigit, names))
    if has_words and numbering.giver == "--classes" and column.kind == "number":
        numbering = replace(numbering, by="number", span=(0, len(names)))
    known = {_plain(name): number for number, name in enumerate(names)}

    def label_of(cell: str) -> int | None:
        number = numbers.get(cell)
        if number == -1 and (stated or numbering.by == "number"):
            return number  # It is the usual mark of a sample without a class.
        if number is None or numbering.by != "number":
            return known.get(_plain(cell if number is None else stated.get(number, cell)))
        is_known = numbering.span[0] <= number < numbering.span[1]
        return number if is_known and (not stated or number in stated) else None

    labels, unknown = list(map(label_of, written)), {}
    for row in np.flatnonzero(np.array([x is None for x in labels], bool)[places]).tolist():
        cell, giver = written[places[row]], numbering.giver or "the source"
        unknown[row] = f"the class '{cell}', which {giver} lacks." if cell else "no class."
    found = np.array([label or 0 for label in labels], np.int64)[places]
    return found, list(names or names_by_number(stated)), unknown
