"""Turn one sample from Python into arrays and texts. A ValueError says what is wrong with it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_KEYS, BOXES, DTYPES, IMAGE, SPLITS
from loader_server.fields.table import MASK_VALUES, RESERVED, ROLES
from loader_server.problems import as_utf8
from loader_server.sources.reading import python_targets, spool
from loader_server.sources.reading.spool import as_array

KEYS = (*ROLES, *BOX_KEYS, "labelled", "split", "path")
# These are other libraries' names for what ops must move, with our key for each.
_SYNONYMS = {
    **dict.fromkeys(("box", "bbox", "bounding_box", "rect"), "box"),
    **dict.fromkeys(("boxes", "bboxes", "bounding_boxes"), BOXES),
    **dict.fromkeys(("landmarks", "landmark", "keypoints", "keypoint"), "landmarks"),
    **dict.fromkeys(("points", "kpts", "joints"), "landmarks"),
    **dict.fromkeys(("mask", "masks", "segmentation", "seg"), "mask"),
}


class Sample(NamedTuple):
    """`fields` has pixels as they were given, `Boxes`, texts, and copies of other arrays."""

    fields: dict[str, Any]
    name: str | None
    image_id: object


@contextlib.contextmanager
def naming_sample(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise LoaderError(f"Sample {number}: {printable(error, 600)}.") from None


def parse(sample: object, has_classes: bool, mask_values: str) -> Sample:
    image_id = None
    if isinstance(sample, tuple | list) and len(sample) == 2:
        values = {IMAGE: sample[0]} | _from_pair(sample[1], has_classes)
        image_id = python_targets.image_id_of(sample[1])
    elif isinstance(sample, Mapping) and IMAGE in sample:
        values = python_targets.with_our_keys(sample)
    else:
        raise ValueError("it must be an (image, label) pair, or a dict with 'image'")
    if (kind := MASK_VALUES.get(mask_values)) and "mask" in values and kind not in values:
        values[kind] = values.pop("mask")
    fields: dict[str, Any] = {}
    if values.keys() & BOX_KEYS:
        fields[BOXES] = python_targets.boxes_of(values)
    if "labelled" in values and "landmarks" not in values:
        raise ValueError("labelled needs landmarks")
    for key, value in values.items():
        if key not in (*BOX_KEYS, "labelled", "path"):
            fields[key] = value if key in spool.KEYS else _converted(key, values)
    if len(fields) > limits.FIELDS:
        raise ValueError(
            f"{len(fields)} fields are past the limit of {limits.FIELDS}. Put numbers together in "
            "one array, or leave some keys out"
        )
    return Sample(fields, str(values["path"]) if "path" in values else None, image_id)


def _from_pair(target: Any, has_classes: bool) -> dict[str, Any]:
    if python_targets.is_detection(target):
        return python_targets.from_detection(target)
    array = as_array(target)
    if array.dtype.kind == "U" and not has_classes:
        raise ValueError(
            "its target is a str, which could be a class or a caption. Pass classes= with the "
            "names, or give dicts such as {'image': image, 'caption': text}"
        )
    if array.ndim > 1 and sorted(array.shape)[-2] > 4:
        raise ValueError(
            f"its target of shape {array.shape} may be pixels. Give dicts with 'image' and 'mask', "
            "'depth' or 'target_image', or with another key for what no op should move"
        )
    return {"target" if array.dtype.kind == "f" else "label": target}


def _converted(key: str, values: Mapping[str, Any]) -> str | np.ndarray:
    value = values[key]
    if key == "label":
        return python_targets.class_of(value)
    if key == "split":
        if not isinstance(value, str) or value not in SPLITS:
            raise ValueError("split must be train, val or test")
        return value
    if key == "landmarks":
        return _landmarks(values)
    if key in ROLES:
        numbers = python_targets.floats_of(value, key).ravel()
        if not numbers.size or key == "box" and numbers.size != 4:
            raise ValueError("box must be x1, y1, x2, y2" if key == "box" else f"{key} is empty")
        return numbers
    if not isinstance(key, str) or not key or as_utf8(key) != key:
        raise ValueError(f"the key {key!r} is no name. Make it a str of valid text")
    if key in RESERVED:
        raise ValueError(f"{key!r} is a key that batches have for another use. Rename it")
    plain, meant = _plain_value(key, value), _SYNONYMS.get(key.lower())
    if meant and (meant not in values if isinstance(plain, str) else plain.ndim):
        raise ValueError(
            f"no op would move {key!r} with the image. Call it {meant!r}, in the form that this "
            f"key takes, or 'raw_{key}' to keep it as it is"
        )
    return plain


def _landmarks(values: Mapping[str, Any]) -> np.ndarray:
    points = python_targets.floats_of(values["landmarks"], "landmarks")
    if not points.size or points.size % 2 or points.shape[1:] not in ((), (2,)):
        raise ValueError(f"landmarks must be K x 2, not {points.shape}")
    if "labelled" in values:
        is_labelled = python_targets.floats_of(values["labelled"], "labelled") != 0
        if is_labelled.size * 2 != points.size:
            raise ValueError("labelled must have a flag for each landmark")
        return np.where(np.repeat(is_labelled, 2), points.ravel(), np.nan)
    return points.ravel()


def _plain_value(key: str, value: object) -> str | np.ndarray:
    """Return the value of a field that goes by its own name."""
    if isinstance(value, str):
        if (size := len((text := as_utf8(str(value))).encode())) > limits.TEXT_BYTES:
            raise ValueError(
                f"{key!r} is a text of {size} bytes, past the limit of {limits.TEXT_BYTES}. "
                "Shorten it"
            )
        return text
    array = np.array(None)
    if isinstance(value, int | float | list | tuple) or hasattr(value, "__array__"):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            array = as_array(value)
    if not array.ndim and type(array.item()) is int:
        return python_targets.int64_of(array.item(), repr(key))
    if array.dtype.name not in DTYPES or not array.size:
        raise ValueError(
            f"{key!r} is a {type(value).__name__} that is no text, number or filled array of "
            "numbers. Give one of those, or leave the key out of every sample"
        )
    return array.astype(array.dtype.name)
