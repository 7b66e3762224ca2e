"""Call an Albumentations transform with a sample's masks, keypoints and boxes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOX_MASKS, BOX_VISIBLE, BOXES, UNBOUNDED
from loader_client.protocol.steps import parts_of
from loader_server.fields.points import VISIBLE
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps import sample as labels
from loader_server.pipeline.steps.calls import Call, check_unclamped
from loader_server.pipeline.steps.sample import Misfit, PointRows, Sample

# Albumentations' name for each of our labels that must follow the pixels.
_TARGETS = {"landmarks": "keypoints", "box": "bboxes", BOXES: "bboxes", BOX_LANDMARKS: "keypoints"}
_TARGETS |= {BOX_MASKS: "mask"}
# It gives these keywords a meaning of their own.
_THEIR_KEYS = ("images", "masks", "keypoints", "bboxes", "volume", "volumes", "mask3d", "masks3d")
# The arguments of `BboxParams` that say which boxes to drop.
_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")


def _is_theirs(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("albumentations.")


def _lambda_targets(part: object) -> set[str] | None:
    """Return the targets for which a `Lambda` has a function, or None for another transform."""
    if (functions := getattr(part, "custom_apply_fns", None)) is None:
        return None
    return {name for name, function in functions.items() if not _is_theirs(function)}


def _mask_fills(part: object) -> list[float]:
    """Return the values that a transform may write into masks."""
    given = (getattr(part, name, None) for name in ("fill_mask", "mask_drop_value"))
    return [value for fill in given if fill is not None for value in np.ravel(fill).tolist()]


def _check_labels_follow(part: object, kinds: Mapping[str, str]) -> None:
    """Refuse a part that would lose labels. `kinds` has Albumentations' name for each key."""
    given = _lambda_targets(part) or set()
    if "image" in given and (left := [key for key, kind in kinds.items() if kind not in given]):
        raise Misfit(
            f"holds a Lambda for the image, and the {' and '.join(left)} would not follow if it "
            "moved pixels. Give that Lambda a function, which may return its argument, as "
            f"{' and '.join(dict.fromkeys(f'{kinds[key]}=' for key in left))}."
        )
    if type(part).__name__ == "RandomGridShuffle" and "keypoints" in kinds.values():
        raise Misfit(
            "holds RandomGridShuffle, after which left and right landmarks cannot be told "
            "apart. Take it out, or leave the landmarks out with fields=."
        )


def _move_plane(move: Callable[..., Any], plane: np.ndarray, **params: object) -> np.ndarray:
    """Move a plane without classes as a mask, but with 0 wherever a mask gets its fill."""
    return np.where(move(np.zeros_like(plane), **params), 0, move(plane, **params))


def _move_each(move: Callable[..., Any], masks: np.ndarray, **params: object) -> np.ndarray:
    """Move instance masks one by one, as OpenCV takes only a few channels at once."""
    return np.stack([move(mask, **params) for mask in masks])


@dataclass
class _Trail:
    """What one call has done to its points so far. A point's last column is its number."""

    before: PointRows
    is_mirrored: bool = False
    cut_off: list[int] = field(default_factory=list)


# The trail of the call that is running. Steps may share transforms, so no step can own it.
_RUNNING: list[_Trail] = []


def _numbers(rows: np.ndarray) -> np.ndarray:
    return rows[:, -1].astype(np.int64)


def _move_points(move: Callable[..., Any], is_stock: bool, rows: np.ndarray, **params: Any) -> Any:
    """Call one transform's function for keypoints, and note whether it mirrors."""
    if not _RUNNING or not len(rows):
        return move(rows, **params)
    trail, moved = _RUNNING[0], np.array(move(rows.copy(), **params)).reshape(-1, rows.shape[1])
    numbers, (_, is_labelled, pairs) = _numbers(rows), trail.before
    if is_stock:
        probes = np.zeros((3, rows.shape[1]), np.float32)
        probes[:, :2] = labels.PROBES * np.array(params["shape"][1::-1], np.float32)
        trail.is_mirrored ^= labels.is_mirrored(probes[:, :2], move(probes.copy(), **params)[:, :2])
    elif np.array_equal(numbers[is_kept := np.isin(numbers, moved[:, -1])], moved[:, -1]):
        pairs = pairs if len(moved) == len(is_labelled) else None
        before = PointRows(rows[is_kept, :2], is_labelled[numbers[is_kept]], pairs)
        origins, must_swap = before.infer_move(moved[:, :2])
        moved[:, -1] = moved[origins, -1]
        trail.is_mirrored ^= must_swap
    return moved


