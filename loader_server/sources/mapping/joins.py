"""Join further lists to the first, on the image's path or on an id."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE
from loader_server.sources import column_names
from loader_server.sources.assumptions import unsettled
from loader_server.sources.mapping.column_map import ColumnRole, Join
from loader_server.sources.mapping.columns import Column
from loader_server.sources.mapping.roles import Roles
from loader_server.storage.roots import stem_of

# These are the ways to write an image's name, from the most exact one.
_SPELLINGS: dict[str, Callable[[str], str]] = {
    "path": os.path.normpath,
    "stem": lambda path: stem_of(os.path.normpath(path)),
}


def _ids(roles: Roles) -> list[Column]:
    """Return the columns beside the image that could name it, with a bare `id` last."""
    others = [x for x in roles.columns if x not in roles.having(IMAGE, "label")]
    named = [x for x in others if column_names.names_path(x.name) or x.name == "1"]
    return sorted(named, key=lambda column: column.words == ("id",))


def _candidates(first: Roles, joined: Roles) -> Iterator[tuple[Column, Column, str]]:
    image, other = first.having(IMAGE)[0], joined.having(IMAGE)[0]
    yield image, other, "path"
    yield from ((column, other, "path") for column in _ids(first))
    yield from ((image, column, "path") for column in _ids(joined))
    yield image, other, "stem"


def find_join(first: Roles, joined: Roles) -> Join:
    for column, other, spelling in _candidates(first, joined):
        spell = _SPELLINGS[spelling]
        if not set(map(spell, column.paths())).isdisjoint(map(spell, other.paths())):
            return Join(column.name, other.name, spelling)
    image, other = first.having(IMAGE)[0], joined.having(IMAGE)[0]
    later = " If they name a later shard's, pass --assume fields=SHARD:ROW with one of those."
    raise LoaderError(
        f"{other.rows.where()}: {printable(other.paths(1)[0])} and the rows below name none of the "
        f"images of {image.rows.where()}, such as {printable(image.paths(1)[0])}. Joined lists "
        "must write their paths alike, or share a column of ids."
        + (later if image.rows.is_shard else "")
    )


def give_partitions(lists: Sequence[Roles]) -> None:
    """Read a headerless list of 0, 1 and 2 as splits, where it would not be the classes."""
    # Beside a list of ids and paths, the first that is joined gives the classes.
    of_classes = lists[1] if _ids(lists[0]) and not lists[0].having("label") else lists[0]
    for roles in lists:
        labels = [x for x in roles.having("label") if roles.given[x].origin != "flag"]
        if roles.has_header or not labels or (written := {*labels[0].distinct}) - {"0", "1", "2"}:
            continue
        file = labels[0].rows.files[0]
        is_called = re.search("partition|split|eval", os.path.basename(file), re.IGNORECASE)
        if not is_called and roles in (lists[0], of_classes):
            continue
        is_clear = (is_called or of_classes.having("label")) and written != {"0", "1"}
        if not is_clear and "train" not in roles.flags.assumed:
            doubt = (
                f"{printable(file)} may be a partition, in which 0 is usually train, but 1 is in "
                "CUB. If it holds classes, add the header row 'path label'"
            )
            raise unsettled(doubt, "train")
        roles.give(labels, "split", "it is joined, and holds 0, 1 and 2")


class JoinedList:
    """A further list, with its rows by their keys.

    A sample that it lacks has blanks in its fields. If the list chooses samples, by their splits or
    by naming nothing but them, such a sample is skipped instead.
    """

    def __init__(self, columns: list[Column], join: Join, uses: Sequence[ColumnRole]) -> None:
        self._chooses = len(uses) == 1 or any(use.role == "split" for use in uses)
        self._columns, self._join, self._spell = columns, join, _SPELLINGS[join.spelling]
        key = next(column for column in columns if column.name == join.joined_column)
        self._rows = key.rows
        self._places: dict[str, int] = {}
        for row, path in enumerate(key.paths()):
            if path and self._places.setdefault(self._spell(path), row) != row:
                raise LoaderError(
                    f"{key.rows.where(row)}: {printable(path)} is listed twice, so it cannot be "
                    "joined. Remove one, or make this file the first --list."
                )

    def beside(self, first: list[Column]) -> list[Column]:
        """Return its columns in the order of the first list's rows."""
        paths = next(x for x in first if x.name == self._join.first_column).paths()
        matches = np.array([self._places.get(self._spell(path), -1) for path in paths], np.int64)
        faults, lacking, rows = {}, {}, self._rows
        for row in np.flatnonzero((matches < 0) | np.isin(matches, list(rows.faults))).tolist():
            match = int(matches[row])
            if match < 0 and not self._chooses:
                lacking[row] = f"It has no row in {rows.files[0]}."
            else:
                why = f" {rows.where(match)}: {rows.faults[match][1]}" if match >= 0 else ""
                message = f"{paths[row]} has no usable row in {rows.files[0]}.{why}"
                faults[row] = "not in a joined list", message
        indices = pa.array(matches, mask=matches < 0)
        taken = dataclasses.replace(rows.taking(indices, faults), lacking=lacking)
        return [column.taking(indices, taken) for column in self._columns]
