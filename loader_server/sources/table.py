"""The table of samples that every source is read into, and its schema."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from loader_client.protocol import urls
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOXES, IMAGE, Field, Schema
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.objects import BoxList
from loader_server.fields.table import NUMBERS, OBJECTS, RESERVED, ROLES, TEXT
from loader_server.problems import Problem as Problem
from loader_server.problems import as_utf8 as as_utf8
from loader_server.problems import location as location
from loader_server.sources.assumptions import Assumptions, confirm_or

_T = TypeVar("_T")

# The batch keys that hold a file for each sample, beside the image.
FILE_KEYS = tuple(
    key for key, role in ROLES.items() if isinstance(role.kind, PixelKind) and key != IMAGE
)
# Stands for one of those keys until `--mask-values` or the files' content has told which.
SECOND = "second file"
# The most classes that get their numbers as names.
NAMED_NUMBERS = 1 << 20


class Unclear(LoaderError):
    """Several readings fit, and its advice names `--format`."""


@dataclass(frozen=True)
class Reason:
    """Why a column has its role, as `--column` spells that. `number` counts from 1."""

    file: str
    number: int
    name: str
    role: str
    why: str


@dataclass(frozen=True)
class Doubt:
    """What speaks against reading a file in its format. `otherwise` follows "or else"."""

    text: str
    otherwise: str

    def warning(self, confirming: str) -> str:
        return f"{self.text} {confirm_or(confirming, self.otherwise)}"


@dataclass
class Table:
    """Samples in their source's order.

    Attributes:
        lines: Each sample's line in `file`, or 0.
        paths: Each sample's name: its image's path as listed.
        columns: Label arrays by batch key or by their own name, with `labelled` beside `landmarks`.
        texts: Text fields by name.
        files: The other pixel fields by batch key, as listed.
        references: For each pixel field, the image too, what the source's reader takes.
        splits: Indices of `SPLITS`, or -1 for a sample in none.
        boxes: Each sample's boxes, where it may have any number.
        dropped: Why boxes were left out, whose images stay.
        stated_sizes: Width and height as the annotation has them, or 0.
        image_ids: The id that the annotation gives each image, or None. It may be empty.
        names: Of a field's classes, columns or points, by its key.
        roles: Each named column's role, as `--column` spells it. Coordinates are in their order.
        optional: The fields that are in a batch only on request.
        header: The list's columns, by name or else by number. Empty for a format without any.
        classes: Each sample's class as written, until it is numbered.
        class_names: The name of each class that is written as a number, until then.
        known_classes: All classes in their order, where the file lists them, until then.
        mirror_order: Which points swap in a mirror, where the file says so.
        usual_roots: Where its format's images lie, from the file's folder, if not there.
        ids: The columns that another list may be joined on, by name.
        fractions: The fields that are not in pixels yet. No source gives out such a table.
        doubts: The warnings that `--format` settles.
        notes: The warnings that name other flags. `assumed` has those of `--assume`.
        remarks: What is sure, and still worth a line in a report.
        has_given_classes: Whether `--classes` or `--like` gave the classes their numbers.
        left_out: How many rows `select` has left out.
        first_left_out: The number that the first of those had, and its line and name.
    """

    file: str
    format: str
    lines: np.ndarray
    paths: list[str]
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    references: dict[str, list[bytes]] = field(default_factory=dict)
    splits: np.ndarray | None = None
    boxes: BoxList | None = None
    dropped: list[Problem] = field(default_factory=list)
    stated_sizes: np.ndarray | None = None
    image_ids: list[object] = field(default_factory=list)
    names: dict[str, list[str]] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    header: list[str] = field(default_factory=list)
    classes: list[str] | None = None
    class_names: dict[str, str] = field(default_factory=dict)
    known_classes: list[str] = field(default_factory=list)
    mirror_order: list[int] | None = None
    usual_roots: list[str] = field(default_factory=list)
    ids: dict[str, list[str]] = field(default_factory=dict)
    fractions: list[str] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    assumed: Assumptions = field(default_factory=Assumptions)
    problems: list[Problem] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    has_given_classes: bool = False
    left_out: int = 0
    first_left_out: tuple[int, Problem] | None = None

    @classmethod
    def without_lines(cls, file: str, format_name: str, paths: list[str]) -> "Table":
        return cls(file, format_name, np.zeros(len(paths), np.int64), paths)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def warnings(self) -> list[str]:
        doubts = [each.warning(f"--format {self.format}") for each in self.doubts]
        return list(dict.fromkeys(doubts + self.notes + self.assumed.warnings))

    @property
    def keys(self) -> list[str]:
        """The names of its fields."""
        labels = [key for key in self.columns if key in ROLES or key not in RESERVED]
        boxes = [] if self.boxes is None else [BOXES]
        return [IMAGE, *self.files, *labels, *boxes, *self.texts]

    def is_spare(self, key: str) -> bool:
        """Whether the field came unasked: an optional text, or the exact copy of a value."""
        is_copy = key in self.columns and key not in RESERVED and self.roles.get(key) == "values"
        return is_copy or key in self.optional

    def select(self, rows: Sequence[int] | np.ndarray) -> "Table":
        """These rows. Names, problems and notes are shared with this table."""
        rows = np.asarray(rows, np.int64)
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(self))):
            return self
        numbers, first = rows.tolist(), self.first_left_out
        moved = int(np.append(rows != np.arange(len(rows)), True).argmax())
        if moved < (first[0] if first else len(self)):
            first = moved, self.problem(moved, "", self.paths[moved])

        def picked(values: list[_T]) -> list[_T]:
            return [values[row] for row in numbers]

        return dataclasses.replace(
            self,
            left_out=self.left_out + len(self) - len(rows),
            first_left_out=first,
            lines=self.lines[rows],
            paths=picked(self.paths),
            columns={key: column[rows] for key, column in self.columns.items()},
            texts={key: picked(texts) for key, texts in self.texts.items()},
            files={key: picked(files) for key, files in self.files.items()},
            references={key: picked(each) for key, each in self.references.items()},
            ids={key: picked(each) for key, each in self.ids.items()},
            splits=None if self.splits is None else self.splits[rows],
            boxes=None if self.boxes is None else self.boxes.select(rows),
            stated_sizes=None if self.stated_sizes is None else self.stated_sizes[rows],
            image_ids=self.image_ids and picked(self.image_ids),
            classes=None if self.classes is None else picked(self.classes),
        )

    def name_points(self, names: list[str]) -> None:
        """Its boxes' points, or else its own, if they are as many."""
        if self.boxes is not None:
            self.names[BOX_LANDMARKS] = names
        elif "landmarks" in self.columns and self.columns["landmarks"].shape[1] == len(names):
            self.names["landmarks"] = names

    def set_splits(self, splits: Sequence[int | None]) -> None:
        """If each sample has one."""
        self.splits = None if None in splits else np.array(splits, np.int64)

    def doubt(self, text: str, otherwise: str = "") -> None:
        self.doubts.append(Doubt(text, otherwise))

    def confirm_format(self) -> None:
        """A flag has named it, so its doubts are only remarks."""
        self.remarks += [each.text for each in self.doubts]
        self.doubts.clear()

    def problem(self, row: int, cause: str, message: str) -> Problem:
        return Problem(self.file, int(self.lines[row]), cause, message)

    def without(self, cause: str, faults: Mapping[int, str]) -> "Table":
        """Skip these rows, and report each with its fault, which follows the sample's name."""
        if not faults:
            return self
        for row, fault in faults.items():
            self.problems.append(self.problem(row, cause, f"{self.paths[row]}: {fault}"))
        return self.select([row for row in range(len(self)) if row not in faults])

    def remove(self, *keys: str) -> None:
        """Take fields out."""
        gone = set(keys)
        for key in gone:
            for values in (self.columns, self.texts, self.files, self.references, self.names):
                values.pop(key, None)
            for other in ROLES[key].kind.other_keys if key in ROLES else ():
                self.columns.pop(other, None)
        self.optional -= gone
        if BOXES in gone:
            self.boxes = None
        for name, role in self.roles.items():
            if role in gone or name in gone and role in ("text", "integer"):
                self.roles[name] = "skip"


