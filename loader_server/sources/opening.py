"""Open a source: locate it, read its first rows, make its `ColumnMap`, and find its files."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, RENUMBER, Field
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import ROLES
from loader_server.problems import Problem
from loader_server.sources import finding, paths
from loader_server.sources.assumptions import parse_assumptions
from loader_server.sources.column_flags import parse_column
from loader_server.sources.files import Files
from loader_server.sources.mapping import deciding, schema
from loader_server.sources.mapping.column_map import ColumnMap, Flags
from loader_server.sources.mapping.columns import columns_of
from loader_server.sources.reading import beside, foreign, source
from loader_server.sources.reading.class_names import read_class_names
from loader_server.sources.reading.folder import NoImages
from loader_server.sources.reading.rows import Request, Rows
from loader_server.sources.samples import Samples
from loader_server.sources.shards import locate, stream
from loader_server.sources.shards.stream import Start
from loader_server.sources.spec import ListSpec, Reading
from loader_server.storage import tars, tree
from loader_server.storage.watch import Watch

_READS_BESIDE = ("sibling", "yolo", "voc")


@dataclass(frozen=True)
class Source:
    """What a build starts from.

    Attributes:
        samples: All samples, or only the first ones if the source is in shards.
        rows: The rows of the first list, without their cells.
        start: Where the first samples come from, if the source is in shards.
    """

    column_map: ColumnMap
    samples: Samples
    rows: Rows
    watch: Watch
    start: Start | None = None
    files: Files = Files()
    mirror: Mirror = Mirror(None, None)
    remarks: Sequence[str] = ()
    lists: Sequence[str] = ()


def flags_of(spec: ListSpec, like: Reading | None, watch: Watch) -> Flags:
    # How a trainer counts samples changes nothing in a store.
    assumed = parse_assumptions(word for word in spec.assume if word != RENUMBER)
    columns = tuple(map(parse_column, spec.columns))
    classes = class_names(spec.classes, watch) if spec.classes else ()
    return Flags(spec.format, columns, assumed, spec.blank, spec.per_image, classes, like)


def class_names(path: str, watch: Watch) -> tuple[str, ...]:
    """Return the names of `--classes`, which may be a list with classes."""
    if (names := read_class_names(path, watch)) is None:
        names = read_labels(ListSpec((path,)), watch).samples.item_names.get("label")
    if not names:
        raise LoaderError(
            f"--classes {printable(path)} has no names of classes. Give another file."
        )
    return tuple(names)


def read_labels(
    spec: ListSpec, watch: Watch, like: Reading | None = None, checks_flags: bool = True
) -> Source:
    """Return what the label files say, without a look at any image that they only name."""
    flags = flags_of(spec, like, watch)
    with foreign.naming(spec.lists):
        return _read(spec, flags, watch, checks_flags)


def _read(spec: ListSpec, flags: Flags, watch: Watch, checks_flags: bool) -> Source:
    start, joined, shards = None, spec.lists[1:], locate.find(spec)
    # To learn where its paths start, a tar would be read through.
    root = os.path.dirname(spec.lists[-1]) if shards else spec.start
    request = Request(spec.lists[0], root, spec.format, flags.assumed, watch)
    if shards is None:
        try:
            rows = _with_files_beside(request, source.read(request))
        except NoImages:
            if (shards := locate.find(spec, in_folders=True)) is None:
                raise
    if shards is not None:
        rows, start = stream.first_rows(shards, spec.root, flags.assumed, watch)
        joined = shards.joined
    others = [source.read(dataclasses.replace(request, path=x, format=None)) for x in joined]
    column_map, samples = deciding.map_first([rows, *others], flags, start is None)
    if checks_flags:
        deciding.check_flags(column_map, rows, start is None)
    remarks = [remark for part in (rows, *others) for remark in part.remarks]
    rows = dataclasses.replace(rows, table=rows.table.select([]))
    return Source(
        column_map, samples, rows, watch, start, remarks=remarks, lists=(request.path, *joined)
    )


def _with_files_beside(request: Request, rows: Rows) -> Rows:
    """Give a list of bare paths the labels that lie in a file for each image."""
    first, *others = columns_of(rows, {})
    is_bare = first.name == "1" and not others or request.format in _READS_BESIDE
    if is_bare and first.hint.is_written:
        with contextlib.suppress(paths.FilesNotFound):  # A joined list may have the paths.
            listed = ["" if row in rows.faults else x for row, x in enumerate(first.paths())]
            found = paths.resolve(
                listed, [request.root], rows.where(), request.assumed, request.watch
            )
            return beside.attach(request, rows, list(map(os.fsdecode, found.files)))
    return rows


def with_files(opened: Source, spec: ListSpec) -> Source:
    """Find the files of the samples."""
    watch = opened.watch
    samples, files, remarks = opened.samples, Files(), list[str]()
    if opened.start:
        files = finding.find_held(samples, opened.start.folder_of(opened.start.first), watch)
    elif spec.root and tree.is_folder(spec.lists[0]) and not samples.boxes and not samples.lines[0]:
        raise LoaderError(
            f"{printable(spec.lists[0])} is a folder of images, so it takes no --root."
        )
    else:
        folders = [spec.root] if spec.root else [spec.start, *opened.rows.roots]
        samples, remarks = finding.find_listed(
            samples, folders, opened.column_map.flags.assumed, watch
        )
    for archive in tree.archives_in_use():
        watch.add(archive)
        samples.problems.extend(
            Problem(archive, 0, *tars.leads_out(x)) for x in tree.refused_in(archive)
        )
    return dataclasses.replace(opened, files=files, remarks=[*opened.remarks, *remarks])


def with_fields(opened: Source, mask_values: str, scheme: str | None) -> Source:
    """Finish the source's map with its schema. Without references, no file is looked at."""
    column_map, samples = opened.column_map, opened.samples
    fields: dict[str, Field] = {IMAGE: ROLES[IMAGE].pixel_field(IMAGE)}
    if samples.references:
        fields = finding.fields_of_files(samples, opened.files, column_map, mask_values)
        keys = {role: field.name for role, field in fields.items()}
        lists = [[replace(x, role=keys.get(x.role, x.role)) for x in y] for y in column_map.lists]
        column_map = replace(column_map, lists=tuple(map(tuple, lists)))
        samples = finding.with_keys(samples, keys)
    of_files = {field.name: field for field in fields.values()}
    found = schema.schema_of(column_map, samples, of_files, is_whole=opened.start is None)
    return dataclasses.replace(
        opened,
        column_map=replace(column_map, schema=found),
        samples=samples,
        mirror=schema.mirror_of(samples, opened.rows, column_map, scheme),
    )
