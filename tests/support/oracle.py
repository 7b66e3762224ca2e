"""Compare what our `DataLoader` gives with what torch's gives."""

import contextlib
import random
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple
from unittest import mock

import numpy as np
import simplejpeg
import torch
from PIL import Image

from loader_client import DataLoader

TorchLoader = torch.utils.data.DataLoader
_NUDGE = 3


class Mapped(torch.utils.data.Dataset):
    """Its samples are `function(item)`."""

    def __init__(self, function, items):
        self.function, self.items = function, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


class Leaf(NamedTuple):
    """`facts` must be equal. `values` are the pixels or numbers, if there are any."""

    place: str
    facts: object
    values: np.ndarray | None = None


def text_of(error):
    return f"{type(error).__name__}: {re.sub('0x[0-9a-f]+', '', str(error))}"


def leaves(value, place="batch"):
    """Yield all that a trainer can see of a value. Classes go by `id`, as a stand-in's is equal."""
    text = value if isinstance(value, str) else ""
    yield Leaf(f"type({place})", (type(value).__name__, id(type(value)), text))
    if isinstance(value, torch.Tensor):
        strides = [step for step, size in zip(value.stride(), value.shape, strict=True) if size > 1]
        facts = value.dtype, tuple(value.shape), strides, value.requires_grad, list(vars(value))
        plain = value.detach().as_subclass(torch.Tensor)
        yield Leaf(
            place,
            facts,
            np.array(plain.float() if plain.dtype == torch.bfloat16 else plain.numpy()),
        )
    elif isinstance(value, np.ndarray):
        yield Leaf(place, (value.dtype, value.shape, value.flags.writeable), value.copy())
    elif isinstance(value, Image.Image):
        try:
            pixels, palette = np.array(value), value.getpalette()
        except Exception as error:
            yield Leaf(place, text_of(error))
        else:
            yield Leaf(place, (value.mode, value.size, value.format, value.info, palette), pixels)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from leaves(each, f"{place}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from leaves(each, f"{place}[{index}]")
    elif hasattr(value, "__dict__"):
        yield from leaves(vars(value), f"vars({place})")
    else:
        yield Leaf(place, repr(value))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def epoch(loader, seed=0):
    """Return the leaves of all batches, and of the numbers that a trainer draws between them."""
    seed_all(seed)
    steps = [(batch, random.random(), np.random.rand(), torch.rand(()).item()) for batch in loader]
    return list(leaves(steps, "steps"))


@contextlib.contextmanager
def nudged_resizes():
    """Move each level by 3 after those resizes for which we may use our own filters."""
    real = Image.Image.resize

    def resize(image, size, resample=None, box=None, reducing_gap=None):
        result = real(image, size, resample, box, reducing_gap)
        is_plain = box is None and reducing_gap is None and resample in (None, 1, 2, 3)
        if is_plain and image.mode == "RGB" and result.size != image.size:
            return result.point(lambda level: level + (_NUDGE if level < 250 else -_NUDGE))
        return result

    with mock.patch.object(Image.Image, "resize", resize):
        yield


def assert_same(ours, torchs, nudged=None, name="ours"):
    """Values must be equal bit for bit, unless they are others in `nudged`.

    Those show what 3 grey levels come to after the arithmetic that follows a resize. We may be
    off by 0.6 levels on average, and few values may be off by more than 3.
    """
    for one, other, moved in zip(ours, torchs, nudged or torchs, strict=False):
        assert one[:2] == other[:2], f"{name}: {one[:2]}, but torch gives {other[:2]}"
        if other.values is None or one.values.tobytes() == other.values.tobytes():
            continue
        error = np.abs(one.values.astype(float) - other.values)
        level = np.abs(moved.values.astype(float) - other.values) / _NUDGE
        message = (
            f"{name}: {one.place} of {one.values.shape} is off by {error.mean():.3g} on average "
            f"and {error.max():.3g} at most, where a grey level is {level.mean():.3g}"
        )
        assert level.any(), message
        # A few pixels say little about an average.
        assert error.mean() <= (0.6 + 8 / np.count_nonzero(level) ** 0.5) * level.mean(), message
        assert np.mean(error > 1.01 * _NUDGE * level.max()) <= 0.02, message
    assert len(ours) == len(torchs)


def check(dataset, seed=0, resizes=False, cache="exact", **options):
    """Assert that a cold and a warm epoch are torch's, and return our loader.

    Left out, `collate_fn` is `list`, so that samples can be anything.
    """
    options = {"batch_size": 2, "collate_fn": list} | options
    expected, nudged = epoch(TorchLoader(dataset, **options), seed), None
    if resizes:
        with nudged_resizes():
            nudged = epoch(TorchLoader(dataset, **options), seed)
    loader = DataLoader(dataset, cache=cache, **options)
    cold = epoch(loader, seed)
    assert_same(cold, expected, nudged, "cold")
    warm = epoch(loader, seed)
    assert_same(warm, expected, nudged, "warm")
    assert_same(warm, cold, name="warm, against cold in torch's place")
    return loader


def counts(loader):
    """Return the loader's counts that are not zero."""
    return {name: n for name, n in loader.stats().items() if n and name != "cache_bytes"}


def attempt(function, *args):
    """Return the function's result, or the type and text of its error."""
    try:
        return function(*args)
    except Exception as error:
        return text_of(error)


def decodings_in(function):
    """Count the calls of the decoders of Pillow, simplejpeg, OpenCV and torchvision."""
    calls = []

    def note(frame, event, callee):
        if event == "c_call":
            calls.append(callee.__name__ in ("imread", "imdecode", "decode_image"))
        elif event == "call" and frame.f_code.co_name == "_getdecoder":
            calls.append(frame.f_back.f_code.co_qualname == "ImageFile.load")

    with mock.patch.object(simplejpeg, "decode_jpeg", wraps=simplejpeg.decode_jpeg) as quick:
        sys.setprofile(note)
        try:
            function()
        finally:
            sys.setprofile(None)
    return sum(calls) + quick.call_count
