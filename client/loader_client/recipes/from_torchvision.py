"""torchvision's transforms, v1 or v2, as ops.

A transform becomes the op of the same name, unless `_SPECIAL_CASES` says otherwise.
"""

import copy
import inspect
from collections.abc import Callable, Mapping

from loader_client import ops
from loader_client.ops import Normalize, Op
from loader_client.ops._base import BY_NAME, with_quirk
from loader_client.recipes.conversion import Conversion, NotNative, Theirs

# The library and the class of an image in each form.
_TYPES = {"pil": "PIL.Image", "tensor": "torch.Tensor", "tv_image": "torchvision.Image"}


class _Unscaled(Op):
    """Stands for ToDtype(scale=False) until the chain shows whether a Normalize follows."""


def to_ops(item: object, conversion: Conversion) -> tuple[Op, ...]:
    name = type(item).__name__
    if name not in _SPECIAL_CASES and name not in BY_NAME:
        raise NotNative("there is no op for it")
    return _SPECIAL_CASES.get(name, _same_name)(item, conversion)


def keep_range(chain: tuple[Op, ...]) -> tuple[Op, ...]:
    """Finish a whole chain: floats that torchvision would not scale must run to 255 here too."""
    rest = tuple(item for item in chain if not isinstance(item, _Unscaled))
    if len(rest) == len(chain) or any(isinstance(item, Normalize) for item in rest):
        return rest
    return (*rest, with_quirk(Normalize(0, 1, scale=255), "unscaled"))


def _same_name(item: object, conversion: Conversion, **overrides: object) -> tuple[Op, ...]:
    """Every argument of their class must be one of our op's, and be found as an attribute."""
    target, names = BY_NAME[type(item).__name__], inspect.signature(type(item)).parameters
    if unknown := names.keys() - inspect.signature(target).parameters.keys():
        raise NotNative(f"its op has no argument {min(unknown)}")
    given = {name: getattr(item, name) for name in names.keys() - overrides.keys()} | overrides
    if "antialias" in given:  # Pillow always filters.
        given["antialias"] = conversion.form == "pil" or bool(given["antialias"])
    if "fill" in given:
        given["fill"] = _fill(getattr(item, "_fill", given["fill"]), conversion)
    return (target(**given),)


def _fill(fill: object, conversion: Conversion) -> object:
    types = [_TYPES[conversion.form]]
    if conversion.form == "pil" and not conversion.is_surely_pil:  # The fill's keys tell, then.
        types.append(_TYPES["tv_image"])
    image, mask = _by_type(fill, *types), _by_type(fill, "torchvision.Mask")
    if image is not None and conversion.white != 255:
        is_colour = isinstance(image, list | tuple)
        image = [round(level * 255) for level in image] if is_colour else round(image * 255)
    if isinstance(mask, list | tuple):  # A colour is no class.
        mask = mask[0] if len(mask) == 1 else None
    if image == mask or mask is None and isinstance(image, list | tuple):
        return image
    by_key = {"image": image, "mask": int(mask) if isinstance(mask, float) else mask}
    return {key: value for key, value in by_key.items() if value is not None}


def _by_type(value: object, *names: str) -> Theirs:
    """Return what v2 takes from `{tv_tensors.Mask: 255, "others": 0}` for the first such type."""
    if not isinstance(value, Mapping):
        return value
    types = (kind for kind in value if isinstance(kind, type))
    named = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}": value[kind] for kind in types}
    return next((named[name] for name in names if name in named), value.get("others"))


def _implied(item: object, conversion: Conversion) -> tuple[Op, ...]:
    """The server does what these transforms do anyway."""
    return ()


def _to_rgb(item: object, conversion: Conversion) -> tuple[Op, ...]:
    return (ops.Grayscale(3),) if conversion.channels == 1 else ()


def to_tensor(item: object, conversion: Conversion) -> tuple[Op, ...]:
    conversion.form = "tv_image" if type(item).__name__ == "ToImage" else "tensor"
    return ()


def _to_pure(item: object, conversion: Conversion) -> tuple[Op, ...]:
    return () if conversion.form == "pil" else to_tensor(item, conversion)


