"""`dlib`: imglab's XML. A box that is ignored is a crowd."""

import re

import numpy as np

from loader_client.protocol.errors import printable
from loader_server.sources.boxes.gather import corners_of
from loader_server.sources.formats.objects import EachObject, add_element, objects_of
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.positions import missing_as_nan
from loader_server.sources.request import Request
from loader_server.sources.table import Table


def read(request: Request, tree: Element) -> Table:
    per_image = request.overrides.per_image
    found = objects_of(request.file, "dlib", per_image)
    boxes = _boxes_in(tree, per_image)
    names = _part_names(boxes)
    # What is ignored has no label, and counts as the first class.
    first = min(filter(None, (box.text_of("label") for box in boxes)), default="")
    for image in tree.find_all("image"):
        if (number := add_element(found, image, "file")) is None:
            continue
        for box in _boxes_in(image, per_image):
            is_crowd = _is_ignored(box)
            label = box.text_of("label") or (first if is_crowd else "")
            try:
                found.add(number, box.line, _corners(box), label, is_crowd, _points(box, names))
            except (KeyError, ValueError):
                why = "a box needs left, top, width and height, and x and y in its parts."
                found.drop(number, box.line, "bad annotation", why)
    table = found.finish()
    table.name_points(names)
    if isinstance(found, EachObject) and first:
        _add_classes(table, found.classes)
    return table


def _add_classes(table: Table, labels: list[str]) -> None:
    if lacking := labels.count(""):
        said = f"{printable(table.file)}: {lacking} boxes have no <label>, so no class is read."
        table.doubt(said, "give each box one")
    else:
        table.classes = labels


def _boxes_in(element: Element, with_crowds: bool) -> list[Element]:
    return [box for box in element.find_all("box") if with_crowds or not _is_ignored(box)]


def _is_ignored(box: Element) -> bool:
    return box.attributes.get("ignore", "0") != "0"


def _part_name(part: Element) -> str:
    name = part.attributes.get("name", "")
    return str(int(name)) if re.fullmatch("[0-9]{1,3}", name) else name


def _part_names(boxes: list[Element]) -> list[str]:
    names = sorted({_part_name(part) for box in boxes for part in box.find_all("part")})
    if not names or not all(re.fullmatch("[0-9]{1,3}", name) for name in names):
        return names
    numbers = list(map(int, names))
    # A part that no box has still holds its place.
    return list(map(str, range(min(*numbers, 1), max(numbers) + 1)))


def _corners(box: Element) -> tuple[float, ...]:
    sides = "left", "top", "width", "height"
    return corners_of([float(box.attributes[side]) for side in sides], "xywh")


def _points(box: Element, names: list[str]) -> np.ndarray:
    parts = {
        _part_name(part): (float(part.attributes["x"]), float(part.attributes["y"]))
        for part in box.find_all("part")
    }
    return missing_as_nan(np.reshape([parts.get(x, (np.nan, np.nan)) for x in names], (-1, 2)))
