"""Our colour and float ops, on an image that a Python step has returned."""

import functools
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops.contract import Stage, name_of
from loader_client.protocol import hashing
from loader_client.protocol.errors import LoaderError
from loader_server.fields.image import FRACTIONS, UNBOUNDED
from loader_server.pipeline import rules
from loader_server.pipeline.operations.patches import EraseFloats, Rescale
from loader_server.pipeline.operations.table import follow
from loader_server.pipeline.plan import Outputs
from loader_server.pipeline.planner import Planner
from loader_server.pipeline.program import level_terms_of
from loader_server.pipeline.steps import depths, pictures
from loader_server.pipeline.steps.calls import Misfit
from loader_server.pipeline.steps.pictures import UNIT_TERMS, Canvas, Picture
from loader_server.pipeline.steps.sample import Sample

_SEGMENT = 5


class Segment:
    """Ops in a row. `number` tells it from the others of all views."""

    def __init__(self, chain: Sequence[ops.Op], number: int) -> None:
        flat = _rules.flatten(chain)
        _rules.check(chain)
        self._chain, self._number = chain, number
        self.name = name_of(chain[0]) if chain else ""
        self._needs_levels = _rules.has_stage(flat, Stage.COLOUR)
        self._normalize = next((op for op in chain if isinstance(op, ops.Normalize)), None)
        self._gives_floats = bool(self._normalize) or _rules.check_order(flat)
        self._terms = level_terms_of(self._normalize) if self._normalize else None

    def run(self, sample: Sample) -> None:
        for key in sample.keys.pictures if self._chain else ():
            try:
                sample.values[key] = self._changed(sample.values[key], key, sample, ())
            except ValueError as error:
                raise Misfit(f"cannot act on what it is given: {error}.") from None
            except LoaderError as error:
                raise Misfit(f"cannot act on what it is given. {error}") from None

    def _changed(
        self, picture: Picture, key: str, sample: Sample, part: tuple[int, ...]
    ) -> Picture:
        """`part` is its place in a list or a stack, each image of which has draws of its own."""
        import torch

        is_stack = pictures.is_tensor(picture) and picture.ndim > 3
        if is_stack or isinstance(picture, list | tuple):
            each = [self._changed(one, key, sample, (*part, at)) for at, one in enumerate(picture)]
            return torch.stack(pictures.as_users(each)) if is_stack else each
        outputs = _outputs_for(key, sample)
        if key in sample.keys.deep:
            top = depths.top_in(picture, sample.keys.bits)
            floats = self._on_floats(pictures.as_rows(picture) / np.float32(top), key, sample, part)
            keeps_numbers = top > 1 and not self._gives_floats
            return torch.from_numpy(depths.as_numbers(floats, top) if keeps_numbers else floats)
        if not (self._needs_levels or pictures.is_8_bit_rgb(picture)):
            pixels = pictures.as_rows(picture)
            if pixels.dtype.kind == "f":
                return torch.from_numpy(self._on_floats(pixels, key, sample, part))
        canvas = pictures.as_canvas(picture)
        plan = self._plan(sample, part, canvas.shape, has_floats=False)
        for step in plan.canvas_steps:
            step.apply({key: canvas.pixels}, sample.place, outputs)
        terms = self._terms or (UNIT_TERMS if plan.float_steps else canvas.level_terms)
        changes = _float_changes(plan, key, sample, terms or UNIT_TERMS)
        return Canvas(canvas.pixels, plan.channels, canvas.form, terms, changes)

    def _on_floats(
        self, pixels: np.ndarray, key: str, sample: Sample, part: tuple[int, ...]
    ) -> np.ndarray:
        floats = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        if field := sample.keys.deep.get(key):
            if self._needs_levels and len(floats) == 1:
                floats = floats.repeat(3, axis=0)
            is_bounded = not self._needs_levels or 0 <= floats.min() <= floats.max() <= 1.001
            field = replace(field, reading=FRACTIONS if is_bounded else UNBOUNDED)
            for op in _rules.flatten(self._chain):
                rules.check_pixels(op, field, len(floats))
        plan = self._plan(sample, part, pixels.shape[2:] + pixels.shape[:2], has_floats=True)
        for step in plan.canvas_steps:
            step.apply({key: floats.transpose(1, 2, 0)}, sample.place, _outputs_for(key, sample))
        floats = floats[: plan.channels]
        for change in _float_changes(plan, key, sample, UNIT_TERMS):
            change(floats)
        return floats

    def _plan(
        self, sample: Sample, part: tuple[int, ...], shape: tuple[int, ...], has_floats: bool
    ) -> Planner:
        """For the whole batch, as if all its images had this shape."""
        turn, which = sample.turn, (self._number, part, shape, has_floats)
        if (plan := turn.plans.get(which)) is None:
            key = hashing.key(_SEGMENT, turn.seed, turn.epoch, self._number, *part)
            sizes = np.repeat([[float(shape[2])], [shape[1]]], len(turn.positions), axis=1)
            plan = Planner(key, turn.positions, sizes, {}, 0, shape[0], None, (), has_floats)
            plan.channels = shape[0]
            follow(self._chain, plan, plan.everyone)
            count = _rules.count_of_values(self._normalize) if self._normalize else 1
            if count not in (1, plan.channels):
                raise ValueError(
                    f"Normalize has {count} values, and the image {plan.channels} channels"
                )
            turn.plans[which] = plan
        return plan


def _outputs_for(key: str, sample: Sample) -> Outputs:
    inputs = {key: sample.keys.inputs[key]} if key in sample.keys.inputs else {}
    return Outputs({}, {}, {}, (0, 0), UNIT_TERMS, str, inputs)


def _float_changes(
    plan: Planner, key: str, sample: Sample, level_terms: tuple[float, ...]
) -> list[functools.partial[None]]:
    changes = []
    for step in plan.float_steps:
        if isinstance(step, Rescale):
            changes.append(functools.partial(step.rescale))
        elif (
            isinstance(step, EraseFloats)
            and key in sample.keys.inputs
            and step.active[sample.place]
        ):
            changes.append(
                functools.partial(step.erase, sample=sample.place, level_terms=level_terms)
            )
    return changes
