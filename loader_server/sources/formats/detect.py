"""The table of formats, and how a file's content tells which it is."""

import os

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import coco as instances
from loader_server.sources.boxes import faces, folders, label_files, shape_sets, voc, yolo_yaml
from loader_server.sources.folders import walk
from loader_server.sources.formats import coco, cvat, dlib, foreign, records, text_lists, xml_tree
from loader_server.sources.roles.overrides import NO_OVERRIDES, Overrides
from loader_server.sources.roots import Root
from loader_server.sources.rows import listing, text
from loader_server.sources.storage import tree
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch

_JSON, _XML = ("coco", "jsonl"), ("dlib", "cvat")
FORMATS = (*text_lists.FORMATS, *_JSON, *_XML, *walk.FORMATS, *label_files.FORMATS, "wider")


def parse(
    file: str,
    wanted: str | None,
    watch: Watch,
    overrides: Overrides = NO_OVERRIDES,
    root: Root | None = None,
    assumed: Assumptions | None = None,
    is_first: bool = True,
) -> Table:
    """One list, annotation file or folder, with its paths as they are written.

    One of `label_files.FORMATS` may still lack its boxes, which are read once its images are found.
    """
    assumed = assumed or Assumptions()
    foreign.refuse_lmdb(file)
    foreign.refuse_archive(file)
    if tree.is_folder(file) and wanted in (None, "jsonl", "csv"):
        file = walk.metadata_in(file, watch) or file
    if tree.is_folder(file) and wanted in (None, "yolo"):
        file = yolo_yaml.file_in(file, watch) or file
    if tree.is_folder(file):
        table = _read_folder(file, wanted, root if root and is_first else Root(file, watch), watch)
    elif wanted in walk.FORMATS:
        raise _wrong_format(file, wanted)
    else:
        watch.add(file)
        root = root or Root(os.path.dirname(file), watch)
        table = _read_file(file, wanted, watch, overrides, root, assumed, is_first)
    table.assumed = assumed
    return table


def _wrong_format(file: str, wanted: str | None) -> LoaderError:
    return LoaderError(f"{printable(file)} cannot be read as --format {wanted}. Leave it out.")


def _read_folder(folder: str, wanted: str | None, root: Root, watch: Watch) -> Table:
    if wanted in (None, *label_files.FORMATS) and (
        table := folders.read(folder, wanted, root, watch)
    ):
        return table
    if wanted not in (None, *walk.READ_AS):
        raise _wrong_format(folder, wanted)
    return walk.read_folder(folder, wanted, watch)


def _read_file(
    file: str,
    wanted: str | None,
    watch: Watch,
    overrides: Overrides,
    root: Root,
    assumed: Assumptions,
    is_first: bool,
) -> Table:
    opening = text.opening(file)
    if wanted in (None, "yolo") and file.lower().endswith(yolo_yaml.ENDINGS):
        table = yolo_yaml.read_images(file, root.folder, watch)
        table.format = "yolo"
        return table
    if wanted in _JSON or not wanted and records.OPENING.match(opening):
        return _read_json(file, wanted, overrides, root, assumed)
    if wanted in _XML or wanted in (None, "voc") and xml_tree.OPENING.match(opening):
        return _read_xml(file, wanted, watch, overrides, root, assumed)
    rows, comments = listing.read_rows(file, root, assumed)
    if wanted == "wider" or not wanted and faces.is_wider(rows):
        return faces.read_wider(file, rows)
    if wanted in (None, "voc") and (of_ids := voc.read_set(file, rows)):
        return of_ids
    own = "images" if wanted in label_files.FORMATS else wanted
    return text_lists.read_list(
        listing.take_apart(file, root, rows, comments), own, overrides, assumed, is_first
    )


def _read_json(
    file: str, wanted: str | None, overrides: Overrides, root: Root, assumed: Assumptions
) -> Table:
    values, problems = records.read_json(file, assumed)
    (_, first), *others = values
    if wanted == "coco" or not wanted and not others and coco.is_coco(first):
        document = coco.parse_document(file, first)
        if overrides.per_image or not document.with_points:
            return instances.read_instances(file, document, assumed, overrides.like)
        return coco.read_coco(file, document, assumed, overrides.like)
    table = records.read_records(file, values, overrides, root, assumed)
    table.problems += problems
    return table


def _read_xml(
    file: str,
    wanted: str | None,
    watch: Watch,
    overrides: Overrides,
    root: Root,
    assumed: Assumptions,
) -> Table:
    tree, like = xml_tree.read_xml(file), overrides.like
    if wanted == "voc" or not wanted and voc.is_voc(tree):
        return label_files.images_of_xml([file], file, root, watch)
    kind = wanted or {"dataset": "dlib", "annotations": "cvat"}.get(tree.tag)
    if kind is None and not any("file" in image.attributes for image in tree.find_all("image")):
        raise LoaderError(
            f"{printable(file)} is XML of <{printable(tree.tag, 40)}>, and we read only VOC's, "
            "dlib's and CVAT's for images. Write its labels as CSV, or read it in Python, for "
            "build_store."
        )
    if kind == "cvat" and overrides.per_image:
        return shape_sets.read_cvat(file, tree, bool(wanted), like)
    if kind == "cvat":
        return cvat.read_cvat(file, tree, bool(wanted), assumed.get("skeleton"), like)
    return (shape_sets if overrides.per_image else dlib).read_dlib(file, tree)
