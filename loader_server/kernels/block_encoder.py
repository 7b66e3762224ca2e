"""Encode pixels in the block code, whose layout `codecs.blocks` describes."""

from __future__ import annotations

from collections.abc import Sequence

from loader_server.kernels.code import Code, routine
from loader_server.kernels.compiler import kernel
from loader_server.kernels.units import (
    CHROMA_ENDS,
    CHROMA_STEPS,
    COLOUR_BYTES,
    LUMA_ENDS,
    UNIT_HEIGHT,
    UNIT_WIDTH,
)
from loader_server.kernels.vector import F32, I8, I16, I32, Value, total

# Half of a unit is encoded at a time.
_LANES = UNIT_WIDTH // 2
_PLANE = UNIT_HEIGHT * UNIT_WIDTH * 4


def _fit(rows: Sequence[Value], width: int, bits: int) -> tuple[Value, Value]:
    """Code blocks of four rows by `width` lanes. Returns each column's steps, and each one's ends.

    The steps between the least and the greatest value are found, the ends are fitted to those by
    least squares, and the steps are found again.
    """
    most, count = (1 << bits) - 1, 4 * width

    def summed(values: Sequence[Value]) -> Value:
        return total(values).across(Value.__add__, width)

    def steps_in(low: Value, high: Value) -> list[Value]:
        scale = low.like(most) / (high - low).at_least(1e-3)
        return [((row - low) * scale + 0.5).within(0, most).floor() for row in rows]

    low, high = (
        pick(pick(rows[0], rows[1]), pick(rows[2], rows[3])).across(pick, width)
        for pick in (Value.at_most, Value.at_least)
    )
    steps = steps_in(low, high)
    step_sum, level_sum = summed(steps), summed(rows)
    spread = summed([step * step for step in steps]) * count - step_sum * step_sum
    together = summed([step * row for step, row in zip(steps, rows, strict=True)]) * count
    slope = (spread > 0).choose((together - step_sum * level_sum) / spread, 0.0)
    start = (level_sum - slope * step_sum) * (1 / count)
    low = (start + 0.5).within(0, 255).floor()
    high = (start + slope * most + 0.5).within(low, 255).floor()
    packed = total(step.to(I32) << bits * y for y, step in enumerate(steps_in(low, high)))
    ends = low.to(I32) | (high - low).to(I32) << 8
    return packed, ends.pick(range(0, _LANES, width)).to(I16)


def _to_planes(code: Code, planes: Value, pixels: Value, stride: Value) -> None:
    """A unit as floats: its luma, its blue and its red, each row after row."""
    with code.loop(stride.like(2 * UNIT_HEIGHT)) as half:
        taken = code.load(pixels + (half >> 1) * stride + (half & 1) * 3 * _LANES, I8, 3 * _LANES)
        red, green, blue = (taken.pick(range(at, 3 * _LANES, 3)).to(I32).to(F32) for at in range(3))
        luma = green + (red - green) * 0.299 + (blue - green) * 0.114
        for at, values in enumerate((luma, blue - luma, red - luma)):
            code.store(planes + at * _PLANE + half * _LANES * 4, values)


def _encode_luma(code: Code, unit: Value, planes: Value) -> None:
    with code.loop(unit.like(4)) as quarter:
        start = planes + ((quarter >> 1) * 4 * UNIT_WIDTH + (quarter & 1) * _LANES) * 4
        rows = [code.load(start + y * UNIT_WIDTH * 4, F32, _LANES) for y in range(4)]
        steps, ends = _fit(rows, 8, 4)
        code.store(unit + quarter * _LANES * 2, steps.to(I16))
        code.store(unit + LUMA_ENDS + quarter * 4, ends)


def _encode_chroma(code: Code, unit: Value, planes: Value) -> None:
    code.store(unit + CHROMA_STEPS, code.constant(I16, [0] * _LANES))
    with code.loop(unit.like(2)) as plane:
        start, rows = planes + (plane + 1) * _PLANE, []
        scale = plane.equals(0).choose(code.constant(F32, 0.25 / 1.772), 0.25 / 1.402)
        for y in range(0, UNIT_HEIGHT, 2):
            upper, lower = (
                code.load(start + at * UNIT_WIDTH * 4, F32, UNIT_WIDTH) for at in (y, y + 1)
            )
            even, odd = ((upper + lower).pick(range(at, UNIT_WIDTH, 2)) for at in (0, 1))
            rows.append((even + odd) * scale + 128)
        steps, ends = _fit(rows, 4, 2)
        others = code.load(unit + CHROMA_STEPS, I16, _LANES)
        code.store(unit + CHROMA_STEPS, others | steps.to(I16) << (plane * 8).to(I16))
        code.store(unit + CHROMA_ENDS + plane * 8, ends)


@routine
def _encode(code: Code, out: Value, pixels: Value, across: Value, down: Value, size: Value) -> None:
    stride, planes = across * (3 * UNIT_WIDTH), code.room(3 * _PLANE)
    with code.loop(down) as y, code.loop(across) as x:
        unit = out + (y * across + x) * size
        _to_planes(code, planes, pixels + y * UNIT_HEIGHT * stride + x * (3 * UNIT_WIDTH), stride)
        _encode_luma(code, unit, planes)
        with code.when(size.equals(COLOUR_BYTES)):
            _encode_chroma(code, unit, planes)


@kernel("void(int64, int64, int64, int64, int64)")
def encode(out: int, pixels: int, across: int, down: int, size: int) -> None:
    """From RGB rows that are padded to whole units, to units of `size` bytes."""
    _encode(out, pixels, across, down, size)
