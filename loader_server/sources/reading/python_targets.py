"""Read classes and boxes from Python, under our keys or as torchvision's datasets give them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import (
    BOX_CROWD,
    BOX_KEYS,
    BOX_LABELS,
    BOX_LANDMARKS,
    BOX_VISIBLE,
    BOXES,
    IMAGE_ID,
)
from loader_server.problems import as_utf8
from loader_server.sources.reading.spool import as_array

_THEIR_KEYS = {"labels": BOX_LABELS, "iscrowd": BOX_CROWD, "keypoints": BOX_LANDMARKS}


class Boxes(NamedTuple):
    """Each list has an item for each box, as `ObjectColumn.add` takes it."""

    corners: list[list[float]]
    labels: list[str]
    crowds: list[bool]
    points: list[list[float]]


def floats_of(value: object, key: str) -> np.ndarray:
    try:
        return as_array(value).astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{key} must be an array of numbers") from None


def int64_of(value: int, key: str) -> np.ndarray:
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{key} is a whole number that int64 cannot hold. Give it as a str")
    return np.array(value, np.int64)


def class_of(value: object, key: str = "label") -> str | np.ndarray:
    label = as_array(value)
    if label.size == 1 and label.dtype.kind == "U":
        return as_utf8(label.item())
    if label.size != 1 or label.dtype.kind not in "biuf" or label.item() % 1:
        raise ValueError(f"a {key} must be one whole number or name. Other numbers go in 'values'")
    return int64_of(int(label.item()), key)


def with_our_keys(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which the keys that v2 has beside `boxes` are called as ours are."""
    values = dict(sample)
    for theirs, ours in _THEIR_KEYS.items():
        if BOXES in values and theirs in values and ours not in values:
            values[ours] = values.pop(theirs)
    return values


def is_detection(target: object) -> bool:
    """Return whether a pair's target is a dict, or COCO's list of them, which may be empty."""
    is_listed = isinstance(target, list) and all(isinstance(item, Mapping) for item in target)
    return isinstance(target, Mapping) or is_listed


def image_id_of(target: object) -> object:
    first = target[0] if isinstance(target, list) and target else target
    value = first.get(IMAGE_ID) if isinstance(first, Mapping) else None
    return None if value is None else np.asarray(class_of(value, IMAGE_ID)).item()


def from_detection(target: Any) -> dict[str, Any]:
    """Return our keys for a target of v2, `CocoDetection`, `VOCDetection` or `WIDERFace`."""
    try:
        if isinstance(target, list):
            has_points = all(item.get("keypoints") for item in target)
            points = [np.reshape(item["keypoints"], (-1, 3)) for item in target if has_points]
            return {
                BOXES: _corners([item["bbox"] for item in target], "XYWH"),
                BOX_LABELS: [item["category_id"] for item in target],
                BOX_CROWD: [item.get("iscrowd", 0) for item in target],
                BOX_LANDMARKS: points,
            }
        if "annotation" in target:
            items, tags = target["annotation"].get("object", []), ("xmin", "ymin", "xmax", "ymax")
            corners = _corners([[item["bndbox"][tag] for tag in tags] for item in items], "XYXY")
            return {
                BOXES: corners - (1, 1, 0, 0),
                BOX_LABELS: [item["name"] for item in items],
                BOX_CROWD: [item.get("difficult") == "1" for item in items],
            }
    except (KeyError, AttributeError) as error:
        raise ValueError(f"its target is not as torchvision gives it: {error!r}") from None
    if "masks" in target:
        raise ValueError("instance masks are not supported. Take 'masks' out of the targets")
    if "bbox" in target and BOXES not in target:
        return {BOXES: _corners(floats_of(target["bbox"], "bbox").reshape(-1, 4), "XYWH")}
    if not target.keys() & {BOXES, IMAGE_ID}:
        raise ValueError("its target has no 'boxes'. Give other labels in one dict with 'image'")
    values = with_our_keys({BOXES: [], **target})
    return {key: values[key] for key in BOX_KEYS if key in values}


def _corners(value: object, form: str) -> np.ndarray:
    boxes = floats_of(value, BOXES)
    if form not in ("XYXY", "XYWH", "CXCYWH") or boxes.size and boxes.shape[1:] != (4,):
        raise ValueError(f"boxes must be N x 4, as x1, y1, x2, y2, and not {boxes.shape} of {form}")
    first, second = np.hsplit(boxes.reshape(-1, 4), 2)
    if form == "CXCYWH":
        first = first - second / 2
    return np.hstack([first, second if form == "XYXY" else first + second])


def boxes_of(values: Mapping[str, Any]) -> Boxes:
    if BOXES not in values:
        raise ValueError(f"{min(values.keys() & BOX_KEYS)} needs boxes")
    # torchvision's `BoundingBoxes` state their format.
    form = getattr(getattr(values[BOXES], "format", None), "name", "XYXY")
    corners = _corners(values[BOXES], form)
    if (count := len(corners)) > limits.BOXES:
        raise ValueError(f"{count} boxes are past the limit of {limits.BOXES}. Cut it into tiles")
    labels, crowds = (as_array(values.get(key, [0] * count)) for key in (BOX_LABELS, BOX_CROWD))
    if not labels.shape == crowds.shape == (count,):
        raise ValueError(f"box_labels and box_crowd need a value for each of the {count} boxes")
    classes = [str(class_of(label, "box's label")) for label in labels]
    is_crowd = floats_of(crowds, BOX_CROWD) > 0
    return Boxes(corners.tolist(), classes, is_crowd.tolist(), _points(values, count))


def _points(values: Mapping[str, Any], count: int) -> list[list[float]]:
    if not count or not (points := floats_of(values.get(BOX_LANDMARKS, []), BOX_LANDMARKS)).size:
        return [[]] * count
    if points.ndim != 3 or len(points) != count or points.shape[2] not in (2, 3):
        raise ValueError(f"box_landmarks must be {count} x K x 2, not {points.shape}")
    flags = floats_of(values.get(BOX_VISIBLE, np.ones(points.shape[:2])), BOX_VISIBLE)
    if flags.shape != points.shape[:2]:
        raise ValueError("box_visible must have a flag for each of box_landmarks")
    points[~((flags > 0) & (points[..., 2:] > 0).all(axis=2))] = np.nan
    return list(points[..., :2].reshape(count, -1).tolist())
