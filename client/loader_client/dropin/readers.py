"""OpenCV's and torchvision's readers, served from the cache with the bytes that they would give."""

import enum
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import torch
import xxhash

from loader_client.dropin import origins
from loader_client.dropin.fetch import Fetch


def _origin_of(fetch: Fetch, source: Any) -> origins.Origin | None:
    if isinstance(source, str | os.PathLike):
        return origins.of_file(source)
    if type(source) is torch.Tensor and source.is_cpu and source.dtype == torch.uint8:
        source = source.numpy()
    is_bytes = isinstance(source, np.ndarray) and source.dtype == np.uint8
    return origins.of_bytes(fetch, source) if is_bytes and source.flags.c_contiguous else None


def _read(fetch: Fetch, library: str, real: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The first argument is the file or its bytes, and all others must be plain flags."""
    source, *flags = (*args, *kwargs.values()) or (None,)
    are_plain = all(isinstance(flag, int | str | enum.Enum) for flag in flags)
    if not (are_plain and (origin := _origin_of(fetch, source))):
        return real(*args, **kwargs)
    # The type and rank of the source tell a call that works from one that the reader refuses.
    call = real.__name__, type(source).__name__, getattr(source, "ndim", 0), *kwargs, flags
    reader = f"{library} {sys.modules[library].__version__} {call}".encode()
    if entry := origin.lookup(fetch, reader):
        dtype, shape, strides = msgpack.unpackb(entry.facts)
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = entry.pixels()
        fetch.count_cached()
        if strides is None:
            return array
        return torch.from_numpy(array).as_strided_(*strides)
    image = fetch.unhooked(real, *args, **kwargs)  # `read_image` calls `decode_image`.
    if image is not None:
        array, strides = image, None
        if isinstance(image, torch.Tensor):
            # The values are kept in their order in memory, which is channels-last for most formats.
            order = sorted(range(image.ndim), key=image.stride, reverse=True)
            array, strides = image.permute(order).numpy(), (tuple(image.shape), image.stride())
        if array.flags.c_contiguous:
            facts = msgpack.packb((array.dtype.str, array.shape, strides))
            origin.store(fetch, reader, facts, array.reshape(-1).view(np.uint8))
        fetch.count_cached()
    return image


def read_with_opencv(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _read(fetch, "cv2", real, args, kwargs)


def read_with_torchvision(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _read(fetch, "torchvision", real, args, kwargs)


def encode(fetch: Fetch, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This runs in place of `cv2.imencode` and `Image.save`, and notes the bytes that they make."""
    result = real(*args, **kwargs)
    for made in (*args, *kwargs.values()) if result is None else result:
        if isinstance(made, io.BytesIO | np.ndarray):
            data: Any = made.getvalue() if isinstance(made, io.BytesIO) else made
            fetch.encoded.add(xxhash.xxh3_128_digest(data))
    return result
