"""Put a batch together, map it back, hand it to a detector, or draw it."""

import collections
import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from PIL.Image import Image

from loader_client.delivery import drawing
from loader_client.delivery.drawing import Traits
from loader_client.ops.contract import BoxForm
from loader_client.protocol import fields
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BOX_LABELS, BOXES, IMAGE_ID, Schema
from loader_client.protocol.integers import whole_number
from loader_client.protocol.messages import Malformed, Open
from loader_client.transport.received import ReceivedBatch

# A tensor, a tensor for each view, or a text for each sample.
Value: TypeAlias = torch.Tensor | list[torch.Tensor] | list[str]

# The traits of each open dataset, for batches that a trainer has rebuilt as plain dicts.
IN_USE: weakref.WeakKeyDictionary[object, Sequence[Traits]] = weakref.WeakKeyDictionary()
# The open datasets that have boxes of class 0.
WITH_CLASS_0: weakref.WeakSet[object] = weakref.WeakSet()


class Batch(dict[str, Value]):
    """A dict that remembers what its numbers mean, for each of its views."""

    traits: Sequence[Traits] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # Saved, it is a plain dict, which torch.load takes without trusting any class.
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> "Batch":
        copy = Batch(self)
        copy.traits = self.traits
        return copy


Assembled = Batch | tuple[Value, ...]


def assemble(
    received: ReceivedBatch,
    tensors: list[torch.Tensor],
    is_padding: torch.Tensor,
    request: Open,
    traits: Sequence[Traits],
) -> Assembled:
    """Return the batch. `tensors` has a tensor for each array of its layout."""
    batch = Batch()
    batch.traits = traits
    views: dict[str, list[torch.Tensor]] = {}
    for (array, field), tensor in zip(received.layout, tensors, strict=True):
        if request.channels_last and field.is_picture and tensor.ndim == 4:
            tensor = tensor.permute(0, 3, 1, 2)
        if array.view < 0:
            batch[array.key] = tensor
        elif array.view == 0:
            batch[array.key] = views[array.key] = [tensor]
        else:
            views[array.key].append(tensor)
    batch.update(received.texts)
    batch["is_padding"] = is_padding
    if request.fields is None:
        return batch
    if not batch.keys() >= set(request.fields):
        raise Malformed("the server's batch lacks a field")
    return tuple(batch[key] for key in request.fields)


def _candidates(batch: object, view: int) -> list[Traits]:
    """Return the batch's own traits, or those of each open dataset if it has lost them."""
    found = [views] if (views := getattr(batch, "traits", ())) else list(IN_USE.values())
    # The views that a Python step returns share their traits.
    shared = [views[0] for views in found if len(views) == 1 <= view]
    shared = [traits for traits in shared if traits.schema.is_open_ended]
    return [views[view] for views in found if view < len(views)] + shared


def _tensor_of(batch: Mapping[str, object], key: str, view: int) -> torch.Tensor | None:
    """Return this view's tensor under the key, or None if the user has put something else there."""
    value = batch.get(key) if isinstance(batch, Mapping) else None
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        if not -len(value) <= view < len(value):
            raise LoaderError(f"view is {view}, and this batch has views 0 to {len(value) - 1}.")
        value = value[view]
    return value if isinstance(value, torch.Tensor) else None


def to_original(
    points: torch.Tensor | npt.ArrayLike, batch: Mapping[str, object], *, view: int = 0
) -> torch.Tensor:
    """Take points or boxes back to the pixels of the original images.

    Where a sample was mirrored, its left and right points swap back. After a rotation, a box
    becomes the one around it. A box of zeros stays one.

    Args:
        points: `[B, K, 2]` in the units of `batch["landmarks"]`, boxes as `[B, N, 4]` or `[B, 4]`,
            in the format of the batch's, or the points of boxes as `[B, N, K, 2]`.
        batch: As the dataset gave it, made without `fields=`.
        view: Which view they lie in, after `ops.Views`.

    Returns:
        Floats of the same shape, on the device of `points`. Boxes are x1, y1, x2, y2.
    """
    if (affine := _tensor_of(batch, "affine", view)) is None:
        raise LoaderError("to_original needs the batch as a dict with its 'affine'.")
    try:
        points = torch.as_tensor(points)
    except (TypeError, ValueError):
        raise LoaderError(
            "to_original needs one tensor. Pad a detector's boxes to one count, with "
            "torch.nn.utils.rnn.pad_sequence(boxes, batch_first=True)."
        ) from None
    affine = affine.to(points.device, torch.float32)
    form = points.ndim, *points.shape[-1:]
    if form not in ((3, 2), (4, 2), (2, 4), (3, 4)) or len(points) != len(affine):
        raise LoaderError(
            f"to_original needs points as [{len(affine)}, K, 2] or boxes as [{len(affine)}, N, 4], "
            f"not {list(points.shape)}."
        )
    if not affine.flatten(1).any(dim=1).all():
        raise LoaderError(
            "to_original cannot undo a Python step that may have moved pixels. If it moves none, "
            "wrap it as ops.Python(function, moves_pixels=False)."
        )
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    if points.shape[-1] == 2:
        return _original_points(points, affine, batch, view)
    points = _as_corners(points, batch, view)
    corners = points[..., [0, 1, 2, 1, 2, 3, 0, 3]].unflatten(-1, (4, 2))
    corners = _undone(corners - 0.5, affine) + 0.5
    return torch.cat([corners.amin(-2), corners.amax(-2)], -1) * points.any(-1, keepdim=True)


