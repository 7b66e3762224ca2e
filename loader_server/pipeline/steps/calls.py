"""Call one of the user's callables in its own way, and take back the pixels with their labels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loader_client.ops.converted import PythonStep
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOX_MASKS, BOXES, Field
from loader_server.fields.image import UNBOUNDED
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import RESERVED
from loader_server.pipeline.steps import box_lists, depths, pictures, points
from loader_server.pipeline.steps.sample import PixelKeys, Sample

CONVERT_BOXES = (
    "Steps have boxes as x1, y1, x2, y2 in pixels. For another format, leave that step out and "
    "add ops.ConvertBoundingBoxFormat."
)
_TAKE_ARRAYS = ("ToTensor", "ToPILImage")
_TO_TENSORS = ("ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor")
_SCALING = ("ToTensor", "MaybeToTensor", "ConvertImageDtype")


class Misfit(Exception):
    """A step's result cannot be used. The text goes on from the step's name and the sample's."""


def clamping(key: str, part: str = "") -> Misfit:
    return Misfit(
        f"{part and f'holds {part}, which '}needs values from 0 to 1, and would cut those of "
        f"{printable(key, 60)} to that range. Leave it out, or scale them to that range first."
    )


class Call:
    """For a callable that takes the image alone. `mirror` is None where the pairs are unknown."""

    def __init__(
        self, step: PythonStep, function: Callable[..., Any], mirror: Sequence[int] | None
    ) -> None:
        self.step, self.name, self.function, self.mirror = step, step.name, function, mirror

    def run(self, sample: Sample) -> None:
        values, keys = sample.values, sample.keys
        for key in keys.pictures:
            if key not in keys.inputs and self.step.convention != "each_image":
                values[key] = values[key] if key in keys.deep else pictures.as_users(values[key])
                continue
            if len(keys.inputs) > 1:
                sample.repeat_draws(is_first=key == keys.pictures[0])
            if key in keys.deep:
                values[key] = self._on_deep(values[key], keys.deep[key], keys.bits)
            else:
                values[key] = self.function(self._as_taken_by_step(values[key]))
        if values["image"] is None:
            raise Misfit("returned None. Let it return the image.")
        if self.step.moves_pixels:
            sample.note_move(sample.size)
        else:
            _check_size_is_kept(sample, pictures.has_size(values["image"], sample.size))

    def _on_deep(self, picture: pictures.Picture, field: Field, bits: int) -> pictures.Picture:
        """torchvision's conversions do here what they do natively, though some take only 8 bits."""
        name = self.name if self.step.is_stock else ""
        if name in _SCALING or name == "ToDtype" and vars(self.function)["scale"]:
            picture = depths.as_fractions(picture, bits)
        if name in _TO_TENSORS and isinstance(picture, pictures.Rows):
            return pictures.in_form(picture.pixels, "tensor")
        if name in _TO_TENSORS and pictures.is_tensor(picture):
            return picture
        result = self.function(given := self._as_taken_by_step(picture))
        is_of_colours = name and self.step.convention == "image" and not self.step.moves_pixels
        if is_of_colours and field.reading == UNBOUNDED and depths.was_clamped(given, result):
            raise clamping(field.name)
        return result

    def _as_taken_by_step(self, picture: pictures.Picture) -> pictures.Picture:
        """An array stays one, but for those of torchvision's transforms that take none."""
        is_theirs = self.step.is_stock or self.step.convention == "tv_tensors"
        if isinstance(picture, pictures.Rows) and (not is_theirs or self.name in _TAKE_ARRAYS):
            return picture.pixels
        return pictures.as_users(picture)

    def take_pixels(self, sample: Sample, result: dict[str, Any]) -> None:
        """Store the pictures and the planes among a library's results."""
        values, keys = sample.values, sample.keys
        values.update({key: result[key] for key in keys.pictures if key in result})
        size = pictures.size_of(values["image"])
        for key in (key for key in (*keys.planes, BOX_MASKS) if key in result):
            plane = pictures.as_numpy(result[key])
            if not pictures.has_size(plane, size):
                raise Misfit(
                    f"gives an image of {size[0]} x {size[1]}, and its {key} as "
                    f"{pictures.described(plane)}. Let it move both alike. torchvision's own "
                    "transforms do so after ToImage."
                )
            if (
                key in (*keys.masks, BOX_MASKS)
                and plane.dtype.kind == "f"
                and (plane != np.rint(plane)).any()
            ):
                raise Misfit(
                    f"leaves fractions in the {key}, which holds classes. Resample it by the "
                    "nearest pixel, and give any soft mask the role raster."
                )
            values[key] = plane.astype(values[key].dtype, copy=False)

    def take_points(
        self,
        sample: Sample,
        before: points.Points,
        after: np.ndarray,
        origins: np.ndarray,
        is_mirrored: bool,
    ) -> None:
        """As `points.put`. Left and right swap if the step has mirrored them."""
        if is_mirrored:
            if before.pairs is None:
                raise Misfit(
                    "mirrors the image, and it is not known which landmarks swap. Start the server "
                    "with --landmark-scheme FILE (a pair a line) or --landmark-scheme none."
                )
            after, origins = after[before.pairs], origins[before.pairs]
        points.put(sample.values, before, after, origins)

    def finish(self, sample: Sample, size: tuple[int, int]) -> None:
        """The step was given the labels, and has returned an image of this size."""
        if not self.step.moves_pixels:
            _check_size_is_kept(sample, size == sample.size)
            sample.size = size
            return
        for key in sample.values.keys() & {"box", BOXES}:
            boxes = sample.values[key].reshape(-1, 4)
            inside = np.clip(boxes, 0, size * 2)
            if len(wrong := boxes[~(inside[:, 2:] >= inside[:, :2]).all(axis=1)]):
                numbers = ", ".join(f"{each:g}" for each in wrong[0])
                raise Misfit(
                    f"gives the box {numbers}, which ends before it starts. {CONVERT_BOXES}"
                )
        sample.note_move(size)


