"""Pascal VOC, given as its folder, as its `Annotations`, or as a list in `ImageSets/Main`."""

import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import Problem, location
from loader_server.sources.companions import Companions
from loader_server.sources.reading import annotated, foreign, label_files
from loader_server.sources.reading.annotated import Box, Size
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.folder import Folder
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.splits import is_split, split_of
from loader_server.storage import tree
from loader_server.storage.roots import stem_of
from loader_server.storage.texts import line_of, read_bytes, read_xml
from loader_server.storage.walk import names_in

_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls", "annots", "annotations/xmls")
_ROOT = re.compile(rb"<annotation[\s>]", re.IGNORECASE)
_LOOKED_AT = 5


def _finder(request: Request) -> Companions:
    return Companions((".xml",), _FOLDERS, request.watch)


def _is_voc(file: str) -> bool:
    """Return whether the file has VOC's root element, whichever UTF it was saved in."""
    return bool(_ROOT.search(read_bytes(file, 4096).replace(b"\0", b"")))


def claims(request: Request, source: Folder | Document) -> bool:
    if isinstance(source, Document):
        is_set = os.path.dirname(source.path).lower().endswith("/imagesets/main")
        return is_set and all(len(line.split()) == 1 for _, line in source.lines())
    labels = (label for _, label in label_files.labelled_in(_finder(request), source))
    others = _finder(request).files_in(source.path).values()
    return any(map(_is_voc, itertools.islice(labels if source.images else others, _LOOKED_AT)))


def read(request: Request, source: Folder | Document) -> Rows:
    finder = _finder(request)
    if isinstance(source, Document):
        listed, top = _ids_in(request, source.path), source.path.rsplit("/", 3)[0]
        lines, ids = [line for line, _ in listed], [name for _, name in listed]
        rows = annotated.image_rows(source.path, "voc", ids, lines)
        rows = dataclasses.replace(rows, roots=[f"{top}/JPEGImages", f"{top}/images"])
        labels = [finder.label_of(f"{top}/JPEGImages/{name}.jpg") for name in ids]
        return _with_objects(request, rows, [source.path] * len(ids), labels)
    if not source.images:
        files = dict(sorted(finder.files_in(source.path).items()))
        near = "../JPEGImages/", "../images/"
        start = next((x for x in near if tree.is_folder(f"{request.root}/{x}")), "")
        rows = annotated.image_rows(source.path, "voc", [start + name for name in files])
        return _with_objects(request, rows, list(files), list(files.values()))
    rows, images = label_files.rows_in(request, source, "voc")
    labels = list(map(finder.label_of, images))
    strays = filter(_is_voc, label_files.without_images(finder, images))
    rows = dataclasses.replace(rows, problems=list(map(label_files.missing_image, strays)))
    if "split" not in rows.hints:
        sets = functools.cache(functools.partial(_splits_in, request))
        # An image without a label file, as of a test split, goes by the lists of the others.
        usual = next(filter(None, labels), "")
        folders = (os.path.dirname(label or usual) for label in labels)
        stems = (stem_of(os.path.basename(image)) for image in images)
        splits = [sets(x).get(name) if x else None for x, name in zip(folders, stems, strict=True)]
        rows = annotated.with_splits(rows, splits)
    return _with_objects(request, rows, images, labels)


def _ids_in(request: Request, file: str) -> list[tuple[int, str]]:
    return [(number, stem_of(line.strip(',;"'))) for number, line in request.lines_in(file)]


def _splits_in(request: Request, annotations: str) -> dict[str, int | None]:
    """Return the split of each id, by the lists in `ImageSets/Main` beside this folder."""
    request.watch.add(folder := f"{os.path.dirname(annotations)}/ImageSets/Main")
    splits, either = dict[str, int | None](), list[str]()
    for name in sorted(names_in(folder)):
        word, file = name.lower().removesuffix(".txt"), f"{folder}/{name}"
        if word == "trainval":
            either = [image for _, image in _ids_in(request, file)]
        for line, image in _ids_in(request, file) if is_split(word) else ():
            if splits.setdefault(image, split_of(word)) != split_of(word):
                raise LoaderError(
                    f"{location(file, line)}: {printable(image)} is in another split's list "
                    "too. Correct that, or give one list as the source."
                )
    return dict.fromkeys(either, 0) | splits


