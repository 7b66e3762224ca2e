"""The form that label ops give to boxes. It serves arrays and tensors alike."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from loader_client import ops


class BoxForm(NamedTuple):
    """A format of boxes. If `is_normalized`, they are fractions of the unpadded image."""

    format: str = "XYXY"
    is_normalized: bool = False

    @staticmethod
    def of(chain: Sequence[ops.Op]) -> "BoxForm":
        return functools.reduce(BoxForm.after, chain, BoxForm())

    def after(self, op: ops.Op) -> "BoxForm":
        if isinstance(op, ops.ConvertBoundingBoxFormat):
            return self._replace(format=op.format)
        return self._replace(is_normalized=True) if isinstance(op, ops.NormalizeBoxes) else self

    def apply(self, boxes: Any, sizes: Any) -> None:
        """Turn corners in pixels into this form, in place. `sizes` are widths and heights."""
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.format != "XYXY":
            second -= first
        if self.format == "CXCYWH":
            first += second / 2
        if self.is_normalized:
            first /= sizes
            second /= sizes

    def undo(self, boxes: Any, sizes: Any) -> None:
        """Turn boxes of this form into corners in pixels, in place."""
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.is_normalized:
            first *= sizes
            second *= sizes
        if self.format == "CXCYWH":
            first -= second / 2
        if self.format != "XYXY":
            second += first
