"""Take a batch's objects from the store through a plan into their padded arrays.

Each member of an object is moved by its own kind, as a sample's field of that kind is. An instance
mask goes through the passes of its image, and is drawn only where it may be seen.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loader_client.protocol.fields import BOX_LABELS, BOX_MASKS, BOXES, DTYPES, Schema
from loader_server.fields.kind import Arrays, Geometry, LabelKind
from loader_server.fields.objects import Boxes, key_of
from loader_server.fields.table import having
from loader_server.kernels import frames, instances
from loader_server.kernels.stages import CUT, EDGE, MODE, OPEN, WIDTH
from loader_server.pipeline.passes import Pass

# The bits of the part of an output that may hold a mask, and that part's first byte and row.
Bits = tuple[np.ndarray, int, int]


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

    def take(self, rows: np.ndarray) -> "Scene":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Scene(self.members, self.owners[rows], self.layers[rows], columns)

    def join(self, other: "Scene") -> "Scene":
        """Return both scenes' objects. In each output, those of this scene come first."""
        owners, layers = np.append(self.owners, other.owners), np.append(self.layers, other.layers)
        columns = {x: np.concatenate([self.columns[x], other.columns[x]]) for x in self.columns}
        return Scene(self.members, owners, layers, columns).take(owners.argsort(kind="stable"))


class Routes:
    """Draws objects' masks through all passes. `first` has each layer's first stages."""

    def __init__(self, first: np.ndarray, later: Sequence[Pass], sizes: np.ndarray) -> None:
        self._first, self._sizes = first, sizes.T.astype(int).tolist()
        self._later = [(each.active, each.stages(for_masks=True)) for each in later[::-1]]
        self._routes: dict[tuple[int, int], tuple[Any, ...]] = {}

    def are_reframed(self, geometry: Geometry) -> np.ndarray:
        """Return for each output whether it is rotated, cropped, reflected or a mosaic."""
        count, matrices = len(self._sizes), geometry.matrices
        whole = np.zeros((len(matrices), 4), np.float32)
        whole[:, 2:] = geometry.fences[:, -1, WIDTH:MODE]
        is_cut = Boxes.moved(whole, geometry)[1] < 1 - 1e-6
        for stages in self._first, *(stages for _, stages in self._later):
            is_cut[:count] |= (stages[:count, :, MODE] > CUT).any(axis=1)
        return (is_cut | matrices[:, [1, 3]].any(axis=1))[:count] | (len(matrices) > count)

    def draw(self, scene: Scene, row: int, stride: int = 1) -> Bits:
        """Draw an object's mask. A cell of `stride` pixels takes the one at its centre."""
        mask, layer = scene.columns[BOX_MASKS][row], scene.layers.item(row)
        if (route := self._routes.get((layer, stride))) is None:
            route = self._routes[layer, stride] = self._route(scene.owners.item(row), layer, stride)
        return instances.draw(mask.run_lengths(), mask.width, mask.height, *route)

    def _route(self, output: int, layer: int, stride: int) -> tuple[Any, ...]:
        """Return the stages of all passes, which of them end a pass, and the drawn size."""
        later = [stages[output] for active, stages in self._later if active[output]]
        parts = [part[part[:, MODE] != OPEN] for part in (*later, self._first[layer])]
        width, height = self._sizes[output]
        if stride > 1:
            parts.insert(0, np.array([[stride, 0, 0, 0, stride, 0, width, height, EDGE]], float))
        ends_pass = [row == len(part) - 1 for part in parts[:-1] for row in range(len(part))]
        ends_pass += [False] * len(parts[-1])
        return np.concatenate(parts), np.array(ends_pass), -(-width // stride), -(-height // stride)


def move_boxes(
    scene: Scene, geometry: Geometry, routes: Routes | None
) -> tuple[np.ndarray, np.ndarray, dict[int, Bits]]:
    """Return the moved boxes, the share that is left of each, and the masks that this has drawn.

    A box that is gone is zeros. After a rotation or a crop, a box with a mask is that mask's box.
    """
    corners, shares = Boxes.moved(scene.columns[BOXES], geometry.take(scene.layers))
    masks = {}
    if routes is not None:
        is_refitted = routes.are_reframed(geometry)[scene.owners] & (shares > 0)
        for row in np.flatnonzero(is_refitted).tolist():
            bits, byte, y = masks[row] = routes.draw(scene, row)
            left, top, right, bottom = instances.bounds(bits)
            corners[row] = left + 8 * byte, top + y, right + 8 * byte, bottom + y
    corners[~((corners[:, 2:] - corners[:, :2]).min(axis=1) > frames.SLIVER)] = 0
    return corners, shares, masks


class PlacedObjects:
    """The objects that are left in one view's outputs. `most` is the most that one output has."""

    def __init__(self, scene: Scene, geometry: Geometry, routes: Routes | None) -> None:
        corners, _, masks = move_boxes(scene, geometry, routes)
        rows = np.flatnonzero(corners.any(axis=1))
        self._scene, self._geometry, self._routes = scene.take(rows), geometry, routes
        self._corners, self._masks = corners[rows], [masks.get(row) for row in rows.tolist()]
        self.most = int(np.bincount(self._scene.owners).max(initial=0))

    def write(self, out: Arrays, mask_stride: int) -> None:
        scene, values = self._scene, {BOXES: self._corners}
        owners, geometry = scene.owners, self._geometry.take(scene.layers)
        for member, kind in having(Schema(scene.members[1:]), LabelKind):
            keys = kind.outputs(member)
            moved = {x.name: np.empty((len(owners), *x.shape), DTYPES[x.dtype]) for x in keys}
            kind.write(member, scene.columns, geometry, moved)
            values |= {key_of(name): array for name, array in moved.items()}
        places = np.arange(len(owners)) - owners.searchsorted(owners)
        for key in out.keys() & values.keys():
            out[key][...] = -1 if key == BOX_LABELS else 0
            out[key][owners, places] = values[key]
        if self._routes is not None and (masks := out.get(BOX_MASKS)) is not None:
            masks[...] = 0
            for row, drawn in enumerate(self._masks):
                if drawn is None or mask_stride > 1:
                    drawn = self._routes.draw(scene, row, mask_stride)
                (height, width), byte, top = drawn[0].shape, *drawn[1:]
                masks[owners[row], places[row], top : top + height, byte : byte + width] = drawn[0]
