"""What a guess goes by, and what it answers."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from loader_client.protocol.urls import is_url
from loader_server.sources import column_names
from loader_server.sources.roots import Root
from loader_server.sources.rows import notation
from loader_server.sources.rows.listing import ARRAY_END, IMAGE_END
from loader_server.sources.rows.sheet import Sheet
from loader_server.storage import secrets

# Roles that only a guess gives. Numbers become `attributes` or `values` once all are read.
NUMBERS, OPTIONAL_TEXT, ID = "numbers", "optional text", "id"
Origin = Literal["flag", "like", "guess"]
_SPACED = re.compile(r"\d+( [1-9]\d*)+")


class Verdict(NamedTuple):
    """A column's role, and why.

    Attributes:
        doubt: If the role is not sure, what to warn of. It follows the columns' names.
        other: The role that the warning offers beside this one.
        alias: The name that a format gives to a column without one.
        origin: What gave it the role.
    """

    role: str
    why: str
    doubt: str = ""
    other: str = "skip"
    alias: str = ""
    origin: Origin = "guess"


Verdicts = dict[int, Verdict]


class Profile:
    """One column's name, and its cells from all over the sheet."""

    def __init__(self, sheet: Sheet, at: int, root: Root) -> None:
        self.at, self._sheet, self._root = at, sheet, root
        self.name = sheet.names[at] if sheet.has_names else ""
        self.words = column_names.words(self.name)
        self.cells, self.holds_files = sheet.probe[at], at in (sheet.files or ())
        self.filled = [cell for cell in self.cells if not notation.is_blank(cell)]
        self._counts = Counter(self.filled)

    def share(self, holds: Callable[[str], object]) -> float:
        count = sum(times for cell, times in self._counts.items() if holds(cell))
        return count / max(len(self.filled), 1)

    @functools.cached_property
    def content(self) -> str:
        """What most of its cells are: images, arrays, numbers, truths, lists, text or nothing."""
        if self.holds_files:
            return "images"
        contents: dict[str, Callable[[str], object]] = {
            "numbers": notation.is_number,
            "images": self._names_image,
            "arrays": lambda cell: ARRAY_END.search(cell[-5:]),
            "truths": notation.is_truth,
            "lists": notation.numbers_in,
        }
        if self._sheet.files is not None:
            del contents["images"], contents["arrays"]
        found = (content for content, holds in contents.items() if self.share(holds) > 0.5)
        content = next(found, "text" if self.filled else "nothing")
        return "lists" if content == "numbers" and self._has_several() else content

    def _names_image(self, cell: str) -> object:
        """A URL of another host only tells where an image came from."""
        if "://" not in cell:
            return IMAGE_END.search(cell[-6:])
        is_ours = is_url(cell) and not self._root.lacks_host_of(cell)
        return is_ours and IMAGE_END.search(secrets.name_of(cell)[-6:])

    def _has_several(self) -> bool:
        """Whether `1,2` and `120 130`, which could be one number each, are two."""
        marked = [cell for cell in self.filled if " " in cell or "," in cell]
        lists = [
            cell for cell in marked if not notation.is_number(cell) and notation.numbers_in(cell)
        ]
        if len(lists) > max(len(self.filled) / 10, 1):
            return True
        if not marked or "." in "".join(marked):
            return False
        is_spaced = all(" " in cell for cell in marked) and self.length > 3
        return is_spaced or column_names.is_plural(self.name)

    def content_as(self, role: str) -> str:
        """Where its cells could be one number or several, the role that it is given tells."""
        if self.content == "lists" and role == "values" and self.share(notation.is_number) == 1:
            return "numbers"
        is_spaced = self.content == "numbers" and self.share(_SPACED.fullmatch) == 1
        return "lists" if is_spaced and role in ("landmarks", "box") else self.content

    @property
    def has_unclear_blanks(self) -> bool:
        """`20 120` may be two numbers. `20 000` and `1 250,50` show that such a one is not."""
        spaced = [cell for cell in self.filled if " " in cell and notation.is_number(cell)]
        return bool(spaced) and all(map(_SPACED.fullmatch, spaced))

    @property
    def has_quoted_commas(self) -> bool:
        return self._sheet.delimiter in (",", "") and any("," in cell for cell in self.filled)

    @property
    def is_text_of_digits(self) -> bool:
        is_called = any(map(column_names.names_caption, self.words[-1:]))
        return is_called and self.share(str.isdigit) == 1

    @property
    def is_aside(self) -> bool:
        """Whether nobody would train on it, by its name or as it is mostly empty."""
        return column_names.names_aside(self.name) or len(self.filled) < len(self.cells) / 2

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """A number for each of `cells`, or NaN."""
        known = {cell: notation.number(cell) for cell in self._counts if notation.is_number(cell)}
        numbers = np.array([known.get(cell, np.nan) for cell in self.cells])
        return np.where(np.abs(numbers) < 1e30, numbers, np.nan)

    @property
    def has_fractions(self) -> bool:
        sure = (cell for cell in self._counts if "," not in cell or not notation.is_unclear(cell))
        numbers = filter(notation.is_number, sure if self.content != "lists" else ())
        return any(notation.number(cell) % 1 > 0 for cell in numbers)

    @property
    def holds_flags(self) -> bool:
        return set(self.numbers[~np.isnan(self.numbers)].tolist()) <= {-1, 0, 1}

    @property
    def length(self) -> int:
        """How many numbers each of its lists has, or 0 if they differ."""
        lengths = {len(notation.numbers_in(cell) or ()) for cell in self._counts}
        return lengths.pop() if len(lengths) == 1 else 0

    @functools.cached_property
    def counts(self) -> Counter[str]:
        """Of all its filled cells: in a few rows, a thousand classes would look distinct too."""
        return Counter(filter(None, self._sheet.column(self.at)))

    @property
    def is_distinct(self) -> bool:
        return len(self.counts) == self.counts.total()


class Roles:
    """A sheet's columns, and the verdicts so far. Each step sees what the earlier ones left."""

    def __init__(self, sheet: Sheet, root: Root) -> None:
        self.sheet = sheet
        self.columns = [Profile(sheet, at, root) for at in range(len(sheet.names))]
        self.verdicts: Verdicts = {}

    def add(self, verdicts: Verdicts) -> None:
        self.verdicts |= verdicts

    @property
    def free(self) -> list[Profile]:
        return [column for column in self.columns if column.at not in self.verdicts]

    @property
    def taken(self) -> set[str]:
        return {verdict.role for verdict in self.verdicts.values()}

    def having(self, role: str) -> list[Profile]:
        return [self.columns[at] for at, each in self.verdicts.items() if each.role == role]
