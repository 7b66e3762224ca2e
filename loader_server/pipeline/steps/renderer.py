"""Render a chain with Python steps: its native start for many samples, and the rest for each."""

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops.contract import python_steps
from loader_client.ops.converted import HandOver
from loader_client.protocol import hashing, limits
from loader_client.protocol.arrays import Array, unpacked
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BITS, BOX_KEYS, BOX_MASKS, IMAGE, TEXT, Field, Schema
from loader_server.fields.image import WIDE
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import IMAGE_SIZE, IS_PADDING, NUMBERS, kind_of
from loader_server.pipeline import arrangement, rules
from loader_server.pipeline.pixels import BlobReader
from loader_server.pipeline.program import compile_views, level_terms_of
from loader_server.pipeline.render import Texts
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps import box_lists, depths, loading, pictures
from loader_server.pipeline.steps.collector import Collector, Ending, TooLarge
from loader_server.pipeline.steps.recipe import Middles, Parts, parts_of
from loader_server.pipeline.steps.sample import POINTS, PixelKeys, Sample, Turn
from loader_server.pipeline.steps.starts import Starts

_PYTHON = 4
# What a sample is taken to need, if the steps fail on all that are tried.
_USUAL_BYTES = 1 << 20
_TRIED, _JUDGED_AFTER_SECONDS = 4, 0.1


class Finished(NamedTuple):
    """A batch, whose arrays lie in `out`. `as_written` is as in `Opened`."""

    arrays: list[Array]
    size: int
    out: np.ndarray
    texts: Texts
    notices: list[str]
    as_written: list[int]


class Outlook(NamedTuple):
    """What a stream's batches will be like."""

    slot_bytes: int
    schema: Schema
    as_written: list[int]


