"""A box for each sample: x1, y1, x2, y2 on pixel edges."""

from collections.abc import Sequence

import numpy as np

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.fields.kind import SIZES, Arrays, Doubt, Facts, Geometry, LabelKind


class Boxes(LabelKind):
    name = "boxes"
    is_moved = True

    def write(self, field: Field, columns: Arrays, geometry: Geometry, out: Arrays) -> None:
        kernels.frames.move_boxes(
            geometry.matrices, geometry.fences, geometry.sizes, columns[field.name], out[field.name]
        )

    def doubts(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> list[Doubt]:
        corner = columns[field.name][:, :2]
        size = columns[field.name][:, 2:] - corner
        is_whole = (abs(size - columns[SIZES]).max(axis=1) < 0.01) & (corner.max(axis=1) >= 1)
        return [
            Doubt(
                size.min(axis=1) < 0,
                "has a box that ends before it starts. Correct it, or pass --assume box=xywh if "
                "the last two numbers are a width and a height",
            ),
            Doubt(
                is_whole,
                "has a box of the image's own size that does not start in its corner. If that is a "
                "point beside the image's size, pass --column NAME=landmarks for its x and its y",
            ),
        ]

    def share_inside(self, field: Field, columns: Arrays, sizes: np.ndarray) -> np.ndarray:
        return self.shares(columns[field.name], sizes)

    @staticmethod
    def shares(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """How much of each box lies on an image of its size."""
        box = boxes.astype(np.float64)
        cut = np.clip(box[:, 2:], 0, sizes) - np.clip(box[:, :2], 0, sizes)
        area = (box[:, 2:] - box[:, :2]).prod(axis=1)
        return np.where(area > 0, cut.prod(axis=1) / np.maximum(area, 1e-9), 1.0)
