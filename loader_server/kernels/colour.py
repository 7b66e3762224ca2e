"""Colour changes on an RGBX canvas, in place, within a level of torchvision on uint8."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loader_server.kernels.arrays import IntRows, Rgbx, Rows
from loader_server.kernels.code import Code, Real, Reals, routine
from loader_server.kernels.compiler import address_of, keep, kernel, part
from loader_server.kernels.emit import channels_of, copy_bytes
from loader_server.kernels.records import SLACK
from loader_server.kernels.vector import F32, I8, I16, I32, I64, Value, Variable, total

NOTHING, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY, SWAP, SHARPNESS = range(8)
POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE, INVERT, SOLARIZE_ADD, PERMUTE, HSV = range(8, 16)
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
# The order for `_permute` that exchanges red and blue.
_REVERSED = 5


def _each_vector(code: Code, canvas: Value, count: Value) -> Iterator[tuple[Value, Value]]:
    """Emit a loop, and yield each vector's address and pixels. The last reaches past the canvas."""
    with code.loop(count * 4, code.width) as offset:
        yield canvas + offset, code.load(canvas + offset, I32, code.lanes)


def _store_floats(code: Code, address: Value, channels: list[Value]) -> None:
    red, green, blue = (channel.within(0, 255).to(I32) for channel in channels)
    code.store(address, red | green << 8 | blue << 16)


@routine
def _blend_floats(code: Code, canvas: Value, count: Value, terms: Reals) -> None:
    """Set each level to a multiple of it, plus a multiple of its pixel's grey, plus an offset."""
    factor, of_grey, offset, half = terms
    for address, pixels in _each_vector(code, canvas, count):
        rgb = [channel.to(F32) for channel in channels_of(pixels)]
        grey = (rgb[0] * 0.2989 + rgb[1] * 0.587 + rgb[2] * 0.114 + half).floor()
        _store_floats(code, address, [x * factor + (grey * of_grey + offset) for x in rgb])


@routine
def _grey(code: Code, canvas: Value, count: Value) -> None:
    for address, pixels in _each_vector(code, canvas, count):
        grey = total(map(Value.__mul__, channels_of(pixels), _GREY)) + 0x8000 >> 16
        code.store(address, grey * 0x010101)


def _quick_luminance(code: Code, halves: list[Value]) -> Value:
    """Return Pillow's grey, in whole levels times 128, in both of a pixel's lanes."""
    weights = (code.constant(I16, pair * code.lanes) for pair in ([9798, 3735], [19235, 0]))
    parts = total(map(code.scale_q15, halves, weights))
    return (parts.across(Value.__add__, 2) + 64) & -128


@routine
def _blend(code: Code, canvas: Value, count: Value, factor: Real, mean: Real, half: Real) -> None:
    """Move each level away from `mean`, or from its pixel's grey if that is negative.

    It counts in sixteenths of a level. That is twice as quick as floats, and within a level of
    them for a factor below `_QUICK_BELOW`.
    """
    gain, summand = ((x + 0.5).to(I16).spread(2 * code.lanes) for x in (factor * 4096, half * 16))
    for from_grey in (False, True):
        with code.when(mean < 0 if from_grey else mean >= 0):
            for address, pixels in _each_vector(code, canvas, count):
                # Levels times 128 in 16 bits: red beside blue, and green beside the spare byte.
                halves = [(pixels.view(I16) << 8) >> 1, (pixels.view(I16) >> 8) << 7]
                pivot = gain.like((mean * 128).to(I16))
                pivot = _quick_luminance(code, halves) if from_grey else pivot
                moved = (code.scale_q15(levels - pivot, gain) for levels in halves)
                low, high = ((x + (pivot >> 3) + summand).within(0, 4095) for x in moved)
                code.store(address, low >> 4 | (high >> 4) << 8)


@routine
def _permute(code: Code, canvas: Value, count: Value, order: Value) -> None:
    """Reorder the channels. The digits of `order` in base 3 name the new red, green and blue."""
    shifts = [(order / 3**place % 3 * 8).to(I32) for place in range(3)]
    for address, pixels in _each_vector(code, canvas, count):
        red, green, blue = ((pixels >> shift) & 255 for shift in shifts)
        code.store(address, red | green << 8 | blue << 16)


