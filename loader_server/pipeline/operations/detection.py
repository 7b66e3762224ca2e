"""The ops of detectors' recipes as moves of the plan's frames, with torchvision's draws."""

import numpy as np

from loader_client import ops
from loader_client.protocol.fields import BOXES, PARTNERS, Schema
from loader_server.kernels import boxes
from loader_server.pipeline.boxes import MovedBoxes, Scene, joined
from loader_server.pipeline.operations.geometry import as_column, crop, pad_sides, scale
from loader_server.pipeline.planner import Planner, between


def mosaic(op: ops.Mosaic, plan: Planner, active: np.ndarray) -> None:
    """Arrays here are [x and y, sample, tile]. Tile 0 is the sample's own."""
    partners = plan.partners
    assert partners is not None
    uniform, size = plan.uniform(4), as_column(op.size)[..., None]
    is_drawn = uniform[0] < op.p
    originals = np.dstack([plan.sizes[..., None], partners.sizes.reshape(2, -1, PARTNERS)])
    fitted = np.maximum(np.rint(originals * (size / originals).min(axis=0)), 1)
    meeting = np.floor((uniform[1:3, :, None] + 0.5) * size)
    quadrants = ((uniform[3, :, None] * 4).astype(np.int64) + np.arange(4)) % 4
    lies_before = np.array([quadrants % 2, quadrants // 2]) == 0
    corners = np.where(is_drawn[:, None], meeting - fitted * lies_before, (2 * size - fitted) // 2)
    scales = fitted / originals
    (across, down), (x, y) = scales[..., 0], corners[..., 0]
    plan.open(active, plan.fills[id(op)])
    plan.move(active, (across, 0, x, 0, down, y), 2 * size[:, 0, 0])
    plan.fence_window(active)

    # Later ops move the sample's own matrix alone, so the partners go into its original's pixels.
    shifts = ((corners[..., 1:] - corners[..., :1]) / scales[..., :1]).reshape(2, -1)
    scales = (scales[..., 1:] / scales[..., :1]).reshape(2, -1)
    used = np.flatnonzero(is_drawn.repeat(PARTNERS))
    into_own = np.zeros((len(used), 6))
    into_own[:, [0, 4]], into_own[:, [2, 5]] = scales.T[used], shifts.T[used]
    plan.add_layers(used // PARTNERS, partners.samples[used], partners.sizes[:, used], into_own)
    if plan.scene is not None and partners.scene is not None:
        theirs = partners.scene.take(is_drawn[partners.scene.owners // PARTNERS])
        layers = plan.count + used.searchsorted(theirs.owners)
        theirs = theirs._replace(owners=theirs.owners // PARTNERS, layers=layers)
        plan.scene = joined([plan.scene, theirs])


def _boxes_in_frame(plan: Planner) -> tuple[MovedBoxes, np.ndarray]:
    """Return them with their samples. A sample's one `box` counts as a list of one."""
    samples = np.arange(plan.count)
    scene = plan.scene or Scene(Schema(), samples, samples, {BOXES: plan.labels["box"]})
    return plan.moved_boxes(scene), scene.owners


def _drop(plan: Planner, is_dropped: np.ndarray) -> None:
    """Closing the window keeps later ops from bringing their objects back into view."""
    if plan.scene is not None and is_dropped.any():
        has_lost = np.bincount(plan.scene.owners[is_dropped], minlength=plan.count) > 0
        plan.close(has_lost)
        plan.scene = plan.scene.take(~is_dropped)


def iou_crop(op: ops.RandomIoUCrop, plan: Planner, active: np.ndarray) -> None:
    (corners, *_), owners = _boxes_in_frame(plan)
    bounds = np.array([op.min_scale, op.max_scale, op.min_aspect_ratio, op.max_aspect_ratio])
    starts, seeds = owners.searchsorted(np.arange(plan.count + 1)), plan.uniform(1)[0]
    options = np.array(op.sampler_options)
    found = boxes.iou_windows(plan.sizes, corners, starts, seeds, bounds, options, op.trials)
    is_cropped, extent = active & (found[2] > 0), np.maximum(found[2:], 1)
    crop(plan, is_cropped, found[:2], extent)
    centres = (corners[:, :2] + corners[:, 2:].astype(np.float64)) / 2 - found[:2].T[owners]
    is_within = ((centres > 0) & (centres < extent.T[owners])).all(axis=1)
    _drop(plan, is_cropped[owners] & ~is_within)


def are_too_small(op: ops.SanitizeBoundingBoxes, corners: np.ndarray) -> np.ndarray:
    sides = corners[:, 2:] - corners[:, :2]
    return (sides.min(axis=1) < op.min_size) | (sides.prod(axis=1) < op.min_area)


def sanitize(op: ops.SanitizeBoundingBoxes, plan: Planner, active: np.ndarray) -> None:
    (corners, shares, _), owners = _boxes_in_frame(plan)
    is_hidden = shares < op.min_visibility - 1e-6
    _drop(plan, active[owners] & (are_too_small(op, corners) | is_hidden))


def zoom_out(op: ops.RandomZoomOut, plan: Planner, active: np.ndarray) -> None:
    uniform = plan.uniform(4)
    active = active & (uniform[0] < op.p)
    added = np.floor(plan.sizes * between(uniform[1], op.side_range)) - plan.sizes
    before = np.floor(added * uniform[2:])
    pad_sides(plan, active, (*before, *added - before), plan.fills[id(op)])


def _scale(op: ops.Op, plan: Planner, active: np.ndarray, size: np.ndarray) -> None:
    scale(op, plan, active, np.maximum(np.floor(size, dtype=float), 1))


def scale_jitter(op: ops.ScaleJitter, plan: Planner, active: np.ndarray) -> None:
    fit = (np.array(op.target_size)[:, None] / plan.sizes).min(axis=0)
    # torchvision works this out in float32, which now and then decides a pixel.
    factor = fit.astype(np.float32) * between(plan.uniform(1)[0], op.scale_range).astype(np.float32)
    _scale(op, plan, active, plan.sizes.astype(np.float32) * factor)


def shortest_size(op: ops.RandomShortestSize, plan: Planner, active: np.ndarray) -> None:
    sides = np.take(op.min_size, (plan.uniform(1)[0] * len(op.min_size)).astype(np.int64))
    most = (op.max_size or np.inf) / plan.sizes.max(axis=0)
    _scale(op, plan, active, plan.sizes * np.minimum(sides / plan.sizes.min(axis=0), most))


def pad_to_batch(op: ops.PadToBatch, plan: Planner, active: np.ndarray) -> None:
    def pad() -> None:
        size = np.ceil(plan.sizes.max(axis=1, keepdims=True) / op.multiple) * op.multiple
        sides = np.vstack([np.zeros_like(plan.sizes), size - plan.sizes])
        pad_sides(plan, plan.everyone, sides, plan.fills[id(op)])

    plan.unpadded, plan.pad_to_batch = plan.sizes, pad
