"""Render a chain with Python steps: its native start for many samples, and the rest for each."""

import copy
import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops import contract
from loader_client.ops.contract import Stage
from loader_client.ops.converted import HandOver
from loader_client.protocol import hashing, limits
from loader_client.protocol.arrays import unpacked
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import BITS, BOX_KEYS, BOX_LABELS, BOX_MASKS, TEXT, Field, Schema
from loader_client.protocol.steps import LIBRARIES
from loader_server.fields.mirror import Mirror
from loader_server.fields.points import LABELLED, VISIBLE
from loader_server.fields.table import IMAGE_SIZE, IS_PADDING, NUMBERS
from loader_server.pipeline import rules
from loader_server.pipeline.pixels import BlobReader
from loader_server.pipeline.program import compile_views, level_terms_of
from loader_server.pipeline.spec import Spec
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.collector import BatchCollector, Ending, TooLarge
from loader_server.pipeline.steps.middle import Middles
from loader_server.pipeline.steps.sample import Sample, SampleKeys, Turn
from loader_server.pipeline.steps.starts import StartedView, Starts

_PYTHON = 4
# What a sample is taken to need, if the steps fail on all that are tried.
_USUAL_BYTES = 1 << 20
_TRIED, _JUDGED_AFTER_SECONDS = 4, 0.1


class _Parts(NamedTuple):
    """One view's chain, cut in three. `for_batch` has the label ops, and all from a mix on."""

    start: Sequence[ops.Op]
    hand_over: HandOver
    middle: Sequence[ops.Op]
    for_batch: Sequence[ops.Op]

    @property
    def ends_in_python(self) -> bool:
        last = [op for op in self.middle if not isinstance(op, ops.SanitizeBoundingBoxes)][-1:]
        has_floats = contract.has_stage(self.for_batch, Stage.FLOATS)
        return contract.has_stage(last, Stage.PYTHON) and not has_floats


def _parts_of(chain: Sequence[ops.Op], dtype: str) -> _Parts:
    of_labels = [op for op in chain if op.effect.stage is Stage.LABELS]
    rest = [op for op in chain if op.effect.stage is not Stage.LABELS]
    if not any(isinstance(op, HandOver) for op in rest):  # A view without steps is all start.
        rest.append(HandOver("tensor", as_floats=dtype != "uint8"))
    cut, hand_over = next((i, op) for i, op in enumerate(rest) if isinstance(op, HandOver))
    mix = next((i for i, op in enumerate(rest) if contract.has_mix([op])), len(rest))
    if mix < cut or contract.has_stage(rest[cut:], Stage.GEOMETRY):
        raise LoaderError("Geometry stands before Python steps, and MixUp and CutMix after them.")
    # The steps get instance masks in full, and their stride comes last.
    masks = [ops.InstanceMasks() for op in of_labels if isinstance(op, ops.InstanceMasks)]
    start = [*rest[:cut], *masks, hand_over]
    return _Parts(start, hand_over, rest[cut + 1 : mix], [*rest[mix:], *of_labels])


