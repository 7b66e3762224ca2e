"""Colour changes on an RGBX canvas, in place, within a level of torchvision on uint8."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numba import types

from loader_server.kernels.code import Code, Real, routine
from loader_server.kernels.compiler import kernel, part
from loader_server.kernels.hues import scale_hsv, turn_hue
from loader_server.kernels.vector import F32, I16, I32, I64, LANES, Value, Variable

(
    NOTHING,
    BRIGHTNESS,
    CONTRAST,
    SATURATION,
    HUE,
    GREY,
    SWAP,
    SHARPNESS,
    POSTERIZE,
    SOLARIZE,
    AUTOCONTRAST,
    EQUALIZE,
    INVERT,
    SOLARIZE_ADD,
    PERMUTE,
    HSV,
) = range(16)
# The changes for which a pixel depends on others.
OF_SEVERAL_PIXELS = (CONTRAST, SHARPNESS, AUTOCONTRAST, EQUALIZE)
# The changes that go by a statistic of the whole image.
OF_ALL_PIXELS = (CONTRAST, AUTOCONTRAST, EQUALIZE)
# A blend is Pillow's, unless one of these is added to its number. With the first it rounds to the
# nearest level as floats would. With the second its grey is cut, as that of torchvision's tensors.
ROUNDED, OF_TENSORS = 32, 64
_QUICK_BELOW = 7.5
# Pillow's weights add up to one, so that a grey pixel keeps its level.
_GREY = 19595, 38470, 7471
_CANVAS = types.uint8[:, :, ::1]


def _channels(code: Code, address: Value) -> list[Value]:
    pixels = code.load(address, I32, LANES)
    return [((pixels >> shift) & 255).to(F32) for shift in (0, 8, 16)]


def _pixelwise(change: Callable[[list[Value], Value, Value], list[Value]]) -> Callable[..., int]:
    """A routine that maps each pixel's three floats, given two parameters."""

    def write(code: Code, canvas: Value, count: Value, first: Real, second: Real) -> None:
        with code.loop(count * 4, LANES * 4) as at:
            red, green, blue = (
                channel.at_least(0).at_most(255).to(I32)
                for channel in change(_channels(code, canvas + at), first, second)
            )
            code.store(canvas + at, red | green << 8 | blue << 16)

    return routine(write)


@_pixelwise
def _linear(rgb: list[Value], factor: Value, offset: Value) -> list[Value]:
    return [channel * factor + offset for channel in rgb]


@_pixelwise
def _saturate(rgb: list[Value], factor: Value, half: Value) -> list[Value]:
    grey = (rgb[0] * 0.2989 + rgb[1] * 0.587 + rgb[2] * 0.114 + half).floor() * (1 - factor)
    return [channel * factor + grey for channel in rgb]


@routine
def _grey(code: Code, canvas: Value, count: Value) -> None:
    with code.loop(count * 4, LANES * 4) as at:
        pixels = code.load(canvas + at, I32, LANES)
        red, green, blue = ((pixels >> shift) & 255 for shift in (0, 8, 16))
        grey = (red * _GREY[0] + green * _GREY[1] + blue * _GREY[2] + 0x8000) >> 16
        code.store(canvas + at, grey * 0x010101)


@_pixelwise
def _swap(rgb: list[Value], *_: Value) -> list[Value]:
    return rgb[::-1]


def _halves(code: Code, address: Value) -> list[Value]:
    """Eight pixels in 16-bit lanes, times 128: red beside blue, and green beside the spare."""
    words = code.load(address, I16, 2 * LANES)
    return [(words << 8) >> 1, (words >> 8) << 7]


def _quick_luminance(code: Code, halves: list[Value]) -> Value:
    """Pillow's grey, in whole levels times 128, in both of a pixel's lanes."""
    weights = (code.constant(I16, pair * LANES) for pair in ([9798, 3735], [19235, 0]))
    red_blue, green = map(code.scale_q15, halves, weights)
    parts = red_blue + green
    return (parts + parts.pick([lane ^ 1 for lane in range(2 * LANES)]) + 64) & -128


@routine
def _blend(code: Code, canvas: Value, count: Value, factor: Real, mean: Real, half: Real) -> None:
    """Move away from `mean`, or if that is negative from each pixel's own grey, in sixteenths.

    Twice as quick as floats, and within a grey level of them for a factor below `_QUICK_BELOW`.
    """
    own, summand = ((each + 0.5).to(I16).spread(2 * LANES) for each in (factor * 4096, half * 16))
    for from_grey in (False, True):
        with code.when(mean < 0 if from_grey else mean >= 0), code.loop(count * 4, LANES * 4) as at:
            halves = _halves(code, canvas + at)
            pivot = (mean * 128).to(I16).spread(2 * LANES)
            pivot = _quick_luminance(code, halves) if from_grey else pivot
            offset = (pivot >> 3) + summand
            low, high = (
                (code.scale_q15(each - pivot, own) + offset).within(0, 4095) for each in halves
            )
            code.store(canvas + at, low >> 4 | (high >> 4) << 8)


@routine
def _permute(code: Code, canvas: Value, count: Value, order: Value) -> None:
    """`order` has, as its digits in base 3, the channels that become red, green and blue."""
    shifts = [(order / 3**place % 3 * 8).to(I32) for place in range(3)]
    with code.loop(count * 4, code.width) as at:
        pixels = code.load(canvas + at, I32, code.lanes)
        red, green, blue = ((pixels >> shift) & 255 for shift in shifts)
        code.store(canvas + at, red | green << 8 | blue << 16)


