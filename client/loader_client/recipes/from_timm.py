"""The transforms of timm's `create_transform`, as ops."""

import math
import sys
from collections.abc import Callable, Sequence

from loader_client import ops
from loader_client.ops import Op, _timm
from loader_client.recipes import from_torchvision
from loader_client.recipes.conversion import Conversion, NotNative, Theirs


def to_ops(item: object, conversion: Conversion) -> tuple[Op, ...]:
    if (convert := _BY_NAME.get(type(item).__name__)) is None:
        raise NotNative("there is no op for it")
    return convert(item, conversion)


def _one_filter(given: Theirs) -> Theirs:
    """None stands for timm's random choice of bilinear and bicubic."""
    if not isinstance(given, list | tuple):
        return given
    if sorted(ops.Resize(1, each).interpolation for each in given) != ["bicubic", "bilinear"]:
        raise NotNative("its choice of filters is not timm's own")
    return None


def _crop(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if (interpolation := _one_filter(item.interpolation)) is None:
        return (_timm.TimmCrop(item.size, item.scale, item.ratio),)
    return (ops.RandomResizedCrop(item.size, item.scale, item.ratio, interpolation),)


def _resize(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if item.random_scale_prob or item.random_aspect_prob or not _one_filter(item.interpolation):
        raise NotNative("there is an op only for its fixed form")
    return (_timm.TimmResize(item.size, item.longest, item.interpolation),)


def _center_crop(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if item.padding_mode != "constant" or conversion.floats:
        raise NotNative("there is an op only for its constant fill, on 8-bit images")
    return (_timm.TimmCenterCrop(item.size, item.fill),)


def _maybe_to_floats(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if conversion.form != "pil":
        return ()
    return from_torchvision.to_floats(item, conversion)


def _settings(change: Theirs) -> dict[str, Theirs]:
    """All of an `AugmentOp` but its name, probability and magnitude."""
    module = sys.modules.get(type(change).__module__)
    if type(change).__name__ != "AugmentOp" or type(change).__module__ != "timm.data.auto_augment":
        raise NotNative(f"it holds a {type(change).__name__}")
    functions = vars(module)["NAME_TO_OP"], vars(module)["LEVEL_TO_ARG"]
    is_own = all(
        used is table.get(change.name) and getattr(used, "func", used).__module__.startswith("timm")
        for used, table in zip((change.aug_fn, change.level_fn), functions, strict=True)
        if used is not None
    )
    if change.name not in _timm.CHANGES or not is_own:
        raise NotNative(f"there is no op for its {change.name}")
    return {
        "spread": "uniform" if change.magnitude_std == math.inf else max(change.magnitude_std, 0),
        "ceiling": change.magnitude_max or 10,
        "shift_pixels": change.hparams.get("translate_const", 0),
        "shift_share": change.hparams.get("translate_pct", 0.45),
        "interpolation": _one_filter(change.kwargs["resample"]),
        "fill": change.kwargs["fillcolor"],
    }


def _policy(choices: Sequence[Theirs], draws: int, weights: Theirs) -> tuple[Op, ...]:
    first, *others = (_settings(change) for choice in choices for change in choice)
    if any(each != first for each in others):
        raise NotNative("its changes have different settings")
    if not isinstance(first["fill"], list | tuple):
        raise NotNative("its fill is no RGB colour")
    changes = [[(each.name, each.prob, each.magnitude) for each in choice] for choice in choices]
    return (_timm.TimmPolicy(changes, draws, weights, **first),)


def _rand_augment(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _policy([[each] for each in item.ops], item.num_layers, item.choice_weights)


def _auto_augment(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _policy(item.policy, 1, None)


def _erasing(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if not conversion.normalized and conversion.white != 1:
        raise NotNative("there is an op for it only on scaled floats")
    if not 1 <= item.min_count <= item.max_count <= 8:
        raise NotNative("there is an op for it only with 1 to 8 rectangles")
    kind: Theirs = _timm.TimmFlatErasing if item.rand_color else ops.RandomErasing
    ratio = [math.exp(each) for each in item.log_aspect_ratio]

    def rectangles(count: int, p: float = 1) -> list[Op]:
        scale = item.min_area / count, item.max_area / count
        return [kind(p, scale, ratio, "random" if item.rand_color or item.per_pixel else 0)] * count

    if item.max_count == 1:
        return tuple(rectangles(1, item.probability))
    counts = range(item.min_count, item.max_count + 1)
    return (ops.RandomApply(ops.RandomChoice([*map(rectangles, counts)]), item.probability),)


_BY_NAME: dict[str, Callable[[object, Conversion], tuple[Op, ...]]] = {
    "RandomResizedCropAndInterpolation": _crop,
    "ResizeKeepRatio": _resize,
    "CenterCropOrPad": _center_crop,
    "MaybeToTensor": _maybe_to_floats,
    "MaybePILToTensor": from_torchvision.to_tensor,
    "RandAugment": _rand_augment,
    "AutoAugment": _auto_augment,
    "RandomErasing": _erasing,
}
