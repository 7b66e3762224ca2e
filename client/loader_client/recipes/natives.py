"""Find the ops that give exactly what a library's transform gives, or say why there are none."""

import copy
import dataclasses
import re
import sys
from collections.abc import Sequence

from loader_client import ops
from loader_client.ops import Op, contract
from loader_client.ops._base import Quirk, Stage, with_quirk
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.steps import derives, parts_of
from loader_client.recipes import callables, conversion, from_timm, from_torchvision
from loader_client.recipes.conversion import ImageState, NotNative, Theirs, is_plain, library_of

_TO_TENSORS = ("ToTensor", "PILToTensor", "ToImage", "ImageClassification")
_MODULES = ("torchvision.transforms", "timm.data")
# The first and the last version whose transforms we have read.
_KNOWN = {"torchvision": ((0, 18), (0, 29)), "timm": ((1, 0), (1, 0))}


def first_state(items: Sequence[object]) -> ImageState:
    """Return what a recipe is given: a PIL image, unless it could work only on a tensor."""
    parts = [part for item in items for part in parts_of(item, lambda x: derives(x, "torchvision"))]
    if any(is_plain(part, "torchvision", *_TO_TENSORS) for part in parts):
        return ImageState(is_surely_pil=True)
    for part in parts:
        if is_plain(part, "torchvision", "ToDtype", "ConvertImageDtype", "Normalize"):
            return ImageState("tv_image")
        if library_of(part) != "torchvision" or type(part).__name__ in ("Lambda", "ToPILImage"):
            break  # It may be what converts the image.
    return ImageState()


def to_ops(item: Theirs, image: ImageState) -> list[Op]:
    """Return the ops for one transform and update `image`, or raise NotNative."""
    if isinstance(item, ops.Python):
        raise NotNative("it is wrapped in Python")
    if callables.is_all_ops(item):
        made = [item]
    elif isinstance(item, Op):
        branches = [_branch(branch, image) for branch in item.branches()]
        made = [dataclasses.replace(item, **{str(item.branch_argument): branches})]
    else:
        made = _converted(item, image)
    for op in made:
        if isinstance(op, ops.Grayscale):
            image.channels = op.num_output_channels
        elif isinstance(op, ops.Normalize):
            image.normalized = op
    return made


def _branch(transforms: object, image: ImageState) -> list[Op]:
    chain, after = [], copy.copy(image)
    for item in conversion.flattened(transforms):
        try:
            chain += to_ops(item, after)
        except NotNative as why:
            raise NotNative(f"it holds {callables.name_of(item)}, and {why}") from None
    if after != image:
        raise NotNative("it changes the image's type by chance")
    return chain


def _converted(item: Theirs, image: ImageState) -> list[Op]:
    kind, library, before = type(item), library_of(item), copy.copy(image)
    if not kind.__module__.startswith(_MODULES):
        base = next((base for base in kind.__mro__ if base.__module__.startswith(_MODULES)), None)
        if base and base.__name__ != "Transform":
            raise NotNative(f"it is a subclass of {base.__name__}")
        raise NotNative("there is no op for it")
    if conversion.is_altered(item):
        raise NotNative("it has a hook or a method of its own")
    version, (first, last) = str(sys.modules[library].__version__), _KNOWN[library]
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        raise NotNative(f"{library} {version} is not a version that we know")
    try:
        if kind.__name__ in ("RandomApply", "RandomChoice"):
            held = item.transforms if kind.__name__ == "RandomChoice" else [item.transforms]
            branches = [_branch(branch, image) for branch in held]
            return [from_torchvision.namesake(item, image, transforms=branches)]
        made = (from_timm if library == "timm" else from_torchvision).to_ops(item, image)
        return [with_quirk(op, _quirk_of(op, before, ".v2." in kind.__module__)) for op in made]
    except LoaderError as error:
        if kind.__name__ in ("MixUp", "CutMix"):  # They cannot run on one sample.
            raise
        raise NotNative(f"no op takes its arguments. {error}".rstrip(".")) from None
    except (AttributeError, KeyError) as error:
        raise NotNative(f"it is not made as we know it: {printable(repr(error))}") from None


