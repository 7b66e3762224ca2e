"""Give classes their numbers: as written, in sorted order, or as a flag has them."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field
from loader_server.sources import folders, formats, text
from loader_server.sources.listing import IMAGE_END, unquoted
from loader_server.sources.table import Table, location
from loader_server.sources.watch import Watch

_WHOLE = re.compile(r"[-+]?[0-9]{1,15}([.,]0*)?|[0-9](\.[0-9]*)?[eE]\+?0?[0-9]")


def _whole(name: str) -> int | None:
    if _WHOLE.fullmatch(name) and (value := float(name.replace(",", "."))) % 1 == 0:
        return int(value)
    return None


def number_classes(table: Table, known: list[str] | None = None) -> Table:
    """Turn the table's classes into `label`. `known` are the names of `--classes`."""
    may_be_numbers = table.classes is not None
    if table.classes is None and (known is None or "label" not in table.names):
        if known is not None:
            table.names["label"] = known
        return table
    written, known = _comparable(_written(table), known or [])
    counts = Counter(written)
    wholes = _wholes(counts)
    are_numbers = may_be_numbers and sum(counts[name] for name in wholes) > len(written) / 2
    if are_numbers and not (known and set(counts) <= set(known)):
        numbers, advice = wholes, "is not a whole number, as the other classes are"
    else:
        known = known or sorted(counts)
        numbers, advice = {name: at for at, name in enumerate(known)}, "is not in --classes"
    table.notes += _lookalikes(table.file, known)
    return _numbered(table, written, known, numbers, f"{advice}. Correct it.")


def number_classes_like(table: Table, other: Field) -> Table:
    """Give the classes the numbers that they have in the field of `--like`."""
    if table.classes is None and "label" not in table.names:
        return table
    written, known = _comparable(_written(table), list(other.names))
    numbers = {name: at for at, name in enumerate(known)}
    if numbers.keys().isdisjoint(written):
        lowest, end = min(other.span[0], 0), max(other.span[1], len(known))
        numbers = {name: at for name, at in _wholes(set(written)).items() if lowest <= at < end}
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
    return {name: value for name in names if (value := _whole(name)) is not None}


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


def _lookalikes(file: str, names: list[str]) -> list[str]:
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            pair = f"'{printable(seen[plain], 60)}' and '{printable(name, 60)}'"
            return [
                f"{printable(file)}: {pair} are two classes. If they are one, spell them alike."
            ]
    return []


def read_class_names(source: str, watch: Watch) -> list[str]:
    """From a folder of class folders, a file with a name on each line, or a list with classes."""
    if os.path.isdir(source):
        names = folders.class_folders(source, watch)
    else:
        watch.add(source)
        rows = text.content(text.read_lines(source))
        if any(IMAGE_END.search(row) for _, row in rows[:20]):
            names = number_classes(formats.parse(source, None, watch)).names.get("label", [])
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
