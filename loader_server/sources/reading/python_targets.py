"""Read a pair's target, and boxes under our keys or as torchvision's datasets give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loader_client.protocol.fields import BOX_KEYS, BOX_MASKS, IMAGE_ID
from loader_server.fields.instances import Segmentation, box_of, segmentation_of
from loader_server.problems import as_utf8
from loader_server.sources.reading.annotated import corners_of
from loader_server.sources.reading.spool import as_array

_THEIR_KEYS = {"labels": "box_labels", "iscrowd": "box_crowd", "keypoints": "box_landmarks"}
_THEIR_KEYS |= {"masks": BOX_MASKS}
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
    if "boxes" not in sample and BOX_MASKS not in sample:
        return dict(sample)
    return {"boxes": None} | {names.get(key, key): sample[key] for key in sample}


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
        BOX_MASKS: [item.get("segmentation") for item in items],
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
    if "bbox" in target and "boxes" not in target:
        rows = as_array(target["bbox"]).reshape(-1, 4).tolist()
        return {"boxes": [corners_of(row, "xywh") for row in rows], IMAGE_ID: target.get(IMAGE_ID)}
    if not target.keys() & {"boxes", "masks", IMAGE_ID}:
        raise ValueError("its target has no 'boxes'. Give other labels in one dict with 'image'")
    values = renamed({"boxes": None if "masks" in target else [], **target})
    return {key: values[key] for key in (*BOX_KEYS, IMAGE_ID) if key in values}


def _masks_of(given: Any) -> list[Segmentation | None]:
    """Read N x H x W flags, or a list that has an H x W array or COCO's segmentation for each."""
    masks = []
    for item in given if isinstance(given, list | tuple) else as_array(given):
        if not isinstance(item, list | tuple | Mapping | None) or _are_rows(item):
            item = as_array(item)
            if item.ndim != 2 or not item.size or item.dtype != bool and not _is_binary(item):
                raise ValueError(
                    "its masks must be N x H x W, with one value beside 0 in each. A mask of class "
                    "numbers goes under 'mask'"
                )
            item = item != 0
        masks.append(segmentation_of(item))
    return masks


def _are_rows(item: object) -> bool:
    """Return whether nested lists are an array's rows, as `tolist` gives them, and no polygons."""
    rows = item if isinstance(item, list | tuple) else ()
    is_even = len({len(row) if isinstance(row, list | tuple) else 0 for row in rows}) == 1
    return is_even and len(rows) > 1 and np.ndim(rows) == 2 and _is_binary(np.array(rows))


def _is_binary(mask: np.ndarray) -> bool:
    return np.count_nonzero(mask) == np.count_nonzero(mask == (mask.max() or 1))


def boxes_of(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Return each box's arguments for `ObjectColumn.add`. Without boxes, the masks give them."""
    # torchvision's `BoundingBoxes` state their format.
    form = getattr(getattr(values["boxes"], "format", None), "name", "xyxy").lower()
    masks, given = values.get(BOX_MASKS), values["boxes"]
    masks = None if masks is None else _masks_of(masks)
    if given is None and masks is not None:
        given = [box_of(x) if x and (x.runs or x.polygons) else (np.nan,) * 4 for x in masks]
    boxes = as_array(given).astype(float)
    count = boxes.size // 4
    masks = [None] * count if masks is None else masks
    labels, crowds = (as_array(values.get(key, [0] * count)) for key in ("box_labels", "box_crowd"))
    points = as_array(values.get("box_landmarks", [])).astype(float)
    points = points if points.size else np.empty((count, 0, 2))
    flags = as_array(values.get("box_visible", 1)) if points.size else np.array(1)
    fits = labels.shape == crowds.shape == points.shape[:-2] == (count,) == (len(masks),)
    fits &= points.shape[-1] in (2, 3) and flags.shape in ((), points.shape[:2])
    if not fits or boxes.size and boxes.shape != (count, 4):
        raise ValueError(
            "it must be N x 4, with N box_labels, N box_crowd, N x K x 2 box_landmarks, N x K "
            "box_visible and N box_masks, as far as those are given"
        )
    points[~((flags > 0) & (points[..., 2:] > 0).all(axis=2))] = np.nan
    pairs = points[..., :2].reshape(count, 2 * points.shape[1])
    return [
        (corners_of(box, form), str(class_of(label)), bool(crowd > 0), xy.tolist(), True, mask)
        for box, label, crowd, xy, mask in zip(
            boxes.reshape(-1, 4).tolist(), labels, crowds, pairs, masks, strict=True
        )
    ]
