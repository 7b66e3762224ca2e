"""Read a pair's target, and boxes under our keys or as torchvision's datasets give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loader_client.protocol.fields import BOX_KEYS, IMAGE_ID
from loader_server.problems import as_utf8
from loader_server.sources.reading.annotated import corners_of
from loader_server.sources.reading.spool import as_array

_THEIR_KEYS = {"labels": "box_labels", "iscrowd": "box_crowd", "keypoints": "box_landmarks"}
# A target with two longer axes may be pixels. Points, boxes and matrices have a shorter one.
_LONGEST_SECOND_AXIS = 4


def class_of(value: object) -> str | int:
    label = as_array(value)
    if label.size != 1 or label.dtype.kind not in "Ubiuf":
        raise ValueError("a class must be one whole number or name. Other numbers go in 'values'")
    if label.dtype.kind == "f" and label.item() % 1:
        raise ValueError(f"the class {label.item()} is no whole number. Put it in 'values'")
    return as_utf8(label.item()) if label.dtype.kind == "U" else int(label.item())


def renamed(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which the keys that v2 has beside `boxes` are called as ours are."""
    names = {theirs: ours for theirs, ours in _THEIR_KEYS.items() if ours not in sample}
    return {names.get(key, key) if "boxes" in sample else key: sample[key] for key in sample}


def by_our_keys(target: Any, has_classes: bool) -> dict[str, Any]:
    """Return a pair's target as it would stand in a dict."""
    is_coco = isinstance(target, list) and all(isinstance(item, Mapping) for item in target)
    if is_coco or isinstance(target, Mapping):
        try:
            return _from_coco(target) if is_coco else _from_dict(target)
        except (KeyError, AttributeError) as error:
            raise ValueError(f"its target is not as torchvision gives it: {error!r}") from None
    array = as_array(target)
    if array.dtype.kind == "U" and not has_classes:
        raise ValueError(
            "its target is a str, which could be a class or a caption. Pass classes= with the "
            "names, or give dicts such as {'image': image, 'caption': text}"
        )
    if array.ndim > 1 and sorted(array.shape)[-2] > _LONGEST_SECOND_AXIS:
        raise ValueError(
            f"its target of shape {array.shape} may be pixels. Give dicts with 'image' and 'mask', "
            "'depth' or 'target_image', or with another key for what no op should move"
        )
    return {"target" if array.dtype.kind == "f" else "label": target}


def _from_coco(items: list[Mapping[str, Any]]) -> dict[str, Any]:
    has_points = all(item.get("keypoints") for item in items)
    return {
        "boxes": [corners_of(item["bbox"], "xywh") for item in items],
        "box_labels": [item["category_id"] for item in items],
        "box_crowd": [item.get("iscrowd") or item.get("ignore", 0) for item in items],
        "box_landmarks": [np.reshape(item["keypoints"], (-1, 3)) for item in items if has_points],
        IMAGE_ID: items[0].get(IMAGE_ID) if items else None,
    }


def _from_dict(target: Mapping[str, Any]) -> dict[str, Any]:
    """Read a target of `VOCDetection`, of `WIDERFace` or of v2."""
    if "annotation" in target:
        items, tags = target["annotation"].get("object", []), ("xmin", "ymin", "xmax", "ymax")
        corners = [[float(item["bndbox"][tag]) for tag in tags] for item in items]
        return {
            "boxes": np.reshape(corners, (-1, 4)) - (1, 1, 0, 0),
            "box_labels": [item["name"] for item in items],
            "box_crowd": [item.get("difficult") == "1" for item in items],
        }
    if "masks" in target:
        raise ValueError("instance masks are not supported. Take 'masks' out of the targets")
    if "bbox" in target and "boxes" not in target:
        rows = as_array(target["bbox"]).reshape(-1, 4).tolist()
        return {"boxes": [corners_of(row, "xywh") for row in rows], IMAGE_ID: target.get(IMAGE_ID)}
    if not target.keys() & {"boxes", IMAGE_ID}:
        raise ValueError("its target has no 'boxes'. Give other labels in one dict with 'image'")
    values = renamed({"boxes": [], **target})
    return {key: values[key] for key in (*BOX_KEYS, IMAGE_ID) if key in values}


def boxes_of(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Return each box's corners, class, crowd flag and points, as `ObjectColumn.add` takes them."""
    # torchvision's `BoundingBoxes` state their format.
    form = getattr(getattr(values["boxes"], "format", None), "name", "xyxy").lower()
    boxes = as_array(values["boxes"]).astype(float)
    count = boxes.size // 4
    labels, crowds = (as_array(values.get(key, [0] * count)) for key in ("box_labels", "box_crowd"))
    points = as_array(values.get("box_landmarks", [])).astype(float)
    points = points if points.size else np.empty((count, 0, 2))
    flags = as_array(values.get("box_visible", 1)) if points.size else np.array(1)
    fits = labels.shape == crowds.shape == points.shape[:-2] == (count,)
    fits &= points.shape[-1] in (2, 3) and flags.shape in ((), points.shape[:2])
    if not fits or boxes.size and boxes.shape != (count, 4):
        raise ValueError(
            "it must be N x 4, with N box_labels, N box_crowd, N x K x 2 box_landmarks and N x K "
            "box_visible, as far as those are given"
        )
    points[~((flags > 0) & (points[..., 2:] > 0).all(axis=2))] = np.nan
    return [
        (corners_of(box, form), str(class_of(label)), bool(crowd > 0), xy.ravel().tolist())
        for box, label, crowd, xy in zip(
            boxes.reshape(-1, 4).tolist(), labels, crowds, points[..., :2], strict=True
        )
    ]