@routine
def _total_luminance(code: Code, canvas: Value, count: Value) -> Value:
    """Return the sum of Pillow's greys, in 65,536ths of a level, from the channels' sums."""
    luminance = Variable(code.constant(I64, 0))
    # So many pixels cannot overflow a lane of 16 bits.
    run = 256 * code.lanes
    with code.loop(count, run) as start:
        left = (count - start).at_most(run)
        sums = [Variable(code.constant(I16, [0] * 2 * code.lanes)) for _ in range(2)]
        with code.loop(left, code.lanes) as x:
            pixels = code.load(canvas + (start + x) * 4, I32, code.lanes)
            words = (code.counting(x, code.lanes) < left.to(I32)).choose(pixels, 0).view(I16)
            sums[0].add(words & 255)
            sums[1].add(words >> 8)
        red_blue, green = (half.get().view(I32) for half in sums)
        channels = red_blue & 0xFFFF, green & 0xFFFF, red_blue >> 16
        for lanes, weight in zip(channels, _GREY, strict=True):
            luminance.add(lanes.across(Value.__add__).lane(0).to(I64) * weight)
    return luminance.get()


@routine
def _remap(
    code: Code, canvas: Value, count: Value, bits: Value, start: Value, summand: Value
) -> None:
    """Keep these bits of each level, invert those from `start` on, and add to those below 128."""
    for address, pixels in _each_vector(code, canvas, count):
        levels = pixels.view(I8) & bits.to(I8)
        # Bytes compare with a sign, so both sides are shifted by 128.
        is_high = (levels - 128 >= (start - 128).to(I8)) & (start < 256)
        levels = is_high.choose(-1 - levels, levels)
        code.store(address, (levels >= 0).choose(levels + summand.to(I8), levels))


@routine
def _stretch(code: Code, canvas: Value, count: Value) -> None:
    """Stretch each channel, so that its least level becomes 0 and its greatest 255."""
    first = code.load(canvas, I32).spread(code.lanes)
    lows, highs = ([Variable(channel) for channel in channels_of(first)] for _ in range(2))
    with code.loop(count, code.lanes) as x:
        is_pixel = code.counting(x, code.lanes) < count.to(I32)
        pixels = is_pixel.choose(code.load(canvas + x * 4, I32, code.lanes), first)
        for low, high, channel in zip(lows, highs, channels_of(pixels), strict=True):
            low.set(low.get().at_most(channel))
            high.set(high.get().at_least(channel))
    terms = []
    for low, high in zip(lows, highs, strict=True):
        least = low.get().across(Value.at_most)
        span = high.get().across(Value.at_least) - least
        unit = (span > 0).choose(span.to(F32) * (1 / 255), 1.0)
        terms.append(((span > 0).choose(least, 0), unit))
    for address, pixels in _each_vector(code, canvas, count):
        pairs = zip(channels_of(pixels), terms, strict=True)
        _store_floats(code, address, [(x - least).to(F32) / unit for x, (least, unit) in pairs])


@routine
def _sharpen_row(code: Code, out: Value, row: Value, length: Value, weight: Real) -> None:
    """Blend a row of `length` bytes with its smoothed self, but for its first pixel.

    The last vector reaches past the row.
    """
    lanes = 2 * code.lanes
    with code.loop(length - 8, lanes) as x:
        starts = (row + length * down + x + across for down in (-1, 0, 1) for across in (0, 4, 8))
        levels = [code.load(start, I8, lanes).to(I16) for start in starts]
        level = levels[4].to(F32)
        smooth = ((total(levels) + levels[4] * 4).to(F32) * (1 / 13) + 0.5).floor()
        value = level + (smooth - level) * weight
        code.store(out + x + 4, value.to(I32).within(0, 255).to(I8))