class SteppedRenderer:
    """`digest` names the file of the steps, or is empty for a client that may not have any.

    Making one runs none of the user's code. `load` does, so it belongs in a process of its own.
    """

    def __init__(self, pixels: BlobReader, mirror: Mirror, spec: Spec, digest: str) -> None:
        self.spec, self._store, steps = spec, pixels.store, python_steps(spec.chain)
        if not digest:
            raise rules.refusal_of(steps[0])
        if spec.has_views and len(spec.chain) > 1:
            _rules.check_nesting(spec.chain)
        views = spec.chain[0]._branches() if spec.has_views else [spec.chain]
        self._parts = [parts_of(view, spec.dtype) for view in views]
        fields = spec.taken(self._store.schema, self._store.description.blanks)
        self.blanks = [key for key in self._store.description.blanks if fields.get(key)]
        programs = compile_views(self._as_chain("for_batch"), fields, mirror, spec.dtype)
        self._endings = [
            Ending(program, spec.keeps_type and parts.ends_in_python)
            for program, parts in zip(programs, self._parts, strict=True)
        ]
        self._shared = arrangement.shared_keys(fields, programs[0])
        middle = _rules.flatten([op for parts in self._parts for op in parts.middle])
        for op in middle:
            if isinstance(op, ops.Custom | ops.SanitizeBoundingBoxes):
                rules.check_data(op, fields, mirror)
        starts = compile_views(self._as_chain("start"), fields, mirror, "float32")
        keys = self._keys(starts[0].written, middle)
        self._padded_sizes = [IMAGE_SIZE] if IMAGE_SIZE in starts[0].written else []
        bits = self._store.description.settings.decoding.bits
        self._start_keys, self._pixel_keys = (
            keys,
            PixelKeys(Schema(x for x in fields if x.name in keys), bits),
        )
        if spec.dtype == "uint8" and not spec.keeps_type:
            rules.check_levels(Schema(self._pixel_keys.deep.values()))
        for key, parts in itertools.product(self._pixel_keys.deep_of(WIDE), self._parts):
            rules.check_scale_is_plain(_rules.flatten([*parts.start, *parts.middle]), key)
        self._moved = [each for each in fields[1:] if each.name in keys and kind_of(each).is_moved]
        # As rows of pixels for Pillow and for arrays, and as planes for tensors.
        self._is_packed = all(_handing(parts).form == "pil" for parts in self._parts)
        start = dataclasses.replace(
            spec,
            chain=self._as_chain("start"),
            dtype="float32",
            as_levels=True,
            is_narrow=False,
            channels_last=self._is_packed,
            fields=keys,
        )
        self.start = Starts(pixels, mirror, start)
        self.digest, self._mirror = digest, mirror
        self._middles: Middles | None = None
        self._is_warm, self._seconds = False, 0.0

    def load(self) -> Middles:
        """Load the steps, unless that is done."""
        if self._middles is None:
            names = [step.name for step in python_steps(self.spec.chain)]
            chains = [parts.middle for parts in self._parts]
            functions, objects = loading.load(self.digest, names)
            keys = self._start_keys, self._moved, self._pixel_keys
            self._middles = Middles(chains, functions, objects, self._mirror.order, *keys)
        return self._middles

    def _as_chain(self, part: str) -> Sequence[ops.Op]:
        chains = [getattr(parts, part) for parts in self._parts]
        return [ops.Views(chains)] if self.spec.has_views else chains[0]

    def _keys(self, written: Schema, middle: Sequence[ops.Op]) -> list[str]:
        """Those that the start gives: what is wanted or needed, and all for an `@op` function."""
        spec = self.spec
        if any(
            isinstance(op, ops.Custom) or vars(op).get("convention") == "sample" for op in middle
        ):
            return written.names
        for_batch = _rules.flatten([op for parts in self._parts for op in parts.for_batch])
        needed = {IMAGE, *filter(spec.wants, written.names)}
        needed |= {op._effect.needs for op in for_batch if not isinstance(op, ops.OneHotMask)}
        needed |= {IMAGE_SIZE.name} if ops.NormalizeBoxes() in for_batch else set()
        needed |= set(POINTS) if needed & set(POINTS) else set()
        needed |= set(BOX_KEYS) if needed & set(BOX_KEYS) else set()
        return [name for name in written.names if name in needed]

    @property
    def level_terms(self) -> list[tuple[float, ...]]:
        """For each view, as far as our own ops tell."""
        flats = (_rules.flatten([op for part in parts for op in part]) for parts in self._parts)
        found = ([op for op in flat if isinstance(op, ops.Normalize)] for flat in flats)
        return [level_terms_of(each[-1]) if each else pictures.UNIT_TERMS for each in found]

    @property
    def slow_step(self) -> str:
        """The slowest, if the Python steps have taken most of this renderer's time."""
        spent = self.load().seconds
        is_slow = sum(spent.values()) > max(self._seconds / 2, _JUDGED_AFTER_SECONDS)
        return max(spent, key=spent.__getitem__) if is_slow else ""

    def outlook(self, progress: np.ndarray, may_run: bool) -> Outlook:
        """From a few samples, among them the largest. One that fails is reported in its turn."""
        self.load()
        spread = np.linspace(0, len(self._store) - 1, _TRIED).astype(np.int64).tolist()
        tried, nowhere = [], np.empty(0, np.uint8)
        planned = 1 if self.spec.is_bucketed else min(self.spec.batch_size, len(self._store))
        for index in dict.fromkeys([*spread, *self._store.description.extremes]) if may_run else ():
            one = np.array([index])
            try:
                tried.append(self.render(0, 0, one, one, nowhere, progress, planned=planned))
            except LoaderError as error:
                if isinstance(error, TooLarge):  # Each further try would take as long.
                    break
        served = [*self._endings[0].program.served, *self._padded_sizes]
        fields = {each.name: replace(each, is_final=each.is_picture) for each in served}
        for batch in tried:
            added = [
                Field(each.key, NUMBERS.name, each.dtype, each.shape[1:]) for each in batch.arrays
            ]
            for each in [*added, *(Field(key, TEXT) for key in batch.texts)]:
                if (each.kind == TEXT) != (fields.setdefault(each.name, each).kind == TEXT):
                    fields[each.name] = each
        if tried and self.spec.fields is not None:
            self.spec.check_fields([*fields, IS_PADDING.name])
        size = max((batch.size for batch in tried), default=_USUAL_BYTES)
        masks = [x for batch in tried for x in batch.arrays if x.dtype == BITS]
        mask_bytes = max((math.prod(array.stored[0][2:]) for array in masks), default=0)
        size += self.start.most_box_bytes + mask_bytes * self.start.most_boxes * len(self._parts)
        size *= self.spec.batch_size
        as_written = sorted({view for batch in tried for view in batch.as_written})
        schema = Schema([*fields.values(), IS_PADDING])
        return Outlook(min(size, limits.BATCH_BYTES), schema, as_written)

    def render(
        self,
        seed: int,
        epoch: int,
        positions: np.ndarray,
        indices: np.ndarray,
        slot: np.ndarray,
        progress: np.ndarray,
        partners: np.ndarray | None = None,
        planned: int = 0,
    ) -> Finished:
        """A sample that is only tried stands for a batch of `planned` samples."""

        def name_of(place: int) -> str:
            return self._store.name_of(indices[place])

        turn, as_written, began = Turn(seed, epoch, positions, partners), set(), time.perf_counter()
        collector = Collector(
            self.spec, self._endings, self._shared, turn, slot, name_of, self._pixel_keys
        )
        middles = self.load()
        for views in self._started(turn, indices, progress):
            for number, sample in enumerate(views):
                middles.run(number, sample, name_of)
                as_written |= set() if sample.is_taken_back else {number}
            collector.check_size(views, planned or len(indices))
            collector.add(views)
            if not self._is_warm:  # The first call pays for imports.
                self._is_warm, began = True, time.perf_counter()
                middles.seconds.clear()
        collector.finish()
        self._seconds += time.perf_counter() - began
        batch = collector.arrays, collector.size, collector.out, collector.texts
        return Finished(*batch, list(dict.fromkeys(turn.notices)), sorted(as_written))

    def _started(
        self, turn: Turn, indices: np.ndarray, progress: np.ndarray
    ) -> Iterator[list[Sample]]:
        """Each sample's views, as the first step gets them."""
        seed = self.load().generators.seed
        for place, started in enumerate(self.start.each(turn, indices, progress)):
            progress[0], position, views = place, int(turn.positions[place]), []
            for number, (values, size, tops) in enumerate(started):
                own = {key: self._handed(key, x, number, tops) for key, x in values.items()}
                box_lists.unpad(own)
                if BOX_MASKS in own:
                    own[BOX_MASKS] = unpacked(own[BOX_MASKS], size[0])
                key = hashing.key(_PYTHON, turn.seed, turn.epoch, number, position)
                views.append(Sample(own, size, place, key, turn, self._pixel_keys, seed))
            yield views

    def _handed(self, key: str, array: np.ndarray | str, view: int, tops: dict[str, float]) -> Any:
        if isinstance(array, str) or key not in self._pixel_keys.pictures:
            return copy.copy(array)
        rows = array if self._is_packed else array.transpose(1, 2, 0)
        form = (handing := _handing(self._parts[view])).form
        if key in tops and not handing.as_floats:
            rows = depths.as_numbers(rows, tops[key])
        # No PIL image holds deep pixels, so a step that would get one gets an array.
        is_array = form == "pil" and key in self._pixel_keys.deep
        return pictures.Rows(rows.copy()) if is_array else pictures.in_form(rows, form)


def _handing(parts: Parts) -> HandOver:
    assert isinstance(last := parts.start[-1], HandOver)
    return last
