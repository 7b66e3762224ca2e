"""One view's chain with Python steps: its parts, and the way of a sample through the middle."""

import bisect
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops.contract import Stage, name_of
from loader_client.ops.converted import HandOver, PythonStep, TakeBack
from loader_client.protocol import hashing, limits
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOX_MASKS, BOXES, Field
from loader_server import plugins
from loader_server.fields.image import AS_RGB, MIXED
from loader_server.pipeline.operations.detection import are_too_small
from loader_server.pipeline.steps import box_lists, depths, pictures
from loader_server.pipeline.steps.albumentations_call import AlbumentationsCall
from loader_server.pipeline.steps.calls import Call, Misfit, SampleCall
from loader_server.pipeline.steps.sample import PixelKeys, Sample
from loader_server.pipeline.steps.seeding import Generators
from loader_server.pipeline.steps.segments import Segment
from loader_server.pipeline.steps.torchvision_call import TorchvisionCall, fill_with_zeros

_MOST_VALUES = limits.IMAGE_VALUES


class Parts(NamedTuple):
    """`start` ends with its `HandOver`. `for_batch` has the label ops, and all from a mix on."""

    start: Sequence[ops.Op]
    middle: Sequence[ops.Op]
    for_batch: Sequence[ops.Op]

    @property
    def ends_in_python(self) -> bool:
        of_pixels = [op for op in self.middle if not isinstance(op, ops.SanitizeBoundingBoxes)]
        last = of_pixels[-1:] if not _rules.has_stage(self.for_batch, Stage.FLOATS) else ()
        return _rules.has_stage(last, Stage.PYTHON)


def _mixes(op: ops.Op) -> bool:
    return any(each._effect.is_mix for each in _rules.flatten([op]))


def parts_of(chain: Sequence[ops.Op], dtype: str) -> Parts:
    """A view without Python steps is all start."""
    of_labels = [op for op in chain if op._effect.stage is Stage.LABELS]
    rest = [op for op in chain if op._effect.stage is not Stage.LABELS]
    if not any(isinstance(op, HandOver) for op in rest):
        rest.append(HandOver("tensor", as_floats=dtype != "uint8"))
    start = next(at for at, op in enumerate(rest) if isinstance(op, HandOver)) + 1
    stop = next((at for at, op in enumerate(rest) if _mixes(op)), len(rest))
    if stop < start or _rules.has_stage(rest[start:], Stage.GEOMETRY):
        raise LoaderError("Geometry stands before Python steps, and MixUp and CutMix after them.")
    # The steps get instance masks in full, and their stride comes last.
    masks = [ops.InstanceMasks() for op in of_labels if isinstance(op, ops.InstanceMasks)]
    return Parts(
        [*rest[: start - 1], *masks, rest[start - 1]], rest[start:stop], [*rest[stop:], *of_labels]
    )


@dataclass
class _Fork:
    """`choose` gives the ways that a sample takes, in their order."""

    ways: list[list["_Node"]]
    choose: Callable[[Sample], Sequence[int]]


@dataclass
class _Sanitize:
    op: ops.SanitizeBoundingBoxes
    name = "SanitizeBoundingBoxes"

    def run(self, sample: Sample) -> None:
        if BOXES in sample.values:
            box_lists.keep(sample.values, ~are_too_small(self.op, sample.values[BOXES]))


_Node = Call | Segment | _Fork | _Sanitize


def _by_chance(number: int, ends: Sequence[float], sample: Sample) -> list[int]:
    drawn = (hashing.key(sample.key, 2**32 + number) >> 11) * 2.0**-53 * ends[-1]
    return [bisect.bisect(ends, drawn)]


def _shuffled(count: int, sample: Sample) -> list[int]:
    import torch

    return torch.randperm(count).tolist()


