"""A batch, and what can be done with one: map points back to the original, or look at it."""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loader_client.protocol import drawing
from loader_client.protocol.drawing import Traits
from loader_client.protocol.errors import LoaderError

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

# Trainers rebuild batches as plain dicts. The traits of the open datasets then stand in.
IN_USE: "weakref.WeakKeyDictionary[Any, Sequence[Traits]]" = weakref.WeakKeyDictionary()


class Batch(dict[str, Any]):
    """A dict of tensors that remembers what its numbers mean, for each of its views."""

    traits: Sequence[Traits] = ()

    def __reduce__(self) -> Any:
        # Saved, it is a plain dict, which torch.load takes without trusting any class.
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> "Batch":
        copy = Batch(self)
        copy.traits = self.traits
        return copy


def _candidates(batch: Any, view: int) -> list[Traits]:
    own = getattr(batch, "traits", ())
    return [each[view] for each in ([own] if own else IN_USE.values()) if view < len(each)]


def _view_of(batch: Any, view: int) -> dict[str, Any]:
    return {key: value[view] if isinstance(value, list) else value for key, value in batch.items()}


def to_original(points: Any, batch: Mapping[str, Any], *, view: int = 0) -> "torch.Tensor":
    """Take `[B, K, 2]` points, in the units of `batch["landmarks"]`, to the original images.

    Where a sample was mirrored, its left and right points swap back.
    """
    import torch

    if not isinstance(batch, Mapping) or "affine" not in batch:
        raise LoaderError("to_original needs the batch as a dict with its 'affine'.")
    own, points = _view_of(batch, view), torch.as_tensor(points)
    affine = own["affine"].to(points.device, torch.float32)
    if points.ndim != 3 or points.shape[::2] != (len(affine), 2):
        raise LoaderError(
            f"to_original needs points as [{len(affine)}, K, 2], not {list(points.shape)}."
        )
    count, candidates = points.shape[1], _candidates(batch, view)
    fitting = [each for each in candidates if each.num_landmarks == count] or candidates
    mirrors = {each.mirror for each in fitting if each.num_landmarks == count} or {None}
    if len(mirrors) != 1 or len({each.fractions for each in fitting}) != 1:
        raise LoaderError("to_original needs the batch as ZmqDataset gave it, or copy.copy of it.")
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    if fitting[0].fractions:
        if "image" not in own:
            raise LoaderError(
                "After NormalizeLandmarks, to_original needs the batch's 'image' too."
            )
        points = points * points.new_tensor(own["image"].shape[:1:-1]) - 0.5
    (a, b, c), (d, e, f) = affine.permute(1, 2, 0)[..., None]
    x, y, determinant = points[..., 0] - c, points[..., 1] - f, a * e - b * d
    original = torch.stack([(e * x - b * y) / determinant, (a * y - d * x) / determinant], dim=-1)
    if (mirror := mirrors.pop()) is None:
        return original
    return torch.where(determinant[..., None] < 0, original[:, list(mirror)], original)


def show(batch: Any, *, view: int = 0) -> "Image":
    """The batch as one picture: denormalised, with its labels drawn on."""
    if isinstance(batch, tuple | list):
        raise LoaderError("show needs a batch as a dict. Make the dataset without fields=.")
    if "image" not in batch:
        raise LoaderError("show needs a batch with an 'image'.")
    arrays: dict[str, np.ndarray] = {
        key: (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
        for key, value in _view_of(batch, view).items()
        if hasattr(value, "is_floating_point")
    }
    candidates = _candidates(batch, view)
    return drawing.draw(arrays, candidates[-1] if candidates else Traits())