def _note_cut_off(rows: np.ndarray, shape: Mapping[str, int]) -> np.ndarray:
    """Note the points that a transform has cropped away, as a later one may pad around them."""
    if _RUNNING and len(rows):
        is_inside = labels.are_inside(rows[:, :2], (shape["width"], shape["height"]))
        _RUNNING[0].cut_off += _numbers(rows[~is_inside]).tolist()
    return rows


def _unless_clamped(part: Any, key: str, pixels: np.ndarray, **params: object) -> np.ndarray:
    if type(part).__name__ == "ToFloat" and part.max_value not in (None, 1):
        raise Misfit(
            f"holds ToFloat, which would not scale {printable(key, 60)}, as it comes in floats. "
            f"Write Normalize(0, 1, max_pixel_value={part.max_value:g})."
        )
    result = part.targets["image"](pixels, **params)
    check_unclamped(pixels, result, key, type(part).__name__)
    return result


def _adapt(part: Any, classless: Sequence[str], unbounded: Sequence[str]) -> None:
    """Put our functions around one transform's, for points and for what has no classes or range."""
    functions, given = getattr(part, "_key2func", {}), _lambda_targets(part)
    if _is_theirs(part) and "mask" not in functions and type(part).__name__ != "Normalize":
        for key in functions.keys() & set(unbounded):
            functions[key] = functools.partial(_unless_clamped, part, key)
    for key in [*classless, "masks"] if "mask" in functions else ():
        move = part.targets["mask"]
        if (given is not None and "image" not in given) or type(part).__name__ == "ToTensorV2":
            functions.pop(key, None)  # It moves nothing, so its function is for a mask's classes.
            continue
        move = functools.partial(_move_plane, move) if any(_mask_fills(part)) else move
        functions[key] = functools.partial(_move_each, move) if key == "masks" else move
    if "keypoints" in functions:
        is_stock = _is_theirs(move := part.targets["keypoints"]) and given is None
        functions["keypoints"] = functools.partial(_move_points, move, is_stock)


