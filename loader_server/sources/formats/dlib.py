"""`dlib`: imglab's XML. A box that is ignored is a crowd."""

import re

import numpy as np

from loader_server.sources.boxes.gather import corners_of
from loader_server.sources.formats.objects import add_element, objects_of
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.request import Request
from loader_server.sources.table import Table


def read(request: Request, tree: Element) -> Table:
    per_image = request.overrides.per_image
    found = objects_of(request.file, "dlib", per_image)
    names = _part_names(_boxes_in(tree, per_image))
    for image in tree.find_all("image"):
        if (number := add_element(found, image, "file")) is None:
            continue
        for box in _boxes_in(image, per_image):
            try:
                corners, points = _corners(box), _points(box, names)
                found.add(number, box.line, corners, box.text_of("label"), _is_ignored(box), points)
            except (KeyError, ValueError):
                why = "a box needs left, top, width and height, and x and y in its parts."
                found.drop(number, box.line, "bad annotation", why)
    table = found.finish()
    table.name_points(names)
    return table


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
    return np.reshape([parts.get(name, (np.nan, np.nan)) for name in names], (-1, 2))
