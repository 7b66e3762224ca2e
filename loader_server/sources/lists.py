"""The source that label files and folders make: the steps from its flags to its samples."""

import dataclasses
import os
from dataclasses import dataclass

from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE, Field, Schema
from loader_server.fields.table import ROLES, num_points
from loader_server.sources import (
    classes,
    conforming,
    field_limits,
    image_ids,
    join,
    mirror,
    pixel_fields,
    positions,
    roots,
)
from loader_server.sources.boxes import label_files, numbering, unread
from loader_server.sources.formats import detect, siblings
from loader_server.sources.like import Reading
from loader_server.sources.readers import Files
from loader_server.sources.request import Request
from loader_server.sources.source import Source
from loader_server.sources.spec import ListSpec
from loader_server.sources.table import Problem, Table, Unclear, schema_of
from loader_server.sources.watch import Watch
from loader_server.storage import snapshot, tars, tree


@snapshot.taken()
def open_list(
    spec: ListSpec,
    mask_values: str = "auto",
    like: Reading | None = None,
    watch: Watch | None = None,
) -> Source:
    """`like` is how `spec.like` was read. `watch` may already hold the files that told so."""
    watch = watch or Watch()
    steps = _Steps(spec, watch, like)
    table = steps.find_files(steps.read_labels())
    image_ids.add_field(table)
    schema = pixel_fields.settle(table, Files(), mask_values, like)
    for archive in tree.archives_in_use():
        watch.add(archive)
        table.problems += [
            Problem(archive, 0, *tars.leads_out(x)) for x in tree.refused_in(archive)
        ]
    for key in ("label", BOXES):
        if like and not spec.classes and (theirs := like.field(key)):
            # Classes that are only numbers are as many as there, even if the highest is missing.
            schema = Schema(replace(f, span=theirs.span) if f.name == key else f for f in schema)
    table.has_given_classes = bool(spec.classes or like)
    return Source(table, schema, watch)


@snapshot.taken()
def read_labels(spec: ListSpec, watch: Watch, like: Reading | None = None) -> Table:
    """All that the label files say, without a look at any image.

    A second file whose kind is not known yet is in `files` under `table.SECOND`.
    """
    return _Steps(spec, watch, like).read_labels()


def reading_of_list(path: str, spec: ListSpec, mask_values: str, watch: Watch) -> Reading:
    """How the list or folder at `path` is read with the flags of `spec`."""
    if not tree.exists(path):
        raise LoaderError(f"--like {printable(path)} does not exist. Give a list or a store.")
    told = spec.format if _ending(path) == _ending(spec.lists[0]) else None
    other = dataclasses.replace(spec, lists=(path,), root=None, format=told)
    # A flag may be meant for a column that only the first list has.
    table = _Steps(other, watch).read_labels(flags_must_match=False)
    # Labels alone settle most lists, and then the other's images need not be here.
    if table.files or table.fractions or table.format == "images" or _awaits_boxes(table):
        table = _find_under_either_root(table, other, spec.root, watch)
        schema = pixel_fields.settle(table, Files(), mask_values)
    else:
        schema = schema_of(table)
    fields = tuple(_settled(field, table, watch) for field in schema)
    pairs = mirror.of_table(None, table) if num_points(schema) else mirror.Mirror(None, None)
    return Reading(table.format, table.roles, fields, pairs, table.assumed.all())


def _ending(path: str) -> str | None:
    return None if tree.is_folder(path) else os.path.splitext(path)[1].lower()


def _find_under_either_root(table: Table, spec: ListSpec, root: str | None, watch: Watch) -> Table:
    try:
        return _Steps(spec, watch).find_files(table)
    except roots.FilesNotFound:
        if root is None or tree.is_folder(spec.lists[0]):
            raise
        return _Steps(dataclasses.replace(spec, root=root), watch).find_files(table)


def _settled(field: Field, table: Table, watch: Watch) -> Field:
    """With what a build would find out."""
    if field.reading == "auto":
        return replace(field, reading=pixel_fields.mask_reading(table, field, Files(), watch))
    if field.name == "label":
        return ROLES[field.name].kind.settled(field, table.columns, ())
    return field


