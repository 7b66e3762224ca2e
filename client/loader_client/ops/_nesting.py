"""Ops that hold other ops, or the user's own code."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from loader_client.ops import _arguments as must
from loader_client.ops._arguments import FloatsOrNone, Json, JsonLike, Loose
from loader_client.ops._base import Effect, Op, Stage, Transform, argument
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable

_Chains: TypeAlias = Loose[Sequence[Transform], tuple[tuple[Op, ...], ...]]


class Unconverted(Op):
    """A user's transform within one of our ops. It is converted with the rest of its recipe."""

    transform: Callable[..., object]


def _chain(value: object) -> tuple[Op, ...]:
    if isinstance(value, Op):
        return (value,)
    if callable(value):
        return (Unconverted(value),)
    if not isinstance(value, list | tuple | None):
        raise ValueError("must hold only ops and callables")
    return tuple(item for part in value or () for item in _chain(part))


def chains(value: object, least: int, most: int) -> tuple[tuple[Op, ...], ...]:
    if not isinstance(value, list | tuple) or not least <= len(value) <= most:
        raise ValueError(f"must be a list of {least} to {most} entries")
    return tuple(map(_chain, value))


class RandomApply(Op):
    """With probability `p`, apply all of `transforms`: anything that `transform` takes."""

    branch_argument = "transforms"
    transforms: Loose[Transform, tuple[Op, ...]] = argument(_chain)
    p: float = argument(must.fraction, default=0.5)

    def branches(self) -> Sequence[Sequence[Op]]:
        return (self.transforms,)


class RandomChoice(Op):
    """Apply one of `transforms` to each sample, chosen at random.

    Args:
        transforms: The choices. Each is an op, a list, or anything else that `transform` takes.
        p: A weight for each choice. None makes them equally likely.
    """

    branch_argument = "transforms"
    transforms: _Chains = argument(chains, 1, 8192)
    p: FloatsOrNone = argument(must.several, must.number, 0, default=None)

    def _validate(self) -> None:
        if self.p is not None and (len(self.p) != len(self.transforms) or not any(self.p)):
            raise LoaderError("RandomChoice: p must have a weight for each choice, not all 0.")


class Views(Op):
    """Give several independently augmented views of each sample. It must be the only op.

    Each of the `views` is an op, a list, or anything else that `transform` takes.
    """

    branch_argument = "views"
    views: _Chains = argument(chains, 1, 8192)

    def _validate(self) -> None:
        if (count := len(self.views)) > limits.VIEWS:
            raise LoaderError(f"Views has {count} views, past the limit of {limits.VIEWS}.")


class Custom(Op, effect=Effect(Stage.COLOUR)):
    """Call a function that the server loaded with `--plugin`.

    Args:
        name: The function's name.
        **params: Its keyword arguments: numbers, strings, and lists and dicts of them.
    """

    name: str
    params: dict[str, Json]

    def __init__(self, name: str, **params: JsonLike) -> None:
        if not isinstance(name, str) or "op" in params:
            raise LoaderError(
                "Custom takes the name of a plugin's function as a string, then its parameters, "
                'of which none may be called "op".'
            )
        vars(self).update(name=name, params=params)
        self._convert("params", must.data)

    def _arguments(self) -> dict[str, object]:
        return {"name": self.name, **self.params}


class Python(Op):
    """Run a callable in the workers as it is written, even if there is an op for it.

    Args:
        function: Anything that `transform` takes, but an op.
        moves_pixels: False promises that every pixel stays in its place, so labels still fit.
    """

    function: Callable[..., object]
    moves_pixels: bool = argument(must.flag, default=True)

    def _validate(self) -> None:
        if isinstance(self.function, Op) or not callable(self.function):
            raise LoaderError(
                f"Python takes a function or a transform, not {printable(repr(self.function), 80)}."
            )

    def __call__(self, *arguments: object, **keywords: object) -> object:
        """Call the function, so that this op can stand in torchvision's containers."""
        return self.function(*arguments, **keywords)
