"""The flags that name a source and say how it is read. Importing this loads no reader."""

import contextlib
import fnmatch
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS, RENUMBER, Field
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server.codecs.settings import Decoding
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import EXTRA_ROLES, ROLES
from loader_server.sources.notation import are_numbers
from loader_server.sources.reading.table import FORMATS
from loader_server.storage import tree

# These are the names of `--assume`, each with its values. An empty tuple allows any.
CHOICES: dict[str, tuple[str, ...]] = {
    "box": ("xyxy", "xywh", "cxcywh", "yxyx"),
    "points": ("xy", "xyv", "xyz"),
    "coordinates": ("pixels", "fractions", "percent"),
    "zeros": ("missing", "points"),
    "skeleton": (),
    "yolo": ("pose", "polygon", "box"),
    "trailing": ("0", "1", "2"),
    "train": ("0", "1"),
    "exif": ("apply", "ignore"),
    "alpha": ("drop", "mask"),
    "bits": tuple(map(str, range(1, 17))),
    "bands": ("first", "last"),
    "pixels": ("rgb", "mixed"),
    "holes": ("keep", "zero"),
    "decimal": ("point", "comma"),
    "hash": ("comment", "sample"),
    "skipped": ("renumber",),
    "ending": (),
    "encoding": (),
}
COLUMN_ROLES = (*ROLES, *EXTRA_ROLES, BOX_LABELS, BOX_CROWD, BOX_LANDMARKS)
COLUMN_ROLES += ("split", "tags", "text", "integer", "skip")


@dataclass(frozen=True)
class ListSpec:
    """A source, as its flags give it. Paths are absolute, or URLs without their secrets.

    `format` speaks of the first list alone. `columns` and `assume` have each NAME=VALUE as typed.
    """

    lists: tuple[str, ...]
    root: str | None = None
    format: str | None = None
    classes: str | None = None
    columns: tuple[str, ...] = ()
    like: str | None = None
    blank: str | None = None
    assume: tuple[str, ...] = ()
    per_image: bool = False

    def __post_init__(self) -> None:
        _check_choice("--format", self.format, FORMATS)
        check_blank(self.blank)
        self.parsed()

    def parsed(self) -> tuple[tuple["ColumnFlag", ...], dict[str, str]]:
        """Return `--column` and `--assume`, without `skipped`, which changes nothing in a store."""
        assumed = parse_assumptions(word for word in self.assume if word != RENUMBER)
        return tuple(map(parse_column, self.columns)), assumed

    @property
    def start(self) -> str:
        """The folder where relative paths start."""
        first = os.getcwd() if scheme_of(self.lists[0]) == DATASET else self.lists[0]
        return self.root or (first if tree.is_folder(first) else os.path.dirname(first))


class Reading(msgspec.Struct, frozen=True):
    """What a store keeps of how it was read, and `--like` applies to other data.

    `roles` has each column's role by its name. It is empty for a store of format 1.
    """

    format: str
    roles: dict[str, str]
    schema: tuple[Field, ...]
    mirror: Mirror
    assumed: dict[str, str] = {}

    def field(self, name: str) -> Field | None:
        return next((field for field in self.schema if field.name == name), None)


class ColumnFlag(NamedTuple):
    name: str
    role: str

    def __str__(self) -> str:
        return f"--column {printable(shlex.quote(f'{self.name}={self.role}'))}"

    def matched(self, names: Sequence[str], globs: bool = True) -> Sequence[int]:
        """Return the indices of the columns that it gives by name, parent, number or glob."""
        patterns = [re.escape(self.name) + r"(\Z|\.(?!\d+\Z))"]
        if globs and not are_numbers(names):
            patterns.append(fnmatch.translate(self.name))
        for pattern, case in itertools.product(patterns, (re.NOFLAG, re.IGNORECASE)):
            if found := [index for index, x in enumerate(names) if re.match(pattern, x, case)]:
                return found
        numbers = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", self.name)
        first, last = (int(numbers[1]), int(numbers[2] or numbers[1])) if numbers else (0, 0)
        return range(first - 1, last) if first >= 1 and last <= len(names) else ()


def parse_column(word: str) -> ColumnFlag:
    name, _, role = (part.strip() for part in word.rpartition("="))
    if not name or role not in COLUMN_ROLES:
        raise LoaderError(
            f"--column {printable(word)} must be NAME=ROLE. NAME is a header, a glob, or a number "
            f"or range from 1. ROLE is one of {', '.join(COLUMN_ROLES)}."
        )
    return ColumnFlag(name, role)


def column_flags(columns: Sequence[tuple[int, str]], role: str) -> str:
    """Return the flags for columns by number and name. A long or nameless run becomes a range."""
    names: list[str] = []
    for _, group in itertools.groupby(enumerate(sorted(columns)), lambda x: x[1][0] - x[0]):
        numbers, run = zip(*(column for _, column in group), strict=True)
        is_range = len(run) > 4 or len(run) > 1 and are_numbers(run)
        names += [f"{numbers[0]}-{numbers[-1]}"] if is_range else run
    return " ".join(str(ColumnFlag(name, role)) for name in names)


def parse_assumptions(words: Iterable[str]) -> dict[str, str]:
    assumed = {}
    for word in words:
        name, _, value = (part.strip() for part in word.partition("="))
        if name not in CHOICES or not value:
            names = ", ".join(CHOICES)
            raise LoaderError(f"--assume {printable(word)} must be NAME=VALUE, for one of {names}.")
        _check_choice(f"--assume {name}", value, CHOICES[name])
        assumed[name] = value
    try:
        b"a".decode(assumed.get("encoding", "utf-8"), "replace")
    except (LookupError, ValueError):
        raise LoaderError("--assume encoding must be a name such as cp1252 or gbk.") from None
    return assumed


def _check_choice(flag: str, value: str | None, choices: Sequence[str]) -> None:
    if choices and value not in (None, *choices):
        raise LoaderError(f"{flag} must be one of {', '.join(choices)}, not {printable(value)}.")


def check_blank(word: str | None) -> None:
    with contextlib.suppress(ValueError):
        if word is None or word.lower() == "skip" or not abs(float(word)) >= 1e30:
            return
    raise LoaderError(f"--blank must be skip, nan or a finite number, not {printable(word)}.")


def assume_flag(name: str, value: str) -> str:
    """Return the flag as it must be typed into a shell."""
    return f"--assume {printable(shlex.quote(f'{name}={value}'))}"


def ambiguous(doubt: str, name: str, *values: str) -> LoaderError:
    """Return the refusal that asks for `--assume` with one of these values, or of all."""
    flags = ", or ".join(assume_flag(name, value) for value in values or CHOICES[name])
    return LoaderError(f"{doubt}. Pass {flags}.")


def decoding_of(assumed: Mapping[str, str]) -> Decoding:
    given = {x: assumed[x] for x in ("exif", "alpha", "holes", "bands", "pixels") if x in assumed}
    return Decoding(bits=int(assumed.get("bits", 16)), **given)
