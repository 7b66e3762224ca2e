"""The table of formats, and how a file's content tells which it is."""

import os

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.folders import walk
from loader_server.sources.formats import coco, cvat, dlib, foreign, records, text_lists, xml_tree
from loader_server.sources.roles.overrides import NO_OVERRIDES, Overrides
from loader_server.sources.roots import Root
from loader_server.sources.rows import text
from loader_server.sources.rows.listing import read_listing
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch

_JSON, _XML = ("coco", "jsonl"), ("dlib", "cvat")
FORMATS = (*text_lists.FORMATS, *_JSON, *_XML, *walk.FORMATS)


def parse(
    file: str,
    wanted: str | None,
    watch: Watch,
    overrides: Overrides = NO_OVERRIDES,
    root: Root | None = None,
    assumed: Assumptions | None = None,
    is_first: bool = True,
) -> Table:
    """One list, annotation file or folder, with its paths as they are written."""
    assumed = assumed or Assumptions()
    foreign.refuse_lmdb(file)
    if os.path.isdir(file) and (wanted in (None, "jsonl", "csv")):
        file = walk.metadata_in(file, watch) or file
    if os.path.isdir(file):
        if wanted not in (None, *walk.READ_AS):
            raise _wrong_format(file, wanted)
        table = walk.read_folder(file, wanted, watch)
    elif wanted in walk.FORMATS:
        raise _wrong_format(file, wanted)
    else:
        watch.add(file)
        root = root or Root(os.path.dirname(file), watch)
        opening = text.opening(file)
        if wanted in _JSON or not wanted and records.OPENING.match(opening):
            table = _read_json(file, wanted, overrides, root, assumed)
        elif wanted in _XML or not wanted and xml_tree.OPENING.match(opening):
            table = _read_xml(file, wanted, overrides, assumed)
        else:
            listing = read_listing(file, root, assumed)
            table = text_lists.read_list(listing, wanted, overrides, assumed, is_first)
    table.assumed = assumed
    return table


def _wrong_format(file: str, wanted: str | None) -> LoaderError:
    return LoaderError(f"{printable(file)} cannot be read as --format {wanted}. Leave it out.")


def _read_json(
    file: str, wanted: str | None, overrides: Overrides, root: Root, assumed: Assumptions
) -> Table:
    values, problems = records.read_json(file, assumed)
    (_, first), *others = values
    if wanted == "coco" or not wanted and not others and coco.is_coco(first):
        return coco.read_coco(file, first, assumed, overrides.like)
    table = records.read_records(file, values, overrides, root, assumed)
    table.problems += problems
    return table


def _read_xml(file: str, wanted: str | None, overrides: Overrides, assumed: Assumptions) -> Table:
    tree = xml_tree.read_xml(file)
    kind = wanted or {"dataset": "dlib", "annotations": "cvat"}.get(tree.tag)
    if kind is None and not any("file" in image.attributes for image in tree.find_all("image")):
        raise LoaderError(
            f"{printable(file)} is XML of <{printable(tree.tag, 40)}>, and we read only dlib's and "
            "CVAT's for images. Write its labels as CSV, or read it in Python, for build_store."
        )
    if kind == "cvat":
        return cvat.read_cvat(file, tree, bool(wanted), assumed.get("skeleton"), overrides.like)
    return dlib.read_dlib(file, tree)
