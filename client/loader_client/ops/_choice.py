"""Ops that hold other ops."""

from collections.abc import Sequence

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, Transform, op
from loader_client.ops._types import Numbers
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError


def _chain(value: Transform, is_view: bool = False) -> tuple[Op, ...]:
    # A branch may be the user's own. The converter is built on the ops, so it is imported late.
    from loader_client.recipes import convert

    return convert.as_ops(value) if is_view else convert.as_branch(value)


def _chains(value: Sequence[Transform], is_view: bool = False) -> tuple[tuple[Op, ...], ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("must be a list that is not empty")
    return tuple(_chain(item, is_view) for item in value)


@op
class RandomApply(Op):
    """Apply all of `transforms` to a sample, or none of them.

    Args:
        transforms: An op or a list of ops, or anything else that `transform` takes.
        p: The probability that a sample gets them.
    """

    transforms: tuple[Op, ...]
    p: float
    _branch_argument = "transforms"

    def __init__(self, transforms: Transform, p: float = 0.5) -> None:
        self._set("transforms", transforms, _chain)
        self._set("p", p, must.number, 0, 1)

    def _branches(self) -> Sequence[Sequence[Op]]:
        return (self.transforms,)


@op
class RandomChoice(Op):
    """Apply one of `transforms` to each sample, chosen at random.

    Args:
        transforms: The choices. Each is an op, a list, or anything else that `transform` takes.
        p: A weight for each choice. None makes them equally likely.
    """

    transforms: tuple[tuple[Op, ...], ...]
    p: tuple[float, ...] | None
    _branch_argument = "transforms"

    def __init__(self, transforms: Sequence[Transform], p: Numbers | None = None) -> None:
        self._set("transforms", transforms, _chains)
        self._set_optional("p", p, must.floats, 0, 1e6, len(self.transforms))
        if self.p is not None and not any(self.p):
            raise LoaderError("RandomChoice: one of p must be above 0.")

    def _branches(self) -> Sequence[Sequence[Op]]:
        return self.transforms


@op
class Views(Op):
    """Several independently augmented views of each sample from one decode. It must be the only op.

    Args:
        views: For each view, an op or a list of ops, or anything else that `transform` takes.
    """

    views: tuple[tuple[Op, ...], ...]
    _branch_argument = "views"

    def __init__(self, views: Sequence[Transform]) -> None:
        if isinstance(views, list | tuple) and len(views) > limits.VIEWS:
            raise LoaderError(f"Views has {len(views)} views, past the limit of {limits.VIEWS}.")
        self._set("views", views, _chains, is_view=True)

    def _branches(self) -> Sequence[Sequence[Op]]:
        return self.views
