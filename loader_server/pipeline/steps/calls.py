"""Call one of the user's callables in its own way, and take back the pixels with their labels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loader_client.ops._python import PythonStep
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS, BOX_VISIBLE, BOXES
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import RESERVED
from loader_server.pipeline.steps import box_lists, pictures
from loader_server.pipeline.steps.sample import IMAGES, PLANES, POINTS, Sample

_UNKNOWN_PAIRS = (
    "The Python step {} mirrors images, and it is not known which landmarks swap, so left and "
    "right ones keep their numbers. Pass --landmark-scheme FILE (a pair a line), or "
    "--landmark-scheme none."
)
_TAKE_ARRAYS = ("ToTensor", "ToPILImage")


class Misfit(Exception):
    """A step's result cannot be used. The text goes on from the step's name and the sample's."""


class Call:
    """For a callable that takes the image alone. `mirror` is None where the pairs are unknown."""

    def __init__(
        self, step: PythonStep, function: Callable[..., Any], mirror: Sequence[int] | None
    ) -> None:
        self.step, self.name, self.function, self._mirror = step, step.name, function, mirror

    def run(self, sample: Sample) -> None:
        values = sample.values
        for key in (key for key in IMAGES if key in values):
            if key == IMAGES[0] or self.step.convention == "each_image":
                values[key] = self.function(self._as_taken_by_step(values[key]))
            else:
                values[key] = pictures.as_users(values[key])
        if values["image"] is None:
            raise Misfit("returned None. Let it return the image.")
        if self.step.moves_pixels:
            sample.note_move(sample.size)
        elif _has_moved_labels(sample) and not pictures.has_size(values["image"], sample.size):
            raise Misfit(
                f"changed the image's size of {sample.size[0]} x {sample.size[1]}, though it is to "
                "move no pixel. The labels would no longer fit."
            )

    def _as_taken_by_step(self, picture: pictures.Picture) -> pictures.Picture:
        """An array stays one, but for those of torchvision's transforms that take none."""
        is_theirs = self.step.is_stock or self.step.convention == "tv_tensors"
        if isinstance(picture, pictures.Rows) and (not is_theirs or self.name in _TAKE_ARRAYS):
            return picture.pixels
        return pictures.as_users(picture)

    def points_of(self, sample: Sample) -> np.ndarray:
        """The landmarks or the boxes' points. For a library's own transform, three more follow
        that show a mirror.
        """
        probes = np.array([[0.4, 0.4], [0.6, 0.4], [0.4, 0.6]], np.float32) * sample.size
        points = sample.values[BOX_LANDMARKS if BOXES in sample.values else "landmarks"].reshape(
            -1, 2
        )
        return np.concatenate([points, probes], dtype=np.float32) if self.step.is_stock else points

    def take_points(self, sample: Sample, before: np.ndarray, after: np.ndarray) -> None:
        """`after` has NaN for a point that was dropped. Pairs swap if it was mirrored without."""
        values, of_boxes = sample.values, BOX_LANDMARKS in sample.values
        known = box_lists.are_labelled(values) if of_boxes else values[LABELLED]
        is_kept, count = np.isfinite(after).all(axis=1), known.size
        is_witness = is_kept & np.pad(known.ravel(), (0, len(before) - count), constant_values=True)
        known = known & is_kept[:count].reshape(known.shape)
        points = after[:count].reshape(*known.shape, 2)
        if of_boxes:
            values[BOX_LANDMARKS] = np.where(known[..., None], points, 0).astype(np.float32)
            values[BOX_VISIBLE] = values[BOX_VISIBLE] & known
        else:
            values["landmarks"], values[LABELLED] = points, known
        if not _is_mirrored(before[is_witness], after[is_witness]):
            return
        if self._mirror is None:
            sample.turn.notices.append(_UNKNOWN_PAIRS.format(self.name))
            return
        for key in (BOX_LANDMARKS, BOX_VISIBLE) if of_boxes else POINTS:
            values[key] = values[key].take(self._mirror, axis=int(of_boxes))