def _refuse_secret_names(table: Table) -> None:
    for name in itertools.chain(table.header, *table.names.values()):
        if urls.public(name) != name:
            raise LoaderError(
                f"{printable(table.file)}: {printable(name)} would name a class or a column, and "
                "so its login or query would be stored. If its column names files, pass --column "
                "with mask or target_image, and their host as --root. Or else remove that part."
            )


def schema_of(
    table: Table, readings: Mapping[str, str] | None = None, scales: Mapping[str, int] | None = None
) -> Schema:
    """The table's fields. `readings` and `scales` are those of its pixel fields, by key."""
    readings, scales = readings or {}, scales or {}
    _refuse_secret_names(table)
    fields: list[Field] = []
    for key, role in ROLES.items():
        if isinstance(role.kind, PixelKind) and (key == IMAGE or key in table.files):
            fields.append(
                role.kind.field(key, role.drawn, readings.get(key, ""), scales.get(key, 1))
            )
        elif isinstance(role.kind, LabelKind) and key in table.columns:
            names = table.names.get(key, ())
            fields.append(role.kind.field(key, table.columns[key], names, role.drawn))
        elif role.kind is OBJECTS and table.boxes is not None:
            fields.append(OBJECTS.field(key, table.boxes, table.names.get(key, ()), role.drawn))
    for name, column in table.columns.items():
        if name not in RESERVED:
            numbers = NUMBERS.field(name, column, (), "")
            fields.append(replace(numbers, is_optional=name in table.optional))
    fields += [TEXT.field(name, name in table.optional) for name in table.texts]
    return Schema(fields)


def spread(count: int, most: int) -> list[int]:
    """At most that many evenly spaced numbers below `count`."""
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
