"""Call an Albumentations transform with a sample's masks, keypoints and boxes."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.ops.converted import PythonStep
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_LANDMARKS, BOX_MASKS, BOX_VISIBLE, BOXES
from loader_server.fields.image import UNBOUNDED
from loader_server.fields.points import VISIBLE
from loader_server.pipeline.steps import box_lists, depths, pictures, points
from loader_server.pipeline.steps.calls import Call, Misfit, clamping
from loader_server.pipeline.steps.sample import PixelKeys, Sample

# Albumentations' name for each of our labels that must follow the pixels.
_TARGETS = {"landmarks": "keypoints", "box": "bboxes", BOXES: "bboxes", BOX_LANDMARKS: "keypoints"}
_TARGETS |= {BOX_MASKS: "mask"}
# It gives these keywords a meaning of their own.
_THEIR_KEYS = ("images", "masks", "keypoints", "bboxes", "volume", "volumes", "mask3d", "masks3d")
# The arguments of `BboxParams` that say which boxes to drop.
_FILTERS = (
    "min_area",
    "min_visibility",
    "min_width",
    "min_height",
    "max_accept_ratio",
    "check_each_transform",
)
# The arguments of transforms that hold a value to write into masks.
_MASK_FILLS = ("fill_mask", "mask_drop_value")


def _parts(transform: object) -> Iterator[Any]:
    yield transform
    for each in getattr(transform, "transforms", ()):
        yield from _parts(each)


def _is_theirs(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("albumentations.")


def _lambda_targets(part: object) -> set[str] | None:
    """Return the targets for which a `Lambda` has a function, or None for another transform."""
    if (functions := getattr(part, "custom_apply_fns", None)) is None:
        return None
    return {name for name, function in functions.items() if not _is_theirs(function)}


def _mask_fills(part: object) -> list[float]:
    given = (getattr(part, name, None) for name in _MASK_FILLS)
    return [value for each in given if each is not None for value in np.ravel(each).tolist()]


def _check_labels_follow(part: object, kinds: Mapping[str, str]) -> None:
    """`kinds` has Albumentations' name for each key that must follow the pixels."""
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
    """What holds no classes moves as a mask does, but is 0 wherever a mask gets its fill."""
    return np.where(move(np.zeros_like(plane), **params), 0, move(plane, **params))


def _move_each(move: Callable[..., Any], masks: np.ndarray, **params: object) -> np.ndarray:
    """OpenCV takes only a few channels at once, so instance masks move one by one."""
    return np.stack([move(mask, **params) for mask in masks])


@dataclass
class _Trail:
    """What one call has done to its points so far. A point's last column is its number."""

    before: points.Points
    is_mirrored: bool = False
    cut_off: list[int] = field(default_factory=list)


# The trail of the call that is running. Steps may share transforms, so no step can own it.
_RUNNING: list[_Trail] = []


def _numbers(rows: np.ndarray) -> np.ndarray:
    return rows[:, -1].astype(np.int64)


def _move_points(move: Callable[..., Any], is_stock: bool, rows: np.ndarray, **params: Any) -> Any:
    """Stands in for one transform's function for keypoints, and notes whether it mirrors."""
    if not _RUNNING or not len(rows):
        return move(rows, **params)
    trail, moved = _RUNNING[0], np.array(move(rows.copy(), **params)).reshape(-1, rows.shape[1])
    numbers, (_, is_labelled, pairs) = _numbers(rows), trail.before
    if is_stock:
        probes = np.zeros((3, rows.shape[1]), np.float32)
        probes[:, :2] = points.probes_in(params["shape"][1::-1])
        trail.is_mirrored ^= points.is_mirrored(probes[:, :2], move(probes.copy(), **params)[:, :2])
    elif np.array_equal(numbers[is_kept := np.isin(numbers, moved[:, -1])], moved[:, -1]):
        pairs = pairs if len(moved) == len(is_labelled) else None
        before = points.Points(rows[is_kept, :2], is_labelled[numbers[is_kept]], pairs)
        origins, is_mirrored = points.read_own_move(before, moved[:, :2])
        moved[:, -1] = moved[origins, -1]
        trail.is_mirrored ^= is_mirrored
    return moved


def _note_cut_off(rows: np.ndarray, shape: Mapping[str, int]) -> np.ndarray:
    """Runs after each transform. A point that was cropped away may lie in a later one's padding."""
    if _RUNNING and len(rows):
        ends = shape["width"] - 0.5, shape["height"] - 0.5
        is_outside = ((rows[:, :2] < -0.5) | (rows[:, :2] > ends)).any(axis=1)
        _RUNNING[0].cut_off += _numbers(rows[is_outside]).tolist()
    return rows


