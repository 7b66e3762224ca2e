"""Call a torchvision v2 transform with a sample's labels as `tv_tensors`."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loader_client.protocol.fields import BOX_CROWD, BOX_LABELS, BOX_LANDMARKS, BOX_MASKS, BOXES
from loader_client.protocol.steps import derives
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.calls import CONVERT_BOXES, Call
from loader_server.pipeline.steps.sample import PROBES, Misfit, PointRows, Sample, is_mirrored

# torchvision counts points from the image's corner. These count from a pixel's centre, as we do.
_FROM_CENTRES = {"RandomHorizontalFlip", "RandomVerticalFlip", "ElasticTransform", "ClampKeyPoints"}


@functools.cache
def _zero_filled() -> tuple[Any, ...]:
    """Return the types of depth, of instance masks and of rasters, by which fills are looked up.

    All are masks, so that no transform changes their values. A raster is resampled as an image.
    """
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    def as_image(move: Callable[..., Any], raster: Any, *arguments: Any, **options: Any) -> Any:
        return type(raster)(move(tv_tensors.Image(raster), *arguments, **options))

    kinds = tuple(type(name, (tv_tensors.Mask,), {}) for name in ("Depth", "Instances", "Raster"))
    for name in ("resize", "resized_crop", "affine", "rotate", "perspective", "elastic"):
        move = functools.partial(as_image, getattr(functional, name))
        functional.register_kernel(name, kinds[-1])(move)
    return kinds


def fill_with_zeros(objects: Sequence[Any]) -> None:
    """Give torchvision's transforms among these objects a fill of 0 for `_zero_filled`."""
    for item in (item for item in objects if derives(item, "torchvision.transforms.v2.")):
        if isinstance(fills := vars(item).get("_fill"), dict):
            fills |= dict.fromkeys(_zero_filled(), 0)