def _as_corners(boxes: torch.Tensor, batch: Mapping[str, object], view: int) -> torch.Tensor:
    """Return boxes in the batch's format as corners in pixels."""
    with_boxes = [traits for traits in _candidates(batch, view) if traits.schema.of_kind("boxes")]
    if len(forms := {traits.box_form for traits in with_boxes} or {BoxForm()}) > 1:
        raise LoaderError(
            "The open datasets give boxes in several formats, so the batch must be as ZmqDataset "
            "gave it, or copy.copy of it."
        )
    if (form := forms.pop()) == BoxForm():
        return boxes
    if (sizes := _tensor_of(batch, "image_size", view)) is not None:
        sizes = sizes.flip(-1).reshape(-1, *[1] * (boxes.ndim - 2), 2).to(boxes.device)
    elif (image := _tensor_of(batch, "image", view)) is not None:
        sizes = boxes.new_tensor(image.shape[:-3:-1])
    elif form.is_normalized:
        raise LoaderError("After NormalizeBoxes, the batch must have its 'image' too.")
    form.undo(corners := boxes.clone(), sizes)
    return corners


def _undone(points: torch.Tensor, affine: torch.Tensor) -> torch.Tensor:
    (a, b, c), (d, e, f) = affine.permute(1, 2, 0).reshape(2, 3, -1, *[1] * (points.ndim - 2))
    x, y, determinant = points[..., 0] - c, points[..., 1] - f, a * e - b * d
    return torch.stack([(e * x - b * y) / determinant, (a * y - d * x) / determinant], dim=-1)


def _original_points(
    points: torch.Tensor, affine: torch.Tensor, batch: Mapping[str, object], view: int
) -> torch.Tensor:
    count, candidates = points.shape[-2], _candidates(batch, view)
    fitting = [traits for traits in candidates if traits.num_landmarks == count] or candidates
    mirrors = {traits.mirror for traits in fitting if traits.num_landmarks == count} or {None}
    if len(mirrors) != 1 or len({traits.fractions for traits in fitting}) != 1:
        raise LoaderError("to_original needs the batch as ZmqDataset gave it, or copy.copy of it.")
    if fitting[0].fractions:
        if (image := _tensor_of(batch, "image", view)) is None:
            raise LoaderError(
                "After NormalizeLandmarks, to_original needs the batch's 'image' too."
            )
        points = points * points.new_tensor(image.shape[:1:-1]) - 0.5
    original = _undone(points, affine)
    if (mirror := mirrors.pop()) is None:
        return original
    is_mirrored = affine[:, 0, 0] * affine[:, 1, 1] < affine[:, 0, 1] * affine[:, 1, 0]
    is_mirrored = is_mirrored.reshape(-1, *[1] * (points.ndim - 1))
    return torch.where(is_mirrored, original[..., list(mirror), :], original)


