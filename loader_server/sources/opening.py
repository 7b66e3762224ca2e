"""Open a source: locate it, read its first rows, make its `ColumnMap`, and find its files."""

import contextlib
import dataclasses
import os
import re
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, IMAGE, Field
from loader_client.protocol.urls import scheme_of
from loader_server.codecs.codec import BadImage
from loader_server.fields.kind import Sort
from loader_server.fields.mask import Mask
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import ROLES
from loader_server.problems import Problem, as_utf8, location
from loader_server.sources.files import Files, FilesNotFound, find_held, resolve
from loader_server.sources.mapping import classes, deciding, schema
from loader_server.sources.mapping.column_map import ColumnMap, Flags
from loader_server.sources.mapping.columns import columns_of
from loader_server.sources.notation import PATH_END
from loader_server.sources.reading import beside, foreign, yolo
from loader_server.sources.reading.folders import NoImages
from loader_server.sources.reading.rows import OBJECTS, Request, Rows
from loader_server.sources.samples import Samples, object_array
from loader_server.sources.shards import locate, stream
from loader_server.sources.spec import ListSpec, Reading, decoding_of
from loader_server.storage import archives, tree, walk
from loader_server.storage.roots import Root
from loader_server.storage.watch import Watch


@dataclass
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
    start: stream.Start | None = None
    files: Files = Files()
    mirror: Mirror = Mirror(None, None)
    remarks: list[str] = field(default_factory=list)
    lists: tuple[str, ...] = ()


def class_names(path: str, watch: Watch) -> tuple[str, ...]:
    """Return the names of `--classes`: from a folder, a `data.yaml`, a list or a file of names."""
    request, names = Request(path, path, watch=watch), list[str]()
    if tree.is_folder(path):
        names += map(as_utf8, walk.entries(path, watch)[0])
    elif path.lower().endswith(yolo.YAML_ENDINGS):
        names += classes.names_by_number(yolo.load_yaml(request, path).classes)
    elif any(PATH_END.search(text) for _, text in request.lines_in(path)[:20]):
        names += read_labels(ListSpec((path,)), watch).samples.item_names.get("label", ())
    else:
        firsts: dict[str, int] = {}
        for line, text in request.lines_in(path):
            names.append(re.sub(r"""^(["'])(.+)\1$""", r"\2", text.rstrip(",;")))
            if firsts.setdefault(names[-1], line) != line:
                raise LoaderError(f"{location(path, line)}: this class is named twice.")
    if not names:
        raise LoaderError(f"--classes {printable(path)} names no classes. Give another file.")
    return tuple(names)


def read_labels(
    spec: ListSpec, watch: Watch, like: Reading | None = None, checks_flags: bool = True
) -> Source:
    """Return what the label files say, without a look at any image that they only name."""
    columns, assumed = spec.parsed()
    names = class_names(spec.classes, watch) if spec.classes else ()
    flags = Flags(spec.format, columns, assumed, spec.blank, spec.per_image, names, like)
    try:
        start, joined, shards = None, spec.lists[1:], locate.find(spec)
        # `spec.start` asks whether the source is a folder, which would read a whole tar.
        root = os.path.dirname(spec.lists[-1]) if shards else spec.start
        request = Request(spec.lists[0], root, spec.format, assumed, watch)
        try:
            lists = [] if shards else [_read_first(request)]
        except NoImages:
            if (shards := locate.find(spec, in_folders=True)) is None:
                raise
        if shards:
            rows, start = stream.first_rows(shards, spec.root, watch)
            lists, joined = [rows], shards.joined
        lists += [stream.read_list(Request(path, root, None, assumed, watch)) for path in joined]
        column_map, samples = deciding.map_first(lists, flags, start is None, checks_flags)
    except LoaderError as error:
        # URLs are left out, as their server may be what has just failed.
        files = [path for path in spec.lists if not scheme_of(path) and tree.is_file(path)]
        raise foreign.explained(error, files) from None
    lists[0].table, remarks = lists[0].table.select([]), [x for y in lists for x in y.remarks]
    paths = (request.path, *joined)
    return Source(column_map, samples, lists[0], watch, start, remarks=remarks, lists=paths)


