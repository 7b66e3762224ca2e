"""Cut what users pass as `transform` into a native start, a Python middle and a native end."""

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from loader_client import ops
from loader_client.ops import _rules
from loader_client.ops._base import Op, Transform, name_of, with_quirk
from loader_client.ops._effects import Stage
from loader_client.ops._python import HandOver, TakeBack, python_steps
from loader_client.protocol.errors import LoaderError
from loader_client.recipes import callables, natives
from loader_client.recipes.conversion import Conversion, NotNative
from loader_client.recipes.from_torchvision import keep_range
from loader_client.recipes.report import Chain, Step

__all__ = ["Transform", "as_branch", "as_ops"]


class _Piece(NamedTuple):
    """One transform. It has `ops` unless there is a `why`. `before` is what it would be given."""

    item: object
    ops: tuple[Op, ...]
    why: str
    before: Conversion

    @property
    def is_ours(self) -> bool:
        """Whether it is native wherever it stands."""
        is_of_labels = bool(self.ops) and all(op._effect.stage is Stage.LABELS for op in self.ops)
        return (isinstance(self.item, Op) or is_of_labels) and not self.why

    @property
    def mixes(self) -> bool:
        return any(op._effect.is_mix for op in _rules.flatten(self.ops))

    def step(self, why: str = "") -> Step:
        return Step(callables.name_of(self.item), not why, why)


def _on_floats() -> Conversion:
    """For ops that take whatever floats they are given."""
    return Conversion(natives.to_ops, "tensor", floats=True, white=1.0)


def _pieces(items: Sequence[object], conversion: Conversion) -> list[_Piece]:
    pieces = []
    for item in items:
        before = copy.copy(conversion)
        try:
            own = natives.to_ops(item, conversion)
            if steps := python_steps(own):
                raise NotNative(f"it holds {steps[0].name}, which runs in Python")
            pieces.append(_Piece(item, own, "", before))
        except NotNative as why:
            pieces.append(_Piece(item, (), str(why), before))
    return pieces


def _joined(pieces: Sequence[_Piece]) -> tuple[Op, ...]:
    return keep_range(tuple(op for piece in pieces for op in piece.ops))


def _first_in_python(pieces: Sequence[_Piece]) -> tuple[int, str] | None:
    """Its place, and why. None leaves a native chain to the server, which may refuse it."""
    for at, piece in enumerate(pieces):
        if piece.why:
            return at, piece.why
        try:
            _rules.check([op for each in pieces[: at + 1] for op in each.ops])
        except LoaderError as error:
            if not piece.is_ours and not piece.mixes:
                return at, f"no op can follow the steps before it. {error}".rstrip(".")
            if any(each.why for each in pieces):
                raise
            break
    return None


def _native_end(pieces: Sequence[_Piece]) -> TakeBack | None:
    """These transforms of the user's, if ops can do the same to an image that is drawn already."""
    items = [piece.item for piece in pieces]
    if any(piece.why or piece.is_ours for piece in pieces):
        return None
    take_floats = all(
        piece.ops and all(op._effect.stage is Stage.FLOATS for op in piece.ops) for piece in pieces
    )
    if pieces[0].before.floats and not take_floats:
        return None
    after = _on_floats() if take_floats else Conversion(natives.to_ops)
    native = _joined(again := _pieces(items, after))
    if not after.floats and not after.normalized:  # Only as written do levels keep their type.
        return None
    if _first_in_python(again) or _rules.has_stage(native, Stage.GEOMETRY):
        return None
    return TakeBack((native, callables.as_written(items)), take_floats)


def _check_after_python(chain: Sequence[Op], first: str) -> None:
    for op in _rules.flatten(chain):
        if isinstance(op, ops.PadToBatch):
            raise LoaderError(
                f"Our geometric ops run before any Python step, so write PadToBatch before "
                f"{first}. If that varies the size, put an op such as RandomShortestSize before "
                "both in its place."
            )
        if op._effect.stage & Stage.GEOMETRY:
            raise LoaderError(
                f"Our geometric ops run before any Python step, so write {name_of(op)} before "
                f"{first}. One of torchvision's own transforms may stand anywhere."
            )


