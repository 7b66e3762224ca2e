"""A box for each sample or object: x1, y1, x2, y2 on pixel edges."""

import numpy as np

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.fields.kind import Arrays, Geometry, LabelKind


class Boxes(LabelKind):
    name = "boxes"
    is_moved = True

    def write(self, field: Field, columns: Arrays, geometry: Geometry, out: Arrays) -> None:
        out[field.name][:] = self.moved(columns[field.name], geometry)[0]

    @staticmethod
    def moved(boxes: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes in their outputs, and the share that is left of each."""
        out, shares = np.empty_like(boxes), np.empty(len(boxes))
        kernels.frames.move_boxes(*geometry[:3], boxes, out, shares)
        return out, shares

    @staticmethod
    def shares(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return how much of each box lies on an image of its size."""
        box = boxes.astype(np.float64)
        cut = np.clip(box[:, 2:], 0, sizes) - np.clip(box[:, :2], 0, sizes)
        area = (box[:, 2:] - box[:, :2]).prod(axis=1)
        return np.where(area > 0, cut.prod(axis=1) / np.maximum(area, 1e-9), 1.0)
