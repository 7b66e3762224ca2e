"""The ops of detectors' recipes as moves of the plan's frames, with torchvision's draws."""

import numpy as np

from loader_client import ops
from loader_client.protocol.fields import BOXES, PARTNERS, Schema
from loader_server.kernels import boxes, stages
from loader_server.pipeline.objects import Scene, move_boxes
from loader_server.pipeline.operations.geometry import as_column, pad_sides, scale
from loader_server.pipeline.passes import IDENTITY, fence
from loader_server.pipeline.planner import Layers, Planner, between


def mosaic(op: ops.Mosaic, plan: Planner, active: np.ndarray) -> None:
    """Lay four tiles around a point. Arrays are [x and y, sample, tile], the sample's own first."""
    assert plan.partners is not None
    partners, their_sizes, their_scene = plan.partners
    uniform, size = plan.uniform(4), as_column(op.size)[..., None]
    is_drawn = uniform[0] < op.p
    originals = np.dstack([plan.sizes[..., None], their_sizes.reshape(2, -1, PARTNERS)])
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
    fences = fence(IDENTITY, their_sizes[:, used], stages.CONSTANT)
    plan.further_layers = Layers(used // PARTNERS, partners[used], into_own, fences)
    if plan.scene is not None and their_scene is not None:
        theirs = their_scene.take(is_drawn[their_scene.owners // PARTNERS])
        layers = plan.count + used.searchsorted(theirs.owners)
        theirs = theirs._replace(owners=theirs.owners // PARTNERS, layers=layers)
        plan.scene = plan.scene.join(theirs)


def _boxes_in_frame(plan: Planner) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the boxes, their visible shares and their samples. One `box` counts as a list."""
    samples = np.arange(plan.count)
    scene = plan.scene or Scene(Schema(), samples, samples, {BOXES: plan.labels["box"]})
    return *move_boxes(scene, plan.geometry(), plan.routes())[:2], scene.owners


def _drop(plan: Planner, is_dropped: np.ndarray) -> None:
    """Drop boxes, and close their windows so that no later op brings their objects back."""
    if plan.scene is not None and is_dropped.any():
        plan.close(np.bincount(plan.scene.owners[is_dropped], minlength=plan.count) > 0)
        plan.scene = plan.scene.take(~is_dropped)


def iou_crop(op: ops.RandomIoUCrop, plan: Planner, active: np.ndarray) -> None:
    corners, _, owners = _boxes_in_frame(plan)
    bounds = np.array([op.min_scale, op.max_scale, op.min_aspect_ratio, op.max_aspect_ratio])
    starts, seeds = owners.searchsorted(np.arange(plan.count + 1)), plan.uniform(1)[0]
    options = np.array(op.sampler_options)
    found = boxes.iou_windows(plan.sizes, corners, starts, seeds, bounds, options, op.trials)
    is_cropped, extent = active & (found[2] > 0), np.maximum(found[2:], 1)
    plan.crop(is_cropped, found[:2], extent)
    centres = (corners[:, :2] + corners[:, 2:].astype(np.float64)) / 2 - found[:2].T[owners]
    is_within = ((centres > 0) & (centres < extent.T[owners])).all(axis=1)
    _drop(plan, is_cropped[owners] & ~is_within)


def are_too_small(op: ops.SanitizeBoundingBoxes, corners: np.ndarray) -> np.ndarray:
    sides = corners[:, 2:] - corners[:, :2]
    return (sides.min(axis=1) < op.min_size) | (sides.prod(axis=1) < op.min_area)


def sanitize(op: ops.SanitizeBoundingBoxes, plan: Planner, active: np.ndarray) -> None:
    corners, shares, owners = _boxes_in_frame(plan)
    is_hidden = shares < op.min_visibility - 1e-6
    _drop(plan, active[owners] & (are_too_small(op, corners) | is_hidden))


def zoom_out(op: ops.RandomZoomOut, plan: Planner, active: np.ndarray) -> None:
    uniform = plan.uniform(4)
    active = active & (uniform[0] < op.p)
    added = np.floor(plan.sizes * between(uniform[1], op.side_range)) - plan.sizes
    before = np.floor(added * uniform[2:])
    pad_sides(plan, active, (*before, *added - before), plan.fills[id(op)])


def scale_jitter(op: ops.ScaleJitter, plan: Planner, active: np.ndarray) -> None:
    fit = (np.array(op.target_size)[:, None] / plan.sizes).min(axis=0)
    # torchvision works this out in float32, which now and then decides a pixel.
    factor = fit.astype(np.float32) * between(plan.uniform(1)[0], op.scale_range).astype(np.float32)
    scale(op, plan, active, np.floor(plan.sizes.astype(np.float32) * factor, dtype=float).clip(1))


def shortest_size(op: ops.RandomShortestSize, plan: Planner, active: np.ndarray) -> None:
    sides = np.take(op.min_size, (plan.uniform(1)[0] * len(op.min_size)).astype(np.int64))
    most = (op.max_size or np.inf) / plan.sizes.max(axis=0)
    factor = np.minimum(sides / plan.sizes.min(axis=0), most)
    scale(op, plan, active, np.floor(plan.sizes * factor).clip(1))


def pad_to_batch(op: ops.PadToBatch, plan: Planner, active: np.ndarray) -> None:
    def pad() -> None:
        size = np.ceil(plan.sizes.max(axis=1, keepdims=True) / op.multiple) * op.multiple
        sides = np.vstack([np.zeros_like(plan.sizes), size - plan.sizes])
        pad_sides(plan, plan.everyone, sides, plan.fills[id(op)])

    plan.unpadded, plan.pad_to_batch = plan.sizes, pad