def _unless_clamped(part: Any, key: str, pixels: np.ndarray, **params: object) -> np.ndarray:
    if type(part).__name__ == "ToFloat" and part.max_value not in (None, 1):
        raise Misfit(
            f"holds ToFloat, which would not scale {printable(key, 60)}, as it comes in floats. "
            f"Write Normalize(0, 1, max_pixel_value={part.max_value:g})."
        )
    if depths.was_clamped(pixels, result := part.targets["image"](pixels, **params)):
        raise clamping(key, type(part).__name__)
    return result


def _adapt(part: Any, classless: Sequence[str], unbounded: Sequence[str]) -> None:
    """Put our functions around one transform's, for points and for what has no classes or range."""
    functions, given = getattr(part, "_key2func", {}), _lambda_targets(part)
    if _is_theirs(part) and "mask" not in functions and type(part).__name__ != "Normalize":
        for key in functions.keys() & set(unbounded):
            functions[key] = functools.partial(_unless_clamped, part, key)
    for key in [*classless, "masks"] if "mask" in functions else ():
        move = part.targets["mask"]
        if given is not None and "image" not in given or type(part).__name__ == "ToTensorV2":
            functions.pop(key, None)  # It moves nothing, so its function is for a mask's classes.
            continue
        move = functools.partial(_move_plane, move) if any(_mask_fills(part)) else move
        functions[key] = functools.partial(_move_each, move) if key == "masks" else move
    if "keypoints" in functions:
        move = part.targets["keypoints"]
        functions["keypoints"] = functools.partial(
            _move_points, move, given is None and _is_theirs(move)
        )


