"""Call an Albumentations transform with a sample's masks, keypoints and boxes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loader_client.ops._python import PythonStep
from loader_client.protocol.fields import BOX_LANDMARKS, BOX_VISIBLE, BOXES
from loader_server.fields.points import VISIBLE
from loader_server.pipeline.steps import box_lists, pictures
from loader_server.pipeline.steps.calls import Call, Misfit
from loader_server.pipeline.steps.sample import IMAGES, Sample

# Albumentations' name for each of our keys that must follow the pixels.
_TARGETS = {"mask": "mask", "depth": "mask", "landmarks": "keypoints", "box": "bboxes"}
_TARGETS |= {BOXES: "bboxes", BOX_LANDMARKS: "keypoints"}
# The arguments of `BboxParams` that say which boxes to drop.
_FILTERS = (
    "min_area",
    "min_visibility",
    "min_width",
    "min_height",
    "max_accept_ratio",
    "check_each_transform",
)


def _parts(transform: object) -> Iterator[Any]:
    yield transform
    for each in getattr(transform, "transforms", ()):
        yield from _parts(each)


def _left_behind(transform: object, keys: Sequence[str]) -> Iterator[str]:
    """The keys for which a `Lambda` that changes the image has no function."""
    for part in _parts(transform):
        functions = getattr(part, "custom_apply_fns", {})
        given = {name for name, each in functions.items() if getattr(each, "__name__", 0) != "noop"}
        if "image" in given:
            yield from (key for key in keys if _TARGETS.get(key, "image") not in given)


def _filters_of(transform: object) -> dict[str, Any]:
    """Those of the user's own `Compose`."""
    given = getattr(getattr(transform, "processors", {}).get("bboxes"), "params", None)
    return {name: getattr(given, name) for name in _FILTERS if hasattr(given, name)}


class AlbumentationsCall(Call):
    """The transform stands in a `Compose` of ours, whose formats take the place of its own.

    `keys` are those that the samples have.
    """

    def __init__(
        self,
        step: PythonStep,
        function: Callable[..., Any],
        mirror: Sequence[int] | None,
        keys: Sequence[str],
    ) -> None:
        import albumentations

        self._moves_points = step.moves_pixels and not {"landmarks", BOX_LANDMARKS}.isdisjoint(keys)
        self._moves_box = step.moves_pixels and "box" in keys
        self._moves_boxes = step.moves_pixels and BOXES in keys
        of_boxes = {"format": "pascal_voc", "clip": True} | (
            _filters_of(function) if self._moves_boxes else {}
        )
        others = {"target_image": "image", "depth": "mask"}
        whole = albumentations.Compose(
            [function],
            keypoint_params={"format": "xy", "remove_invisible": False}
            if self._moves_points
            else None,
            bbox_params=of_boxes if self._moves_box or self._moves_boxes else None,
            additional_targets={key: kind for key, kind in others.items() if key in keys},
            is_check_shapes=False,
        )
        super().__init__(step, whole, mirror)
        self._cut_off: set[int] = set()
        self._notices = [
            f"The Python step {step.name} holds a Lambda for the image alone, so the {key} would "
            f"not follow if it moved pixels. Give that Lambda a function as {_TARGETS[key]}=, "
            "which may return its argument."
            for key in dict.fromkeys(_left_behind(function, keys) if step.moves_pixels else ())
        ]
        self._shuffles = any(
            type(each).__name__ == "RandomGridShuffle" for each in _parts(function)
        )
        if self._moves_points:
            whole.processors["keypoints"].filter = self._watch

    def _watch(self, points: np.ndarray, shape: Mapping[str, int]) -> np.ndarray:
        """After each transform. A point that was cropped away may lie in a later one's padding."""
        if len(points):
            ends = shape["width"] - 0.5, shape["height"] - 0.5
            is_outside = ((points[:, :2] < -0.5) | (points[:, :2] > ends)).any(axis=1)
            self._cut_off.update(points[is_outside, -1].astype(int).tolist())
        return points

    def run(self, sample: Sample) -> None:
        values, given = sample.values, self._given(sample)
        if self._shuffles and self._moves_points:
            raise Misfit(
                "holds RandomGridShuffle, after which left and right landmarks cannot be told "
                "apart. Take it out, or leave the landmarks out with fields=."
            )
        sample.turn.notices += self._notices
        self._cut_off.clear()
        result = self.function(**given)
        for key in result.keys() & set(IMAGES):
            image = result[key]
            values[key] = (
                image if pictures.is_tensor(image) else pictures.Rows(pictures.as_rows(image))
            )
        if not self.step.moves_pixels:
            return
        size = pictures.size_of(values["image"])
        if "mask" in given:
            values["mask"] = pictures.as_numpy(result["mask"]).astype(np.int64)
        if "depth" in given:
            values["depth"] = pictures.as_numpy(result["depth"])[None]
        if self._moves_box:
            boxes = np.asarray(result["bboxes"], np.float32)
            self._check_once(len(boxes) <= 1, "box")
            values["box"] = boxes[0, :4] if len(boxes) else np.zeros(4, np.float32)
        if self._moves_points:
            before, kept = given["keypoints"][:, :2], np.reshape(result["keypoints"], (-1, 3))
            numbers = kept[:, 2].astype(np.int64)
            self._check_once(len(set(numbers.tolist())) == len(numbers), "landmarks")
            after = np.full_like(before, np.nan)
            after[numbers] = kept[:, :2]
            visible = values[VISIBLE if "landmarks" in values else BOX_VISIBLE]
            visible.flat[[at for at in self._cut_off if at < visible.size]] = False
            self.take_points(sample, before, after)
        if self._moves_boxes:
            numbered = np.asarray(result["bboxes"], np.float32).reshape(-1, 5)
            box_lists.keep(values, numbered[:, 4].astype(np.int64))
            values[BOXES] = numbered[:, :4]
        sample.note_move(size)

    def _check_once(self, holds: bool, what: str) -> None:
        if not holds:
            raise Misfit(
                f"repeats the {what}, as a reflecting border does, and a sample has room for one "
                "copy. Use border_mode=cv2.BORDER_CONSTANT."
            )

    def _given(self, sample: Sample) -> dict[str, np.ndarray]:
        values = sample.values
        given = {
            key: np.ascontiguousarray(pictures.as_rows(values[key]))
            for key in IMAGES
            if key in values
        }
        if not self.step.moves_pixels:
            return given
        if (mask := values.get("mask")) is not None:  # OpenCV takes no int64.
            given["mask"] = mask.astype(
                np.uint8 if 0 <= mask.min() <= mask.max() < 256 else np.float32
            )
        if "depth" in values:
            given["depth"] = values["depth"][0]
        if self._moves_box:
            box = values["box"]
            given["bboxes"] = box[None][: int((box[2:] > box[:2]).all())].copy()
        if self._moves_boxes:
            given["bboxes"] = np.column_stack(
                [values[BOXES], np.arange(len(values[BOXES]), dtype=np.float32)]
            )
        if self._moves_points:
            points = self.points_of(sample)
            given["keypoints"] = np.column_stack([points, np.arange(len(points), dtype=np.float32)])
        return given