def to_targets(
    batch: Mapping[str, object], *, view: int = 0, label_offset: int | None = None
) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
    """Return the `(images, targets)` that torchvision's detectors take.

    Args:
        batch: As the dataset gave it, made without `fields=`.
        view: Which view to take, after `ops.Views`.
        label_offset: Is added to each label. Most detectors take class 0 for the background, so
            a source that has it needs 1, or else 0 to keep its classes as they are.

    Returns:
        Each image without the padding of `PadToBatch`, as floats from 0 to 1 if it was uint8. For
        each a dict of `boxes`, `labels`, `iscrowd`, `area` and `image_id`. That is the annotation
        file's id, as a tensor or a string, and else the sample's `index`. Where boxes have points,
        `keypoints` has x and y from the image's corner, and 1 if visible. After `InstanceMasks`,
        `masks` has each box's mask, under its stride, which Mask R-CNN needs to be 1. `boxes` keep
        the batch's format, and `area` is in pixels.
    """
    keys = "image", "index", "image_size", IMAGE_ID, *fields.BOX_KEYS
    found = {key: _tensor_of(batch, key, view) for key in keys}
    tensors = {key: tensor for key, tensor in found.items() if tensor is not None}
    if not tensors.keys() >= {"image", BOXES, BOX_LABELS}:
        raise LoaderError(
            "to_targets needs a batch as a dict with image, boxes and box_labels. Make the dataset "
            "without fields=, and for a list with a row for each box pass --per-image."
        )
    images, boxes = tensors["image"], tensors[BOXES]
    images = images / 255 if images.dtype == torch.uint8 else images
    sizes = tensors.get("image_size", np.tile(images.shape[-2:], (len(images), 1))).tolist()
    corners = _as_corners(boxes, batch, view)
    parts = {
        "boxes": boxes,
        "labels": tensors[BOX_LABELS] + _offset_for(batch, tensors[BOX_LABELS], label_offset),
        "area": (corners[..., 2:] - corners[..., :2]).prod(-1),
    }
    if fields.BOX_CROWD in tensors:
        parts["iscrowd"] = tensors[fields.BOX_CROWD].long()
    if tensors.keys() >= {fields.BOX_LANDMARKS, fields.BOX_VISIBLE}:
        is_visible = tensors[fields.BOX_VISIBLE][..., None]
        points = (tensors[fields.BOX_LANDMARKS] + 0.5) * is_visible
        parts["keypoints"] = torch.cat([points, is_visible], -1)
    counts = (tensors[BOX_LABELS] >= 0).sum(dim=1).tolist()
    targets = [
        {key: part[row, :count] for key, part in parts.items()} for row, count in enumerate(counts)
    ]
    if (masks := tensors.get(fields.BOX_MASKS)) is not None:
        stride = -(-images.shape[-1] // masks.shape[-1])
        for target, padded, count, size in zip(targets, masks, counts, sizes, strict=True):
            height, width = (-(-side // stride) for side in size)
            target["masks"] = padded[:count, :height, :width]
    ids: Any = tensors.get(IMAGE_ID, batch.get(IMAGE_ID, tensors.get("index", ())))
    for target, image_id in zip(targets, ids, strict=False):
        target[IMAGE_ID] = image_id
    pairs = zip(images, sizes, strict=True)
    return [image[:, :height, :width] for image, (height, width) in pairs], targets


def _offset_for(batch: Mapping[str, object], labels: torch.Tensor, given: object) -> int:
    if given is not None:
        if (offset := whole_number(given, -(2**31), 2**31)) is None:
            raise LoaderError(f"label_offset must be a whole number, not {given!r}.")
        return offset
    if traits := getattr(batch, "traits", ()):
        has_class_0 = traits[0].has_box_class_0
    else:
        has_class_0 = bool(WITH_CLASS_0) or bool((labels == 0).any())
    if has_class_0:
        raise LoaderError(
            "This data has boxes of class 0, which most detectors take for the background. Call "
            "to_targets(batch, label_offset=1) to count the classes from 1, or pass label_offset=0 "
            "if your model's first class is 0."
        )
    return 0


def show(batch: Mapping[str, object], *, view: int = 0) -> Image:
    """Draw up to 64 samples as one PIL image: denormalised, with their labels drawn on.

    Args:
        batch: As the dataset gave it, made without `fields=`. Keys of your own are left out.
        view: Which view to draw, after `ops.Views`.
    """
    if not isinstance(batch, Mapping):
        raise LoaderError("show needs a batch as a dict. Make the dataset without fields=.")
    if _tensor_of(batch, "image", view) is None:
        raise LoaderError("show needs a batch with an 'image'.")
    candidates = _candidates(batch, view)
    traits = candidates[-1] if candidates else Traits()
    usual = [field for field in drawing.USUAL_FIELDS if traits.schema.get(field.name) is None]
    schema = Schema([*traits.schema, *usual])
    values: dict[str, np.ndarray | list[str]] = {}
    for field in schema:
        key, value = field.name, batch.get(field.name)
        if (tensor := _tensor_of(batch, key, view)) is not None:
            tensor = tensor[:, view] if field.is_final and tensor.ndim == 5 else tensor
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            values[key] = tensor.detach().cpu().numpy()
        elif field.kind == fields.TEXT and isinstance(value, list | tuple):
            values[key] = list(value)
    return drawing.draw(values, dataclasses.replace(traits, schema=schema))
