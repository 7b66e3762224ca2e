"""Gather finished samples into a batch, whose arrays are known only once the first is done."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loader_client.protocol import hashing, limits
from loader_client.protocol.arrays import ALIGNMENT, Array
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BITS, BOX_KEYS, BOX_MASKS, DTYPES, IMAGE
from loader_server.fields.kind import Arrays
from loader_server.messages import megabytes
from loader_server.pipeline import arrangement
from loader_server.pipeline.operations import labels
from loader_server.pipeline.operations.custom import checked_text
from loader_server.pipeline.operations.table import follow
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Planner
from loader_server.pipeline.program import Program
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps import box_lists, pictures, values
from loader_server.pipeline.steps.calls import Misfit
from loader_server.pipeline.steps.sample import PixelKeys, Sample, Turn
from loader_server.pipeline.steps.values import Value

_FOR_BATCH = 6
# A batch key, and its view or -1.
_Place = tuple[str, int]


class TooLarge(LoaderError):
    """A batch of samples like this one would be past its limit."""


class Ending(NamedTuple):
    """One view's ops for the whole batch, and whether its images keep their own type."""

    program: Program
    keeps_type: bool


class Collector:
    """`shared` keys stand once, whatever the views. The batch lies in `slot` if it fits there."""

    def __init__(
        self,
        spec: Spec,
        endings: Sequence[Ending],
        shared: frozenset[str],
        turn: Turn,
        slot: np.ndarray,
        name_of: Callable[[int], str],
        keys: PixelKeys,
    ) -> None:
        self._pictures, self._inputs, self._deep = keys.pictures, keys.inputs, set(keys.deep)
        self._spec, self._endings, self._shared = spec, endings, shared
        self._turn, self._name_of, self._count = turn, name_of, len(turn.positions)
        self.out, self.size = slot, 0
        self.arrays: list[Array] = []
        self.texts: dict[str, list[str]] = {}
        self._first: dict[_Place, Value] = {}
        self._final: dict[_Place, np.ndarray] = {}
        self._work: dict[_Place, np.ndarray] = {}
        self._sizes: list[tuple[int, int]] = []
        # Their arrays' length is known only once the last sample is done.
        self._of_boxes: dict[_Place, list[np.ndarray]] = {}

    def add(self, views: Sequence[Sample]) -> None:
        """The next sample."""
        at = views[0].place
        try:
            own = self._values_of(views)
        except Misfit as error:
            raise LoaderError(f"{self._name_of(at)}: the steps give {error}.") from None
        if not at:
            self._first, self._sizes = own, [view.size for view in views]
            self._arrange()
            if not any(view.has_chosen_types for view in views):
                self._compare_targets()
        self._check_like_first(own, at)
        for (key, view), value in own.items():
            if value.is_text and self._spec.wants(key):
                self.texts.setdefault(key, []).append(checked_text(value.data, key, "A step"))
            elif (out := self._work.get((key, view))) is not None:
                values.write(value, out[at, ...], self._is_packed(key, value))

    def check_size(self, views: Sequence[Sample], count: int) -> None:
        """Refuse a batch of `count` such samples by their shapes, before anything is copied."""
        itemsize = DTYPES[self._spec.dtype].itemsize
        size = sum(
            pictures.least_bytes(value, itemsize, ending.keeps_type or key not in self._pictures)
            for sample, ending in zip(views, self._endings, strict=True)
            for key, value in sample.values.items()
            if self._spec.wants(key)
        )
        if size * count > limits.BATCH_BYTES:
            raise TooLarge(
                f"{self._name_of(views[0].place)}: the steps give {megabytes(size)}, so a batch of "
                f"{count} would take {megabytes(size * count)}, past the limit of 2 GiB. Let them "
                "give less, or use a smaller batch_size."
            )

    def _values_of(self, views: Sequence[Sample]) -> dict[_Place, Value]:
        found: dict[_Place, Value] = {}
        has_views = self._spec.has_views
        for number, (sample, ending) in enumerate(zip(views, self._endings, strict=True)):
            dtype = "float32" if ending.program.on_floats else self._spec.dtype
            for key, value in sample.values.items():
                is_shared = key in self._shared or isinstance(value, str)
                place = key, number if has_views and not is_shared else -1
                if key in BOX_KEYS and ending.program.written.get(key):
                    if key == BOX_MASKS:
                        value = box_lists.strided(value, ending.program.mask_stride)
                    self._of_boxes.setdefault(place, []).append(value)
                elif key not in self._pictures:
                    found.setdefault(place, values.of_label(value))
                elif not isinstance(value, list | tuple):
                    found[place] = values.of_picture(value, dtype, ending.keeps_type)
                elif has_views:
                    raise Misfit("a list of images within one of Views. Give each its own view")
                elif not 0 < len(value) <= limits.VIEWS:
                    raise Misfit(
                        f"{len(value)} images, past the limit of 1 to {limits.VIEWS} views"
                    )
                else:
                    for at, each in enumerate(value):
                        found[key, at] = values.of_picture(each, dtype, ending.keeps_type)
        return found

    def _check_like_first(self, own: dict[_Place, Value], at: int) -> None:
        first = self._first
        for place in [*first, *(own.keys() - first.keys())]:
            one, other = own.get(place), first.get(place)
            if one is None or other is None or one[1:] != other[1:]:
                raise LoaderError(
                    f"{self._name_of(at)}: the steps leave its {printable(place[0], 60)} as "
                    f"{one or 'nothing'}, and that of {self._name_of(0)} as {other or 'nothing'}. "
                    "A batch needs the same keys, sizes and types for all: end with a crop or a "
                    "resize to one size, or use batch_size=1."
                )

    def _compare_targets(self) -> None:
        for (key, view), target in self._first.items():
            image = self._first.get((IMAGE, view))
            if key not in self._pictures or image is None or {key, IMAGE} & self._deep:
                continue
            if ("float" in image.dtype) != ("float" in target.dtype):
                raise LoaderError(
                    f"{self._name_of(0)}: the steps leave the image as {image.dtype} and its "
                    f"{printable(key, 60)} as {target.dtype}, so their scales differ. Convert both "
                    "with torchvision's ToTensor or ToDtype, or in an @op function."
                )

    def _is_packed(self, key: str, value: Value) -> bool:
        return self._spec.channels_last and key in self._pictures and len(value.shape) == 3

    def _served(self) -> dict[_Place, tuple[tuple[int, ...], str]]:
        """Each array's shape and type, after the ops for the batch."""
        served = {}
        for (key, view), value in self._first.items():
            program, shape, dtype = self._ending_of(view).program, value.shape, value.dtype
            field = program.served.get(key)
            if field is not None and field is not program.written.get(key):
                shape, dtype = (field.shape[0], *shape), field.dtype
            for added in program.served[len(program.written) :] if key == "landmarks" else ():
                served[added.name, view] = (shape[0], *added.shape[1:]), added.dtype
            if key in self._pictures and program.on_floats:
                dtype = self._spec.dtype
            if not value.is_text:
                is_packed = self._is_packed(key, value)
                served[key, view] = (*shape[1:], shape[0]) if is_packed else shape, dtype
        return served

    def _ending_of(self, view: int) -> Ending:
        return self._endings[max(view, 0) if self._spec.has_views else 0]

    def _arrange(self) -> None:
        served = self._served()
        keys = list(dict.fromkeys(key for key, _ in [*self._first, *served]))
        self._spec.check_fields([*keys, *(key for key, _ in self._of_boxes), "is_padding"])
        if len(keys) > limits.FIELDS:
            raise LoaderError(
                f"The steps give {len(keys)} keys, past the limit of {limits.FIELDS}."
            )
        for key in keys if self._spec.has_views else ():
            if (
                0
                < sum((key, view) in served for view in range(len(self._endings)))
                < len(self._endings)
            ):
                raise LoaderError(
                    f"The steps must add {printable(key, 60)} in every view, or none."
                )
        for (key, view), (shape, dtype) in served.items():
            if self._spec.wants(key):
                self._append(key, view, dtype, shape)
        arrangement.check_size(self.size)
        if self.size > len(self.out):
            self.out = np.zeros(self.size, np.uint8)
        self._final = {(each.key, each.view): each.within(self.out) for each in self.arrays}
        for place, value in self._first.items():
            shape = value.shape
            shape = (*shape[1:], shape[0]) if self._is_packed(place[0], value) else shape
            if place in self._final and served[place] == (shape, value.dtype):
                self._work[place] = self._final[place]
            elif not value.is_text and (
                place in self._final or self._ending_of(place[1]).program.chain
            ):
                self._work[place] = np.empty((self._count, *shape), DTYPES[value.dtype])

    def _append(self, key: str, view: int, dtype: str, shape: tuple[int, ...]) -> Array:
        array = Array(key, view, dtype, (self._count, *shape), self.size)
        self.arrays.append(array)
        self.size = -(-array.end // ALIGNMENT) * ALIGNMENT
        return array

    def _add_boxes(self) -> None:
        written, added = self.size, []
        for (key, view), samples in self._of_boxes.items():
            if self._spec.wants(key):
                shape = max(map(len, samples)), *samples[0].shape[1:]
                dtype = BITS if key == BOX_MASKS else samples[0].dtype.name
                added.append((self._append(key, view, dtype, shape), samples))
        arrangement.check_size(self.size)
        arrangement.check_masks(self.arrays)
        if self.size > len(self.out):
            self.out = np.pad(self.out[:written], (0, self.size - written))
        for array in self.arrays:
            place, within = (array.key, array.view), array.within(self.out)
            if self._work.get(place) is self._final.get(place) is not None:
                self._work[place] = within
            self._final[place] = within
        for array, samples in added:
            self._work[array.key, array.view] = self._final[array.key, array.view]
            box_lists.pad(samples, array.key, array.within(self.out))

    def finish(self) -> None:
        """Run the ops for the whole batch."""
        self._add_boxes()
        for number, ending in enumerate(self._endings):
            if ending.program.chain:
                self._finish_view(number, ending.program)

    def _finish_view(self, number: int, program: Program) -> None:
        def own(arrays: dict[_Place, np.ndarray]) -> Arrays:
            return {key: array for (key, view), array in arrays.items() if view in (-1, number)}

        turn, work, final, size = self._turn, own(self._work), own(self._final), self._sizes[number]
        images = {key: work[key] for key in self._inputs if program.on_floats and key in work}
        if program.on_floats:
            if work[IMAGE].ndim != 4 or (IMAGE, -1) not in self._work:
                raise LoaderError("MixUp and CutMix need steps that give one image, as C x H x W.")
            if self._spec.channels_last:
                images = {key: floats.transpose(0, 3, 1, 2) for key, floats in images.items()}
            size = images[IMAGE].shape[3], images[IMAGE].shape[2]
        sizes = np.repeat(np.array(size, float)[:, None], self._count, axis=1)
        key = hashing.key(_FOR_BATCH, turn.seed, turn.epoch, number)
        plan = Planner(key, turn.positions, sizes, {}, program.mixed_classes, 3, None, (), True)
        follow(program.chain, plan, plan.everyone)
        outputs = Outputs(final, work, {}, size, pictures.UNIT_TERMS, self._name_of, program.inputs)
        for float_step in plan.float_steps:
            float_step.apply(images, outputs)
        labels.finish(program.chain, outputs)
        for name in work.keys() & set(self._pictures):
            if final.get(name, floats := work[name]) is not floats:
                values.write(Value(floats, (), self._spec.dtype), final[name], is_packed=False)
