"""torchvision's transforms, v1 or v2, as ops.

torchvision is never imported here: its transforms keep their arguments as attributes. A transform
becomes the op of the same name, unless `_SPECIAL_CASES` says otherwise.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from loader_client.ops import Normalize, Op
from loader_client.ops._base import BY_NAME
from loader_client.protocol.errors import LoaderError

# A transform, or an attribute of one. Their types differ between torchvision's versions.
_Theirs: TypeAlias = Any


@dataclasses.dataclass
class Conversion:
    """One walk along a chain. `convert` is the walk itself, for transforms that hold others.

    The rest says what torchvision's pixels would be so far. `white` is their greatest value.
    """

    convert: Callable[[object, "Conversion"], tuple[Op, ...]]
    floats: bool = False
    white: float = 255.0
    normalized: bool = False


class _Unscaled(Op):
    """Stands for ToDtype(scale=False) until the chain shows whether a Normalize follows."""


def to_ops(item: object, conversion: Conversion) -> tuple[Op, ...] | None:
    """None if this is no transform of torchvision's, or one that we have no op for."""
    kind = type(item)
    if not kind.__module__.startswith("torchvision.transforms"):
        return None
    if kind.__name__ in _SPECIAL_CASES:
        return _SPECIAL_CASES[kind.__name__](item, conversion)
    return _same_name(item, conversion) if kind.__name__ in BY_NAME else None


def keep_range(chain: tuple[Op, ...]) -> tuple[Op, ...]:
    """Finish a whole chain: floats that torchvision would not scale must run to 255 here too."""
    rest = tuple(item for item in chain if not isinstance(item, _Unscaled))
    if len(rest) == len(chain) or any(isinstance(item, Normalize) for item in rest):
        return rest
    return (*rest, Normalize(0, 1, scale=255))


def _same_name(item: object, conversion: Conversion, **overrides: object) -> tuple[Op, ...]:
    target = BY_NAME[type(item).__name__]
    parameters = inspect.signature(target).parameters
    given = {name: getattr(item, name) for name in parameters if hasattr(item, name)} | overrides
    mode = given.get("interpolation")
    # Where our default is None, torchvision's is nearest, which cannot be told from no choice.
    if getattr(mode, "value", mode) == "nearest" and parameters["interpolation"].default is None:
        given["interpolation"] = None
    if given.get("antialias", False) is None:
        given["antialias"] = True
    if "fill" in given:
        given["fill"] = _fill(given["fill"], conversion)
    return (target(**given),)


def _fill(fill: object, conversion: Conversion) -> object:
    if not isinstance(fill, Mapping):
        return _grey_levels(fill, conversion)
    return {
        key: value if key == "mask" else _grey_levels(value, conversion)
        for key, value in _by_key(fill).items()
        if value is not None
    }


def _grey_levels(colour: _Theirs, conversion: Conversion) -> object:
    if colour is None or conversion.white == 255:
        return colour
    if isinstance(colour, list | tuple):
        return [round(level * 255) for level in colour]
    return round(colour * 255)


def _by_key(by_type: Mapping[object, object]) -> dict[str, object]:
    """torchvision's `{tv_tensors.Mask: 255, "others": 0}`, by our batch keys."""
    named = {getattr(kind, "__name__", kind): value for kind, value in by_type.items()}
    others = named.get("others")
    return {
        "image": named.get("Image", named.get("Tensor", others)),
        "mask": named.get("Mask", others),
    }


def _implied(item: object, conversion: Conversion) -> tuple[Op, ...]:
    """The server does what these transforms do anyway."""
    return ()


def _to_floats(item: object, conversion: Conversion) -> tuple[Op, ...]:
    dtype: object = getattr(item, "dtype", "torch.float32")
    if isinstance(dtype, Mapping):
        dtype = _by_key(dtype)["image"]
    if dtype is None or str(dtype) == "torch.uint8":
        return ()
    if str(dtype) != "torch.float32":
        raise LoaderError(
            f"{type(item).__name__}: convert to torch.float32 here, and pass dtype={dtype} to "
            "ZmqDataset."
        )
    if conversion.floats:
        return ()
    conversion.floats = True
    if getattr(item, "scale", True):
        conversion.white = 1.0
        return ()
    return (_Unscaled(),)


def _compose(item: _Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return conversion.convert(list(item.transforms), conversion)


def _random_apply(item: _Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _same_name(item, conversion, transforms=_compose(item, conversion))


def _random_choice(item: _Theirs, conversion: Conversion) -> tuple[Op, ...]:
    choices = [conversion.convert(each, conversion) for each in item.transforms]
    return _same_name(item, conversion, transforms=choices)


def _random_crop(item: _Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if ".v2." not in type(item).__module__ or not item.padding:
        return _same_name(item, conversion)
    left, right, top, bottom = item.padding  # v2 keeps the sides in another order than it takes.
    return _same_name(item, conversion, padding=(left, top, right, bottom))


def _normalize(item: object, conversion: Conversion) -> tuple[Op, ...]:
    conversion.normalized = True
    return _same_name(item, conversion, scale=conversion.white if conversion.floats else 1.0)


def _random_erasing(item: _Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if item.value is None or isinstance(item.value, str):
        return _same_name(item, conversion, value="random")
    values = item.value if isinstance(item.value, list | tuple) else [item.value]
    if not conversion.normalized:
        values = [level / conversion.white for level in values]
    return _same_name(item, conversion, value=values)


def _mix(item: _Theirs, conversion: Conversion) -> tuple[Op, ...]:
    getter = item._labels_getter.__name__
    is_default = "default_heuristic" in getter
    return _same_name(item, conversion, labels_getter="default" if is_default else getter)


_SPECIAL_CASES: dict[str, Callable[[object, Conversion], tuple[Op, ...]]] = {
    "Identity": _implied,
    "PILToTensor": _implied,
    "RGB": _implied,
    "ToImage": _implied,
    "ToPILImage": _implied,
    "ToPureTensor": _implied,
    "ConvertImageDtype": _to_floats,
    "ToDtype": _to_floats,
    "ToTensor": _to_floats,
    "Compose": _compose,
    "RandomApply": _random_apply,
    "RandomChoice": _random_choice,
    "RandomCrop": _random_crop,
    "Normalize": _normalize,
    "RandomErasing": _random_erasing,
    "CutMix": _mix,
    "MixUp": _mix,
}
