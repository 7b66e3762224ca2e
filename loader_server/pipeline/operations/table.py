"""The table of ops: all that the server knows of each, in one line."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_client import ops
from loader_client.protocol.fields import Field
from loader_server.pipeline.operations import colour, custom, geometry, labels, patches
from loader_server.pipeline.planner import Planner


class Stage(enum.Flag):
    """What an op changes. The stages run in this order, wherever their ops are written."""

    CHOICE = 0
    GEOMETRY = enum.auto()
    COLOUR = enum.auto()
    FLOATS = enum.auto()
    LABELS = enum.auto()


@dataclass(frozen=True)
class Operation:
    """The first argument of `plan` and `output` is an op of this line's class.

    Attributes:
        plan: Adds the op to a plan, for the samples that are active.
        needs: The field that the data must have.
        output: From that field to the one that the op serves, in its place or beside it.
        is_once: It stands once in a chain, and applies to every sample.
        can_rotate: It may turn or shear the frame.
        is_mirror: It swaps left and right landmarks, and commutes with local ops.
        is_local: Its result depends on where the pixels lie, so no other geometry may follow.
        is_mix: It blends a batch's samples, and their classes.
        per_channel: Its arguments that may have a value for each channel.
    """

    plan: Callable[[Any, Planner, np.ndarray], None]
    stage: Stage
    needs: str = ""
    output: Callable[[Any, Field], Field] | None = None
    is_once: bool = False
    can_rotate: bool = False
    is_mirror: bool = False
    is_local: bool = False
    is_mix: bool = False
    per_channel: tuple[str, ...] = ()


def follow(chain: Sequence[ops.Op], plan: Planner, active: np.ndarray) -> None:
    for op in chain:
        OPERATIONS[type(op)].plan(op, plan, active)


def _random_apply(op: ops.RandomApply, plan: Planner, active: np.ndarray) -> None:
    follow(op.transforms, plan, active & (plan.uniform(1)[0] < op.p))


def _random_choice(op: ops.RandomChoice, plan: Planner, active: np.ndarray) -> None:
    ends = np.cumsum(op.p or [1.0] * len(op.transforms))
    choices = np.searchsorted(ends, plan.uniform(1)[0] * ends[-1], side="right")
    for number, chain in enumerate(op.transforms):
        follow(chain, plan, active & (choices == number))


_GEOMETRY, _COLOUR, _FLOATS, _LABELS = Stage.GEOMETRY, Stage.COLOUR, Stage.FLOATS, Stage.LABELS
# `Views` has no line: each of its views is a chain of its own.
OPERATIONS: dict[type[ops.Op], Operation] = {
    ops.Resize: Operation(geometry.resize, _GEOMETRY),
    ops.RandomResize: Operation(geometry.random_resize, _GEOMETRY),
    ops.CenterCrop: Operation(geometry.center_crop, _GEOMETRY),
    ops.RandomCrop: Operation(geometry.random_crop, _GEOMETRY),
    ops.RandomResizedCrop: Operation(geometry.random_resized_crop, _GEOMETRY),
    ops.Pad: Operation(geometry.pad, _GEOMETRY),
    ops.Letterbox: Operation(geometry.letterbox, _GEOMETRY),
    ops.RandomAffine: Operation(geometry.random_affine, _GEOMETRY, can_rotate=True),
    ops.RandomRotation: Operation(geometry.random_rotation, _GEOMETRY, can_rotate=True),
    ops.RandomHorizontalFlip: Operation(geometry.flip_across, _GEOMETRY, is_mirror=True),
    ops.RandomVerticalFlip: Operation(geometry.flip_down, _GEOMETRY, is_mirror=True),
    ops.CropToLandmarks: Operation(geometry.crop_to_landmarks, _GEOMETRY, "landmarks"),
    ops.CropToBox: Operation(geometry.crop_to_box, _GEOMETRY, "box"),
    ops.RandAugment: Operation(colour.rand_augment, _GEOMETRY | _COLOUR, can_rotate=True),
    ops.TrivialAugmentWide: Operation(colour.trivial_augment, _GEOMETRY | _COLOUR, can_rotate=True),
    ops.ColorJitter: Operation(colour.color_jitter, _COLOUR),
    ops.Grayscale: Operation(colour.grayscale, _COLOUR),
    ops.RandomGrayscale: Operation(colour.random_grayscale, _COLOUR),
    ops.ToBGR: Operation(colour.to_bgr, _COLOUR, is_once=True),
    ops.GaussianBlur: Operation(colour.gaussian_blur, _COLOUR, is_local=True),
    ops.Custom: Operation(custom.custom, _COLOUR),
    ops.Normalize: Operation(patches.normalize, _FLOATS, is_once=True, per_channel=("mean", "std")),
    ops.RandomErasing: Operation(
        patches.random_erasing, _FLOATS, is_local=True, per_channel=("value",)
    ),
    ops.MixUp: Operation(patches.mix_up, _FLOATS, "label", is_mix=True),
    ops.CutMix: Operation(patches.cut_mix, _FLOATS, "label", is_mix=True, is_local=True),
    ops.NormalizeLandmarks: Operation(
        labels.normalize_landmarks, _LABELS, "landmarks", is_once=True
    ),
    ops.Heatmaps: Operation(
        labels.heatmaps, _LABELS, "landmarks", labels.heatmaps_field, is_once=True
    ),
    ops.OneHotMask: Operation(
        labels.one_hot_mask, _LABELS, "mask", labels.one_hot_field, is_once=True
    ),
    ops.RandomApply: Operation(_random_apply, Stage.CHOICE),
    ops.RandomChoice: Operation(_random_choice, Stage.CHOICE),
}
