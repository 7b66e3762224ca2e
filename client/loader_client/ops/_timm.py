"""Ops for those of timm's transforms that differ from torchvision's."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, unexported
from loader_client.ops._colour import RandomErasing
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import Fill, Interpolation, InterpolationLike, Interval, Numbers

CHANGES = (
    *("AutoContrast", "Equalize", "Invert", "Rotate", "Desaturate", "SolarizeAdd"),
    *("ShearX", "ShearY", "TranslateX", "TranslateY", "TranslateXRel", "TranslateYRel"),
    "PosterizeOriginal",
    *(
        name + ending
        for name in ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
        for ending in ("", "Increasing")
    ),
)
_MOST_CHOICES, _MOST_IN_A_ROW = 256, 16


@unexported
class TimmCrop(Op):
    """`RandomResizedCrop`, bilinear for half of the samples and bicubic for the others."""

    _effect = Effect(Stage.GEOMETRY)
    interpolation = "random"
    size: tuple[int, int]
    scale: Interval
    ratio: Interval

    def __init__(self, size: Sequence[int], scale: Numbers, ratio: Numbers) -> None:
        self._set("size", size, must.size)
        self._set("scale", scale, must.interval, 0, 100)
        self._set("ratio", ratio, must.interval, 1e-3, 1e3)


@unexported
class TimmResize(Op):
    """Keep the shape, and scale to cover `size` or, with `longest` at 1, to fit it."""

    _effect = Effect(Stage.GEOMETRY)
    size: tuple[int, int]
    longest: float
    interpolation: Interpolation

    def __init__(
        self, size: Sequence[int], longest: float, interpolation: InterpolationLike
    ) -> None:
        self._set("size", size, must.size)
        self._set("longest", longest, must.number, 0, 1)
        self._set("interpolation", interpolation, must.interpolation)


@unexported
class TimmCenterCrop(Op):
    """`CenterCrop` with a fill."""

    _effect = Effect(Stage.GEOMETRY)
    size: tuple[int, int]
    fill: Fill

    def __init__(self, size: Sequence[int], fill: Numbers) -> None:
        self._set("size", size, must.size)
        self._set("fill", fill, must.fill)


@unexported
class TimmFlatErasing(RandomErasing):
    """Its noise is one colour for the whole rectangle."""


class Change(NamedTuple):
    name: str
    p: float
    magnitude: float


def _choices(value: object) -> tuple[tuple[Change, ...], ...]:
    def change(name: object, p: object, magnitude: object) -> Change:
        return Change(must.one_of(name, *CHANGES), must.number(p, 0, 1), must.number(magnitude))

    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MOST_CHOICES:
        raise ValueError(f"must be 1 to {_MOST_CHOICES} lists")
    try:
        choices = tuple(tuple(change(*each) for each in row) for row in value)
    except TypeError:
        raise ValueError("must hold a name, a probability and a magnitude for each") from None
    if len(set(map(len, choices))) > 1 or len(choices[0]) > _MOST_IN_A_ROW:
        raise ValueError(f"must be lists of one length, up to {_MOST_IN_A_ROW}")
    return choices


@unexported
class TimmPolicy(Op):
    """timm's RandAugment or AutoAugment: `draws` of the `choices`, each some changes in a row.

    With `weights`, no choice is drawn twice. A magnitude gets normal noise of `spread`, or with
    "uniform" is drawn from 0 up, and is cut at `ceiling`. At 10, shifts are `shift_pixels`, or
    `shift_share` of the side. Without `interpolation`, each warp is bilinear or bicubic.
    """

    _effect = Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True, warps=True)
    choices: tuple[tuple[Change, ...], ...]
    draws: int
    weights: tuple[float, ...] | None
    spread: float | Literal["uniform"]
    ceiling: float
    shift_pixels: float
    shift_share: float
    interpolation: Interpolation | None
    fill: Fill

    def __init__(
        self,
        choices: Sequence[Sequence[Sequence[object]]],
        draws: int,
        weights: Numbers | None,
        spread: float | Literal["uniform"],
        ceiling: float,
        shift_pixels: float,
        shift_share: float,
        interpolation: InterpolationLike | None,
        fill: Numbers,
    ) -> None:
        self._set("choices", choices, _choices)
        self._set_optional("weights", weights, must.floats, 0, 1e6, len(self.choices))
        most = _MOST_IN_A_ROW if self.weights is None else sum(map(bool, self.weights))
        self._set("draws", draws, must.integer, 0, min(most, _MOST_IN_A_ROW))
        if spread == "uniform":
            self._set("spread", spread, str)
        else:
            self._set("spread", spread, must.number, 0, 1e3)
        self._set("ceiling", ceiling, must.number, 0, 100)
        self._set("shift_pixels", shift_pixels, must.number)
        self._set("shift_share", shift_share, must.number)
        self._set_optional("interpolation", interpolation, must.interpolation)
        self._set("fill", fill, must.fill)
