"""Refuse class names that may be slips, since one class too many shifts the others' numbers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from loader_client.protocol.errors import LoaderError, printable

_NO_CLASS = ("nan", "na", "n/a", "#n/a", "<na>", "null")
# These are quotes, and characters without width.
_UNSEEN = re.compile("[\"'`\u00ad\u200b-\u200f\u2018-\u201f\u2060\ufeff]")


def slip(doubt: str) -> LoaderError:
    return LoaderError(
        f"{doubt}. Correct that, or pass --classes with a file of the classes' names."
    )


def check_names(where: str, names: Sequence[str]) -> None:
    if word := next((name for name in names if name.lower() in _NO_CLASS), None):
        raise slip(f"{where}: '{word}' may be a class, or mean that there is none")
    folded = {x: _UNSEEN.sub("", unicodedata.normalize("NFKC", x)).casefold() for x in names}
    refuse_twins(where, {name: key.strip(" .") for name, key in folded.items() if key[1:]})


def refuse_twins(where: str, keys: Mapping[str, str]) -> None:
    first: dict[str, str] = {}
    for name, key in keys.items():
        if first.setdefault(key, name) != name:
            pair = f"'{printable(first[key], 60)}' and '{printable(name, 60)}'"
            raise slip(f"{where}: {pair} could be one class or two")
