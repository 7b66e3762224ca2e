"""`coco`: instances have a sample for each image, and keypoints one for each annotation."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.boxes import gather, numbering
from loader_server.sources.formats import skeletons
from loader_server.sources.formats.objects import EachObject, Objects, objects_of
from loader_server.sources.formats.skeletons import Skeletons
from loader_server.sources.positions import missing_as_nan, upright
from loader_server.sources.request import Request
from loader_server.sources.rows import notation
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Table, as_utf8

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
_SHAPES = frozenset(("bbox", "segmentation", "keypoints"))


def is_coco(document: object) -> bool:
    return isinstance(document, dict) and not {"images", "annotations"}.isdisjoint(document)


def _key(number: object) -> str:
    """Converters write an id as 7, 7.0 or "7", and not always alike."""
    return str(number).removesuffix(".0")


@dataclass(frozen=True)
class Document:
    """`images`, `classes` and `skeletons` go by their ids."""

    images: dict[str, Any]
    annotations: list[Any]
    classes: dict[str, str]
    skeletons: dict[str, list[str]]

    @property
    def with_points(self) -> list[dict[str, Any]]:
        return [x for x in self.annotations if isinstance(x, dict) and x.get("keypoints")]


def _by_id(file: str, images: list[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for image in images:
        first = found.setdefault(_key(image["id"]), image)
        if first.get("file_name") != image.get("file_name"):
            raise LoaderError(
                f"{printable(file)}: {printable(first.get('file_name'))} and "
                f"{printable(image.get('file_name'))} both have the id {printable(image['id'])}, "
                "so their annotations cannot be told apart. Give each image its own."
            )
    return found


def _parse(file: str, content: Any) -> Document:
    try:
        categories = {_key(each.get("id")): each for each in content.get("categories") or []}
        return Document(
            images=_by_id(file, content["images"]),
            annotations=list(content.get("annotations") or []),
            classes={
                key: as_utf8(str(each.get("name") or key)) for key, each in categories.items()
            },
            skeletons={
                key: [as_utf8(str(name)) for name in each["keypoints"]]
                for key, each in categories.items()
                if each.get("keypoints")
            },
        )
    except _MALFORMED:
        raise LoaderError(
            f"{printable(file)} is not COCO's JSON: it needs the lists 'images', each with "
            "an id, and 'annotations'."
        ) from None


def read(request: Request, content: object) -> Table:
    document = _parse(request.file, content)
    if document.annotations and not any(
        isinstance(each, dict) and _SHAPES & each.keys() for each in document.annotations
    ):
        raise LoaderError(
            f"{printable(request.file)} is COCO JSON in which no annotation has a bbox or "
            "keypoints. Write its labels as CSV or JSON Lines, or read it in Python, for "
            "build_store."
        )
    chosen = _skeletons(request, document)
    found = objects_of(request.file, "coco", request.overrides.per_image or chosen is None)
    chosen = chosen or Skeletons()
    request.assumed.read_as("coco")
    left_out = _add_annotations(found, document, chosen, request.assumed.get("box") or "xywh")
    table = found.finish()
    table.name_points(chosen.names)
    table.usual_roots = _usual_roots(request.file)
    if left_out:
        table.remarks.append(f"{left_out} crowd, point-less or other annotations are no samples.")
    if isinstance(found, EachObject):
        _add_classes(table, request, document, found.classes, chosen)
    else:
        numbering.declare(table, document.classes)
    return table


def _skeletons(request: Request, document: Document) -> Skeletons | None:
    """None if no annotation has points."""
    if not (used := {_key(each.get("category_id")) for each in document.with_points}):
        return None
    found = {key: names for key, names in document.skeletons.items() if key in used}
    return skeletons.choose(request, found or document.skeletons, document.classes)


def _usual_roots(file: str) -> list[str]:
    """`instances_train2017.json` has its images in `train2017`."""
    part = os.path.splitext(os.path.basename(file))[0].rpartition("_")[2]
    named = [f"{up}{folder}" for up in ("", "../") for folder in (part, f"images/{part}")]
    return [*named, "images", "../images", "data", ".."]


def _add_classes(
    table: Table, request: Request, document: Document, categories: list[str], chosen: Skeletons
) -> None:
    """One category alone is no class, unless the data of `--like` has classes."""
    written = [document.classes.get(key, key) for key in categories]
    known = {document.classes[key] for key in document.skeletons} | set(written)
    are_several = not chosen.only and len(known) > 1 and len(document.classes) > 1
    like = request.overrides.like
    if are_several or like and like.field("label"):
        table.classes, table.known_classes = written, sorted(known)


def _add_images(found: Objects, document: Document) -> dict[str, int]:
    numbers = {}
    for key, image in document.images.items():
        try:
            # LVIS has only an address, which ends in the folder and the name.
            path = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
            size = float(image.get("width") or 0), float(image.get("height") or 0)
            numbers[key] = found.add_image(0, clean_path(path), size, image["id"])
        except _MALFORMED:
            message = f"the image with the id {key} needs a file_name, and numbers as its size."
            found.skip(0, "bad annotation", message)
    return numbers


def _add_annotations(found: Objects, document: Document, chosen: Skeletons, form: str) -> int:
    """Returns how many are left out: as a sample, one needs points and must be no crowd."""
    images, left_out = _add_images(found, document), 0
    for number, annotation in enumerate(document.annotations, 1):
        image, called = None, f"annotation {number}"
        try:
            image = images[_key(annotation["image_id"])]
            category = _key(annotation.get("category_id", 0))
            points, is_crowd = _points(annotation, category, chosen), _is_crowd(annotation)
            if isinstance(found, EachObject) and (is_crowd or not gather.known_points(points).size):
                left_out += 1
                continue
            box = _box(annotation, points, form)
            found.add(image, 0, box, category, is_crowd, points, called=called)
        except _MALFORMED:
            needs = "a bbox of 4 numbers or a polygon, and keypoints as x, y, v triples"
            needs = "the image_id of an image with a file_name" if image is None else needs
            found.drop(image, 0, "bad annotation", f"{called} needs {needs}.")
    return left_out


def _is_crowd(annotation: dict[str, Any]) -> bool:
    flag = str(annotation.get("iscrowd") or 0).lower()
    return bool(float(notation.TRUTHS.get(flag, flag)))


def _points(annotation: dict[str, Any], category: str, chosen: Skeletons) -> np.ndarray | None:
    """Missing ones make them as many as the longest skeleton has."""
    if not annotation.get("keypoints") or chosen.only not in (None, category):
        return None
    numbers = [*map(float, annotation["keypoints"]), *[0, 0, 0] * chosen.lacking.get(category, 0)]
    triples = np.reshape(numbers, (-1, 3))
    return missing_as_nan(np.where(triples[:, 2:] > 0, triples[:, :2], np.nan))


def _box(annotation: dict[str, Any], points: np.ndarray | None, form: str) -> tuple[float, ...]:
    if annotation.get("bbox"):
        box = gather.corners_of(list(map(float, annotation["bbox"])), form)
        return upright(box, _rotation(annotation))
    if isinstance(polygons := annotation.get("segmentation"), list) and polygons:
        return gather.around([float(value) for polygon in polygons for value in polygon])
    return gather.around_points(points)


def _rotation(annotation: dict[str, Any]) -> float:
    """In degrees. CVAT writes a turned box as it was before, and without a polygon."""
    own = None if annotation.get("segmentation") else annotation.get("attributes")
    degrees = own.get("rotation") if isinstance(own, dict) else None
    return degrees if isinstance(degrees, int | float) else 0
