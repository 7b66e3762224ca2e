"""Gather finished samples into a batch, whose arrays are known only once the first is done."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from loader_client.protocol import hashing, limits
from loader_client.protocol.arrays import Array, aligned
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BITS, BOX_KEYS, BOX_LABELS, BOX_MASKS, DTYPES, IMAGE, TEXT
from loader_server.fields.kind import Arrays
from loader_server.messages import megabytes
from loader_server.pipeline import arrangement
from loader_server.pipeline.operations import labels
from loader_server.pipeline.operations.custom import checked_text
from loader_server.pipeline.operations.table import follow
from loader_server.pipeline.planner import Outputs, Planner
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.pictures import Canvas, ChannelsLast, Picture
from loader_server.pipeline.steps.sample import Misfit, Sample, SampleKeys, Turn

_FOR_BATCH = 6
# A batch key, and its view or -1.
_Place = tuple[str, int]


class TooLarge(LoaderError):
    """A batch of samples like this one would be past its limit."""


class Ending(NamedTuple):
    """One view's ops for the whole batch, and whether its images keep their own type."""

    program: Program
    keeps_type: bool


class _BatchValue(NamedTuple):
    """A `Canvas`, a tensor, an array or a string, with the shape and the type that a batch gets."""

    data: Any
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return "a string" if self.dtype == TEXT else f"{list(self.shape)} {self.dtype}"


def _of_array(data: Any) -> _BatchValue:
    if (dtype := pictures.type_of(data)) not in DTYPES:
        raise Misfit(f"{pictures.described(data)}, which no batch can hold")
    return _BatchValue(data, tuple(data.shape), dtype)


def _of_picture(picture: Picture, dtype: str, keeps_type: bool) -> _BatchValue:
    """Describe a finished picture. Levels become floats from 0 to 1, unless their type is kept."""
    if isinstance(picture, Image.Image):  # It has no type to keep.
        if picture.mode in ("1", "P"):  # Their numbers are no levels.
            picture = picture.convert("L" if picture.mode == "1" else "RGB")
        is_rgb, keeps_type = picture.mode == "RGB", False
        picture = pictures.as_canvas(picture) if is_rgb else ChannelsLast(pictures.as_rows(picture))
    if isinstance(picture, ChannelsLast):
        is_levels = not keeps_type and pictures.is_rgb(picture, "uint8")
        picture = pictures.as_canvas(picture) if is_levels else picture.pixels.transpose(2, 0, 1)
    if not isinstance(picture, np.ndarray | Canvas) and not pictures.is_tensor(picture):
        raise Misfit(
            f"{pictures.described(picture)} for the image. Let the last step return a PIL image, a "
            "tensor or an array, or one flat list of these. An @op function can add other keys"
        )
    value, is_canvas = _of_array(picture), isinstance(picture, Canvas)
    if value.dtype == dtype or (keeps_type and not is_canvas):
        return value
    if dtype == "uint8":
        raise Misfit(f"{value.dtype}, which dtype=torch.uint8 cannot hold")
    if value.dtype == "uint8" and not is_canvas:
        picture = pictures.as_numpy(picture) / np.float32(255)
    return _BatchValue(picture, value.shape, dtype)


def _write(data: Any, dtype: str, out: np.ndarray, is_packed: bool) -> None:
    """Write a value into its place in a batch. With `is_packed`, that has its channels last."""
    if isinstance(data, Canvas):
        return data.emit(out, dtype, is_packed)
    out = out.transpose(2, 0, 1) if is_packed else out
    if dtype == "bfloat16":
        tensor = pictures.as_tensor(np.array(pictures.as_numpy(data))).bfloat16()
        pictures.as_tensor(out).view(tensor.dtype).copy_(tensor)
    else:
        out[...] = pictures.as_numpy(data)


