"""Pascal VOC's XML file for each image."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from loader_client.protocol.errors import LoaderError
from loader_server.problems import Problem
from loader_server.sources.paths import clean_path
from loader_server.sources.reading import annotated, label_files
from loader_server.sources.reading.annotated import Box
from loader_server.sources.reading.document import line_of, read_bytes, read_xml
from loader_server.sources.reading.objects import OBJECTS, ObjectColumn
from loader_server.sources.reading.rows import Hint, Request, Rows

LAYOUT = label_files.Layout(
    "voc",
    ".xml",
    ("annotations", "annotation", "labels", "xml", "xmls", "annots", "annotations/xmls"),
)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_voc(root: Element) -> bool:
    parts = {child.tag.lower() for child in root}
    return root.tag.lower() == "annotation" and bool(parts & {"object", "size", "filename"})


def is_label_file(request: Request, file: str) -> bool:
    try:
        return is_voc(read_xml(file, request.assumed))
    except LoaderError:
        return b"<annotation" in read_bytes(file, 4096)


def image_named(request: Request, file: str) -> str:
    """Return the name of the image that a file states, or "" if it is broken or states none."""
    try:
        return os.path.basename(clean_path(_text(_parse(request, file), "filename")))
    except LoaderError:
        return ""


def has_labels(request: Request, images: Sequence[str]) -> bool:
    first = next(label_files.labelled(request, LAYOUT, images), None)
    return first is not None and is_label_file(request, first[1])


def attach(request: Request, rows: Rows, images: Sequence[str]) -> Rows:
    return with_objects(request, rows, images, label_files.labels_of(request, LAYOUT, images))


def with_objects(
    request: Request, rows: Rows, images: Sequence[str], labels: Sequence[str | None]
) -> Rows:
    """Add the objects of each row's label file. A broken file skips its image."""
    label_files.refuse_no_labels(request, LAYOUT, labels)
    objects, faults, dropped = ObjectColumn(), dict(rows.faults), list(rows.dropped)
    sizes: list[tuple[float, float] | None] = [None] * len(rows)
    has_label_map = functools.cache(lambda folder: request.watch.add(f"{folder}/labelmap.txt"))
    for row, label in enumerate(labels):
        if not label:
            if row not in faults and request.watch.add(images[row]):
                label_files.refuse_unlabelled(request, LAYOUT, images[row])
            continue
        try:
            root = _parse(request, label)
        except LoaderError as error:
            faults[row] = "bad label file", str(error)
            continue
        sizes[row] = _stated_size(root)
        # CVAT signs its files so, and its corners are on pixel edges. VOC's own count from 1.
        is_cvat = _text(root, "source/annotation") == _text(root, "source/image") == "Unknown"
        is_cvat = is_cvat or has_label_map(os.path.dirname(os.path.dirname(label)))
        origin = 0 if is_cvat or request.assumed.get("coordinates", "pixels") != "pixels" else 1
        for element in root.findall("object"):
            is_difficult = _text(element, "difficult").lower() in ("1", "true", "yes")
            try:
                box, name = _box(element, origin), _text(element, "name") or None
                objects.add(row, label, line_of(element), box, name, is_difficult)
            except ValueError:
                message = "an object needs xmin, ymin, xmax and ymax as numbers. Correct it."
                dropped.append(Problem(label, line_of(element), "bad annotation", message))
    rows = rows.with_column(OBJECTS, objects.finish(len(rows)), Hint(role=OBJECTS, unit="pixels"))
    rows = annotated.with_sizes(rows, sizes)
    return dataclasses.replace(rows, format="voc", faults=faults, dropped=dropped)


def _parse(request: Request, file: str) -> Element:
    request.watch.add(file)
    root = read_xml(file, request.assumed)
    for element in root.iter():
        element.tag = element.tag.lower()
    return root


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _numbers(element: Element, parent: str, tags: Sequence[str]) -> list[float]:
    child = element.find(parent)
    return [_number("" if child is None else _text(child, tag)) for tag in tags]


def _number(text: str | None) -> float:
    return float((text or "").replace(",", "."))


def _stated_size(root: Element) -> tuple[float, float] | None:
    try:
        width, height = _numbers(root, "size", ("width", "height"))
    except ValueError:
        return None
    return width, height


def _box(element: Element, origin: int) -> Box:
    """Return an object's box. `origin` is the number of the first pixel."""
    if element.find("robndbox") is not None:
        *box, radians = _numbers(element, "robndbox", ("cx", "cy", "w", "h", "angle"))
        return annotated.upright(annotated.corners_of(box, "cxcywh"), math.degrees(radians))
    if (polygon := element.find("polygon")) is not None and not _text(element, "bndbox/xmin"):
        # Its points are <x1> and <y1>, or <x> and <y> in a <pt>.
        outline = [_number(part.text) for part in polygon.iter() if part.tag[0] in "xy"]
        left, top, right, bottom = annotated.box_around(outline)
    else:
        left, top, right, bottom = _numbers(element, "bndbox", _CORNERS)
    # Fractions are not shifted, so that they are known as such, and refused.
    shift = origin if max(right, bottom) > 1 or min(left, top) >= 1 else 0
    degrees = _number(_text(element, "attributes/attribute[name='rotation']/value") or "0")
    return annotated.upright((left - shift, top - shift, right, bottom), degrees)