def _take_back(takes: Callable[[object], bool], sample: Sample) -> list[int]:
    """Levels go onto a canvas at once, as the native way may have no op that would do that."""
    values = sample.values
    is_taken = all(takes(values[key]) for key in (*sample.keys.inputs, *sample.keys.deep))
    for key in sample.keys.pictures if is_taken else ():
        if pictures.is_8_bit_rgb(values.get(key)):
            values[key] = pictures.as_canvas(values[key])
    sample.is_taken_back &= is_taken
    return [int(not is_taken)]


def _plugin_function(op: ops.Custom, sample: dict[str, Any], rng: np.random.Generator) -> object:
    return plugins.LOADED[op.name](sample, rng, **op.params)


class Middles:
    """Makes and runs the views' middles. `keys` are those of a sample at the hand-over.

    `functions` and `objects` are what `loading.load` returns. `moved` are the fields that must
    follow the pixels. `seconds` has the time that each Python step has taken, by its name.
    """

    def __init__(
        self,
        chains: Sequence[Sequence[ops.Op]],
        functions: Sequence[Callable[..., Any]],
        objects: Sequence[Any],
        mirror: Sequence[int] | None,
        keys: Sequence[str],
        moved: Sequence[Field],
        pixel_keys: PixelKeys,
    ) -> None:
        self._functions, self._numbers = iter(functions), itertools.count()
        self.generators, self._mirror = Generators(objects), mirror
        self._keys, self._moved, self._pixel_keys = keys, moved, pixel_keys
        self._mixed = pixel_keys.deep_of(MIXED)
        if pixel_keys.depths or pixel_keys.rasters or BOX_MASKS in keys:
            fill_with_zeros(objects)
        self.seconds: dict[str, float] = defaultdict(float)
        self._views = [self._nodes_of(chain) for chain in chains]

    def _nodes_of(self, chain: Sequence[ops.Op]) -> list[_Node]:
        nodes: list[_Node] = []
        for is_native, run in itertools.groupby(chain, _is_native):
            if is_native:
                nodes.append(Segment(list(run), next(self._numbers)))
            else:
                nodes += [self._node(op) for op in run]
        return nodes

    def _node(self, op: ops.Op) -> _Node:
        if isinstance(op, PythonStep):
            # The steps within a nested one came with it, and hold their callables.
            function: Any = (
                vars(op)["function"] if "function" in vars(op) else next(self._functions)
            )
            if op.convention != "nested":
                return self._call(op, function)
            ways = [self._nodes_of(chain) for chain in function]
            return _Fork(ways, functools.partial(_shuffled, len(ways)))
        if isinstance(op, ops.SanitizeBoundingBoxes):
            if op.min_visibility:
                raise LoaderError(
                    "After a Python step, nothing tells how much of a box is left. Write "
                    "SanitizeBoundingBoxes with its min_visibility before the first step."
                )
            return _Sanitize(op)
        if isinstance(op, ops.Custom):
            step = PythonStep(op.name, "sample", moves_pixels=False, is_stock=False)
            return self._call(step, functools.partial(_plugin_function, op))
        ways = [self._nodes_of(branch) for branch in op._branches()]
        if isinstance(op, TakeBack):
            takes = pictures.is_float_rgb if op.take_floats else pictures.is_8_bit_rgb
            return _Fork(ways, functools.partial(_take_back, takes))
        if isinstance(op, ops.RandomApply):
            ways, weights = [*ways, []], [op.p, 1 - op.p]
        elif isinstance(op, ops.RandomChoice):
            weights = list(op.p or [1.0] * len(ways))
        else:
            raise LoaderError(f"{name_of(op)} cannot stand after a Python step.")
        ends = list(itertools.accumulate(weights))
        return _Fork(ways, functools.partial(_by_chance, next(self._numbers), ends))

    def _call(self, step: PythonStep, function: Callable[..., Any]) -> Call:
        if step.moves_pixels and self._moved:
            _check_labels_follow(step, self._moved)
        if step.convention != "keywords":
            kinds = {"sample": SampleCall, "tv_tensors": TorchvisionCall}
            return kinds.get(step.convention, Call)(step, function, self._mirror)
        try:
            call = AlbumentationsCall(step, function, self._mirror, self._keys, self._pixel_keys)
        except Misfit as error:
            raise LoaderError(f"The Python step {step.name} {error}") from None
        except Exception as error:
            raise LoaderError(
                f"The Python step {step.name} cannot take this data's labels:\n"
                f"{plugins.traceback_of(error)}"
            ) from None
        self.generators.adopt(call.function)
        return call

    def run(self, view: int, sample: Sample, name_of: Callable[[int], str]) -> None:
        if nodes := self._views[view]:
            self.generators.seed(sample.key)
            self._run(nodes, sample, name_of)
        for key in sample.keys.deep:
            sample.values[key] = depths.as_fractions(sample.values[key], sample.keys.bits)

    def _run(self, nodes: Sequence[_Node], sample: Sample, name_of: Callable[[int], str]) -> None:
        for node in nodes:
            if isinstance(node, _Fork):
                for way in node.choose(sample):
                    self._run(node.ways[way], sample, name_of)
                continue
            began = time.perf_counter()
            try:
                is_own = isinstance(node, Call) and not node.step.is_stock
                unsigned = _unsigned(sample, self._mixed if is_own else ())
                node.run(sample)
                if scaled := unsigned - _unsigned(sample, unsigned):
                    raise Misfit(
                        f"makes floats of {printable(min(scaled), 60)}, which has files of 8 bits "
                        "and of 16, so no one scale fits. Put ops.Normalize(0, 1) before the steps "
                        "to give them tensors from 0 to 1, for which A.Normalize needs "
                        f"max_pixel_value=1. Or pass {AS_RGB} to read all as 8 bits."
                    )
                # What follows would copy it, and a view may have cost the step nothing.
                if (count := pictures.least_bytes(sample.values["image"], 1, False)) > _MOST_VALUES:
                    raise Misfit(
                        f"gives an image of {count:,} values, past the limit of {_MOST_VALUES:,}. "
                        "Let it give a smaller one."
                    )
            except (Exception, SystemExit) as error:
                what = "The Python step " * isinstance(node, Call) + node.name
                trouble = error if isinstance(error, Misfit) else f"failed:\n{_traceback(error)}"
                raise LoaderError(f"{what}, on {name_of(sample.place)}, {trouble}") from None
            if isinstance(node, Call):
                self.seconds[node.name] += time.perf_counter() - began


