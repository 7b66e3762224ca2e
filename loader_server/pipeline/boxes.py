"""A batch's boxes, from the store through a plan into their padded arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.fields import BOX_KEYS, BOX_LABELS
from loader_server.fields.kind import Arrays, Geometry
from loader_server.fields.objects import BoxList
from loader_server.kernels import boxes, frames


class Scene(NamedTuple):
    """Boxes in the order of their outputs, in the pixels of those outputs' own originals.

    They are cut to their images already, so the image's own fence does not apply to them: a
    mosaic's partners lie outside it. `inside` marks the labelled points that lie on their image.
    """

    owners: np.ndarray
    corners: np.ndarray
    labels: np.ndarray
    crowds: np.ndarray
    points: np.ndarray
    labelled: np.ndarray
    inside: np.ndarray

    def take(self, which: np.ndarray) -> "Scene":
        return Scene._make(part[which] for part in self)

    def moved(self, scales: np.ndarray, shifts: np.ndarray) -> "Scene":
        """Both have a row of x and y for each box."""
        corners = self.corners * np.tile(scales, 2) + np.tile(shifts, 2)
        points = (self.points + 0.5) * scales[:, None] + shifts[:, None] - 0.5
        return self._replace(corners=corners.astype(np.float32), points=points.astype(np.float32))

    def placed(self, matrices: np.ndarray, fences: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Each box in its output's frame, or zeros."""
        return boxes.place(matrices, fences[:, :-1].copy(), sizes, self.owners, self.corners)


def scene_of(stored: BoxList, sizes: np.ndarray) -> Scene:
    """`sizes` has each sample's width and height."""
    records, owners = stored.records, stored.owners
    limits, points = sizes[owners].astype(np.float32), records["points"].copy()
    inside = ((points >= -0.5) & (points <= limits[:, None] - 0.5)).all(axis=2)
    corners, labelled = records["box"].clip(0, np.tile(limits, 2)), records["labelled"].copy()
    flags = labelled, inside & labelled
    return Scene(owners, corners, records["label"], records["crowd"], points, *flags)


def joined(scenes: Sequence[Scene]) -> Scene:
    """An output's boxes keep the order of the scenes."""
    whole = Scene._make(map(np.concatenate, zip(*scenes, strict=True)))
    return whole.take(whole.owners.argsort(kind="stable"))


class Placed(NamedTuple):
    """The boxes that are left in the outputs. `values` has an array for each of `BOX_KEYS`."""

    owners: np.ndarray
    values: Arrays

    @property
    def most(self) -> int:
        return int(np.bincount(self.owners).max(initial=0))

    def write(self, out: Arrays) -> None:
        places = np.arange(len(self.owners)) - self.owners.searchsorted(self.owners)
        for key in out.keys() & self.values.keys():
            out[key][...] = -1 if key == BOX_LABELS else 0
            out[key][self.owners, places] = self.values[key]


def place(scene: Scene, geometry: Geometry) -> Placed:
    corners = scene.placed(*geometry[:3])
    is_left = (corners[:, 2:] - corners[:, :2]).min(axis=1) > 0
    scene = scene.take(is_left)
    values = [corners[is_left], scene.labels, scene.crowds]
    if scene.points.shape[1]:
        owners = scene.owners
        fences = np.ascontiguousarray(geometry.fences[owners, :-1])
        own = (
            geometry.matrices[owners],
            fences,
            geometry.sizes.take(owners, axis=1),
            geometry.mirror,
        )
        points, unused = np.empty_like(scene.points), np.empty_like(scene.points)
        visible, flags = np.empty_like(scene.inside), np.empty_like(scene.inside)
        frames.move_landmarks(*own, scene.points, scene.labelled, points, flags, visible)
        frames.move_landmarks(*own, scene.points, scene.inside, unused, flags, visible)
        values += [points, visible]
    return Placed(scene.owners, dict(zip(BOX_KEYS, values, strict=False)))
