"""Read the samples that a program hands to `build_store`."""

import contextlib
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_KEYS, BOXES, DTYPES, IMAGE, IMAGE_ID, SPLITS
from loader_server.fields.instances import Segmentation, box_of, segmentation_of
from loader_server.fields.table import MASK_VALUES, PIXEL_ROLES, RESERVED, ROLES
from loader_server.problems import as_utf8
from loader_server.sources.reading import records, spool
from loader_server.sources.reading.annotated import ObjectColumn, corners_of
from loader_server.sources.reading.rows import FILE, OBJECTS, Hint, Rows, list_column, rows_of
from loader_server.sources.reading.spool import as_array

_KEYS = (*ROLES, *BOX_KEYS, "labelled", "split", "path")
# These are v2's keys beside `boxes`, with ours for each.
_V2_KEYS = {"labels": "box_labels", "iscrowd": "box_crowd", "keypoints": "box_landmarks"}
_V2_KEYS |= {"masks": "box_masks"}
# These are other libraries' names for what ops must move, with our key for each.
_SYNONYMS = {
    **dict.fromkeys(("box", "bbox", "bounding_box", "rect"), "box"),
    **dict.fromkeys(("boxes", "bboxes", "bounding_boxes"), BOXES),
    **dict.fromkeys(("landmarks", "keypoints", "points", "kpts", "joints"), "landmarks"),
    **dict.fromkeys(("mask", "masks", "segmentation", "seg"), "mask"),
}
# A flip with p=0.5 passes so many further reads once in 2**32 builds.
_READS = 32
_CHANGES = (
    "The samples change from one read to the next, and a store would keep one draw for all epochs. "
    "Build it without the random transform, and give that to ZmqDataset, or use "
    "loader_client.DataLoader. To keep one draw, pass a generator of the samples."
)
# A parsed sample has copies of its arrays, but for its pixels, and the id in a pair's target.
_Sample = tuple[dict[str, Any], str | int | None]


class Rules(NamedTuple):
    """What the options of `build_store` say of the samples. `bands` is that of `--assume`."""

    has_classes: bool = False
    mask_values: str = "auto"
    kinds: Mapping[str, str] = {}
    bands: str = ""

    def pixel_role(self, key: str) -> str | None:
        return self.kinds.get(key, key if key in PIXEL_ROLES and key in ROLES else None)


def read(samples: object, spool_file: IO[bytes], rules: Rules) -> Rows:
    """Read all the samples. Their pixels go to `spool_file`, which must outlive the rows."""
    cells, types = defaultdict[str, list[Any]](list), dict[str, str]()
    objects, names, ids = ObjectColumn(), [], []
    for number, (fields, image_id) in enumerate(_unchanging(samples, rules)):
        name = fields[IMAGE] if isinstance(fields[IMAGE], str) else f"sample {number}"
        names.append(as_utf8(fields.pop("path", name)))
        ids.append(image_id)
        _check_types(number, fields, types, rules)
        for box in fields.pop(BOXES, ()):
            objects.add(number, "samples", number + 1, *box)
        for key, value in fields.items():
            is_pixels = rules.pixel_role(key) and value is not None
            cells[key].append(spool.add(spool_file, value) if is_pixels else value)
    if not names:
        raise LoaderError("build_store got no samples.")
    if absent := rules.kinds.keys() - types.keys():
        raise LoaderError(f"kinds names {printable(repr(min(absent)))}, which the samples lack.")
    spool_file.flush()
    columns = {"path": pa.array(names, pa.large_string())}
    if any(isinstance(value, dict) for value in cells.get(OBJECTS, ())):
        columns |= records.columns_from([{OBJECTS: x} for x in cells.pop(OBJECTS)], "samples")[0]
        # Beside Hugging Face's objects, these go by their names, as they do in its files.
        for key in (key for key in ("width", "height", IMAGE_ID) if key in cells):
            columns[key] = _column(key, cells.pop(key))[0]
    rows = rows_of("samples", "python", columns, np.arange(len(names)) + 1)
    rows.hints["path"] = Hint("name")
    for key in [key for key in cells if types[key] != "None"]:
        if role := rules.pixel_role(key):
            rows.add(key, pa.array([(None, place) for place in cells.pop(key)], FILE), Hint(role))
        else:
            rows.add(key, *_column(key, cells.pop(key)))
    if BOXES in types:
        objects.add_to(rows, BOXES)
    if any(isinstance(image_id, str) for image_id in ids):
        ids = [None if image_id is None else str(image_id) for image_id in ids]
    if ids.count(None) < len(ids):
        rows.add(IMAGE_ID, pa.array(ids), Hint(IMAGE_ID))
    return rows


