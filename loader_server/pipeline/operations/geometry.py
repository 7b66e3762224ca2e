"""Each geometric op as a move of the plan's frames, with torchvision's rounding and draws."""

import numpy as np

from loader_client import ops
from loader_client.ops.converted import TimmCenterCrop, TimmCrop, TimmResize
from loader_client.protocol.fields import BOXES, PARTNERS, Schema
from loader_server.fields.points import LABELLED
from loader_server.kernels import boxes, frames, stages
from loader_server.pipeline import filters
from loader_server.pipeline.fills import Fills
from loader_server.pipeline.filters import Sampling
from loader_server.pipeline.objects import Scene, move_boxes
from loader_server.pipeline.passes import IDENTITY, Number, Numbers, fence
from loader_server.pipeline.planner import Layers, Planner, between, size_text, tried_rectangles

# InsightFace puts the eyes, the nose and the mouth's corners here, in a crop of 112 pixels.
_ARCFACE = np.array(
    [[38.2946, 73.5318, 56.0252, 41.5493, 70.7299], [51.6963, 51.5014, 71.7366, 92.3655, 92.2041]]
).T


def scale(
    op: ops.Op, plan: Planner, active: np.ndarray, size: Numbers, sampling: Sampling | None = None
) -> None:
    """Resize the whole frame, with the op's own filter unless `sampling` is given."""
    given = vars(op)
    sampling = sampling or filters.of_resize(given["interpolation"], given.get("antialias", True))
    plan.resize(active, size, sampling, at_corners=op.quirk == "corner_masks")


def _with_short_side(plan: Planner, side: Number | None, most: int | None = None) -> Numbers:
    """Return the sizes that have this short side, but a long one of at most `most`."""
    short, long = plan.sizes.min(axis=0), plan.sizes.max(axis=0)
    is_free, side = side is None, short if side is None else side
    new_long = np.floor(side * long / short)
    if most:
        is_limited = is_free | (new_long > most)
        side = np.where(is_limited, np.floor(most * side / new_long), side)
        new_long = np.where(is_limited, most, new_long)
    is_tall, new_short = plan.sizes[0] <= plan.sizes[1], np.maximum(side, 1)
    return np.where(is_tall, new_short, new_long), np.where(is_tall, new_long, new_short)


def resize(op: ops.Resize, plan: Planner, active: np.ndarray) -> None:
    size = op.size
    new = size[::-1] if isinstance(size, tuple) else _with_short_side(plan, size, op.max_size)
    scale(op, plan, active, new)


def timm_resize(op: TimmResize, plan: Planner, active: np.ndarray) -> None:
    ratios = plan.sizes / as_column(op.size)
    ratio = ratios.max(axis=0) * op.longest + ratios.min(axis=0) * (1 - op.longest)
    scale(op, plan, active, np.maximum(np.rint(plan.sizes / ratio), 1))


def random_resize(op: ops.RandomResize, plan: Planner, active: np.ndarray) -> None:
    side = np.floor(between(plan.uniform(1)[0], (op.min_size, op.max_size)))
    scale(op, plan, active, _with_short_side(plan, side))


def pad_sides(
    plan: Planner, active: np.ndarray, sides: Numbers, fills: Fills, mode: str = "constant"
) -> None:
    """Pad the left, top, right and bottom sides. A negative width crops, before the others pad."""
    widths = np.array(sides).reshape(4, -1)
    plan.close(active)
    if widths.min() < 0:
        cropped, widths = np.maximum(-widths, 0), np.maximum(widths, 0)
        size = plan.sizes - cropped[:2] - cropped[2:]
        is_empty = active & (size < 1).any(axis=0)
        plan.refuse(is_empty, lambda _: "the negative padding leaves no pixels.")
        plan.crop(active, cropped[:2], np.maximum(size, 1))
    if (padded := active & widths.any(axis=0)).any():
        plan.pad(padded, widths, getattr(stages, mode.upper()), fills)


def pad(op: ops.Pad, plan: Planner, active: np.ndarray) -> None:
    pad_sides(plan, active, op.padding, plan.fills[id(op)], op.padding_mode)


