"""A shortcut through `RandomResizedCrop`, whose small tensors cost as much as drawing the image.

It draws the same numbers from torch's generator in fewer calls. In each batch, it is trusted only
after it has given what the library's own code gives for the first image.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from loader_client.dropin.fetch import Fetch
from loader_client.dropin.images import DeferredImage
from loader_client.dropin.windows import Box

_FILTERS = {name: Image.Resampling[name.upper()] for name in ("bilinear", "bicubic", "lanczos")}
_TRIES = 10
_SKIPPED = "get_params", "make_params", "_get_params", "transform", "_transform", "check_inputs"


@functools.lru_cache
def _logarithms(ratio: tuple[float, ...], dtype: torch.dtype) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


def _random_box(transform: Any, width: int, height: int, generator: Any) -> Box | None:
    number = torch.empty(1, device="cpu")
    low, high = _logarithms(tuple(transform.ratio), number.dtype)
    for _ in range(_TRIES):
        area = width * height * number.uniform_(*transform.scale, generator=generator).item()
        ratio = number.uniform_(low, high, generator=generator).exp_().item()
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            whole: Any = torch.empty(1, dtype=torch.int64, device="cpu")
            top = whole.random_(0, height - down + 1, generator=generator).item()
            left = whole.random_(0, width - across + 1, generator=generator).item()
            return left, top, left + across, top + down
    return None


def _central_box(transform: Any, width: int, height: int) -> Box:
    across = min(width, round(height * max(transform.ratio)))
    down = min(height, round(width / min(transform.ratio)))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _filter_of(transform: Any) -> int | None:
    return _FILTERS.get(getattr(transform.interpolation, "value", transform.interpolation))


def _shortcut(transform: Any, image: Any, generator: torch.Generator | None) -> Any:
    width, height = image.size
    box = _random_box(transform, width, height, generator) or _central_box(transform, width, height)
    return image.crop(box).resize(transform.size[::-1], _filter_of(transform))


def _is_stock(transform: Any) -> bool:
    """Return whether all that the shortcut would skip is torchvision's own code."""
    methods = (getattr(transform, name, None) for name in _SKIPPED)
    modules = [getattr(each, "__globals__", {}).get("__name__", "") for each in methods if each]
    is_plain = (
        transform.antialias
        and _filter_of(transform)
        and len(transform.size) == len(transform.scale) == 2
    )
    return bool(is_plain) and all(name.startswith("torchvision.") for name in modules)


def resized_crop(fetch: Fetch, real: Callable[..., Any], transform: Any, img: Any) -> Any:
    """This runs in place of the transform's `forward`, in v1 and v2."""
    # An image that has yet to load could raise, which it must not do before the numbers are drawn.
    is_pending = isinstance(img, DeferredImage) and img._is_loaded and img.pending()
    if not (is_pending and type(transform).__module__.startswith("torchvision.")):
        return real(transform, img)
    if (is_trusted := fetch.shortcuts.get(transform)) is not None:
        return _shortcut(transform, img, None) if is_trusted else real(transform, img)
    twin = torch.Generator().set_state(torch.get_rng_state())
    theirs = real(transform, img)
    fetch.shortcuts[transform] = (
        isinstance(theirs, DeferredImage)
        and _is_stock(transform)
        and getattr(_shortcut(transform, img, twin), "_window", ())[1:] == theirs._window[1:]
        and torch.equal(twin.get_state(), torch.get_rng_state())
    )
    return theirs
