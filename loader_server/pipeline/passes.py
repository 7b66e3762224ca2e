"""Cut each sample's geometry into passes, so that it gets the pixels of one op after another.

A pass holds whole-pixel moves around at most one resampling, and has one fill. Its colour steps
follow it, and only a mirror can be moved before those. Whatever does not fit starts a new pass,
which reads the canvas of the one before. No sample's passes depend on the rest of its batch.

The exception is an *open* window, which our own crops and `Mosaic` leave. A rotation or a shrink
joins its resampling, and so sees past the window.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_server.kernels import frames, rotated
from loader_server.kernels.stages import CONSTANT, CUT, MODE
from loader_server.pipeline.fills import Fills
from loader_server.pipeline.filters import Sampling

# A number is the same for all samples, or a row with one for each. Numbers are several of those.
Number = float | np.ndarray
Numbers = Sequence[Number] | np.ndarray
IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
# The nearest pixel to a point on the edge between two is the later one.
_TIE = 1e-6
_UNSET = 0


def fence(matrices: np.ndarray, sizes: np.ndarray, modes: Number) -> np.ndarray:
    """Return a frame for each sample: the matrix into it, its size, and what lies outside it."""
    fences = np.empty((sizes.shape[1], 1, 9))
    fences[:, 0, :6], fences[:, 0, 6:8], fences[:, 0, 8] = matrices, sizes.T, modes
    return fences


@dataclass
class Pass:
    """One drawing of the `active` samples. All other arrays have an entry for each sample too.

    Attributes:
        sizes: A row of the drawn widths, and one of the heights.
        matrices: They lead from the original, or from the canvas before, to the drawn frame.
        fences: The frames outside which there is padding, from the last to that of what is read.
        nudges: How far from its point a mask's nearest pixel is looked for, across and down.
    """

    active: np.ndarray
    sizes: np.ndarray
    matrices: np.ndarray
    fences: np.ndarray
    nudges: np.ndarray
    samplings: list[Sampling]
    fills: list[Fills]
    _stages: dict[tuple[int, bool], np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Whether all samples have the same sampling and fills."""
        samplings, fills = self.samplings, self.fills
        return samplings.count(samplings[0]) == fills.count(fills[0]) == len(fills)

    def stages(self, scale: int = 1, for_masks: bool = False) -> np.ndarray:
        """Return the kernels' stages for a field with `scale` pixels for each of the frame's."""
        if (stages := self._stages.get((scale, for_masks))) is not None:
            return stages
        stages = frames.to_stages(self.matrices * scale, self.fences)
        samplings = self.samplings[:1] if self.is_uniform else self.samplings
        is_nearest = [sampling.sampler == rotated.NEAREST for sampling in samplings]
        if for_masks or any(is_nearest):
            nudges = self.nudges / scale + _TIE if for_masks else np.array([is_nearest]) * _TIE
            is_cut = stages[..., MODE] == CUT
            resampled = np.where(is_cut.any(axis=1), is_cut.argmax(axis=1), -1)
            stages[np.arange(len(stages))[:, None], resampled[:, None], [2, 5]] += nudges.T
        self._stages[scale, for_masks] = stages
        return stages


def _place_in(items: list[Any], item: object) -> int:
    """Return an item's place in a list whose first stands for `_UNSET`, and add it if need be."""
    if item not in items[1:]:
        items.append(item)
    return items.index(item, 1)


