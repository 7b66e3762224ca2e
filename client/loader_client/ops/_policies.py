"""Ops that choose among changes of colour and of geometry."""

from enum import Enum
from typing import Literal, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import Fill, FillLike, Interpolation, InterpolationLike

Policy: TypeAlias = Literal["imagenet", "cifar10", "svhn"]


@op
class RandAugment(Op):
    """`num_ops` random changes of one strength. Its geometry moves the labels too.

    Args:
        num_ops: How many changes each sample gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are, from none to full.
        interpolation: "bilinear", "bicubic" or "nearest". None follows the other ops, or else is
            bilinear.
        fill: The grey level or RGB of what lies outside the image, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`. None follows the other ops, or else is 0.
    """

    _effect = Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True)
    num_ops: int
    magnitude: int
    num_magnitude_bins: int
    interpolation: Interpolation | None
    fill: Fill

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationLike | None = None,
        fill: FillLike = None,
    ) -> None:
        self._set("num_magnitude_bins", num_magnitude_bins, must.integer, 2, 1000)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)
        self._set("num_ops", num_ops, must.integer, 0, 16)
        self._set("magnitude", magnitude, must.integer, 0, self.num_magnitude_bins - 1)


@op
class TrivialAugmentWide(Op):
    """One random change of a random strength. Its geometry moves the labels too.

    Args:
        num_magnitude_bins: How many strengths there are, from none to full.
        interpolation: "bilinear", "bicubic" or "nearest". None follows the other ops, or else is
            bilinear.
        fill: The grey level or RGB of what lies outside the image, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`. None follows the other ops, or else is 0.
    """

    _effect = Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True)
    num_magnitude_bins: int
    interpolation: Interpolation | None
    fill: Fill

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: InterpolationLike | None = None,
        fill: FillLike = None,
    ) -> None:
        self._set("num_magnitude_bins", num_magnitude_bins, must.integer, 2, 1000)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)


@op
class AutoAugment(Op):
    """A random pair of changes from a learned policy, in order. Its geometry moves the labels too.

    Args:
        policy: "imagenet", "cifar10" or "svhn", or torchvision's `AutoAugmentPolicy`.
        interpolation: "nearest", "bilinear" or "bicubic", for this op alone.
        fill: The grey level or RGB of what lies outside the frame, from 0 to 255. A dict gives each
            key its own: `{"image": 0, "mask": 255}`. None is 0.
    """

    _effect = Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True, warps=True)
    policy: Policy
    interpolation: Interpolation
    fill: Fill

    def __init__(
        self,
        policy: Policy | Enum = "imagenet",
        interpolation: InterpolationLike = "nearest",
        fill: FillLike = None,
    ) -> None:
        self._set("policy", getattr(policy, "value", policy), must.one_of, *get_args(Policy))
        self._set("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)
