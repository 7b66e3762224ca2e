"""From a batch of a shard's samples to a table. The first batch sets the pattern for all."""

import dataclasses
import unicodedata
from dataclasses import dataclass
from typing import Literal

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, RENUMBER, Field, Schema
from loader_client.protocol.urls import DATASET
from loader_server.sources import classes, field_limits, pixel_fields, positions
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.columns.fill import read_columns
from loader_server.sources.conforming import conform
from loader_server.sources.formats.records import MOST_KEYS
from loader_server.sources.like import Reading
from loader_server.sources.readers import Carried
from loader_server.sources.roles.decide import Column, Decision
from loader_server.sources.rows.sheet import Sheet
from loader_server.sources.shards import agreement, roles, tags
from loader_server.sources.shards.samples import Header, Holds, Sample, SourceShard
from loader_server.sources.source import Source
from loader_server.sources.spec import ListSpec
from loader_server.sources.table import Problem, Table, schema_of
from loader_server.sources.watch import Watch
from loader_server.storage import tars

_NO_CLASS = "-1"


@dataclass(frozen=True)
class Asked:
    """What the flags say. `classes` are the names of `--classes`."""

    format: str
    spec: ListSpec
    like: Reading | None
    classes: list[str]
    mask_values: str

    def __post_init__(self) -> None:
        # A part's key is made of this, and how a trainer counts changes no part.
        words = tuple(word for word in self.spec.assume if word != RENUMBER)
        object.__setattr__(self, "spec", dataclasses.replace(self.spec, assume=words))


@dataclass(frozen=True)
class Pattern:
    """How the first samples were read.

    Attributes:
        names: The columns, in their order.
        classes: Whether rows keep a class's number as written, its name, or a number that a flag
            has given it.
        class_names: Those that the shards themselves have for their numbers.
        schema: With nothing that a later shard could add.
    """

    names: list[str]
    columns: list[Column]
    classes: Literal["numbers", "names", "told"]
    class_names: list[str]
    assumed: dict[str, str]
    schema: tuple[Field, ...] = ()


def _sheet(shard: SourceShard, samples: list[Sample], names: list[str]) -> Sheet:
    rows = ([sample.cells.get(name, "") for name in names] for sample in samples)
    return Sheet(shard.path, 0, names, rows, [x.number for x in samples], has_names=True)


def _usable(
    shard: SourceShard, batch: list[Sample], columns: list[Column]
) -> tuple[list[Sample], list[Problem]]:
    needed = [each for each in columns if each.role in (*roles.FILE_ROLES, "label")]
    usable, problems = [], []
    is_tar = shard.path.lower().endswith(tars.ENDINGS)
    apart = " If it is elsewhere in the tar, pack that with `tar --sort=name`." * is_tar
    for sample in batch:
        fault = sample.fault
        for column in needed:
            if not fault and not sample.cells.get(column.name):
                name = sample.cells.get(needed[0].name) or sample.name
                cause = "no image" if column.role == IMAGE else "bad field"
                fault = cause, f"{name} has no {column.name}. Add it, or remove the sample.{apart}"
        if fault:
            problems.append(Problem(shard.path, sample.number, *fault))
        else:
            usable.append(sample)
    return usable, problems


def first(
    asked: Asked, shard: SourceShard, header: Header, batch: list[Sample]
) -> tuple[Pattern, Source]:
    like, overrides = asked.like, asked.spec.overrides(asked.like)
    names = sorted(header.columns, key=lambda name: name != IMAGE)
    _check_count(asked, shard, names)
    # A flag may name a column that only later shards have.
    names += [x.name for x in overrides.columns if agreement.names_another(x, names, like)]
    if not (whole := [sample for sample in batch if not sample.fault]):
        raise agreement.no_samples(shard, _usable(shard, batch, [])[1])
    sheet = _sheet(shard, whole, names)
    sheet.files = {at for at, name in enumerate(names) if header.columns.get(name) is Holds.FILES}
    decision = roles.decide_roles(sheet, header, overrides)
    labels = [column.name for column in decision.having("label")]
    own_names = next(filter(None, map(header.class_names.get, labels)), [])
    assumed = asked.spec.assumptions(like)
    given = {**assumed.inherited, **assumed.given}
    pattern = Pattern(names, decision.columns, "told", own_names, given)
    table, reader, pattern = _read(asked, pattern, shard, header, batch, is_first=True)
    if not len(table):
        raise agreement.no_samples(shard, table.problems)
    table.notes[:0] = decision.warnings
    overrides.check_matches([table])
    field_limits.trim(table)
    schema = pixel_fields.settle(table, reader, asked.mask_values, like)
    is_open = pattern.classes != "told"
    own = [agreement.unnamed(x) if x.name == "label" and is_open else x for x in schema]
    pattern = dataclasses.replace(
        pattern,
        columns=roles.fixed(decision, table),
        assumed=table.assumed.all(),
        schema=tuple(own),
    )
    return pattern, Source(table, schema, header.watch, reader)