@dataclass
class AlbumentationsCall(Call):
    """The call of a transform within a `Compose` of ours, whose formats replace its own.

    A field that it names in `additional_targets` is moved as it says there. Otherwise pictures are
    images to it, and all planes are masks.
    """

    def __post_init__(self) -> None:
        import albumentations

        keys, parts = self.keys, list(parts_of(self.function, callable))
        further = dict.fromkeys(keys.pictures, "image") | dict.fromkeys(keys.planes, "mask")
        self._mistaken = further.keys() & _THEIR_KEYS
        for part in parts:
            for name, kind in getattr(part, "additional_targets", {}).items():
                if name in keys.rasters and kind == "image":
                    further[name] = kind
                elif kind != further.get(name):
                    self._mistaken.add(name)
        self._check_further_targets(keys.names)
        as_masks = [key for key, kind in further.items() if kind == "mask"]
        moved = keys.names if self.step.moves_pixels else []
        kinds = {key: _TARGETS[key] for key in moved if key in _TARGETS}
        for part in parts if moved else ():
            _check_labels_follow(part, kinds | dict.fromkeys(as_masks, "mask"))
        self._moves_points = "keypoints" in kinds.values()
        self._box_key = next((key for key in (BOXES, "box") if key in moved), None)
        self._mask_fills = [fill for part in parts for fill in _mask_fills(part)]
        processors = vars(self.function).get("processors", {})
        given = vars(processors["bboxes"].params) if "bboxes" in processors else {}
        filters = {name: given[name] for name in given.keys() & {*_FILTERS, "check_each_transform"}}
        of_points = {"format": "xy", "remove_invisible": False}
        self.function = whole = albumentations.Compose(
            [self.function],
            keypoint_params=of_points if self._moves_points else None,
            bbox_params={"format": "pascal_voc", "clip": True} | filters if self._box_key else None,
            additional_targets={key: kind for key, kind in further.items() if key != kind},
            is_check_shapes=False,
        )
        self.generators.transforms.append(whole)
        classless = [key for key in as_masks if key not in keys.masks]
        unbounded = [key for key in keys.rasters if key not in as_masks] + keys.deep_of(UNBOUNDED)
        for part in parts:
            _adapt(part, classless, unbounded)
            if hasattr(part, "is_check_shapes"):  # A field may be a multiple of its image's size.
                part.is_check_shapes = False
            if "keypoints" in processors:  # It tells a dropout whether to drop the points it hides.
                part.processors = whole.processors | {"keypoints": processors["keypoints"]}
        if self._moves_points:
            whole.processors["keypoints"].filter = _note_cut_off

    def _check_further_targets(self, keys: Iterable[str]) -> None:
        if names := sorted(self._mistaken.intersection(keys)):
            raise Misfit(
                f"would take {' and '.join(names)} for what it is not. In additional_targets, a "
                "picture is an 'image', a mask or a depth is a 'mask', and a raster may be either. "
                "Give the field the role extra_image, extra_mask or raster, under a name that "
                "Albumentations has no use for, or call the Compose from an @op function."
            )

    def run(self, sample: Sample) -> None:
        values, keys = sample.values, self.keys
        self._check_further_targets(values)
        given, masks = self._given(values), values.get(BOX_MASKS)
        if before := sample.points(keys.mirror) if self._moves_points else None:
            given["keypoints"] = _numbered(before.places)
            _RUNNING.append(trail := _Trail(before))
        try:
            result = self.function(**given)
        finally:
            _RUNNING.clear()
        for key in result.keys() & keys.pictures:
            if not pictures.is_tensor(result[key]):
                result[key] = pictures.ChannelsLast(pictures.as_rows(result[key]))
        for key in (*keys.depths, *keys.rasters):
            if not pictures.is_tensor(result[key]):
                result[key] = np.atleast_3d(result[key]).transpose(2, 0, 1)
        if "masks" in given:
            result[BOX_MASKS] = result["masks"][: len(values[BOXES])]
        self.take_pixels(sample, result)
        if before:
            _take_points(sample, trail, np.reshape(result["keypoints"], (-1, 3)))
        if self._box_key:
            boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
            if self._box_key != BOXES or masks is not None:
                _check_once(boxes, "box" if masks is None else "boxes of instance masks")
            if self._box_key == BOXES:
                sample.keep_boxes(_numbers(boxes))
                values[BOXES] = boxes[:, :4]
                sample.fit_boxes_to_masks(None if masks is None else masks[_numbers(boxes)])
            else:
                values["box"] = boxes[0, :4] if len(boxes) else np.zeros(4, np.float32)
        self.finish(sample, pictures.size_of(values["image"]))

    def _given(self, values: dict[str, Any]) -> dict[str, np.ndarray]:
        keys = self.keys
        given = {key: np.ascontiguousarray(pictures.as_rows(values[key])) for key in keys.pictures}
        for key in keys.masks:  # OpenCV takes no int64.
            held = values[key].min(), values[key].max(), *self._mask_fills
            given[key] = values[key].astype("u1" if 0 <= min(held) <= max(held) < 256 else "f4")
        given |= {key: values[key][0] for key in keys.depths}
        given |= {key: values[key].transpose(1, 2, 0).copy() for key in keys.rasters}
        if self._box_key:
            boxes = _numbered(values[self._box_key].reshape(-1, 4))
            given["bboxes"] = boxes[labels.have_area(boxes)]
            if BOX_MASKS in values:  # An empty mask stands in for none, to tell the new size.
                masks = values[BOX_MASKS].view(np.uint8)
                given["masks"] = masks if len(masks) else np.zeros((1, *masks.shape[1:]), np.uint8)
        return given


def _take_points(sample: Sample, trail: _Trail, rows: np.ndarray) -> None:
    """Store the points in the order of the rows, which the user's transform may have changed."""
    _check_once(rows, "landmarks")
    values, numbers = sample.values, _numbers(rows)
    after = np.full_like(trail.before.places, np.nan)
    origins, slots = np.arange(len(after)), np.sort(numbers)
    if len(rows) < len(after) and not np.array_equal(slots, numbers):
        raise Misfit("both drops and reorders landmarks. Let it return a row for each.")
    after[slots], origins[slots] = rows[:, :2], numbers
    values[BOX_VISIBLE if BOX_VISIBLE in values else VISIBLE].flat[trail.cut_off] = False
    sample.put_points(trail.before, after, origins, trail.is_mirrored)


def _numbered(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([rows, np.arange(len(rows), dtype=np.float32)])


def _check_once(rows: np.ndarray, what: str) -> None:
    if len(np.unique(rows[:, -1])) < len(rows):
        raise Misfit(
            f"repeats the {what}, as a reflecting border does, and a sample has room for one "
            "copy. Use border_mode=cv2.BORDER_CONSTANT, or leave out the transform that repeats."
        )
