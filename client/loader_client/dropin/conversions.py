"""What runs in place of torchvision's conversions to tensors, and of its arithmetic on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from loader_client.dropin import crops, drawing, tables, tensors
from loader_client.dropin.fetch import Fetch
from loader_client.dropin.images import DeferredImage
from loader_client.dropin.windows import Pixels, Window

# The attributes that decide what each of v2's pointwise transforms does.
_SETTINGS = {"Normalize": ("mean", "std", "inplace"), "ToDtype": ("dtype", "scale")}


def _is_rgb(image: Any) -> bool:
    if type(image) is np.ndarray:
        # torch refuses an array with a negative stride.
        is_levels = image.dtype == np.uint8 and image.shape[2:] == (3,)
        return is_levels and image.size > 0 and min(image.strides) > 0
    return isinstance(image, Image.Image) and image.mode == "RGB" and 0 not in image.size


def _without_rest(window: Window) -> Window:
    """Let go of a freshly decoded photo, as a batch of them could fill the memory."""
    # The filter changes nothing at this size, and gives the very floats of a later hit.
    return Window.whole(drawing.drawn(window), "" if window.is_exact else "bilinear")


def _converted(fetch: Fetch, image: Any, convert: Callable[[Any], Any], name: object) -> Any:
    sightings = []
    if isinstance(image, DeferredImage) and (window := image.pending()):
        sightings, window = [image._sighting], image.with_pixels(window)
        if window.pixels.is_private and window.size != window.pixels[1:3]:
            window = _without_rest(window)
    elif fetch.images and _is_rgb(image) and fetch.can_draw():
        window = Window.whole(Pixels.copy_of(np.asarray(image)))
    else:
        return convert(image)
    is_array = type(image) is np.ndarray
    step = tables.LEVELS.after(
        (name, is_array, torch.get_default_dtype()),
        lambda _: fetch.unhooked(
            convert, tables.RAMP if is_array else Image.fromarray(tables.RAMP)
        ),
    )
    if step is None:
        return convert(image)
    shape = 3, window.part[3], window.part[2]
    tensor = tensors.Picture(fetch, shape, [window], [step.table], sightings).stand_in(step.kind)
    if tensors.Picture.meets_compiler:
        tensor.make_real("compile")
    return tensor


def to_tensor(fetch: Fetch, real: Callable[..., Any], pic: Any) -> Any:
    return _converted(fetch, pic, real, real)


def pointwise(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = tensors.record_call(real, args, kwargs)
    return real(*args, **kwargs) if result is None else result


def forward(fetch: Fetch, real: Callable[..., Any], transform: Any, *inputs: Any) -> Any:
    """Spare a lone image v2's dispatch, which costs more than drawing it."""
    kind, result = type(transform), None
    if len(inputs) == 1 and kind.__module__.startswith("torchvision."):
        if names := _SETTINGS.get(kind.__name__):
            settings = [getattr(transform, name) for name in names]
            result = tensors.record(inputs[0], lambda ramp: real(transform, ramp), kind, *settings)
        elif kind.__name__ == "RandomResizedCrop":
            result = crops.resized_crop(fetch, real, transform, inputs[0])
        elif kind.__name__ == "ToImage" and isinstance(inputs[0], DeferredImage):
            result = _converted(fetch, inputs[0], lambda image: real(transform, image), kind)
    return real(transform, *inputs) if result is None else result
