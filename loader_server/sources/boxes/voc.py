"""Pascal VOC: an XML file for each image, and lists of ids that make the splits."""

import itertools
import os
import re
from collections.abc import Sequence

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import positions
from loader_server.sources.boxes import gather
from loader_server.sources.formats.xml_tree import Element, read_xml
from loader_server.sources.roots import stem_of
from loader_server.sources.rows import notation, text
from loader_server.sources.rows.listing import Row, clean_path
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
# Later ones win, as `trainval` has the images of `val` too.
_SETS = {"trainval": 0, "train": 0, "val": 1, "test": 2}


def is_voc(tree: Element) -> bool:
    parts = ("object", "size", "filename")
    return tree.tag.lower() == "annotation" and any(map(tree.child, parts))


def seems_voc(file: str) -> bool:
    try:
        return is_voc(read_xml(file))
    except LoaderError:
        return b"<annotation" in text.read_bytes(file, 4096)


def image_named(tree: Element) -> str:
    return clean_path(tree.text_of("filename"))


def _number(element: Element | None, tag: str) -> float:
    return notation.number(element.text_of(tag) if element else "", "")


def _stated_size(tree: Element) -> tuple[float, float]:
    try:
        return _number(tree.child("size"), "width"), _number(tree.child("size"), "height")
    except ValueError:
        return 0, 0


def read_files(
    file: str, images: list[tuple[int, str]], labels: list[str | None]
) -> tuple[Table, list[int]]:
    """Each image has a line and a path. Returns which are kept: a broken file skips its image."""
    found, kept, boxes = gather.Gatherer(file, "voc"), [], []
    for row, ((line, path), label) in enumerate(zip(images, labels, strict=True)):
        try:
            tree = read_xml(label) if label else Element("annotation", {}, 0)
        except LoaderError as error:
            found.skip(line, "bad label file", str(error))
            continue
        kept.append(row)
        image = found.add_image(line, path, _stated_size(tree))
        # A person's hands and feet have boxes too, within its own.
        for each in (child for child in tree.children if child.tag.lower() == "object"):
            if read := _read_object(each):
                boxes.append((image, each.line, label or "", *read, _rotation_of(each)))
            else:
                why = "an object needs a name, and xmin, ymin, xmax and ymax as numbers."
                found.drop(image, each.line, "bad annotation", why, label or "")
    # Corners count from 1 and are inclusive, unless they are no pixels.
    first = 0 if positions.are_fractions(np.array([box[3] for box in boxes])) else 1
    for image, line, label, (left, top, right, bottom), name, is_difficult, degrees in boxes:
        box = positions.upright((left - first, top - first, right, bottom), degrees)
        found.add(image, line, box, name, is_difficult, file=label)
    return found.finish(), kept


def _read_object(element: Element) -> tuple[Sequence[float], str, bool] | None:
    name, box, polygon = element.text_of("name"), element.child("bndbox"), element.child("polygon")
    try:
        if box and all(map(box.text_of, _CORNERS)):
            corners: Sequence[float] = [_number(box, tag) for tag in _CORNERS]
        elif polygon:
            # As <x1> and <y1>, or as <x> and <y> in a <pt>.
            parts = [part for each in polygon.children for part in each.children or [each]]
            corners = gather.around(
                [notation.number(x.text.strip(), "") for x in parts if x.tag[0] in "xy"]
            )
        else:
            return None
    except ValueError:
        return None
    is_difficult = element.text_of("difficult").lower() in ("1", "true", "yes")
    return (corners, name, is_difficult) if name else None


def _rotation_of(element: Element) -> float:
    """CVAT's, in degrees."""
    own = (each for each in element.find_all("attribute") if each.text_of("name") == "rotation")
    written = next((each.text_of("value") for each in own), "")
    return notation.number(written) if re.fullmatch(r"-?\d{1,3}(\.\d+)?", written) else 0


def read_set(file: str, rows: list[Row]) -> Table | None:
    """The images of a list of ids in `ImageSets/Main`, still without their boxes."""
    *_, above, own = os.path.dirname(f"/{file}").lower().split("/")
    if (above, own) != ("imagesets", "main"):
        return None
    ids = [(line, row.strip(",; \t")) for line, row in rows]
    if any(len(each.split()) > 1 for _, each in ids):
        return None
    table = Table(file, "voc", np.array([line for line, _ in ids]), [each for _, each in ids])
    table.usual_roots = ["../../JPEGImages", "../../images"]
    return table


def splits_of(labels: list[str | None], watch: Watch, notes: list[str]) -> np.ndarray | None:
    """By `ImageSets/Main` beside the folder of each file. An image in no set is in no split."""
    sets: dict[str, dict[str, int]] = {}
    splits = []
    for label in labels:
        folder, name = os.path.split(label or "")
        if label and folder not in sets:
            sets[folder] = _read_sets(f"{os.path.dirname(folder)}/ImageSets/Main", watch, notes)
        splits.append(sets.get(folder, {}).get(stem_of(name[:-4]), -1))
    return np.array(splits, np.int64) if any(sets.values()) else None


def _read_sets(folder: str, watch: Watch, notes: list[str]) -> dict[str, int]:
    ids = {
        name: {stem_of(row.strip(",;")) for _, row in text.read_rows(file)}
        for name in _SETS
        if watch.add(file := f"{folder}/{name}.txt")
    }
    for one, other in itertools.combinations([name for name in ids if name != "trainval"], 2):
        if both := ids[one] & ids[other]:
            notes.append(
                f"{printable(folder)}: {len(both)} images are in both {one}.txt and {other}.txt, "
                f"such as {printable(min(both))}, and are read as {other}. Give one of these lists "
                "as the source to get all of it."
            )
    return {each: _SETS[name] for name, own in ids.items() for each in own}