def _read_first(request: Request) -> Rows:
    """Read the first list. Bare paths get the labels that lie in a file for each image."""
    first, *others = columns_of(rows := stream.read_list(request.for_path(request.path)))
    is_bare = first.name == "1" and not others or request.format in ("sibling", "yolo", "voc")
    if is_bare and first.hint.is_written:
        with contextlib.suppress(FilesNotFound):  # A joined list may have the paths.
            names = ["" if row in rows.faults else x for row, x in enumerate(first.paths())]
            roots, ending = [Root(request.root, request.watch)], request.assumed.get("ending", "")
            files = resolve(names, roots, rows.where(), ending)[0]
            beside.attach(request, rows, list(map(os.fsdecode, files)))
    return rows


def with_files(source: Source, spec: ListSpec) -> Source:
    """Find the files of the samples."""
    samples, watch, usable = source.samples, source.watch, source.samples.is_usable
    if source.start:
        source.files = find_held(samples, source.start.folder_of(source.start.first), watch)
    elif spec.root and tree.is_folder(spec.lists[0]) and not samples.boxes and not samples.lines[0]:
        raise LoaderError(f"{printable(spec.lists[0])} is a folder of images, so takes no --root.")
    else:
        roots = [Root(x, watch) for x in (spec.start, *(() if spec.root else source.rows.roots))]
        where = location(samples.files[0], int(samples.lines[0]))
        ending = source.column_map.flags.assumed.get("ending", "")
        for role, listed in samples.paths.items():
            names = np.where(usable, listed, "").tolist()
            files, faults, remarks = resolve(names, roots, where, ending)
            samples.references[role] = object_array(files)
            listed[usable] = object_array(names)[usable]
            for row, fault in faults.items():
                samples.skip_row(row, *fault)
            source.remarks += remarks
    for archive in tree.archives_in_use():
        watch.add(archive)
        for name in tree.refused_in(archive):
            samples.problems.append(Problem(archive, 0, *archives.leads_out(name)))
    return source


def with_fields(source: Source, mask_values: str, scheme: str | None) -> Source:
    """Finish the source's map with its schema. Without references, no file is looked at."""
    column_map, samples = source.column_map, source.samples
    fields: dict[str, Field] = {IMAGE: ROLES[IMAGE].pixel_field(IMAGE)}
    if samples.references:
        # The files of each role go under the batch key that they turn out to have.
        fields = schema.pixel_fields(column_map, samples, source.files, mask_values)
        keys = {role: field.name for role, field in fields.items()}
        for uses in column_map.lists:
            uses[:] = [replace(use, role=keys.get(use.role, use.role)) for use in uses]
        for name in "paths", "references", "blanks":
            setattr(samples, name, {keys.get(x, x): y for x, y in getattr(samples, name).items()})
    of_files = {field.name: field for field in fields.values()}
    column_map.schema = schema.schema_of(column_map, samples, of_files, source.start is None)
    source.mirror = schema.mirror_of(column_map, samples, source.rows.hint(OBJECTS), scheme)
    return source


def reading_of_list(path: str, spec: ListSpec, mask_values: str, watch: Watch) -> Reading | None:
    """Return how the list of `--like` is read with the flags of `spec`, or None if it is shards."""
    endings = {tree.is_folder(x) or os.path.splitext(x)[1].lower() for x in (path, spec.lists[0])}
    format_name = spec.format if len(endings) == 1 else None
    other = dataclasses.replace(spec, lists=(path,), root=None, format=format_name, like=None)
    # A flag may be meant for a column that only the first list has.
    if (source := read_labels(other, watch, checks_flags=False)).start:
        return None
    # Labels alone decide most lists, and then the other's images need not be here.
    if len(source.samples.paths) > 1:
        try:
            with_files(source, other)
        except FilesNotFound:
            with_files(source, dataclasses.replace(other, root=spec.root))
    column_map = with_fields(source, mask_values, None).column_map
    fields = tuple(_as_built(field, source) for field in column_map.schema)
    assumed = column_map.flags.assumed
    return Reading(column_map.format, column_map.roles, fields, source.mirror, assumed)


def _as_built(field: Field, source: Source) -> Field:
    """Return the field with what a build would find out about it."""
    samples, decoding, sorts = source.samples, decoding_of(source.column_map.flags.assumed), []
    if field.name in ("label", BOXES):
        labels = samples.classes(field.name)
        high = max(int(labels.max(initial=0)) + 1, len(field.names))
        return replace(field, span=(int(labels.min(initial=0)), high))
    if field.reading != "auto":
        return field
    for reference in filter(None, samples.references[field.name][samples.is_usable]):
        source.watch.add(os.fsdecode(reference))
        with contextlib.suppress(BadImage):
            sorts.append(Sort(Mask().read(field, source.files.read(reference), decoding)[2], ""))
    return Mask().settled(field, sorts)
