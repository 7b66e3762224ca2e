"""Put the parts of a store together: its shards in order, and its description."""

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Field, Schema
from loader_server.fields.classes import Classes
from loader_server.sources import classes, stray_classes
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.roles.overrides import column_flag
from loader_server.sources.shards import doubts
from loader_server.sources.shards.naming import Shards
from loader_server.sources.shards.samples import FOLDER
from loader_server.sources.table import Table
from loader_server.store import index
from loader_server.store.manifest import Description
from loader_server.store.parts.making import distinct
from loader_server.store.parts.opening import Opening
from loader_server.store.parts.orders import Part, Plan


class Summary:
    """`whole` is all parts so far, as one."""

    def __init__(self) -> None:
        self.whole = Part()
        self._classes: set[str] = set()
        self._columns: set[str] = set()

    def add(self, part: Part) -> None:
        whole = self.whole
        whole.index += part.index
        whole.pixels += part.pixels
        whole.sources += part.sources
        whole.pixel_bytes += part.pixel_bytes
        whole.note_gap(part.gap)
        whole.tally.add(part.tally)
        whole.problems += part.problems
        whole.notes = distinct(whole.notes + part.notes)
        whole.folders = sorted({*whole.folders, *part.folders})[:2]
        whole.has_splits |= part.has_splits
        whole.numbered |= part.numbered
        whole.unlabelled += part.unlabelled
        if part.span:
            low, high = whole.span or part.span
            whole.span = min(low, part.span[0]), max(high, part.span[1])
        self._classes.update(part.classes)
        self._columns.update(part.columns)

    def _label(self, field: Field, plan: Plan) -> Field:
        pattern, (low, high) = plan.pattern, self.whole.span or (0, 0)
        if pattern.classes == "names":
            named = replace(field, names=tuple(sorted(self._classes)))
            return Classes().settled(named, {field.name: np.zeros(1, np.int64)}, ())
        names = field.names or pattern.class_names or classes.names_of_numbers(self.whole.numbered)
        theirs = plan.asked.like and not plan.asked.classes and plan.asked.like.field(field.name)
        high = max(high, len(names), theirs.span[1] if theirs else 0)
        return replace(field, names=tuple(names), span=(low, high))

    def _doubts(self, source: str, plan: Plan) -> list[str]:
        where, notes = printable(source), stray_classes.by_names(source, sorted(self._classes))
        keys = {field.name for field in plan.pattern.schema}
        if not plan.asked.spec.format and keys.isdisjoint(("label", "txt", FOLDER)):
            notes += doubts.of_folders(source, self.whole.folders)
        if not plan.asked.spec.format and self.whole.unlabelled:
            notes.append(doubts.of_unlabelled(source, self.whole.unlabelled, plan.asked.format))
        return notes + [
            f"{where}: no shard has the column {printable(column.name)}. Correct "
            f"{column_flag(column.name, column.role)}, or leave it out."
            for column in plan.pattern.columns
            if column.name not in self._columns
        ]

    def describe(
        self, source: str, shards: Shards, opening: Opening, plan: Plan, recipe: str
    ) -> Description:
        whole, pattern = self.whole, plan.pattern
        given = {name: x for name, x in pattern.assumed.items() if name not in opening.guessed}
        reading = Table(source, plan.asked.format, np.zeros(0, np.int64), [])
        reading.splits = reading.lines if whole.has_splits else None
        reading.roles, reading.remarks = opening.roles, opening.remarks
        reading.assumed = Assumptions(given, dict(opening.guessed))
        reading.has_given_classes = bool(plan.asked.classes or plan.asked.like)
        later = distinct(opening.warnings + whole.notes + self._doubts(source, plan))
        reading.notes = shards.doubts + opening.warnings + later
        schema = Schema(self._label(x, plan) if x.name == "label" else x for x in pattern.schema)
        tally, problems = whole.tally, whole.problems
        return index.describe(
            reading, schema, plan.settings, tally, opening.mirror, problems, whole.gap, recipe
        )