@dataclass(frozen=True)
class _Steps:
    spec: ListSpec
    watch: Watch
    like: Reading | None = None

    def read_labels(self, flags_must_match: bool = True) -> Table:
        """Parse the lists, join them, number the classes, and fit them to `--like`."""
        spec, like = self.spec, self.like
        overrides, root = spec.overrides(like), roots.Root(spec.start, self.watch)
        first, *joined = spec.lists
        request = Request(first, root, self.watch, spec.format, overrides, spec.assumptions(like))
        tables = [detect.parse(request), *(_joined(request.for_joined(file)) for file in joined)]
        flagged = overrides.by_name([table.header for table in tables if table.roles])
        if flags_must_match:
            overrides.check_matches(tables)
        if like:
            conforming.check_columns(tables, like, flagged)
        table = self._number_classes(join.join(list(map(_not_empty, tables))))
        if like:
            table = conforming.conform(_not_empty(table), self._for_now(table, like), flagged)
        field_limits.trim(table)
        return self._finished(table)

    def find_files(self, table: Table) -> Table:
        """Resolve the paths, read the label files beside the images, and make fractions pixels."""
        table = _not_empty(roots.resolve(table, self._root_of(table)))
        if name := self._format_of_boxes(table):
            table = _not_empty(label_files.read(table, name, self.watch))
            self._number_boxes(table)
        table = self._with_siblings(table)
        if not self.spec.format and not self.like:
            unread.doubt(table, self.watch)
        conforming.check_boxes(table, self.spec.per_image, self.like)
        if not table.roles:
            table.assumed.read_as(table.format)
        positions.settle_units(table)
        if table.fractions:
            table = pixel_fields.in_pixels(table, Files(), self.watch)
        return self._finished(table)

    def _finished(self, table: Table) -> Table:
        if self.spec.format:
            table.confirm_format()
        return _not_empty(table)

    def _theirs(self, key: str) -> Field | None:
        return self.like.field(key) if self.like else None

    def _for_now(self, table: Table, like: Reading) -> Reading:
        """Without what stands in the images' own label files, which are read later."""
        later = {
            "landmarks": self._reads_siblings(table),
            BOXES: table.format == "images" or _awaits_boxes(table),
        }
        return replace(like, schema=tuple(x for x in like.schema if not later.get(x.name)))

    def _number_classes(self, table: Table) -> Table:
        """`--classes` speaks of the boxes' classes, where there are boxes."""
        if table.boxes is not None:
            self._number_boxes(table)
        names = self.spec.classes if table.boxes is None and not _awaits_boxes(table) else None
        return classes.numberer(names, self.watch, self._theirs("label"))(table)

    def _number_boxes(self, table: Table) -> None:
        theirs = self._theirs(BOXES)
        numbering.number(table, classes.numberer(self.spec.classes, self.watch, theirs))
        if theirs:
            conforming.conform_points(table, theirs)

    def _root_of(self, table: Table) -> roots.Root:
        first, root = self.spec.lists[0], roots.Root(self.spec.start, self.watch)
        if not self.spec.root:
            return roots.usual_root(table, root, self.watch) if table.usual_roots else root
        if tree.is_folder(first) and table.boxes is None:
            raise LoaderError(f"{printable(first)} is a folder of images, so it takes no --root.")
        return root

    def _format_of_boxes(self, table: Table) -> str | None:
        """If each image has a file of YOLO's or VOC's that is still to be read."""
        if table.format != "images":
            return table.format if _awaits_boxes(table) else None
        if self.spec.format:
            return self.spec.format if self.spec.format in label_files.FORMATS else None
        if self.like and not self._theirs(BOXES):
            return None
        return label_files.detect(list(map(os.fsdecode, table.references[IMAGE])), self.watch)

    def _reads_siblings(self, table: Table) -> bool:
        """Whether the images may have their points in files beside them."""
        if table.format != "images" or self.spec.format == "images" or "landmarks" in table.columns:
            return False
        return not self.like or self.spec.format == "sibling" or bool(self._theirs("landmarks"))

    def _with_siblings(self, table: Table) -> Table:
        if not self._reads_siblings(table):
            return table
        is_told = self.spec.format == "sibling" or self.like
        if not is_told and not siblings.mostly_have_labels(table, self.watch):
            return table
        table = _not_empty(siblings.read_siblings(table, self.watch))
        if self.like and (theirs := self._theirs("landmarks")):
            conforming.order_like(table, theirs, self.like, {})
        field_limits.trim(table)
        return table


def _joined(request: Request) -> Table:
    try:
        return detect.parse(request)
    except Unclear as error:
        raise LoaderError(f"{error} For --format, this file must be the first --list.") from None


def _awaits_boxes(table: Table) -> bool:
    return table.format in label_files.FORMATS and table.boxes is None


def _not_empty(table: Table) -> Table:
    if not len(table):
        reasons = "".join(f"\n{problem}" for problem in table.problems[:3])
        raise LoaderError(
            f"{printable(table.file)} gives no samples when it is read as {table.format}. "
            f"If that is the wrong format, pass --format.{reasons}"
        )
    return table
