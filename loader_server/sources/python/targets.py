"""A sample's boxes from Python: under our keys, or as the target of a torchvision dataset."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol.fields import (
    BOX_CROWD,
    BOX_KEYS,
    BOX_LABELS,
    BOX_LANDMARKS,
    BOX_VISIBLE,
    BOXES,
    IMAGE_ID,
)
from loader_server.sources import positions
from loader_server.sources.boxes import gather
from loader_server.sources.python.conversions import as_array, label_of

THEIR_KEYS = {
    "boxes": BOXES,
    "labels": BOX_LABELS,
    "iscrowd": BOX_CROWD,
    "keypoints": BOX_LANDMARKS,
}


class Objects(NamedTuple):
    """`points` is N x K x 2, with NaN for missing ones."""

    corners: np.ndarray
    classes: list[str]
    crowds: list[bool]
    points: np.ndarray

    def add_to(self, found: gather.Gatherer, image: int, line: int) -> None:
        for at, box in enumerate(self.corners.tolist()):
            found.add(image, line, box, self.classes[at], self.crowds[at], self.points[at])


def is_target(value: object) -> bool:
    """Of a pair's second half. COCO's list of annotations may be empty."""
    is_listed = isinstance(value, list) and all(isinstance(each, Mapping) for each in value)
    return isinstance(value, Mapping) or is_listed


def from_target(target: Any) -> dict[str, object]:
    """Our keys, from v2's dict or a target of `CocoDetection`, `VOCDetection` or `WIDERFace`."""
    try:
        if not isinstance(target, Mapping):
            return _from_coco(target)
        if "annotation" in target:
            return _from_voc(target["annotation"].get("object", []))
        if "bbox" in target and BOXES not in target:
            return {
                BOXES: positions.corners(_numbers(target["bbox"], "bbox").reshape(-1, 4), "xywh")
            }
    except (KeyError, AttributeError) as error:
        raise ValueError(
            f"its target is not as torchvision's datasets give it: {error!r}"
        ) from None
    if not target.keys() & {BOXES, IMAGE_ID}:
        raise ValueError("its target has no 'boxes'. Give other labels in one dict with 'image'")
    own = {THEIR_KEYS.get(key, key): value for key, value in target.items()}
    return {BOXES: []} | {key: own[key] for key in BOX_KEYS if key in own}


def image_id_of(target: object) -> object:
    """Return the id in v2's dict or in COCO's first annotation, or None."""
    first = target[0] if isinstance(target, list) and target else target
    value = first.get(IMAGE_ID) if isinstance(first, Mapping) else None
    return value if value is None or isinstance(value, str) else as_array(value).item()


def _from_coco(annotations: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    boxes = _numbers([each["bbox"] for each in annotations], "bbox").reshape(-1, 4)
    found: dict[str, object] = {
        BOXES: positions.corners(boxes, "xywh"),
        BOX_LABELS: [each["category_id"] for each in annotations],
        BOX_CROWD: [each.get("iscrowd", 0) for each in annotations],
    }
    if annotations and all(each.get("keypoints") for each in annotations):
        found[BOX_LANDMARKS] = [np.reshape(each["keypoints"], (-1, 3)) for each in annotations]
    return found


def _from_voc(objects: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = np.reshape(
        [[float(each["bndbox"][tag]) for tag in tags] for each in objects], (-1, 4)
    )
    return {
        BOXES: corners - (1, 1, 0, 0),
        BOX_LABELS: [each["name"] for each in objects],
        BOX_CROWD: [each.get("difficult") == "1" for each in objects],
    }


def _numbers(value: object, key: str) -> np.ndarray:
    try:
        return as_array(value).astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{key} must be an array of numbers") from None


def _corners(value: object) -> np.ndarray:
    """torchvision's `BoundingBoxes` say their own format."""
    boxes, form = _numbers(value, BOXES), getattr(getattr(value, "format", None), "name", "XYXY")
    if (
        form not in ("XYXY", "XYWH", "CXCYWH")
        or boxes.size
        and (boxes.ndim != 2 or boxes.shape[1] != 4)
    ):
        raise ValueError(f"boxes must be N x 4, as x1, y1, x2, y2, and not {boxes.shape} of {form}")
    return positions.corners(boxes.reshape(-1, 4), form.lower())


def _points(sample: Mapping[str, object], count: int) -> np.ndarray:
    if not count or not (points := _numbers(sample.get(BOX_LANDMARKS, []), BOX_LANDMARKS)).size:
        return np.empty((count, 0, 2))
    if points.ndim != 3 or len(points) != count or points.shape[2] not in (2, 3):
        raise ValueError(f"box_landmarks must be {count} x K x 2, not {points.shape}")
    is_known = (
        points[..., 2:] > 0 if points.shape[2] == 3 else np.ones((*points.shape[:2], 1), bool)
    )
    if BOX_VISIBLE in sample:
        flags = _numbers(sample[BOX_VISIBLE], BOX_VISIBLE)
        if flags.shape != points.shape[:2]:
            raise ValueError("box_visible must have a flag for each of box_landmarks")
        is_known &= flags[..., None] > 0
    return np.where(is_known, points[..., :2], np.nan)


def objects_of(sample: Mapping[str, object]) -> Objects | None:
    if BOXES not in sample:
        if others := sample.keys() & set(BOX_KEYS):
            raise ValueError(f"{min(others)} needs boxes")
        return None
    corners = _corners(sample[BOXES])
    each = {key: as_array(sample.get(key, [0] * len(corners))) for key in (BOX_LABELS, BOX_CROWD)}
    for key, values in each.items():
        if values.shape != (len(corners),):
            raise ValueError(f"{key} must have a value for each of the {len(corners)} boxes")
    try:
        classes = [str(label_of(label)) for label in each[BOX_LABELS]]
    except ValueError:
        raise ValueError("box_labels must be whole numbers or names") from None
    crowds = (_numbers(each[BOX_CROWD], BOX_CROWD) > 0).tolist()
    return Objects(corners, classes, crowds, _points(sample, len(corners)))