def _has_moved_labels(sample: Sample) -> bool:
    return any(key in sample.values for key in (*IMAGES[1:], *PLANES, "landmarks", "box", BOXES))


def _is_mirrored(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the linear map that fits these points best turns them over."""
    if len(before) < 3:
        return False
    (a, b), (d, e) = (before - before.mean(axis=0)).T @ (after - after.mean(axis=0))
    return bool(a * e - b * d < -1e-6 * (abs(a * e) + abs(b * d)))


class TorchvisionCall(Call):
    def run(self, sample: Sample) -> None:
        if not _has_moved_labels(sample):
            super().run(sample)
            return
        given = self._given(sample)
        result = self.function(*given.values())
        if not isinstance(result, list | tuple) or len(result) != len(given):
            raise Misfit(f"must return all that it is given, in order: {', '.join(given)}.")
        values, taken = sample.values, dict(zip(given, result, strict=True))
        if isinstance(taken["image"], list | tuple):
            raise Misfit(
                "gives several images, and the labels fit only one. Leave those out with fields=, "
                "or give each crop a view of ops.Views."
            )
        located = (
            taken["target"].get("boxes")
            if isinstance(taken.get("target"), dict)
            else taken.get("box")
        )
        if (form := getattr(located, "format", None)) and form.name != "XYXY":
            raise Misfit(
                f"gives the box as {form.name}, and a batch has it as x1, y1, x2, y2. Leave that "
                "out, and call torchvision.ops.box_convert on the batch."
            )
        values.update({key: taken[key] for key in IMAGES if key in taken})
        for key in taken.keys() & set(PLANES):
            values[key] = pictures.as_numpy(taken[key]).astype(values[key].dtype, copy=False)
        if "box" in taken:
            boxes = pictures.as_numpy(taken["box"]).reshape(-1, 4)
            values["box"] = boxes[0] if len(boxes) else np.zeros(4, np.float32)
        if "landmarks" in taken:
            before, after = self.points_of(sample), pictures.as_numpy(taken["landmarks"])
            if after.size != before.size:
                raise Misfit(f"was given {len(before)} points, and returned {after.size // 2}.")
            self.take_points(sample, before, after.reshape(-1, 2) - self._offset)
        if "target" in taken:
            self._take_target(values, taken["target"])
        sample.note_move(pictures.size_of(values["image"]))

    def _take_target(self, values: dict[str, Any], target: Any) -> None:
        """A library's own transform was given each box's number as its label."""
        if not isinstance(target, dict) or not target.keys() >= {"boxes", "labels"}:
            raise Misfit("must return the target that it is given, with boxes and labels.")
        boxes = pictures.as_numpy(target["boxes"]).reshape(-1, 4).astype(np.float32)
        labels = pictures.as_numpy(target["labels"]).astype(np.int64).ravel()
        if len(labels) != len(boxes) or (labels < 0).any():
            raise Misfit(f"must return a label from 0 for each of its {len(boxes)} boxes.")
        if self.step.is_stock:
            box_lists.keep(values, labels)
        elif len(boxes) == len(values[BOXES]):
            values[BOX_LABELS] = labels
        elif values[BOX_CROWD].any() or BOX_LANDMARKS in values:
            raise Misfit(
                "changed the number of boxes, so their crowd flags and points cannot follow. Set a "
                "box to zeros to drop it, or use an @op function."
            )
        else:
            values[BOX_LABELS], values[BOX_CROWD] = labels, np.zeros(len(boxes), bool)
        values[BOXES] = boxes

    @functools.cached_property
    def _offset(self) -> float:
        """torchvision counts points from the image's corner, except in these."""
        names = {kind.__name__ for kind in type(self.function).__mro__}
        theirs = {"RandomHorizontalFlip", "RandomVerticalFlip", "ElasticTransform"}
        return 0.0 if names & theirs else 0.5

    def _given(self, sample: Sample) -> dict[str, object]:
        import torch
        from torchvision import tv_tensors

        values, canvas = sample.values, sample.size[::-1]
        given = {key: pictures.as_users(values[key]) for key in IMAGES if key in values}
        given |= {  # torchvision would leave an array as it is, and move only its labels.
            key: pictures.in_form(pictures.as_rows(each), "pil")
            for key, each in given.items()
            if isinstance(each, np.ndarray)
        }
        given |= {
            key: tv_tensors.Image(each) for key, each in given.items() if pictures.is_tensor(each)
        }
        if BOXES in values:  # torchvision looks for the labels in the second argument.
            boxes = tv_tensors.BoundingBoxes(values[BOXES], format="XYXY", canvas_size=canvas)
            labels = np.arange(len(boxes)) if self.step.is_stock else values[BOX_LABELS]
            target = {"boxes": boxes, "labels": torch.from_numpy(labels)}
            given = {"image": given["image"], "target": target} | given
        given |= {key: tv_tensors.Mask(values[key]) for key in PLANES if key in values}
        if "box" in values:
            box = values["box"][None]
            given["box"] = tv_tensors.BoundingBoxes(box, format="XYXY", canvas_size=canvas)
        if "landmarks" in values or BOX_LANDMARKS in values:
            if not hasattr(tv_tensors, "KeyPoints"):
                raise Misfit("cannot move landmarks in this torchvision. Upgrade it to 0.23.")
            points = self.points_of(sample) + np.float32(self._offset)
            given["landmarks"] = tv_tensors.KeyPoints(points, canvas_size=canvas)
        return given


class SampleCall(Call):
    """For an `@op` function."""

    def run(self, sample: Sample) -> None:
        values = sample.values
        given = {key: _as_given(key, value) for key, value in values.items()}
        result = self.function(dict(given), np.random.default_rng(np.random.randint(2**63, size=2)))
        if not isinstance(result, dict) or not values.keys() & RESERVED <= result.keys():
            raise Misfit(f"must return the sample, with its keys: {printable(', '.join(values))}.")
        was_visible, size, before = values.get(VISIBLE), sample.size, dict(values)
        values.update(
            {key: _as_taken(key, value, values.get(key)) for key, value in result.items()}
        )
        if BOXES in before and (misfit := box_lists.misfit_of(values, before)):
            raise Misfit(misfit)
        image = values["image"]
        sample.size = pictures.size_of(image[0] if isinstance(image, list) else image)
        if not self.step.moves_pixels:
            if sample.size != size and _has_moved_labels(sample):
                raise Misfit("changed the image's size, though it is to move no pixel.")
            return
        if was_visible is not None:
            if not values["landmarks"].shape == (*values[LABELLED].shape, 2):
                raise Misfit("must return landmarks as K x 2, with K flags in labelled.")
            is_own = not np.array_equal(was_visible, values[VISIBLE])
            is_own &= values[VISIBLE].shape == values[LABELLED].shape
            values[VISIBLE] = values[VISIBLE] if is_own else values[LABELLED]
        sample.note_move(sample.size)


def _as_given(key: str, value: Any) -> Any:
    if key in IMAGES:
        if isinstance(value, list | tuple):
            return [_as_given(key, each) for each in value]
        return np.ascontiguousarray(pictures.as_rows(value))
    return value if isinstance(value, str) else np.array(value)


def _as_taken(key: object, value: Any, before: Any) -> Any:
    if not isinstance(key, str) or key == "is_padding":
        raise Misfit(f"added the key {printable(repr(key), 60)}. Give it another name.")
    if key in IMAGES:
        if isinstance(value, list | tuple):
            return [_as_taken(key, each, None) for each in value]
        is_rows = isinstance(value, np.ndarray) and value.ndim in (2, 3)
        return pictures.Rows(pictures.as_rows(value)) if is_rows else value
    if isinstance(value, str):
        return value
    array = pictures.as_numpy(value)
    if array.dtype.kind not in "biuf":
        raise Misfit(
            f"returned {printable(key, 60)} as {pictures.described(value)}. A batch holds numbers, "
            "arrays, tensors and strings."
        )
    keeps_type = key in RESERVED and isinstance(before, np.ndarray)
    if keeps_type and np.can_cast(array.dtype, before.dtype, "same_kind"):
        return array.astype(before.dtype, copy=False)
    return array
