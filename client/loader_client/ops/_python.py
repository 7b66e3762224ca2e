"""Ops that call the user's own code, and those that mark where a chain enters and leaves it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, get_args

from loader_client.ops import _arguments as must
from loader_client.ops._base import Op, op, unexported, walk
from loader_client.ops._effects import Effect, Stage
from loader_client.ops._types import Json, JsonLike
from loader_client.protocol.errors import LoaderError, printable

# What a step is called with: the image alone, the image and then its target, tv_tensors,
# Albumentations' keywords, or the sample. A nested step is a container of torchvision's. In place
# of a callable it has a list of chains, which run in a random order.
Convention: TypeAlias = Literal["image", "each_image", "tv_tensors", "keywords", "sample", "nested"]
Form: TypeAlias = Literal["pil", "tensor", "tv_image"]


@op
class Custom(Op):
    """Call a function that the server loaded with `--plugin`.

    Args:
        name: The function's name.
        **params: Its keyword arguments: numbers, strings, and lists and dicts of them.
    """

    _effect = Effect(Stage.COLOUR)
    name: str
    params: dict[str, Json]

    def __init__(self, name: str, **params: JsonLike) -> None:
        if not isinstance(name, str) or "op" in params:
            raise LoaderError(
                "Custom takes the name of a plugin's function as a string, then its parameters, "
                'of which none may be called "op".'
            )
        object.__setattr__(self, "name", name)
        self._set("params", params, must.data)

    def _arguments(self) -> dict[str, object]:
        return {"name": self.name, **self.params}


@dataclasses.dataclass(frozen=True)
class Python(Op):
    """Run a callable in the workers as it is written, even if there is an op for it.

    Args:
        function: Anything that `transform` takes, but an op.
        moves_pixels: False promises that every pixel stays in its place, so labels still fit.
    """

    function: Callable[..., object]
    moves_pixels: bool = True

    def __post_init__(self) -> None:
        self._set("moves_pixels", self.moves_pixels, must.flag)
        if isinstance(self.function, Op) or not callable(self.function):
            raise LoaderError(
                f"Python takes a function or a transform, not {printable(repr(self.function), 80)}."
            )

    def __call__(self, *arguments: object, **keywords: object) -> object:
        """So that it can stand in torchvision's containers."""
        return self.function(*arguments, **keywords)


@unexported
class PythonStep(Op):
    """A callable's place in a chain. The callables travel apart, in the order of `walk`.

    `is_stock` says that it is one of torchvision's or timm's own, which swap no landmarks.
    """

    _effect = Effect(Stage.PYTHON)
    name: str
    convention: Convention
    moves_pixels: bool
    is_stock: bool

    def __init__(
        self, name: str, convention: Convention, moves_pixels: bool, is_stock: bool
    ) -> None:
        self._set("name", name, printable, 80)
        self._set("convention", convention, must.one_of, *get_args(Convention))
        self._set("moves_pixels", moves_pixels, must.flag)
        self._set("is_stock", is_stock, must.flag)

    def calling(self, function: object) -> "PythonStep":
        vars(self)["function"] = function
        return self


@unexported
class HandOver(Op):
    """The native start's end. The steps after it get the image in this form."""

    _effect = Effect(Stage.PYTHON)
    form: Form
    as_floats: bool

    def __init__(self, form: Form, as_floats: bool) -> None:
        self._set("form", form, must.one_of, *get_args(Form))
        self._set("as_floats", as_floats, must.flag)


def _two_chains(value: object) -> tuple[tuple[Op, ...], ...]:
    chains = tuple(value) if isinstance(value, list | tuple) else ()
    if len(chains) != 2 or not all(
        isinstance(chain, tuple) and all(isinstance(item, Op) for item in chain) for chain in chains
    ):
        raise ValueError("must be two lists of ops")
    return chains


@unexported
class TakeBack(Op):
    """The user's transforms after the last Python step: as ops, and as they were written.

    The ops run for an image that is 8-bit RGB or, if they `take_floats`, a tensor of floats.
    """

    _effect = Effect(Stage.PYTHON)
    ways: tuple[tuple[Op, ...], ...]
    take_floats: bool
    _branch_argument = "ways"

    def __init__(self, ways: Sequence[tuple[Op, ...]], take_floats: bool) -> None:
        self._set("ways", ways, _two_chains)
        self._set("take_floats", take_floats, must.flag)

    def _branches(self) -> Sequence[Sequence[Op]]:
        return self.ways


def python_steps(chain: Sequence[Op]) -> list[PythonStep]:
    return [item for item, _ in walk(chain) if isinstance(item, PythonStep)]
