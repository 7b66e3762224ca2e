"""The flags that name a source and say how it is read, and what `--like` adds to them."""

import contextlib
import os
from dataclasses import dataclass

import msgspec

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server.fields.mirror import Mirror
from loader_server.sources.assumptions import parse_assumptions
from loader_server.sources.column_flags import parse_column
from loader_server.sources.reading.table import FORMATS
from loader_server.storage import tree


@dataclass(frozen=True)
class ListSpec:
    """The flags of the same names. Paths are absolute, or URLs without their secrets.

    Attributes:
        format: The format of the first list. The others are detected.
        columns: The words of `--column`, each NAME=ROLE.
        assume: The words of `--assume`, each NAME=VALUE.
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
        if self.format not in (None, *FORMATS):
            raise LoaderError(
                f"--format must be one of {', '.join(FORMATS)}, not {printable(self.format)}."
            )
        check_blank(self.blank)
        for word in self.columns:
            parse_column(word)
        parse_assumptions(self.assume)

    @property
    def start(self) -> str:
        """The folder where relative paths start."""
        first = os.getcwd() if scheme_of(self.lists[0]) == DATASET else self.lists[0]
        return self.root or (first if tree.is_folder(first) else os.path.dirname(first))


def check_blank(word: str | None) -> None:
    with contextlib.suppress(ValueError):
        if word is None or word.lower() == "skip" or not abs(float(word)) >= 1e30:
            return
    raise LoaderError(f"--blank must be skip, nan or a finite number, not {printable(word)}.")


def filling(blank: str | None) -> float | None:
    """Return the number that `--blank` puts in place of a blank, if it gives one."""
    return None if blank is None or blank.lower() == "skip" else float(blank)


class Reading(msgspec.Struct, frozen=True):
    """The part of a `ColumnMap` that a store keeps, and that `--like` applies to other data.

    Attributes:
        roles: Each column's role by its name. A store of format 1 has none.
        assumed: The values of `--assume`.
    """

    format: str
    roles: dict[str, str]
    schema: tuple[Field, ...]
    mirror: Mirror
    assumed: dict[str, str] = {}

    def field(self, name: str) -> Field | None:
        return next((field for field in self.schema if field.name == name), None)