class AlbumentationsCall(Call):
    """The transform stands in a `Compose` of ours, whose formats take the place of its own.

    `keys` are those that the samples have. A field that it names in `additional_targets` is moved
    as it says there. Otherwise pictures are images to it, and all planes are masks.
    """

    def __init__(
        self,
        step: PythonStep,
        function: Callable[..., Any],
        mirror: Sequence[int] | None,
        keys: Sequence[str],
        pixel_keys: PixelKeys,
    ) -> None:
        import albumentations

        parts, moved = list(_parts(function)), keys if step.moves_pixels else ()
        kinds = {key: _TARGETS[key] for key in keys if key in _TARGETS}
        further = dict.fromkeys(pixel_keys.pictures, "image") | dict.fromkeys(
            pixel_keys.planes, "mask"
        )
        self._unmoved = set(_THEIR_KEYS) & further.keys()
        for name, kind in (
            x for part in parts for x in getattr(part, "additional_targets", {}).items()
        ):
            if name in pixel_keys.rasters and kind == "image":
                further[name] = kind
            elif kind != further.get(name):
                self._unmoved.add(name)
        kinds |= {key: kind for key, kind in further.items() if kind == "mask"}
        for part in parts if moved else ():
            _check_labels_follow(part, kinds)
        self._moves_points = not {"landmarks", BOX_LANDMARKS}.isdisjoint(moved)
        self._box_key = next((key for key in (BOXES, "box") if key in moved), None)
        self._mask_fills = [fill for part in parts for fill in _mask_fills(part)]
        self._check_further_targets(keys)
        processors = vars(function).get("processors", {})
        own = getattr(processors.get("bboxes"), "params", None)
        filters = {name: getattr(own, name) for name in _FILTERS if hasattr(own, name)}
        whole = albumentations.Compose(
            [function],
            keypoint_params={"format": "xy", "remove_invisible": False}
            if self._moves_points
            else None,
            bbox_params={"format": "pascal_voc", "clip": True} | filters if self._box_key else None,
            additional_targets={key: kind for key, kind in further.items() if key != kind},
            is_check_shapes=False,
        )
        super().__init__(step, whole, mirror)
        classless = [
            x for x, kind in further.items() if kind == "mask" and x not in pixel_keys.masks
        ]
        unbounded = [key for key in pixel_keys.rasters if further[key] == "image"]
        for part in parts:
            _adapt(part, classless, unbounded + pixel_keys.deep_of(UNBOUNDED))
            if hasattr(part, "is_check_shapes"):  # A field may be a multiple of its image's size.
                part.is_check_shapes = False
            if "keypoints" in processors:  # It tells a dropout whether to drop the points it hides.
                part.processors = whole.processors | {"keypoints": processors["keypoints"]}
        if self._moves_points:
            whole.processors["keypoints"].filter = _note_cut_off

    def _check_further_targets(self, keys: Sequence[str]) -> None:
        if names := sorted(self._unmoved.intersection(keys)):
            raise Misfit(
                f"would take {' and '.join(names)} for what it is not. In additional_targets, a "
                "picture is an 'image', a mask or a depth is a 'mask', and a raster may be either. "
                "Give the field the role extra_image, extra_mask or raster, under a name that "
                "Albumentations has no use for, or call the Compose from an @op function."
            )

    def run(self, sample: Sample) -> None:
        values = sample.values
        self._check_further_targets(list(values))
        given = self._given(sample)
        before = points.points_of(values, self.mirror) if self._moves_points else None
        if before is not None:
            given["keypoints"] = _numbered(before.places)
            _RUNNING.append(trail := _Trail(before))
        try:
            result = self.function(**given)
        finally:
            _RUNNING.clear()
        for key in result.keys() & set(sample.keys.pictures):
            if not pictures.is_tensor(result[key]):
                result[key] = pictures.Rows(pictures.as_rows(result[key]))
        for key in (*sample.keys.depths, *sample.keys.rasters):
            plane = pictures.as_numpy(result[key])
            is_planar = pictures.is_tensor(result[key])
            result[key] = plane if is_planar else np.atleast_3d(plane).transpose(2, 0, 1)
        masks = values.get(BOX_MASKS)
        if "masks" in given:
            result[BOX_MASKS] = result["masks"][: len(values[BOXES])]
        self.take_pixels(sample, result)
        if before is not None:
            self._take_points(sample, trail, np.reshape(result["keypoints"], (-1, 3)))
        if self._box_key is not None:
            boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
            if self._box_key != BOXES or masks is not None:
                _check_once(boxes, "box" if masks is None else "boxes of instance masks")
            if self._box_key == BOXES:
                box_lists.keep(values, _numbers(boxes))
                values[BOXES] = boxes[:, :4]
                box_lists.fit_to_masks(values, None if masks is None else masks[_numbers(boxes)])
            else:
                values["box"] = boxes[0, :4] if len(boxes) else np.zeros(4, np.float32)
        self.finish(sample, pictures.size_of(values["image"]))

    def _take_points(self, sample: Sample, trail: _Trail, rows: np.ndarray) -> None:
        """The rows keep their order, which the user's own transform may have changed."""
        _check_once(rows, "landmarks")
        values, numbers = sample.values, _numbers(rows)
        after = np.full_like(trail.before.places, np.nan)
        origins, slots = np.arange(len(after)), np.sort(numbers)
        if len(rows) < len(after) and not np.array_equal(slots, numbers):
            raise Misfit("both drops and reorders landmarks. Let it return a row for each.")
        after[slots], origins[slots] = rows[:, :2], numbers
        values[BOX_VISIBLE if BOX_VISIBLE in values else VISIBLE].flat[trail.cut_off] = False
        self.take_points(sample, trail.before, after, origins, trail.is_mirrored)

    def _given(self, sample: Sample) -> dict[str, np.ndarray]:
        values = sample.values
        keys = sample.keys
        given = {key: np.ascontiguousarray(pictures.as_rows(values[key])) for key in keys.pictures}
        for key in keys.masks:  # OpenCV takes no int64.
            held = values[key].min(), values[key].max(), *self._mask_fills
            fits = 0 <= min(held) <= max(held) < 256
            given[key] = values[key].astype(np.uint8 if fits else np.float32)
        given |= {key: values[key][0] for key in keys.depths}
        given |= {key: values[key].transpose(1, 2, 0).copy() for key in keys.rasters}
        if BOX_MASKS in values and self._box_key is not None:
            # An empty one stands in for none, so that the frame's new size is known.
            masks = values[BOX_MASKS].view(np.uint8)
            given["masks"] = masks if len(masks) else np.zeros((1, *masks.shape[1:]), np.uint8)
        if self._box_key is not None:
            boxes = _numbered(values[self._box_key].reshape(-1, 4))
            given["bboxes"] = boxes[(boxes[:, 2:4] > boxes[:, :2]).all(axis=1)]
        return given


def _numbered(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([rows, np.arange(len(rows), dtype=np.float32)])


def _check_once(rows: np.ndarray, what: str) -> None:
    if len(np.unique(rows[:, -1])) < len(rows):
        raise Misfit(
            f"repeats the {what}, as a reflecting border does, and a sample has room for one "
            "copy. Use border_mode=cv2.BORDER_CONSTANT, or leave out the transform that repeats."
        )
