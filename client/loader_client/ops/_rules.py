"""Which chains can run natively, whatever the data. The client cuts a recipe by the same rules by
which the server refuses a chain.
"""

from collections.abc import Sequence

from loader_client import ops
from loader_client.ops._base import Op, name_of, walk
from loader_client.ops._effects import Stage
from loader_client.protocol.errors import LoaderError


def flatten(chain: Sequence[Op]) -> list[Op]:
    return [op for op, _ in walk(chain)]


def has_stage(chain: Sequence[Op], stage: Stage) -> bool:
    return any(op._effect.stage & stage for op in flatten(chain))


def has_mosaic(chain: Sequence[Op]) -> bool:
    return any(isinstance(op, ops.Mosaic) for op in flatten(chain))


def check(chain: Sequence[Op]) -> None:
    """All rules, for a chain without Python steps."""
    check_nesting(chain)
    check_order(flatten(chain))
    channels_of(chain)


def check_nesting(chain: Sequence[Op]) -> None:
    if any(isinstance(op, ops.Views) for op in flatten(chain)):
        raise LoaderError("Views must be the only op. Put the other ops into each view.")
    first = next((op for op in chain if op._effect.stage is not Stage.LABELS), None)
    for op, depth in walk(chain):
        narrows = isinstance(op, ops.Grayscale) and op.num_output_channels == 1
        if depth > 1 and (op._effect.is_once or op._effect.stage is Stage.LABELS or narrows):
            raise LoaderError(
                f"{name_of(op)} must apply to every sample. Move it out of RandomApply and "
                "RandomChoice."
            )
        if isinstance(op, ops.Mosaic) and first and op is not first:
            raise LoaderError(f"Mosaic is the first op, so write it before {name_of(first)}.")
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


def fills_frame(op: Op) -> bool:
    """Whether it has a `fill`, and may use it."""
    pads = not isinstance(op, ops.RandomCrop) or op.padding or op.pad_if_needed
    is_constant = getattr(op, "padding_mode", "constant") == "constant"
    return bool(hasattr(op, "fill") and pads and is_constant)


def pads_floats(flat: Sequence[Op]) -> bool:
    """Whether `PadToBatch` follows `Normalize`."""
    kinds = [type(op) for op in flat if isinstance(op, ops.Normalize | ops.PadToBatch)]
    return kinds == [ops.Normalize, ops.PadToBatch]


def check_order(flat: Sequence[Op]) -> bool:
    """True if an op needs the images as floats."""
    final: Op | None = None
    patch: Op | None = None
    floats: Op | None = None
    is_late, on_floats = False, pads_floats(flat)
    for op in flat:
        effect = op._effect
        pads = isinstance(op, ops.PadToBatch)
        blocker = final or (None if effect.is_mirror or pads else patch)
        if effect.stage & Stage.GEOMETRY and isinstance(final, ops.PadToBatch):
            raise LoaderError(f"PadToBatch is the last geometry, so write {name_of(op)} before it.")
        if effect.stage & Stage.GEOMETRY and blocker:
            raise LoaderError(
                f"{name_of(blocker)} acts on the finished frame, so write {name_of(op)} before it."
            )
        if effect.stage & Stage.COLOUR and floats:
            raise LoaderError(
                f"{name_of(op)} acts on the uint8 pixels, so write it before {name_of(floats)}."
            )
        final = op if isinstance(op, ops.Custom) or pads else final
        # An erasing stays on the grey levels where it can.
        stays = isinstance(op, ops.RandomErasing) and not erases_floats(op, is_late)
        if effect.stage & Stage.FLOATS and not stays:
            is_late |= not isinstance(op, ops.RandomErasing)
            on_floats |= not isinstance(op, ops.Normalize)
            floats, patch = floats or op, op if effect.is_local else patch
    return on_floats


def count_of_values(op: Op) -> int:
    """Return for how many channels it has values, or 1 if it has one for all."""
    given = (vars(op)[name] for name in op._effect.per_channel)
    return max((len(values) for values in given if isinstance(values, tuple)), default=1)


def channels_of(chain: Sequence[Op]) -> int:
    greys = [op.num_output_channels for op in chain if isinstance(op, ops.Grayscale)]
    channels = greys[-1] if greys else 3
    for op in flatten(chain) if channels == 1 else ():
        if (count := count_of_values(op)) > 1:
            raise LoaderError(
                f"{name_of(op)} has {count} values, and Grayscale leaves 1 channel. Give 1."
            )
    return channels
