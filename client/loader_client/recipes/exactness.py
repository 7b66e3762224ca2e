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


def _falls_between_pixels(op: Op, image: Conversion) -> bool:
    """Whether it is a fixed map along the axes, for which rounding errors choose the pixels."""
    if not isinstance(op, ops.RandomAffine | ops.RandomRotation):
        return False
    scale, shear = vars(op).get("scale") or (1, 1), vars(op).get("shear") or (0,) * 4
    if op.degrees[0] % 90 or any(a != b for a, b in (op.degrees, scale, shear[:2], shear[2:])):
        return False
    # Pillow transposes an image that may expand.
    is_turned = op.degrees[0] % 180 and not (image.form == "pil" and vars(op).get("expand"))
    return bool(is_turned or scale[0] != 1 or any(shear))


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
        if _falls_between_pixels(op, image):
            raise NotNative("its points fall between pixels, where its nearest is not ours")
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
    if image.floats and image.white != 1 and effect.stage & Stage.COLOUR:
        raise NotNative("it takes 1 for white, and these floats run to 255")
    if image.channels == 1 and image.form != "pil" and op == ops.Grayscale(3) and not is_v2:
        raise NotNative("it leaves a tensor of one channel as it is")
    is_levels = image.form != "pil" and not (image.floats or image.normalized)
    if is_levels and isinstance(op, ops.RandomErasing) and _rules.erases_floats(op, is_late=False):
        raise NotNative("its value is no grey level")
    if effect.can_rotate:
        quirk = _quirk_of_warp(op, image)
    elif hasattr(op, "interpolation"):
        quirk = _quirk_of_resize(op, image, is_v2)
    elif isinstance(op, _JITTERS):
        quirk = "floats" if image.floats else "whole_hues" if image.form == "pil" else "cut_grey"
    elif isinstance(op, ops.Grayscale | ops.RandomGrayscale) and image.form != "pil":
        quirk = "" if image.floats or image.channels == 1 else "cut_grey"
    if image.floats and image.white == 1 and _rules.fills_frame(op) and vars(op)["fill"]:
        quirk = "floats"  # For a rotation, any quirk also means "own_nearest".
    return with_quirk(op, quirk)
