"""A batch, and what can be done with one: map points back to the original, or look at it."""

import collections
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from loader_client.protocol import drawing, release1
from loader_client.protocol.drawing import Traits
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import TEXT, Schema

if TYPE_CHECKING:
    from PIL.Image import Image

# A tensor, a tensor for each view, or a text for each sample.
Value: TypeAlias = torch.Tensor | list[torch.Tensor] | list[str]

# Trainers rebuild batches as plain dicts. The traits of the open datasets then stand in.
IN_USE: weakref.WeakKeyDictionary[object, Sequence[Traits]] = weakref.WeakKeyDictionary()


class Batch(dict[str, Value]):
    """A dict that remembers what its numbers mean, for each of its views."""

    traits: Sequence[Traits] = ()

    def __reduce__(self) -> tuple[type, tuple[()], None, None, Iterator[tuple[str, Value]]]:
        # Saved, it is a plain dict, which torch.load takes without trusting any class.
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> "Batch":
        copy = Batch(self)
        copy.traits = self.traits
        return copy


def _candidates(batch: object, view: int) -> list[Traits]:
    own = getattr(batch, "traits", ())
    found = [own] if own else list(IN_USE.values())
    # The views that a Python step returns share their traits.
    shared = [each[0] for each in found if len(each) == 1 <= view and each[0].schema.is_open_ended]
    return [each[view] for each in found if view < len(each)] + shared


def _tensor_of(batch: Mapping[str, object], key: str, view: int) -> torch.Tensor | None:
    """This view's tensor under the key. Users may have put anything there."""
    value = batch.get(key)
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        if not -len(value) <= view < len(value):
            raise LoaderError(f"view is {view}, and this batch has views 0 to {len(value) - 1}.")
        value = value[view]
    return value if isinstance(value, torch.Tensor) else None


def to_original(
    points: torch.Tensor | npt.ArrayLike, batch: Mapping[str, object], *, view: int = 0
) -> torch.Tensor:
    """Take points back to the pixels of the original images.

    Where a sample was mirrored, its left and right points swap back.

    Args:
        points: `[B, K, 2]`, in the units of `batch["landmarks"]`.
        batch: As the dataset gave it, made without `fields=`.
        view: Which view the points lie in, after `ops.Views`.

    Returns:
        `[B, K, 2]` floats, on the device of `points`.
    """
    affine = _tensor_of(batch, "affine", view) if isinstance(batch, Mapping) else None
    if affine is None:
        raise LoaderError("to_original needs the batch as a dict with its 'affine'.")
    points = torch.as_tensor(points)
    affine = affine.to(points.device, torch.float32)
    if points.ndim != 3 or points.shape[::2] != (len(affine), 2):
        raise LoaderError(
            f"to_original needs points as [{len(affine)}, K, 2], not {list(points.shape)}."
        )
    if not affine.flatten(1).any(dim=1).all():
        raise LoaderError(
            "to_original cannot undo a Python step that may have moved pixels. If it moves none, "
            "wrap it as ops.Python(function, moves_pixels=False)."
        )
    count, candidates = points.shape[1], _candidates(batch, view)
    fitting = [each for each in candidates if each.num_landmarks == count] or candidates
    mirrors = {each.mirror for each in fitting if each.num_landmarks == count} or {None}
    if len(mirrors) != 1 or len({each.fractions for each in fitting}) != 1:
        raise LoaderError("to_original needs the batch as ZmqDataset gave it, or copy.copy of it.")
    points = points.to(torch.promote_types(points.dtype, torch.float32))
    if fitting[0].fractions:
        if (image := _tensor_of(batch, "image", view)) is None:
            raise LoaderError(
                "After NormalizeLandmarks, to_original needs the batch's 'image' too."
            )
        points = points * points.new_tensor(image.shape[:1:-1]) - 0.5
    (a, b, c), (d, e, f) = affine.permute(1, 2, 0)[..., None]
    x, y, determinant = points[..., 0] - c, points[..., 1] - f, a * e - b * d
    original = torch.stack([(e * x - b * y) / determinant, (a * y - d * x) / determinant], dim=-1)
    if (mirror := mirrors.pop()) is None:
        return original
    return torch.where(determinant[..., None] < 0, original[:, list(mirror)], original)


def show(batch: Mapping[str, object], *, view: int = 0) -> "Image":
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
    # Users add predictions under the usual keys, such as a mask where the data has none.
    usual = [field for field in release1.FIELDS if traits.schema.get(field.name) is None]
    schema = Schema([*traits.schema, *usual])
    values: dict[str, np.ndarray | list[str]] = {}
    for field in schema:
        key, value = field.name, batch.get(field.name)
        if (tensor := _tensor_of(batch, key, view)) is not None:
            tensor = tensor[:, view] if field.is_final and tensor.ndim == 5 else tensor
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            values[key] = tensor.detach().cpu().numpy()
        elif field.kind == TEXT and isinstance(value, list | tuple):
            values[key] = list(value)
    return drawing.draw(values, dataclasses.replace(traits, schema=schema))