def _split_at_mixing(pieces: Sequence[_Piece]) -> tuple[Sequence[_Piece], Sequence[_Piece]]:
    """Those for one sample, and those for the whole batch."""
    at = next((at for at, piece in enumerate(pieces) if piece.mixes), len(pieces))
    for piece in pieces[at:]:
        if piece.why or _rules.has_stage(piece.ops, Stage.GEOMETRY | Stage.COLOUR):
            raise LoaderError(
                f"{callables.name_of(pieces[at].item)} acts on a whole batch, so write "
                f"{callables.name_of(piece.item)} before it."
            )
    return pieces[:at], _pieces([piece.item for piece in pieces[at:]], _on_floats())


def _check_box_formats(pieces: Sequence[_Piece]) -> None:
    """Our op converts the boxes last, so the user's own code would get another format."""
    for piece in pieces:
        if piece.why and piece.before.box_format != "XYXY":
            raise LoaderError(
                f"{callables.name_of(piece.item)} runs in Python, where boxes are x1, y1, x2, y2. "
                "Write ConvertBoundingBoxFormat after it. ops.NormalizeBoxes() gives fractions."
            )


def _cut(pieces: Sequence[_Piece], first: int, why: str) -> Chain:
    pieces, for_batch = _split_at_mixing(pieces)
    _check_box_formats(pieces)
    start, before = _joined(pieces[:first]), pieces[first].before
    as_floats = before.floats or any(isinstance(op, ops.Normalize) for op in start)
    as_floats |= _rules.check_order(_rules.flatten(start))
    form = "tensor" if as_floats and before.form == "pil" else before.form

    stop = max(at for at, piece in enumerate(pieces) if not piece.is_ours) + 1
    ends = ((at, _native_end(pieces[at:stop])) for at in range(first + 1, stop))
    last, end = next(((at, end) for at, end in ends if end), (stop, None))
    middle = callables.as_written([x.ops if x.is_ours else x.item for x in pieces[first:last]])
    rest = *middle, *filter(None, [end]), *_joined(pieces[stop:]), *_joined(for_batch)
    name = callables.name_of(pieces[first].item)
    _check_after_python(rest, name)

    steps = [piece.step() for piece in itertools.chain(pieces, for_batch)]
    for at, piece in enumerate(pieces[first:last], first):
        if not piece.is_ours:
            steps[at] = piece.step(why if at == first else piece.why or f"it follows {name}")
    is_plain = not before.normalized and any(
        natives.is_plain(piece.item, "torchvision", "ToTensor") for piece in pieces[:first]
    )
    handing = with_quirk(HandOver(form, as_floats), "to_tensor" if is_plain else "")
    return Chain((*start, handing, *rest)).made_from(steps, range(last, stop))


def as_ops(transform: Transform) -> tuple[Op, ...]:
    """One flat chain, from None, an op, any callable, or a list or `Compose` of these."""
    items = list(natives.flattened(transform))
    is_whole = len(items) == 1 and isinstance(items[0], ops.Views)
    if is_whole or any(isinstance(item, HandOver) for item in items):  # It is cut already.
        return transform if isinstance(transform, Chain) else Chain(_only_ops(items))
    pieces = _pieces(items, after := natives.first_conversion(items))
    if any(isinstance(item, ops.Views) for item in items):
        _rules.check_nesting(_only_ops(items))
    if (found := _first_in_python(pieces)) is None:
        chain = Chain(_joined(pieces)).made_from(piece.step() for piece in pieces)
        has_floats = after.floats or any(map(_gives_floats, _rules.flatten(chain)))
        chain.ends_in_levels = after.form != "pil" and not has_floats
        return chain
    return _cut(pieces, *found)


def _gives_floats(op: Op) -> bool:
    if isinstance(op, ops.RandomErasing):
        return _rules.erases_floats(op, is_late=False)
    return bool(op._effect.stage & Stage.FLOATS)


def _only_ops(items: Sequence[object]) -> list[Op]:
    return [item for item in items if isinstance(item, Op)]


def as_branch(transform: Transform) -> tuple[Op, ...]:
    """For a choice: native if all of it can be, and else as it is written."""
    pieces = _pieces(list(natives.flattened(transform)), Conversion(natives.to_ops))
    return callables.as_written(transform) if any(each.why for each in pieces) else _joined(pieces)
