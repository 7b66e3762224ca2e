"""Give classes their numbers: as written, in sorted order, or as `--classes` has them."""

import os
import re
import unicodedata
from collections import Counter

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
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
    """Turn the table's class texts into `label`. `known` are the names of `--classes`."""
    written = table.texts.pop("class", None)
    if written is None and known is not None and "classes" in table.names:
        own = table.names["classes"]
        written, numbered = [own[label] for label in table.columns["label"]], False
    elif written is None:
        if known is not None:
            table.names["classes"] = known
        return table
    else:
        numbered = True
    if not all(name.isascii() for name in set(written)):
        # macOS writes an accent as a letter of its own, and other systems don't.
        written = [unicodedata.normalize("NFC", name) for name in written]
        known = known and [unicodedata.normalize("NFC", name) for name in known]
    counts = Counter(written)
    wholes = {name: value for name in counts if (value := _whole(name)) is not None}
    numbered = numbered and sum(counts[name] for name in wholes) > len(written) / 2
    if numbered and not (known and set(counts) <= set(known)):
        numbers, advice = wholes, "is not a whole number, as the other classes are"
    else:
        known = known or sorted(counts)
        numbers, advice = {name: at for at, name in enumerate(known)}, "is not in --classes"
    if known:
        table.names["classes"] = known
        table.notes += _lookalikes(table.file, known)
    table.columns["label"] = np.array([numbers.get(name, 0) for name in written], np.int64)
    if counts.keys() <= numbers.keys():
        return table
    for row, name in enumerate(written):
        if name not in numbers:
            message = f"{table.paths[row]}: the class '{name}' {advice}. Correct it."
            table.problems.append(table.problem(row, "unknown class", message))
    return table.select([row for row, name in enumerate(written) if name in numbers])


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
            names = number_classes(formats.parse(source, None, watch)).names.get("classes", [])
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