def has_labels(request: Request, images: Sequence[str]) -> bool:
    labels = map(_finder(request).label_of, map(tree.normal, images))
    return any(map(_is_voc, itertools.islice(filter(None, labels), _LOOKED_AT)))


def attach(request: Request, rows: Rows, images: Sequence[str]) -> Rows:
    labels = list(map(_finder(request).label_of, map(tree.normal, images)))
    return _with_objects(request, rows, images, labels)


def _with_objects(
    request: Request, rows: Rows, images: Sequence[str], labels: Sequence[str | None]
) -> Rows:
    """Add the objects of each row's label file. A broken file skips its image."""
    bare = [image for image, label in zip(images, labels, strict=True) if not label]
    label_files.refuse_unlabelled(request, "voc", bare, any(labels))
    objects, faults, dropped = ObjectColumn(), dict(rows.faults), list(rows.dropped)
    sizes: list[Size | None] = [None] * len(rows)
    for row, label in ((row, label) for row, label in enumerate(labels) if label):
        request.watch.add(label)
        try:
            root = read_xml(label, request.assumed)
        except LoaderError as error:
            faults[row] = "bad label file", str(error)
            continue
        for element in root.iter():
            element.tag = element.tag.lower()
        sizes[row] = annotated.size_of(root.findtext("size/width"), root.findtext("size/height"))
        origin = _origin(request, label, root)
        for element in root.findall("object"):
            name = element.findtext("name", "").strip() or None
            is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true", "yes")
            try:
                box = _box(label, element, origin)
                objects.add(row, label, line_of(element), box, name, is_difficult)
            except ValueError:
                message = "an object needs xmin, ymin, xmax and ymax as numbers. Correct it."
                dropped.append(Problem(label, line_of(element), "bad annotation", message))
    rows = rows.with_column(OBJECTS, objects.finish(len(rows)), Hint(role=OBJECTS, unit="pixels"))
    rows = annotated.with_sizes(rows, sizes)
    return dataclasses.replace(rows, format="voc", faults=faults, dropped=dropped)


def _origin(request: Request, file: str, root: Element) -> int:
    """Return the number of the first pixel, which is 1 unless CVAT has exported the file."""
    is_signed = root.findtext("source/annotation") == root.findtext("source/image") == "Unknown"
    has_label_map = request.watch.add(f"{os.path.dirname(os.path.dirname(file))}/labelmap.txt")
    is_in_pixels = request.assumed.get("coordinates", "pixels") == "pixels"
    return int(is_in_pixels and not is_signed and not has_label_map)


def _numbers(element: Element, tags: str) -> list[float]:
    return [float(element.findtext(tag, "").replace(",", ".")) for tag in tags.split()]


def _box(file: str, element: Element, origin: int) -> Box:
    if (turned := element.find("robndbox")) is not None:
        *box, radians = _numbers(turned, "cx cy w h angle")
        return annotated.upright(annotated.corners_of(box, "cxcywh"), math.degrees(radians))
    if (corners := element.find("bndbox")) is None:
        name = foreign.name_of(file) or "an <object> without a <bndbox>"
        raise LoaderError(f"{location(file, line_of(element))}: this is {name}. {foreign.ADVICE}")
    left, top, right, bottom = _numbers(corners, "xmin ymin xmax ymax")
    # Fractions are not shifted, so that they are known as such, and refused.
    shift = origin if max(right, bottom) > 1 or min(left, top) >= 1 else 0
    degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    return annotated.upright((left - shift, top - shift, right, bottom), degrees)
