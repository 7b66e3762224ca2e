"""What is recorded of an image (a `Window` and a `Table`), and how the server's kernels draw it.

The kernels load on first use, as numba is slow to import.
"""

import ctypes
import functools
import mmap
import resource
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from loader_server import kernels
from loader_server.kernels.records import SLACK, SOURCE, UNIT_HEIGHT, UNIT_WIDTH
from loader_server.pages import MADV_POPULATE_READ

_KERNELS = (
    *("resample.draw", "resample.draw_upright", "resample.filter_axes", "resample.draw_cut"),
    *("taps.fill_table", "bilinear.draw", "precise.draw", "emit.emit_run", "canvases.look_up"),
)
_BLOCK_KERNELS = "blocks.decode", "blocks.encode"
_AS_THEY_ARE = 1.0, 1.0, 1.0, 0.0, 0.0, 0.0
# Random arguments would otherwise let the memory of operations grow without end.
_MOST_REMEMBERED = 16
_PLAIN_TYPES = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.memory_format}


class RgbPixels(NamedTuple):
    """An RGB image's pixels, which never change."""

    address: int  # It is 0 in a placeholder, until exact pixels or blocks are chosen.
    width: int
    height: int
    unit: int  # The bytes in a unit of the block code, or 0 for plain rows.
    owner: Any  # An entry of the image cache, or an array of this process's own.

    @classmethod
    def empty(cls, width: int, height: int) -> "RgbPixels":
        memory = np.empty(3 * width * height + SLACK, np.uint8)
        return cls(memory.ctypes.data, width, height, 0, memory)

    @classmethod
    def copy_of(cls, rows: np.ndarray) -> "RgbPixels":
        pixels = cls.empty(rows.shape[1], rows.shape[0])
        pixels.rows()[:] = rows
        return pixels

    @property
    def is_private(self) -> bool:
        return isinstance(self.owner, np.ndarray)

    @property
    def stride(self) -> int:
        """The bytes in a row of pixels, or in a row of units."""
        return -(-self.width // UNIT_WIDTH) * self.unit or 3 * self.width

    def rows(self) -> np.ndarray:
        """Return plain rows as an array of [H, W, 3]."""
        memory = self.owner if self.is_private else self.owner.pixels()
        return memory[: 3 * self.width * self.height].reshape(self.height, self.width, 3)


class Window(NamedTuple):
    """A crop, at most one resize, a further crop and mirrors, in this order.

    `box` is resized to the size `scaled`, and `part` of that is kept. Both are a left, a top, a
    width and a height. In a shrunk copy, those of `box` are fractions.
    """

    pixels: RgbPixels
    box: tuple[Any, ...]
    filter: str  # It is "" if there is no resize.
    scaled: tuple[int, int]
    part: tuple[int, int, int, int]
    flips_x: bool
    flips_y: bool

    @classmethod
    def whole(cls, pixels: RgbPixels, filter: str = "") -> "Window":
        box = 0, 0, pixels.width, pixels.height
        return cls(pixels, box, filter, box[2:], box, False, False)

    @property
    def size(self) -> tuple[int, int]:
        return self.part[2:]

    @property
    def is_exact(self) -> bool:
        """Whether the window shows plain rows as they are."""
        return not (self.filter or self.pixels.unit)

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "Window":
        """Return a part of the window. The box must lie within it."""
        x, y, width, height = self.part
        x += width - right if self.flips_x else left
        y += height - bottom if self.flips_y else top
        return Window(*self[:4], (x, y, right - left, bottom - top), *self[5:])

    def resized(self, size: tuple[int, int], filter: str) -> "Window":
        """Add the window's one resize. Filters are symmetric, so the mirrors may stay last."""
        return Window(self.pixels, self.part, filter, size, (0, 0, *size), *self[5:])

    def mirrored(self, across: bool, down: bool) -> "Window":
        return Window(*self[:5], self.flips_x != across, self.flips_y != down)

    def view(self) -> np.ndarray:
        """Return an exact window's levels as an array of [H, W, 3], without a copy."""
        x, y, width, height = self.part
        rows = self.pixels.rows()[y : y + height, x : x + width]
        return rows[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1]


def key_of(value: Any) -> Any:
    """Return a value that is equal only for arguments that have the same effect."""
    kind = type(value)
    if kind in _PLAIN_TYPES or isinstance(value, np.number):
        return kind, repr(value)  # 0.0 equals -0.0.
    if kind is tuple or kind is list:
        is_flat = _PLAIN_TYPES.issuperset(map(type, value))
        return kind, *(value if is_flat else map(key_of, value))
    is_small_tensor = kind is torch.Tensor and value.numel() <= 3 and not value.requires_grad
    if is_small_tensor or kind is np.ndarray and value.size <= 3:
        return kind, value.dtype, value.shape, key_of(value.tolist())
    raise TypeError("it is neither a plain value nor one number for each channel")


class TableStep(NamedTuple):
    """What an operation gives."""

    table: "Table"
    kind: type  # The class of the result.
    is_in_place: bool  # The result has its input's memory.
    is_input: bool  # The result is the very object that the operation was given.


class Table:
    """What arithmetic makes of each grey level. `ramp` has the real tensor's type and layout.

    An operation that treats each value alone is recorded by running it on this small image of all
    256 levels. The result is torch's own, bit for bit, and is found once for the same arguments.
    """

    def __init__(self, ramp: torch.Tensor) -> None:
        self.ramp, self.dtype, self.is_packed = ramp, ramp.dtype, not ramp.is_contiguous()
        self._steps: dict[Hashable, TableStep | None] = {}

    def after(
        self, key: Hashable, operation: Callable[[Any], object], kind: type = torch.Tensor
    ) -> TableStep | None:
        """Return what the operation gives for a tensor of this class, or None if it cannot tell."""
        try:
            return self._steps[key]
        except KeyError:
            if len(self._steps) > _MOST_REMEMBERED:
                self._steps.clear()
            step = self._steps[key] = self._try(operation, self.ramp.clone().as_subclass(kind))
            return step

    def _try(self, operation: Callable[[Any], object], ramp: torch.Tensor) -> TableStep | None:
        try:
            result = operation(ramp)
        except Exception:  # The operation then runs on real pixels, and raises its own error.
            return None
        if not isinstance(result, torch.Tensor) or result.shape != ramp.shape:
            return None
        if not result.is_cpu or result.is_complex() or result.layout != torch.strided:
            return None
        is_in_place, table = result.data_ptr() == ramp.data_ptr(), result.as_subclass(torch.Tensor)
        return TableStep(Table(table), type(result), is_in_place, result is ramp)

    @functools.cached_property
    def stacked(self) -> "Table":
        return Table(self.ramp.contiguous()[None])

    @functools.cached_property
    def values(self) -> torch.Tensor:
        """The value of each level in each channel, as [3, 256]."""
        return self.ramp.reshape(3, 256).contiguous()

    @functools.cached_property
    def words(self) -> np.ndarray:
        return words_of(self.values)

    @functools.cached_property
    def terms(self) -> tuple[float, ...] | None:
        """Three factors and three offsets that give float32 values to a few bits, if any do."""
        if self.dtype != torch.float32:
            return None
        values = self.values.numpy().astype(np.float64)
        if not np.isfinite(values).all():
            return None
        factors, offsets = (values[:, 255:] - values[:, :1]) / 255, values[:, :1]
        error = np.abs(np.arange(256) * factors + offsets - values).max()
        is_line = error <= 1e-6 * np.abs(values).max()
        return (*factors.ravel(), *offsets.ravel()) if is_line else None

    @functools.cached_property
    def keeps_levels(self) -> bool:
        return self.dtype == torch.uint8 and bool((self.words == np.arange(256)).all())


def words_of(tensor: torch.Tensor) -> np.ndarray:
    """View a tensor as unsigned integers.

    `Tensor.numpy` refuses some types, and would forbid the user to resize the tensor later.
    """
    size = tensor.element_size()
    interface = {"version": 3, "data": (tensor.data_ptr(), False), "typestr": f"<u{size}"}
    interface |= {"shape": tuple(tensor.shape), "strides": tuple(size * n for n in tensor.stride())}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


RAMP = np.arange(256, dtype=np.uint8).repeat(3).reshape(16, 16, 3)
LEVELS = Table(torch.from_numpy(RAMP).permute(2, 0, 1))
PLANAR_LEVELS = Table(LEVELS.ramp.contiguous())


@functools.cache
def load_kernels(with_blocks: bool) -> str:
    """Load the kernels into this process. Return why that failed, or "" if it did not."""
    try:
        kernels.load(_KERNELS + _BLOCK_KERNELS if with_blocks else _KERNELS)
        _filter_arguments("bilinear")
        if with_blocks:
            blocks_of(RgbPixels.copy_of(np.zeros((1, 1, 3), np.uint8)))
    except Exception as error:
        return (
            f"The loader's compiled kernels cannot be loaded ({type(error).__name__}: {error}), so "
            "it goes on at torch's speed. Run `loader-server compile` to see why."
        )
    return ""


@functools.cache
def _filter_arguments(name: str) -> tuple[np.ndarray, int, float]:
    from loader_server.pipeline import filters

    return filters.of_resize(name).arguments


def blocks_of(pixels: RgbPixels) -> RgbPixels:
    from loader_server.codecs import blocks

    codec = blocks.codec_for(rows := pixels.rows())
    memory = np.append(codec.encode(rows, 0), np.zeros(SLACK, np.uint8))
    return RgbPixels(memory.ctypes.data, pixels.width, pixels.height, codec.unit, memory)


def _stages(window: Window) -> tuple[float, ...]:
    """Return the two rows that lead from the output to the resized box, and on to the pixels."""
    (left, top, width, height), (x, y, across, down) = window.box, window.part
    step_x, step_y = width / window.scaled[0], height / window.scaled[1]
    start_x, start_y = (x + across * window.flips_x) * step_x, (y + down * window.flips_y) * step_y
    step_x, step_y = -step_x if window.flips_x else step_x, -step_y if window.flips_y else step_y
    return (
        *(step_x, 0, start_x, 0, step_y, start_y, width, height, kernels.stages.CUT),
        *(1, 0, left, 0, 1, top, *window.pixels[1:3], kernels.stages.CONSTANT),
    )


class _PageMapper:
    """Maps the cache's pages ahead of the kernels, while this process still lacks many of them.

    A new worker would otherwise stop at a fault every 64 kB, and lose the kernels' prefetching.
    """

    def __init__(self) -> None:
        self._advise = ctypes.CDLL(None).madvise
        self._advise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        self._calls_to_skip = 0

    def map_in(self, windows: Sequence[Window]) -> None:
        self._calls_to_skip -= 1
        if self._calls_to_skip > 0:
            return
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for pixels, (_, top, _, height), *_ in windows:
            if not pixels.is_private:
                rows = UNIT_HEIGHT if pixels.unit else 1
                start = pixels.address + int(top) // rows * pixels.stride
                before = start % mmap.PAGESIZE
                length = before + int(height) // rows * pixels.stride
                self._advise(start - before, length, MADV_POPULATE_READ)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        self._calls_to_skip = 8 if 4 * faults < len(windows) else 0


_PAGES = _PageMapper()


def _resample(windows: Sequence[Window], targets: Sequence[tuple]) -> None:
    """Draw windows that share a filter. Each target is a row of `kernels.emit.TARGET`."""
    _PAGES.map_in(windows)
    coded = [window.pixels for window in windows if window.pixels.unit]
    area = max(((p.width + UNIT_WIDTH) * (p.height + UNIT_HEIGHT) for p in coded), default=0)
    decoded = np.empty(3 * area + 2 * SLACK, np.uint8)
    room, sources = decoded.ctypes.data, [window.pixels for window in windows]
    kernels.resample.draw(
        np.array([(*p[:3], p.stride, p.unit, room, 1, 1, 0, 0) for p in sources], SOURCE),
        np.array([_stages(window) for window in windows], np.float64).reshape(-1, 2, 9),
        np.array(list(targets), kernels.emit.TARGET),
        *(0, len(windows), 0, 0),
        *_filter_arguments(windows[0].filter or "bilinear"),
        np.zeros(1, np.int64),
    )


def drawn(window: Window) -> RgbPixels:
    """Return the window's levels as plain rows of their own."""
    pixels = RgbPixels.empty(*window.size)
    if window.is_exact:  # numpy is slow to copy mirrored pixels.
        kernels.canvases.look_up(window.view(), LEVELS.words, pixels.rows().transpose(2, 0, 1))
    else:
        target = pixels.address, *window.size, 3, kernels.emit.UINT8, 1, _AS_THEY_ARE
        _resample([window], [target])
    return pixels


def levels_of(window: Window) -> np.ndarray:
    """Return the window's levels as [H, W, 3]. Each row is contiguous, and may be the cache's."""
    return window.view() if window.is_exact and not window.flips_x else drawn(window).rows()


def draw_into(out: torch.Tensor, windows: Sequence[Window], tables: Sequence[Table]) -> None:
    """Fill `out`, which is [N, 3, H, W] and either contiguous or channels-last."""
    start, step, is_packed = out.data_ptr(), out[0].nbytes, not out.is_contiguous()
    direct: dict[str, list[tuple[Window, tuple]]] = defaultdict(list)
    words = words_of(out)
    for index, (window, table) in enumerate(zip(windows, tables, strict=True)):
        if window.is_exact and table.keeps_levels and is_packed:
            words[index].transpose(1, 2, 0)[:] = levels_of(window)
        elif window.is_exact or not (table.terms or table.keeps_levels):
            levels = window.view() if window.is_exact else levels_of(window)
            kernels.canvases.look_up(levels, table.words, words[index])
        else:
            dtype = kernels.emit.FLOAT32 if table.terms else kernels.emit.UINT8
            target = (*window.size, 3, dtype, is_packed, table.terms or _AS_THEY_ARE)
            direct[window.filter].append((window, (start + index * step, *target)))
    for pairs in direct.values():
        _resample(*zip(*pairs, strict=True))