def _unsigned(sample: Sample, keys: Iterable[str]) -> set[str]:
    return {key for key in keys if depths.top_in(sample.values[key], sample.keys.bits) > 1}


def _check_labels_follow(step: PythonStep, moved: Sequence[Field]) -> None:
    """For a step that may move pixels. `moved` are the fields that would have to follow them."""
    if step.convention in ("image", "each_image"):
        raise LoaderError(
            f"The Python step {step.name} takes only the image, so the batch's "
            f"{' and '.join(field.name for field in moved)} would not follow if it moved "
            "pixels. If it moves none, wrap it as ops.Python(function, moves_pixels=False). "
            "Else use a torchvision v2 transform, Albumentations or an @op function, which get "
            "the labels too, or leave those out with fields=."
        )
    if step.convention != "sample" and max(each.scale for each in moved) > 1:
        raise LoaderError(
            f"The Python step {step.name} would move the image and a larger field by the "
            "same pixels. Move them with ops before any Python step, or in an @op function."
        )


def _is_native(op: ops.Op) -> bool:
    flat = _rules.flatten([op])
    return not any(
        each._effect.stage is Stage.PYTHON
        or isinstance(each, ops.Custom | ops.SanitizeBoundingBoxes)
        for each in flat
    )


def _traceback(error: BaseException) -> str:
    """From below our own call."""
    if error.__traceback__ and (inner := error.__traceback__.tb_next) and inner.tb_next:
        error.__traceback__ = inner
    return plugins.traceback_of(error)
