"""`coco`: keypoint JSON, with a sample for each annotation."""

from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.collector import Collector, Labels
from loader_server.sources.like import Reading
from loader_server.sources.roles.column_names import listed
from loader_server.sources.rows import notation
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Table, as_utf8

_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
# The value of `--assume skeleton` that reads every category.
ALL = "all"


def is_coco(document: object) -> bool:
    return isinstance(document, dict) and not {"images", "annotations"}.isdisjoint(document)


def _key(number: object) -> str:
    """Converters write an id as 7, 7.0 or "7", and not always alike."""
    return str(number).removesuffix(".0")


def read_coco(file: str, document: Any, assumed: Assumptions, like: Reading | None) -> Table:
    try:
        images = {_key(image["id"]): image for image in document["images"]}
        annotations = list(document["annotations"])
        categories = {_key(each.get("id")): each for each in document.get("categories") or []}
        classes = {key: as_utf8(str(each.get("name", key))) for key, each in categories.items()}
        skeletons = {
            key: [as_utf8(str(name)) for name in each["keypoints"]]
            for key, each in categories.items()
            if each.get("keypoints")
        }
        pointed = [each for each in annotations if isinstance(each, dict) and each.get("keypoints")]
    except _MALFORMED:
        raise LoaderError(
            f"{printable(file)} is not COCO keypoint JSON: it needs the lists 'images', each with "
            "an id, and 'annotations'."
        ) from None
    if not pointed:
        raise LoaderError(
            f"{printable(file)} is COCO JSON in which no annotation has keypoints. Write its "
            "labels as CSV or JSON Lines, or read it in Python, for build_store."
        )
    used = {_key(each.get("category_id")) for each in pointed}
    skeletons = {key: names for key, names in skeletons.items() if key in used} or skeletons
    only = _settle_skeleton(file, skeletons, classes, assumed)
    skeletons = {only: skeletons[only]} if only else skeletons
    differ = len({tuple(names) for names in skeletons.values()}) > 1
    longest = max(map(len, skeletons.values()), default=0)
    if like and like.assumed.get("skeleton") == ALL and (theirs := like.field("landmarks")):
        differ |= bool(skeletons) and not only and not like.names("landmarks")
        longest = max(longest, theirs.shape[0])
    found, written, left_out = Collector(file, "coco"), [], 0
    for number, annotation in enumerate(annotations, 1):
        try:
            category = _key(annotation.get("category_id"))
            lacking = longest - len(skeletons[category]) if differ else 0
            labels = _labels(annotation, lacking)
            if labels is None or only not in (None, category):
                left_out += 1
                continue
            image = images[_key(annotation["image_id"])]
            size = [float(image.get(side) or 0) for side in ("width", "height")]
            path = clean_path(image["file_name"])
            found.add(0, path, {**labels, "stated_size": size}, f"annotation {number} ({path})")
            written.append(classes.get(category, category))
        except _MALFORMED:
            message = (
                f"annotation {number} needs keypoints as x, y, v triples, a bbox of 4 numbers, and "
                "the image_id of an image with a file_name."
            )
            found.skip(0, "bad annotation", message)
    table = found.finish()
    table.names["landmarks"] = [] if differ else next(iter(skeletons.values()), [])
    pointed_classes = {classes[key] for key in categories if categories[key].get("keypoints")}
    known = pointed_classes | set(written)
    if not only and len(known) > 1 and len(categories) > 1 or like and like.field("label"):
        table.classes, table.known_classes = [written[at] for at in found.kept], sorted(known)
    if left_out:
        table.remarks.append(f"{left_out} crowd, point-less or other annotations are no samples.")
    return table


def _settle_skeleton(
    file: str, skeletons: dict[str, list[str]], classes: dict[str, str], assumed: Assumptions
) -> str | None:
    """The one category to read, if there is one."""
    names = [classes[key] for key in skeletons]
    if len({tuple(points) for points in skeletons.values()}) > 1:
        doubt = (
            f"{printable(file)} has several skeletons ({listed(names[:9])}). All are read, so a "
            "landmark's meaning depends on the label, and flips need --landmark-scheme."
        )
        assumed.settle("skeleton", ALL, doubt, f"NAME for one, such as {printable(names[0], 40)}")
    if (wanted := assumed.get("skeleton") or ALL) not in (ALL, *names):
        raise LoaderError(
            f"{printable(file)} has no skeleton {printable(wanted)}. Give --assume skeleton one "
            f"of {listed([ALL, *names])}."
        )
    return next((key for key in skeletons if classes[key] == wanted), None)


def _labels(annotation: dict[str, Any], lacking: int) -> Labels | None:
    """`lacking` unlabelled points make it as long as the longest skeleton."""
    triples = [float(value) for value in annotation.get("keypoints") or []] + [0.0] * 3 * lacking
    points = list(zip(triples[0::3], triples[1::3], triples[2::3], strict=True))
    known = [(x, y) for x, y, visibility in points if visibility > 0]
    crowd = str(annotation.get("iscrowd") or 0).lower()
    if float(notation.TRUTHS.get(crowd, crowd)) or not known:
        return None
    if annotation.get("bbox"):
        x, y, width, height = map(float, annotation["bbox"])
        box = [x, y, x + width, y + height]
    else:
        xs, ys = zip(*known, strict=True)
        # A pixel reaches one past its point, and a fraction does not.
        reach = float(max(xs + ys) > 1)
        box = [min(xs), min(ys), max(xs) + reach, max(ys) + reach]
    return {
        "landmarks": [value if v > 0 else 0.0 for x, y, v in points for value in (x, y)],
        "labelled": [visibility > 0 for *_, visibility in points],
        "box": box,
    }
