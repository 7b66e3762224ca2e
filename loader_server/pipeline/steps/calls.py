"""Call one of the user's callables in its own way, and take back the pixels with their labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_client.ops.converted import PythonStep
from loader_client.protocol import fields, hashing, limits
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_KEYS, BOX_LABELS, BOX_MASKS, BOXES, IMAGE
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import RESERVED
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.loading import Generators
from loader_server.pipeline.steps.pictures import ChannelsLast, Picture
from loader_server.pipeline.steps.sample import Misfit, Sample, SampleKeys

CONVERT_BOXES = (
    "Steps have boxes as x1, y1, x2, y2 in pixels. For another format, leave that step out and "
    "add ops.ConvertBoundingBoxFormat."
)
_TO_TENSORS = ("ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor")
_SCALING = ("ToTensor", "MaybeToTensor", "ConvertImageDtype")


def check_unclamped(before: Any, after: Any, key: str, name: str) -> None:
    """Refuse a library's colour transform that has cut values which lay far outside 0 to 1."""
    if not hasattr(before, "min") or not hasattr(after, "min") or pictures.top_in(before, 16) != 1:
        return
    if (before.min() < -1 or before.max() > 2) and 0 <= after.min() <= after.max() <= 1:
        raise Misfit(
            f"runs {name}, which needs values from 0 to 1, and would cut those of "
            f"{printable(key, 60)} to that range. Leave it out, or scale them to that range first."
        )


@dataclass
class Call:
    """The call of a step that takes the image alone. The other ways of calling derive from it."""

    step: PythonStep
    function: Callable[..., Any]
    keys: SampleKeys
    generators: Generators

    def run(self, sample: Sample) -> None:
        values, keys = sample.values, self.keys
        sample.repeats += 1
        for key in keys.pictures:
            if key not in keys.inputs and self.step.convention != "each_image":
                values[key] = values[key] if key in keys.deep else pictures.as_users(values[key])
                continue
            if len(keys.inputs) > 1:  # Each picture gets the same draws.
                self.generators.seed(hashing.key(sample.key, 2**33 + sample.repeats))
            if key in keys.deep and self.step.is_stock:
                values[key] = self._on_deep(values[key], key)
            else:
                values[key] = self.function(self._as_taken_by_step(values[key]))
        if values[IMAGE] is None:
            raise Misfit("returned None. Let it return the image.")
        if self.step.moves_pixels:
            sample.note_move(sample.size)
        elif not pictures.has_size(values[IMAGE], sample.size):
            self._refuse_new_size(sample)

    def _on_deep(self, picture: Picture, key: str) -> Picture:
        """Call a library's transform. Its conversions act as natively, as some take only 8 bits."""
        name = self.step.name
        if name in _SCALING or (name == "ToDtype" and vars(self.function)["scale"]):
            picture = pictures.as_fractions(picture, self.keys.bits)
        if name in _TO_TENSORS and isinstance(picture, ChannelsLast):
            return pictures.in_form(picture.pixels, "tensor")
        if name in _TO_TENSORS and pictures.is_tensor(picture):
            return picture
        result = self.function(given := self._as_taken_by_step(picture))
        is_of_colours = self.step.convention == "image" and not self.step.moves_pixels
        if is_of_colours and self.keys.deep[key].reading == fields.UNBOUNDED:
            check_unclamped(given, result, key, name)
        return result

    def _as_taken_by_step(self, picture: Picture) -> Picture:
        """Keep an array as it is, but for those of torchvision's transforms that take none."""
        is_theirs = self.step.is_stock or self.step.convention == "tv_tensors"
        takes_arrays = not is_theirs or self.step.name in ("ToTensor", "ToPILImage")
        if isinstance(picture, ChannelsLast) and takes_arrays:
            return picture.pixels
        return pictures.as_users(picture)

    def take_pixels(self, sample: Sample, result: dict[str, Any]) -> None:
        """Store the pictures and the planes among a library's results."""
        values, keys = sample.values, self.keys
        values.update({key: result[key] for key in keys.pictures if key in result})
        size = pictures.size_of(values[IMAGE])
        for key in (key for key in (*keys.planes, BOX_MASKS) if key in result):
            plane, has_classes = pictures.as_numpy(result[key]), key in (*keys.masks, BOX_MASKS)
            if not pictures.has_size(plane, size):
                raise Misfit(
                    f"gives an image of {size[0]} x {size[1]}, and its {key} as "
                    f"{pictures.described(plane)}. Let it move both alike. torchvision's own "
                    "transforms do so after ToImage."
                )
            if has_classes and plane.dtype.kind == "f" and (plane != np.rint(plane)).any():
                raise Misfit(
                    f"leaves fractions in the {key}, which holds classes. Resample it by the "
                    "nearest pixel, and give any soft mask the role raster."
                )
            values[key] = plane.astype(values[key].dtype, copy=False)

    def finish(self, sample: Sample, size: tuple[int, int]) -> None:
        """Check the labels that the step has returned with an image of this size."""
        if not self.step.moves_pixels:
            if size != sample.size:
                self._refuse_new_size(sample)
            sample.size = size
            return
        for key in sample.values.keys() & {"box", BOXES}:
            boxes = sample.values[key].reshape(-1, 4)
            inside = np.clip(boxes, 0, size * 2)
            if len(wrong := boxes[~(inside[:, 2:] >= inside[:, :2]).all(axis=1)]):
                box = ", ".join(f"{number:g}" for number in wrong[0])
                raise Misfit(f"gives the box {box}, which ends before it starts. {CONVERT_BOXES}")
        sample.note_move(size)

    def has_moved_labels(self, sample: Sample) -> bool:
        has_pixels = bool(self.keys.pictures[1:] or self.keys.planes)
        return has_pixels or any(key in sample.values for key in ("landmarks", "box", BOXES))

    def _refuse_new_size(self, sample: Sample) -> None:
        if self.has_moved_labels(sample):
            raise Misfit(
                f"changed the image's size of {sample.size[0]} x {sample.size[1]}, though it is to "
                "move no pixel. The labels would no longer fit."
            )


