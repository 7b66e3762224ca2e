"""Changes to a batch's floats, as plain data: erasing, MixUp and CutMix.

The server draws their numbers. Whichever side makes the floats then applies them, so images can
travel as uint8. Each change works on numpy's arrays and on torch's tensors, as `[B, C, H, W]`,
and gives the same bits on both.
"""

import functools
import math
import statistics
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np
from msgspec import Meta

# A patch of noise starts at one of this many places in one fixed sequence.
NOISE_STARTS = 1 << 20

_Place = Annotated[int, Meta(ge=0, le=2**31)]
_PerChannel = Annotated[tuple[float, ...], Meta(min_length=1)]
# Left, top, right and bottom.
Rectangle = tuple[_Place, _Place, _Place, _Place]


@functools.cache
def normal_noise(count: int) -> np.ndarray:
    """Return the start of the fixed sequence. numpy promises its raw bits, and not its normals."""
    quantile = statistics.NormalDist().inv_cdf
    quantiles = np.array([quantile((rank + 0.5) / 2**16) for rank in range(2**16)], np.float32)
    return quantiles[np.asarray(np.random.PCG64(0).random_raw(count // 4)).view("<u2")]


class Backend(Protocol):
    """What a change needs of the library that holds the images."""

    # Several passes are made over about so many values, before the next ones are taken.
    values_at_once: int

    def constant(self, values: np.ndarray) -> Any:
        """Return values that recur in every batch, where the images are."""

    def noise(self, count: int) -> Any:
        """Return `normal_noise(count)`, where the images are."""

    def previous(self, images: Any) -> Any:
        """Return a copy in which each image is the one before it in the batch."""


class _Numpy:
    values_at_once = 1 << 16
    constant = staticmethod(np.asarray)
    noise = staticmethod(normal_noise)

    def previous(self, images: np.ndarray) -> np.ndarray:
        return np.concatenate([images[-1:], images[:-1]])


NUMPY: Backend = _Numpy()


class Patch(msgspec.Struct, frozen=True, array_like=True):
    """A rectangle of one image, and the start of its noise."""

    sample: _Place
    rectangle: Rectangle
    start: Annotated[int, Meta(ge=0, lt=NOISE_STARTS)] = 0


class Erase(msgspec.Struct, frozen=True, tag="erase"):
    """Fill patches with `offsets`, plus normal noise times `factors` if there are any.

    With `is_flat`, a patch has one draw of noise for each channel, and not for each pixel.
    """

    patches: list[Patch]
    offsets: _PerChannel
    factors: _PerChannel | None = None
    is_flat: bool = False

    def apply(self, images: Any, backend: Backend) -> None:
        def per_channel(values: tuple[float, ...]) -> Any:
            return backend.constant(np.resize(values, (images.shape[1], 1, 1)).astype(np.float32))

        offsets, factors = per_channel(self.offsets), self.factors and per_channel(self.factors)
        is_standard = not any(self.offsets) and set(self.factors or ()) == {1}
        for patch in self.patches:
            left, top, right, bottom = patch.rectangle
            pixels = images[patch.sample : patch.sample + 1, :, top:bottom, left:right]
            if factors is None:
                pixels[...] = offsets
                continue
            shape = offsets.shape if self.is_flat else pixels.shape
            count = math.prod(shape)
            noise = backend.noise(2 * NOISE_STARTS << (count // NOISE_STARTS).bit_length())
            noise = noise[patch.start : patch.start + count].reshape(shape)
            pixels[...] = noise if is_standard else noise * factors + offsets


class Blend(msgspec.Struct, frozen=True, tag="blend"):
    """Each image keeps this share of itself, and gets the rest from the one before it."""

    share: float

    def apply(self, images: Any, backend: Backend) -> None:
        def blend(part: Any, addend: Any) -> None:
            part *= self.share
            part += addend

        # From the end to the start, so that each image is read before it is changed.
        rest = 1 - self.share
        for_first = images[-1:] * rest
        step = max(backend.values_at_once // (math.prod(images.shape[1:]) or 1), 1)
        for stop in range(len(images), 1, -step):
            start = max(stop - step, 1)
            blend(images[start:stop], images[start - 1 : stop - 1] * rest)
        blend(images[:1], for_first)


class Paste(msgspec.Struct, frozen=True, tag="paste"):
    """Each image gets this rectangle from the one before it."""

    rectangle: Rectangle

    def apply(self, images: Any, backend: Backend) -> None:
        left, top, right, bottom = self.rectangle
        pixels = images[:, :, top:bottom, left:right]
        pixels[...] = backend.previous(pixels)


Change = Erase | Blend | Paste
