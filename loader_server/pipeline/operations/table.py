"""The table of ops: which function changes the plan for each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loader_client import ops
from loader_server.pipeline.operations import colour, custom, geometry, patches
from loader_server.pipeline.plan import Plan


def follow(chain: Sequence[ops.Op], plan: Plan, active: np.ndarray) -> None:
    for op in chain:
        _PLANNERS[type(op)](op, plan, active)


def _random_apply(op: ops.RandomApply, plan: Plan, active: np.ndarray) -> None:
    follow(op.transforms, plan, active & (plan.uniform(1)[0] < op.p))


def _random_choice(op: ops.RandomChoice, plan: Plan, active: np.ndarray) -> None:
    ends = np.cumsum(op.p or [1.0] * len(op.transforms))
    choices = np.searchsorted(ends, plan.uniform(1)[0] * ends[-1], side="right")
    for number, chain in enumerate(op.transforms):
        follow(chain, plan, active & (choices == number))


def _normalize(op: ops.Normalize, plan: Plan, active: np.ndarray) -> None:
    plan.normalized = True


def _label_op(op: ops.Op, plan: Plan, active: np.ndarray) -> None:
    """These run last, wherever they are written: see `labels.finish`."""


_PLANNERS: dict[type, Callable[[Any, Plan, np.ndarray], None]] = {
    ops.Resize: geometry.resize,
    ops.RandomResize: geometry.random_resize,
    ops.CenterCrop: geometry.center_crop,
    ops.RandomCrop: geometry.random_crop,
    ops.RandomResizedCrop: geometry.random_resized_crop,
    ops.Pad: geometry.pad,
    ops.Letterbox: geometry.letterbox,
    ops.RandomAffine: geometry.random_affine,
    ops.RandomRotation: geometry.random_rotation,
    ops.RandomHorizontalFlip: geometry.flip_across,
    ops.RandomVerticalFlip: geometry.flip_down,
    ops.CropToLandmarks: geometry.crop_to_landmarks,
    ops.CropToBox: geometry.crop_to_box,
    ops.ColorJitter: colour.color_jitter,
    ops.Grayscale: colour.grayscale,
    ops.RandomGrayscale: colour.random_grayscale,
    ops.ToBGR: colour.to_bgr,
    ops.GaussianBlur: colour.gaussian_blur,
    ops.RandAugment: colour.rand_augment,
    ops.TrivialAugmentWide: colour.trivial_augment,
    ops.RandomErasing: patches.random_erasing,
    ops.MixUp: patches.mix_up,
    ops.CutMix: patches.cut_mix,
    ops.Custom: custom.custom,
    ops.RandomApply: _random_apply,
    ops.RandomChoice: _random_choice,
    ops.Normalize: _normalize,
    ops.NormalizeLandmarks: _label_op,
    ops.Heatmaps: _label_op,
    ops.OneHotMask: _label_op,
}
