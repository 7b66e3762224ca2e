"""CVAT's XML for images: boxes, polygons, points, skeletons and the images' tags."""

import math
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.problems import location
from loader_server.sources.reading import annotated
from loader_server.sources.reading.annotated import MISSING_POINT, Box
from loader_server.sources.reading.document import Document, line_of
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.sources.splits import split_of

_POINTS = ("points", "skeleton")
_READ = ("image", "box", "polygon", "tag", *_POINTS)


class _Object(NamedTuple):
    """`outline` is a box or a polygon. `points` are named single ones, or one set without names."""

    line: int
    label: str
    outline: Element | None
    points: list[Element]


def claims(request: Request, source: Document) -> bool:
    return source.xml.tag == "annotations" or request.format == "cvat"


def read(request: Request, source: Document) -> Rows:
    elements, images = source.xml.findall("image"), annotated.ImageList(source.path, "cvat")
    _refuse_unread(request, source.path, elements)
    objects = [(images.add_element(image, "name"), list(_objects_in(image))) for image in elements]
    found = _of_skeleton(request, source.path, [(row, x) for row, own in objects for x in own])
    singles = (point for _, shape in found for point in shape.points if _is_single(point))
    names = tuple(dict.fromkeys(map(_label, singles)))
    longest = max((_point_count(shape) for _, shape in found), default=0)
    for row, shape in found:
        try:
            box, points = _box(shape.outline), _points(shape, names, longest)
            images.objects.add(
                row, source.path, shape.line, box, shape.label or None, False, points
            )
        except (KeyError, ValueError):
            cause = "a box needs xtl, ytl, xbr and ybr, and other shapes points 'x,y;x,y'."
            images.drop(row, shape.line, cause)
    hint = Hint(role=OBJECTS, names=names, unit="pixels", is_exploded=True)
    rows = _with_tags(images.finish(hint if found else None, ["images"]), elements, found)
    return annotated.with_splits(rows, [split_of(image.get("subset", "")) for image in elements])


def _refuse_unread(request: Request, file: str, images: list[Element]) -> None:
    if not images:
        raise LoaderError(
            f"{printable(file)} is CVAT's XML, and has no <image>. Tracks of a video are not read: "
            "export the task as 'CVAT for images'."
        )
    unread = (element for image in images for element in image.iter() if element.tag not in _READ)
    if not request.format and (first := next(unread, None)) is not None:
        raise LoaderError(
            f"{location(file, line_of(first))}: CVAT's <{printable(first.tag, 40)}> is not read. "
            "Pass --format cvat to read only the boxes, polygons, points, skeletons and tags."
        )


def _label(element: Element) -> str:
    return element.get("label", "")


def _is_single(element: Element) -> bool:
    return element.tag == "points" and ";" not in element.get("points", "")


def _objects_in(image: Element) -> Iterator[_Object]:
    groups: dict[str, list[Element]] = {}
    for shape in image:
        if shape.tag in ("box", *_POINTS):
            groups.setdefault(shape.get("group_id", "0"), []).append(shape)
    for group, shapes in groups.items():
        yield from _objects_of_group(shapes, is_grouped=group != "0")
    yield from map(_of_outline, image.findall("polygon"))


def _objects_of_group(shapes: list[Element], is_grouped: bool) -> list[_Object]:
    """Return a group's objects. A box and points are one if nothing else in the group could be."""
    boxes = [_of_outline(shape) for shape in shapes if shape.tag == "box"]
    points = [shape for shape in shapes if shape.tag in _POINTS]
    are_parts = all(map(_is_single, points)) and len(set(map(_label, points))) == len(points)
    sets = [_of_points(points)] if points and are_parts else [_of_points([x]) for x in points]
    if len(boxes) == len(sets) == 1 and (is_grouped or not _lie_outside(sets[0], boxes[0])):
        return [boxes[0]._replace(points=sets[0].points)]
    return boxes + sets


def _of_outline(shape: Element) -> _Object:
    return _Object(line_of(shape), _label(shape), shape, [])


def _of_points(shapes: list[Element]) -> _Object:
    first = shapes[0]
    points = first.findall("points") if first.tag == "skeleton" else shapes
    return _Object(line_of(first), "" if _is_single(first) else _label(first), None, points)


def _lie_outside(points: _Object, box: _Object) -> bool:
    try:
        left, top, right, bottom = _box(box.outline) or ()
        known = [(x, y) for shape in points.points for x, y in _pairs(shape) if not math.isnan(x)]
    except (KeyError, ValueError):
        return False
    return bool(known) and not any(left <= x <= right and top <= y <= bottom for x, y in known)


def _of_skeleton(
    request: Request, file: str, found: list[tuple[int, _Object]]
) -> list[tuple[int, _Object]]:
    """Return the objects that `--assume skeleton` leaves. Other boxes stay without their points."""
    sizes = {_point_count(shape) for _, shape in found if not all(map(_is_single, shape.points))}
    labels = sorted({shape.label for _, shape in found if shape.label})
    if not (chosen := annotated.chosen_skeleton(request, file, labels, len(sizes) > 1)):
        return found
    return [
        (row, shape if shape.label == chosen else shape._replace(points=[]))
        for row, shape in found
        if shape.label == chosen or shape.outline is not None
    ]


def _point_count(shape: _Object) -> int:
    return sum(element.get("points", "").count(";") + 1 for element in shape.points)


def _pairs(element: Element) -> list[tuple[float, float]]:
    pairs = [pair.split(",") for pair in element.attrib["points"].split(";")]
    if element.get("outside", "0") != "0":
        return [MISSING_POINT] * len(pairs)
    return [annotated.point_at(float(x), float(y)) for x, y in pairs]


def _box(outline: Element | None) -> Box | None:
    if outline is None:
        return None
    if outline.tag == "polygon":
        written = outline.attrib["points"].replace(";", ",").split(",")
        return annotated.box_around(list(map(float, written)))
    box = [float(outline.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
    return annotated.upright(box, float(outline.get("rotation") or 0))


def _points(shape: _Object, names: tuple[str, ...], longest: int) -> list[float]:
    if not shape.points:
        return []
    if all(map(_is_single, shape.points)):
        named = {_label(point): _pairs(point)[0] for point in shape.points}
        pairs = [named.get(name, MISSING_POINT) for name in names]
    else:
        pairs = _pairs(shape.points[0])
    return [value for pair in pairs + [MISSING_POINT] * (longest - len(pairs)) for value in pair]


def _with_tags(rows: Rows, images: list[Element], found: list[tuple[int, _Object]]) -> Rows:
    """Add the images' tags. One for each image is its class, unless the shapes give the classes."""
    tags = [sorted(set(map(_label, image.findall("tag")))) for image in images]
    if not any(tags):
        return rows
    labels = {shape.label for _, shape in found}
    have_classes = len(labels) > 1 or any(shape.outline is not None for _, shape in found)
    sampled = {row for row, _ in found} or range(len(images))
    if not have_classes and all(len(tags[row]) == 1 for row in sampled):
        classes = pa.array([min(names, default=None) for names in tags])
        return rows.with_column("label", classes, Hint(role="label"))
    return rows.with_column("tags", pa.array(tags), Hint(role="tags"))
