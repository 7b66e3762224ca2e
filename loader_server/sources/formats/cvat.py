"""`cvat`: CVAT's XML for images, with a sample for each object, or for each image with tags."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.collector import Collector
from loader_server.sources.formats.coco import ALL
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.like import Reading
from loader_server.sources.positions import upright
from loader_server.sources.roles.column_names import listed
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Table, location, split_of

_POINTS = ("points", "skeleton")


@dataclass
class Object:
    """`points` are single points with names, or else one element that holds them all."""

    image: Element
    box: Element | None
    points: list[Element]
    label: str

    @property
    def line(self) -> int:
        return (self.box or (*self.points, self.image)[0]).line

    @property
    def tags(self) -> set[str]:
        return set(map(_label, self.image.find_all("tag")))


def _label(element: Element) -> str:
    return element.attributes.get("label", "")


def _is_single(element: Element) -> bool:
    return element.tag == "points" and ";" not in element.attributes.get("points", "")


def objects_in(image: Element) -> Iterator[Object]:
    """Shapes belong together if they have a group, or if nothing else in the image could."""
    groups: dict[str, list[Element]] = {}
    for shape in image.children:
        if shape.tag in ("box", *_POINTS):
            groups.setdefault(shape.attributes.get("group_id", "0"), []).append(shape)
    for shapes in groups.values():
        boxes = [shape for shape in shapes if shape.tag == "box"]
        points = [shape for shape in shapes if shape.tag in _POINTS]
        are_parts = all(map(_is_single, points)) and len(set(map(_label, points))) == len(points)
        sets = [points] if points and are_parts else [[shape] for shape in points]
        if len(boxes) == len(sets) == 1:
            yield Object(image, boxes[0], _parts(sets[0]), _label(boxes[0]))
            continue
        yield from (Object(image, box, [], _label(box)) for box in boxes)
        for each in sets:
            yield Object(image, None, _parts(each), "" if _is_single(each[0]) else _label(each[0]))


def _parts(points: list[Element]) -> list[Element]:
    return list(points[0].find_all("points")) if points[0].tag == "skeleton" else points


def positions_of(element: Element) -> list[float]:
    pairs = [pair.split(",") for pair in element.attributes["points"].split(";")]
    is_outside = element.attributes.get("outside", "0") != "0"
    return [math.nan if is_outside else float(value) for x, y in pairs for value in (x, y)]


def labels_of(own: Object, names: list[str]) -> dict[str, list[float]]:
    size = [float(own.image.attributes.get(side) or 0) for side in ("width", "height")]
    labels = {"stated_size": size}
    if own.box:
        box = [float(own.box.attributes[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
        labels["box"] = [*upright(box, float(own.box.attributes.get("rotation") or 0))]
    if own.points and all(map(_is_single, own.points)):
        known = {_label(point): positions_of(point) for point in own.points}
        labels["landmarks"] = [xy for name in names for xy in known.get(name, [math.nan] * 2)]
    elif own.points:
        labels["landmarks"] = positions_of(own.points[0])
    return labels


def read_cvat(
    file: str, tree: Element, is_told: bool, only: str | None, like: Reading | None
) -> Table:
    """`only` is the value of `--assume skeleton`."""
    images = [child for child in tree.children if child.tag == "image"]
    objects = chosen_objects(file, images, only)
    names = point_names(objects, like)
    found, added = Collector(file, "cvat"), []
    for own in objects:
        try:
            found.add(own.line, clean_path(own.image.attributes["name"]), labels_of(own, names))
            added.append(own)
        except (KeyError, ValueError):
            message = "CVAT's image needs a name, a box xtl, ytl, xbr, ybr, and points 'x,y;x,y'."
            found.skip(own.line, "bad annotation", message)
    table = found.finish(marks_missing=True)
    if "landmarks" in table.columns and table.columns["landmarks"].shape[1] == len(names):
        table.names["landmarks"] = names
    if kept := [added[at] for at in found.kept]:
        splits = [split_of(own.image.attributes.get("subset", "")) for own in kept]
        table.splits = None if None in splits else np.array(splits, np.int64)
        _add_classes_and_tags(table, kept, like)
    if empty := len(images) - len({id(own.image) for own in objects}):
        table.remarks.append(f"{empty} images have no box and no points, and are no samples.")
    tell_unread(table, images, is_told, ("box", "tag"))
    return table


def chosen_objects(file: str, images: list[Element], only: str | None) -> list[Object]:
    """Where there are none, each image stands for one."""
    if not images:
        raise LoaderError(
            f"{printable(file)} is CVAT's XML, and has no <image>. Tracks of a video are not read: "
            "export the task as 'CVAT for images'."
        )
    objects = [each for image in images for each in objects_in(image)]
    if only in (None, ALL):
        return objects or [Object(image, None, [], "") for image in images]
    if chosen := [each for each in objects if each.label == only]:
        return chosen
    raise LoaderError(
        f"{printable(file)} has no skeleton {printable(only or '')}. Correct --assume skeleton."
    )


def point_names(objects: list[Object], like: Reading | None) -> list[str]:
    """A point that only the other data has is missing in each of these samples, and no error."""
    names = [_label(point) for each in objects for point in each.points if _is_single(point)]
    theirs = like.names("landmarks") if like else []
    return list(dict.fromkeys(theirs + names if set(names) & set(theirs) else names))


def _add_classes_and_tags(table: Table, objects: list[Object], like: Reading | None) -> None:
    """The class is the shapes' label, or else the one tag that each image has."""
    their_classes = like.names("label") if like else []
    their_tags = like.names("attributes") if like else []
    labels, tags = [own.label for own in objects], [own.tags for own in objects]
    if len(set(labels)) > 1 or any(own.box for own in objects) or labels[0] in their_classes:
        table.classes = labels
    elif set(map(len, tags)) == {1} and not their_tags:
        table.classes = [min(own) for own in tags]
        return
    inherited = their_tags if like and like.format == "cvat" else []
    if used := sorted(set(inherited).union(*tags)):
        table.names["attributes"] = used
        table.columns["attributes"] = np.array([[tag in own for tag in used] for own in tags], "f4")


def tell_unread(
    table: Table, images: list[Element], is_told: bool, others: tuple[str, ...]
) -> None:
    """`others` are the shapes that were read beside points."""
    read = (*others, *_POINTS)
    unread = [shape for image in images for shape in image.children if shape.tag not in read]
    if unread:
        kinds = [f"{count} {tag}" for tag, count in Counter(each.tag for each in unread).items()]
        table.doubt(
            f"{location(table.file, unread[0].line)}: of CVAT's shapes, boxes, points and "
            f"skeletons are read, and these are not: {listed(kinds)}. For masks, export a "
            "'Segmentation mask' and list the pairs. Pass --format cvat to do without them.",
            is_told,
        )
    if first := next((each for image in images for each in image.find_all("attribute")), None):
        table.doubt(
            f"{location(table.file, first.line)}: the attributes of CVAT's shapes are not read. "
            "Pass --format cvat to do without them, or write them as a list, and join that.",
            is_told,
        )
