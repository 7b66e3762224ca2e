"""What one view of one batch will be: a matrix for each sample, and the steps that follow it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loader_client.protocol.errors import LoaderError
from loader_server.kernels import frames, rows
from loader_server.pipeline.program import Program

_IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
Arrays = dict[str, np.ndarray]


@dataclass
class Adjustments:
    """Colour changes in a row, for `colour.adjust`: a row for each, a column for each sample."""

    changes: np.ndarray
    amounts: np.ndarray


# Takes the RGBX canvas, the sample's place in the batch, and the view's output arrays.
CanvasStep = Callable[[np.ndarray, int, Arrays], None]
# Takes the float images as [B, C, H, W], and the view's output arrays.
FloatStep = Callable[[np.ndarray, Arrays], None]


@dataclass
class Plan:
    """Ops change a plan one after another, each for the samples that are `active` for it.

    `matrices` lead from the original image to the frame so far, both counted on pixel edges, and
    `sizes` are that frame's widths and heights. Every op draws its random numbers whether or not
    it is active, so a sample's numbers never depend on the rest of its batch.
    """

    program: Program
    key: int
    positions: np.ndarray
    originals: np.ndarray
    labels: Arrays
    name_of: Callable[[int], str]
    is_trial: bool = False
    normalized: bool = False
    channels: int = 3
    canvas_steps: list[Adjustments | CanvasStep] = field(default_factory=list)
    target_changes: list[int] = field(default_factory=list)
    float_steps: list[FloatStep] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.count = len(self.positions)
        self.matrices = np.empty((self.count, 6))
        self.matrices[:] = _IDENTITY
        self.sizes = self.originals.copy()
        self.everyone = np.ones(self.count, bool)
        self._fences: list[np.ndarray] = []
        self._streams = 0
        self.fence(self.everyone, rows.CONSTANT)

    def uniform(self, count: int) -> np.ndarray:
        """`count` rows of fresh uniform numbers, a column for each sample."""
        self._streams += 1
        return frames.uniform(self.key, self.positions, self._streams, count)

    def generators(self) -> Callable[[int], np.random.Generator]:
        """For the few ops that need more numbers than can be drawn ahead."""
        seeds = self.uniform(2) * 2.0**53
        return lambda sample: np.random.default_rng(seeds[:, sample].astype(np.uint64))

    def move(self, active: np.ndarray, matrix: tuple[Any, ...], size: Any = None) -> None:
        """Follow with a matrix of six numbers or rows, into a frame of `size` (width, height)."""
        moves = np.empty((self.count, 6))
        for column, values in enumerate(matrix):
            moves[:, column] = values
        frames.follow(self.matrices, moves, active)
        if size is not None:
            sizes = np.empty_like(self.sizes)
            sizes[0], sizes[1] = size
            self.sizes = sizes if active is self.everyone else np.where(active, sizes, self.sizes)

    def fence(self, active: np.ndarray, mode: int) -> None:
        """From here on, what lies outside the present frame is padding."""
        fence = np.empty((self.count, 1, 9))
        fence[:, 0, :6], fence[:, 0, 6:8], fence[:, 0, 8] = (
            self.matrices,
            self.sizes.T,
            active * mode,
        )
        self._fences.append(fence)

    def fences(self) -> np.ndarray:
        """From the last to the image's own."""
        return np.concatenate(self._fences[::-1], axis=1)

    def adjust(self, active: np.ndarray, changes: Any, amounts: Any = 0.0) -> None:
        changes = np.atleast_2d(active * changes)
        amounts = np.zeros(changes.shape) + amounts
        last = self.canvas_steps[-1] if self.canvas_steps else None
        if isinstance(last, Adjustments):
            last.changes = np.concatenate([last.changes, changes])
            last.amounts = np.concatenate([last.amounts, amounts])
        else:
            self.canvas_steps.append(Adjustments(changes, amounts))

    def refuse(self, failing: np.ndarray, reason: Callable[[int], str]) -> None:
        if not self.is_trial and failing.any():
            sample = int(failing.argmax())
            raise LoaderError(f"{self.name_of(sample)}: {reason(sample)}")

    def size_text(self, sample: int) -> str:
        return f"{self.sizes[0, sample]:.0f} x {self.sizes[1, sample]:.0f}"


def between(uniform: np.ndarray, interval: Any) -> np.ndarray:
    return interval[0] + uniform * (interval[1] - interval[0])


def tried_rectangles(plan: Plan, scale: Any, ratio: Any) -> np.ndarray:
    """torchvision's ten tries at a rectangle of random area and shape: [2, 10, samples]."""
    uniform = plan.uniform(20)
    areas = between(uniform[:10], scale) * (plan.sizes[0] * plan.sizes[1])
    shapes = np.exp(between(uniform[10:], np.log(ratio)))
    return np.rint(np.sqrt([areas * shapes, areas / shapes]))
