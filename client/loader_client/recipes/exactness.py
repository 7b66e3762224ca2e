"""Whether an op gives what a library's transform gives, for the image that it would be handed."""

from loader_client import ops
from loader_client.ops import Op, _rules
from loader_client.ops._base import Quirk, with_quirk
from loader_client.ops._effects import Stage
from loader_client.recipes.conversion import Conversion, NotNative

_JITTERS = (ops.ColorJitter, ops.RandomPhotometricDistort)


def _quirk_of_resize(op: Op, image: Conversion, is_v2: bool) -> Quirk:
    interpolation = vars(op).get("interpolation", "bicubic")
    if interpolation == "nearest":
        raise NotNative("its nearest pixel is not always ours")
    if interpolation != "bilinear" and (image.floats or not vars(op).get("antialias", True)):
        raise NotNative(f"its {interpolation} filter differs from ours on such tensors")
    return "corner_masks" if is_v2 else ""


def _quirk_of_warp(op: Op, image: Conversion) -> Quirk:
    own = vars(op)
    if own.get("expand") and own["center"]:
        raise NotNative("there is no op for expand with a center")
    if (
        own["interpolation"] == "lanczos"
        or image.form != "pil"
        and own["interpolation"] == "bicubic"
    ):
        raise NotNative(f"the library has no {own['interpolation']} filter for this image")
    if own["interpolation"] == "nearest":
        return "own_nearest"
    if image.form == "pil":
        return ""
    if own["fill"] is not None:
        raise NotNative("it blends the edge of a tensor with its fill in a way of its own")
    return "soft_edges"


def as_library(op: Op, image: Conversion, is_v2: bool) -> Op:
    """Return the op with its library's quirk, or raise NotNative if that is not enough."""
    effect, quirk = op._effect, ""
    if image.normalized and _rules.fills_frame(op):
        raise NotNative("its fill is a float, as it follows Normalize")
    if image.floats and effect.stage == Stage.GEOMETRY | Stage.COLOUR:
        raise NotNative("it gives other values on floats")
    if effect.can_rotate:
        quirk = _quirk_of_warp(op, image)
    elif hasattr(op, "interpolation"):
        quirk = _quirk_of_resize(op, image, is_v2)
    elif isinstance(op, _JITTERS):
        quirk = "floats" if image.floats else "whole_hues" if image.form == "pil" else "cut_grey"
    elif isinstance(op, ops.Grayscale | ops.RandomGrayscale) and image.form != "pil":
        quirk = "" if image.floats or image.channels == 1 else "cut_grey"
    return with_quirk(op, quirk)