@part
def sharpen(canvas: Rgbx, factor: float) -> None:
    """Blend a canvas with its smoothed self. The outermost pixels stay as they are."""
    height, length = len(canvas), 4 * canvas.shape[1]
    before = np.empty(length * height + SLACK, np.uint8)
    copy_bytes(before, canvas, length * height)
    for y in range(1, height - 1):
        out, row = address_of(canvas) + y * length, address_of(before) + y * length
        _sharpen_row(out, row, length, 1 - factor)
        # This restores what the last vector has overwritten.
        copy_bytes(out + length - 4, row + length - 4, 4 + 32)
    keep(before)


@part
def equalize(canvas: Rgbx) -> None:
    pixels, count = canvas.reshape(-1, 4), canvas.shape[0] * canvas.shape[1]
    counts, table = np.zeros((3, 256), np.int32), np.empty((3, 256), np.uint8)
    for pixel in range(count):
        for channel in range(3):
            counts[channel, pixels[pixel, channel]] += 1
    for channel in range(3):
        high = 255
        while not counts[channel, high]:
            high -= 1
        step, below = (count - counts[channel, high]) // 255, 0
        for level in range(256):
            table[channel, level] = min((below + step // 2) // step, 255) if step else level
            below += counts[channel, level]
    for pixel in range(count):
        for channel in range(3):
            pixels[pixel, channel] = table[channel, pixels[pixel, channel]]


class _Hues(NamedTuple):
    """Two vectors of pixels in 16-bit lanes, in eighths of a level. `top` is the largest channel.

    The hue, in sixths of a turn, stays multiplied by the chroma, which spares a division.
    """

    top: Value
    chroma: Value
    hue: Value

    def drops(self, hue: Value) -> list[Value]:
        """Return how far red, green and blue lie below the top, for a hue of up to two turns."""
        chroma, turn = self.chroma, self.chroma * 6
        hue = (hue > turn).choose(hue - turn, hue)
        from_red, from_green, from_blue = ((hue - chroma * centre).abs() for centre in (3, 2, 4))
        drops = chroma * 2 - from_red, from_green - chroma, from_blue - chroma
        return [drop.within(0, chroma) for drop in drops]

    def from_zero(self, hue: Value) -> Value:
        return (hue < 0).choose(hue + self.chroma * 6, hue)


def _evens(code: Code) -> list[int]:
    return [lane + 2 * code.lanes * (lane % 2) for lane in range(2 * code.lanes)]


def _load_hues(code: Code, address: Value) -> _Hues:
    first, second = (code.load(address + part, I32, code.lanes) for part in (0, code.width))
    red_green = first.view(I16).pick(_evens(code), (second << 16).view(I16))
    blue = ((first >> 16).view(I16).pick(_evens(code), second.view(I16)) & 255) << 3
    red, green = (red_green & 255) << 3, (red_green >> 8) << 3
    top = red.at_least(green).at_least(blue)
    chroma = top - red.at_most(green).at_most(blue)
    other = top.equals(green).choose(blue - red + chroma * 2, red - green + chroma * 4)
    return _Hues(top, chroma, top.equals(red).choose(green - blue, other))


def _store_eighths(code: Code, address: Value, channels: list[Value]) -> None:
    red, green, blue = ((channel + 4) >> 3 for channel in channels)
    red_green, evens = red | green << 8, _evens(code)
    code.store(address, red_green.pick(evens, (blue.view(I32) << 16).view(I16)))
    code.store(address + code.width, (red_green.view(I32) >> 16).view(I16).pick(evens, blue))


def _each_pair(code: Code, canvas: Value, count: Value) -> Iterator[Value]:
    """Emit a loop, and yield the address of each two vectors. The last go through a copy."""
    size, spare = 2 * code.width, code.room(2 * code.width)
    whole = count * 4 & -size
    code.copy(spare, canvas + whole, count * 4 - whole)
    with code.loop(count * 4, size) as offset:
        yield (offset < whole).choose(canvas + offset, spare)
    code.copy(canvas + whole, spare, count * 4 - whole)


@routine
def _turn_hue(code: Code, canvas: Value, count: Value, turns: Real) -> None:
    fraction = (turns * (0.75 * 32768)).to(I16).spread(2 * code.lanes)
    for address in _each_pair(code, canvas, count):
        old = _load_hues(code, address)
        hue = old.from_zero(old.hue + code.scale_q15(old.chroma * 8, fraction))
        _store_eighths(code, address, [old.top - drop for drop in old.drops(hue)])


@routine
def _scale_hsv(code: Code, canvas: Value, count: Value, factors: Reals) -> None:
    """Multiply hue, saturation and value, each by a factor from 0 to 2."""
    of_hue, of_saturation, of_value = factors
    halves = [code.constant(I16, pair * code.lanes) for pair in ([-1, 0], [0, -1])]
    gain = ((of_hue - 1) * 32767).to(I16).spread(2 * code.lanes)
    to_value = (of_value * 16383).to(I16).spread(2 * code.lanes)
    to_chroma = (of_saturation * 16383).to(I16).spread(2 * code.lanes)
    for address in _each_pair(code, canvas, count):
        old = _load_hues(code, address)
        hue = old.from_zero(old.hue)
        value = code.scale_q15(old.top * 2, to_value).at_most(255 * 8)
        # The new chroma at the old value, in 32nds of a level.
        chroma = code.scale_q15(old.chroma * 8, to_chroma).at_most(old.top * 4)
        above, below = (
            [(code.dot_pairs(one & half, other)).to(F32) for half in halves]
            for one, other in ((value, chroma), (old.top.at_least(1), old.chroma.at_least(1)))
        )
        low, high = ((x * 1024 / y).to(I32) for x, y in zip(above, below, strict=True))
        scale = (low | high << 16).view(I16)
        drops = old.drops(hue + code.scale_q15(hue, gain))
        _store_eighths(code, address, [value - code.scale_q15(drop * 8, scale) for drop in drops])


@kernel
def adjust(canvas: Rgbx, changes: IntRows, amounts: Rows, sample: int) -> None:
    """Apply column `sample` of the changes, from top to bottom."""
    count = canvas.shape[0] * canvas.shape[1]
    for step in range(len(changes)):
        change, amount = changes[step, sample] % ROUNDED, amounts[step, sample]
        half = 0.5 * ((changes[step, sample] & ROUNDED) > 0)
        less = 0.5 * ((changes[step, sample] & OF_TENSORS) > 0)
        if change in (BRIGHTNESS, CONTRAST):
            mean = _total_luminance(canvas, count) / (count << 16) if change == CONTRAST else 0.0
            mean = max(mean - less, 0.0) if half or less else np.floor(mean + 0.5)
            if amount < _QUICK_BELOW:
                _blend(canvas, count, amount, mean, half)
            else:
                _blend_floats(canvas, count, (amount, 0.0, mean * (1 - amount), 0.0))
        elif change == SATURATION and amount < _QUICK_BELOW:
            _blend(canvas, count, amount, -1.0, half)
        elif change == SATURATION or change == GREY and less:
            factor = float(np.float32(amount)) if change == SATURATION else 0.0
            _blend_floats(canvas, count, (factor, 1 - factor, 0.0, 0.5 - less))
        elif change == GREY:
            _grey(canvas, count)
        elif change == HUE:
            _turn_hue(canvas, count, amount)
        elif change in (SWAP, PERMUTE):
            _permute(canvas, count, int(amount) if change == PERMUTE else _REVERSED)
        elif change == HSV:  # The next two rows hold its further factors.
            factors = amount, amounts[step + 1, sample], amounts[step + 2, sample]
            _scale_hsv(canvas, count, factors)
        elif change == SHARPNESS:
            sharpen(canvas, amount)
        elif change == AUTOCONTRAST:
            _stretch(canvas, count)
        elif change == EQUALIZE:
            equalize(canvas)
        elif change != NOTHING:
            bits = 255 << max(8 - int(amount), 0) if change == POSTERIZE else 255
            start = math.ceil(min(amount, 256.0)) if change == SOLARIZE else 256
            summand = int(min(amount, 128.0)) if change == SOLARIZE_ADD else 0
            _remap(canvas, count, bits, 0 if change == INVERT else start, summand)