def _check_count(asked: Asked, shard: SourceShard, names: list[str]) -> None:
    if len(names) > MOST_KEYS:
        advice = "Write it with fewer, as one list may hold many numbers."
        if asked.format == "webdataset":
            advice += " If it is a packed folder, give it alone, with --format folder."
        raise LoaderError(
            f"{printable(shard.path)}: {len(names)} columns are past the limit of {MOST_KEYS}. "
            f"{advice}"
        )


def later(
    asked: Asked, pattern: Pattern, shard: SourceShard, header: Header, batch: list[Sample]
) -> Source:
    """Its schema is the pattern's, with the names of its own classes where rows keep those."""
    agreement.check_header(shard, header, pattern.names, pattern.columns, asked.spec)
    agreement.check_class_names(shard, header, pattern.columns, pattern.class_names)
    table, reader, _ = _read(asked, pattern, shard, header, batch)
    schema = Schema(pattern.schema)
    if len(table):
        agreement.fit(table, schema, pattern.columns)
        own = schema_of(table).get("label")
        schema = Schema(own if own and x.name == "label" else x for x in schema)
    return Source(table, schema, Watch(), reader)


def _read(
    asked: Asked,
    pattern: Pattern,
    shard: SourceShard,
    header: Header,
    batch: list[Sample],
    is_first: bool = False,
) -> tuple[Table, Carried, Pattern]:
    usable, problems = _usable(shard, batch, pattern.columns)
    reader = Carried({}, {})
    table = Table(shard.path, asked.format, np.zeros(0, np.int64), [])
    if usable:
        table = _table(asked, pattern, _sheet(shard, usable, pattern.names), header, usable)
    table.problems += problems
    if len(table) and table.classes is not None:
        if is_first and not asked.classes and not (asked.like and asked.like.field("label")):
            are_numbers = classes.are_numbers(table.classes)
            pattern = dataclasses.replace(pattern, classes="numbers" if are_numbers else "names")
        table = _with_labels(table, asked, pattern)
    if len(table) and asked.like:
        table = _conformed(table, asked, asked.like, pattern)
    if len(table):
        table = _with_files(table, usable, pattern.columns, reader)
    if table.splits is None and shard.split >= 0:
        table.splits = np.full(len(table), shard.split)
    return table, reader, pattern


def _conformed(table: Table, asked: Asked, like: Reading, pattern: Pattern) -> Table:
    table = conform(table, like, asked.spec.overrides(like).by_name([pattern.names]))
    if asked.spec.format:
        table.confirm_format()
    elif asked.format == DATASET:  # No --format names it.
        table.notes, table.doubts = table.notes + [each.text for each in table.doubts], []
    return table


def _table(
    asked: Asked, pattern: Pattern, sheet: Sheet, header: Header, samples: list[Sample]
) -> Table:
    named = [
        x
        for x in pattern.columns
        if x.role == "tags" and header.columns.get(x.name) is Holds.CLASSES
    ]
    columns = [dataclasses.replace(x, role="skip") if x in named else x for x in pattern.columns]
    overrides, assumed = asked.spec.overrides(asked.like), Assumptions(pattern.assumed)
    table = read_columns(
        sheet, Decision(columns, None, False, {}), asked.format, overrides, assumed
    )
    for column in named:
        table = tags.add(table, samples, column.name, header.class_names[column.name])
    return table


def _with_files(
    table: Table, samples: list[Sample], columns: list[Column], reader: Carried
) -> Table:
    by_number = {sample.number: sample for sample in samples}
    for column in columns:
        if column.role == IMAGE or column.role in table.files:
            references = table.references[column.role] = []
            for number in table.lines.tolist():
                references.append(reference := b"%d %d" % (number, column.at))
                content = by_number[number].files.get(column.name, b"")
                if isinstance(content, bytes):
                    reader.files[reference] = content
                else:
                    reader.faults[reference] = content
    positions.settle_units(table)
    return pixel_fields.in_pixels(table, reader, Watch()) if table.fractions else table


def _with_labels(table: Table, asked: Asked, pattern: Pattern) -> Table:
    assert table.classes is not None
    if pattern.classes == "names":
        table.classes = [unicodedata.normalize("NFC", name) for name in table.classes]
        table.known_classes = sorted(set(table.classes))
        return classes.number_classes(table)
    if pattern.class_names:
        table.class_names = {str(at): name for at, name in enumerate(pattern.class_names)}
        known = {*table.class_names, _NO_CLASS}
        past = f"is past the {len(table.class_names)} names of the classes. Correct it."
        strays = {
            row: f"the class {x} {past}" for row, x in enumerate(table.classes) if x not in known
        }
        table = table.without("unknown class", strays)
    if pattern.classes == "numbers":
        agreement.check_numbers(table)
        return classes.as_written(table)
    # Hugging Face's mark for a sample without a class is no class to look up.
    written = np.array(table.classes)
    unlabelled = table.lines[written == _NO_CLASS] if pattern.class_names else []
    table.classes = np.where(np.isin(table.lines, unlabelled), "0", written).tolist()
    if asked.classes:
        table = classes.number_classes(table, asked.classes)
    elif theirs := asked.like and asked.like.field("label"):
        table = classes.number_classes_like(table, theirs)
    table.columns["label"][np.isin(table.lines, unlabelled)] = -1
    return table
