"""What stands outside a frame, for each op and each field."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_client import ops
from loader_client.ops._base import name_of
from loader_client.ops._rules import fills_frame
from loader_client.protocol.errors import LoaderError


class Fills(NamedTuple):
    """A value for each batch key that `fill` can name. Colours are packed as RGBX."""

    image: int = 0
    target_image: int = 0
    mask: int = 0

    def of(self, key: str) -> int:
        return self[self._fields.index(key)] if key in self._fields else 0


def _packed(op: ops.Op, colour: int | Sequence[int], normalize: ops.Normalize | None) -> int:
    levels = np.broadcast_to(colour, 3)
    if normalize is not None:
        levels = np.rint((levels * normalize.std + normalize.mean) * 255 / normalize.scale)
        if not 0 <= levels.min() <= levels.max() <= 255:
            raise LoaderError(
                f"After Normalize, the fill of {name_of(op)} counts in its units, and {colour} is "
                f"no colour there. Write {name_of(op)} before Normalize."
            )
    return int(levels @ (1, 1 << 8, 1 << 16))


def fills_of(op: ops.Op, normalize: ops.Normalize | None = None) -> Fills:
    """`normalize` is the one before the op, if there is one."""
    fill = getattr(op, "fill", None) or 0
    if not isinstance(fill, dict):
        # A mosaic's grey is no class of a mask.
        is_class = isinstance(fill, int) and not isinstance(op, ops.Mosaic)
        fill = {"image": fill, "mask": fill if is_class else 0}
    image = fill.get("image", 0)
    colours = (_packed(op, each, normalize) for each in (image, fill.get("target_image", image)))
    return Fills(next(colours), next(colours), fill.get("mask", 0))


def of_chain(flat: Sequence[ops.Op]) -> dict[int, Fills]:
    """Return each op's fills by its `id`. Our own ops without that argument take the first op's."""
    found: dict[int, Fills] = {}
    normalize, first = None, None
    for op in flat:
        normalize = op if isinstance(op, ops.Normalize) else normalize
        if not fills_frame(op) and not isinstance(op, ops.CenterCrop):
            continue
        own = fills_of(op, normalize)
        if isinstance(flat[0], ops.Mosaic) and first and not (normalize or op._effect.warps):
            own = Fills._make(mine or mosaics for mine, mosaics in zip(own, first, strict=True))
        if first is None and fills_frame(op) and not (normalize or op._effect.warps):
            first = own
        found[id(op)] = own
    return {id(op): found.get(id(op), first or Fills()) for op in flat}