def _unchanging(samples: Any, rules: Rules) -> Iterator[_Sample]:
    """Yield each sample once. Read some again where that is possible, and refuse a change."""
    if isinstance(samples, Iterator | list | tuple):
        yield from (_parse(number, given, rules) for number, given in enumerate(samples))
    elif isinstance(samples, Iterable):
        # It may wrap a stream, or shuffle, so the second pass comes last and may have any order.
        seen, later = set(), set[int]()
        for number, given in enumerate(samples):
            seen.add(_digest(sample := _parse(number, given, rules)))
            yield sample
        again = itertools.islice(itertools.chain(*[samples] * _READS), _READS)
        # A stream that has ended may raise anything.
        with _keeping_generators(), contextlib.suppress(Exception):
            later.update(_digest(_parse(0, given, rules)) for given in again)
        if later - seen:
            raise LoaderError(_CHANGES)
    elif hasattr(samples, "__getitem__") and hasattr(samples, "__len__"):
        probes = np.linspace(0, len(samples) - 1, min(len(samples), _READS // 2), dtype=int)
        with _keeping_generators():
            for index in probes.tolist():
                reads = range(1 + _READS // len(probes))
                if len({_digest(_parse(index, samples[index], rules)) for _ in reads}) > 1:
                    raise LoaderError(_CHANGES)
        yield from (_parse(index, samples[index], rules) for index in range(len(samples)))
    else:
        raise LoaderError("build_store needs an iterable or a torch Dataset of samples.")


def _digest(sample: _Sample) -> int:
    contents = {}
    for key, value in sample[0].items():
        contents[key] = repr(value) if isinstance(value, list | dict) else value
        if hasattr(value, "tobytes"):
            contents[key] = value.size, value.tobytes()
    return hash(frozenset(contents.items()))


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def _check_types(number: int, fields: dict[str, Any], known: dict[str, str], rules: Rules) -> None:
    """Note the types of a sample's values, and refuse those that differ from earlier ones."""
    for key in {**known, **fields}:
        if (value := fields.get(key)) is None:
            found = "None" if key in fields else "missing"
        elif rules.pixel_role(key) or key in (BOXES, "landmarks") or isinstance(value, dict):
            found = "given"  # These may differ in shape. The mapping counts the landmarks.
        else:
            found = "text" if isinstance(value, str) else f"{value.dtype} of shape {value.shape}"
        earlier = known.setdefault(key, "missing" if number else found)
        others = {earlier, found} - {"None"}
        is_ours = key in (*_KEYS, *rules.kinds, OBJECTS) and "missing" not in others
        if earlier != found and (len(others) > 1 or not (is_ours or others <= {"text"})):
            raise LoaderError(
                f"Sample {number}: {key!r} is {found}, and in earlier samples it is {earlier}. "
                "Give all samples the same keys, types and shapes. Under other keys than ours, "
                "a blank number is NaN, and pixels need kinds=."
            )
        known[key] = min(others, default="None")


def _column(key: str, values: list[Any]) -> tuple[pa.Array, Hint]:
    if key == "label":
        return pa.array([x.item() if isinstance(x, np.ndarray) else x for x in values]), Hint(key)
    model = next((value for value in values if value is not None), "")
    if isinstance(model, str):
        return pa.array(values, pa.large_string()), Hint(key if key in _KEYS else "text")
    filled = [np.full_like(model, np.nan) if value is None else value for value in values]
    if key == "landmarks":
        given = pa.array([None if value is None else True for value in values])
        counts = np.array(list(map(len, filled)))
        return list_column(counts, pa.array(np.concatenate(filled)), given), Hint(key)
    column = pa.array(np.array(filled).ravel())
    for size in reversed(model.shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    names = map(str, range(model.size)) if key in ("attributes", "values") else ()
    return column, Hint(key if key in _KEYS else "array", names=tuple(names))


def _parse(number: int, sample: object, rules: Rules) -> _Sample:
    fields, image_id, where = {}, None, f"Sample {number}"
    try:
        if isinstance(sample, tuple | list) and len(sample) == 2:
            values = {IMAGE: sample[0]} | _by_our_keys(sample[1], rules.has_classes)
            if (given := values.pop(IMAGE_ID, None)) is not None:
                image_id = np.asarray(_plain(_class_of(given))).item()
        elif isinstance(sample, Mapping) and IMAGE in sample:
            values = _renamed(sample)
        else:
            raise ValueError("it must be an (image, label) pair, or a dict with 'image'")
        kind = None if "mask" in rules.kinds else MASK_VALUES.get(rules.mask_values)
        if kind and "mask" in values and kind not in values:
            values[kind] = values.pop("mask")
        for key in values:
            where = f"Sample {number}: {printable(repr(key))}"
            if key not in (*BOX_KEYS[1:], "labelled"):
                fields[key] = _converted(key, values, rules)
            elif (owner := BOXES if key in BOX_KEYS else "landmarks") not in values:
                raise ValueError(f"it needs {owner!r}")
            if len(fields) > limits.FIELDS:
                raise ValueError(f"it is past the limit of {limits.FIELDS} fields. Leave some out")
    except (KeyError, AttributeError) as error:
        raise LoaderError(f"{where} is not as torchvision gives it: {printable(error)}.") from None
    except (ValueError, TypeError, OverflowError, OSError, RuntimeError) as error:
        raise LoaderError(f"{where}: {printable(error, 600)}.") from None
    return fields, image_id


def _renamed(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which the keys that v2 has beside `boxes` are called as ours are."""
    if BOXES not in sample and "box_masks" not in sample:
        return dict(sample)
    names = {theirs: ours for theirs, ours in _V2_KEYS.items() if ours not in sample}
    return {BOXES: None} | {names.get(key, key): sample[key] for key in sample}


def _by_our_keys(target: Any, has_classes: bool) -> dict[str, Any]:
    """Return a pair's target as it would stand in a dict."""
    if isinstance(target, list) and all(isinstance(item, Mapping) for item in target):  # COCO
        with_points = target if all(item.get("keypoints") for item in target) else ()
        return {
            BOXES: [corners_of(item["bbox"], "xywh") for item in target],
            "box_labels": [item["category_id"] for item in target],
            "box_crowd": [item.get("iscrowd") or item.get("ignore", 0) for item in target],
            "box_landmarks": [np.reshape(item["keypoints"], (-1, 3)) for item in with_points],
            "box_masks": [item.get("segmentation") for item in target],
            IMAGE_ID: target[0].get(IMAGE_ID) if target else None,
        }
    if not isinstance(target, Mapping):
        if (array := as_array(target)).dtype.kind == "U" and not has_classes:
            raise ValueError(
                "its target is a str, which could be a class or a caption. Pass classes= with the "
                "names, or give dicts such as {'image': image, 'caption': text}"
            )
        # Points, boxes and matrices have at most one axis that is longer than 4.
        if array.ndim > 1 and sorted(array.shape)[-2] > 4:
            raise ValueError(
                f"its target of shape {array.shape} may be pixels. Give dicts with 'image' and "
                "'mask', 'depth' or 'target_image', or with another key for what no op should move"
            )
        return {"target" if array.dtype.kind == "f" else "label": target}
    if "annotation" in target:  # VOC
        items, tags = target["annotation"].get("object", []), ("xmin", "ymin", "xmax", "ymax")
        corners = [[float(item["bndbox"][tag]) for tag in tags] for item in items]
        return {
            BOXES: np.reshape(corners, (-1, 4)) - (1, 1, 0, 0),
            "box_labels": [item["name"] for item in items],
            "box_crowd": [item.get("difficult") == "1" for item in items],
        }
    if "bbox" in target and BOXES not in target:  # WIDER FACE
        boxes = as_array(target["bbox"]).reshape(-1, 4).tolist()
        return {BOXES: [corners_of(box, "xywh") for box in boxes], IMAGE_ID: target.get(IMAGE_ID)}
    if not target.keys() & {BOXES, "masks", IMAGE_ID}:
        raise ValueError("its target has no 'boxes'. Give other labels in one dict with 'image'")
    values = _renamed({BOXES: None if "masks" in target else [], **target})
    return {key: values[key] for key in (*BOX_KEYS, IMAGE_ID) if key in values}


def _converted(key: str, values: Mapping[str, Any], rules: Rules) -> object:
    value, may_be_blank = values[key], key in _KEYS or key not in RESERVED
    if value is None and may_be_blank and key not in (IMAGE, BOXES, "path"):
        return None
    if role := rules.pixel_role(key):
        return spool.savable(role, value, rules.bands)
    if key == BOXES:
        return _boxes_of(values)
    if key == OBJECTS and isinstance(value, Mapping):  # This is how Hugging Face lists boxes.
        return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in value.items()}
    if key == "split" and value not in SPLITS:
        raise ValueError("it must be train, val or test")
    if key in ("split", "path"):
        return str(value)
    if key == "label":
        return _plain(_class_of(value))
    if key in ROLES:
        with np.errstate(over="ignore"):
            numbers = as_array(value).astype(np.float32)
        if not numbers.size or key == "box" and numbers.size != 4:
            raise ValueError("it must be x1, y1, x2, y2" if key == "box" else "it is empty")
        if key != "landmarks":
            return numbers.ravel()
        labelled = values.get("labelled")
        flags = np.ones(numbers.size // 2) if labelled is None else as_array(labelled).ravel()
        if numbers.shape not in ((len(flags), 2), (len(flags) * 2,)):
            raise ValueError(f"it must be K x 2, with K flags in 'labelled', not {numbers.shape}")
        return np.where(np.repeat(flags, 2), numbers.ravel(), np.nan)
    if not isinstance(key, str) or not key or as_utf8(key) != key or key in RESERVED:
        raise ValueError("this key is no valid name, or batches have it for another use. Rename it")
    plain, meant = _plain(value), _SYNONYMS.get(key.lower())
    if meant and (meant not in values if isinstance(plain, str) else plain.ndim):
        raise ValueError(
            f"no op would move it with the image. Call it {meant!r}, in the form that this key "
            f"takes, or 'raw_{key}' to keep it as it is"
        )
    return plain


def _class_of(value: object) -> str | int:
    label = as_array(value)
    if label.size != 1 or label.dtype.kind not in "Ubiuf":
        raise ValueError("a class must be one whole number or name. Other numbers go in 'values'")
    if label.dtype.kind == "f" and label.item() % 1:
        raise ValueError(f"the class {label.item()} is no whole number. Put it in 'values'")
    return as_utf8(label.item()) if label.dtype.kind == "U" else int(label.item())


def _plain(value: object) -> str | np.ndarray:
    """Return a text or an array with the value's type and shape. A whole number is int64."""
    if isinstance(value, str):
        if len((text := as_utf8(str(value))).encode()) > limits.TEXT_BYTES:
            raise ValueError(f"it is past the limit of {limits.TEXT_BYTES} bytes. Shorten it")
        return text
    array = as_array(value)
    if not array.ndim and array.dtype.kind in "iu" and -(2**63) <= array.item() < 2**63:
        return array.astype(np.int64)
    is_whole = not array.ndim and array.dtype.kind == "u"
    if is_whole or array.dtype.name not in DTYPES or not array.size or hasattr(value, "getpixel"):
        raise ValueError(
            "it must be a str, a number of 64 bits, or an array with some numbers. For further "
            "pixels, pass kinds= with extra_image, extra_mask or raster"
        )
    return array.astype(array.dtype.name)


def _boxes_of(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Return each box's arguments for `ObjectColumn.add`. Without boxes, the masks give them."""
    given, masks = values[BOXES], values.get("box_masks")
    # torchvision's `BoundingBoxes` state their format.
    form = getattr(getattr(given, "format", None), "name", "xyxy").lower()
    if masks is not None:
        masks = list(map(_mask_of, masks if isinstance(masks, list | tuple) else as_array(masks)))
        if given is None:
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
    corners = [corners_of(box, form) for box in boxes.reshape(-1, 4).tolist()]
    pairs = points[..., :2].reshape(count, 2 * points.shape[1]).tolist()
    names = [str(_class_of(label)) for label in labels]
    return list(zip(corners, names, (crowds > 0).tolist(), pairs, masks, strict=True))


def _mask_of(item: Any) -> Segmentation | None:
    """Read one instance's H x W flags, or its segmentation as COCO writes it."""

    def is_binary(mask: np.ndarray) -> bool:
        return np.count_nonzero(mask) == np.count_nonzero(mask == (mask.max() or 1))

    if isinstance(item, list | tuple):
        # Nested lists are polygons, unless they are the rows of flags that `tolist` gives.
        is_even = len({len(row) if isinstance(row, list | tuple) else 0 for row in item}) == 1
        if not (is_even and len(item) > 1 and np.ndim(item) == 2 and is_binary(np.array(item))):
            return segmentation_of(item)
    elif isinstance(item, Mapping | None):
        return segmentation_of(item)
    flags = as_array(item)
    if flags.ndim != 2 or not flags.size or flags.dtype != bool and not is_binary(flags):
        raise ValueError(
            "its masks must be N x H x W, with one value beside 0 in each. A mask of class "
            "numbers goes under 'mask'"
        )
    return segmentation_of(flags != 0)
