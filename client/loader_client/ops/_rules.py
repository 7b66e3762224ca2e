"""Which chains can be fused, whatever the data. The client cuts a recipe by the same rules by
which the server refuses a chain.
"""

from collections.abc import Sequence
from typing import NamedTuple

from loader_client import ops
from loader_client.ops._base import Op, name_of, walk
from loader_client.ops._effects import Stage
from loader_client.protocol.errors import LoaderError


class Filters(NamedTuple):
    """What a chain's ops say of its one sampling. None is no word."""

    resized: str | None
    turned: str | None
    antialias: bool | None


def flatten(chain: Sequence[Op]) -> list[Op]:
    return [op for op, _ in walk(chain)]


def has_stage(chain: Sequence[Op], stage: Stage) -> bool:
    return any(op._effect.stage & stage for op in flatten(chain))


def has_mosaic(chain: Sequence[Op]) -> bool:
    return any(isinstance(op, ops.Mosaic) for op in flatten(chain))


def check(chain: Sequence[Op]) -> None:
    """All rules, for a chain without Python steps."""
    flat = flatten(chain)
    check_nesting(chain)
    check_order(flat)
    channels_of(chain)
    filters_of(flat)
    fill_of(flat, "image", is_image=True)


def check_nesting(chain: Sequence[Op]) -> None:
    if any(isinstance(op, ops.Views) for op in flatten(chain)):
        raise LoaderError("Views must be the only op. Put the other ops into each view.")
    for op, depth in walk(chain):
        narrows = isinstance(op, ops.Grayscale) and op.num_output_channels == 1
        if depth > 1 and (op._effect.is_once or narrows):
            raise LoaderError(
                f"{name_of(op)} must apply to every sample. Move it out of RandomApply and "
                "RandomChoice."
            )
        if isinstance(op, ops.Mosaic) and op is not chain[0]:
            raise LoaderError(f"Mosaic is the first op, so write it before {name_of(chain[0])}.")
        if op._effect.is_once and sum(type(other) is type(op) for other in chain) > 1:
            raise LoaderError(f"{name_of(op)} stands twice in the ops. Keep one.")
        if len({each._effect.is_mix for each in flatten([op]) if not each._branches()}) > 1:
            raise LoaderError(
                f"{name_of(op)} draws MixUp and CutMix for a whole batch, and other ops for each "
                "sample. Give each kind a choice of its own."
            )


def erases_floats(op: ops.RandomErasing, is_late: bool) -> bool:
    """Whether this erasing cannot be done on the uint8 pixels."""
    return is_late or isinstance(op.value, str) or not all(0 <= value <= 1 for value in op.value)


def check_order(flat: Sequence[Op]) -> bool:
    """True if an op needs the images as floats."""
    final: Op | None = None
    local: Op | None = None
    floats: Op | None = None
    is_late = on_floats = False
    for op in flat:
        effect = op._effect
        pads = isinstance(op, ops.PadToBatch)
        blocker = final or (None if effect.is_mirror or pads else local)
        if effect.stage & Stage.GEOMETRY and isinstance(final, ops.PadToBatch):
            raise LoaderError(f"PadToBatch is the last geometry, so write {name_of(op)} before it.")
        if pads and final and final._effect.warps:
            raise LoaderError(
                f"{name_of(final)} needs samples of one size, so PadToBatch cannot follow it. End "
                "the geometry before it with Letterbox or a crop."
            )
        if effect.stage & Stage.GEOMETRY and blocker and not (effect.warps and blocker is local):
            raise LoaderError(
                f"Geometry runs first, so write {name_of(op)} before {name_of(blocker)}."
            )
        if effect.stage & Stage.COLOUR and floats:
            raise LoaderError(
                f"{name_of(op)} acts on the uint8 pixels, so write it before {name_of(floats)}."
            )
        final = op if isinstance(op, ops.Custom) or effect.warps or pads else final
        local = op if effect.is_local else local
        if isinstance(op, ops.RandomErasing):  # It stays on the grey levels where it can.
            if erases_floats(op, is_late):
                on_floats, floats = True, floats or op
        elif effect.stage & Stage.FLOATS:
            is_late, floats = True, floats or op
            on_floats |= not isinstance(op, ops.Normalize)
    return on_floats


def channels_of(chain: Sequence[Op]) -> int:
    greys = [op.num_output_channels for op in chain if isinstance(op, ops.Grayscale)]
    channels = greys[-1] if greys else 3
    for op in flatten(chain) if channels == 1 else ():
        if any(len(vars(op)[name]) == 3 for name in op._effect.per_channel):
            raise LoaderError(
                f"{name_of(op)} has 3 values, and Grayscale leaves 1 channel. Give 1."
            )
    return channels


def _agreed(flat: Sequence[Op], argument: str, what: str) -> object:
    given = {value: op for op in flat if (value := getattr(op, argument, None)) is not None}
    if len(given) > 1:
        found = " and ".join(f"{name_of(op)} with {value}" for value, op in given.items())
        raise LoaderError(
            f"The image is sampled once, so {what} must agree on {argument}, but these conflict: "
            f"{found}. Give them the same."
        )
    return next(iter(given), None)


def filters_of(flat: Sequence[Op]) -> Filters:
    flat = [op for op in flat if not op._effect.warps]
    resizing = [op for op in flat if not op._effect.can_rotate]
    resized = _agreed(resizing, "interpolation", "all resizes")
    turned = _agreed([op for op in flat if op._effect.can_rotate], "interpolation", "all rotations")
    antialias = _agreed(flat, "antialias", "all ops")
    if "nearest" in (resized, turned):
        _agreed(flat, "interpolation", "with nearest all ops")
    return Filters._make((resized, turned, antialias))


def own_fill(op: Op, key: str, is_image: bool) -> int | tuple[int, ...] | None:
    """The op's fill for this batch key: three levels for an image, and otherwise one number."""
    fill = getattr(op, "fill", None)
    if isinstance(fill, dict):
        fill = fill.get(key, fill.get("image") if is_image else None)
    elif isinstance(op, ops.Mosaic) and not is_image:  # Its grey is no class of a mask.
        return None
    if isinstance(fill, int):
        return (fill,) * 3 if is_image else fill
    return fill if is_image else None


def fill_of(flat: Sequence[Op], key: str, is_image: bool) -> int | tuple[int, ...]:
    """The one value that stands outside the image."""
    chosen: dict[int | tuple[int, ...], str] = {}
    for op in flat:
        pads = not isinstance(op, ops.RandomCrop) or op.padding or op.pad_if_needed
        is_used = pads and getattr(op, "padding_mode", "constant") == "constant"
        fill = None if is_image and op._effect.warps else own_fill(op, key, is_image)
        is_default = (
            isinstance(flat[0], ops.Mosaic) and op is not flat[0] and fill in (0, (0, 0, 0))
        )
        if is_used and fill is not None and not is_default:
            chosen.setdefault(fill, name_of(op))
    if len(chosen) > 1:
        found = " and ".join(f"{name} with {fill}" for fill, name in chosen.items())
        raise LoaderError(
            f"The {key} is sampled once, so it has one fill, but these conflict: {found}. "
            "Give them the same fill."
        )
    return next(iter(chosen), 0)
