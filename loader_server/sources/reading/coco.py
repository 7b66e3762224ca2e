"""Read COCO's JSON of instances, keypoints or captions, and folders of such files."""

import math
import os
import re
from typing import Any

import numpy as np
import pyarrow as pa

from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields import instances
from loader_server.problems import as_utf8
from loader_server.sources.notation import TRUTHS, split_in
from loader_server.sources.reading import annotated, foreign
from loader_server.sources.reading import rows as reading
from loader_server.sources.reading.annotated import MISSING_POINT, ObjectColumn
from loader_server.sources.reading.rows import OBJECTS, UNUSUAL, Hint, Request, Rows

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
_SHAPES = frozenset(("bbox", "segmentation", "keypoints"))
# In a folder, the first of these names that any file has gives the files that are read.
_NAMES = (r"_annotations\.coco\.json", r"instances(_.*)?\.json", r"person_keypoints_.*\.json")


def read(request: Request) -> Rows | None:
    is_coco = isinstance(request.json, dict) and {"images", "annotations"} & request.json.keys()
    return _read_file(request) if is_coco or request.format else None


def _read_file(request: Request) -> Rows:
    file, content = request.path, request.json if isinstance(request.json, dict) else {}
    lists = [content.get(name) or [] for name in ("images", "annotations", "categories")]
    are_objects = (isinstance(x, list) and set(map(type, x)) <= {dict} for x in lists)
    if "images" not in content or not all(are_objects):
        raise LoaderError(
            f"{printable(file)} is not COCO's JSON, which has 'images', 'annotations' and "
            f"'categories' as lists of objects. {UNUSUAL}"
        )
    images, annotations, categories = lists
    by_id: dict[str, dict[str, Any]] = {}
    for line, image in enumerate(images, 1):
        # LVIS has only an address, which ends in the folder and the name.
        path = image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])
        image.update(path=path, line=line, id=_key(image.get("id")))
        if (first := by_id.setdefault(image["id"], image)["path"]) != path:
            raise LoaderError(
                f"{printable(file)}: {printable(first)} and {printable(path)} both have the id "
                f"{printable(image['id'])}. Give each image its own."
            )
    rows = annotated.listed_images(file, "coco", list(by_id.values()))
    # COCO's own images are downloaded to `train2017` for `instances_train2017.json`.
    part = os.path.splitext(os.path.basename(file))[0].rpartition("_")[2]
    roots = part, f"images/{part}", f"../{part}", f"../images/{part}", "images", "../images"
    rows.roots = [f"{os.path.dirname(file)}/{root}" for root in (*roots, "data", "..")]
    row_by_id = {key: row for row, key in enumerate(by_id)}
    # Captions of regions have boxes too, and are read as objects.
    if any("caption" in x for x in annotations) and not any("bbox" in x for x in annotations):
        return _with_captions(rows, row_by_id, annotations)
    if annotations and all(map(_SHAPES.isdisjoint, annotations)):
        raise LoaderError(f"{printable(file)} is COCO's JSON without boxes or points. {UNUSUAL}")
    return _with_objects(request, rows, row_by_id, annotations, categories)


def _key(written_id: object) -> str:
    """Return an id as a text. Converters write one as 7, 7.0 or "7", and not always alike."""
    return str(written_id).removesuffix(".0")


def _with_captions(images: Rows, row_by_id: dict[str, int], annotations: list[Any]) -> Rows:
    """Return a row for each caption. An image without any gets an empty one."""
    owners = [row_by_id.get(_key(x.get("image_id"))) for x in annotations]
    captions, faults = [x.get("caption") for x in annotations], {}
    for place, (owner, caption) in enumerate(zip(owners, captions, strict=True)):
        if owner is None or not isinstance(caption, str | None):
            message = f"annotation {place + 1} needs the id of an image, and a text as its caption."
            faults[place], captions[place] = ("bad annotation", message), ""
    owners += sorted(set(range(len(images))).difference(owners))
    captions += [""] * (len(owners) - len(captions))
    rows = images.take(pa.array(owners, pa.int64()), faults)
    rows.lines = np.arange(1, len(rows) + 1)
    texts = pa.array([caption and as_utf8(caption) for caption in captions], pa.string())
    rows.add("caption", texts, Hint("text", is_written=True))
    return rows