def _to_pil(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if (
        conversion.normalized
        or conversion.floats
        and conversion.white != 1
        or item.mode not in (None, "RGB")
    ):
        raise NotNative("it would not give the same pixels back")
    conversion.form, conversion.floats, conversion.white = "pil", False, 255.0
    return ()


def to_floats(item: object, conversion: Conversion) -> tuple[Op, ...]:
    if hasattr(item, "dtype") and conversion.form == "pil" and conversion.is_surely_pil:
        return ()  # v2 passes a PIL image through.
    dtype: object = getattr(item, "dtype", "torch.float32")
    dtype = _by_type(dtype, _TYPES["tv_image" if conversion.form == "pil" else conversion.form])
    if dtype is None or str(dtype) == "torch.uint8":
        if dtype is not None and conversion.white == 1 and getattr(item, "scale", True):
            conversion.floats, conversion.white = False, 255.0
        return ()
    if str(dtype) != "torch.float32":
        raise NotNative(f"only ZmqDataset's dtype={dtype} converts to that type natively")
    conversion.form = "tensor" if conversion.form == "pil" else conversion.form
    if conversion.floats:
        return ()
    conversion.floats = True
    if getattr(item, "scale", True):
        conversion.white = 1.0
        return ()
    return (_Unscaled(),)


def _preset(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    """What `weights.transforms()` gives for a classifier."""
    antialias = conversion.form == "pil" or bool(item.antialias)
    resize = ops.Resize(item.resize_size, item.interpolation, antialias=antialias)
    to_floats(None, conversion)
    conversion.normalized = Normalize(item.mean, item.std, scale=conversion.white)
    return resize, ops.CenterCrop(item.crop_size), conversion.normalized


def _solarize(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _same_name(item, conversion, threshold=item.threshold * 255 / conversion.white)


def _on_levels(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if conversion.floats:
        raise NotNative("it gives other values on floats")
    return _same_name(item, conversion)


def _auto_augment(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    fresh = vars(type(item)(item.policy))
    if any(vars(item).get(name) != fresh.get(name) for name in ("policies", "_policies")):
        raise NotNative("its policy was changed")
    return _same_name(item, conversion)


def _branch(transforms: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    chain = conversion.convert(transforms, after := copy.copy(conversion))
    if after != conversion:
        raise NotNative("it changes the image's type by chance")
    return chain


def _random_apply(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _same_name(item, conversion, transforms=_branch(item.transforms, conversion))


def _random_choice(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    choices = [_branch(each, conversion) for each in item.transforms]
    return _same_name(item, conversion, transforms=choices)


def _random_crop(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if ".v2." not in type(item).__module__ or not item.padding:
        return _same_name(item, conversion)
    left, right, top, bottom = item.padding  # v2 keeps the sides in another order than it takes.
    return _same_name(item, conversion, padding=(left, top, right, bottom))


def _iou_crop(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _same_name(item, conversion, sampler_options=item.options)


def _box_format(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    made = ops.ConvertBoundingBoxFormat(item.format)
    before, conversion.box_format = conversion.box_format, made.format
    return () if made.format == before else (made,)


def _normalize(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    scale = conversion.white if conversion.floats else 1.0
    conversion.normalized = Normalize(item.mean, item.std, item.inplace, scale=scale)
    return (with_quirk(conversion.normalized, "unscaled" if scale != 1 else ""),)


def _random_erasing(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    if item.value is None or isinstance(item.value, str):
        return _same_name(item, conversion, value="random")
    values = item.value if isinstance(item.value, list | tuple) else [item.value]
    if not conversion.normalized:
        values = [level / conversion.white for level in values]
    return _same_name(item, conversion, value=values)


def _sanitize(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    return _same_name(item, conversion, labels_getter="default")


def _mix(item: Theirs, conversion: Conversion) -> tuple[Op, ...]:
    getter = item._labels_getter.__name__
    is_default = "default_heuristic" in getter
    return _same_name(item, conversion, labels_getter="default" if is_default else getter)


_SPECIAL_CASES: dict[str, Callable[[object, Conversion], tuple[Op, ...]]] = {
    "Identity": _implied,
    "ClampBoundingBoxes": _implied,
    "ConvertBoundingBoxFormat": _box_format,
    "SanitizeBoundingBoxes": _sanitize,
    "RandomIoUCrop": _iou_crop,
    "PILToTensor": to_tensor,
    "RGB": _to_rgb,
    "ToImage": to_tensor,
    "ToPILImage": _to_pil,
    "ToPureTensor": _to_pure,
    "ConvertImageDtype": to_floats,
    "ToDtype": to_floats,
    "ToTensor": to_floats,
    "ImageClassification": _preset,
    "RandomSolarize": _solarize,
    "RandomPosterize": _on_levels,
    "AutoAugment": _auto_augment,
    "RandomApply": _random_apply,
    "RandomChoice": _random_choice,
    "RandomCrop": _random_crop,
    "Normalize": _normalize,
    "RandomErasing": _random_erasing,
    "CutMix": _mix,
    "MixUp": _mix,
}
