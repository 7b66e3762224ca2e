"""What stands outside a frame, for each op and each field."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from loader_client import ops
from loader_client.ops.contract import count_of_values, fills_frame, has_mosaic, name_of
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import IMAGE, UNBOUNDED, Field, Schema
from loader_server.fields.image import bands_of
from loader_server.fields.mask import Depth, Mask

# This has each field's fill by its name, unless that is 0. A fill is a colour that is packed as
# RGBX, a class, the bits of a depth, or a float for each band.
Fills: TypeAlias = dict[str, Any]
# In a dict of fills, these keys stand for all fields of their sort that it does not name.
_TARGETS, _MASKS = "target_image", "mask"


def _takes_levels(op: ops.Op, field: Field) -> bool:
    return field.reading != UNBOUNDED or op.quirk == "floats"


def _given(op: ops.Op, field: Field) -> Any:
    fill = getattr(op, "fill", None) or 0
    if isinstance(fill, dict):
        shared = [_TARGETS, IMAGE] if field.is_target else [IMAGE] if field.is_picture else []
        keys = [field.name, *([_MASKS] if field.kind == Mask.name else shared)]
        return next((fill[key] for key in keys if key in fill), 0)
    if not _takes_levels(op, field) and field.is_picture and np.any(fill):
        raise LoaderError(
            f"The fill of {name_of(op)} is a grey level, and the values of {printable(field.name)} "
            f"do not run from 0 to 1. Pass fill=0, or use ops.{name_of(op)} with one of its "
            "values, as in fill={'image': -1}."
        )
    # A mosaic's grey is no class of a mask.
    is_class = field.kind == Mask.name and isinstance(fill, int) and not isinstance(op, ops.Mosaic)
    if is_class and isinstance(op, ops.Letterbox) and fill not in (0, 255):
        raise LoaderError(
            f"The fill of Letterbox could be a grey level or a class of {printable(field.name)}. "
            f"Give each its own, as in fill={{'image': {fill}, 'mask': 255}}."
        )
    return fill if is_class or field.is_picture else 0


def packed(levels: np.ndarray) -> int:
    """Return three grey levels as one RGBX pixel."""
    return int(levels @ (1, 1 << 8, 1 << 16))


def _fill_of(op: ops.Op, field: Field, normalize: ops.Normalize | None) -> Any:
    given, name = _given(op, field), name_of(op)
    values, is_mask = np.array(given, float).ravel(), field.kind == Mask.name
    count = 1 if is_mask else bands_of(field)
    if len(values) not in (1, count) or is_mask and values[0] % 1:
        wanted = "one whole number" if is_mask else f"one number, or {count}"
        raise LoaderError(f"The fill of {name} for {printable(field.name)} must be {wanted}.")
    if field.kind in (Mask.name, Depth.name):
        return int(values[0] if is_mask else np.float32(values[0]).view(np.int32))
    if normalize is not None and field.is_picture:
        if count_of_values(normalize) not in (1, count):
            return 0  # `rules.check_pixels` refuses it, if the field is served.
        values = (values * normalize.std + normalize.mean) / normalize.scale
    elif field.is_picture and _takes_levels(op, field):
        values = values / 255
    if field.kind != IMAGE:
        return tuple(values.tolist()) if values.any() else 0
    levels = np.rint(np.broadcast_to(values, 3) * 255)
    if 0 <= levels.min() <= levels.max() <= 255:
        return packed(levels)
    if normalize is None:
        raise LoaderError(f"The fill of {name} must be grey levels from 0 to 255, not {given}.")
    raise LoaderError(
        f"After Normalize, the fill of {name} counts in its units, and {given} is no colour there. "
        f"Write {name} before Normalize."
    )


def fills_of(op: ops.Op, schema: Schema, normalize: ops.Normalize | None = None) -> Fills:
    """Return an op's fills. `normalize` is the one before it, if there is one."""
    fields, fill = Schema(field for field in schema if field.scale), getattr(op, "fill", None)
    known = dict.fromkeys([IMAGE, _TARGETS, _MASKS, *fields.names])
    if isinstance(fill, dict) and (unknown := fill.keys() - known):
        raise LoaderError(
            f"The fill of {name_of(op)} names {printable(min(unknown), 60)}. Its keys may be "
            f"{printable(', '.join(known))}."
        )
    return {field.name: value for field in fields if (value := _fill_of(op, field, normalize))}


def of_chain(flat: Sequence[ops.Op], schema: Schema) -> dict[int, Fills]:
    """Return each op's fills by its `id`. Our own ops without that argument take the first op's."""
    found: dict[int, Fills] = {}
    normalize, first = None, None
    for op in flat:
        normalize = op if isinstance(op, ops.Normalize) else normalize
        if not fills_frame(op) and not isinstance(op, ops.CenterCrop):
            continue
        found[id(op)] = given = fills_of(op, schema, normalize)
        if normalize or op.effect.warps:
            continue
        if first and has_mosaic(flat):
            found[id(op)] = first | given
        if first is None and fills_frame(op):
            first = given
    return {id(op): found.get(id(op), first or {}) for op in flat}
