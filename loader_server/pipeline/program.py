"""Check a chain of ops against the data, once, and note what holds for all its batches."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from loader_client import ops
from loader_client.ops._base import walk
from loader_client.protocol.errors import LoaderError, printable
from loader_server import plugins
from loader_server.sources.mirror import Mirror

FLIPS = (ops.RandomHorizontalFlip, ops.RandomVerticalFlip)
POLICIES = (ops.RandAugment, ops.TrivialAugmentWide)
MIXES = (ops.MixUp, ops.CutMix)
_GEOMETRY = (
    *(ops.Resize, ops.RandomResize, ops.CenterCrop, ops.RandomCrop, ops.RandomResizedCrop, ops.Pad),
    *(ops.Letterbox, ops.RandomAffine, ops.RandomRotation, ops.CropToLandmarks, ops.CropToBox),
    *FLIPS,
    *POLICIES,
)
_COLOUR = (
    *(ops.ColorJitter, ops.Grayscale, ops.RandomGrayscale, ops.GaussianBlur, ops.ToBGR, ops.Custom),
    *POLICIES,
)
_ONCE = (ops.Normalize, ops.NormalizeLandmarks, ops.Heatmaps, ops.OneHotMask, ops.ToBGR)
_NEEDS: dict[type, str] = {
    ops.CropToLandmarks: "landmarks",
    ops.NormalizeLandmarks: "landmarks",
    ops.Heatmaps: "landmarks",
    ops.CropToBox: "box",
    ops.OneHotMask: "mask",
    ops.MixUp: "label",
    ops.CutMix: "label",
}
NEAREST, PLAIN = -1.0, math.inf


@dataclass(frozen=True)
class Data:
    """What a store offers. `labels` is the range of its classes."""

    keys: Collection[str]
    num_landmarks: int
    mirror: Mirror
    labels: range


@dataclass(frozen=True)
class Program:
    """`filter_from` is as `resample.draw` takes it. `affine` holds 3 factors and 3 offsets."""

    chain: Sequence[ops.Op]
    fills: dict[str, Any]
    filter_from: float
    channels: int
    affine: tuple[float, ...]
    on_floats: bool
    mixed_classes: int
    has_plugins: bool

    def find(self, kind: type) -> Any:
        return next((op for op in self.chain if isinstance(op, kind)), None)


def _name(op: ops.Op) -> str:
    return type(op).__name__


def erases_floats(op: Any, late: bool) -> bool:
    """Whether this erasing cannot be done on the uint8 pixels."""
    return late or op.value == "random" or not all(0 <= value <= 1 for value in op.value)


def compile_views(chain: Sequence[ops.Op], data: Data, dtype: str) -> list[Program]:
    views: Sequence[Sequence[ops.Op]] = [chain]
    if len(chain) == 1 and isinstance(chain[0], ops.Views):
        views = chain[0].views
        if any(isinstance(op, MIXES) for op, _ in walk(chain)):
            raise LoaderError("MixUp and CutMix cannot stand in Views, whose views share a label.")
    return [_compile(view, data, dtype) for view in views]


def _compile(chain: Sequence[ops.Op], data: Data, dtype: str) -> Program:
    flat = [op for op, _ in walk(chain)]
    _check_nesting(chain)
    for op in flat:
        _check_data(op, data)
    on_floats = _check_order(flat)
    channels = _channels(chain)
    normalize: Any = next((op for op in chain if isinstance(op, ops.Normalize)), None)
    if dtype == "uint8" and (normalize or on_floats):
        raise LoaderError(
            "dtype=torch.uint8 cannot hold what Normalize, MixUp, CutMix or an erasing with "
            "floats gives. Leave those out, or use a float dtype."
        )
    for op in flat:
        given = {ops.Normalize: ("mean", "std"), ops.RandomErasing: ("value",)}.get(type(op), ())
        if any(len(getattr(op, name)) == 3 for name in given) and channels == 1:
            raise LoaderError(f"{_name(op)} has 3 values, and Grayscale leaves 1 channel. Give 1.")
    normalize = normalize or ops.Normalize(0, 1)
    mean, std = (values * (3 // len(values)) for values in (normalize.mean, normalize.std))
    factors = [normalize.scale / 255 / each for each in std]
    offsets = [0.0 - centre / each for centre, each in zip(mean, std, strict=True)]
    return Program(
        chain=chain,
        fills={
            key: _fill(flat, key) for key in ("image", "target_image", "mask") if key in data.keys
        },
        filter_from=_filter_from(flat),
        channels=channels,
        affine=(*factors, *offsets),
        on_floats=on_floats,
        mixed_classes=_mixed_classes(flat, data),
        has_plugins=any(isinstance(op, ops.Custom) for op in flat),
    )


def _check_nesting(chain: Sequence[ops.Op]) -> None:
    for op, depth in walk(chain):
        if isinstance(op, ops.Views):
            raise LoaderError("Views must be the only op. Put the other ops into each view.")
        narrows = isinstance(op, ops.Grayscale) and op.num_output_channels == 1
        if depth > 1 and (isinstance(op, _ONCE) or narrows):
            raise LoaderError(
                f"{_name(op)} must apply to every sample. Move it out of RandomApply and "
                "RandomChoice."
            )
        if isinstance(op, _ONCE) and sum(type(other) is type(op) for other in chain) > 1:
            raise LoaderError(f"{_name(op)} stands twice in the ops. Keep one.")
        inner = [each for each, _ in walk([op]) if not each._branches()]
        if len({isinstance(each, MIXES) for each in inner}) > 1:
            raise LoaderError(
                f"{_name(op)} draws MixUp and CutMix for a whole batch, and other ops for each "
                "sample. Give each kind a choice of its own."
            )


def _check_data(op: ops.Op, data: Data) -> None:
    needed = _NEEDS.get(type(op))
    if needed and needed not in data.keys:
        raise LoaderError(
            f"{_name(op)} needs {needed}, and this data has only {', '.join(data.keys)}. "
            "`loader-server check --list FILE` shows how the list is read."
        )
    if isinstance(op, FLIPS) and op.p and data.num_landmarks and data.mirror.order is None:
        raise LoaderError(
            f"{_name(op)} needs to know which of the {data.num_landmarks} landmarks swap. Start "
            "the server with --landmark-scheme FILE (a pair a line) or --landmark-scheme none. "
            f"{data.mirror.note}".strip()
        )
    if isinstance(op, MIXES) and {"landmarks", "mask", "box", "target_image"} & set(data.keys):
        raise LoaderError(f"{_name(op)} blends classes, and cannot blend this data's other labels.")
    if isinstance(op, ops.Custom) and op.name not in plugins.LOADED:
        raise LoaderError(
            f"The server has no plugin op {printable(op.name)} (it has: "
            f"{', '.join(plugins.LOADED) or 'none'}). Start it with --plugin FILE, or pass "
            'server_args=["--plugin", FILE].'
        )


def _check_order(flat: list[ops.Op]) -> bool:
    """Refuse an order that would run otherwise than it is written. True if an op needs floats."""
    custom: ops.Op | None = None
    local: ops.Op | None = None
    floats: ops.Op | None = None
    late = on_floats = False
    for op in flat:
        blocker = custom or (None if isinstance(op, FLIPS) else local)
        if isinstance(op, _GEOMETRY) and blocker:
            raise LoaderError(f"Geometry runs first, so write {_name(op)} before {_name(blocker)}.")
        if isinstance(op, _COLOUR) and floats:
            raise LoaderError(
                f"{_name(op)} acts on the uint8 pixels, so write it before {_name(floats)}."
            )
        if isinstance(op, ops.Custom):
            custom = op
        if isinstance(op, (ops.GaussianBlur, ops.RandomErasing, ops.CutMix)):
            local = op
        if isinstance(op, MIXES) or isinstance(op, ops.RandomErasing) and erases_floats(op, late):
            on_floats, floats = True, floats or op
        if isinstance(op, (ops.Normalize, *MIXES)):
            late, floats = True, floats or op
    return on_floats


def _channels(chain: Sequence[ops.Op]) -> int:
    greys = [op.num_output_channels for op in chain if isinstance(op, ops.Grayscale)]
    return greys[-1] if greys else 3


def _fill(flat: list[Any], key: str) -> Any:
    """The one value that stands outside the image for this key."""
    chosen: dict[Any, str] = {}
    for op in flat:
        fill = getattr(op, "fill", None)
        pads = not isinstance(op, ops.RandomCrop) or op.padding or op.pad_if_needed
        if not pads or getattr(op, "padding_mode", "constant") != "constant":
            continue
        if isinstance(fill, dict):
            fill = fill.get(key, fill.get("image") if key == "target_image" else None)
        if fill is None or key == "mask" and not isinstance(fill, int):
            continue
        chosen.setdefault(
            (fill,) * 3 if key != "mask" and isinstance(fill, int) else fill, _name(op)
        )
    if len(chosen) > 1:
        found = " and ".join(f"{name} with {fill}" for fill, name in chosen.items())
        raise LoaderError(
            f"The {key} is sampled once, so it has one fill, but these conflict: {found}. "
            "Give them the same fill."
        )
    return next(iter(chosen), 0 if key == "mask" else (0, 0, 0))


def _filter_from(flat: list[ops.Op]) -> float:
    modes, filters = (
        {getattr(op, name, None) for op in flat} - {None} for name in ("interpolation", "antialias")
    )
    if len(modes) > 1 or len(filters) > 1:
        raise LoaderError(
            "The image is sampled once, so all ops must agree on interpolation and antialias."
        )
    if "nearest" in modes:
        return NEAREST
    return PLAIN if False in filters else 1.15 if filters else 1.5


def _mixed_classes(flat: list[ops.Op], data: Data) -> int:
    mixes = [op for op in flat if isinstance(op, MIXES)]
    counts = {op.num_classes for op in mixes if op.num_classes} or {data.labels.stop}
    if mixes and (len(counts) > 1 or min(counts) < data.labels.stop or data.labels.start < 0):
        raise LoaderError(
            f"{_name(mixes[0])} needs one num_classes and classes from 0 up to it. The data's run "
            f"from {data.labels.start} to {data.labels.stop - 1}."
        )
    return min(counts) if mixes else 0
