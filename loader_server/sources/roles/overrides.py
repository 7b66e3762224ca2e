"""The flags that overrule how a list is read: `--column`, `--blank`, `--like` and the like."""

import fnmatch
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES
from loader_server.fields.table import ROLES
from loader_server.sources.column_names import are_numbers, find, listed
from loader_server.sources.like import Reading
from loader_server.sources.table import Table

COLUMN_ROLES = (*(key for key in ROLES if key != BOXES), "split", "tags", "text", "integer", "skip")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


@dataclass(frozen=True)
class ColumnFlag:
    name: str
    role: str

    def __str__(self) -> str:
        return column_flag(self.name, self.role)

    def columns(self, names: Sequence[str]) -> Sequence[int]:
        """The indices of the columns that it stands for."""
        return self.named(names) or self._matched(names)

    def named(self, names: Sequence[str]) -> Sequence[int]:
        """The columns that it names one by one, and not with a glob."""
        if found := find(self.name, names):
            return found
        if numbers := _RANGE.fullmatch(self.name):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            return range(first - 1, last) if first >= 1 and last <= len(names) else ()
        return ()

    def _matched(self, names: Sequence[str]) -> list[int]:
        if are_numbers(names):
            return []
        exact = [at for at, name in enumerate(names) if fnmatch.fnmatchcase(name, self.name)]
        glob = self.name.casefold()
        return exact or [
            at for at, name in enumerate(names) if fnmatch.fnmatchcase(name.casefold(), glob)
        ]


def column_flag(name: str, role: str) -> str:
    """The flag as it must be typed into a shell."""
    return f"--column {printable(shlex.quote(f'{name}={role}'))}"


def column_flags(columns: Sequence[tuple[int, str]], role: str) -> str:
    """For columns by index and name. A long run, or one without names, becomes a range."""
    runs: list[list[tuple[int, str]]] = []
    for column in sorted(columns):
        if runs and runs[-1][-1][0] == column[0] - 1:
            runs[-1].append(column)
        else:
            runs.append([column])
    names = []
    for run in runs:
        if len(run) > 4 or len(run) > 1 and not all(name for _, name in run):
            names.append(f"{run[0][0] + 1}-{run[-1][0] + 1}")
        else:
            names += [name or str(at + 1) for at, name in run]
    return " ".join(column_flag(name, role) for name in names)


def parse_column(word: str) -> ColumnFlag:
    name, _, role = (part.strip() for part in word.rpartition("="))
    if not name or role not in COLUMN_ROLES:
        raise LoaderError(
            f"--column {printable(word)} must be NAME=ROLE. NAME is a header, a glob, or a number "
            f"or range from 1. ROLE is one of {', '.join(COLUMN_ROLES)}."
        )
    return ColumnFlag(name, role)


def parse_blank(word: str | None) -> Decimal | None:
    """The number that an empty cell gives, which may be NaN. None skips the sample."""
    if word is None or word.lower() == "skip":
        return None
    try:
        number = Decimal(word)
        if math.isnan(number) or abs(float(number)) < 1e30:
            return number
    except (ArithmeticError, ValueError):
        pass
    raise LoaderError(f"--blank must be skip, nan or a finite number, not {printable(word)}.")


@dataclass(frozen=True)
class Overrides:
    """`knows_classes` says that `--classes` or `--like` names them, so none is a guess."""

    columns: tuple[ColumnFlag, ...] = ()
    blank: Decimal | None = None
    like: Reading | None = None
    knows_classes: bool = False
    per_image: bool = False

    def flagged(self, names: Sequence[str], globs: bool = True) -> dict[int, str]:
        """The roles that `--column` gives, by index. Later flags win."""
        return {
            at: flag.role
            for flag in self.columns
            for at in (flag.columns(names) if globs else flag.named(names))
        }

    def roles_of(self, names: Sequence[str]) -> dict[int, str]:
        """The roles that `--column` or else `--like` gives, by index."""
        return (self.like.roles_of(names) if self.like else {}) | self.flagged(names)

    def by_name(self, headers: Sequence[list[str]]) -> dict[str, str]:
        """The roles that `--column` gives, by the name of a column here or in `--like`'s data."""
        roles = {}
        if self.like:
            theirs = list(self.like.column_roles)
            flags = Overrides(tuple(flag for flag in self.columns if not flag.name[0].isdigit()))
            roles = {theirs[at]: role for at, role in flags.flagged(theirs).items()}
        for header in headers:
            names = self.like.spelled(header) if self.like else header
            roles |= {names[at]: role for at, role in self.flagged(header).items()}
        return roles

    def check_matches(self, tables: Sequence[Table]) -> None:
        """Refuse a `--column` that stands for no column, here or in `--like`'s data."""
        theirs = list(self.like.column_roles) if self.like else []
        for flag in self.columns:
            is_theirs = not flag.name[0].isdigit() and flag.columns(theirs)
            if not is_theirs and not any(flag.columns(x.header) for x in tables if x.roles):
                found = " ".join(f"{printable(x.file)} {_columns_of(x)}." for x in tables)
                raise LoaderError(
                    f"{flag} matches no column. {found} Correct the flag, or leave it out."
                )

    def expects(self, name: str) -> bool:
        """Whether a flag speaks of a column of this very name."""
        theirs = self.like.column_roles if self.like else ()
        return bool(find(name, [*(flag.name for flag in self.columns), *theirs]))


def _columns_of(table: Table) -> str:
    if not table.header:
        return f"is read as {table.format}, in which no column can be given a role"
    if are_numbers(table.header):
        return f"has no header, so its columns are the numbers 1 to {len(table.header)}"
    return f"has the columns {listed(table.header)}"


NO_OVERRIDES = Overrides()
