"""What the client and the server agree on about a chain: its form on the wire, and its rules.

The rules say which chains can run natively, whatever the data. The client cuts a recipe by the same
rules by which the server refuses a chain. The server imports nothing of `ops` but the public ops,
those of `converted`, and this module.
"""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from loader_client import ops
from loader_client.ops._arguments import Interpolation as Interpolation
from loader_client.ops._base import BY_NAME, Op, with_quirk
from loader_client.ops._base import Stage as Stage
from loader_client.ops._base import name_of as name_of
from loader_client.ops.converted import PythonStep
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable


def walk(chain: Sequence[Op], depth: int = 1) -> Iterator[tuple[Op, int]]:
    """Yield every op with its depth, nested ones too, in their written order."""
    for op in chain:
        yield op, depth
        for branch in op.branches():
            yield from walk(branch, depth + 1)


def flatten(chain: Sequence[Op]) -> list[Op]:
    return [op for op, _ in walk(chain)]


def views_of(chain: Sequence[Op]) -> Sequence[Sequence[Op]]:
    """Return each view's chain. A chain without `Views` is its one view."""
    return chain[0].views if len(chain) == 1 and isinstance(chain[0], ops.Views) else [chain]


def python_steps(chain: Sequence[Op]) -> list[PythonStep]:
    return [op for op in flatten(chain) if isinstance(op, PythonStep)]


def has_stage(chain: Sequence[Op], stage: Stage) -> bool:
    return any(op.effect.stage & stage for op in flatten(chain))


def has_mosaic(chain: Sequence[Op]) -> bool:
    return any(isinstance(op, ops.Mosaic) for op in flatten(chain))


def has_mix(chain: Sequence[Op]) -> bool:
    return any(op.effect.is_mix for op in flatten(chain))


def to_plain(value: object) -> Any:
    """Return ops as lists and dicts: `[{"op": "Resize", "size": 256}]`."""
    if not isinstance(value, Op):
        return [to_plain(item) for item in value] if isinstance(value, list | tuple) else value
    arguments = {name: to_plain(given) for name, given in value._arguments().items()}
    return {"op": name_of(value), **arguments} | ({"_quirk": value.quirk} if value.quirk else {})


def from_plain(items: object) -> tuple[Op, ...]:
    """Return the ops that `to_plain` has written, after every check of their constructors."""
    if not isinstance(items, list):
        raise LoaderError('Ops must be a list, such as [{"op": "Resize", "size": 256}].')
    chain = _read_chain(items, 1)
    check_limits(chain)
    return chain


def _read_chain(items: list[object], depth: int) -> tuple[Op, ...]:
    _check_size(len(items), depth - 1)  # `Views` adds a level that does not count.
    return tuple(_read_op(item, depth) for item in items)


def _read_op(item: object, depth: int) -> Op:
    if not isinstance(item, dict) or not all(isinstance(key, str) for key in item):
        raise LoaderError(f'{printable(item, 80)} is no op. Write {{"op": "Resize", "size": 256}}.')
    arguments = dict(item)
    name, quirk = str(arguments.pop("op", None)), arguments.pop("_quirk", "")
    if (kind := BY_NAME.get(name)) is None:
        public = sorted(BY_NAME.keys() & dir(ops))
        near = difflib.get_close_matches(name[:80], public, 1) or public
        raise LoaderError(f"There is no op {printable(name, 80)}. Use {', '.join(near)}.")
    if (key := kind.branch_argument) and isinstance(branches := arguments.get(key), list):
        _check_size(len(branches), depth)
        arguments[key] = [
            _read_chain(branch if isinstance(branch, list) else [branch], depth + 1)
            for branch in branches
        ]
    return with_quirk(kind(**arguments), quirk)


def check_limits(chain: Sequence[Op]) -> None:
    """Refuse a chain of which a view has too many ops, or nests them too deep."""
    for view in views_of(chain):
        depths = [depth for _, depth in walk(view)]
        _check_size(len(depths), max(depths, default=0))


def _check_size(count: int, depth: int) -> None:
    if count > limits.OPS or depth > limits.OP_DEPTH:
        found = f"number {count}" if count > limits.OPS else f"are nested {depth} deep"
        raise LoaderError(
            f"The ops {found}, past the limit of {limits.OPS} ops nested {limits.OP_DEPTH} deep "
            "in each view. Python(Compose([...])) counts as one."
        )


