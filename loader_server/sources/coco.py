"""`coco`: keypoint JSON, with a sample for each annotation."""

import json
from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources import text
from loader_server.sources.collector import Collector, Labels
from loader_server.sources.listing import clean_path
from loader_server.sources.table import Table, as_utf8, location

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


def read_json(file: str) -> Any:
    data = text.read_bytes(file)
    try:
        return json.loads(data.decode(text.encoding_of(data), "replace"))
    except json.JSONDecodeError as error:
        raise LoaderError(
            f"{location(file, error.lineno)}: this is not whole JSON ({error.msg}, column "
            f"{error.colno}). Correct it."
        ) from None
    except (RecursionError, ValueError):
        raise LoaderError(
            f"{printable(file)}: the JSON is too deep or its numbers too long."
        ) from None


def read_coco(file: str) -> Table:
    document = read_json(file)
    try:
        images = {image["id"]: image for image in document["images"]}
        annotations = list(document["annotations"])
        named = [kind.get("keypoints") or [] for kind in document.get("categories") or []]
        names = [as_utf8(str(name)) for name in next(filter(None, named), [])]
    except _MALFORMED:
        raise LoaderError(
            f"{printable(file)} is not COCO keypoint JSON: it needs the lists 'images', each with "
            "an id, and 'annotations'."
        ) from None
    found, left_out = Collector(file, "coco"), 0
    for number, annotation in enumerate(annotations, 1):
        try:
            labels = _labels(annotation)
            if labels is None:
                left_out += 1
                continue
            image = images[annotation["image_id"]]
            size = [float(image.get(side) or 0) for side in ("width", "height")]
            path = clean_path(image["file_name"])
            found.add(0, path, {**labels, "stated_size": size}, f"annotation {number} ({path})")
        except _MALFORMED:
            message = (
                f"annotation {number} needs keypoints as x, y, v triples, a bbox of 4 numbers, and "
                "the image_id of an image with a file_name."
            )
            found.skip(0, "bad annotation", message)
    table = found.finish()
    table.names["landmarks"] = names
    if left_out:
        table.notes.append(f"{left_out} crowd or point-less annotations are no samples.")
    return table


def _labels(annotation: dict[str, Any]) -> Labels | None:
    triples = [float(value) for value in annotation.get("keypoints") or []]
    points = list(zip(triples[0::3], triples[1::3], triples[2::3], strict=True))
    known = [(x, y) for x, y, visibility in points if visibility > 0]
    if annotation.get("iscrowd") or not known:
        return None
    if annotation.get("bbox"):
        x, y, width, height = map(float, annotation["bbox"])
        box = [x, y, x + width, y + height]
    else:
        xs, ys = zip(*known, strict=True)
        box = [min(xs), min(ys), max(xs) + 1, max(ys) + 1]
    return {
        "landmarks": [value if v > 0 else 0.0 for x, y, v in points for value in (x, y)],
        "labelled": [visibility > 0 for *_, visibility in points],
        "box": box,
    }
