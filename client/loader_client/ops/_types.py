"""The forms in which ops take their arguments, and the one form in which they keep each."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Literal, Protocol, TypeAlias


class Array(Protocol):
    """A numpy array, a numpy scalar or a tensor."""

    def tolist(self) -> object: ...


Numbers: TypeAlias = Sequence[float] | Array
OneOrMoreNumbers: TypeAlias = float | Numbers
OneOrMoreIntegers: TypeAlias = int | Sequence[int] | Array
Interval: TypeAlias = tuple[float, float]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]

Interpolation: TypeAlias = Literal["bilinear", "bicubic", "lanczos", "nearest"]
# The Enum is torchvision's InterpolationMode, and the int is Pillow's number for a filter.
InterpolationLike: TypeAlias = Interpolation | Literal["nearest-exact"] | Enum | int

Colour: TypeAlias = int | tuple[int, ...]
Fill: TypeAlias = Colour | dict[str, float | tuple[float, ...]] | None
FillLike: TypeAlias = OneOrMoreNumbers | Mapping[str, OneOrMoreNumbers] | None

Json: TypeAlias = int | float | str | list["Json"] | dict[str, "Json"] | None
JsonLike: TypeAlias = float | str | Array | Sequence["JsonLike"] | Mapping[str, "JsonLike"] | None