class Framing:
    """A batch's geometry so far. Each method changes it for the samples that are `active`.

    Attributes:
        matrices: They lead from each original image to its present frame.
        sizes: A row of those frames' widths, and one of their heights.
        default: The sampling of the ops that name no filter.
        label_fences: The frames outside which labels are cut off, from the first to the last.
    """

    def __init__(self, sizes: np.ndarray, default: Sampling) -> None:
        self.sizes, self.default, self.count = sizes, default, sizes.shape[1]
        self.everyone = np.ones(self.count, bool)
        self.matrices, self._pass_matrices = np.full((2, self.count, 6), IDENTITY)
        self.label_fences, self._has_moved = [fence(IDENTITY, sizes, CONSTANT)], False
        # The rest describes each sample's latest pass, whose sampling and fills are in these lists.
        self._samplings, self._fills = [Sampling(), default], list[Fills]([{}])
        self._sampling, self._fill, self._number = np.zeros((3, self.count), np.int64)
        self._nudges = np.zeros((2, self.count))
        self._flags = flags = np.zeros((5, self.count), bool)
        self._is_open, self._is_coloured, self._is_reframed, self._repeats, self._is_turned = flags
        self._pass_fences = [(self.label_fences[0], self._number.copy())]
        # For each pass, this has the samples that have ended it, with their `_state` at that time.
        self._ended: list[list[tuple[np.ndarray, ...]]] = [[]]

    def move(self, active: np.ndarray, matrix: Numbers, size: Numbers | None = None) -> None:
        """Apply a matrix of six numbers within the latest pass, as a mirror or a window does."""
        moves = np.empty((self.count, 6))
        for column, values in enumerate(matrix):
            moves[:, column] = values
        frames.follow(self.matrices, moves, active)
        frames.follow(self._pass_matrices, moves, active)
        self._has_moved = True
        if size is not None:
            sizes = np.empty_like(self.sizes)
            sizes[0], sizes[1] = size
            self.sizes = sizes if active is self.everyone else np.where(active, sizes, self.sizes)

    def zoom(self, active: np.ndarray, corner: Numbers, extent: Numbers, size: Numbers) -> None:
        """Move the window at `corner` into a frame of `size`. All three are an x and a y."""
        across, down = size[0] / extent[0], size[1] / extent[1]
        self.move(active, (across, 0, -corner[0] * across, 0, down, -corner[1] * down), size)

    def close(self, active: np.ndarray) -> None:
        """Keep later ops from seeing past the present frame."""
        self._is_open &= ~active

    def crop(self, active: np.ndarray, corner: Numbers, size: Numbers) -> None:
        self.close(active)
        active = active & ((self.sizes[0] != size[0]) | (self.sizes[1] != size[1]))
        self._start_pass(active & self._is_coloured)
        self._is_reframed |= active
        self.move(active, (1, 0, -corner[0], 0, 1, -corner[1]), size)

    def pad(self, active: np.ndarray, widths: np.ndarray, mode: int, fills: Fills) -> None:
        """Add the `widths` on the left, at the top, on the right and at the bottom."""
        self._fence_labels(active)
        if mode == CONSTANT:
            self._start_pass(active & self._cannot_fill(fills))
            self._fill[active] = _place_in(self._fills, fills)
        else:
            self._start_pass(active & self._is_coloured)
            self._repeats |= active
        self._fence_pixels(active * mode)
        self._is_reframed |= active
        self.move(active, (1, 0, widths[0], 0, 1, widths[1]), self.sizes + widths[:2] + widths[2:])

    def resize(
        self, active: np.ndarray, size: Numbers, sampling: Sampling, at_corners: bool = False
    ) -> None:
        """Resize the frame. With `at_corners`, masks are sampled at a new pixel's corner."""
        steps = self.sizes / np.array(size).reshape(2, -1)
        closed = active = active & (steps != 1).any(axis=0)
        if self._is_open.any():
            differs = sampling._replace(sampler=self.default.sampler) != self.default
            self.close(active & ((steps < 1).any(axis=0) | self._is_coloured | differs))
            closed = active & ~self._is_open
        self._fence_labels(closed)
        self._fence_pixels(self._start_resampling(closed, self._is_coloured, sampling) * CUT)
        np.copyto(self._nudges, steps / -2 if at_corners else 0.0, where=closed)
        self.zoom(active, (0, 0), self.sizes, size)

    def warp(
        self, active: np.ndarray, matrix: Numbers, sampling: Sampling, fills: Fills, is_soft: bool
    ) -> None:
        """Apply an affine map within the frame. With `is_soft`, its edge is blended with fill."""
        is_blocked = self._cannot_fill(fills)
        self.close(active & (is_blocked | (sampling.sampler != self.default.sampler)))
        if (closed := active & ~self._is_open).any():
            self._fence_labels(closed)
            if sampling.sampler == rotated.BILINEAR and not is_soft:
                sampling = sampling._replace(sampler=rotated.CUT_BILINEAR)
            needs_fence = self._start_resampling(closed, is_blocked, sampling)
            if is_soft:
                self._fence_pixels(closed * CONSTANT)
            self._fence_pixels((closed if is_soft else needs_fence) * CUT, margin=int(is_soft))
            self._fill[closed] = _place_in(self._fills, fills)
            self._is_turned |= closed
        self.move(active, matrix)

    def open(self, active: np.ndarray, fills: Fills) -> None:
        """Start a window that may reach past the frame. It joins a rotation before it."""
        self._fence_labels(active & ~(self._is_open & ~self._is_coloured))
        is_resized = (self._sampling != _UNSET) & ~(self._is_turned | self._is_open)
        self._start_pass(active & (self._cannot_fill(fills) | self._repeats | is_resized))
        needs_fence = active & ~self._is_open & (self._is_reframed | self._is_turned)
        self._fence_pixels(needs_fence * np.where(self._sampling, CONSTANT, CUT))
        self._sampling[active] = _place_in(self._samplings, self.default)
        self._fill[active] = _place_in(self._fills, fills)
        self._is_open |= active

    def fence_window(self, active: np.ndarray) -> None:
        """Leave only fill beyond the present frame, although its window stays open."""
        self._fence_labels(active)
        self._fence_pixels(active * CONSTANT)

    def _fence_labels(self, active: np.ndarray) -> None:
        if self._has_moved and active.any():
            self.label_fences.append(fence(self.matrices, self.sizes, active * CONSTANT))

    def _fence_pixels(self, modes: np.ndarray, margin: int = 0) -> None:
        if modes.any():
            fences = fence(self._pass_matrices, self.sizes, modes)
            if margin:
                fences[:, 0, [2, 5, 6, 7]] += margin, margin, 2 * margin, 2 * margin
            self._pass_fences.append((fences, self._number.copy()))

    def _cannot_fill(self, fills: Fills) -> np.ndarray:
        """Return which samples' passes have other fills, or colour steps that would change them."""
        has_others = (self._fill != _UNSET) & (self._fill != _place_in(self._fills, fills))
        return self._is_coloured | has_others

    def _start_resampling(
        self, active: np.ndarray, is_blocked: np.ndarray, sampling: Sampling
    ) -> np.ndarray:
        """Give these samples a pass with this sampling. Return those whose frame needs a fence."""
        self._start_pass(active & (is_blocked | self._repeats | (self._sampling != _UNSET)))
        self._sampling[active] = _place_in(self._samplings, sampling)
        is_mirrored = (self._pass_matrices[:, 0] < 0) | (self._pass_matrices[:, 4] < 0)
        return active & (self._is_reframed | is_mirrored)

    def _state(self) -> list[np.ndarray]:
        return [self.sizes.T, self._pass_matrices, self._nudges.T, self._sampling, self._fill]

    def _start_pass(self, active: np.ndarray) -> None:
        if not active.any():
            return
        state = [part.copy() for part in self._state()]
        for number in set(self._number[active].tolist()):
            self._ended[number].append((active & (self._number == number), *state))
        self._number[active] = len(self._ended)
        self._ended.append([])
        self._pass_matrices[active], self._flags[:, active] = IDENTITY, False
        self._nudges[:, active] = self._sampling[active] = self._fill[active] = _UNSET
        self._fence_pixels(active * CONSTANT)

    def passes(self) -> list[Pass]:
        return [self._pass(number) for number in range(len(self._ended))]

    def _pass(self, number: int) -> Pass:
        active, state = self._number == number, self._state()
        all_fences, numbers = zip(*self._pass_fences[::-1], strict=True)
        fences = np.concatenate(all_fences, axis=1)
        if len(self._ended) > 1:
            state = [part.copy() for part in state]
            for samples, *ended in self._ended[number]:
                active |= samples
                for part, earlier in zip(state, ended, strict=True):
                    part[samples] = earlier[samples]
            fences[..., MODE] *= np.transpose(numbers) == number
            fences = fences.compress(fences[..., MODE].any(axis=0), axis=1)
        sizes, matrices, nudges, sampling, fill = state
        samplings = [self._samplings[place] for place in sampling.tolist()]
        fills = [self._fills[place] for place in fill.tolist()]
        return Pass(active, sizes.T.copy(), matrices, fences, nudges.T, samplings, fills)
