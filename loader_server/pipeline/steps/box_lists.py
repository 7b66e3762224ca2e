"""A sample's boxes on their way through Python steps, where they have no padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.fields import (
    BOX_KEYS,
    BOX_LABELS,
    BOX_LANDMARKS,
    BOX_MASKS,
    BOX_VISIBLE,
    BOXES,
    PARTNERS,
)
from loader_server import kernels

Values = dict[str, Any]


def keep(values: Values, which: np.ndarray) -> None:
    """These boxes, by flags or by numbers, with all that belongs to them."""
    values.update({key: values[key][which] for key in BOX_KEYS if key in values})


def unpad(values: Values) -> None:
    if BOXES in values:
        keep(values, values[BOX_LABELS] >= 0)


def are_labelled(values: Values) -> np.ndarray:
    """A point without a label is 0, 0, and not visible."""
    return values[BOX_VISIBLE] | values[BOX_LANDMARKS].any(axis=-1)


def cut_to(values: Values, size: tuple[int, int]) -> None:
    """After a move: cut all boxes to the frame, and drop those of a list that have left it."""
    for key in values.keys() & {"box", BOXES}:
        values[key] = np.clip(values[key], 0, size * 2).astype(np.float32)
    if BOXES in values:
        keep(values, (values[BOXES][:, 2:] > values[BOXES][:, :2]).all(axis=1))
    if BOX_LANDMARKS in values:
        points = values[BOX_LANDMARKS]
        is_inside = ((points >= -0.5) & (points <= np.subtract(size, 0.5))).all(axis=-1)
        values[BOX_VISIBLE] = values[BOX_VISIBLE] & is_inside


def fit_to_masks(values: Values, before: np.ndarray | None) -> None:
    """If a step has changed the masks, make each box that is left the box of its mask."""
    if before is None or np.array_equal(before, masks := values[BOX_MASKS]):
        return
    bounds = [kernels.instances.bounds(np.packbits(mask, axis=-1)) for mask in masks]
    is_left = (values[BOXES][:, 2:] > values[BOXES][:, :2]).all(axis=1, keepdims=True)
    values[BOXES] = np.reshape(bounds, (-1, 4)).astype(np.float32) * is_left


def misfit_of(values: Values, before: Values, size: tuple[int, int]) -> str | None:
    """What is wrong with the boxes that a function has returned. Empty lists get their shapes."""
    count = len(values[BOXES]) if values[BOXES].ndim else -1
    if count > (most := limits.BOXES * (1 + PARTNERS)):
        return f"returned {count} boxes, past the limit of {most}."
    for key in (key for key in BOX_KEYS if key in values):
        wanted = count, *(size[::-1] if key == BOX_MASKS else before[key].shape[1:])
        if count == 0 == values[key].size:
            values[key] = np.empty(wanted, before[key].dtype)
        elif values[key].shape != wanted or values[key].dtype != before[key].dtype:
            return (
                f"returned {key} as {list(values[key].shape)} {values[key].dtype}, where "
                f"{list(wanted)} {before[key].dtype} is needed. Drop or add a box in all of "
                f"{', '.join(each for each in BOX_KEYS if each in values)} alike"
                f"{', and move the masks with the image' * (key == BOX_MASKS)}."
            )
    return "returned a class below 0 in box_labels." if (values[BOX_LABELS] < 0).any() else None


def pad(samples: Sequence[np.ndarray], key: str, out: np.ndarray) -> None:
    out[...] = -1 if key == BOX_LABELS else 0
    for at, own in enumerate(samples):
        out[at, : len(own)] = np.packbits(own, axis=-1) if key == BOX_MASKS else own


def strided(masks: np.ndarray, stride: int) -> np.ndarray:
    """Return the middle pixel of each cell, as `InstanceMasks` takes it."""
    for axis in (1, 2) if stride > 1 else ():
        masks = masks.take(np.arange(0, masks.shape[axis], stride) + stride // 2, axis, mode="clip")
    return masks
