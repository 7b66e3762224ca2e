"""The source that label files and folders make: from the flags that name it to its samples."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Schema
from loader_server.fields.table import ROLES
from loader_server.sources import (
    classes,
    field_limits,
    join,
    mirror,
    pixel_fields,
    positions,
    roots,
)
from loader_server.sources.assumptions import Assumptions, parse_assumptions, passed_on
from loader_server.sources.conforming import check_columns, conform, order_like
from loader_server.sources.formats import detect, siblings
from loader_server.sources.like import Reading
from loader_server.sources.readers import Files
from loader_server.sources.roles.overrides import Overrides, parse_blank, parse_column
from loader_server.sources.table import Table, schema_of
from loader_server.sources.watch import Watch


@dataclass(frozen=True)
class ListSpec:
    """The flags of the same names. Paths are absolute.

    Attributes:
        format: That of the first list. The others are detected.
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

    def __post_init__(self) -> None:
        if self.format not in (None, *detect.FORMATS):
            raise LoaderError(
                f"--format must be one of {', '.join(detect.FORMATS)}, not "
                f"{printable(self.format)}."
            )
        self.overrides(None)
        parse_assumptions(self.assume)

    @property
    def start(self) -> str:
        """The folder where relative paths start."""
        first = self.lists[0]
        return first if os.path.isdir(first) else self.root or os.path.dirname(first)

    def overrides(self, like: Reading | None) -> Overrides:
        columns = tuple(map(parse_column, self.columns))
        knows_classes = bool(self.classes or like and like.names("label"))
        return Overrides(columns, parse_blank(self.blank), like, knows_classes)


@dataclass(frozen=True)
class ListSource:
    table: Table
    schema: Schema
    watch: Watch

    @property
    def reader(self) -> Files:
        return Files()

    def chunks(self) -> Iterator[Table]:
        yield self.table

    def watched(self) -> dict[bytes, int]:
        return self.watch.versions()


def open_list(
    spec: ListSpec,
    mask_values: str = "auto",
    like: Reading | None = None,
    watch: Watch | None = None,
) -> ListSource:
    """`like` is how `spec.like` was read. `watch` may already hold the files that told so."""
    watch = watch or Watch()
    table = _find_files(read_labels(spec, watch, like), spec, watch, like)
    schema = pixel_fields.settle(table, Files(), mask_values, like)
    if like and not spec.classes and (theirs := like.field("label")):
        # Classes that are only numbers are as many as there, even if the highest is missing here.
        schema = Schema(replace(f, span=theirs.span) if f.name == "label" else f for f in schema)
    return ListSource(table, schema, watch)


def read_labels(spec: ListSpec, watch: Watch, like: Reading | None = None) -> Table:
    """All that the label files say, without a look at any image.

    A second file whose kind is not known yet is in `files` under `table.SECOND`.
    """
    return _read_labels(spec, watch, spec.overrides(like))


def reading_of_list(path: str, spec: ListSpec, mask_values: str, watch: Watch) -> Reading:
    """How the list or folder at `path` is read with the flags of `spec`."""
    if not os.path.exists(path):
        raise LoaderError(f"--like {printable(path)} does not exist. Give a list or a store.")
    first = spec.lists[0]
    is_alike = os.path.isdir(path) == os.path.isdir(first) and _ending(path) == _ending(first)
    other = dataclasses.replace(
        spec, lists=(path,), root=None, format=spec.format if is_alike else None
    )
    # A flag may be meant for a column that only the first list has.
    table = _read_labels(other, watch, other.overrides(None), flags_must_match=False)
    # Labels alone settle most lists, and then the other's images need not be here.
    if table.files or table.fractions or table.format == "images":
        try:
            table = _find_files(table, other, watch, None)
        except roots.FilesNotFound:
            if spec.root is None or os.path.isdir(path):
                raise
            table = _find_files(table, dataclasses.replace(other, root=spec.root), watch, None)
        schema = pixel_fields.settle(table, Files(), mask_values)
    else:
        schema = schema_of(table)
    fields = []
    for field in schema:
        if field.reading == "auto":
            reading = pixel_fields.mask_reading(table, field, Files(), watch)
            field = replace(field, reading=reading)
        elif field.name == "label":
            field = ROLES[field.name].kind.settled(field, table.columns, ())
        fields.append(field)
    pairs = mirror.Mirror(None, None)
    if "landmarks" in table.columns:
        pairs = mirror.of_table(None, table, table.names.get("landmarks", []))
    return Reading(table.format, table.roles, tuple(fields), pairs, table.assumed.all())


