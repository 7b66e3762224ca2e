"""Take a sample through the middle of a chain: its Python steps, and the ops between them."""

import bisect
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from msgspec.structs import replace

from loader_client import ops
from loader_client.ops import contract
from loader_client.ops.converted import PythonStep, TakeBack
from loader_client.protocol import fields, hashing, limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_MASKS, BOXES, IMAGE, Field
from loader_server import plugins
from loader_server.pipeline import rules
from loader_server.pipeline.operations.geometry import are_too_small
from loader_server.pipeline.operations.patches import EraseFloats, Rescale
from loader_server.pipeline.operations.table import follow
from loader_server.pipeline.planner import Outputs, Planner
from loader_server.pipeline.program import level_terms_of
from loader_server.pipeline.steps import loading, pictures
from loader_server.pipeline.steps.albumentations_call import AlbumentationsCall
from loader_server.pipeline.steps.calls import Call, SampleCall
from loader_server.pipeline.steps.pictures import UNIT_TERMS, Canvas, Picture
from loader_server.pipeline.steps.sample import Misfit, Sample, SampleKeys
from loader_server.pipeline.steps.torchvision_call import TorchvisionCall, fill_with_zeros

_Action: TypeAlias = Callable[[Sample], None]
_CALLS = {"sample": SampleCall, "tv_tensors": TorchvisionCall, "keywords": AlbumentationsCall}
_SEGMENT = 5


class Middles:
    """The middles of all views, with the callables from the file that `digest` names.

    `seconds` has the time that each Python step has taken, by its name.
    """

    def __init__(self, chains: Sequence[Sequence[ops.Op]], digest: str, keys: SampleKeys) -> None:
        names = [step.name for chain in chains for step in contract.python_steps(chain)]
        functions, objects = loading.load(digest, names)
        self._shipped, self._numbers, self._keys = iter(functions), itertools.count(), keys
        self._generators, self._mixed = loading.Generators(objects), keys.deep_of(fields.MIXED)
        if keys.depths or keys.rasters or BOX_MASKS in keys.names:
            fill_with_zeros(objects)
        self.seconds: dict[str, float] = defaultdict(float)
        self._views = [self._actions(chain) for chain in chains]

    def run(self, view: int, sample: Sample) -> None:
        if actions := self._views[view]:
            self._generators.seed(sample.key)
            _run(actions, sample)
        for key in self._keys.deep:
            sample.values[key] = pictures.as_fractions(sample.values[key], self._keys.bits)

    def _actions(self, chain: Sequence[ops.Op]) -> list[_Action]:
        actions: list[_Action] = []
        for is_native, group in itertools.groupby(chain, _is_native):
            if is_native:
                segment = Segment(run := list(group), next(self._numbers), self._keys)
                actions.append(functools.partial(_attempt, contract.name_of(run[0]), segment.run))
            else:
                actions += map(self._action, group)
        return actions

    def _action(self, op: ops.Op) -> _Action:
        if isinstance(op, PythonStep):
            # The steps within a nested one came with it, and hold their callables.
            function: Any = vars(op)["function"] if "function" in vars(op) else next(self._shipped)
            if op.convention == "nested":
                return functools.partial(_in_any_order, [*map(self._actions, function)])
            if isinstance(function, bytes):
                loaded = functools.cache(lambda: self._call(op, loading.load_spare(function)))
                return lambda sample: loaded()(sample)
            return self._call(op, function)
        if isinstance(op, ops.Custom):
            step = PythonStep(op.name, "sample", moves_pixels=False, is_stock=False)
            return self._call(step, functools.partial(plugins.LOADED[op.name], **op.params))
        if isinstance(op, ops.SanitizeBoundingBoxes):
            if op.min_visibility:
                raise LoaderError(
                    "After a Python step, nothing tells how much of a box is left. Write "
                    "SanitizeBoundingBoxes with its min_visibility before the first step."
                )
            return functools.partial(_sanitize, op)
        ways = [self._actions(branch) for branch in op.branches()]
        if isinstance(op, TakeBack):
            return functools.partial(self._take_back, ways, op.take_floats)
        if isinstance(op, ops.RandomApply):
            ways, weights = [*ways, []], [op.p, 1 - op.p]
        elif isinstance(op, ops.RandomChoice):
            weights = list(op.p or [1.0] * len(ways))
        else:
            raise LoaderError(f"{contract.name_of(op)} cannot stand after a Python step.")
        ends = list(itertools.accumulate(weights))
        return functools.partial(_by_chance, ways, ends, next(self._numbers))

    def _take_back(self, ways: list[list[_Action]], take_floats: bool, sample: Sample) -> None:
        values, keys, dtype = sample.values, self._keys, "float32" if take_floats else "uint8"
        is_taken = all(pictures.is_rgb(values[key], dtype) for key in (*keys.inputs, *keys.deep))
        for key in keys.pictures if is_taken else ():
            if pictures.is_rgb(values[key], "uint8"):  # The native way may have no op to do this.
                values[key] = pictures.as_canvas(values[key])
        sample.is_taken_back &= is_taken
        _run(ways[0 if is_taken else 1], sample)

    def _call(self, step: PythonStep, function: Callable[..., Any]) -> _Action:
        what, moved = f"The Python step {step.name}", self._keys.moved if step.moves_pixels else []
        if moved and step.convention in ("image", "each_image"):
            raise LoaderError(
                f"{what} takes only the image, so the batch's "
                f"{' and '.join(field.name for field in moved)} would not follow if it moved "
                "pixels. If it moves none, wrap it as ops.Python(function, moves_pixels=False). "
                "Else use a torchvision v2 transform, Albumentations or an @op function, which get "
                "the labels too, or leave those out with fields=."
            )
        if step.convention != "sample" and any(field.scale > 1 for field in moved):
            raise LoaderError(
                f"{what} would move the image and a larger field by the same pixels. Move them "
                "with ops before any Python step, or in an @op function."
            )
        try:
            call = _CALLS.get(step.convention, Call)(step, function, self._keys, self._generators)
        except Exception as error:
            raise LoaderError(f"{what} {_trouble(error)}") from None
        return functools.partial(_attempt, what, functools.partial(self._checked, call))

    def _checked(self, call: Call, sample: Sample) -> None:
        began, values, bits = time.perf_counter(), sample.values, self._keys.bits
        mixed = () if call.step.is_stock else self._mixed
        unsigned = [key for key in mixed if pictures.top_in(values[key], bits) > 1]
        call.run(sample)
        self.seconds[call.step.name] += time.perf_counter() - began
        for key in (key for key in unsigned if pictures.top_in(values[key], bits) == 1):
            raise Misfit(
                f"makes floats of {printable(key, 60)}, which has files of 8 bits and of 16, so no "
                "one scale fits. Put ops.Normalize(0, 1) before the steps to give them tensors "
                f"from 0 to 1, for which A.Normalize needs max_pixel_value=1. Or pass "
                f"{fields.AS_RGB} to read all as 8 bits."
            )
        # What follows would copy the image, and a view may have cost the step nothing.
        if (count := pictures.least_bytes(values[IMAGE], 1, False)) > limits.IMAGE_VALUES:
            raise Misfit(
                f"gives an image of {count:,} values, past the limit of {limits.IMAGE_VALUES:,}. "
                "Let it give a smaller one."
            )


