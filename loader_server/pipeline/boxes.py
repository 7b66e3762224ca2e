"""A batch's objects, from the store through a plan into their padded arrays.

Each member of an object is moved by its own kind, as a sample's field of that kind is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol.fields import BOX_LABELS, BOX_MASKS, BOXES, DTYPES, Schema
from loader_server.fields import objects
from loader_server.fields.boxes import Boxes
from loader_server.fields.kind import Arrays, Geometry, LabelKind
from loader_server.fields.table import having
from loader_server.kernels.frames import SLIVER
from loader_server.pipeline.instances import Bits, Routes


class Scene(NamedTuple):
    """Objects in the order of their outputs. Each array has a row for each object.

    Attributes:
        members: The schema of one object.
        owners: Each one's output.
        layers: Its layer of the plan, in whose original its coordinates count.
        columns: What the members' kinds read, and the masks if those are asked for.
    """

    members: Schema
    owners: np.ndarray
    layers: np.ndarray
    columns: Arrays

    def take(self, which: np.ndarray) -> "Scene":
        columns = {name: column[which] for name, column in self.columns.items()}
        return Scene(self.members, self.owners[which], self.layers[which], columns)


def joined(scenes: Sequence[Scene]) -> Scene:
    """An output's objects keep the order of the scenes."""
    members, owners, layers, parts = zip(*scenes, strict=True)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    whole = Scene(members[0], np.concatenate(owners), np.concatenate(layers), columns)
    return whole.take(whole.owners.argsort(kind="stable"))


class MovedBoxes(NamedTuple):
    """A scene's boxes in a frame. One that is gone is zeros.

    Attributes:
        shares: How much of each is left.
        masks: Those of the masks that had to be drawn for their boxes, and else None.
    """

    corners: np.ndarray
    shares: np.ndarray
    masks: np.ndarray


def move(scene: Scene, geometry: Geometry, routes: Routes | None) -> MovedBoxes:
    """`geometry` is by layer. After a rotation or a crop, a box with a mask is that mask's box."""
    corners, shares = Boxes.moved(scene.columns[BOXES], geometry.take(scene.layers))
    masks = np.full(len(corners), None)
    if routes is not None:
        is_refitted = routes.are_reframed(geometry)[scene.owners] & (shares > 0)
        for at in np.flatnonzero(is_refitted).tolist():
            mask = scene.columns[BOX_MASKS][at]
            masks[at] = drawn = routes.draw(mask, scene.owners[at], scene.layers[at])
            corners[at] = drawn.box
    corners[~((corners[:, 2:] - corners[:, :2]).min(axis=1) > SLIVER)] = 0
    return MovedBoxes(corners, shares, masks)


class Placed(NamedTuple):
    """The objects that are left in the outputs. `values` has their arrays by batch key."""

    scene: Scene
    values: Arrays
    routes: Routes | None

    @property
    def most(self) -> int:
        return int(np.bincount(self.scene.owners).max(initial=0))

    def write(self, out: Arrays, mask_stride: int) -> None:
        owners = self.scene.owners
        places = np.arange(len(owners)) - owners.searchsorted(owners)
        for key in out.keys() & self.values.keys():
            out[key][...] = -1 if key == BOX_LABELS else 0
            if key != BOX_MASKS:
                out[key][owners, places] = self.values[key]
                continue
            for at, (owner, place) in enumerate(zip(owners.tolist(), places.tolist(), strict=True)):
                self._mask(at, mask_stride).paste(out[key][owner, place])

    def _mask(self, at: int, stride: int) -> Bits:
        scene, drawn = self.scene, self.values[BOX_MASKS][at]
        assert self.routes is not None
        if drawn is not None and stride == 1:
            return drawn
        mask = scene.columns[BOX_MASKS][at]
        return self.routes.draw(mask, scene.owners[at], scene.layers[at], stride)


def place(scene: Scene, geometry: Geometry, routes: Routes | None) -> Placed:
    boxes = move(scene, geometry, routes)
    is_left = np.flatnonzero(boxes.corners.any(axis=1))
    scene, values = scene.take(is_left), {BOXES: boxes.corners[is_left]}
    own, count = geometry.take(scene.layers), len(scene.owners)
    for member, kind in having(Schema(scene.members[1:]), LabelKind):
        out = {x.name: np.empty((count, *x.shape), DTYPES[x.dtype]) for x in kind.outputs(member)}
        kind.write(member, scene.columns, own, out)
        values |= {objects.key_of(name): array for name, array in out.items()}
    return Placed(scene, values | ({BOX_MASKS: boxes.masks[is_left]} if routes else {}), routes)
