"""`cvat`: CVAT's XML for images. Where it has no objects, each image with its tags is a sample."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.boxes.gather import around, known_points
from loader_server.sources.column_names import listed
from loader_server.sources.formats.objects import EachObject, Objects, add_element, objects_of
from loader_server.sources.formats.skeletons import ALL
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.like import Reading
from loader_server.sources.positions import missing_as_nan, upright
from loader_server.sources.request import Request
from loader_server.sources.splits import split_of
from loader_server.sources.table import Table, location

_POINTS = ("points", "skeleton")


class _Object(NamedTuple):
    """`outline` is a box or a polygon. `points` are single ones, or one element that has all."""

    line: int
    outline: Element | None
    points: list[Element]
    label: str


def read(request: Request, tree: Element) -> Table:
    per_image, like = request.overrides.per_image, request.overrides.like
    images = _images_in(request.file, tree)
    objects = _of_skeleton(request, [list(_objects_in(image, per_image)) for image in images])
    if not per_image and not any(objects):
        objects = [[_Object(image.line, None, [], "")] for image in images]
    flat = list(itertools.chain(*objects))
    names = _point_names(flat, like)
    found, added = objects_of(request.file, "cvat", per_image), []
    for image, own in zip(images, objects, strict=True):
        if (number := add_element(found, image, "name")) is not None:
            _add_objects(found, number, own, names)
            added.append(image)
    table = found.finish()
    table.name_points(names)
    if isinstance(found, EachObject):
        added = [added[number] for number in found.images]
        _add_classes_and_tags(table, found.classes, added, like)
        if empty := objects.count([]):
            table.remarks.append(f"{empty} images have no box and no points, and are no samples.")
    else:
        _doubt_padded(table, flat)
    table.set_splits([split_of(image.attributes.get("subset", "")) for image in added])
    table.usual_roots = ["images"]
    _doubt_unread(table, images, ("box", *_POINTS, "polygon" if per_image else "tag"))
    return table


def _images_in(file: str, tree: Element) -> list[Element]:
    if images := [child for child in tree.children if child.tag == "image"]:
        return images
    raise LoaderError(
        f"{printable(file)} is CVAT's XML, and has no <image>. Tracks of a video are not read: "
        "export the task as 'CVAT for images'."
    )


def _label(element: Element) -> str:
    return element.attributes.get("label", "")


def _is_single(element: Element) -> bool:
    return element.tag == "points" and ";" not in element.attributes.get("points", "")


def _objects_in(image: Element, with_polygons: bool) -> Iterator[_Object]:
    groups: dict[str, list[Element]] = {}
    for shape in image.children:
        if shape.tag in ("box", *_POINTS):
            groups.setdefault(shape.attributes.get("group_id", "0"), []).append(shape)
    for group, shapes in groups.items():
        yield from _objects_of_group(shapes, is_grouped=group != "0")
    if with_polygons:
        polygons = (shape for shape in image.children if shape.tag == "polygon")
        yield from (_Object(each.line, each, [], _label(each)) for each in polygons)


def _objects_of_group(shapes: list[Element], is_grouped: bool) -> list[_Object]:
    """A box and points belong together if nothing else in their group could."""
    boxes = [_Object(each.line, each, [], _label(each)) for each in shapes if each.tag == "box"]
    points = [shape for shape in shapes if shape.tag in _POINTS]
    are_parts = all(map(_is_single, points)) and len(set(map(_label, points))) == len(points)
    sets = [_of_points(points)] if points and are_parts else [_of_points([x]) for x in points]
    if len(boxes) == len(sets) == 1 and (is_grouped or _may_hold(boxes[0], sets[0].points)):
        return [boxes[0]._replace(points=sets[0].points)]
    return boxes + sets


def _may_hold(box: _Object, shapes: list[Element]) -> bool:
    """Unless all of the points lie outside it."""
    try:
        low, high = np.reshape(_box(box.outline) or (), (2, 2))
        points = missing_as_nan(np.reshape([n for x in shapes for n in _positions(x)], (-1, 2)))
    except (KeyError, ValueError):
        return True
    known = known_points(points)
    return not len(known) or bool(((known >= low) & (known <= high)).all(axis=1).any())


def _of_points(shapes: list[Element]) -> _Object:
    first = shapes[0]
    points = list(first.find_all("points")) if first.tag == "skeleton" else shapes
    return _Object(first.line, None, points, "" if _is_single(first) else _label(first))


def _of_skeleton(request: Request, objects: list[list[_Object]]) -> list[list[_Object]]:
    """In a list of boxes the others stay, without their points."""
    if (only := request.assumed.get("skeleton") or ALL) == ALL:
        return objects
    if not any(each.label == only for own in objects for each in own):
        raise LoaderError(
            f"{printable(request.file)} has no skeleton {printable(only)}. Correct --assume "
            "skeleton."
        )

    def chosen(own: list[_Object]) -> Iterator[_Object]:
        for each in own:
            if each.label == only:
                yield each
            elif each.outline and request.overrides.per_image:
                yield each._replace(points=[])

    return [list(chosen(own)) for own in objects]


def _point_names(objects: list[_Object], like: Reading | None) -> list[str]:
    """A point that only the other data has is missing in each of these samples, and no error."""
    names = [_label(point) for each in objects for point in each.points if _is_single(point)]
    theirs = like.names("landmarks") if like else []
    return list(dict.fromkeys(theirs + names if set(names) & set(theirs) else names))


def _add_objects(found: Objects, image: int, objects: list[_Object], names: list[str]) -> None:
    for line, outline, points, label in objects:
        try:
            found.add(image, line, _box(outline), label, points=_points(points, names))
        except (KeyError, ValueError):
            why = "a box needs xtl, ytl, xbr and ybr, and other shapes points 'x,y;x,y'."
            found.drop(image, line, "bad annotation", why)


def _positions(element: Element) -> list[float]:
    pairs = [pair.split(",") for pair in element.attributes["points"].split(";")]
    is_outside = element.attributes.get("outside", "0") != "0"
    return [math.nan if is_outside else float(value) for x, y in pairs for value in (x, y)]


def _box(outline: Element | None) -> tuple[float, ...] | None:
    if outline is None:
        return None
    if outline.tag == "polygon":
        return around(_positions(outline))
    box = [float(outline.attributes[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
    return upright(box, float(outline.attributes.get("rotation") or 0))


def _points(shapes: list[Element], names: list[str]) -> np.ndarray | None:
    if not shapes:
        return None
    if all(map(_is_single, shapes)):
        known = {_label(shape): _positions(shape) for shape in shapes}
        points = np.array([known.get(name, [math.nan] * 2) for name in names])
    else:
        points = np.reshape(_positions(shapes[0]), (-1, 2))
    return missing_as_nan(points)


def _add_classes_and_tags(
    table: Table, labels: list[str], images: list[Element], like: Reading | None
) -> None:
    """The class is the shapes' label, or else the one tag that each image has."""
    their_classes, their_tags = (like.names(key) if like else [] for key in ("label", "attributes"))
    tags = [set(map(_label, image.find_all("tag"))) for image in images]
    if len(set(labels)) > 1 or "box" in table.columns or set(labels) & set(their_classes):
        table.classes = labels
    elif set(map(len, tags)) == {1} and not their_tags:
        table.classes = list(map(min, tags))
        return
    inherited = their_tags if like and like.format == "cvat" else []
    if used := sorted(set(inherited).union(*tags)):
        table.names["attributes"] = used
        table.columns["attributes"] = np.array([[tag in own for tag in used] for own in tags], "f4")


