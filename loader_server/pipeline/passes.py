"""Cut each sample's geometry into passes, so that it gets the pixels of one op after another.

A pass holds whole-pixel moves around at most one resampling, and has one fill. Its colour steps
follow it, and only a mirror can be moved before those. Whatever does not fit starts a new pass,
which reads the canvas of the one before. No sample's passes depend on the rest of its batch.

The exception is an *open* window, which our own crops and `Mosaic` leave. A rotation or a shrink
joins its resampling, and so sees past the window.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

from loader_server.kernels import frames, rotated, stages
from loader_server.pipeline.fills import Fills
from loader_server.pipeline.filters import Sampling

IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
# The nearest pixel to a point on the edge between two is the later one.
_TIE = 1e-6
_NONE = 0


def fence(matrices: np.ndarray, sizes: np.ndarray, modes: float | np.ndarray) -> np.ndarray:
    """Return a frame for each sample: the matrix into it, its size, and what lies outside it."""
    made = np.empty((sizes.shape[1], 1, 9))
    made[:, 0, :6], made[:, 0, 6:8], made[:, 0, 8] = matrices, sizes.T, modes
    return made


@dataclass
class Pass:
    """One drawing of the `active` samples. All other arrays have an entry for each sample too.

    Attributes:
        sizes: A row of the drawn widths, and one of the heights.
        matrices: From the original, or from the canvas before, to the drawn frame.
        clips: The fences, from the last to that of what is read.
        nudges: How far a nearest pixel is looked for from its point, across and down.
    """

    active: np.ndarray
    sizes: np.ndarray
    matrices: np.ndarray
    clips: np.ndarray
    nudges: np.ndarray
    samplings: list[Sampling]
    fills: list[Fills]
    _scaled: dict[int, np.ndarray] = field(default_factory=dict)
    _nearest: dict[int, np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Whether all samples have the same sampling and fills."""
        return (
            self.samplings.count(self.samplings[0])
            == self.fills.count(self.fills[0])
            == len(self.fills)
        )

    def stages(self, scale: int = 1) -> np.ndarray:
        """Return the stages for an image that has `scale` pixels for each of the frame's."""
        if scale not in self._scaled:
            made = frames.to_stages(self.matrices * scale, self.clips)
            distinct = self.samplings[:1] if self.is_uniform else set(self.samplings)
            if any(each.sampler == rotated.NEAREST for each in distinct):
                is_nearest = [each.sampler == rotated.NEAREST for each in self.samplings]
                _nudge(made, np.full((2, 1), _TIE) * is_nearest)
            self._scaled[scale] = made
        return self._scaled[scale]

    def plane_stages(self, scale: int) -> np.ndarray:
        """Return the same for a field that always takes the nearest pixel."""
        if scale not in self._nearest:
            made = self._nearest[scale] = frames.to_stages(self.matrices * scale, self.clips)
            _nudge(made, self.nudges / scale + _TIE)
        return self._nearest[scale]


def _nudge(made: np.ndarray, nudges: np.ndarray) -> None:
    """Shift the points within the frame that is resampled."""
    is_cut = made[..., stages.MODE] == stages.CUT
    rows = np.where(is_cut.any(axis=1), is_cut.argmax(axis=1), -1)
    made[np.arange(len(made))[:, None], rows[:, None], [2, 5]] += nudges.T