def _centre_in(op: ops.Op, plan: Planner, active: np.ndarray, size: np.ndarray) -> None:
    lacking = np.maximum(size - plan.sizes, 0)
    pad_sides(plan, active, (*lacking // 2, *(lacking + 1) // 2), plan.fills[id(op)])


def as_column(size: tuple[int, int]) -> np.ndarray:
    """Return an op's height and width as a column of x and y."""
    return np.array([[size[1]], [size[0]]], float)


def center_crop(op: ops.CenterCrop | TimmCenterCrop, plan: Planner, active: np.ndarray) -> None:
    size = as_column(op.size)
    _centre_in(op, plan, active, size)
    plan.crop(active, np.rint((plan.sizes - size) / 2), size)


def letterbox(op: ops.Letterbox, plan: Planner, active: np.ndarray) -> None:
    size = as_column(op.size)
    fitted = np.maximum(np.rint(plan.sizes * (size / plan.sizes).min(axis=0)), 1)
    scale(op, plan, active, fitted, plan.default)
    _centre_in(op, plan, active, size)


def random_crop(op: ops.RandomCrop, plan: Planner, active: np.ndarray) -> None:
    size = as_column(op.size)
    sides = np.zeros((2, 2, plan.count)) + np.reshape(op.padding or (0,) * 4, (2, 2, 1))
    if op.pad_if_needed:
        sides += np.maximum(size - plan.sizes - sides.sum(axis=0), 0)
    if sides.any():
        pad_sides(plan, active, sides.reshape(4, -1), plan.fills[id(op)], op.padding_mode)
    plan.refuse(
        active & (plan.sizes < size).any(axis=0),
        lambda sample: (
            f"RandomCrop of {op.size[1]} x {op.size[0]} is larger than the image, "
            f"{size_text(plan.sizes, sample)}. Pass pad_if_needed=True, or resize first."
        ),
    )
    plan.crop(active, np.floor(plan.uniform(2) * (plan.sizes - size + 1)), size)


def resized_crop(op: ops.RandomResizedCrop | TimmCrop, plan: Planner, active: np.ndarray) -> None:
    tries = tried_rectangles(plan, op.scale, op.ratio)
    fits = ((tries > 0) & (tries <= plan.sizes[:, None])).all(axis=0)
    extent = tries[:, fits.argmax(axis=0), np.arange(plan.count)]
    corner = np.floor(plan.uniform(2) * (plan.sizes - extent + 1))
    if not (found := fits.any(axis=0)).all():
        width, height = plan.sizes
        central = np.minimum(plan.sizes, np.rint([height * op.ratio[1], width / op.ratio[0]]))
        extent = np.where(found, extent, np.maximum(central, 1))
        corner = np.where(found, corner, (plan.sizes - extent) // 2)
    plan.crop(active, corner, extent)
    if not isinstance(op, TimmCrop):
        scale(op, plan, active, op.size[::-1])
        return
    is_bilinear = plan.uniform(1)[0] < 0.5
    for name, chosen in (("bilinear", is_bilinear), ("bicubic", ~is_bilinear)):
        scale(op, plan, active & chosen, op.size[::-1], filters.of_resize(name))


def warp(
    op: ops.Op, plan: Planner, active: np.ndarray, matrix: Numbers, name: str | None = None
) -> None:
    """Apply an affine map within the frame. `name` takes the place of the op's filter."""
    a, b, c, d, e, f = matrix
    active = active & ((a != 1) | (e != 1) | (np.abs(b) + np.abs(c) + np.abs(d) + np.abs(f) > 0))
    sampling = filters.of_warp(name or vars(op)["interpolation"] or plan.default.filter)
    plan.warp(active, matrix, sampling, plan.fills[id(op)], is_soft=op.quirk == "soft_edges")


def about(centre: Numbers, linear: Numbers, shift: Numbers = (0, 0)) -> Numbers:
    """Return the map that applies a 2 x 2 matrix around `centre`, and then a shift."""
    (a, b, d, e), (x, y) = linear, centre
    return a, b, x - a * x - b * y + shift[0], d, e, y - d * x - e * y + shift[1]


def rotation(degrees: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the 2 x 2 matrix of a clockwise turn. Right angles are exact."""
    radians = degrees * (np.pi / 180)
    cos, sin = (np.rint(part(radians) * 2.0**40) * 2.0**-40 for part in (np.cos, np.sin))
    return cos, -sin, sin, cos


def random_affine(op: ops.RandomAffine, plan: Planner, active: np.ndarray) -> None:
    uniform = plan.uniform(6)
    a, b, d, e = rotation(between(uniform[0], op.degrees))
    if op.shear:
        shears = between(uniform[4], op.shear[:2]), between(uniform[5], op.shear[2:])
        slant_x, slant_y = np.tan(np.radians(shears))
        a, d = a - b * slant_y, d - e * slant_y
        b, e = b - a * slant_x, e - d * slant_x
    if op.scale:
        zoom = between(uniform[3], op.scale)
        a, b, d, e = a * zoom, b * zoom, d * zoom, e * zoom
    shift: Numbers = (0, 0)
    if op.translate:
        shift = np.rint((uniform[1:3] * 2 - 1) * plan.sizes * np.array(op.translate)[:, None])
    warp(op, plan, active, about(op.center or plan.sizes / 2, (a, b, d, e), shift))


def random_rotation(op: ops.RandomRotation, plan: Planner, active: np.ndarray) -> None:
    linear = rotation(-between(plan.uniform(1)[0], op.degrees))
    centre = plan.sizes / 2 if op.expand or not op.center else op.center
    warp(op, plan, active, about(centre, linear))
    if op.expand:
        cos, sin = np.abs(linear[0]), np.abs(linear[2])
        reach = (plan.sizes * cos + plan.sizes[::-1] * sin) / 2
        size = np.ceil(plan.sizes / 2 + reach - 1e-4) - np.floor(plan.sizes / 2 - reach + 1e-4)
        size = np.where(cos * sin == 0, 2 * reach, size)
        plan.zoom(active, (plan.sizes - size) / 2, size, size)


def flip(op: ops.Op, plan: Planner, active: np.ndarray) -> None:
    across, down = (-1, 0, plan.sizes[0], 0, 1, 0), (1, 0, 0, 0, -1, plan.sizes[1])
    matrix = across if isinstance(op, ops.RandomHorizontalFlip) else down
    plan.move(active & (plan.uniform(1)[0] < vars(op)["p"]), matrix)


def _bounds(plan: Planner, key: str) -> np.ndarray:
    """Return rows of left, top, right and bottom around the box or the landmarks, in the frame."""
    if key == "landmarks":
        return frames.bounds(plan.matrices, plan.labels[key], plan.labels[LABELLED])
    box = np.nan_to_num(plan.labels[key])  # A blank box has no extent.
    corners = box.take([[0, 1], [2, 1], [2, 3], [0, 3]], axis=1) - np.float32(0.5)
    return frames.bounds(plan.matrices, corners, np.ones((plan.count, 4), bool))


def _has_extent(bounds: np.ndarray) -> np.ndarray:
    return np.maximum(bounds[2] - bounds[0], bounds[3] - bounds[1]) > 1e-3


def crop_to_subject(
    op: ops.CropToLandmarks | ops.CropToBox | ops.AlignToLandmarks,
    plan: Planner,
    active: np.ndarray,
) -> None:
    """Crop around the points or the box. Without an extent, take the box, or else the frame."""
    bounds = _bounds(plan, op.effect.needs)
    if not (usable := _has_extent(bounds)).all():
        if "box" in plan.labels:
            bounds = np.where(usable, bounds, _bounds(plan, "box"))
        bounds = np.where(_has_extent(bounds), bounds, [*plan.sizes * 0, *plan.sizes])
    margin = ops.CropToLandmarks(1).scale if isinstance(op, ops.AlignToLandmarks) else op.scale
    size, spans = as_column(op.size), bounds[2:] - bounds[:2]
    extent = size * (np.maximum(spans[0] / size[0], spans[1] / size[1]) * margin)
    plan.open(active, plan.fills[id(op)])
    plan.zoom(active, (bounds[:2] + bounds[2:] - extent) / 2, extent, size)


def template_of(op: ops.AlignToLandmarks) -> np.ndarray:
    if op.template != "arcface":
        return np.array(op.template)
    height, width = op.size
    return _ARCFACE * (height / 112) + ((width - height) / 2, 0)


def align_to_landmarks(op: ops.AlignToLandmarks, plan: Planner, active: np.ndarray) -> None:
    """Fit a similarity to the template. With points as complex numbers, it is a linear function."""
    a, b, c, d, e, f = plan.matrices.T[..., None]
    u, v = plan.labels["landmarks"].transpose(2, 0, 1) + 0.5
    points, known = a * u + b * v + c + 1j * (d * u + e * v + f), plan.labels[LABELLED]
    wanted = np.broadcast_to((template_of(op) + 0.5) @ (1, 1j), points.shape)
    # After a mirror, each point will stand in its partner's place.
    points, known = (np.where(a * e < b * d, x[:, plan.mirror], x) for x in (points, known))
    count = np.maximum(known.sum(axis=1), 1)
    centre, goal = (np.where(known, x, 0).sum(axis=1) / count for x in (points, wanted))
    spokes = np.where(known, points - centre[:, None], 0)
    spread = (spokes * spokes.conj()).real.sum(axis=1)
    factor = (spokes.conj() * (wanted - goal[:, None])).sum(axis=1) / np.maximum(spread, 1e-6)
    fits, shift = (spread > 1e-6) & (np.abs(factor) > 1e-9), goal - factor * centre
    matrix = factor.real, -factor.imag, shift.real, factor.imag, factor.real, shift.imag
    plan.open(active & fits, plan.fills[id(op)])
    plan.move(active & fits, matrix, op.size[::-1])
    if not fits.all():
        crop_to_subject(op, plan, active & ~fits)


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
