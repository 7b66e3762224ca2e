"""Names that are read as classes, and may be a slip. One more class shifts the others' numbers."""

import re
import unicodedata
from collections import Counter

from loader_client.protocol.errors import printable
from loader_server.sources.table import Table, location

_ADVICE = "Pass --classes with a file of the names that are classes, or correct the others."
_NO_CLASS = ("nan", "na", "n/a", "#n/a", "<na>", "null")
# Quotes, and what has no width.
_UNSEEN = re.compile("[\"'`\u00ad\u200b-\u200f\u2018-\u201f\u2060\ufeff]")
# Where another cell, a score or a comment starts. `tench, Tinca tinca` is one name.
_MORE = re.compile(r"[\t;]|,\S| +-?\d*\.\d+$| +//")
# A long tail has no such gap between its rarest classes and the next.
_MOST_SLIPS, _GAP = 3, 50


def of_table(table: Table, names: list[str], written: list[str], counts: Counter[str]) -> list[str]:
    """Where the source states its classes, a rare one is no slip."""
    doubts = by_names(table.file, names)
    return doubts if doubts or table.known_classes else _by_counts(table, written, counts)


def by_names(file: str, names: list[str]) -> list[str]:
    seen: dict[str, str] = {}
    for name in names:
        if name.lower() in _NO_CLASS:
            return [f"{printable(file)}: '{name}' may mean no class, and is read as one. {_ADVICE}"]
        plain = _UNSEEN.sub("", unicodedata.normalize("NFKC", name)).casefold().strip(" .")
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            pair = f"'{printable(seen[plain], 60)}' and '{printable(name, 60)}'"
            return [
                f"{printable(file)}: {pair} are two classes. If they are one, spell them alike. "
                "Otherwise pass --classes with a file of all the names."
            ]
    return []


def _by_counts(table: Table, written: list[str], counts: Counter[str]) -> list[str]:
    """A rare name beside common ones alone, or one that is a commoner name and something more."""
    common = [count for count in counts.values() if count > _MOST_SLIPS]
    least = min(common) if len(common) > 1 else 0
    for name, count in counts.items():
        is_apart = count * _GAP <= least
        if count <= _MOST_SLIPS and (is_apart or counts[_MORE.split(name)[0]] > 2 * count):
            where = location(table.file, int(table.lines[written.index(name)]))
            return [
                f"{where}: '{printable(name, 60)}' is read as a class, which only {count} of "
                f"{len(written)} samples have. {_ADVICE}"
            ]
    return []