class SampleCall(Call):
    """The call of an `@op` function."""

    def run(self, sample: Sample) -> None:
        values, before, keys = sample.values, dict(sample.values), self.keys
        given = {key: _as_given(value, key in keys.pictures) for key, value in values.items()}
        result = self.function(given, np.random.default_rng(np.random.randint(2**63, size=2)))
        needed = values.keys() & {*RESERVED, *keys.pictures, *keys.planes}
        if not isinstance(result, dict) or not needed <= result.keys():
            raise Misfit(f"must return the sample, with its keys: {printable(', '.join(values))}.")
        values |= {key: self._taken(key, value, before.get(key)) for key, value in result.items()}
        sample.has_chosen_types, image = True, values[IMAGE]
        size = pictures.size_of(image[0] if isinstance(image, list) else image)
        if BOXES in before:
            _check_boxes(values, before, size)
        if VISIBLE in before and self.step.moves_pixels:
            if values["landmarks"].shape != (*values[LABELLED].shape, 2):
                raise Misfit("must return landmarks as K x 2, with K flags in labelled.")
            is_stale = np.array_equal(before[VISIBLE], values[VISIBLE])
            if is_stale or values[VISIBLE].shape != values[LABELLED].shape:
                values[VISIBLE] = values[LABELLED]
        self.finish(sample, size)

    def _taken(self, key: object, value: Any, before: Any) -> Any:
        if not isinstance(key, str) or key == "is_padding":
            raise Misfit(f"added the key {printable(repr(key), 60)}. Give it another name.")
        if key in self.keys.pictures:
            if isinstance(value, list | tuple):
                return [self._taken(key, part, None) for part in value]
            is_image = isinstance(value, np.ndarray) and value.ndim in (2, 3)
            return ChannelsLast(pictures.as_rows(value)) if is_image else value
        if isinstance(value, str):
            return value
        if (array := pictures.as_numpy(value)).dtype.kind not in "biuf":
            raise Misfit(
                f"returned {printable(key, 60)} as {pictures.described(value)}. A batch holds "
                "numbers, arrays, tensors and strings."
            )
        keeps_type = (key in RESERVED or key in self.keys.planes) and isinstance(before, np.ndarray)
        if keeps_type and np.can_cast(array.dtype, before.dtype, "same_kind"):
            return array.astype(before.dtype, copy=False)
        return array


def _as_given(value: Any, is_picture: bool) -> Any:
    if not is_picture:
        return value if isinstance(value, str) else np.array(value)
    if isinstance(value, list | tuple):
        return [_as_given(part, True) for part in value]
    return np.ascontiguousarray(pictures.as_rows(value))


def _check_boxes(values: dict[str, Any], before: dict[str, Any], size: tuple[int, int]) -> None:
    """Check the boxes that a function has returned, and give empty lists their shapes."""
    count = len(values[BOXES]) if values[BOXES].ndim else -1
    if count > (most := limits.BOXES * (1 + fields.PARTNERS)):
        raise Misfit(f"returned {count} boxes, past the limit of {most}.")
    for key in (keys := [key for key in BOX_KEYS if key in values]):
        wanted = count, *(size[::-1] if key == BOX_MASKS else before[key].shape[1:])
        if count == 0 == values[key].size:
            values[key] = np.empty(wanted, before[key].dtype)
        elif values[key].shape != wanted or values[key].dtype != before[key].dtype:
            raise Misfit(
                f"returned {key} as {list(values[key].shape)} {values[key].dtype}, where "
                f"{list(wanted)} {before[key].dtype} is needed. Drop or add a box in all of "
                f"{', '.join(keys)} alike, and move the masks with the image if there are any."
            )
    if (values[BOX_LABELS] < 0).any():
        raise Misfit("returned a class below 0 in box_labels.")
