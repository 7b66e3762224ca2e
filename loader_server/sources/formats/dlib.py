"""`dlib`: imglab's XML, with a sample for each box."""

import re

from loader_server.sources.collector import Collector
from loader_server.sources.formats.xml_tree import Element
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Table


def _part_name(part: Element) -> str:
    name = part.attributes.get("name", "")
    return str(int(name)) if re.fullmatch("[0-9]{1,3}", name) else name


def part_names(boxes: list[Element]) -> list[str]:
    names = sorted({_part_name(part) for box in boxes for part in box.find_all("part")})
    if not names or not all(re.fullmatch("[0-9]{1,3}", name) for name in names):
        return names
    numbers = list(map(int, names))
    # A part that no box has still holds its place.
    return list(map(str, range(min(*numbers, 1), max(numbers) + 1)))


def read_box(box: Element) -> tuple[list[float], dict[str, tuple[float, float]]]:
    """Its corners, and its parts by name. Raises KeyError or ValueError."""
    left, top, width, height = (
        float(box.attributes[key]) for key in ("left", "top", "width", "height")
    )
    parts = {
        _part_name(part): (float(part.attributes["x"]), float(part.attributes["y"]))
        for part in box.find_all("part")
    }
    return [left, top, left + width, top + height], parts


def read_dlib(file: str, tree: Element) -> Table:
    boxes = [
        (image.attributes, box)
        for image in tree.find_all("image")
        for box in image.find_all("box")
        if box.attributes.get("ignore", "0") == "0"
    ]
    found, names = Collector(file, "dlib"), part_names([box for _, box in boxes])
    for image, box in boxes:
        try:
            corners, parts = read_box(box)
            labels: dict[str, list[float]] = {
                "box": corners,
                "stated_size": [float(image.get(side, 0)) for side in ("width", "height")],
            }
            if names:
                labels["landmarks"] = [xy for name in names for xy in parts.get(name, (0.0, 0.0))]
                labels["labelled"] = [name in parts for name in names]
            found.add(box.line, clean_path(image["file"]), labels)
        except (KeyError, ValueError):
            message = (
                "a box needs an image with a file; left, top, width, height; and x, y in parts."
            )
            found.skip(box.line, "bad annotation", message)
    table = found.finish()
    table.names["landmarks"] = names
    return table
