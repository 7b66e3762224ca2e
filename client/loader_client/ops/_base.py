"""What every op shares: checked arguments, and the plain form that crosses a socket."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, dataclass_transform

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable

BY_NAME: dict[str, type["Op"]] = {}
_T = TypeVar("_T", bound="Op")


class Op:
    """The type of every op, for annotations. New ops are plugins, not subclasses."""

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Refuse bad arguments, and bring the others into one form."""

    def _set(self, name: str, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        given = getattr(self, name)
        try:
            object.__setattr__(self, name, convert(given, *args, **kwargs))
        except ValueError as error:
            raise LoaderError(
                f"{type(self).__name__}: {name} {error}, not {printable(repr(given), 80)}."
            ) from None

    def _arguments(self) -> dict[str, Any]:
        return dict(vars(self))

    def _branches(self) -> Sequence[Sequence["Op"]]:
        """The lists of ops that this one holds."""
        return ()


@dataclass_transform(frozen_default=True)
def op(cls: type[_T]) -> type[_T]:
    """Make a frozen dataclass that the wire can name, and whose misuse is a LoaderError."""
    cls = dataclasses.dataclass(frozen=True)(cls)
    initialise = cls.__init__
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def checked(self: _T, /, *args: Any, **kwargs: Any) -> None:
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


def to_plain(value: Any) -> Any:
    """Ops as lists and dicts: `{"op": "Resize", "size": 256}`."""
    if isinstance(value, Op):
        arguments = {name: to_plain(item) for name, item in value._arguments().items()}
        return {"op": type(value).__name__, **arguments}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(items: Any) -> tuple[Op, ...]:
    """The inverse of `to_plain` for a list of ops, with every check of the constructors."""
    chain = _read_chain(items, 1)
    check_limits(chain)
    return chain


def _read_chain(items: Any, depth: int) -> tuple[Op, ...]:
    if not isinstance(items, list):
        raise LoaderError('Ops must be a list, such as [{"op": "Resize", "size": 256}].')
    _check_size(len(items), depth)
    return tuple(_read_op(item, depth) for item in items)


def _read_op(item: Any, depth: int) -> Op:
    if not isinstance(item, dict) or not all(isinstance(key, str) for key in item):
        raise LoaderError(f'{printable(item, 80)} is no op. Write {{"op": "Resize", "size": 256}}.')
    arguments = dict(item)
    name = str(arguments.pop("op", None))
    if name not in BY_NAME:
        near = difflib.get_close_matches(name[:80], BY_NAME, 1) or sorted(BY_NAME)
        raise LoaderError(f"There is no op {printable(name, 80)}. Use {', '.join(near)}.")
    key = {"Views": "views", "RandomApply": "transforms", "RandomChoice": "transforms"}.get(name)
    if key and isinstance(arguments.get(key), list):
        _check_size(len(arguments[key]), depth + 1)
        arguments[key] = [
            _read_chain(inner, depth + 1) if isinstance(inner, list) else _read_op(inner, depth + 1)
            for inner in arguments[key]
        ]
    return BY_NAME[name](**arguments)


def walk(chain: Sequence[Op], depth: int = 1) -> Iterator[tuple[Op, int]]:
    """Every op, nested ones too, in written order, with its depth."""
    for item in chain:
        yield item, depth
        for branch in item._branches():
            yield from walk(branch, depth + 1)


def check_limits(chain: Sequence[Op]) -> None:
    for count, (_, depth) in enumerate(walk(chain), 1):
        _check_size(count, depth)


def _check_size(count: int, depth: int) -> None:
    if count > limits.OPS or depth > limits.OP_DEPTH:
        raise LoaderError(
            f"The ops are past the limit of {limits.OPS} ops nested {limits.OP_DEPTH} deep."
        )
