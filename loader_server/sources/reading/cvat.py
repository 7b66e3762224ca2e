"""CVAT's XML for images: boxes, polygons, points, skeletons and the images' tags."""

import math
from typing import NamedTuple
from xml.etree.ElementTree import Element

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.instances import Segmentation, segmentation_of
from loader_server.problems import location
from loader_server.sources.reading import annotated
from loader_server.sources.reading.annotated import MISSING_POINT, Box, ImageList
from loader_server.sources.reading.document import Document
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.splits import split_of
from loader_server.storage import tree
from loader_server.storage.texts import line_of

_SHAPES = ("box", "polygon", "points", "skeleton")


class _Shape(NamedTuple):
    """`points` go by their names, or else by their places. A lone point's `kind` is "point"."""

    row: int
    line: int
    kind: str
    label: str
    box: Box | None
    points: dict[str | int, tuple[float, float]]
    mask: Segmentation | None = None


def claims(request: Request, source: Document) -> bool:
    return source.xml.tag == "annotations"


def read(request: Request, source: Document) -> Rows:
    elements, images = source.xml.findall("image"), ImageList(source.path, "cvat")
    _refuse_unread(request, source.path, elements)
    if _are_in_subsets(request, elements):
        for element in (x for x in elements if x.get("subset") and x.get("name")):
            element.set("name", f"{element.get('subset')}/{element.get('name')}")
    shapes = [shape for element in elements for shape in _objects_in(element, images)]
    sizes = {len(shape.points) for shape in shapes if 0 in shape.points}
    labels = sorted({shape.label for shape in shapes if shape.label})
    if chosen := annotated.chosen_skeleton(request, source.path, labels, len(sizes) > 1):
        shapes = [x if x.label == chosen else x._replace(points={}) for x in shapes]
    keys = list(dict.fromkeys(key for shape in shapes for key in shape.points))
    for row, line, kind, label, box, named, mask in (x for x in shapes if x.box or x.points):
        points = [value for key in keys if named for value in named.get(key, MISSING_POINT)]
        is_sample = kind != "polygon" and chosen in (None, label)
        images.objects.add(
            row, source.path, line, box, label or None, False, points, is_sample, mask
        )
    names = () if 0 in keys else tuple(map(str, keys))
    hint = Hint(role=OBJECTS, names=names, unit="pixels", is_exploded=True)
    rows = _with_tags(images.finish(hint if shapes else None, ["images"]), elements, shapes)
    return annotated.with_splits(rows, [split_of(image.get("subset", "")) for image in elements])


def _are_in_subsets(request: Request, images: list[Element]) -> bool:
    """Return whether each subset has a folder, as in a project's export. Names may repeat then."""
    places = {(image.get("subset"), image.get("name")) for image in images}
    first = f"{images[0].get('subset')}/{images[0].get('name')}"
    is_there = any(tree.is_file(f"{request.root}/{folder}{first}") for folder in ("", "images/"))
    return is_there or len({name for _, name in places}) < len(places)


def _refuse_unread(request: Request, file: str, images: list[Element]) -> None:
    if not images:
        raise LoaderError(
            f"{printable(file)} is CVAT's XML, and has no <image>. Tracks of a video are not read: "
            "export the task as 'CVAT for images'."
        )
    for element in () if request.format else (x for image in images for x in image.iter()):
        if element.tag not in ("image", "tag", *_SHAPES):
            raise LoaderError(
                f"{location(file, line_of(element))}: CVAT's <{printable(element.tag, 40)}> is not "
                "read. Pass --format cvat to read only boxes, polygons, points, skeletons and tags."
            )


def _objects_in(image: Element, images: ImageList) -> list[_Shape]:
    row = images.add(line_of(image), image.get("name"), image.attrib, image.get("id"))
    groups: dict[str | None, list[_Shape]] = {}
    for element in (element for element in image if element.tag in _SHAPES):
        group = None if element.tag == "polygon" else element.get("group_id", "0")
        try:
            groups.setdefault(group, []).append(_parse(row, element))
        except (KeyError, ValueError):
            cause = "a box needs xtl, ytl, xbr and ybr, and other shapes points 'x,y;x,y'."
            images.drop(row, line_of(element), cause)
    return [x for group, shapes in groups.items() for x in _joined(shapes, group != "0")]


def _parse(row: int, element: Element) -> _Shape:
    shape = _Shape(row, line_of(element), element.tag, element.get("label", ""), None, {})
    if element.tag == "box":
        box = [float(element.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
        return shape._replace(box=annotated.upright(box, float(element.get("rotation") or 0)))
    if element.tag == "skeleton":
        parts = (_parse(row, part).points for part in element.findall("points"))
        return shape._replace(points={key: point for part in parts for key, point in part.items()})
    written = (pair.split(",") for pair in element.attrib["points"].split(";"))
    pairs = [(float(x), float(y)) for x, y in written]
    if element.tag == "polygon":
        corners = [value for pair in pairs for value in pair]
        return shape._replace(box=annotated.box_around(corners), mask=segmentation_of([corners]))
    is_outside = element.get("outside", "0") != "0"
    points = [MISSING_POINT if is_outside else annotated.point_at(*pair) for pair in pairs]
    if len(points) == 1:
        return shape._replace(kind="point", label="", points={shape.label: points[0]})
    return shape._replace(points=dict(enumerate(points)))


def _joined(shapes: list[_Shape], is_grouped: bool) -> list[_Shape]:
    """Join a group's lone points, and its box and points if nothing else could belong to them."""
    boxes, sets = [x for x in shapes if x.box], [x for x in shapes if not x.box]
    parts = {key: point for x in sets if x.kind == "point" for key, point in x.points.items()}
    if sets and len(parts) == len(sets):
        sets = [sets[0]._replace(points=parts)]
    if len(boxes) == len(sets) == 1:
        left, top, right, bottom = boxes[0].box or ()
        known = [point for point in sets[0].points.values() if not math.isnan(point[0])]
        holds_one = any(left <= x <= right and top <= y <= bottom for x, y in known)
        if is_grouped or holds_one or not known:
            return [boxes[0]._replace(points=sets[0].points)]
    return boxes + sets


def _with_tags(rows: Rows, images: list[Element], shapes: list[_Shape]) -> Rows:
    """Add the images' tags. One for each image is its class, unless the shapes give the classes."""
    tags = [sorted({tag.get("label", "") for tag in image.findall("tag")}) for image in images]
    shapes = [shape for shape in shapes if shape.kind != "polygon"]
    have_classes = len({shape.label for shape in shapes}) > 1 or any(x.box for x in shapes)
    sampled = {shape.row for shape in shapes} or range(len(images))
    if not have_classes and all(len(tags[row]) == 1 for row in sampled):
        classes = pa.array([min(names, default=None) for names in tags])
        return rows.with_column("label", classes, Hint(role="label"))
    return rows.with_column("tags", pa.array(tags), Hint(role="tags")) if any(tags) else rows
