"""Turn one sample from Python into pixels, arrays and texts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_KEYS, BOXES, DTYPES, IMAGE, IMAGE_ID, SPLITS
from loader_server.fields.table import MASK_VALUES, PIXEL_ROLES, RESERVED, ROLES
from loader_server.problems import as_utf8
from loader_server.sources.reading import python_targets, spool
from loader_server.sources.reading.objects import OBJECTS
from loader_server.sources.reading.python_targets import class_of
from loader_server.sources.reading.spool import as_array

KEYS = (*ROLES, *BOX_KEYS, "labelled", "split", "path")
# These are other libraries' names for what ops must move, with our key for each.
_SYNONYMS = {
    **dict.fromkeys(("box", "bbox", "bounding_box", "rect"), "box"),
    **dict.fromkeys(("boxes", "bboxes", "bounding_boxes"), BOXES),
    **dict.fromkeys(("landmarks", "keypoints", "points", "kpts", "joints"), "landmarks"),
    **dict.fromkeys(("mask", "masks", "segmentation", "seg"), "mask"),
}


class ParsedSample(NamedTuple):
    """Its arrays are copies, but for its pixels. `image_id` is that of a pair's target."""

    fields: dict[str, Any]
    image_id: str | int | None


class Rules(NamedTuple):
    """What the options of `build_store` say of the samples. `bands` is that of `--assume`."""

    has_classes: bool = False
    mask_values: str = "auto"
    kinds: Mapping[str, str] = {}
    bands: str = ""

    def pixel_role(self, key: str) -> str | None:
        return self.kinds.get(key, key if key in PIXEL_ROLES and key in ROLES else None)


def parse(number: int, sample: object, rules: Rules) -> ParsedSample:
    fields, image_id, where = {}, None, f"Sample {number}"
    try:
        if isinstance(sample, tuple | list) and len(sample) == 2:
            values = {IMAGE: sample[0]} | python_targets.by_our_keys(sample[1], rules.has_classes)
            if (given := values.pop(IMAGE_ID, None)) is not None:
                image_id = np.asarray(_plain(class_of(given))).item()
        elif isinstance(sample, Mapping) and IMAGE in sample:
            values = python_targets.renamed(sample)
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
    except (ValueError, TypeError, OverflowError, OSError, RuntimeError) as error:
        raise LoaderError(f"{where}: {printable(error, 600)}.") from None
    return ParsedSample(fields, image_id)


def _converted(key: str, values: Mapping[str, Any], rules: Rules) -> object:
    value = values[key]
    if value is None and key not in (IMAGE, BOXES, "path") and (key in KEYS or key not in RESERVED):
        return None
    if role := rules.pixel_role(key):
        return spool.savable(role, value, rules.bands)
    if key == BOXES:
        return python_targets.boxes_of(values)
    if key == OBJECTS and isinstance(value, Mapping):  # This is how Hugging Face lists boxes.
        return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in value.items()}
    if key == "split" and value not in SPLITS:
        raise ValueError("it must be train, val or test")
    if key in ("split", "path"):
        return str(value)
    if key == "label":
        return _plain(class_of(value))
    if key in ROLES:
        with np.errstate(over="ignore"):
            return _floats(key, as_array(value).astype(np.float32), values.get("labelled"))
    if not isinstance(key, str) or not key or as_utf8(key) != key or key in RESERVED:
        raise ValueError("this key is no valid name, or batches have it for another use. Rename it")
    plain, meant = _plain(value), _SYNONYMS.get(key.lower())
    if meant and (meant not in values if isinstance(plain, str) else plain.ndim):
        raise ValueError(
            f"no op would move it with the image. Call it {meant!r}, in the form that this key "
            f"takes, or 'raw_{key}' to keep it as it is"
        )
    return plain


def _floats(key: str, numbers: np.ndarray, labelled: object) -> np.ndarray:
    if not numbers.size or key == "box" and numbers.size != 4:
        raise ValueError("it must be x1, y1, x2, y2" if key == "box" else "it is empty")
    if key == "landmarks":
        flags = np.ones(numbers.size // 2) if labelled is None else as_array(labelled).ravel()
        if numbers.shape not in ((len(flags), 2), (len(flags) * 2,)):
            raise ValueError(f"it must be K x 2, with K flags in 'labelled', not {numbers.shape}")
        return np.where(np.repeat(flags, 2), numbers.ravel(), np.nan)
    return numbers.ravel()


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
