"""Samples as arrays by batch key. The mapping fills them in, and a build stores them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES
from loader_server.fields.classes import BLANK_CLASS
from loader_server.fields.objects import BoxList
from loader_server.problems import Fault, Problem, location

# Coordinates up to this may be fractions, which can lie a little outside their image.
LARGEST_FRACTION = 1.5
_BY_ROW = ("files", "lines", "names", "splits", "stated_sizes")
_BY_KEY = ("paths", "contents", "references", "columns", "texts")


@dataclass
class Samples:
    """Each array has a row for each sample. A bad one stays in `faults` until a build drops it.

    Attributes:
        names: What a trainer calls each sample, which is usually its image's path as listed.
        paths: For each pixel field, its files as they are listed.
        contents: For a pixel field whose rows hold their files, the bytes or None.
        references: For each pixel field, what `Files` reads.
        texts: The fields of text, in which a blank is None.
        item_names: The names of a field's classes, columns or points.
        splits: An index of `SPLITS`, or -1 for a sample in none.
        stated_sizes: The width and height for which the labels were made, or zeros.
        units: For coordinates that are not in pixels, the number that spans the image.
        blanks: For each field whose blank cells are kept, a sentence on the first.
        problems: Bad files that are no sample.
        dropped: Bad boxes, whose images stay.
    """

    files: np.ndarray
    lines: np.ndarray
    names: np.ndarray
    skips_blanks: bool = False
    paths: dict[str, np.ndarray] = field(default_factory=dict)
    contents: dict[str, np.ndarray] = field(default_factory=dict)
    references: dict[str, np.ndarray] = field(default_factory=dict)
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    texts: dict[str, np.ndarray] = field(default_factory=dict)
    item_names: dict[str, list[str]] = field(default_factory=dict)
    boxes: BoxList | None = None
    splits: np.ndarray | None = None
    stated_sizes: np.ndarray | None = None
    units: dict[str, int] = field(default_factory=dict)
    blanks: dict[str, str] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    dropped: list[Problem] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def is_usable(self) -> np.ndarray:
        flags = np.ones(len(self), bool)
        flags[list(self.faults)] = False
        return flags

    def select(self, rows: np.ndarray) -> "Samples":
        """Return a copy of these rows, with their faults."""
        arrays = {name: getattr(self, name) for name in _BY_ROW}
        changes = {name: array[rows] for name, array in arrays.items() if array is not None}
        for name in _BY_KEY:
            changes[name] = {key: array[rows] for key, array in getattr(self, name).items()}
        faults, boxes = renumbered(self.faults, rows), self.boxes and self.boxes.select(rows)
        return dataclasses.replace(self, boxes=boxes, faults=faults, **changes)

    def coordinates(self) -> dict[str, np.ndarray]:
        """Return the arrays of x and y by batch key. Those of `boxes` have a row for each box."""
        found = {key: x for key, x in self.columns.items() if key in ("landmarks", "box")}
        if self.boxes:
            found |= {BOXES: self.boxes.records["box"], BOX_LANDMARKS: self.boxes.records["points"]}
        return found

    def classes(self, key: str) -> np.ndarray:
        """Return the samples' classes, or for `boxes` those of all boxes, without blanks."""
        found = self.boxes.records["label"] if self.boxes and key == BOXES else self.columns[key]
        return found[found != BLANK_CLASS]

    def where(self, row: int) -> str:
        return f"{location(self.files[row], int(self.lines[row]))}: {printable(self.names[row])}"

    def problem(self, row: int, fault: Fault) -> Problem:
        return Problem(self.files[row], int(self.lines[row]), *fault)

    def skipped(self) -> list[Problem]:
        return [self.problem(row, fault) for row, fault in sorted(self.faults.items())]

    def skip_row(self, row: int, cause: str, message: str) -> None:
        """Give a sample a fault, unless it has one."""
        name = self.names[row]
        self.faults.setdefault(int(row), (cause, f"{name}: {message}" if name else message))

    def skip(self, is_bad: np.ndarray | np.bool_, cause: str, message: str) -> None:
        for row in np.flatnonzero(is_bad).tolist():
            self.skip_row(row, cause, message)

    def note_blanks(self, key: str, is_blank: np.ndarray, message: str) -> None:
        """Note the first usable sample with a blank in this field, or skip all that have one."""
        if self.skips_blanks:
            self.skip(is_blank, "blank", f"{message} Fill that in.")
        elif key not in self.blanks and (is_blank := is_blank & self.is_usable).any():
            self.blanks[key] = f"{self.where(int(is_blank.argmax()))}: {printable(message, 600)}"


def renumbered(faults: Mapping[int, Fault], rows: np.ndarray) -> dict[int, Fault]:
    """Return the faults of these rows, each under its row's place among them."""
    places = np.flatnonzero(np.isin(rows, list(faults))).tolist()
    return {place: faults[int(rows[place])] for place in places}


def object_array(values: Iterable[object]) -> np.ndarray:
    return np.fromiter(values, object)


def spread(rows: np.ndarray | Sequence[int], most: int) -> np.ndarray:
    """Return at most so many of these row numbers, evenly spaced."""
    places = np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(np.int64)
    return np.asarray(rows, np.int64)[places]