def _doubt_padded(table: Table, objects: list[_Object]) -> None:
    """Points without names only have their order, which tells nothing of which one is lacking."""
    unnamed = (each.points[0] for each in objects if not all(map(_is_single, each.points)))
    counts = {shape.attributes.get("points", "").count(";") + 1: shape for shape in unnamed}
    if len(counts) > 1:
        table.doubt(
            f"{location(table.file, counts[min(counts)].line)}: this shape has {min(counts)} "
            f"points, and another {max(counts)}, so its last ones are read as missing.",
            "write -1,-1 for each that is missing",
        )


def _doubt_unread(table: Table, images: list[Element], read: tuple[str, ...]) -> None:
    if unread := [shape for image in images for shape in image.children if shape.tag not in read]:
        kinds = [f"{count} {tag}" for tag, count in Counter(each.tag for each in unread).items()]
        table.doubt(
            f"{location(table.file, unread[0].line)}: of CVAT's shapes, boxes, points and "
            f"skeletons are read, and these are not: {listed(kinds)}. For masks, export a "
            "'Segmentation mask' and list the pairs."
        )
    if first := next((each for image in images for each in image.find_all("attribute")), None):
        table.doubt(
            f"{location(table.file, first.line)}: the attributes of CVAT's shapes are not read. "
            "To have them, join them as a list."
        )