def has_moved_labels(sample: Sample) -> bool:
    has_pixels = bool(sample.keys.pictures[1:] or sample.keys.planes)
    return has_pixels or any(key in sample.values for key in ("landmarks", "box", BOXES))


def _check_size_is_kept(sample: Sample, is_kept: bool) -> None:
    if not is_kept and has_moved_labels(sample):
        raise Misfit(
            f"changed the image's size of {sample.size[0]} x {sample.size[1]}, though it is to "
            "move no pixel. The labels would no longer fit."
        )


class SampleCall(Call):
    """For an `@op` function."""

    def run(self, sample: Sample) -> None:
        values = sample.values
        given = {key: _as_given(x, key in sample.keys.pictures) for key, x in values.items()}
        result = self.function(dict(given), np.random.default_rng(np.random.randint(2**63, size=2)))
        needed = values.keys() & {*RESERVED, *sample.keys.pictures, *sample.keys.planes}
        if not isinstance(result, dict) or not needed <= result.keys():
            raise Misfit(f"must return the sample, with its keys: {printable(', '.join(values))}.")
        was_visible, before, sample.has_chosen_types = values.get(VISIBLE), dict(values), True
        values.update(
            {
                key: _as_taken(key, value, before.get(key), sample.keys)
                for key, value in result.items()
            }
        )
        image = values["image"]
        size = pictures.size_of(image[0] if isinstance(image, list) else image)
        if BOXES in before and (misfit := box_lists.misfit_of(values, before, size)):
            raise Misfit(misfit)
        if was_visible is not None and self.step.moves_pixels:
            if not values["landmarks"].shape == (*values[LABELLED].shape, 2):
                raise Misfit("must return landmarks as K x 2, with K flags in labelled.")
            is_own = not np.array_equal(was_visible, values[VISIBLE])
            is_own &= values[VISIBLE].shape == values[LABELLED].shape
            values[VISIBLE] = values[VISIBLE] if is_own else values[LABELLED]
        self.finish(sample, size)


def _as_given(value: Any, is_picture: bool) -> Any:
    if is_picture:
        if isinstance(value, list | tuple):
            return [_as_given(each, True) for each in value]
        return np.ascontiguousarray(pictures.as_rows(value))
    return value if isinstance(value, str) else np.array(value)


def _as_taken(key: object, value: Any, before: Any, keys: PixelKeys) -> Any:
    if not isinstance(key, str) or key == "is_padding":
        raise Misfit(f"added the key {printable(repr(key), 60)}. Give it another name.")
    if key in keys.pictures:
        if isinstance(value, list | tuple):
            return [_as_taken(key, each, None, keys) for each in value]
        is_rows = isinstance(value, np.ndarray) and value.ndim in (2, 3)
        return pictures.Rows(pictures.as_rows(value)) if is_rows else value
    if isinstance(value, str):
        return value
    array = pictures.as_numpy(value)
    if array.dtype.kind not in "biuf":
        raise Misfit(
            f"returned {printable(key, 60)} as {pictures.described(value)}. A batch holds numbers, "
            "arrays, tensors and strings."
        )
    keeps_type = (key in RESERVED or key in keys.planes) and isinstance(before, np.ndarray)
    if keeps_type and np.can_cast(array.dtype, before.dtype, "same_kind"):
        return array.astype(before.dtype, copy=False)
    return array