class Passes:
    """The passes in the making. Each sample has one that is still being added to.

    A method that may start a pass takes the present frames' `sizes`.
    """

    def __init__(self, sizes: np.ndarray, default: Sampling) -> None:
        count = sizes.shape[1]
        self._matrices = np.empty((count, 6))
        self._matrices[:] = IDENTITY
        self._default, self._nudges = default, np.zeros((2, count))
        # A sample's sampling and fills are places in these lists, and `_NONE` until it has any.
        self._samplings, self._fills = [Sampling(), default], list[Fills]([{}])
        self._sampling, self._fill, self._number = np.zeros((3, count), np.int64)
        flags = np.zeros((5, count), bool)
        self.is_open, self.is_coloured, self._is_reframed, self._repeats, self._is_turned = flags
        self._flags = flags
        self._fences = [(fence(self._matrices, sizes, stages.CONSTANT), self._number.copy())]
        # For each pass, the samples that have ended it, with what they had then.
        self._ended: list[list[tuple[np.ndarray, ...]]] = [[]]

    def __len__(self) -> int:
        return len(self._ended)

    def move(self, moves: np.ndarray, active: np.ndarray) -> None:
        frames.follow(self._matrices, moves, active)

    def _fence(self, sizes: np.ndarray, modes: np.ndarray, margin: int = 0) -> None:
        if modes.any():
            made = fence(self._matrices, sizes, modes)
            if margin:
                made[:, 0, [2, 5, 6, 7]] += margin, margin, 2 * margin, 2 * margin
            self._fences.append((made, self._number.copy()))

    def _state(self, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
        return sizes.T, self._matrices, self._nudges.T, self._sampling, self._fill

    def _start_anew(self, which: np.ndarray, sizes: np.ndarray) -> None:
        if not which.any():
            return
        state = [part.copy() for part in self._state(sizes)]
        for number in set(self._number[which].tolist()):
            self._ended[number].append((which & (self._number == number), *state))
        self._number[which] = len(self._ended)
        self._ended.append([])
        self._matrices[which], self._nudges[:, which], self._flags[:, which] = IDENTITY, 0, False
        self._sampling[which] = self._fill[which] = _NONE
        self._fence(sizes, which * stages.CONSTANT)

    def _place_of(self, fills: Fills) -> int:
        if fills not in self._fills[1:]:
            self._fills.append(fills)
        return self._fills.index(fills, 1)

    def _fills_otherwise(self, place: int) -> np.ndarray:
        return (self._fill != _NONE) & (self._fill != place)

    def _resample(self, which: np.ndarray, sampling: Sampling) -> None:
        if sampling not in self._samplings[1:]:
            self._samplings.append(sampling)
        self._sampling[which] = self._samplings.index(sampling, 1)

    def crop(self, active: np.ndarray, sizes: np.ndarray) -> None:
        self._start_anew(active & self.is_coloured, sizes)
        self._is_reframed |= active

    def pad(self, active: np.ndarray, sizes: np.ndarray, mode: int, fills: Fills) -> None:
        if mode == stages.CONSTANT:
            place = self._place_of(fills)
            self._start_anew(active & (self.is_coloured | self._fills_otherwise(place)), sizes)
            self._fill[active] = place
        else:
            self._start_anew(active & self.is_coloured, sizes)
            self._repeats |= active
        self._fence(sizes, active * mode)
        self._is_reframed |= active

    def _cut(self, which: np.ndarray, sizes: np.ndarray, is_blocked: np.ndarray) -> np.ndarray:
        """Get these samples ready for a resampling. Return those whose frame needs a fence."""
        self._start_anew(which & (is_blocked | self._repeats | (self._sampling != _NONE)), sizes)
        is_mirrored = (self._matrices[:, 0] < 0) | (self._matrices[:, 4] < 0)
        return which & (self._is_reframed | is_mirrored)

    def resize(
        self, active: np.ndarray, sizes: np.ndarray, sampling: Sampling, nudges: np.ndarray | float
    ) -> None:
        """These samples must not be open."""
        self._fence(sizes, self._cut(active, sizes, self.is_coloured) * stages.CUT)
        self._resample(active, sampling)
        np.copyto(self._nudges, nudges, where=active)

    def stay_open(self, active: np.ndarray, sampling: Sampling, fills: Fills | None) -> None:
        """Close the windows that cannot take in a resize or, with `fills`, a rotation."""
        default, closes = self._default, self.is_coloured
        if fills is None:
            fits = sampling._replace(sampler=default.sampler) == default
        else:
            fits = sampling.sampler == default.sampler
            closes = closes | self._fills_otherwise(self._place_of(fills))
        self.is_open &= ~(active & closes if fits else active)

    def warp(
        self, active: np.ndarray, sizes: np.ndarray, sampling: Sampling, fills: Fills, is_soft: bool
    ) -> None:
        """These samples must not be open. With `is_soft`, the filter blends the edge with fill."""
        place = self._place_of(fills)
        is_fenced = self._cut(active, sizes, self.is_coloured | self._fills_otherwise(place))
        if is_soft:
            self._fence(sizes, active * stages.CONSTANT)
        elif sampling.sampler == rotated.BILINEAR:
            sampling = sampling._replace(sampler=rotated.CUT_BILINEAR)
        self._fence(sizes, (active if is_soft else is_fenced) * stages.CUT, margin=int(is_soft))
        self._resample(active, sampling)
        self._fill[active] = place
        self._is_turned |= active

    def open(self, active: np.ndarray, sizes: np.ndarray, fills: Fills) -> None:
        """Start a window that may reach past the frame. It joins a rotation before it."""
        place, was_open = self._place_of(fills), self.is_open.copy()
        is_resized = (self._sampling != _NONE) & ~(self._is_turned | was_open)
        is_blocked = self.is_coloured | self._repeats | self._fills_otherwise(place) | is_resized
        self._start_anew(active & is_blocked, sizes)
        is_fenced = active & ~self.is_open & (self._is_reframed | self._is_turned)
        self._fence(sizes, is_fenced * np.where(self._sampling, stages.CONSTANT, stages.CUT))
        self._resample(active, self._default)
        self._fill[active] = place
        self.is_open |= active

    def fence_frame(self, active: np.ndarray, sizes: np.ndarray) -> None:
        """Fill outside the present frame, though its window is open."""
        self._fence(sizes, active * stages.CONSTANT)

    def finish(self, sizes: np.ndarray) -> list[Pass]:
        return [self._finished(number, sizes) for number in range(len(self))]

    def _finished(self, number: int, sizes: np.ndarray) -> Pass:
        active, state = self._number == number, self._state(sizes)
        clips = np.concatenate([made for made, _ in self._fences[::-1]], axis=1)
        if len(self) > 1:
            state = tuple(part.copy() for part in state)
            for which, *ended in self._ended[number]:
                active |= which
                for part, then in zip(state, ended, strict=True):
                    part[which] = then[which]
            clips[..., stages.MODE] *= (
                np.transpose([own for _, own in self._fences[::-1]]) == number
            )
            clips = clips.compress(clips[..., stages.MODE].any(axis=0), axis=1)
        drawn, matrices, nudges, samplings, fills = state
        return Pass(
            *(active, np.ascontiguousarray(drawn.T), matrices, clips, nudges.T),
            [self._samplings[place] for place in samplings.tolist()],
            [self._fills[place] for place in fills.tolist()],
        )
