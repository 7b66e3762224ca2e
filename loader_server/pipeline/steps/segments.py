"""Run our colour and float ops on an image that a Python step has returned."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops import contract
from loader_client.protocol import hashing
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import Field
from loader_server.fields.image import FRACTIONS, UNBOUNDED
from loader_server.pipeline import rules
from loader_server.pipeline.operations.patches import EraseFloats, Rescale
from loader_server.pipeline.operations.table import follow
from loader_server.pipeline.planner import Outputs, Planner
from loader_server.pipeline.program import level_terms_of
from loader_server.pipeline.steps import pictures
from loader_server.pipeline.steps.pictures import UNIT_TERMS, Canvas, Picture
from loader_server.pipeline.steps.sample import Misfit, Sample, SampleKeys

_SEGMENT = 5


class Segment:
    """Native ops in a row. `number` tells its draws from those of the other segments."""

    def __init__(self, chain: Sequence[ops.Op], number: int, keys: SampleKeys) -> None:
        contract.check(chain)
        self._chain, self._number, self._keys = chain, number, keys
        self._needs_levels = contract.has_stage(chain, contract.Stage.COLOUR)
        self._normalize = next((op for op in chain if isinstance(op, ops.Normalize)), None)
        self._gives_floats = bool(self._normalize) or contract.check_order(contract.flatten(chain))
        self._terms = level_terms_of(self._normalize) if self._normalize else None
        self._outputs = Outputs({}, {}, {}, (0, 0), UNIT_TERMS, str, keys.inputs)

    def run(self, sample: Sample) -> None:
        try:
            for key in self._keys.pictures:
                sample.values[key] = self._changed(sample.values[key], key, sample)
        except (ValueError, LoaderError) as error:
            raise Misfit(f"cannot act on what it is given: {str(error).rstrip('.')}.") from None

    def _changed(self, picture: Picture, key: str, sample: Sample, *path: int) -> Picture:
        """Return the changed picture. Each `path` into a list or a stack has draws of its own."""
        is_stack = pictures.is_tensor(picture) and picture.ndim > 3
        if is_stack or isinstance(picture, list | tuple):
            parts = [self._changed(part, key, sample, *path, i) for i, part in enumerate(picture)]
            return pictures.as_tensor(np.stack(pictures.as_users(parts))) if is_stack else parts
        field = self._keys.deep.get(key)
        is_float = "float" in pictures.type_of(picture)
        if field or (is_float and not self._needs_levels):
            return pictures.as_tensor(self._on_floats(picture, key, field, sample, path))
        canvas = pictures.as_canvas(picture)
        plan = self._plan(sample, path, canvas.shape, has_floats=False)
        for step in plan.canvas_steps:
            step.apply({key: canvas.pixels}, sample.place, self._outputs)
        terms = self._terms or (UNIT_TERMS if plan.float_steps else canvas.level_terms)
        canvas = Canvas(canvas.pixels, plan.channels, canvas.form, terms)
        if not (erasings := [step for step in plan.float_steps if self._erases(step, key, sample)]):
            return canvas
        floats = canvas.floats()
        for erasing in erasings:
            erasing.erase(floats, sample.place, terms or UNIT_TERMS)
        return pictures.as_tensor(floats)

    def _erases(self, step: object, key: str, sample: Sample) -> TypeGuard[EraseFloats]:
        is_erasing = isinstance(step, EraseFloats) and step.active[sample.place]
        return bool(is_erasing) and key in self._keys.inputs

    def _on_floats(
        self, picture: Picture, key: str, field: Field | None, sample: Sample, path: tuple[int, ...]
    ) -> np.ndarray:
        """Return a changed copy of floats, or of a deep picture, which has a `field`."""
        floats = pictures.as_rows(picture).transpose(2, 0, 1).astype(np.float32, order="C")
        if (top := pictures.top_in(picture, self._keys.bits)) != 1:
            floats /= np.float32(top)
        if field and self._needs_levels:
            floats = floats.repeat(3, axis=0) if len(floats) == 1 else floats
            is_bounded = top != 1 or 0 <= floats.min() <= floats.max() <= 1.001
            field = replace(field, reading=FRACTIONS if is_bounded else UNBOUNDED)
        plan = self._plan(sample, path, floats.shape, has_floats=True, field=field)
        for step in plan.canvas_steps:
            step.apply({key: floats.transpose(1, 2, 0)}, sample.place, self._outputs)
        floats = floats[: plan.channels]
        for change in plan.float_steps:
            if isinstance(change, Rescale):
                change.rescale(floats)
            elif self._erases(change, key, sample):
                change.erase(floats, sample.place, UNIT_TERMS)
        return floats if top == 1 or self._gives_floats else pictures.as_numbers(floats, top)

    def _plan(
        self,
        sample: Sample,
        path: tuple[int, ...],
        shape: tuple[int, ...],
        has_floats: bool,
        field: Field | None = None,
    ) -> Planner:
        """Check and plan the ops once for the whole batch, as if all its images were like this."""
        turn = sample.turn
        which = self._number, path, shape, has_floats, field and (field.name, field.reading)
        if (plan := turn.plans.get(which)) is None:
            if field:
                for op in contract.flatten(self._chain):
                    rules.check_pixels(op, field, shape[0])
            key = hashing.key(_SEGMENT, turn.seed, turn.epoch, self._number, *path)
            sizes = np.repeat([[float(shape[2])], [shape[1]]], len(turn.positions), axis=1)
            plan = Planner(key, turn.positions, sizes, {}, 0, shape[0], None, (), has_floats)
            plan.channels = shape[0]
            follow(self._chain, plan, plan.everyone)
            count = contract.count_of_values(self._normalize) if self._normalize else 1
            if count not in (1, plan.channels):
                raise ValueError(f"Normalize has {count} values for {plan.channels} channels")
            turn.plans[which] = plan
        return plan
