"""The table of formats, and how a file's content tells which it is."""

from dataclasses import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.boxes import folders, label_files, voc, yolo_yaml
from loader_server.sources.folders import arrangements, walk
from loader_server.sources.formats import (
    coco,
    cvat,
    dlib,
    foreign,
    records,
    text_lists,
    wider,
    xml_tree,
)
from loader_server.sources.request import Request
from loader_server.sources.roots import Root
from loader_server.sources.rows import listing, text
from loader_server.sources.table import Table
from loader_server.storage import tree

_JSON, _XML = ("coco", "jsonl"), {"dlib": dlib.read, "cvat": cvat.read}
FORMATS = (*text_lists.FORMATS, *_JSON, *_XML, *arrangements.FORMATS, *label_files.FORMATS, "wider")


def parse(request: Request) -> Table:
    """One list, annotation file or folder, with its paths as they are written.

    One of `label_files.FORMATS` may still lack its boxes, which are read once its images are found.
    """
    foreign.refuse_lmdb(request.file)
    foreign.refuse_archive(request.file)
    if not tree.is_folder(request.file):
        table = _read_file(request)
    elif file := _file_in(request):
        table = _read_file(replace(request, file=file))
    else:
        table = _read_folder(request)
    table.assumed = request.assumed
    return table


def _file_in(request: Request) -> str | None:
    """The file that is read in a folder's place."""
    folder, watch = request.file, request.watch
    if request.allows("jsonl", "csv") and (file := walk.metadata_in(folder, watch)):
        return file
    return yolo_yaml.file_in(folder, watch) if request.allows("yolo") else None


def _read_folder(request: Request) -> Table:
    folder, wanted, watch = request.file, request.wanted, request.watch
    root = Root(folder, watch) if request.is_joined else request.root
    if request.allows(*label_files.FORMATS) and (
        found := folders.read(folder, wanted, root, watch)
    ):
        return found
    if not request.allows(*arrangements.READ_AS):
        raise request.wrong_format()
    return arrangements.read_folder(folder, wanted, watch)


def _read_file(request: Request) -> Table:
    file, wanted = request.file, request.wanted
    if wanted in arrangements.FORMATS:
        raise request.wrong_format()
    request.watch.add(file)
    opening = text.opening(file)
    if request.allows("yolo") and file.lower().endswith(yolo_yaml.ENDINGS):
        return yolo_yaml.read_images(file, request.root.folder, request.watch)
    if wanted in _JSON or not wanted and records.OPENING.match(opening):
        return _read_json(request)
    if wanted in _XML or request.allows("voc") and xml_tree.OPENING.match(opening):
        return _read_xml(request)
    return _read_lines(request)


def _read_lines(request: Request) -> Table:
    file, wanted = request.file, request.wanted
    rows, comments = listing.read_rows(file, request.root, request.assumed)
    if wanted == "wider" or not wanted and wider.is_wider(rows):
        return wider.read(file, rows)
    if request.allows("voc") and (of_ids := voc.read_set(file, rows)):
        return of_ids
    if wanted in label_files.FORMATS:
        request = replace(request, wanted="images")
    return text_lists.read(request, listing.take_apart(file, request.root, rows, comments))


def _read_json(request: Request) -> Table:
    values, problems = records.read_json(request.file, request.assumed)
    (_, first), *others = values
    if request.wanted == "coco" or not request.wanted and not others and coco.is_coco(first):
        return coco.read(request, first)
    table = records.read(request, values)
    table.problems += problems
    return table


def _read_xml(request: Request) -> Table:
    file, top = request.file, xml_tree.read_xml(request.file)
    name = request.wanted or _format_of(top)
    if name is None:
        raise LoaderError(
            f"{printable(file)} is XML of <{printable(top.tag, 40)}>, and we read only VOC's, "
            "dlib's and CVAT's for images. Write its labels as CSV, or read it in Python, for "
            "build_store."
        )
    if name == "voc":
        return label_files.images_of_xml([file], file, request.root, request.watch)
    return _XML[name](request, top)


def _format_of(top: xml_tree.Element) -> str | None:
    if voc.is_voc(top):
        return "voc"
    if top.tag == "annotations":
        return "cvat"
    names_files = any("file" in image.attributes for image in top.find_all("image"))
    return "dlib" if top.tag == "dataset" or names_files else None
