"""Landmarks on their way through a library's transform, which does not swap left and right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.fields import BOX_LANDMARKS, BOX_VISIBLE
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.pipeline.steps import box_lists
from loader_server.pipeline.steps.box_lists import Values

_PROBES = np.array([[0.4, 0.4], [0.6, 0.4], [0.4, 0.6]], np.float32)


class Points(NamedTuple):
    """A sample's landmarks, or the points of all its boxes, as rows.

    `pairs` has the row of each point's mirror image, or is None if the pairs are unknown.
    """

    places: np.ndarray
    is_labelled: np.ndarray
    pairs: np.ndarray | None


def points_of(values: Values, mirror: Sequence[int] | None) -> Points | None:
    if BOX_LANDMARKS in values:
        places, is_labelled = values[BOX_LANDMARKS], box_lists.are_labelled(values)
    elif "landmarks" in values:
        places, is_labelled = values["landmarks"], values[LABELLED]
    else:
        return None
    rows = np.arange(is_labelled.size).reshape(is_labelled.shape)
    pairs = None if mirror is None else rows.take(mirror, axis=-1).ravel()
    return Points(places.reshape(-1, 2), is_labelled.ravel(), pairs)


def probes_in(size: tuple[int, int]) -> np.ndarray:
    """Return three points that show whether a transform mirrors a frame of this size."""
    return _PROBES * np.array(size, np.float32)


def is_mirrored(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether the linear map that fits these points best turns them over."""
    if len(before) < 3 or len(before) != len(after):
        return False
    (a, b), (d, e) = (before - before.mean(axis=0)).T @ (after - after.mean(axis=0))
    return bool(a * e - b * d < -1e-6 * (abs(a * e) + abs(b * d)))


def _misfit(before: np.ndarray, after: np.ndarray) -> float:
    """Return how far the best affine map leaves these points from their places."""
    given = np.column_stack([before, np.ones(len(before))])
    return float(np.abs(given @ np.linalg.lstsq(given, after, rcond=None)[0] - after).mean())


def read_own_move(before: Points, after: np.ndarray) -> tuple[np.ndarray, bool]:
    """Tell what the user's own code has done, which may have swapped the pairs itself.

    Returns the row that each point came from, and whether the pairs have yet to swap.
    """
    places, is_labelled, pairs = before
    is_kept = np.isfinite(after).all(axis=1)
    if (
        pairs is not None
        and is_kept.all()
        and is_mirrored(places[pairs], after)
        and _misfit(places[pairs], after) + 1e-3 < _misfit(places, after) / 2
    ):
        return pairs, False
    witnesses = is_kept & is_labelled if (is_kept & is_labelled).sum() >= 3 else is_kept
    return np.arange(len(places)), is_mirrored(places[witnesses], after[witnesses])


def put(values: Values, before: Points, after: np.ndarray, origins: np.ndarray) -> None:
    """Store moved points, each with the flags of its origin. One that is NaN loses its label."""
    key, visible = (BOX_LANDMARKS, BOX_VISIBLE) if BOX_VISIBLE in values else ("landmarks", VISIBLE)
    shape = values[visible].shape
    is_labelled = (before.is_labelled[origins] & np.isfinite(after).all(axis=1)).reshape(shape)
    places = np.where(is_labelled[..., None], after.reshape(*shape, 2), 0)
    values[key] = places.astype(np.float32)
    values[visible] = values[visible].ravel()[origins].reshape(shape) & is_labelled
    if visible == VISIBLE:
        values[LABELLED] = is_labelled
