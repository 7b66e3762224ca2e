"""Whether a chain resamples the stored pixels at a random scale or angle.

Such a chain blurs each sample by a chance amount, so it may be drawn from a store's quick copy.
"""

from collections.abc import Sequence

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops.converted import TimmCrop, TimmResize

# These change the frame's size at random, so a resize after them has a random scale.
_RANDOM_FRAMES = (ops.RandomIoUCrop, ops.RandomZoomOut)
# Later ops join the resampling of these.
_WINDOWS = (ops.CropToLandmarks, ops.CropToBox, ops.AlignToLandmarks, ops.Mosaic)


def _intervals(op: ops.Op) -> list[Sequence[float] | None]:
    """Return the ranges that an op draws its scale and angle from, if it resamples."""
    match op:
        case ops.RandomResizedCrop() | TimmCrop():
            return [op.scale, op.ratio]
        case ops.RandomAffine():
            shear = op.shear or ()
            return [op.degrees, op.scale, shear[:2], shear[2:]]
        case ops.RandomRotation():
            return [op.degrees]
        case ops.RandomResize():
            return [(op.min_size, op.max_size - 1)]
        case ops.ScaleJitter():
            return [op.scale_range]
        case ops.RandomShortestSize():
            return [op.min_size]
        case ops.Resize() | ops.Letterbox() | TimmResize():
            return [None]
    return []


def _is_random(op: ops.Op) -> bool:
    return any(each and min(each) < max(each) for each in _intervals(op))


def _first_is_random(chain: Sequence[ops.Op]) -> bool | None:
    """Whether each sample's first resampling is random. None if some samples get no resampling."""
    has_random_frame = False
    for at, op in enumerate(chain):
        if isinstance(op, _WINDOWS):
            return any(map(_is_random, _rules.flatten(chain[at:])))
        if _intervals(op):
            return has_random_frame or _is_random(op)
        has_random_frame |= any(isinstance(each, _RANDOM_FRAMES) for each in _rules.flatten([op]))
        found = {_first_is_random(branch) for branch in op._branches()}
        if False in found and not has_random_frame:
            return False
        if found == {True} and (not isinstance(op, ops.RandomApply) or op.p == 1):
            return True
    return None


def resamples_at_random(chain: Sequence[ops.Op]) -> bool:
    return bool(_first_is_random(chain))
