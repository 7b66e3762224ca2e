"""Make a Python step of a user's callable: its name, what it is called with, and what it may do."""

import functools
import inspect
from collections.abc import Iterator

from loader_client import ops
from loader_client.ops import Op, contract
from loader_client.ops._nesting import Unconverted
from loader_client.ops.converted import Convention, PythonStep
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.steps import OP_MARK, derives, parts_of
from loader_client.recipes.conversion import Theirs, flattened, is_altered, is_plain, library_of

# The transforms of torchvision and timm that leave each pixel in its place. A target gets the
# conversions, and not the augmentations.
_AUGMENTING = {"ColorJitter", "GaussianBlur", "GaussianNoise", "JPEG", "RandomAdjustSharpness"}
_AUGMENTING |= {"RandomAutocontrast", "RandomChannelPermutation", "RandomEqualize", "RandomErasing"}
_AUGMENTING |= {"RandomGrayscale", "RandomInvert", "RandomPhotometricDistort", "RandomPosterize"}
_AUGMENTING |= {"RandomSolarize"}
_CONVERTING = {"ClampBoundingBoxes", "ConvertImageDtype", "Grayscale", "Identity", "Normalize"}
_CONVERTING |= {"MaybePILToTensor", "MaybeToTensor", "PILToTensor", "RGB", "ToDtype", "ToImage"}
_CONVERTING |= {"ToPILImage", "ToPureTensor", "ToTensor"}
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
_LABEL_TYPES = {"Mask", "BoundingBoxes", "KeyPoints"}
_V2 = "torchvision.transforms.v2"


def is_all_ops(item: object) -> bool:
    """Return whether it is one of our ops, and holds no transform of the user's."""
    parts = contract.flatten([item]) if isinstance(item, Op) else []
    return bool(parts) and not any(isinstance(part, Unconverted | ops.Python) for part in parts)


def _unwrapped(item: Theirs) -> Theirs:
    while isinstance(item, ops.Python | functools.partial):
        item = item.function if isinstance(item, ops.Python) else item.func
    return item


def name_of(item: object) -> str:
    item = _unwrapped(item)
    name = getattr(item, "__name__", None)
    return name if isinstance(name, str) else type(item).__name__


def stock_name(item: object) -> str | None:
    """Return the name of the class of torchvision or timm that it acts as, if there is one.

    A subclass counts if it only chooses the arguments.
    """
    if is_altered(item):
        return None
    for kind in type(item).__mro__:
        if kind.__module__.startswith(("torchvision.", "timm.")):
            return kind.__name__ if kind.__name__ not in ("Lambda", "Transform") else None
        defined = {name for name in vars(kind) if not name.startswith("__") or name == "__call__"}
        if defined - {"get_params"}:  # torchvision sets that one on each subclass.
            break
    return None


def _is_container(item: object) -> bool:
    return stock_name(item) in _CONTAINERS or derives(item, "albumentations", "BaseCompose")


def leaves_of(item: Theirs) -> Iterator[Theirs]:
    """Yield the transforms within all wrappers and choices, ours or torchvision's, in order."""
    item = _unwrapped(item)
    if stock_name(item) in _CONTAINERS:
        item = list(item.transforms)
    elif isinstance(item, Op) and item.branches():
        item = list(flattened(item.branches()))
    if isinstance(item, list) or is_plain(item, "torch", "Sequential"):
        for part in item:
            yield from leaves_of(part)
    else:
        yield item


def _takes_labels(item: Theirs) -> bool:
    """Return whether it is a v2 transform that can be called with the labels too."""
    if derives(item, _V2, "Lambda"):  # Unless it names types, it would treat labels as images.
        return any(kind.__name__ in _LABEL_TYPES for kind in item.types)
    if not derives(item, _V2, "Transform"):
        return False
    taken = inspect.signature(item.forward).parameters.values()
    return len(taken) > 1 or any(argument.kind is argument.VAR_POSITIONAL for argument in taken)


def _moves_nothing(part: object) -> bool:
    """Return whether this part of an Albumentations transform leaves each pixel in its place."""
    kinds = "BaseCompose", "ToTensorV2"
    is_stock = library_of(part) == "albumentations" and derives(part, "albumentations", *kinds)
    return is_stock or derives(part, "albumentations", "ImageOnlyTransform")


def _in_place(item: Theirs) -> Convention | None:
    """Return how to call a library's transform that is known to move no pixel."""
    name = stock_name(item) if library_of(item) in ("torchvision", "timm") else None
    if name == "ConvertBoundingBoxFormat" and str(item.format).upper().split(".")[-1] == "XYXY":
        return "image"
    return "each_image" if name in _CONVERTING else "image" if name in _AUGMENTING else None


def _step(item: Theirs) -> PythonStep:
    function, may_move = item, True
    while isinstance(function, ops.Python):
        may_move &= function.moves_pixels
        function = function.function
    parts, stock = list(parts_of(function, _is_container)), stock_name(function)
    if held := next((part for part in parts if not callable(part)), None):
        raise LoaderError(
            f"{name_of(item)} runs in Python, and so cannot hold our {type(held).__name__}, which "
            "is data. Move that out, or use torchvision's own."
        )
    convention: Convention = "image"
    leaves = (part for part in parts if stock_name(part) not in _CONTAINERS)
    if getattr(_unwrapped(function), OP_MARK, False) is True:
        convention = "sample"
    elif derives(function, "albumentations", "BaseCompose", "BasicTransform"):
        convention, may_move = "keywords", may_move and not all(map(_moves_nothing, parts))
    elif stock in _CONTAINERS and (may_move or all(map(_in_place, leaves))):
        if stock == "RandomOrder":
            ways = function.transforms
        else:
            ways = [function.transforms if stock == "Compose" else function]
        convention, function = "nested", [as_written(way) for way in ways]
    elif in_place := _in_place(function):
        convention, may_move = in_place, False
    elif _takes_labels(function) and (may_move or stock is None):
        convention = "tv_tensors"
    return PythonStep(name_of(item), convention, may_move, stock is not None).calling(function)


def as_written(transform: object) -> tuple[Op, ...]:
    """Return a step for each of the user's transforms.

    A choice becomes ours, so that each of its branches is called in its own way.
    """
    chain: list[Op] = []
    for item in flattened(transform):
        stock = stock_name(item)
        if is_all_ops(item):
            chain.append(item)
        elif stock == "RandomApply" or isinstance(item, ops.RandomApply):
            chain.append(ops.RandomApply(as_written(item.transforms), item.p))
        elif stock == "RandomChoice" or isinstance(item, ops.RandomChoice):
            chain.append(ops.RandomChoice([as_written(way) for way in item.transforms], item.p))
        elif stock_name(inner := _unwrapped(item)) == "SanitizeBoundingBoxes":
            chain.append(ops.SanitizeBoundingBoxes(inner.min_size, getattr(inner, "min_area", 1)))
        else:
            chain.append(_step(item))
    return tuple(chain)
