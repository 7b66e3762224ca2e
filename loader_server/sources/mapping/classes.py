"""Give classes their numbers: as they are written, in sorted order, or as a flag has them."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.class_slips import ADVICE, refuse_twins
from loader_server.sources.mapping import cells
from loader_server.sources.mapping.column_map import Flags, Numbering
from loader_server.sources.mapping.columns import Column, unclear
from loader_server.sources.reading.rows import Hint

# Past this number, a class has no name.
_MOST_NAMES = 1 << 20


def _plain(name: str) -> str:
    """Return the name with plain blanks, and with its accents joined as all but macOS write them."""
    return unicodedata.normalize("NFC", re.sub(r"[^\S\t\n]", " ", name).strip())


def _is_folder(column: Column) -> bool:
    """Return whether its cells are the names that its hint numbers, even if they are digits."""
    hint = column.hint
    return (
        hint.role == "label"
        and not hint.is_written
        and column.kind == "text"
        and bool(hint.classes)
    )


def _numbers(column: Column) -> dict[str, int]:
    """Return the number that each distinct cell spells, or that the format gives to its name."""
    stated = {name: number for number, name in column.hint.classes.items()}
    if _is_folder(column):
        return stated
    written = column.encoded[0]
    wholes, is_blank, is_bad = cells.wholes(pa.array(written, pa.string()), Hint(decimal="point"))
    spelled = zip(written, wholes.tolist(), is_blank | is_bad, strict=True)
    return stated | {cell: n for cell, n, lacks in spelled if not lacks and not cell[0].isalpha()}


def _names_by_number(stated: Mapping[int, str]) -> tuple[str, ...]:
    count = max(stated, default=-1) + 1
    return tuple(stated.get(n, str(n)) for n in range(count if count <= _MOST_NAMES else 0))


def choose_numbering(column: Column | None, flags: Flags, key: str, is_told: bool) -> Numbering:
    """Decide from the cells, the format and `--like`, and from `--classes` if it `is_told`."""
    told, theirs = flags.classes if is_told else (), flags.like and flags.like.field(key)
    known = tuple(map(_plain, told or (theirs.names if theirs else ())))
    if column is None:
        return Numbering("number", known)
    written, stated, numbers = column.distinct, column.hint.classes, _numbers(column)
    where, are_numbers = column.rows.where(), all(cell in numbers for cell in written)
    if told or theirs:
        giver = "--classes" if told else "--like"
        names = {_plain(stated.get(numbers.get(cell, -1), cell)) for cell in written}
        # Bare numbers are names only if all of them are among the known ones.
        are_known = not names.isdisjoint(known) if stated or not told else names <= set(known)
        if known and (are_known or not are_numbers or _is_folder(column)):
            return Numbering("name", known, giver=giver)
        if told or not theirs:
            return Numbering("number", known, giver=giver)
        span = min(theirs.span[0], 0), max(theirs.span[1], len(known))
        return Numbering("number", known, span, giver)
    if _is_folder(column):
        return Numbering("name", _names_by_number(stated))
    if are_numbers or stated:
        refuse_twins(where, {x: str(numbers[x]) for x in written if x.isdigit() and x in numbers})
        return Numbering("number", _names_by_number(stated))
    if 2 * len(numbers) >= len(written) > 2 or len(written) == 2 and numbers:
        word = next(cell for cell in written if cell not in numbers)
        raise LoaderError(f"{where}: '{printable(word, 60)}' stands among numbers. {ADVICE}")
    return Numbering("order")


def numbered(column: Column, numbering: Numbering) -> tuple[np.ndarray, list[str], dict[int, str]]:
    """Return each row's number, the names of all numbers, and what unknown rows have instead."""
    (written, places), stated = column.encoded, column.hint.classes
    numbers, names = _numbers(column), numbering.names
    if names and stated and not numbering.giver and names != _names_by_number(stated):
        cause = "has other names for its classes than the first samples"
        raise unclear([column], cause, "--classes with a file of all the names", "values")
    if numbering.by == "order":
        names = tuple(sorted(set(map(_plain, column.distinct))))
    known = {_plain(name): number for number, name in enumerate(names)}

    def label_of(cell: str) -> int | None:
        number = numbers.get(cell)
        if numbering.by == "order":
            return known.get(_plain(cell))
        if number == -1 and (stated or numbering.by == "number"):
            return number  # It is the usual mark of a sample without a class.
        if numbering.by == "name":
            name = _plain(cell if number is None else stated.get(number, str(number)))
            return known.get(_plain(cell)) if name not in known and not stated else known.get(name)
        is_known = number is not None and numbering.span[0] <= number < numbering.span[1]
        return number if is_known and (not stated or number in stated) else None

    labels = list(map(label_of, written))
    among = f"those of {numbering.giver or 'the source'}"
    whys = [f"the class '{x}', which is not among {among}." if x else "no class." for x in written]
    rows = np.flatnonzero(np.array([label is None for label in labels], bool)[places])
    unknown = {row: whys[places[row]] for row in rows.tolist()}
    found = np.array([label or 0 for label in labels], np.int64)[places]
    return found, list(names or _names_by_number(stated)), unknown