class BatchCollector:
    """One batch. Once it is finished, its `arrays` lie in `out`, which is the slot if they fit.

    `as_written` has the views whose native end has had to run in Python.
    """

    def __init__(
        self, spec: Spec, endings: Sequence[Ending], keys: SampleKeys, turn: Turn, slot: np.ndarray
    ) -> None:
        self._spec, self._endings, self._keys, self._turn = spec, endings, keys, turn
        self.out, self.size, self._count = slot, 0, len(turn.positions)
        self.arrays: list[Array] = []
        self.texts: dict[str, list[str]] = {}
        self.as_written: set[int] = set()
        # The arrays that are served, and those that the samples are written into.
        self._final: dict[_Place, np.ndarray] = {}
        self._work: dict[_Place, np.ndarray] = {}
        # The length of the boxes' arrays is known only once the last sample is done.
        self._of_boxes: dict[_Place, list[np.ndarray]] = {}

    def add(self, views: Sequence[Sample], planned: int) -> None:
        """Write the next sample. It is refused if a batch of `planned` such ones is too large."""
        index, name_of = views[0].place, self._turn.name_of
        self.as_written |= {view for view, sample in enumerate(views) if not sample.is_taken_back}
        self._check_size(views, planned)
        try:
            values = self._values_of(views)
        except Misfit as error:
            raise LoaderError(f"{name_of(index)}: the steps give {error}.") from None
        if not index:
            self._first, self._sizes = values, [view.size for view in views]
            self._arrange(has_chosen_types=any(view.has_chosen_types for view in views))
        for place in self._first | values:
            value, first = values.get(place), self._first.get(place)
            if value is None or first is None or value[1:] != first[1:]:
                raise LoaderError(
                    f"{name_of(index)}: the steps leave its {printable(place[0], 60)} as "
                    f"{value or 'nothing'}, and that of {name_of(0)} as {first or 'nothing'}. "
                    "A batch needs the same keys, sizes and types for all: end with a crop or a "
                    "resize to one size, or use batch_size=1."
                )
            if (out := self._work.get(place)) is not None:
                _write(value.data, value.dtype, out[index, ...], self._is_packed(place[0], value))
            elif value.dtype == TEXT and self._spec.wants(key := place[0]):
                self.texts.setdefault(key, []).append(checked_text(value.data, key, "A step"))

    def _check_size(self, views: Sequence[Sample], count: int) -> None:
        """Judge by the shapes alone, before anything is copied."""
        itemsize, resized = DTYPES[self._spec.dtype].itemsize, self._keys.pictures
        size = sum(
            pictures.least_bytes(value, itemsize, ending.keeps_type or key not in resized)
            for sample, ending in zip(views, self._endings, strict=True)
            for key, value in sample.values.items()
            if self._spec.wants(key)
        )
        if size * count > limits.BATCH_BYTES:
            raise TooLarge(
                f"{self._turn.name_of(views[0].place)}: the steps give {megabytes(size)}, so a "
                f"batch of {count} would take {megabytes(size * count)}, past the limit of 2 GiB. "
                "Let them give less, or use a smaller batch_size."
            )

    def _values_of(self, views: Sequence[Sample]) -> dict[_Place, _BatchValue]:
        found, has_views = dict[_Place, _BatchValue](), self._spec.has_views
        for view, (program, keeps_type) in enumerate(self._endings):
            dtype = "float32" if program.on_floats else self._spec.dtype
            for key, value in views[view].values.items():
                place = key, view if has_views and key not in program.shared else -1
                if key in BOX_KEYS and program.written.get(key):
                    value = _strided(value, program.mask_stride) if key == BOX_MASKS else value
                    self._of_boxes.setdefault(place, []).append(value)
                elif key not in self._keys.pictures and isinstance(value, str):
                    found.setdefault((key, -1), _BatchValue(value, (), TEXT))
                elif key not in self._keys.pictures:
                    found.setdefault(place, _of_array(value))
                elif not isinstance(value, list | tuple):
                    found[place] = _of_picture(value, dtype, keeps_type)
                elif has_views:
                    raise Misfit("a list of images within one of Views. Give each its own view")
                elif not 0 < len(value) <= limits.VIEWS:
                    raise Misfit(f"{len(value)} images, past the limit of 1 to {limits.VIEWS}")
                else:
                    for number, picture in enumerate(value):
                        found[key, number] = _of_picture(picture, dtype, keeps_type)
        return found

    def _is_packed(self, key: str, value: _BatchValue) -> bool:
        return self._spec.channels_last and key in self._keys.pictures and len(value.shape) == 3

    def _arrange(self, has_chosen_types: bool) -> None:
        """Make room for a batch of samples like the first, and for what the ops make of it."""
        keys, views = {key: None for key, _ in self._first}, range(len(self._endings))
        for (key, view), value in self._first.items():
            program = self._endings[max(view, 0) if self._spec.has_views else 0].program
            if view >= 0 and any((key, other) not in self._first for other in views):
                raise LoaderError(f"The steps must add {printable(key, 60)} in all views, or none.")
            if key in self._keys.pictures and not has_chosen_types:
                self._check_scale(key, value, self._first.get((IMAGE, view), value))
            if value.dtype == TEXT:
                continue
            shape = value.shape
            shape = (*shape[1:], shape[0]) if self._is_packed(key, value) else shape
            served, field = (shape, value.dtype), program.served.get(key)
            if field is not None and field is not program.written.get(key):  # It becomes one-hot.
                served = (field.shape[0], *shape), field.dtype
            elif key in self._keys.pictures and program.on_floats:
                served = shape, self._spec.dtype
            for added in program.served[len(program.written) :] if key == "landmarks" else ():
                keys[added.name] = None
                self._serve(added.name, view, (shape[0], *added.shape[1:]), added.dtype)
            self._serve(key, view, *served)
            if (key, view) in self._final and served == (shape, value.dtype):
                self._work[key, view] = self._final[key, view]
            elif (key, view) in self._final or program.chain:
                self._work[key, view] = np.empty((self._count, *shape), DTYPES[value.dtype])
        self._spec.check_fields([*keys, *(key for key, _ in self._of_boxes), "is_padding"])
        if (count := len(keys)) > limits.FIELDS:
            raise LoaderError(f"The steps give {count} keys, past the limit of {limits.FIELDS}.")

    def _check_scale(self, key: str, target: _BatchValue, image: _BatchValue) -> None:
        is_deep = key in self._keys.deep or IMAGE in self._keys.deep
        if not is_deep and ("float" in image.dtype) != ("float" in target.dtype):
            raise LoaderError(
                f"{self._turn.name_of(0)}: the steps leave the image as {image.dtype} and its "
                f"{printable(key, 60)} as {target.dtype}, so their scales differ. Convert both "
                "with torchvision's ToTensor or ToDtype, or in an @op function."
            )

    def _serve(self, key: str, view: int, shape: tuple[int, ...], dtype: str) -> None:
        """Add an array if it is wanted. One that does not fit the slot lies apart for now."""
        if self._spec.wants(key):
            self.arrays.append(array := Array(key, view, dtype, (self._count, *shape), self.size))
            self.size = aligned(array.end)
            arrangement.check_size(self.size)
            fits = self.size <= len(self.out)
            self._final[key, view] = array.within(self.out) if fits else np.empty(*array.stored)

    def finish(self) -> None:
        """Write the boxes, and run the ops for the whole batch."""
        for (key, view), samples in self._of_boxes.items():
            dtype = BITS if key == BOX_MASKS else samples[0].dtype.name
            self._serve(key, view, (max(map(len, samples)), *samples[0].shape[1:]), dtype)
            arrangement.check_masks(self.arrays)
            if (out := self._final.get((key, view))) is not None:
                out[...], self._work[key, view] = -1 if key == BOX_LABELS else 0, out
                for row, boxes in zip(out, samples, strict=True):
                    row[: len(boxes)] = np.packbits(boxes, axis=-1) if dtype == BITS else boxes
        self.notices = list(dict.fromkeys(self._turn.notices))
        for view, ending in enumerate(self._endings):
            if ending.program.chain:
                self._finish_view(view, ending.program)
        if self.size > len(self.out):
            self.out = np.zeros(self.size, np.uint8)
            for array in self.arrays:
                array.within(self.out)[...] = self._final[array.key, array.view]

    def _finish_view(self, view: int, program: Program) -> None:
        def of_view(arrays: dict[_Place, np.ndarray]) -> Arrays:
            return {key: array for (key, owner), array in arrays.items() if owner in (-1, view)}

        work, final = of_view(self._work), of_view(self._final)
        turn, size = self._turn, self._sizes[view]
        images = {key: work[key] for key in self._keys.inputs if program.on_floats and key in work}
        if program.on_floats:
            if work[IMAGE].ndim != 4 or (IMAGE, -1) not in self._work:
                raise LoaderError("MixUp and CutMix need steps that give one image, as C x H x W.")
            if self._spec.channels_last:
                images = {key: floats.transpose(0, 3, 1, 2) for key, floats in images.items()}
            size = images[IMAGE].shape[3], images[IMAGE].shape[2]
        sizes = np.repeat(np.array(size, float)[:, None], self._count, axis=1)
        key = hashing.key(_FOR_BATCH, turn.seed, turn.epoch, view)
        plan = Planner(key, turn.positions, sizes, {}, program.mixed_classes, 3, None, (), True)
        follow(program.chain, plan, plan.everyone)
        outputs = Outputs(final, work, {}, size, pictures.UNIT_TERMS, turn.name_of, program.inputs)
        for float_step in plan.float_steps:
            float_step.apply(images, outputs)
        labels.finish(program.chain, outputs)
        for name in final.keys() & self._keys.pictures:
            if final[name] is not work[name]:
                _write(work[name], self._spec.dtype, final[name], is_packed=False)


def _strided(masks: np.ndarray, stride: int) -> np.ndarray:
    """Return the middle pixel of each cell, as `InstanceMasks` takes it."""
    for axis in (1, 2) if stride > 1 else ():
        masks = masks.take(np.arange(0, masks.shape[axis], stride) + stride // 2, axis, mode="clip")
    return masks
