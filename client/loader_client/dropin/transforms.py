"""What runs in place of torchvision's conversions to tensors, its arithmetic and its slowest glue.

The small tensors of `RandomResizedCrop` and `RandomHorizontalFlip` cost as much as drawing the
image, so shortcuts draw the same numbers from torch's generator in fewer calls. In each batch, a
shortcut is trusted only after it has changed one image as the library's own code does.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from loader_client.dropin import drawing, tensors
from loader_client.dropin.drawing import LEVELS, RAMP, RgbPixels, Window
from loader_client.dropin.fetch import Fetch, new_tensor
from loader_client.dropin.images import DeferredImage

# The attributes that decide what each of v2's pointwise transforms does.
_SETTINGS = {"Normalize": ("mean", "std", "inplace"), "ToDtype": ("dtype", "scale")}
_CROP_TRIES = 10
# The methods of a transform that its shortcut does not call.
_SKIPPED = "get_params", "make_params", "_get_params", "transform", "_transform", "check_inputs"


def _is_rgb(image: Any) -> bool:
    if type(image) is np.ndarray:
        # torch refuses an array with a negative stride.
        is_levels = image.dtype == np.uint8 and image.shape[2:] == (3,)
        return is_levels and image.size > 0 and min(image.strides) > 0
    return isinstance(image, Image.Image) and image.mode == "RGB" and 0 not in image.size


def to_tensor(fetch: Fetch, real: Callable[..., Any], pic: Any, *, key: object = None) -> Any:
    """Return a stand-in for `real(pic)`. `key` names the conversion, if `real` itself does not."""
    sightings = []
    if isinstance(pic, DeferredImage) and (window := pic.pending()):
        sightings, window = [pic._sighting], pic.with_pixels(window)
        if window.pixels.is_private and window.size != window.pixels[1:3]:
            # A batch of freshly decoded photos could fill the memory, so only the window is kept.
            # The filter changes nothing at this size, and gives the very floats of a later hit.
            window = Window.whole(drawing.drawn(window), "" if window.is_exact else "bilinear")
    elif fetch.images and _is_rgb(pic) and fetch.can_draw():
        window = Window.whole(RgbPixels.copy_of(np.asarray(pic)))
    else:
        return real(pic)
    is_array = type(pic) is np.ndarray
    step = LEVELS.after(
        (key or real, is_array, torch.get_default_dtype()),
        lambda _: fetch.unhooked(real, RAMP if is_array else Image.fromarray(RAMP)),
    )
    if step is None:
        return real(pic)
    shape = 3, window.part[3], window.part[2]
    tensor = tensors.Picture(fetch, shape, [window], [step.table], sightings).stand_in(step.kind)
    if tensors.Picture.meets_compiler:
        tensor.make_real("compile")
    return tensor


def pointwise(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = tensors.record_call(real, args, kwargs)
    return real(*args, **kwargs) if result is None else result


def forward(fetch: Fetch, real: Callable[..., Any], transform: Any, *inputs: Any) -> Any:
    """Spare a lone image v2's dispatch, which costs more than drawing it."""
    kind, result = type(transform), None
    if len(inputs) == 1 and kind.__module__.startswith("torchvision."):
        if names := _SETTINGS.get(kind.__name__):
            settings = [getattr(transform, name) for name in names]
            result = tensors.record(inputs[0], functools.partial(real, transform), kind, *settings)
        elif kind.__name__ in _SHORTCUTS:
            result = random_geometry(fetch, real, transform, inputs[0])
        elif kind.__name__ == "ToImage" and isinstance(inputs[0], DeferredImage):
            result = to_tensor(fetch, functools.partial(real, transform), inputs[0], key=kind)
    return real(transform, *inputs) if result is None else result


@functools.lru_cache
def _logarithms(ratio: tuple[float, ...], dtype: torch.dtype) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _flip(transform: Any, image: Any, fraction: Any, whole: Any, generator: Any) -> Any:
    if transform.p != 0.5:  # torch would round another probability before it compares.
        return None
    return image.transpose(0) if fraction.uniform_(generator=generator).item() < 0.5 else image


def _crop(transform: Any, image: Any, fraction: Any, whole: Any, generator: Any) -> Any:
    (width, height), size = image.size, transform.size[::-1]
    filter = getattr(transform.interpolation, "_value_", transform.interpolation)
    is_plain = transform.antialias and len(size) == len(transform.scale) == 2
    if not (is_plain and filter in ("bilinear", "bicubic", "lanczos")):
        return None
    low, high = _logarithms(tuple(transform.ratio), fraction.dtype)
    for _ in range(_CROP_TRIES):
        area = width * height * fraction.uniform_(*transform.scale, generator=generator).item()
        ratio = fraction.uniform_(low, high, generator=generator).exp_().item()
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            top = whole.random_(0, height - down + 1, generator=generator).item()
            left = whole.random_(0, width - across + 1, generator=generator).item()
            window = image._window.cropped(left, top, left + across, top + down)
            return image._resized(window, size, filter)
    across = min(width, round(height * max(transform.ratio)))
    down = min(height, round(width / min(transform.ratio)))
    left, top = (width - across) // 2, (height - down) // 2
    centre = image.crop((left, top, left + across, top + down))
    return centre.resize(size, Image.Resampling[filter.upper()])


# Each draws its numbers into two tensors of one value, or returns None if it does not apply.
_SHORTCUTS: dict[str, Any] = {"RandomResizedCrop": _crop, "RandomHorizontalFlip": _flip}


def _is_stock(transform: Any) -> bool:
    """Return whether all that a shortcut would skip is torchvision's own code."""
    methods = filter(None, (getattr(transform, name, None) for name in _SKIPPED))
    modules = [getattr(method, "__globals__", {}).get("__name__", "") for method in methods]
    return all(name.startswith("torchvision.") for name in modules)


def random_geometry(fetch: Fetch, real: Callable[..., Any], transform: Any, img: Any) -> Any:
    """Run in place of the `forward` of a transform that has a shortcut, in v1 and v2."""
    # An image that has yet to load could raise, which it must not do before the numbers are drawn.
    is_pending = isinstance(img, DeferredImage) and img._is_loaded and img.pending()
    kind = type(transform)
    shortcut: Any = kind.__module__.startswith("torchvision.") and _SHORTCUTS.get(kind.__name__)
    if not (is_pending and shortcut) or (numbers := fetch.shortcuts.get(transform)) is False:
        return real(transform, img)
    if numbers:
        return shortcut(transform, img, *numbers, None) or real(transform, img)
    twin = torch.Generator().set_state(torch.get_rng_state())
    if (theirs := real(transform, img)) is not img:
        numbers = new_tensor((1,), torch.get_default_dtype()), new_tensor((1,), torch.int64)
        is_comparable = isinstance(theirs, DeferredImage) and _is_stock(transform)
        ours = is_comparable and shortcut(transform, img, *numbers, twin)
        is_same = isinstance(ours, DeferredImage) and ours._window[1:] == theirs._window[1:]
        is_same = is_same and torch.equal(twin.get_state(), torch.get_rng_state())
        fetch.shortcuts[transform] = numbers if is_same else False
    return theirs
