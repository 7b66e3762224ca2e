"""The types of ops' arguments, and their checks.

A check returns the one form in which an op keeps the value. Its ValueError says what that must be.
"""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar, get_args

from loader_client.protocol import limits
from loader_client.protocol.integers import whole_number

_T = TypeVar("_T")
_Given = TypeVar("_Given")
_Kept = TypeVar("_Kept")


class Loose(Generic[_Given, _Kept]):
    """An annotation which tells type checkers that an op takes one type and keeps another."""

    def __set__(self, op: object, value: _Given) -> None:
        raise NotImplementedError

    def __get__(self, op: object, owner: type | None = None) -> _Kept:
        raise NotImplementedError


class SupportsToList(Protocol):
    """A numpy array, a numpy scalar or a tensor."""

    def tolist(self) -> object: ...


Numbers: TypeAlias = float | Sequence[float] | SupportsToList
Integers: TypeAlias = int | Sequence[int] | SupportsToList
Interval: TypeAlias = tuple[float, float]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]
Interpolation: TypeAlias = Literal["bilinear", "bicubic", "lanczos", "nearest"]
# The Enum is torchvision's InterpolationMode, and the int is Pillow's number for a filter.
_AnyFilter: TypeAlias = Interpolation | Literal["nearest-exact"] | Enum | int
Fill: TypeAlias = int | tuple[int, ...] | dict[str, float | tuple[float, ...]] | None
Json: TypeAlias = int | float | str | list["Json"] | dict[str, "Json"] | None
JsonLike: TypeAlias = Numbers | str | Sequence["JsonLike"] | Mapping[str, "JsonLike"] | None

SizeLike: TypeAlias = Loose[Integers, tuple[int, int]]
PairLike: TypeAlias = Loose[Numbers, Interval]
PairOrNone: TypeAlias = Loose[Numbers | None, Interval | None]
FloatsLike: TypeAlias = Loose[Numbers, tuple[float, ...]]
FloatsOrNone: TypeAlias = Loose[Numbers | None, tuple[float, ...] | None]
FilterLike: TypeAlias = Loose[_AnyFilter, Interpolation]
FilterOrNone: TypeAlias = Loose[_AnyFilter | None, Interpolation | None]
FillLike: TypeAlias = Loose[Numbers | Mapping[str, Numbers] | None, Fill]


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _items(value: object) -> list[object]:
    value = _plain(value)
    return list(value) if isinstance(value, list | tuple) else [value]


def number(value: object, low: float = -1e6, high: float = 1e6) -> float:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError("must be a number")
    if not low <= float(value) <= high:
        raise ValueError(f"must be from {low:g} to {high:g}")
    return float(value)


def fraction(value: object) -> float:
    return number(value, 0, 1)


def integer(value: object, low: int, high: int) -> int:
    whole = whole_number(_plain(value), low, high)
    if whole is None:
        raise ValueError(f"must be a whole number from {low} to {high}")
    return whole


def flag(value: object) -> bool:
    return one_of(value, True, False)


