"""The source that label files and folders make: from the flags that name it to its samples."""

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE, Field, Schema
from loader_server.fields.table import ROLES, num_points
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
from loader_server.sources.boxes import label_files, numbering, unread
from loader_server.sources.conforming import (
    check_boxes,
    check_columns,
    conform,
    conform_points,
    order_like,
)
from loader_server.sources.formats import detect, siblings
from loader_server.sources.like import Reading
from loader_server.sources.readers import Files
from loader_server.sources.roles.overrides import Overrides, parse_blank, parse_column
from loader_server.sources.source import Source
from loader_server.sources.storage import tars, tree
from loader_server.sources.table import Problem, Table, schema_of
from loader_server.sources.watch import Watch

SHARD_FORMATS = ("webdataset", "parquet")
FORMATS = (*detect.FORMATS, *SHARD_FORMATS)


@dataclass(frozen=True)
class ListSpec:
    """The flags of the same names. Paths are absolute, or URLs without their secrets.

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
    per_image: bool = False

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise LoaderError(
                f"--format must be one of {', '.join(FORMATS)}, not {printable(self.format)}."
            )
        self.overrides(None)
        parse_assumptions(self.assume)

    @property
    def start(self) -> str:
        """The folder where relative paths start."""
        first = self.lists[0]
        return self.root or (first if tree.is_folder(first) else os.path.dirname(first))

    def overrides(self, like: Reading | None) -> Overrides:
        columns = tuple(map(parse_column, self.columns))
        knows_classes = bool(self.classes or like and like.names("label"))
        per_image = self.per_image or bool(like and like.field(BOXES))
        return Overrides(columns, parse_blank(self.blank), like, knows_classes, per_image)


def open_list(
    spec: ListSpec,
    mask_values: str = "auto",
    like: Reading | None = None,
    watch: Watch | None = None,
) -> Source:
    """`like` is how `spec.like` was read. `watch` may already hold the files that told so."""
    watch = watch or Watch()
    table = _find_files(read_labels(spec, watch, like), spec, watch, like)
    schema = pixel_fields.settle(table, Files(), mask_values, like)
    for archive in tree.archives_in_use():
        watch.add(archive.path)
        table.problems += [
            Problem(archive.path, 0, *tars.leads_out(name)) for name in archive.refused
        ]
    for key in ("label", BOXES):
        if like and not spec.classes and (theirs := like.field(key)):
            # Classes that are only numbers are as many as there, even if the highest is missing.
            schema = Schema(replace(f, span=theirs.span) if f.name == key else f for f in schema)
    return Source(table, schema, watch)


def read_labels(spec: ListSpec, watch: Watch, like: Reading | None = None) -> Table:
    """All that the label files say, without a look at any image.

    A second file whose kind is not known yet is in `files` under `table.SECOND`.
    """
    return _read_labels(spec, watch, spec.overrides(like))


def reading_of_list(path: str, spec: ListSpec, mask_values: str, watch: Watch) -> Reading:
    """How the list or folder at `path` is read with the flags of `spec`."""
    if not tree.exists(path):
        raise LoaderError(f"--like {printable(path)} does not exist. Give a list or a store.")
    first = spec.lists[0]
    is_alike = tree.is_folder(path) == tree.is_folder(first) and _ending(path) == _ending(first)
    other = dataclasses.replace(
        spec, lists=(path,), root=None, format=spec.format if is_alike else None
    )
    # A flag may be meant for a column that only the first list has.
    table = _read_labels(other, watch, other.overrides(None), flags_must_match=False)
    # Labels alone settle most lists, and then the other's images need not be here.
    if table.files or table.fractions or table.format == "images" or _awaits_boxes(table):
        try:
            table = _find_files(table, other, watch, None)
        except roots.FilesNotFound:
            if spec.root is None or tree.is_folder(path):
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
    if num_points(schema):
        pairs = mirror.of_table(None, table)
    return Reading(table.format, table.roles, tuple(fields), pairs, table.assumed.all())


def _ending(path: str) -> str:
    return "" if tree.is_folder(path) else os.path.splitext(path)[1].lower()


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
        # What stands in the images' own label files is read once the images are found.
        later = ["landmarks"] if _reads_siblings(table, spec, like) else []
        later += [BOXES] if table.format == "images" or _awaits_boxes(table) else []
        like = replace(like, schema=tuple(f for f in like.schema if f.name not in later))
        table = conform(_not_empty(table), like, flagged)
    field_limits.trim(table)
    return _not_empty(table)


def _with_numbered_classes(
    table: Table, spec: ListSpec, watch: Watch, like: Reading | None
) -> Table:
    """`--classes` speaks of the boxes' classes, where there are boxes."""
    if table.boxes is None and not _awaits_boxes(table):
        return numberer(spec.classes, watch, like.field("label") if like else None)(table)
    if table.boxes is not None:
        _settle_boxes(table, spec, watch, like)
    return numberer(None, watch, like.field("label") if like else None)(table)


def numberer(names: str | None, watch: Watch, theirs: Field | None) -> Callable[[Table], Table]:
    if names:
        return functools.partial(
            classes.number_classes, known=classes.read_class_names(names, watch)
        )
    if theirs:
        return functools.partial(classes.number_classes_like, other=theirs)
    return classes.number_classes


def _settle_boxes(table: Table, spec: ListSpec, watch: Watch, like: Reading | None) -> None:
    theirs = like.field(BOXES) if like else None
    numbering.number(table, numberer(spec.classes, watch, theirs))
    if theirs:
        conform_points(table, theirs)


def _awaits_boxes(table: Table) -> bool:
    return table.format in label_files.FORMATS and table.boxes is None


def _reads_siblings(table: Table, spec: ListSpec, like: Reading | None) -> bool:
    """Whether the images may have their points in files beside them."""
    if table.format != "images" or spec.format == "images" or "landmarks" in table.columns:
        return False
    return like is None or spec.format == "sibling" or like.field("landmarks") is not None


def _find_files(table: Table, spec: ListSpec, watch: Watch, like: Reading | None) -> Table:
    """Resolve the paths, read the label files beside the images, and make fractions pixels."""
    first = spec.lists[0]
    if spec.root and tree.is_folder(first) and table.boxes is None:
        raise LoaderError(f"{printable(first)} is a folder of images, so it takes no --root.")
    root = roots.Root(spec.start, watch)
    if table.usual_roots and not spec.root:
        root = roots.usual_root(table, root, watch)
    table = _with_boxes(_not_empty(roots.resolve(table, root)), spec, watch, like)
    table = _with_siblings(table, spec, watch, like)
    if not spec.format and not like:
        unread.doubt(table, watch)
    check_boxes(table, spec.per_image, like)
    positions.settle_units(table)
    return _not_empty(pixel_fields.in_pixels(table, Files(), watch)) if table.fractions else table


def _with_boxes(table: Table, spec: ListSpec, watch: Watch, like: Reading | None) -> Table:
    """From YOLO's or VOC's file for each image, if the images have those."""
    name = table.format if _awaits_boxes(table) else None
    if table.format == "images" and spec.format in label_files.FORMATS:
        name = spec.format
    elif table.format == "images" and not spec.format and (not like or like.field(BOXES)):
        name = label_files.detect(list(map(os.fsdecode, table.references[IMAGE])), watch)
    if name is None:
        return table
    table = _not_empty(label_files.read(table, name, bool(spec.format), watch))
    _settle_boxes(table, spec, watch, like)
    return table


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
