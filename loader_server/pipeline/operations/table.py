"""The table of ops: how each is added to a plan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loader_client import ops
from loader_client.ops import converted
from loader_client.ops.contract import Stage
from loader_server.pipeline.operations import colour, custom, geometry, patches, policies
from loader_server.pipeline.planner import Planner


def follow(chain: Sequence[ops.Op], plan: Planner, active: np.ndarray) -> None:
    for op in chain:
        if op.effect.stage is not Stage.LABELS and not isinstance(op, converted.HandOver):
            OPERATIONS[type(op)](op, plan, active)


def follow_all(chain: Sequence[ops.Op], plan: Planner, on_sources: int = 0) -> None:
    """Follow a view's whole chain, whose first `on_sources` ops colour the stored pixels."""
    follow(chain[:on_sources], plan, plan.everyone)
    if plan.canvas_steps and isinstance(step := plan.canvas_steps[-1], colour.Adjust):
        plan.colour_sources(step.changes, step.amounts)
    follow(chain[on_sources:], plan, plan.everyone)
    plan.end_geometry()


def _random_apply(op: ops.RandomApply, plan: Planner, active: np.ndarray) -> None:
    follow(op.transforms, plan, active & (plan.uniform(1)[0] < op.p))


def _random_choice(op: ops.RandomChoice, plan: Planner, active: np.ndarray) -> None:
    ends = np.cumsum(op.p or [1.0] * len(op.transforms))
    choices = np.searchsorted(ends, plan.uniform(1)[0] * ends[-1], side="right")
    for number, chain in enumerate(op.transforms):
        follow(chain, plan, active & (choices == number))


# Each adds an op of its class to a plan, for the samples that are active. `Views` has no line, as
# each view is a chain of its own. `labels.finish` applies the label ops, and `pipeline.steps` runs
# what follows a `HandOver`.
OPERATIONS: dict[type[ops.Op], Callable[[Any, Planner, np.ndarray], None]] = {
    ops.Resize: geometry.resize,
    ops.RandomResize: geometry.random_resize,
    ops.CenterCrop: geometry.center_crop,
    ops.RandomCrop: geometry.random_crop,
    ops.RandomResizedCrop: geometry.resized_crop,
    ops.Pad: geometry.pad,
    ops.Letterbox: geometry.letterbox,
    ops.RandomAffine: geometry.random_affine,
    ops.RandomRotation: geometry.random_rotation,
    ops.RandomHorizontalFlip: geometry.flip,
    ops.RandomVerticalFlip: geometry.flip,
    ops.CropToLandmarks: geometry.crop_to_subject,
    ops.CropToBox: geometry.crop_to_subject,
    ops.AlignToLandmarks: geometry.align_to_landmarks,
    ops.Mosaic: geometry.mosaic,
    ops.RandomIoUCrop: geometry.iou_crop,
    ops.RandomZoomOut: geometry.zoom_out,
    ops.ScaleJitter: geometry.scale_jitter,
    ops.RandomShortestSize: geometry.shortest_size,
    ops.PadToBatch: geometry.pad_to_batch,
    ops.SanitizeBoundingBoxes: geometry.sanitize,
    ops.RandAugment: policies.rand_augment,
    ops.TrivialAugmentWide: policies.trivial_augment,
    ops.AutoAugment: policies.auto_augment,
    ops.ColorJitter: colour.color_jitter,
    ops.RandomPhotometricDistort: colour.photometric_distort,
    ops.RandomHSV: colour.random_hsv,
    ops.Grayscale: colour.grayscale,
    ops.ToBGR: colour.to_bgr,
    ops.GaussianBlur: colour.gaussian_blur,
    **dict.fromkeys(colour.SOMETIMES, colour.sometimes),
    ops.Custom: custom.custom,
    ops.Normalize: patches.normalize,
    ops.RandomErasing: patches.random_erasing,
    ops.MixUp: patches.mix,
    ops.CutMix: patches.mix,
    ops.RandomApply: _random_apply,
    ops.RandomChoice: _random_choice,
    converted.TimmCrop: geometry.resized_crop,
    converted.TimmResize: geometry.timm_resize,
    converted.TimmCenterCrop: geometry.center_crop,
    converted.TimmFlatErasing: patches.random_erasing,
    converted.TimmPolicy: policies.timm_policy,
}
