"""What every op shares: checked arguments, and the plain form that crosses a socket.

An op's fields have the types that it keeps, which the server reads. Its `__init__` has the looser
types that it takes, and stores each argument with `_set`.
"""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import (
    ClassVar,
    Concatenate,
    Literal,
    ParamSpec,
    TypeAlias,
    TypeVar,
    dataclass_transform,
    get_args,
)

from loader_client.ops._effects import Effect
from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable

BY_NAME: dict[str, type["Op"]] = {}
# Ops that only the conversion of a recipe makes. They cross the wire too.
UNEXPORTED: dict[str, type["Op"]] = {}
_T = TypeVar("_T", bound="Op")
_Given = TypeVar("_Given")
_P = ParamSpec("_P")
# How a library's transform departs from our op of its name.
Quirk: TypeAlias = Literal[
    "",
    "corner_masks",  # It resizes masks by torch's nearest, which is half a pixel off.
    "soft_edges",  # It blends the edge of a warped frame with the fill.
    "own_nearest",  # Its nearest is a default, which says nothing of other ops.
    "whole_hues",  # It turns hues by whole 255ths.
    "floats",  # It blends colours without cutting them to levels, or its fill was one of floats.
    "cut_grey",  # It cuts the grey levels that Pillow rounds.
    "unscaled",  # It is given floats that hold the file's own numbers.
    "to_tensor",  # Its floats are those of ToTensor, which scales only files of 8 bits.
]


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Op:
    """The type of every op, for annotations. New ops are plugins, not subclasses."""

    _effect: ClassVar[Effect] = Effect()
    # The name of the argument that holds other ops, if there is one.
    _branch_argument: ClassVar[str | None] = None
    # Only the conversion of a recipe sets it, with `with_quirk`.
    _quirk: ClassVar[Quirk] = ""

    def __init__(self) -> None:
        """An op without arguments needs no `__init__` of its own."""

    def _set(
        self,
        name: str,
        given: _Given,
        check: Callable[Concatenate[_Given, _P], object],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """Keep what `check` makes of an argument, or refuse the argument."""
        try:
            object.__setattr__(self, name, check(given, *args, **kwargs))
        except ValueError as error:
            raise LoaderError(
                f"{type(self).__name__}: {name} {error}, not {printable(repr(given), 80)}."
            ) from None

    def _set_optional(
        self,
        name: str,
        given: _Given | None,
        check: Callable[Concatenate[_Given, _P], object],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """As `_set`, for an argument that may be None."""
        if given is None:
            object.__setattr__(self, name, None)
        else:
            self._set(name, given, check, *args, **kwargs)

    def _arguments(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _branches(self) -> Sequence[Sequence["Op"]]:
        """The lists of ops that this one holds."""
        return ()


Transform: TypeAlias = Op | Callable[..., object] | Sequence["Transform"] | None


@dataclass_transform(frozen_default=True)
def op(cls: type[_T]) -> type[_T]:
    """Make a frozen dataclass that the wire can name, and whose misuse is a LoaderError."""
    cls = dataclasses.dataclass(frozen=True, init=False)(cls)
    initialise = cls.__init__
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def checked(self: _T, /, *args: object, **kwargs: object) -> None:
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            names = ", ".join(list(signature.parameters)[1:]) or "none"
            raise LoaderError(
                f"{cls.__name__}: {printable(error)}. Its arguments: {names}."
            ) from None
        initialise(self, *args, **kwargs)

    cls.__init__ = checked  # type: ignore[assignment, method-assign]
    if not cls.__name__.startswith("_"):
        BY_NAME[cls.__name__] = cls
    return cls


@dataclass_transform(frozen_default=True)
def unexported(cls: type[_T]) -> type[_T]:
    cls = op(cls)
    UNEXPORTED[cls.__name__] = BY_NAME.pop(cls.__name__)
    return cls


def with_quirk(item: _T, quirk: object) -> _T:
    if quirk not in get_args(Quirk):
        raise LoaderError(f"{name_of(item)} has no quirk {printable(repr(quirk), 60)}.")
    if quirk:
        vars(item)["_quirk"] = quirk
    return item


def name_of(item: Op) -> str:
    return type(item).__name__


def to_plain(chain: Sequence[Op]) -> list[dict[str, object]]:
    """Ops as lists and dicts: `[{"op": "Resize", "size": 256}]`."""
    return [_plain_op(item) for item in chain]


def _plain_op(item: Op) -> dict[str, object]:
    arguments = {name: _plain_argument(value) for name, value in item._arguments().items()}
    return {"op": name_of(item), **arguments} | ({"_quirk": item._quirk} if item._quirk else {})


def _plain_argument(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain_argument(item) for item in value]
    return _plain_op(value) if isinstance(value, Op) else value


def from_plain(items: object) -> tuple[Op, ...]:
    """The inverse of `to_plain` for a list of ops, with every check of the constructors."""
    chain = _read_chain(items, 1)
    check_limits(chain)
    return chain


def _read_chain(items: object, depth: int) -> tuple[Op, ...]:
    if not isinstance(items, list):
        raise LoaderError('Ops must be a list, such as [{"op": "Resize", "size": 256}].')
    _check_size(len(items), depth - 1)  # `Views` adds a level that does not count.
    return tuple(_read_op(item, depth) for item in items)


def _read_op(item: object, depth: int) -> Op:
    if not isinstance(item, dict) or not all(isinstance(key, str) for key in item):
        raise LoaderError(f'{printable(item, 80)} is no op. Write {{"op": "Resize", "size": 256}}.')
    arguments = dict(item)
    name = str(arguments.pop("op", None))
    if (kind := BY_NAME.get(name) or UNEXPORTED.get(name)) is None:
        near = difflib.get_close_matches(name[:80], BY_NAME, 1) or sorted(BY_NAME)
        raise LoaderError(f"There is no op {printable(name, 80)}. Use {', '.join(near)}.")
    key = kind._branch_argument
    if key and isinstance(arguments.get(key), list):
        depth += 1
        _check_size(len(arguments[key]), depth - 1)
        arguments[key] = [
            _read_chain(inner, depth) if isinstance(inner, list) else _read_op(inner, depth)
            for inner in arguments[key]
        ]
    quirk = arguments.pop("_quirk", "")
    return with_quirk(kind(**arguments), quirk)


def walk(chain: Sequence[Op], depth: int = 1) -> Iterator[tuple[Op, int]]:
    """Every op, nested ones too, in written order, with its depth."""
    for item in chain:
        yield item, depth
        for branch in item._branches():
            yield from walk(branch, depth + 1)


def check_limits(chain: Sequence[Op]) -> None:
    """Each view counts by itself."""
    has_views = len(chain) == 1 and chain[0]._branch_argument == "views"
    for view in chain[0]._branches() if has_views else [chain]:
        depths = [depth for _, depth in walk(view)]
        _check_size(len(depths), max(depths, default=0))


def _check_size(count: int, depth: int) -> None:
    if count > limits.OPS or depth > limits.OP_DEPTH:
        found = f"number {count}" if count > limits.OPS else f"are nested {depth} deep"
        raise LoaderError(
            f"The ops {found}, past the limit of {limits.OPS} ops nested {limits.OP_DEPTH} deep "
            "in each view. Python(Compose([...])) counts as one."
        )
