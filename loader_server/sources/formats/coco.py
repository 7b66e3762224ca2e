"""`coco`: keypoint JSON, with a sample for each annotation."""

from dataclasses import dataclass
from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.collector import Collector, Labels
from loader_server.sources.like import Reading
from loader_server.sources.positions import upright
from loader_server.sources.roles.column_names import listed
from loader_server.sources.rows import notation
from loader_server.sources.rows.listing import clean_path
from loader_server.sources.table import Table, as_utf8

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)
# The value of `--assume skeleton` that reads every category.
ALL = "all"


def is_coco(document: object) -> bool:
    return isinstance(document, dict) and not {"images", "annotations"}.isdisjoint(document)


def key_of(number: object) -> str:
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
        first = found.setdefault(key_of(image["id"]), image)
        if first.get("file_name") != image.get("file_name"):
            raise LoaderError(
                f"{printable(file)}: {printable(first.get('file_name'))} and "
                f"{printable(image.get('file_name'))} both have the id {printable(image['id'])}, "
                "so their annotations cannot be told apart. Give each image its own."
            )
    return found


def parse_document(file: str, content: Any) -> Document:
    try:
        categories = {key_of(each.get("id")): each for each in content.get("categories") or []}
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
    except MALFORMED:
        raise LoaderError(
            f"{printable(file)} is not COCO's JSON: it needs the lists 'images', each with "
            "an id, and 'annotations'."
        ) from None


@dataclass(frozen=True)
class Skeletons:
    """Which points the samples get.

    Attributes:
        only: The id of the one category to read.
        names: Empty where the skeletons differ.
        lacking: Where they differ, how many points each category lacks of the longest.
    """

    only: str | None
    names: list[str]
    lacking: dict[str, int] | None


def choose_skeletons(
    file: str, document: Document, assumed: Assumptions, like: Reading | None
) -> Skeletons:
    used = {key_of(each.get("category_id")) for each in document.with_points}
    found = {key: names for key, names in document.skeletons.items() if key in used}
    found = found or document.skeletons
    if only := _settle_skeleton(file, found, document.classes, assumed):
        return Skeletons(only, found[only], None)
    differ = len(set(map(tuple, found.values()))) > 1
    longest = max(map(len, found.values()), default=0)
    if like and like.assumed.get("skeleton") == ALL and (theirs := like.field("landmarks")):
        differ |= bool(found) and not like.names("landmarks")
        longest = max(longest, theirs.shape[0])
    if differ:
        return Skeletons(None, [], {key: longest - len(names) for key, names in found.items()})
    return Skeletons(None, next(iter(found.values()), []), None)


def read_coco(file: str, document: Document, assumed: Assumptions, like: Reading | None) -> Table:
    skeletons = choose_skeletons(file, document, assumed, like)
    table, written = _read_annotations(file, document, skeletons)
    table.names["landmarks"] = skeletons.names
    known = {document.classes[key] for key in document.skeletons} | set(written)
    has_classes = not skeletons.only and len(known) > 1 and len(document.classes) > 1
    if has_classes or like and like.field("label"):
        table.classes, table.known_classes = written, sorted(known)
    return table


def _read_annotations(
    file: str, document: Document, skeletons: Skeletons
) -> tuple[Table, list[str]]:
    """With each sample's class."""
    found, written, left_out = Collector(file, "coco"), [], 0
    for number, annotation in enumerate(document.annotations, 1):
        try:
            category = key_of(annotation.get("category_id"))
            labels = _labels(annotation, skeletons.lacking[category] if skeletons.lacking else 0)
            if labels is None or skeletons.only not in (None, category):
                left_out += 1
                continue
            image = document.images[key_of(annotation["image_id"])]
            size = [float(image.get(side) or 0) for side in ("width", "height")]
            path = clean_path(image["file_name"])
            found.add(0, path, {**labels, "stated_size": size}, f"annotation {number} ({path})")
            written.append(document.classes.get(category, category))
        except MALFORMED:
            message = (
                f"annotation {number} needs keypoints as x, y, v triples, a bbox of 4 numbers, and "
                "the image_id of an image with a file_name."
            )
            found.skip(0, "bad annotation", message)
    table = found.finish()
    if left_out:
        table.remarks.append(f"{left_out} crowd, point-less or other annotations are no samples.")
    return table, [written[at] for at in found.kept]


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


def rotation_of(annotation: dict[str, Any]) -> float:
    """In degrees. CVAT writes a turned box as it was before, and without a polygon."""
    own = None if annotation.get("segmentation") else annotation.get("attributes")
    degrees = own.get("rotation") if isinstance(own, dict) else None
    return degrees if isinstance(degrees, int | float) else 0


def is_crowd(annotation: dict[str, Any]) -> bool:
    flag = str(annotation.get("iscrowd") or 0).lower()
    return bool(float(notation.TRUTHS.get(flag, flag)))


def _labels(annotation: dict[str, Any], lacking: int) -> Labels | None:
    """`lacking` unlabelled points make it as long as the longest skeleton."""
    triples = [float(value) for value in annotation.get("keypoints") or []] + [0.0] * 3 * lacking
    points = list(zip(triples[0::3], triples[1::3], triples[2::3], strict=True))
    known = [(x, y) for x, y, visibility in points if visibility > 0]
    if is_crowd(annotation) or not known:
        return None
    if annotation.get("bbox"):
        x, y, width, height = map(float, annotation["bbox"])
        box = [*upright((x, y, x + width, y + height), rotation_of(annotation))]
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
