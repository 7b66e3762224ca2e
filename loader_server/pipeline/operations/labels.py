"""The ops that give labels their last form. They apply to a finished batch, wherever they stand."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops.contract import BoxForm
from loader_client.protocol.fields import BOXES, Field, Schema
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import HEATMAP_WEIGHTS, HEATMAPS, IMAGE_SIZE, NUMBERS
from loader_server.pipeline.planner import Outputs

BOX_FORMS = ops.ConvertBoundingBoxFormat, ops.NormalizeBoxes


def changed_fields(op: ops.Op, written: Schema, mixed_classes: int) -> list[Field]:
    """Return the batch keys that an op adds, or gives another form."""
    if (field := written.get(op.effect.needs)) is None:
        return []
    if op.effect.is_mix:
        return [replace(field, dtype="float32", shape=(mixed_classes,))]
    if isinstance(op, ops.OneHotMask):
        return [replace(field, dtype="float32", shape=(op.num_classes, *field.shape))]
    if not isinstance(op, ops.Heatmaps):
        return []
    maps = Field(HEATMAPS, NUMBERS.name, "float32", (field.shape[0], *op.size), scale=1)
    weights = Field(HEATMAP_WEIGHTS, NUMBERS.name, shape=field.shape[:1])
    return [maps, weights] if op.convention else [maps]


def finish(chain: Sequence[ops.Op], outputs: Outputs) -> None:
    """Apply a chain's label ops. Heatmaps come first, since they need the points in pixels."""
    work, final = outputs.work, outputs.final
    for op in chain:
        if isinstance(op, ops.Heatmaps) and final.keys() & {HEATMAPS, HEATMAP_WEIGHTS}:
            _draw_heatmaps(op, outputs)
    for op in chain:
        if isinstance(op, ops.OneHotMask) and "mask" in final:
            one_hot(work["mask"], final["mask"])
        elif isinstance(op, ops.NormalizeLandmarks):
            points, size = work["landmarks"], np.array(outputs.size, np.float32)
            points[:] = (points + 0.5) / size * work[LABELLED][..., None]
    if box_ops := [op for op in chain if isinstance(op, BOX_FORMS)]:
        form = BoxForm.of(box_ops)
        unpadded = work.get(IMAGE_SIZE.name)
        sizes = np.array(outputs.size if unpadded is None else unpadded[:, ::-1], np.float32)
        for boxes in (work[key] for key in work.keys() & {"box", BOXES}):
            form.apply(boxes[:, None] if boxes.ndim == 2 else boxes, sizes.reshape(-1, 1, 2))


def one_hot(classes: np.ndarray, out: np.ndarray) -> None:
    """Write `[B, ...]` class numbers as `[B, classes, ...]` floats."""
    # numpy compares narrow integers several times as fast.
    count, dtype = np.int64(out.shape[1]), np.min_scalar_type(-1 - out.shape[1])
    numbers = np.arange(count, dtype=dtype).reshape(-1, *[1] * (classes.ndim - 1))
    narrow = classes.clip(np.int64(-1), count).astype(dtype)
    np.equal(narrow[:, None], numbers, out=out, casting="unsafe")


def _gaussian(distances: np.ndarray, sigma: float) -> np.ndarray:
    exponents = (distances.astype(np.float32) / np.float32(sigma)) ** 2 / -2
    # Beyond this, products would be subnormal, and a hundred times as slow.
    return np.exp(np.maximum(exponents, -40)) * (exponents > -40)


def _profiles(
    op: ops.Heatmaps, points: np.ndarray, size: int, side: int
) -> tuple[np.ndarray, np.ndarray | bool]:
    """Return each heatmap's values along one axis, and whether its peak is near enough to count."""
    if op.convention is None:
        peaks = (points + 0.5) * np.float32(side / size) - 0.5
        peaks = np.floor(peaks + 0.5).clip(0, side - 1) if op.rounded else peaks
        return _gaussian(np.arange(side, dtype=np.float32) - peaks, op.sigma), True
    # The papers' code draws a patch of three sigmas, and rounds towards zero.
    is_unbiased, radius = op.convention == "udp", 3 * op.sigma
    stride = float(np.float32(max(size - 1, 1) / max(side - 1, 1))) if is_unbiased else size / side
    exact = points.astype(np.float64) / stride
    whole, cells = np.trunc(exact + 0.5), np.arange(side)
    low, high = np.trunc(whole - radius), np.trunc(whole + radius + 1)
    peaks = low + (2 * radius + 1) // 2 + (exact - whole if is_unbiased else 0)
    is_covered = (cells >= low) & (cells < high)
    return _gaussian(cells - peaks, op.sigma) * is_covered, ((low < side) & (high >= 0))[..., 0]


def _draw_heatmaps(op: ops.Heatmaps, outputs: Outputs) -> None:
    points, final = outputs.work["landmarks"], outputs.final
    across, is_near_x = _profiles(op, points[..., :1], outputs.size[0], op.size[1])
    down, is_near_y = _profiles(op, points[..., 1:], outputs.size[1], op.size[0])
    weights = outputs.work[LABELLED if op.convention else VISIBLE] & is_near_x & is_near_y
    if HEATMAP_WEIGHTS in final:
        final[HEATMAP_WEIGHTS][:] = weights
    if HEATMAPS in final:
        down = down * weights[..., None]
        np.multiply(down[..., None], across[..., None, :], out=final[HEATMAPS])
