"""Cut what users pass as `transform` into a native start, a Python middle and a native end."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from loader_client import ops
from loader_client.ops import Op, contract
from loader_client.ops._base import Stage, name_of, with_quirk
from loader_client.ops._base import Transform as Transform
from loader_client.ops.converted import HandOver, TakeBack
from loader_client.protocol.errors import LoaderError
from loader_client.recipes import callables, depths, natives
from loader_client.recipes.conversion import ImageState, NotNative, flattened
from loader_client.recipes.report import Chain, StepReport


class _Piece(NamedTuple):
    """One transform, and the image that it would be given. `why` is why it has no `ops`."""

    item: object
    name: str
    ops: list[Op]
    why: str
    before: ImageState

    @property
    def is_ours(self) -> bool:
        """Whether it is native wherever it stands."""
        is_of_labels = bool(self.ops) and all(op.effect.stage is Stage.LABELS for op in self.ops)
        return callables.is_all_ops(self.item) or is_of_labels or contract.has_mix(self.ops)


def as_ops(transform: Transform) -> Chain:
    """Return one flat chain for None, an op, any callable, or a list or `Compose` of these."""
    if isinstance(transform, Chain):
        return transform
    items = list(flattened(transform))
    if len(items) == 1 and isinstance(items[0], ops.Views):
        views = [_of_one_view(list(flattened(view))) for view in items[0].views]
        chain = Chain([ops.Views(views)])
        chain.views = views
        return chain
    return _of_one_view(items)


def _of_one_view(items: Sequence[object]) -> Chain:
    held = contract.flatten([item for item in items if isinstance(item, Op)])
    contract.check_nesting([op for op in held if isinstance(op, ops.Views)])
    pieces = _pieces(items, after := natives.first_state(items))
    first, why = _first_in_python(pieces) or (len(pieces), "")
    if why:
        chain = _cut(pieces, first, why)
    else:
        chain = Chain(_joined(pieces, after))
        chain.steps = [StepReport(piece.name, True) for piece in pieces]
        chain.ends_in_levels = after.form != "pil" and not _gives_floats(chain, after)
    chain.misfits = depths.misfits_of(items, native_count=first)
    return chain


def _gives_floats(chain: Sequence[Op], after: ImageState) -> bool:
    return bool(after.floats or after.normalized) or contract.check_order(contract.flatten(chain))


def _pieces(items: Sequence[object], image: ImageState) -> list[_Piece]:
    """Convert each transform, and leave `image` as the last one leaves it."""
    pieces = []
    for item in items:
        before, name = copy.copy(image), callables.name_of(item)
        try:
            pieces.append(_Piece(item, name, natives.to_ops(item, image), "", before))
        except NotNative as why:
            pieces.append(_Piece(item, name, [], str(why), before))
    return pieces


def _joined(pieces: Sequence[_Piece], after: ImageState | None = None) -> tuple[Op, ...]:
    """Return the pieces' ops. If `after` has unscaled floats, a last op makes ours run to 255."""
    chain = tuple(op for piece in pieces for op in piece.ops)
    if after and after.floats and after.white != 1 and not after.normalized:
        return *chain, with_quirk(ops.Normalize(0, 1, scale=255), "unscaled")
    return chain


def _first_in_python(pieces: Sequence[_Piece]) -> tuple[int, str] | None:
    """Return the first piece that is not native, and why. The server may refuse the others."""
    for index, piece in enumerate(pieces):
        if piece.why:
            return index, piece.why
        try:
            contract.check(_joined(pieces[: index + 1]))
        except LoaderError as error:
            if not piece.is_ours:
                return index, f"no op can follow the steps before it. {error}".rstrip(".")
            if any(later.why for later in pieces):
                raise
            break
    return None


def _native_end(pieces: Sequence[_Piece]) -> TakeBack | None:
    """Return a `TakeBack` for the last transforms, if ops can do the same to a step's result."""
    items = [piece.item for piece in pieces]
    if any(piece.why or piece.is_ours for piece in pieces):
        return None
    take_floats = all(
        piece.ops and all(op.effect.stage is Stage.FLOATS for op in piece.ops) for piece in pieces
    )
    if pieces[0].before.floats and not take_floats:
        return None
    after = ImageState("tensor", floats=True, white=1.0) if take_floats else ImageState()
    native = _joined(again := _pieces(items, after), after)
    if not after.floats and not after.normalized:  # Our ops would not keep the result in uint8.
        return None
    if _first_in_python(again) or contract.has_stage(native, Stage.GEOMETRY):
        return None
    return TakeBack((native, callables.as_written(items)), take_floats)


def _cut(pieces: Sequence[_Piece], first: int, why: str) -> Chain:
    mix = next((i for i, piece in enumerate(pieces) if contract.has_mix(piece.ops)), len(pieces))
    for index, piece in enumerate(pieces[mix:], mix):
        is_of_pixels = contract.has_stage(piece.ops, Stage.GEOMETRY | Stage.COLOUR)
        if piece.why or is_of_pixels or index == first:
            raise LoaderError(
                f"{pieces[mix].name} acts on a whole batch, so write {piece.name} before it."
            )
    for piece in pieces:
        if piece.why and piece.before.box_format != "XYXY":  # Our op converts the boxes last.
            raise LoaderError(
                f"{piece.name} runs in Python, where boxes are x1, y1, x2, y2. "
                "Write ConvertBoundingBoxFormat after it. ops.NormalizeBoxes() gives fractions."
            )
    # The middle runs from `first` to `last`, and the user's transforms end at `stop`.
    stop = max(index for index in range(mix) if not pieces[index].is_ours) + 1
    ends = ((index, _native_end(pieces[index:stop])) for index in range(first + 1, stop))
    last, end = next(((index, [end]) for index, end in ends if end), (stop, []))
    middle = [piece.ops if piece.is_ours else piece.item for piece in pieces[first:last]]
    floats = ImageState("tensor", floats=True, white=1.0)
    for_batch = _pieces([piece.item for piece in pieces[mix:]], floats)
    rest = *callables.as_written(middle), *end, *_joined([*pieces[stop:mix], *for_batch])
    name = pieces[first].name
    for op in contract.flatten(rest):
        if op.effect.stage & Stage.GEOMETRY:
            raise LoaderError(
                f"Our geometric ops run before any Python step, so write {name_of(op)} before "
                f"{name}. One of torchvision's own transforms may stand anywhere."
            )
    handed = pieces[first].before
    as_floats = _gives_floats(start := _joined(pieces[:first], handed), handed)
    form = "tensor" if as_floats and handed.form == "pil" else handed.form
    chain = Chain((*start, HandOver(form, as_floats), *rest))
    chain.steps = [StepReport(piece.name, True) for piece in pieces]
    for index, piece in enumerate(pieces[first:last], first):
        if not piece.is_ours:
            reason = why if index == first else piece.why or f"it follows {name}"
            chain.steps[index] = StepReport(piece.name, False, reason)
    chain.taken_back = range(last, stop)
    return chain