def _ending(path: str) -> str:
    return "" if os.path.isdir(path) else os.path.splitext(path)[1].lower()


def _read_labels(
    spec: ListSpec, watch: Watch, overrides: Overrides, flags_must_match: bool = True
) -> Table:
    like = overrides.like
    assumed = Assumptions(passed_on(like.assumed if like else {}) | parse_assumptions(spec.assume))
    root = roots.Root(spec.start, watch)
    tables = [
        detect.parse(file, None if at else spec.format, watch, overrides, root, assumed, not at)
        for at, file in enumerate(spec.lists)
    ]
    flagged = overrides.by_name([table.header for table in tables if table.roles])
    if flags_must_match:
        overrides.check_matches(tables)
    if like:
        check_columns(tables, like, flagged)
    table = _with_numbered_classes(join.join(list(map(_not_empty, tables))), spec, watch, like)
    if like:
        if _reads_siblings(table, spec, like):
            # Their points are read once the images are found.
            like = replace(like, schema=tuple(f for f in like.schema if f.name != "landmarks"))
        table = conform(_not_empty(table), like, flagged)
    field_limits.trim(table)
    return _not_empty(table)


def _with_numbered_classes(
    table: Table, spec: ListSpec, watch: Watch, like: Reading | None
) -> Table:
    if spec.classes:
        return classes.number_classes(table, classes.read_class_names(spec.classes, watch))
    if like and (theirs := like.field("label")):
        return classes.number_classes_like(table, theirs)
    return classes.number_classes(table)


def _reads_siblings(table: Table, spec: ListSpec, like: Reading | None) -> bool:
    """Whether the images may have their points in files beside them."""
    if table.format != "images" or spec.format == "images" or "landmarks" in table.columns:
        return False
    return like is None or spec.format == "sibling" or like.field("landmarks") is not None


def _find_files(table: Table, spec: ListSpec, watch: Watch, like: Reading | None) -> Table:
    """Resolve the paths, read the label files beside the images, and make fractions pixels."""
    first = spec.lists[0]
    if spec.root and os.path.isdir(first):
        raise LoaderError(f"{printable(first)} is a folder of images, so it takes no --root.")
    table = _not_empty(roots.resolve(table, roots.Root(spec.start, watch)))
    table = _with_siblings(table, spec, watch, like)
    positions.settle_units(table)
    return _not_empty(pixel_fields.in_pixels(table, Files(), watch)) if table.fractions else table


def _with_siblings(table: Table, spec: ListSpec, watch: Watch, like: Reading | None) -> Table:
    if not _reads_siblings(table, spec, like):
        return table
    if spec.format != "sibling" and not like and not siblings.mostly_have_labels(table, watch):
        return table
    table = _not_empty(siblings.read_siblings(table, watch))
    if like and (theirs := like.field("landmarks")):
        order_like(table, theirs, like, {})
    field_limits.trim(table)
    return table


def _not_empty(table: Table) -> Table:
    if not len(table):
        reasons = "".join(f"\n{problem}" for problem in table.problems[:3])
        raise LoaderError(
            f"{printable(table.file)} gives no samples when it is read as {table.format}. "
            f"If that is the wrong format, pass --format.{reasons}"
        )
    return table