@routine
def _total_luminance(code: Code, canvas: Value, count: Value) -> Value:
    """Return the sum of Pillow's greys, in 65,536ths of a level, from the channels' sums."""
    total = Variable(code.constant(I64, 0))
    # So many pixels cannot overflow a lane of 16 bits.
    run, places = 256 * LANES, code.constant(I32, list(range(LANES)))
    with code.loop(count, run) as start:
        left = (count - start).at_most(run)
        sums = [Variable(code.constant(I16, [0] * 2 * LANES)) for _ in range(2)]
        with code.loop(left, LANES) as at:
            pixels = code.load(canvas + (start + at) * 4, I32, LANES)
            words = (places < (left - at).to(I32)).choose(pixels, 0).view(I16)
            sums[0].add(words & 255)
            sums[1].add(words >> 8)
        red_blue, green = (each.get().view(I32) for each in sums)
        for lanes, weight in zip(
            (red_blue & 0xFFFF, green & 0xFFFF, red_blue >> 16), _GREY, strict=True
        ):
            total.add(lanes.across(Value.__add__).lane(0).to(I64) * weight)
    return total.get()


@part(_CANVAS, types.float64)
def _sharpen(canvas: np.ndarray, factor: float) -> None:
    height, length = canvas.shape[0], canvas.shape[1] * 4
    out = canvas.reshape(height, length)
    before = out.copy()
    weight = np.float32(1 - factor)
    for y in range(1, height - 1):
        above, row, below, result = before[y - 1], before[y], before[y + 1], out[y, 4:]
        for at in range(length - 8):
            total = np.int32(row[at + 4]) * 4
            for shift in (0, 4, 8):
                total += np.int32(above[at + shift]) + row[at + shift] + below[at + shift]
            level = np.float32(row[at + 4])
            smooth = np.floor(np.float32(np.int32(total)) * np.float32(1 / 13) + np.float32(0.5))
            value = level + (smooth - level) * weight
            result[at] = np.int32(min(max(value, np.float32(0)), np.float32(255)))


@part(_CANVAS, types.int64, types.float64)
def _remap(canvas: np.ndarray, change: int, amount: float) -> None:
    levels = canvas.reshape(-1)
    if change == POSTERIZE:
        keep = np.uint8(255 << max(8 - int(amount), 0) & 255)
        for at in range(len(levels)):
            levels[at] &= keep
        return
    if change in (SOLARIZE, INVERT):
        threshold = np.uint8(np.ceil(min(amount, 255.0)) * (change == SOLARIZE))
        for at in range(len(levels) * (amount <= 255)):
            levels[at] = ~levels[at] if levels[at] >= threshold else levels[at]
        return
    if change == SOLARIZE_ADD:
        summand = np.uint8(min(amount, 128.0))
        for at in range(len(levels)):
            levels[at] += summand if levels[at] < 128 else np.uint8(0)
        return
    pixels = canvas.reshape(-1, 4)
    counts, table = np.zeros((3, 256), np.int32), np.empty((3, 256), np.uint8)
    for at in range(len(pixels)):
        for channel in range(3):
            counts[channel, pixels[at, channel]] += 1
    for channel in range(3):
        low, high = 0, 255
        while not counts[channel, low]:
            low += 1
        while not counts[channel, high]:
            high -= 1
        step, below = (len(pixels) - counts[channel, high]) // 255, 0
        for level in range(256):
            value = level
            if change == AUTOCONTRAST and low < high:
                value = int(
                    np.float32(level - low) / (np.float32(high - low) * np.float32(1 / 255))
                )
            elif change == EQUALIZE and step:
                value = (below + step // 2) // step
            table[channel, level] = min(max(value, 0), 255)
            below += counts[channel, level]
    for at in range(len(pixels)):
        for channel in range(3):
            pixels[at, channel] = table[channel, pixels[at, channel]]


@kernel("void(uint8[:, :, ::1], int64[:, ::1], float64[:, ::1], int64)")
def adjust(canvas: np.ndarray, changes: np.ndarray, amounts: np.ndarray, sample: int) -> None:
    """Apply column `sample` of the changes, from top to bottom."""
    address, count = canvas.ctypes.data, canvas.shape[0] * canvas.shape[1]
    for step in range(len(changes)):
        change, amount = changes[step, sample] % ROUNDED, amounts[step, sample]
        half = 0.5 * ((changes[step, sample] & ROUNDED) > 0)
        less = 0.5 * ((changes[step, sample] & OF_TENSORS) > 0)
        if change in (BRIGHTNESS, CONTRAST):
            mean = _total_luminance(address, count) / (count << 16) if change == CONTRAST else 0.0
            mean = max(mean - less, 0.0) if half or less else np.floor(mean + 0.5)
            if amount < _QUICK_BELOW:
                _blend(address, count, amount, mean, half)
            else:
                _linear(address, count, amount, mean * (1 - amount))
        elif change == SATURATION and amount < _QUICK_BELOW:
            _blend(address, count, amount, -1.0, half)
        elif change == SATURATION or change == GREY and less:
            _saturate(address, count, amount * (change == SATURATION), 0.5 - less)
        elif change == GREY:
            _grey(address, count)
        elif change == HUE:
            turn_hue(address, count, amount)
        elif change == SWAP:
            _swap(address, count, 0.0, 0.0)
        elif change == PERMUTE:
            _permute(address, count, int(amount))
        elif change == HSV:  # The next two rows hold its further factors.
            scale_hsv(address, count, amount, amounts[step + 1, sample], amounts[step + 2, sample])
        elif change == SHARPNESS:
            _sharpen(canvas, amount)
        elif change != NOTHING:
            _remap(canvas, change, amount)
