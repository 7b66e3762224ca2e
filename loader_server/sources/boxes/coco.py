"""COCO's JSON with a sample for each image: instances, or keypoints under `--per-image`."""

import os
from typing import Any

import numpy as np

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_LANDMARKS
from loader_server.sources import positions
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.boxes import gather, numbering
from loader_server.sources.formats import coco
from loader_server.sources.formats.coco import MALFORMED, Document, key_of
from loader_server.sources.like import Reading
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Problem, Table

_SHAPES = frozenset(("bbox", "segmentation", "keypoints"))


def read_instances(
    file: str, document: Document, assumed: Assumptions, like: Reading | None
) -> Table:
    if document.annotations and not any(
        isinstance(each, dict) and _SHAPES & each.keys() for each in document.annotations
    ):
        raise LoaderError(
            f"{printable(file)} is COCO JSON in which no annotation has a bbox or keypoints. Write "
            "its labels as CSV or JSON Lines, or read it in Python, for build_store."
        )
    found = gather.Gatherer(file, "coco")
    images = _add_images(found, document)
    skeletons = (
        coco.choose_skeletons(file, document, assumed, like) if document.with_points else None
    )
    only, strays = skeletons and skeletons.only, []
    for number, annotation in enumerate(document.annotations, 1):
        image, called = None, f"annotation {number}"
        try:
            image = images[key_of(annotation["image_id"])]
            category = key_of(annotation.get("category_id", 0))
            points = _points(annotation) if only in (None, category) else None
            box, is_crowd = (
                _box(annotation, points, assumed.get("box") or "xywh"),
                coco.is_crowd(annotation),
            )
            found.add(image, 0, box, category, is_crowd, points, called=f"the box of {called}")
        except MALFORMED:
            if image is None:
                message = f"{called} needs the image_id of an image with a file_name. Correct it."
                strays.append(Problem(file, 0, "bad annotation", message))
            else:
                why = f"{called} needs a bbox of 4 numbers or a polygon, and keypoints in threes."
                found.drop(image, 0, "bad annotation", why)
    table = found.finish()
    table.dropped += strays
    table.names[BOX_LANDMARKS] = skeletons.names if skeletons else []
    numbering.declare(table, document.classes)
    part = os.path.splitext(os.path.basename(file))[0].rpartition("_")[2]
    table.usual_roots = [
        f"{up}{folder}" for up in ("", "../") for folder in (part, f"images/{part}")
    ]
    table.usual_roots += ["images", "../images", "data", ".."]
    return table


def _add_images(found: gather.Gatherer, document: Document) -> dict[str, int]:
    numbers = {}
    for key, image in document.images.items():
        try:
            # LVIS has only an address, which ends in the folder and the name.
            path = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
            size = float(image.get("width") or 0), float(image.get("height") or 0)
            numbers[key] = found.add_image(0, clean_path(path), size)
        except MALFORMED:
            message = f"the image with the id {key} needs a file_name, and numbers as its size."
            found.problems.append(Problem(found.file, 0, "bad annotation", message))
    return numbers


def _points(annotation: dict[str, Any]) -> np.ndarray | None:
    if not annotation.get("keypoints"):
        return None
    triples = np.array(annotation["keypoints"], np.float64).reshape(-1, 3)
    return np.where(triples[:, 2:] > 0, triples[:, :2], np.nan)


def _box(annotation: dict[str, Any], points: np.ndarray | None, form: str) -> tuple[float, ...]:
    if annotation.get("bbox"):
        box = gather.corners_of(list(map(float, annotation["bbox"])), form)
        return positions.upright(box, coco.rotation_of(annotation))
    if isinstance(polygons := annotation.get("segmentation"), list) and polygons:
        return gather.around([float(value) for polygon in polygons for value in polygon])
    if points is None:
        raise ValueError("it has no shape")
    left, top, right, bottom = gather.around(points[~np.isnan(points[:, 0])].ravel().tolist())
    return left, top, right + 1, bottom + 1