def one_of(value: object, *choices: _T) -> _T:
    """Return the choice that equals the value, or the value of an enum's member."""
    value = value.value if isinstance(value, Enum) else _plain(value)
    if value not in choices:
        raise ValueError(f"must be {' or '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def word_or(value: object, word: str, check: Callable[..., _T], *bounds: object) -> _T | str:
    return one_of(value, word) if isinstance(value, str) else check(value, *bounds)


def side(value: object) -> int:
    try:
        return integer(value, 1, limits.OUTPUT_SIDE)
    except ValueError as error:
        raise ValueError(f"{error} (the limit for an output side)") from None


def size(value: object) -> tuple[int, int]:
    """Return the height and the width."""
    items = _items(value)
    if len(items) not in (1, 2):
        raise ValueError("must be a side or (height, width)")
    return side(items[0]), side(items[-1])


def side_or_size(value: object) -> int | tuple[int, int] | None:
    if value is None:
        return None
    return size(value)[0] if len(_items(value)) == 1 else size(value)


def floats(value: object, low: float, high: float, *counts: int) -> tuple[float, ...]:
    items = _items(value)
    if len(items) not in counts:
        raise ValueError(f"must be {' or '.join(map(str, counts))} numbers")
    return tuple(number(item, low, high) for item in items)


def bands(value: object, low: float, high: float) -> tuple[float, ...]:
    if not 0 < len(items := _items(value)) <= limits.BANDS:
        raise ValueError(f"must be one number, or one for each of at most {limits.BANDS} bands")
    return tuple(number(item, low, high) for item in items)


def several(value: object, check: Callable[..., _T], *bounds: object) -> tuple[_T, ...]:
    items = list(value) if isinstance(value, range) else _items(value)
    if not 0 < len(items) <= limits.OUTPUT_SIDE:
        raise ValueError(f"must be 1 to {limits.OUTPUT_SIDE} numbers")
    return tuple(check(item, *bounds) for item in items)


def interval(value: object, low: float, high: float) -> Interval:
    first, last = floats(value, low, high, 2)
    if first > last:
        raise ValueError("must be (min, max), in that order")
    return first, last


def around(value: object, centre: float, low: float, high: float) -> Interval:
    """Return an interval. One number reaches that far to both sides of `centre`."""
    if len(_items(value)) == 1:
        reach = number(_items(value)[0], 0, high)
        return max(low, centre - reach), centre + reach
    return interval(value, low, high)


def points(value: object) -> tuple[tuple[float, ...], ...]:
    try:
        found = tuple(floats(item, -1e6, 1e6, 2) for item in _items(value))
    except ValueError:
        found = ()
    if len(set(found)) < 2:
        raise ValueError("must be two or more different (x, y)")
    return found


def shear(value: object) -> tuple[float, ...]:
    items = _items(value)
    if len(items) == 4:
        return interval(items[:2], -89, 89) + interval(items[2:], -89, 89)
    return (*around(value, 0, -89, 89), 0.0, 0.0)


def padding(value: object) -> tuple[int, ...]:
    """Return the widths on the left, at the top, on the right and at the bottom."""
    items = [integer(item, -limits.OUTPUT_SIDE, limits.OUTPUT_SIDE) for item in _items(value)]
    if len(items) not in (1, 2, 4):
        raise ValueError("must be 1, 2 or 4 whole numbers")
    return tuple(items * (4 // len(items)))


def interpolation(value: object) -> Interpolation:
    name = str(getattr(value, "value", value))
    of_pillow = {"0": "nearest", "1": "lanczos", "2": "bilinear", "3": "bicubic"}
    return one_of(of_pillow.get(name, name).removesuffix("-exact"), *get_args(Interpolation))


def fill(value: object) -> Fill:
    if value is None:
        return None
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("must have the batch's keys, such as 'image' and 'mask'")
        return {key: _field_fill(item) for key, item in value.items()}
    levels = floats(value, 0, 255, 1, 3)
    if any(level != int(level) for level in levels):
        raise ValueError("must be whole grey levels from 0 to 255")
    return int(levels[0]) if len(levels) == 1 else tuple(map(int, levels))


def _field_fill(value: object) -> float | tuple[float, ...]:
    """Return one key's fill. Only the server knows the field, so it checks the rest."""
    found = [int(item) if item % 1 == 0 else item for item in bands(value, -(2**31), 2**31 - 1)]
    return found[0] if len(found) == 1 else tuple(found)


def data(value: object, depth: int = 0) -> Json:
    """Return a plugin's parameter, which may be anything that JSON can hold."""
    value = _plain(value)
    if depth < 8 and isinstance(value, list | tuple):
        return [data(item, depth + 1) for item in value]
    if depth < 8 and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    if isinstance(value, str | None) or (isinstance(value, float) and not math.isnan(value)):
        return value
    raise ValueError("must hold only numbers, strings, lists and dicts")
