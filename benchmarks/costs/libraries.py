"""The usual libraries on samples that lie decoded in memory.

Each result is copied once, as any loader copies it into a batch, but it travels nowhere.
"""

from collections.abc import Callable, Sequence

import albumentations
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.costs.meter import Meter

_SAMPLES = 41
_PICTURES, _MASKS = ("image", "target_image", "right"), ("mask", "parts", "depth", "box_masks")


def _collate(result: object) -> None:
    """Copy the arrays and tensors in a result, with an image's channels first."""
    if isinstance(result, dict | list | tuple):
        for part in result.values() if isinstance(result, dict) else result:
            _collate(part)
    elif isinstance(result, np.ndarray | torch.Tensor):
        array = np.asarray(result)
        has_channels_last = array.ndim == 3 and array.shape[2] <= 13 and array.shape[0] > 13
        (array.transpose(2, 0, 1) if has_channels_last else array).copy()


def function_cost(meter: Meter, function: Callable, samples: Sequence) -> float:
    return meter.called(lambda sample: _collate(function(sample)), samples)


def _for_torchvision(sample: dict, as_pillow: bool) -> dict:
    canvas, wrapped = sample["image"].shape[:2], {}
    for key, value in sample.items():
        if key in _PICTURES and as_pillow:
            wrapped[key] = Image.fromarray(value)
        elif key in (*_PICTURES, "height"):
            planes = torch.from_numpy(np.atleast_3d(value)).permute(2, 0, 1)
            wrapped[key] = tv_tensors.Image(planes)
        elif key in _MASKS:
            wrapped[key] = tv_tensors.Mask(value)
        elif key in ("box", "boxes"):
            corners = value.astype(np.float32)
            wrapped[key] = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=canvas)
        elif key in ("landmarks", "box_landmarks"):
            wrapped[key] = tv_tensors.KeyPoints(value.astype(np.float32), canvas_size=canvas)
        elif key == "box_labels":
            wrapped["labels"] = torch.from_numpy(value)
    return wrapped


def torchvision_cost(meter: Meter, chain: list, samples: Sequence[dict], as_pillow: bool) -> float:
    transform = v2.Compose([*chain, v2.ToImage()] if as_pillow else chain)
    return function_cost(
        meter, transform, [_for_torchvision(x, as_pillow) for x in samples[:_SAMPLES]]
    )


def _for_albumentations(sample: dict) -> dict:
    targets = {key: sample[key] for key in (*_PICTURES, *_MASKS, "height") if key in sample}
    if "box_masks" in targets:
        targets["masks"] = targets.pop("box_masks")
    for key in sample.keys() & {"box", "boxes"}:
        targets["bboxes"] = np.pad(sample[key].reshape(-1, 4), ((0, 0), (0, 1)))
    for key in sample.keys() & {"landmarks", "box_landmarks"}:
        targets["keypoints"] = sample[key].reshape(-1, 2)
    return targets


def albumentations_cost(meter: Meter, chain: list, samples: Sequence[dict]) -> float:
    calls = [_for_albumentations(sample) for sample in samples[:_SAMPLES]]
    further = dict.fromkeys((*_PICTURES[1:], "height"), "image") | {
        "parts": "mask",
        "depth": "mask",
    }
    transform = albumentations.Compose(
        chain,
        albumentations.BboxParams("pascal_voc") if "bboxes" in calls[0] else None,
        albumentations.KeypointParams("xy") if "keypoints" in calls[0] else None,
        further,
        seed=0,
    )
    return function_cost(meter, lambda targets: transform(**targets), calls)


def as_step(function: Callable[[np.ndarray], np.ndarray]) -> albumentations.Lambda:
    """Return an Albumentations step that calls this on each image."""
    return albumentations.Lambda(image=lambda image, **_: function(image))
