"""Changes of hue, saturation and value on an RGBX canvas, in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from loader_server.kernels.code import Code, Real, routine
from loader_server.kernels.vector import F32, I16, I32, Value


class _Hues(NamedTuple):
    """Two vectors of pixels in 16-bit lanes, in eighths of a level.

    The hue, in sixths of a turn, stays multiplied by the chroma, which spares a division.
    """

    top: Value
    chroma: Value
    hue: Value

    def drops(self, hue: Value) -> list[Value]:
        """How far red, green and blue lie below the top, with a hue of up to two turns."""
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
    hue = top.equals(red).choose(
        green - blue, top.equals(green).choose(blue - red + chroma * 2, red - green + chroma * 4)
    )
    return _Hues(top, chroma, hue)


def _store_eighths(code: Code, address: Value, channels: list[Value]) -> None:
    red, green, blue = ((channel + 4) >> 3 for channel in channels)
    red_green, evens = red | green << 8, _evens(code)
    code.store(address, red_green.pick(evens, (blue.view(I32) << 16).view(I16)))
    code.store(address + code.width, (red_green.view(I32) >> 16).view(I16).pick(evens, blue))


def _each_pair(code: Code, canvas: Value, count: Value) -> Iterator[Value]:
    """Code for the address of each two vectors. The last pixels go through a copy."""
    size, spare = 2 * code.width, code.room(2 * code.width)
    whole = count * 4 & -size
    code.copy(spare, canvas + whole, count * 4 - whole)
    with code.loop(count * 4, size) as at:
        yield (at < whole).choose(canvas + at, spare)
    code.copy(canvas + whole, spare, count * 4 - whole)


@routine
def turn_hue(code: Code, canvas: Value, count: Value, turns: Real) -> None:
    fraction = (turns * (0.75 * 32768)).to(I16).spread(2 * code.lanes)
    for address in _each_pair(code, canvas, count):
        own = _load_hues(code, address)
        hue = own.from_zero(own.hue + code.scale_q15(own.chroma * 8, fraction))
        _store_eighths(code, address, [own.top - drop for drop in own.drops(hue)])


@routine
def scale_hsv(
    code: Code, canvas: Value, count: Value, of_hue: Real, of_saturation: Real, of_value: Real
) -> None:
    """Each factor is from 0 to 2."""
    gain = ((of_hue - 1) * 32767).to(I16).spread(2 * code.lanes)
    to_value = (of_value * 16383).to(I16).spread(2 * code.lanes)
    to_chroma = (of_saturation * 16383).to(I16).spread(2 * code.lanes)
    for address in _each_pair(code, canvas, count):
        own = _load_hues(code, address)
        hue = own.from_zero(own.hue)
        value = code.scale_q15(own.top * 2, to_value).at_most(255 * 8)
        # The new chroma at the old value, in 32nds of a level.
        chroma = code.scale_q15(own.chroma * 8, to_chroma).at_most(own.top * 4)
        above, below = (
            [(code.dot_pairs(one & half, other)).to(F32) for half in _lane_masks(code)]
            for one, other in ((value, chroma), (own.top.at_least(1), own.chroma.at_least(1)))
        )
        low, high = ((x * 1024 / y).to(I32) for x, y in zip(above, below, strict=True))
        scale = (low | high << 16).view(I16)
        drops = (
            code.scale_q15(drop * 8, scale) for drop in own.drops(hue + code.scale_q15(hue, gain))
        )
        _store_eighths(code, address, [value - drop for drop in drops])


def _lane_masks(code: Code) -> list[Value]:
    """For the even 16-bit lanes, and for the odd ones."""
    return [code.constant(I16, pair * code.lanes) for pair in ([-1, 0], [0, -1])]