def _with_objects(
    request: Request, rows: Rows, row_by_id: dict[str, int], annotations: Any, categories: Any
) -> Rows:
    names, declared = {}, {}
    for category in categories:
        key = _key(category.get("id", 0))
        names[key] = as_utf8(str(category.get("name") or key))
        if category.get("keypoints") and isinstance(category["keypoints"], list):
            declared[key] = tuple(as_utf8(str(name)) for name in category["keypoints"])
    with_points = {_key(x.get("category_id", 0)) for x in annotations if x.get("keypoints")}
    skeletons = {names[key]: points for key, points in declared.items() if key in with_points}
    differ = len(set(skeletons.values())) > 1
    if chosen := skeletons and annotated.chosen_skeleton(request, list(skeletons), differ):
        skeletons = {chosen: skeletons[chosen]}
        with_points = {key for key, name in names.items() if name == chosen}
    are_numbered = all(key.isdecimal() and len(key) < 19 for key in names)
    longest, form = max(map(len, skeletons.values()), default=0), request.assumed.get("box", "xywh")
    objects, used = ObjectColumn(), set[str]()
    annotations.reverse()
    for line in range(1, len(annotations) + 1):
        # Each is let go once it is read, as a large file's annotations fill the memory.
        annotation = annotations.pop()
        used.add(key := _key(annotation.get("category_id", 0)))
        try:
            row = row_by_id[_key(annotation["image_id"])]
            box, is_crowd, points, mask = _parse(annotation, form)
            if key not in with_points:
                points = []
            elif points and key in declared:
                points += MISSING_POINT * (longest - len(declared[key]))
            is_sample = not all(map(math.isnan, points))
            label = key if are_numbered else names.get(key)
            objects.add(row, request.path, line, box, label, is_crowd, points, mask, is_sample)
        except _MALFORMED:
            needs = "the id of an image, a bbox or a polygon, and its keypoints as x, y, v triples"
            rows.drop(request.path, line, f"annotation {line} needs {needs}.")
    lacks_ids = len(categories) > 1 and any("id" not in category for category in categories)
    if lacks_ids or names and used - {"0"} and used.isdisjoint(names):
        cause = "its categories lack the ids that its annotations name"
        raise LoaderError(f"{printable(request.path)}: {cause}. Give each category its id.")
    sample_classes = {names[key] for key in (*declared, *used) if key in names} or used
    return objects.add_to(
        rows,
        classes={int(key): name for key, name in names.items() if are_numbered},
        names=max(skeletons.values()) if len(set(skeletons.values())) == 1 else (),
        is_exploded=bool(chosen or with_points and used <= with_points | declared.keys()),
        sample_classes=(chosen,) if chosen else tuple(sorted(sample_classes)),
    )


def _parse(annotation: dict[str, Any], form: str) -> tuple[Any, bool, list[float], Any]:
    """Return an annotation's corners, whether it is a crowd, its points and its mask."""
    points, is_crowd = list[float](), False
    if annotation.get("keypoints"):
        numbers = list(map(float, annotation["keypoints"]))
        for x, y, visibility in zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True):
            points += annotated.point_at(x, y) if visibility > 0 else MISSING_POINT
    for flag in annotation.get("iscrowd"), annotation.get("ignore"):
        is_crowd |= bool(flag and float(TRUTHS.get(str(flag).lower(), flag)))
    mask = instances.segmentation_of(outline := annotation.get("segmentation"))
    if annotation.get("bbox"):
        box = annotated.corners_of(list(map(float, annotation["bbox"])), form)
        # CVAT writes a turned box as it was before the turn, and without a polygon.
        attributes = None if outline else annotation.get("attributes")
        if isinstance(attributes, dict) and isinstance(attributes.get("rotation"), int | float):
            box = annotated.upright(box, attributes["rotation"])
    elif mask and (mask.runs or mask.polygons):
        box = instances.box_of(mask)
    else:
        left, top, right, bottom = annotated.box_around([x for x in points if not math.isnan(x)])
        box = left, top, right + 1, bottom + 1  # A pixel reaches one past its point.
    return box, is_crowd, points, mask


def read_folder(request: Request) -> Rows | None:
    """Read a folder with a file for each split, as COCO, Roboflow and CVAT lay it out."""
    found = [file for file in request.files if file.endswith(".json")]
    named = ([x for x in found if re.fullmatch(name, os.path.basename(x))] for name in _NAMES)
    if not (files := next(filter(None, named), [])) and not request.format:
        return None
    present, unread, parts = set(request.files), set(request.files), []
    for file in files:
        rows = _read_file(request.for_path(f"{request.path}/{file}"))
        names = rows.table["image"].combine_chunks().field("path").fill_null(b"").to_pylist()
        for root in os.path.dirname(f"{request.path}/{file}"), *rows.roots:
            start = root[len(request.path) + 1 :]
            paths = [os.path.normpath(os.path.join(start, os.fsdecode(name))) for name in names]
            if not present.isdisjoint(paths):
                rows.table = rows.table.set_column(0, "image", reading.file_column(paths))
                rows.add_splits([split_in(file)] * len(paths))
                parts.append(rows)
                unread -= {file, *paths}
                break
    hints = [part.hint(OBJECTS) for part in parts]
    if not parts or any((x.classes, x.names) != (hints[0].classes, hints[0].names) for x in hints):
        cause = "number their categories or points differently" if parts else "have no images here"
        raise LoaderError(f"{printable(request.path)}: COCO's files {cause}. Give one of them.")
    foreign.refuse_unread(request, unread, "coco")
    return reading.concatenate(parts)
