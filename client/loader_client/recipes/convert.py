"""Turn what users pass as `transform` into ops: our own, or torchvision's, v1 or v2.

torchvision is never imported here: its transforms keep their arguments as attributes.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from loader_client.ops._base import BY_NAME, Op
from loader_client.protocol.errors import LoaderError, printable

# The server does what these do anyway.
_IMPLIED = {"ToTensor", "ToImage", "PILToTensor", "ToPILImage", "ToPureTensor", "RGB", "Identity"}
_TURNS = {"RandomAffine", "RandomRotation", "RandAugment", "TrivialAugmentWide"}


def as_ops(transform: Any) -> tuple[Op, ...]:
    """A flat chain of ops from None, an op, a list, or a torchvision transform."""
    return _convert(transform, _Pixels())


@dataclasses.dataclass
class _Pixels:
    """What torchvision's pixels would be at this place in the chain."""

    floats: bool = False
    top: float = 255.0
    normalized: bool = False


def _convert(item: Any, pixels: _Pixels) -> tuple[Op, ...]:
    if item is None:
        return ()
    if isinstance(item, Op):
        return (item,)
    kind = type(item)
    name = kind.__name__
    if isinstance(item, list | tuple) or name in ("Sequential", "ModuleList"):
        return _keep_range([op for each in item for op in _convert(each, pixels)])
    if isinstance(item, type):
        raise LoaderError(f"{item.__name__} is a class. Write {item.__name__}(...) to make the op.")
    if kind.__module__.startswith("torchvision.transforms"):
        if name == "Compose":
            return _convert(list(item.transforms), pixels)
        if name in ("ToTensor", "ToDtype", "ConvertImageDtype"):
            return _to_floats(item, name, pixels)
        if name in _IMPLIED:
            return ()
        if name in BY_NAME:
            return (_same_name(item, name, pixels),)
    label = printable(getattr(item, "__name__", name))
    raise LoaderError(
        f"There is no op for the transform {label}. Put it in a plugin: write a function with "
        "@loader_server.op, start the server with --plugin FILE, and use ops.Custom(name). "
        "See docs/plugins.md."
    )


def _to_floats(item: Any, name: str, pixels: _Pixels) -> tuple[Op, ...]:
    dtype = getattr(item, "dtype", "torch.float32")
    if isinstance(dtype, Mapping):
        dtype = _by_key(dtype).get("image")
    if dtype is None or str(dtype) == "torch.uint8":
        return ()
    if str(dtype) != "torch.float32":
        raise LoaderError(
            f"{name}: convert to torch.float32 here, and pass dtype={dtype} to ZmqDataset."
        )
    if pixels.floats:
        return ()
    pixels.floats = True
    if getattr(item, "scale", True):
        pixels.top = 1.0
        return ()
    return (_UNSCALED,)


class _Unscaled(Op):
    """Stands for ToDtype(scale=False) until the chain shows whether a Normalize follows."""


_UNSCALED = _Unscaled()


def _keep_range(chain: list[Op]) -> tuple[Op, ...]:
    if _UNSCALED not in chain:
        return tuple(chain)
    rest = [item for item in chain if item is not _UNSCALED]
    normalize: Any = BY_NAME["Normalize"]
    if not any(isinstance(item, normalize) for item in rest):
        rest.append(normalize(0, 1, scale=255))
    return tuple(rest)


def _same_name(item: Any, name: str, pixels: _Pixels) -> Op:
    target: Any = BY_NAME[name]
    given = {
        field.name: getattr(item, field.name)
        for field in dataclasses.fields(target)
        if hasattr(item, field.name)
    }
    v2 = ".v2." in type(item).__module__
    if name == "RandomApply":
        given["transforms"] = _convert(list(item.transforms), pixels)
    elif name == "RandomChoice":
        given["transforms"] = [_convert(each, pixels) for each in item.transforms]
    elif name == "Normalize":
        given["scale"] = pixels.top if pixels.floats else 1.0
        pixels.normalized = True
    elif name == "RandomErasing":
        given["value"] = _erased(item.value, pixels)
    elif name in ("MixUp", "CutMix"):
        getter = item._labels_getter.__name__
        given["labels_getter"] = "default" if "default_heuristic" in getter else getter
    elif name == "RandomCrop" and v2 and item.padding:
        left, right, top, bottom = item.padding
        given["padding"] = (left, top, right, bottom)
    mode = given.get("interpolation")
    # "nearest" is these transforms' default, so it cannot be told from no choice at all.
    if name in _TURNS and getattr(mode, "value", mode) == "nearest":
        given["interpolation"] = None
    if given.get("antialias", False) is None:
        given["antialias"] = True
    if "fill" in given:
        given["fill"] = _fill(given["fill"], pixels)
    return target(**given)


def _erased(value: Any, pixels: _Pixels) -> Any:
    if value is None or isinstance(value, str):
        return "random"
    values = value if isinstance(value, list | tuple) else [value]
    return values if pixels.normalized else [level / pixels.top for level in values]


def _fill(fill: Any, pixels: _Pixels) -> Any:
    def levels(colour: Any) -> Any:
        if colour is None or pixels.top == 255:
            return colour
        if isinstance(colour, list | tuple):
            return [round(level * 255) for level in colour]
        return round(colour * 255)

    if isinstance(fill, Mapping):
        keyed = {key: value for key, value in _by_key(fill).items() if value is not None}
        return {key: value if key == "mask" else levels(value) for key, value in keyed.items()}
    return levels(fill)


def _by_key(by_type: Mapping[Any, Any]) -> dict[str, Any]:
    """torchvision's `{tv_tensors.Mask: 255, "others": 0}`, by our batch keys."""
    named = {getattr(kind, "__name__", kind): value for kind, value in by_type.items()}
    others = named.get("others")
    return {
        "image": named.get("Image", named.get("Tensor", others)),
        "mask": named.get("Mask", others),
    }
