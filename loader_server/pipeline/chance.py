"""Whether a chain resamples at a random scale or angle.

Such a chain blurs each sample by a chance amount, so it may be drawn from a store's quick copy.
"""

from collections.abc import Sequence

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops._timm import TimmCrop

# These change the frame's size at random, so a later resize has a random scale.
_RANDOM_FRAMES = (ops.RandomIoUCrop, ops.RandomZoomOut)
_FITTING = (ops.Resize, ops.Letterbox)


def _varies(*intervals: Sequence[float] | None) -> bool:
    return any(interval and min(interval) < max(interval) for interval in intervals)


def _is_random(op: ops.Op) -> bool:
    match op:
        case ops.RandomResizedCrop() | TimmCrop():
            return _varies(op.scale, op.ratio)
        case ops.RandomAffine():
            shear = op.shear or ()
            return _varies(op.degrees, op.scale, shear[:2], shear[2:])
        case ops.RandomRotation():
            return _varies(op.degrees)
        case ops.RandomResize():
            return _varies((op.min_size, op.max_size - 1))
        case ops.ScaleJitter():
            return _varies(op.scale_range)
        case ops.RandomShortestSize():
            return _varies(op.min_size)
    return False


def _picks_pixels(op: ops.Op) -> bool:
    """Whether it resizes without averaging, so that a shrunk copy would look smoother."""
    is_nearest = vars(op).get("interpolation") == "nearest" and not op._effect.can_rotate
    return is_nearest or vars(op).get("antialias") is False


def resamples_at_random(chain: Sequence[ops.Op]) -> bool:
    flat, has_random_frame = _rules.flatten(chain), False
    for op in () if any(map(_picks_pixels, flat)) else flat:
        if _is_random(op) or has_random_frame and isinstance(op, _FITTING):
            return True
        has_random_frame |= isinstance(op, _RANDOM_FRAMES)
    return False
