"""The ops that only the conversion of a recipe makes. The server knows these too."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import (
    FillLike,
    FilterLike,
    FilterOrNone,
    FloatsOrNone,
    Loose,
    PairLike,
    SizeLike,
)
from loader_client.ops._base import Effect, Op, Stage, argument
from loader_client.ops._nesting import chains
from loader_client.ops._values import RandomErasing
from loader_client.protocol.errors import printable

# What a step is called with: the image alone, the image and then its target, tv_tensors,
# Albumentations' keywords, or the sample. A nested step is a container of torchvision's. In place
# of a callable it has a list of chains, which run in a random order.
Convention: TypeAlias = Literal["image", "each_image", "tv_tensors", "keywords", "sample", "nested"]
Form: TypeAlias = Literal["pil", "tensor", "tv_image"]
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


class PythonStep(Op, effect=Effect(Stage.PYTHON)):
    """A callable's place in a chain. The callables travel apart, in the order of `flatten`.

    `is_stock` says that it is one of torchvision's or timm's own, which swap no landmarks.
    """

    name: str = argument(printable, 80)
    convention: Convention = argument(must.one_of, *get_args(Convention))
    moves_pixels: bool = argument(must.flag)
    is_stock: bool = argument(must.flag)

    def calling(self, function: object) -> "PythonStep":
        vars(self)["function"] = function
        return self


class HandOver(Op, effect=Effect(Stage.PYTHON)):
    """The end of a chain's native start. The steps after it get the image in this form."""

    form: Form = argument(must.one_of, *get_args(Form))
    as_floats: bool = argument(must.flag)


class TakeBack(Op, effect=Effect(Stage.PYTHON)):
    """The user's transforms after the last Python step, in two `ways`: as ops, and as written.

    The ops run for an image that is 8-bit RGB or, if they `take_floats`, a tensor of floats.
    """

    branch_argument = "ways"
    ways: tuple[tuple[Op, ...], ...] = argument(chains, 2, 2)
    take_floats: bool = argument(must.flag)


class TimmCrop(Op, effect=Effect(Stage.GEOMETRY)):
    """A `RandomResizedCrop` that is bilinear for half of the samples and bicubic for the others."""

    interpolation = "random"
    size: SizeLike = argument(must.size)
    scale: PairLike = argument(must.interval, 0, 100)
    ratio: PairLike = argument(must.interval, 1e-3, 1e3)


class TimmResize(Op, effect=Effect(Stage.GEOMETRY)):
    """Keep the shape, and scale to cover `size` or, with `longest` at 1, to fit it."""

    size: SizeLike = argument(must.size)
    longest: float = argument(must.fraction)
    interpolation: FilterLike = argument(must.interpolation)


class TimmCenterCrop(Op, effect=Effect(Stage.GEOMETRY)):
    """A `CenterCrop` with a fill."""

    size: SizeLike = argument(must.size)
    fill: FillLike = argument(must.fill)


class TimmFlatErasing(RandomErasing):
    """A `RandomErasing` whose noise is one colour for the whole rectangle."""


class Change(NamedTuple):
    name: str
    p: float
    magnitude: float


def _choices(value: object) -> tuple[tuple[Change, ...], ...]:
    def change(name: object, p: object, magnitude: object) -> Change:
        return Change(must.one_of(name, *CHANGES), must.fraction(p), must.number(magnitude))

    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MOST_CHOICES:
        raise ValueError(f"must be 1 to {_MOST_CHOICES} lists")
    try:
        choices = tuple(tuple(change(*entry) for entry in row) for row in value)
    except TypeError:
        raise ValueError("must hold a name, a probability and a magnitude for each") from None
    if len(set(map(len, choices))) > 1 or len(choices[0]) > _MOST_IN_A_ROW:
        raise ValueError(f"must be lists of one length, up to {_MOST_IN_A_ROW}")
    return choices


class TimmPolicy(Op, effect=Effect(Stage.GEOMETRY | Stage.COLOUR, can_rotate=True, warps=True)):
    """timm's RandAugment or AutoAugment: `draws` of the `choices`, each some changes in a row.

    With `weights`, no choice is drawn twice. A magnitude gets normal noise of `spread`, or with
    "uniform" is drawn from 0 up, and is cut at `ceiling`. At 10, shifts are `shift_pixels`, or
    `shift_share` of the side. Without `interpolation`, each warp is bilinear or bicubic.
    """

    choices: Loose[Sequence[object], tuple[tuple[Change, ...], ...]] = argument(_choices)
    draws: int = argument(must.integer, 0, _MOST_IN_A_ROW)
    spread: float | Literal["uniform"] = argument(must.word_or, "uniform", must.number, 0, 1e3)
    ceiling: float = argument(must.number, 0, 100)
    shift_pixels: float = argument(must.number)
    shift_share: float = argument(must.number)
    fill: FillLike = argument(must.fill)
    interpolation: FilterOrNone = argument(must.interpolation, default=None)
    weights: FloatsOrNone = argument(must.several, must.number, 0, default=None)

    def _validate(self) -> None:
        if self.weights is not None:
            self._convert("weights", must.floats, 0, 1e6, len(self.choices))
            self._convert("draws", must.integer, 0, sum(map(bool, self.weights)))
