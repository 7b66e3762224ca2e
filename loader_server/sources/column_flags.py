"""`--column NAME=ROLE`: which columns a flag names, and how a message spells one."""

import fnmatch
import itertools
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS
from loader_server.fields.table import EXTRA_ROLES, ROLES
from loader_server.sources.column_names import are_numbers

COLUMN_ROLES = (
    *(*ROLES, *EXTRA_ROLES, BOX_LABELS, BOX_CROWD, BOX_LANDMARKS),
    *("split", "tags", "text", "integer", "skip"),
)
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class ColumnFlag(NamedTuple):
    name: str
    role: str

    def __str__(self) -> str:
        return f"--column {printable(shlex.quote(f'{self.name}={self.role}'))}"

    def named(self, names: Sequence[str]) -> Sequence[int]:
        """Return the indices of the columns that it gives by name, by parent or by number."""
        for spell in (str, str.casefold):
            wanted = spell(self.name)
            if found := [i for i, x in enumerate(map(spell, names)) if _is_within(x, wanted)]:
                return found
        if numbers := _RANGE.fullmatch(self.name):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            return range(first - 1, last) if first >= 1 and last <= len(names) else ()
        return ()

    def matched(self, names: Sequence[str]) -> Sequence[int]:
        """Return the indices of the columns that it names, or else matches as a glob."""
        if (found := self.named(names)) or are_numbers(names):
            return found
        for spell in (str, str.casefold):
            glob = spell(self.name)
            found = found or [i for i, x in enumerate(names) if fnmatch.fnmatchcase(spell(x), glob)]
        return found


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}.") and not name[len(outer) + 1 :].isdigit()


def column_flags(columns: Sequence[tuple[int, str]], role: str) -> str:
    """Return the flags for columns by number and name. A long or nameless run becomes a range."""
    names = []
    for _, group in itertools.groupby(enumerate(sorted(columns)), lambda x: x[1][0] - x[0]):
        run = [column for _, column in group]
        if len(run) > 4 or len(run) > 1 and are_numbers([name for _, name in run]):
            names.append(f"{run[0][0]}-{run[-1][0]}")
        else:
            names += [name for _, name in run]
    return " ".join(str(ColumnFlag(name, role)) for name in names)


def parse_column(word: str) -> ColumnFlag:
    name, _, role = (part.strip() for part in word.rpartition("="))
    if not name or role not in COLUMN_ROLES:
        raise LoaderError(
            f"--column {printable(word)} must be NAME=ROLE. NAME is a header, a glob, or a number "
            f"or range from 1. ROLE is one of {', '.join(COLUMN_ROLES)}."
        )
    return ColumnFlag(name, role)