def _is_native(op: ops.Op) -> bool:
    apart = ops.Custom | ops.SanitizeBoundingBoxes
    has_apart = any(isinstance(part, apart) for part in contract.flatten([op]))
    return not has_apart and not contract.has_stage([op], contract.Stage.PYTHON)


def _run(actions: Sequence[_Action], sample: Sample) -> None:
    for action in actions:
        action(sample)


def _by_chance(ways: list[list[_Action]], ends: list[float], number: int, sample: Sample) -> None:
    drawn = (hashing.key(sample.key, 2**32 + number) >> 11) * 2.0**-53 * ends[-1]
    _run(ways[bisect.bisect(ends, drawn)], sample)


def _in_any_order(ways: list[list[_Action]], sample: Sample) -> None:
    import torch

    for way in torch.randperm(len(ways)).tolist():
        _run(ways[way], sample)


def _sanitize(op: ops.SanitizeBoundingBoxes, sample: Sample) -> None:
    if BOXES in sample.values:
        sample.keep_boxes(~are_too_small(op, sample.values[BOXES]))


def _attempt(what: str, action: _Action, sample: Sample) -> None:
    try:
        action(sample)
    except (Exception, SystemExit) as error:
        where = sample.turn.name_of(sample.place)
        raise LoaderError(f"{what}, on {where}, {_trouble(error)}") from None


def _trouble(error: BaseException) -> str:
    return str(error) if isinstance(error, Misfit) else f"failed:\n{plugins.traceback_of(error)}"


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
        plan = self._plan(sample, path, canvas, None)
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
            is_bounded = top != 1 or 0 <= floats.min() <= floats.max() <= 1.001
            field = replace(field, reading=fields.FRACTIONS if is_bounded else fields.UNBOUNDED)
        plan = self._plan(sample, path, floats, field)
        if self._needs_levels and len(floats) == 1:  # Colour ops take grey as three equal bands.
            floats = floats.repeat(3, axis=0)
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
        self, sample: Sample, path: tuple[int, ...], image: Canvas | np.ndarray, field: Field | None
    ) -> Planner:
        """Check and plan the ops once for the whole batch, as if all its images were like this."""
        turn, shape, has_floats = sample.turn, image.shape, not isinstance(image, Canvas)
        which = self._number, path, shape, has_floats, field and (field.name, field.reading)
        if (plan := turn.plans.get(which)) is None:
            if field:
                bands = 3 if self._needs_levels and shape[0] == 1 else shape[0]
                for op in contract.flatten(self._chain):
                    rules.check_pixels(op, field, bands)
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