class TorchvisionCall(Call):
    """The call of a v2 transform, which gets the labels after the image."""

    def run(self, sample: Sample) -> None:
        if not self.has_moved_labels(sample):
            super().run(sample)
            return
        values, before = sample.values, sample.points(self.keys.mirror)
        given = self._given(sample, before)
        result = self.function(*given.values())
        result = [result] if len(given) == 1 else result
        if not isinstance(result, list | tuple) or len(result) != len(given):
            raise Misfit(f"must return all that it is given, in order: {', '.join(given)}.")
        taken = dict(zip(given, result, strict=True))
        if isinstance(taken["image"], list | tuple):
            raise Misfit(
                "gives several images, and the labels fit only one. Leave those out with fields=, "
                "or give each crop a view of ops.Views."
            )
        self.take_pixels(sample, taken)
        if "box" in taken:
            values["box"] = next(iter(_corners(taken["box"])), np.zeros(4, np.float32))
        if before is not None:
            self._take_points(sample, before, pictures.as_numpy(taken["landmarks"]))
        if BOXES in taken:
            masks = values.get(BOX_MASKS)
            self._take_target(sample, taken[BOXES])
            sample.fit_boxes_to_masks(masks)
        self.finish(sample, pictures.size_of(values["image"]))

    def _take_points(self, sample: Sample, before: PointRows, result: np.ndarray) -> None:
        count, after = len(before.places), result.reshape(-1, 2) - self._offset
        probes = PROBES * np.array(sample.size, np.float32)
        if len(after) != count + (len(probes) if self.step.is_stock else 0):
            raise Misfit(
                "changed the number of landmarks, of which each has its place in a batch. Leave "
                "that step out: the batch's visible tells which lie in the image."
            )
        if self.step.is_stock:
            move = np.arange(count), is_mirrored(probes, after[count:])
        else:
            move = before.infer_move(after)
        sample.put_points(before, after[:count], *move)

    def _take_target(self, sample: Sample, target: Any) -> None:
        """Store the boxes. A library's own transform was given each box's number as its label."""
        if not isinstance(target, dict) or not target.keys() >= {"boxes", "labels"}:
            raise Misfit("must return the target that it is given, with boxes and labels.")
        values, boxes = sample.values, _corners(target["boxes"])
        given, has_masks = values[BOXES], BOX_MASKS in values
        labels = pictures.as_numpy(target["labels"]).astype(np.int64).ravel()
        if len(labels) != len(boxes) or (labels < 0).any():
            raise Misfit(f"must return a label from 0 for each of its {len(boxes)} boxes.")
        if self.step.is_stock:
            sample.keep_boxes(labels)
        elif len(boxes) == len(given) and not _are_reordered(given, boxes):
            values[BOX_LABELS] = labels
        elif values[BOX_CROWD].any() or BOX_LANDMARKS in values:
            raise Misfit(
                "changed the number or the order of the boxes, so their crowd flags and points "
                "cannot follow. Set a box to zeros to drop it, or use an @op function."
            )
        else:
            values[BOX_LABELS], values[BOX_CROWD] = labels, np.zeros(len(boxes), bool)
        values[BOXES] = boxes
        if has_masks:
            if len(target.get("masks", ())) != len(boxes):
                raise Misfit(f"must return one of its masks for each of its {len(boxes)} boxes.")
            self.take_pixels(sample, {BOX_MASKS: target["masks"]})

    @functools.cached_property
    def _offset(self) -> float:
        """What is added to the points for the call. The user's own code gets them as they are."""
        return 0.5 if self.step.is_stock and not derives(self.function, "", *_FROM_CENTRES) else 0

    def _given(self, sample: Sample, before: PointRows | None) -> dict[str, object]:
        from torchvision import __version__ as version
        from torchvision import tv_tensors

        values, keys, canvas = sample.values, self.keys, sample.size[::-1]
        depth_type, instances_type, raster_type = _zero_filled()
        as_boxes = functools.partial(tv_tensors.BoundingBoxes, format="XYXY", canvas_size=canvas)
        names, given = keys.pictures if self.step.moves_pixels else keys.inputs, {}
        for key in names:
            picture = pictures.as_users(values[key])
            if isinstance(picture, np.ndarray):  # torchvision would move only its labels.
                picture = pictures.in_form(pictures.as_rows(picture), "pil")
            if pictures.is_tensor(picture) and (len(names) > 1 or not self.step.is_stock):
                picture = tv_tensors.Image(picture)  # A plain tensor would not count as an image.
            given[key] = picture
        if BOXES in values:  # torchvision looks for the labels in the second argument.
            labels = np.arange(len(values[BOXES])) if self.step.is_stock else values[BOX_LABELS]
            target = {"boxes": as_boxes(values[BOXES].copy()), "labels": pictures.as_tensor(labels)}
            if BOX_MASKS in values:
                target["masks"] = instances_type(values[BOX_MASKS].view(np.uint8))
            given = {"image": given["image"], BOXES: target} | given
        given |= {key: tv_tensors.Mask(values[key]) for key in keys.masks}
        given |= {key: depth_type(values[key]) for key in keys.depths}
        given |= {key: raster_type(values[key]) for key in keys.rasters}
        if "box" in values:
            given["box"] = as_boxes(values["box"][None])
        if before is not None:
            if tuple(map(int, re.findall(r"\d+", version)[:2])) < (0, 24):
                raise Misfit(
                    f"cannot move landmarks in torchvision {version}: before 0.24 it ignores them, "
                    "or clamps them to the image. Upgrade it to 0.24 or later, or use our ops."
                )
            probes = [PROBES * np.array(sample.size, np.float32)] if self.step.is_stock else []
            places = np.concatenate([before.places, *probes]) + self._offset
            given["landmarks"] = tv_tensors.KeyPoints(places, canvas_size=canvas)
        return given


def _corners(boxes: Any) -> np.ndarray:
    if (form := getattr(boxes, "format", None)) and form.name != "XYXY":
        raise Misfit(f"gives the box as {form.name}. {CONVERT_BOXES}")
    return pictures.as_numpy(boxes).reshape(-1, 4).astype(np.float32)


def _are_reordered(before: np.ndarray, after: np.ndarray) -> bool:
    return not np.array_equal(before, after) and sorted(before.tolist()) == sorted(after.tolist())
