"""Convert torchvision's transforms, v1 or v2. Most become the op of the same name."""

import inspect
from collections.abc import Mapping

from loader_client import ops
from loader_client.ops import Op
from loader_client.ops._base import with_quirk
from loader_client.recipes.conversion import ImageState, NotNative, Theirs

# The library and the class of an image in each form.
_TYPES = {"pil": "PIL.Image", "tensor": "torch.Tensor", "tv_image": "torchvision.Image"}


def to_ops(item: Theirs, image: ImageState) -> list[Op]:
    """Return the ops for one transform, and update `image`. A change of its form needs no op."""
    match name := type(item).__name__:
        case "Identity" | "ClampBoundingBoxes":
            pass
        case "PILToTensor" | "ToImage":
            image.form = "tv_image" if name == "ToImage" else "tensor"
        case "ToPureTensor":
            image.form = "pil" if image.form == "pil" else "tensor"
        case "ToPILImage":
            is_unscaled = image.floats and image.white != 1
            if image.normalized or is_unscaled or item.mode not in (None, "RGB"):
                raise NotNative("it would not give the same pixels back")
            image.form, image.floats, image.white = "pil", False, 255.0
        case "ConvertImageDtype" | "ToDtype" | "ToTensor":
            to_floats(item, image)
        case "RGB":
            return [ops.Grayscale(3)] if image.channels == 1 else []
        case "ConvertBoundingBoxFormat":
            made = ops.ConvertBoundingBoxFormat(item.format)
            before, image.box_format = image.box_format, made.format
            return [] if made.format == before else [made]
        case "ImageClassification":  # This is what `weights.transforms()` gives for a classifier.
            antialias = image.form == "pil" or bool(item.antialias)
            resize = ops.Resize(item.resize_size, item.interpolation, antialias=antialias)
            to_floats(None, image)
            normalize = ops.Normalize(item.mean, item.std, scale=image.white)
            return [resize, ops.CenterCrop(item.crop_size), normalize]
        case "Normalize":
            scale = image.white if image.floats else 1.0
            normalize = ops.Normalize(item.mean, item.std, item.inplace, scale=scale)
            return [with_quirk(normalize, "unscaled" if scale != 1 else "")]
        case _:
            return [namesake(item, image, **_changed_arguments(item, image))]
    return []


def _changed_arguments(item: Theirs, image: ImageState) -> dict[str, object]:
    """Return the arguments that the transform keeps otherwise than our op takes them."""
    match type(item).__name__:
        case "RandomSolarize":
            return {"threshold": item.threshold * 255 / image.white}
        case "RandomPosterize" if image.floats:
            raise NotNative("it gives other values on floats")
        case "AutoAugment":
            fresh = vars(type(item)(item.policy))
            if any(vars(item).get(name) != fresh.get(name) for name in ("policies", "_policies")):
                raise NotNative("its policy was changed")
        case "RandomCrop" if ".v2." in type(item).__module__ and item.padding:
            left, right, top, bottom = item.padding
            return {"padding": (left, top, right, bottom)}
        case "RandomIoUCrop":
            return {"sampler_options": item.options}
        case "RandomErasing" if item.value is None or isinstance(item.value, str):
            return {"value": "random"}
        case "RandomErasing" if not image.normalized:
            values = item.value if isinstance(item.value, list | tuple) else [item.value]
            return {"value": [level / image.white for level in values]}
        case "SanitizeBoundingBoxes":
            return {"labels_getter": "default"}
        case "CutMix" | "MixUp":
            getter = item._labels_getter.__name__
            return {"labels_getter": "default" if "default_heuristic" in getter else getter}
    return {}


def namesake(item: object, image: ImageState, **changed: object) -> Op:
    """Return our op of this name. It must take every argument that the transform's class takes."""
    if (name := type(item).__name__) not in dir(ops):
        raise NotNative("there is no op for it")
    target, names = getattr(ops, name), inspect.signature(type(item)).parameters
    if unknown := names.keys() - inspect.signature(target).parameters.keys():
        raise NotNative(f"its op has no argument {min(unknown)}")
    given = {name: getattr(item, name) for name in names.keys() - changed.keys()} | changed
    if "antialias" in given:  # Pillow always filters.
        given["antialias"] = image.form == "pil" or bool(given["antialias"])
    if "fill" in given:
        given["fill"] = _fill(getattr(item, "_fill", given["fill"]), image)
    return target(**given)


def _fill(fill: object, image: ImageState) -> object:
    types = [_TYPES[image.form]]
    if image.form == "pil" and not image.is_surely_pil:  # The fill's keys tell the form, then.
        types.append(_TYPES["tv_image"])
    colour, mask = by_type(fill, *types), by_type(fill, "torchvision.Mask")
    if colour is not None and image.white != 255:
        is_rgb = isinstance(colour, list | tuple)
        colour = [round(level * 255) for level in colour] if is_rgb else round(colour * 255)
    if isinstance(mask, list | tuple):  # A colour is no class.
        mask = mask[0] if len(mask) == 1 else None
    if colour == mask or (mask is None and isinstance(colour, list | tuple)):
        return colour
    by_key = {"image": colour, "mask": int(mask) if isinstance(mask, float) else mask}
    return {key: value for key, value in by_key.items() if value is not None}


def by_type(value: object, *names: str) -> Theirs:
    """Return what v2 takes from `{tv_tensors.Mask: 255, "others": 0}` for the first such type."""
    if not isinstance(value, Mapping):
        return value
    types = (kind for kind in value if isinstance(kind, type))
    named = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}": value[kind] for kind in types}
    return next((named[name] for name in names if name in named), value.get("others"))


def to_floats(item: object, image: ImageState) -> None:
    """Update `image` for `ToTensor`, or for a transform that has a `dtype`."""
    if hasattr(item, "dtype") and image.form == "pil" and image.is_surely_pil:
        return  # v2 passes a PIL image through.
    dtype, scales = getattr(item, "dtype", "torch.float32"), getattr(item, "scale", True)
    dtype = by_type(dtype, _TYPES["tv_image" if image.form == "pil" else image.form])
    if str(dtype) == "torch.float32":
        image.form = "tensor" if image.form == "pil" else image.form
        image.white = 1.0 if scales and not image.floats else image.white
        image.floats = True
    elif str(dtype) == "torch.uint8":
        if image.normalized or (image.floats and not (image.white == 1 and scales)):
            raise NotNative("it would not give the same pixels back")
        image.floats, image.white = False, 255.0
    elif dtype is not None:
        raise NotNative(f"only ZmqDataset's dtype={dtype} converts to that type natively")
