"""COCO's JSON of instances or keypoints."""

import math
import os
from collections.abc import Mapping
from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields import instances
from loader_server.fields.instances import Segmentation
from loader_server.problems import as_utf8
from loader_server.sources.paths import clean_path
from loader_server.sources.reading import annotated
from loader_server.sources.reading.annotated import MISSING_POINT, Box, ImageList
from loader_server.sources.reading.document import UNUSUAL, Document
from loader_server.sources.reading.notation import TRUTHS
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.rows import Hint, Request, Rows

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
_SHAPES = frozenset(("bbox", "segmentation", "keypoints"))


def claims(request: Request, source: Document) -> bool:
    return isinstance(source.json, dict) and bool({"images", "annotations"} & source.json.keys())


def read(request: Request, source: Document) -> Rows:
    return read_content(request, source.path, source.json)


def key_of(written_id: object) -> str:
    """Return an id as a text. Converters write one as 7, 7.0 or "7", and not always alike."""
    return str(written_id).removesuffix(".0")


def entries_of(file: str, content: Any, name: str) -> list[dict[str, Any]]:
    """Return one of the file's lists. Only that of the images must be there."""
    entries = content.get(name) or [] if isinstance(content, dict) and "images" in content else None
    if isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries):
        return entries
    raise LoaderError(
        f"{printable(file)} is not COCO's JSON, which has 'images', 'annotations' and "
        f"'categories' as lists of objects. {UNUSUAL}"
    )


def images_of(file: str, content: Any) -> tuple[ImageList, dict[str, int]]:
    """Return the file's images, and the row of each by `key_of` its id."""
    images, row_by_id = ImageList(file, "coco"), dict[str, int]()
    for number, image in enumerate(entries_of(file, content, "images"), 1):
        # LVIS has only an address, which ends in the folder and the name.
        path = image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])
        if (first := row_by_id.get(key := key_of(image.get("id")))) is None:
            row_by_id[key] = images.add(number, path, image, key)
        elif clean_path(str(path)) != images.paths[first]:
            raise LoaderError(
                f"{printable(file)}: {printable(images.paths[first])} and {printable(path)} both "
                f"have the id {printable(key)}. Give each image its own."
            )
    return images, row_by_id


def usual_roots(file: str) -> list[str]:
    """Return where the images are downloaded to: `train2017` for `instances_train2017.json`."""
    part = os.path.splitext(os.path.basename(file))[0].rpartition("_")[2]
    named = [f"{up}{folder}" for up in ("", "../") for folder in (part, f"images/{part}")]
    return [*named, "images", "../images", "data", ".."]


def read_content(request: Request, file: str, content: Any) -> Rows:
    images, row_by_id = images_of(file, content)
    annotations = entries_of(file, content, "annotations")
    listed = entries_of(file, content, "categories")
    categories = {key_of(category.get("id", 0)): category for category in listed}
    if annotations and all(map(_SHAPES.isdisjoint, annotations)):
        raise LoaderError(f"{printable(file)} is COCO's JSON without boxes or points. {UNUSUAL}")
    names = {key: as_utf8(str(x.get("name") or key)) for key, x in categories.items()}
    used, declared = set[str](), _skeletons(categories)
    with_points = {_category_of(x) for x in annotations if x.get("keypoints")}
    skeletons = {names[key]: points for key, points in declared.items() if key in with_points}
    differ = len(set(skeletons.values())) > 1
    if chosen := skeletons and annotated.chosen_skeleton(request, file, list(skeletons), differ):
        skeletons = {chosen: skeletons[chosen]}
        with_points = {key for key, name in names.items() if name == chosen}
    are_numbered = all(key.isdecimal() and len(key) < 19 for key in names)
    longest, form = max(map(len, skeletons.values()), default=0), request.assumed.get("box", "xywh")
    annotations.reverse()
    for number in range(1, len(annotations) + 1):
        # Each is let go once it is read, as a large file's annotations fill the memory.
        row, annotation = None, annotations.pop()
        used.add(category := _category_of(annotation))
        try:
            row, points = row_by_id[key_of(annotation["image_id"])], _points(annotation)
            mask = instances.segmentation_of(annotation.get("segmentation"))
            box, is_crowd = _box(annotation, points, mask, form), _is_crowd(annotation)
            if category not in with_points:
                points = []
            elif points and category in declared:
                points += MISSING_POINT * (longest - len(declared[category]))
            is_sample = not all(map(math.isnan, points))
            label = category if are_numbered else names.get(category)
            images.objects.add(row, file, number, box, label, is_crowd, points, is_sample, mask)
        except _MALFORMED:
            needs = "the id of an image, a bbox or a polygon, and its keypoints as x, y, v triples"
            images.drop(row, number, f"annotation {number} needs {needs}.")
    lacks_ids = len(listed) > 1 and any("id" not in category for category in listed)
    if lacks_ids or names and used - {"0"} and used.isdisjoint(names):
        raise LoaderError(
            f"{printable(file)}: its categories lack the ids that its annotations name. Give each "
            "category its id."
        )
    sample_classes = {names[key] for key in (*declared, *used) if key in names} or used
    hint = Hint(
        role=OBJECTS,
        classes={int(key): name for key, name in names.items() if are_numbered},
        names=max(skeletons.values()) if len(set(skeletons.values())) == 1 else (),
        unit="pixels",
        is_exploded=bool(chosen or with_points and used <= with_points | declared.keys()),
        sample_classes=(chosen,) if chosen else tuple(sorted(sample_classes)),
    )
    return images.finish(hint, usual_roots(file))


def _category_of(annotation: Mapping[str, Any]) -> str:
    return key_of(annotation.get("category_id", 0))


def _skeletons(categories: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """Return the names of the points of each category that has some."""
    return {
        key: tuple(as_utf8(str(name)) for name in category["keypoints"])
        for key, category in categories.items()
        if category.get("keypoints") and isinstance(category["keypoints"], list)
    }


def _is_crowd(annotation: Mapping[str, Any]) -> bool:
    for key in "iscrowd", "ignore":
        if (flag := annotation.get(key)) and float(TRUTHS.get(str(flag).lower(), flag)):
            return True
    return False


def _points(annotation: Mapping[str, Any]) -> list[float]:
    if not annotation.get("keypoints"):
        return []
    numbers, points = list(map(float, annotation["keypoints"])), list[float]()
    for x, y, visibility in zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True):
        points += annotated.point_at(x, y) if visibility > 0 else MISSING_POINT
    return points


def _box(
    annotation: Mapping[str, Any], points: list[float], mask: Segmentation | None, form: str
) -> Box:
    outline = annotation.get("segmentation")
    if annotation.get("bbox"):
        box = annotated.corners_of(list(map(float, annotation["bbox"])), form)
        # CVAT writes a turned box as it was before the turn, and without a polygon.
        attributes = None if outline else annotation.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else 0
        return annotated.upright(box, degrees) if isinstance(degrees, int | float) else box
    if mask and (mask.runs or mask.polygons):
        return instances.box_of(mask)
    left, top, right, bottom = annotated.box_around([x for x in points if not math.isnan(x)])
    return left, top, right + 1, bottom + 1  # A pixel reaches one past its point.
