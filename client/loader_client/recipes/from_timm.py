"""Convert the transforms that timm's `create_transform` makes."""

import math
import sys
from collections.abc import Sequence

from loader_client import ops
from loader_client.ops import Op, converted
from loader_client.recipes.conversion import ImageState, NotNative, Theirs


def to_ops(item: Theirs, image: ImageState) -> list[Op]:
    """Return the ops for one transform, and update `image`."""
    match type(item).__name__:
        case "RandomResizedCropAndInterpolation":
            if (interpolation := _one_filter(item.interpolation)) is None:
                return [converted.TimmCrop(item.size, item.scale, item.ratio)]
            return [ops.RandomResizedCrop(item.size, item.scale, item.ratio, interpolation)]
        case "ResizeKeepRatio" if not (item.random_scale_prob or item.random_aspect_prob):
            return [converted.TimmResize(item.size, item.longest, item.interpolation)]
        case "CenterCropOrPad" if item.padding_mode == "constant" and not image.floats:
            return [converted.TimmCenterCrop(item.size, item.fill)]
        case "MaybeToTensor":
            if image.form == "pil":
                image.form, image.floats, image.white = "tensor", True, 1.0
            return []
        case "MaybePILToTensor":
            image.form = "tensor"
            return []
        case "RandAugment":
            choices = [[change] for change in item.ops]
            return [_policy(choices, item.num_layers, item.choice_weights)]
        case "AutoAugment":
            return [_policy(item.policy, 1, None)]
        case "RandomErasing" if image.normalized or image.white == 1:
            return [_erasing(item)]
    raise NotNative("there is no op for it")


def _one_filter(given: Theirs) -> Theirs:
    """Return the filter, or None for timm's random choice of bilinear and bicubic."""
    if not isinstance(given, list | tuple):
        return given
    if sorted(ops.Resize(1, choice).interpolation for choice in given) != ["bicubic", "bilinear"]:
        raise NotNative("its choice of filters is not timm's own")
    return None


def _settings(change: Theirs) -> dict[str, Theirs]:
    """Return all of an `AugmentOp` but its name, probability and magnitude."""
    if type(change).__name__ != "AugmentOp" or type(change).__module__ != "timm.data.auto_augment":
        raise NotNative(f"it holds a {type(change).__name__}")
    module = sys.modules[type(change).__module__]
    functions = (change.aug_fn, module.NAME_TO_OP), (change.level_fn, module.LEVEL_TO_ARG)
    is_stock = all(
        used is table.get(change.name) and getattr(used, "func", used).__module__.startswith("timm")
        for used, table in functions
        if used is not None
    )
    if change.name not in converted.CHANGES or not is_stock:
        raise NotNative(f"there is no op for its {change.name}")
    return {
        "spread": "uniform" if change.magnitude_std == math.inf else max(change.magnitude_std, 0),
        "ceiling": change.magnitude_max or 10,
        "shift_pixels": change.hparams.get("translate_const", 0),
        "shift_share": change.hparams.get("translate_pct", 0.45),
        "interpolation": _one_filter(change.kwargs["resample"]),
        "fill": change.kwargs["fillcolor"],
    }


def _policy(choices: Sequence[Theirs], draws: int, weights: Theirs) -> Op:
    first, *others = (_settings(change) for choice in choices for change in choice)
    if any(settings != first for settings in others):
        raise NotNative("its changes have different settings")
    if not isinstance(first["fill"], list | tuple):
        raise NotNative("its fill is no RGB colour")
    rows = [[(change.name, change.prob, change.magnitude) for change in row] for row in choices]
    return converted.TimmPolicy(rows, draws, weights=weights, **first)


def _erasing(item: Theirs) -> Op:
    if not 1 <= item.min_count <= item.max_count <= 8:
        raise NotNative("there is an op for it only with 1 to 8 rectangles")
    kind: Theirs = converted.TimmFlatErasing if item.rand_color else ops.RandomErasing
    ratio = [math.exp(bound) for bound in item.log_aspect_ratio]

    def rectangles(count: int, p: float = 1) -> list[Op]:
        scale = item.min_area / count, item.max_area / count
        return [kind(p, scale, ratio, "random" if item.rand_color or item.per_pixel else 0)] * count

    if item.max_count == 1:
        return rectangles(1, item.probability)[0]
    counts = range(item.min_count, item.max_count + 1)
    return ops.RandomApply(ops.RandomChoice([*map(rectangles, counts)]), item.probability)