def _quirk_of(op: Op, image: ImageState, is_v2: bool) -> Quirk:
    """Return how the library departs from the op, or raise NotNative if no quirk covers that."""
    effect, is_tensor = op.effect, image.form != "pil"
    if image.normalized and contract.fills_frame(op):
        raise NotNative("its fill is a float, as it follows Normalize")
    if image.floats and effect.stage == Stage.GEOMETRY | Stage.COLOUR:
        raise NotNative("it gives other values on floats")
    if image.floats and image.white != 1 and effect.stage & Stage.COLOUR:
        raise NotNative("it takes 1 for white, and these floats run to 255")
    if image.channels == 1 and is_tensor and op == ops.Grayscale(3) and not is_v2:
        raise NotNative("it leaves a tensor of one channel as it is")
    is_levels = is_tensor and not (image.floats or image.normalized)
    if is_levels and isinstance(op, ops.RandomErasing) and contract.erases_floats(op, False):
        raise NotNative("its value is no grey level")
    quirk: Quirk = ""
    if effect.can_rotate:
        quirk = _quirk_of_warp(op, is_tensor)
    elif interpolation := getattr(op, "interpolation", None):
        if interpolation == "nearest":
            raise NotNative("its nearest pixel is not always ours")
        if interpolation != "bilinear" and (image.floats or not getattr(op, "antialias", True)):
            raise NotNative(f"its {interpolation} filter differs from ours on such tensors")
        quirk = "corner_masks" if is_v2 else ""
    elif isinstance(op, ops.ColorJitter | ops.RandomPhotometricDistort):
        quirk = "floats" if image.floats else "cut_grey" if is_tensor else "whole_hues"
    elif isinstance(op, ops.Grayscale | ops.RandomGrayscale) and is_tensor:
        quirk = "" if image.floats or image.channels == 1 else "cut_grey"
    # An op has one quirk. The next two can replace "own_nearest", as a rotation takes any for it.
    fill = vars(op)["fill"] if contract.fills_frame(op) else None
    if fill and image.floats and image.white == 1:
        return "floats"
    is_unscaled = is_tensor and image.white != 1 and not image.normalized
    return "unscaled" if is_unscaled and _names_a_level(op, fill) else quirk


def _names_a_level(op: Op, fill: Theirs) -> bool:
    """Return whether an argument of the op is a pixel's value other than 0."""
    if isinstance(op, ops.RandomErasing):
        return op.value == "random" or any(op.value)
    colour = fill.get("image") if isinstance(fill, dict) else fill
    return isinstance(op, ops.RandomSolarize) or colour not in (None, 0, (0, 0, 0))


def _quirk_of_warp(op: Theirs, is_tensor: bool) -> Quirk:
    expands = getattr(op, "expand", False)
    if expands and op.center:
        raise NotNative("there is no op for expand with a center")
    if op.interpolation == "lanczos" or (is_tensor and op.interpolation == "bicubic"):
        raise NotNative(f"the library has no {op.interpolation} filter for this image")
    if op.interpolation == "nearest":
        # Pillow transposes an image that may expand.
        if _falls_between_pixels(op, is_transposed=expands and not is_tensor):
            raise NotNative("its points fall between pixels, where its nearest is not ours")
        return "own_nearest"
    if is_tensor and op.fill is not None:
        raise NotNative("it blends the edge of a tensor with its fill in a way of its own")
    return "soft_edges" if is_tensor else ""


def _falls_between_pixels(op: Op, is_transposed: bool) -> bool:
    """Return whether it is a fixed map along the axes, where rounding errors choose the pixels."""
    if not isinstance(op, ops.RandomAffine | ops.RandomRotation):
        return False
    scale, shear = vars(op).get("scale") or (1, 1), vars(op).get("shear") or (0,) * 4
    if op.degrees[0] % 90 or any(a != b for a, b in (op.degrees, scale, shear[:2], shear[2:])):
        return False
    return bool((op.degrees[0] % 180 and not is_transposed) or scale[0] != 1 or any(shear))
