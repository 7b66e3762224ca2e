"""Ops that hold other ops."""

from collections.abc import Sequence
from typing import Any

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op
from loader_client.protocol.errors import LoaderError
from loader_client.recipes.convert import as_ops


def _chains(value: Any) -> tuple[tuple[Op, ...], ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("must be a list that is not empty")
    return tuple(as_ops(item) for item in value)


@op
class RandomApply(Op):
    """Apply all of `transforms` to a sample with probability `p`, else none."""

    transforms: Any
    p: float = 0.5

    def _check(self) -> None:
        self._set("transforms", as_ops)
        self._set("p", must.number, 0, 1)

    def _branches(self) -> Sequence[Sequence[Op]]:
        return (self.transforms,)


@op
class RandomChoice(Op):
    """Apply one of `transforms`, each an op or a list of ops, drawn with the weights `p`."""

    transforms: Any
    p: Any = None

    def _check(self) -> None:
        self._set("transforms", _chains)
        self._set("p", must.optional, must.floats, 0, 1e6, len(self.transforms))
        if self.p is not None and not any(self.p):
            raise LoaderError("RandomChoice: one of p must be above 0.")

    def _branches(self) -> Sequence[Sequence[Op]]:
        return tuple(self.transforms)


@op
class Views(Op):
    """Several independent draws of each sample from one decode. It must be the only op."""

    views: Any

    def _check(self) -> None:
        self._set("views", _chains)

    def _branches(self) -> Sequence[Sequence[Op]]:
        return tuple(self.views)
