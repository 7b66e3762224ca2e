"""A user's callable as a Python step: its name, what it is called with, and what it may do."""

import functools
from collections.abc import Iterator

from loader_client import ops
from loader_client.ops import Op, _rules
from loader_client.ops._effects import Stage
from loader_client.ops._python import Convention, PythonStep
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOXES
from loader_client.protocol.steps import OP_MARK
from loader_client.recipes import natives
from loader_client.recipes.conversion import Conversion, NotNative, Theirs, library_of

# torchvision's transforms that have no op, and leave each pixel in its place.
_IN_PLACE = ("GaussianNoise", "JPEG", "RandomChannelPermutation", "RandomPhotometricDistort")
_CONVERTING = ("ToDtype", "ConvertImageDtype", "ToPILImage")


def _unwrapped(item: Theirs) -> Theirs:
    while isinstance(item, ops.Python | functools.partial):
        item = item.function if isinstance(item, ops.Python) else item.func
    return item


def name_of(item: object) -> str:
    item = _unwrapped(item)
    name = getattr(item, "__name__", None)
    return name if isinstance(name, str) else type(item).__name__


def _derives(item: object, module: str, *names: str) -> bool:
    return any(
        kind.__module__.startswith(module) and kind.__name__ in names for kind in type(item).__mro__
    )


def _parts(item: Theirs) -> Iterator[object]:
    """It, and all that it holds if it is a library's container."""
    yield item
    is_container = library_of(item) in ("torchvision", "albumentations")
    for each in getattr(item, "transforms", ()) if is_container else ():
        yield from _parts(each)


def _is_v2(item: object) -> bool:
    """A `Lambda` would call its function on the labels too."""
    module = "torchvision.transforms.v2"
    return _derives(item, module, "Transform") and not _derives(item, module, "Lambda")


def _moves_nothing(part: object) -> bool:
    """For a part of an Albumentations transform."""
    kinds = "BaseCompose", "ToTensorV2"
    is_stock = library_of(part) == "albumentations" and _derives(part, "albumentations", *kinds)
    return is_stock or _derives(part, "albumentations", "ImageOnlyTransform")


def _in_place(item: object) -> Convention | None:
    """How to call it, if it is known to move no pixel. A target gets no colour augmentation."""
    if natives.is_plain(item, "torchvision", *_IN_PLACE):
        return "image"
    if natives.is_plain(item, "torchvision", *_CONVERTING):
        return "each_image"
    try:
        flat = _rules.flatten(natives.to_ops(item, Conversion(natives.to_ops)))
    except NotNative:
        return None
    if _rules.has_stage(flat, Stage.GEOMETRY) or any(op._effect.needs == BOXES for op in flat):
        return None
    changes = [op for op in flat if op._effect.stage or op._branches()]
    is_for_both = all(isinstance(op, ops.Normalize | ops.Grayscale) for op in changes)
    return "each_image" if is_for_both else "image"


def _step(item: Theirs) -> PythonStep:
    function, may_move = item, True
    while isinstance(function, ops.Python):
        may_move &= function.moves_pixels
        function = function.function
    parts, convention = list(_parts(function)), _in_place(function)
    if held := next((part for part in parts if not callable(part)), None):
        raise LoaderError(
            f"{name_of(item)} runs in Python, and so cannot hold our {type(held).__name__}, which "
            "is data. Move that out, or use torchvision's own."
        )
    if getattr(_unwrapped(function), OP_MARK, False) is True:
        convention = "sample"
    elif _derives(function, "albumentations", "BaseCompose", "BasicTransform"):
        convention, may_move = "keywords", may_move and not all(map(_moves_nothing, parts))
    elif convention is not None:
        may_move = False
    else:
        convention = "tv_tensors" if may_move and all(map(_is_v2, parts)) else "image"
    is_stock = all(
        library_of(part) in ("torchvision", "albumentations") and name_of(part) != "Lambda"
        for part in parts
    )
    return PythonStep(name_of(item), convention, may_move, is_stock).calling(function)


def as_written(transform: object) -> tuple[Op, ...]:
    """Each of the user's transforms as a step. A choice becomes ours, so that each of its branches
    is called in its own way.
    """
    chain: list[Op] = []
    item: Theirs
    for item in natives.flattened(transform):
        if isinstance(item, Op) and not isinstance(item, ops.Python):
            chain.append(item)
        elif natives.is_plain(item, "torchvision", "RandomApply"):
            chain.append(ops.RandomApply(as_written(item.transforms), item.p))
        elif natives.is_plain(item, "torchvision", "RandomChoice"):
            chain.append(ops.RandomChoice([as_written(each) for each in item.transforms], item.p))
        elif natives.is_plain(item, "torchvision", "SanitizeBoundingBoxes"):
            chain.append(ops.SanitizeBoundingBoxes(item.min_size, getattr(item, "min_area", 1)))
        else:
            chain.append(_step(item))
    return tuple(chain)