class SteppedRenderer:
    """The renderer for a chain with Python steps.

    `digest` names the file of the steps, or is empty for a client that may not have any. Making a
    renderer runs none of the user's code. `load` does, so it belongs in a process of its own.
    """

    def __init__(self, pixels: BlobReader, mirror: Mirror, spec: Spec, digest: str) -> None:
        self.spec, self.digest, self._store = spec, digest, pixels.store
        if not digest:
            raise rules.refusal_of(contract.python_steps(spec.chain)[0])
        if spec.has_views and len(spec.chain) > 1:
            contract.check_nesting(spec.chain)
        self._parts = [_parts_of(view, spec.dtype) for view in contract.views_of(spec.chain)]
        starts, _, self._middle_chains, endings = zip(*self._parts, strict=True)
        start, for_batch = ([ops.Views(x)] if spec.has_views else x[0] for x in (starts, endings))
        description = self._store.description
        fields = spec.taken(self._store.schema, description.blanks)
        self.blanks = [key for key in description.blanks if fields.get(key)]
        programs = compile_views(for_batch, fields, mirror, spec.dtype)
        self._endings = [
            Ending(program, spec.keeps_type and parts.ends_in_python)
            for program, parts in zip(programs, self._parts, strict=True)
        ]
        middle = contract.flatten([*itertools.chain(*self._middle_chains)])
        for op in middle:
            if isinstance(op, ops.Custom | ops.SanitizeBoundingBoxes):
                rules.check_data(op, fields, mirror)
        names = compile_views(start, fields, mirror, "float32")[0].written.names
        self._padded_sizes = [IMAGE_SIZE] if IMAGE_SIZE.name in names else []
        # An `@op` function gets all keys, and so does a plugin.
        has_functions = any(vars(op).get("convention") == "sample" for op in middle)
        if not has_functions and not any(isinstance(op, ops.Custom) for op in middle):
            names = _needed(names, spec, contract.flatten(for_batch))
        self._keys = SampleKeys(names, fields, mirror.order, description.settings.decoding.bits)
        if spec.dtype == "uint8" and not spec.keeps_type:
            rules.check_levels(Schema(self._keys.deep.values()))
        # Pillow and arrays take rows of pixels, and tensors take planes.
        is_packed = all(parts.hand_over.form == "pil" for parts in self._parts)
        spec = dataclasses.replace(spec, chain=start, fields=names, channels_last=is_packed)
        spec = dataclasses.replace(spec, dtype="float32", as_levels=True, is_narrow=False)
        self.start = Starts(pixels, mirror, spec)
        self._middles: Middles | None = None
        self._is_warm, self._seconds = False, 0.0

    def load(self) -> Middles:
        """Load the steps, unless that is done."""
        self._middles = self._middles or Middles(self._middle_chains, self.digest, self._keys)
        return self._middles

    @property
    def level_terms(self) -> list[tuple[float, ...]]:
        """The terms that take each view's levels to floats, as far as our own ops tell."""
        flats = map(contract.flatten, contract.views_of(self.spec.chain))
        found = ([op for op in flat if isinstance(op, ops.Normalize)] for flat in flats)
        return [level_terms_of(last[-1]) if last else pictures.UNIT_TERMS for last in found]

    @property
    def slow_step(self) -> str:
        """The name of the slowest step, if the Python steps have taken most of the time."""
        spent = self.load().seconds
        is_slow = sum(spent.values()) > max(self._seconds / 2, _JUDGED_AFTER_SECONDS)
        return max(spent, key=spent.__getitem__) if is_slow else ""

    def outlook(self, progress: np.ndarray, may_run: bool) -> tuple[int, Schema, list[int]]:
        """Return the bytes of a slot, the batches' schema, and `as_written` as in `Opened`.

        They come from a few samples, among them the largest. One that fails is reported when a
        batch needs it.
        """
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
        fields = {field.name: replace(field, is_final=field.is_picture) for field in served}
        arrays = [array for batch in tried for array in batch.arrays]
        added = [Field(array.key, NUMBERS.name, array.dtype, array.shape[1:]) for array in arrays]
        for field in [*added, *(Field(key, TEXT) for batch in tried for key in batch.texts)]:
            if (field.kind == TEXT) != (fields.setdefault(field.name, field).kind == TEXT):
                fields[field.name] = field
        if tried:
            self.spec.check_fields([*fields, IS_PADDING.name])
        size = max((batch.size for batch in tried), default=_USUAL_BYTES)
        mask_bytes = max((math.prod(x.stored[0][2:]) for x in arrays if x.dtype == BITS), default=0)
        size += self.start.most_box_bytes + mask_bytes * self.start.most_boxes * len(self._parts)
        size = min(size * self.spec.batch_size, limits.BATCH_BYTES)
        as_written = sorted({view for batch in tried for view in batch.as_written})
        return size, Schema([*fields.values(), IS_PADDING]), as_written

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
    ) -> BatchCollector:
        """Return a finished batch. A sample that is only tried stands for `planned` samples."""
        turn = Turn(seed, epoch, positions, partners, lambda i: self._store.name_of(indices[i]))
        batch = BatchCollector(self.spec, self._endings, self._keys, turn, slot)
        middles, began, loaded = self.load(), time.perf_counter(), sys.modules.keys() & LIBRARIES
        for place, started in enumerate(self.start.samples(turn, indices, progress)):
            progress[0] = place
            views = [self._handed(one, view, place, turn) for view, one in enumerate(started)]
            for view, sample in enumerate(views):
                middles.run(view, sample)
            if loaded != sys.modules.keys() & LIBRARIES:  # One came after the sample's seeding.
                self._is_warm, asked = False, (seed, epoch, positions, indices)
                return self.render(*asked, slot, progress, partners, planned)
            batch.add(views, planned or len(indices))
            if not self._is_warm:  # The first call pays for imports.
                self._is_warm, began = True, time.perf_counter()
                middles.seconds.clear()
        batch.finish()
        self._seconds += time.perf_counter() - began
        return batch

    def _handed(self, started: StartedView, view: int, place: int, turn: Turn) -> Sample:
        """Return one view of a sample as the first step gets it."""
        hand_over, values = self._parts[view].hand_over, {}
        for key, array in started.values.items():
            if key not in self._keys.pictures:
                values[key] = copy.copy(array)
                continue
            rows = array if self.start.spec.channels_last else array.transpose(1, 2, 0)
            if key in started.tops and not hand_over.as_floats:
                rows = pictures.as_numbers(rows, started.tops[key])
            if hand_over.form == "pil" and key in self._keys.deep:  # No PIL image holds these.
                values[key] = pictures.ChannelsLast(rows.copy())
            else:
                values[key] = pictures.in_form(rows, hand_over.form)
        number = hashing.key(_PYTHON, turn.seed, turn.epoch, view, int(turn.positions[place]))
        sample = Sample(values, started.size, place, number, turn)
        if BOX_LABELS in values:
            sample.keep_boxes(values[BOX_LABELS] >= 0)
        if BOX_MASKS in values:
            values[BOX_MASKS] = unpacked(values[BOX_MASKS], started.size[0])
        return sample


def _needed(names: list[str], spec: Spec, for_batch: Sequence[ops.Op]) -> list[str]:
    """Return the keys that the client wants or an op needs, and those that go with them."""
    needed = {"image", *filter(spec.wants, names)}
    needed |= {op.effect.needs for op in for_batch if not isinstance(op, ops.OneHotMask)}
    needed |= {IMAGE_SIZE.name} if ops.NormalizeBoxes() in for_batch else set()
    for group in ({"landmarks", LABELLED, VISIBLE}, set(BOX_KEYS)):
        needed |= group if needed & group else set()
    return [name for name in names if name in needed]