def check(chain: Sequence[Op]) -> None:
    """Refuse a chain without Python steps if it breaks any of the rules."""
    check_nesting(chain)
    check_order(flatten(chain))
    channels_of(chain)


def check_nesting(chain: Sequence[Op]) -> None:
    if any(isinstance(op, ops.Views) for op in flatten(chain)):
        raise LoaderError("Views must be the only op. Put the other ops into each view.")
    first = next((op for op in chain if op.effect.stage is not Stage.LABELS), None)
    for op, depth in walk(chain):
        narrows = isinstance(op, ops.Grayscale) and op.num_output_channels == 1
        if depth > 1 and (op.effect.is_once or op.effect.stage is Stage.LABELS or narrows):
            raise LoaderError(
                f"{name_of(op)} must apply to every sample. Move it out of RandomApply and "
                "RandomChoice."
            )
        if isinstance(op, ops.Mosaic) and first and op is not first:
            raise LoaderError(f"Mosaic is the first op, so write it before {name_of(first)}.")
        if op.effect.is_once and sum(type(other) is type(op) for other in chain) > 1:
            raise LoaderError(f"{name_of(op)} stands twice in the ops. Keep one.")
        if len({leaf.effect.is_mix for leaf in flatten([op]) if not leaf.branches()}) > 1:
            raise LoaderError(
                f"{name_of(op)} draws MixUp and CutMix for a whole batch, and other ops for each "
                "sample. Give each kind a choice of its own."
            )


def erases_floats(op: ops.RandomErasing, is_late: bool) -> bool:
    """Return whether this erasing cannot be done on the uint8 pixels."""
    return is_late or isinstance(op.value, str) or not all(0 <= value <= 1 for value in op.value)


def fills_frame(op: Op) -> bool:
    """Return whether the op has a `fill`, and may use it."""
    pads = not isinstance(op, ops.RandomCrop) or op.padding or op.pad_if_needed
    is_constant = getattr(op, "padding_mode", "constant") == "constant"
    return bool(hasattr(op, "fill") and pads and is_constant)


def pads_floats(flat: Sequence[Op]) -> bool:
    """Return whether `PadToBatch` follows `Normalize`."""
    kinds = [type(op) for op in flat if isinstance(op, ops.Normalize | ops.PadToBatch)]
    return kinds == [ops.Normalize, ops.PadToBatch]


def check_order(flat: Sequence[Op]) -> bool:
    """Refuse ops that stand in the wrong order, and return whether any needs floats."""
    final: Op | None = None
    patch: Op | None = None
    floats: Op | None = None
    is_late, on_floats = False, pads_floats(flat)
    for op in flat:
        effect = op.effect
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
    """Return for how many channels the op has values, or 1 if it has one for all."""
    given = (vars(op)[name] for name in op.effect.per_channel)
    return max((len(values) for values in given if isinstance(values, tuple)), default=1)


def channels_of(chain: Sequence[Op]) -> int:
    """Return how many channels an RGB image has after the chain."""
    greys = [op.num_output_channels for op in chain if isinstance(op, ops.Grayscale)]
    channels = greys[-1] if greys else 3
    for op in flatten(chain) if channels == 1 else ():
        if (count := count_of_values(op)) > 1:
            raise LoaderError(
                f"{name_of(op)} has {count} values, and Grayscale leaves 1 channel. Give 1."
            )
    return channels


class BoxForm(NamedTuple):
    """A format of boxes. If `is_normalized`, they are fractions of the unpadded image.

    Its methods take arrays and tensors alike.
    """

    format: str = "XYXY"
    is_normalized: bool = False

    @staticmethod
    def of(chain: Sequence[Op]) -> "BoxForm":
        formats = [op.format for op in chain if isinstance(op, ops.ConvertBoundingBoxFormat)]
        return BoxForm(formats[-1] if formats else "XYXY", ops.NormalizeBoxes() in chain)

    def apply(self, boxes: Any, sizes: Any) -> None:
        """Turn corners in pixels into this form, in place. `sizes` are widths and heights."""
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.format != "XYXY":
            second -= first
        if self.format == "CXCYWH":
            first += second / 2
        if self.is_normalized:
            first /= sizes
            second /= sizes

    def undo(self, boxes: Any, sizes: Any) -> None:
        """Turn boxes of this form into corners in pixels, in place."""
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.is_normalized:
            first *= sizes
            second *= sizes
        if self.format == "CXCYWH":
            first -= second / 2
        if self.format != "XYXY":
            second += first
