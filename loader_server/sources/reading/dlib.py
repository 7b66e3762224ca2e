"""The XML of dlib's imglab. As the last reader of XML, it refuses all other XML."""

import re
from xml.etree.ElementTree import Element

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.reading import annotated
from loader_server.sources.reading.document import UNUSUAL, Document
from loader_server.sources.reading.foreign import name_of
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Hint, Request, Rows
from loader_server.storage.texts import line_of

_NUMBER = re.compile("[0-9]{1,3}")


def claims(request: Request, source: Document) -> bool:
    return True


def read(request: Request, source: Document) -> Rows:
    root, images = source.xml, annotated.ImageList(source.path, "dlib")
    if root.find(".//image[@file]") is None:
        kind = name_of(source.path) or f"XML of <{printable(root.tag, 40)}>"
        raise LoaderError(
            f"{printable(source.path)} is {kind}. Of XML, we read dlib's, CVAT's for images, and "
            f"a folder of VOC's. {UNUSUAL}"
        )
    names = _part_names(root)
    # An ignored box needs no label, and then counts as the first class.
    first_label = min(filter(None, map(_label, root.iter("box"))), default=None)
    for image in root.iter("image"):
        row = images.add(line_of(image), image.get("file"), image.attrib, None)
        for box in image.iter("box"):
            is_crowd = box.get("ignore", "0") != "0"
            label = _label(box) or (first_label if is_crowd else None)
            try:
                sides = [float(box.attrib[side]) for side in ("left", "top", "width", "height")]
                corners, points = annotated.corners_of(sides, "xywh"), _points(box, names)
                images.objects.add(row, source.path, line_of(box), corners, label, is_crowd, points)
            except (KeyError, ValueError):
                cause = "a box needs left, top, width and height, and x and y in its parts."
                images.drop(row, line_of(box), cause)
    return images.finish(Hint(role=OBJECTS, names=names, unit="pixels", is_exploded=True))


def _label(box: Element) -> str:
    return box.findtext("label", "").strip()


def _part_name(part: Element) -> str:
    name = part.get("name", "")
    return str(int(name)) if _NUMBER.fullmatch(name) else name


def _part_names(root: Element) -> tuple[str, ...]:
    names = sorted(set(map(_part_name, root.iter("part"))))
    if not names or not all(map(_NUMBER.fullmatch, names)):
        return tuple(names)
    numbers = list(map(int, names))
    # A number that no box has still holds its place.
    return tuple(map(str, range(min(*numbers, 1), max(numbers) + 1)))


def _points(box: Element, names: tuple[str, ...]) -> list[float]:
    parts = {
        _part_name(part): annotated.point_at(float(part.attrib["x"]), float(part.attrib["y"]))
        for part in box.iter("part")
    }
    return [value for name in names for value in parts.get(name, annotated.MISSING_POINT)]
