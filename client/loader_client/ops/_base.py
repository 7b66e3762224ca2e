"""What all ops share: arguments that are checked as they are given, and an effect on the sample."""

import dataclasses
import enum
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from loader_client.ops._arguments import Loose
from loader_client.protocol.errors import LoaderError, printable

# All classes of ops that may cross a socket, which those that hold code may not.
BY_NAME: dict[str, type["Op"]] = {}
_T = TypeVar("_T", bound="Op")
# How a library's transform departs from our op of its name.
Quirk: TypeAlias = Literal[
    "",
    "corner_masks",  # It resizes masks by torch's nearest, which is half a pixel off.
    "soft_edges",  # It blends the edge of a warped frame with the fill.
    "own_nearest",  # Its nearest is a default, which says nothing of other ops.
    "whole_hues",  # It turns hues by whole 255ths.
    "floats",  # It blends colours without cutting them to levels, or its fill was one of floats.
    "cut_grey",  # It cuts the grey levels that Pillow rounds.
    "unscaled",  # Its arguments count in the file's own numbers, which it is given.
]


class Stage(enum.Flag):
    """What an op changes. Floats and then labels come last, wherever their ops are written."""

    CHOICE = 0
    GEOMETRY = enum.auto()
    COLOUR = enum.auto()
    FLOATS = enum.auto()
    LABELS = enum.auto()
    PYTHON = enum.auto()


@dataclasses.dataclass(frozen=True)
class Effect:
    """What an op does to a sample, which decides where it may stand in a chain.

    Attributes:
        needs: The field that the data must have.
        is_once: It stands once in a chain, and applies to every sample.
        can_rotate: It may turn or shear the frame.
        is_mirror: It swaps left and right landmarks, and commutes with changes of colour.
        is_local: It would give quite other pixels at another resolution.
        is_mix: It blends a batch's samples, and their classes.
        warps: It keeps its own filter and fill, and never sees past a window.
        per_channel: Its arguments that may have a value for each channel.
    """

    stage: Stage = Stage.CHOICE
    needs: str = ""
    is_once: bool = False
    can_rotate: bool = False
    is_mirror: bool = False
    is_local: bool = False
    is_mix: bool = False
    warps: bool = False
    per_channel: tuple[str, ...] = ()


def argument(
    check: Callable[..., object], *bounds: object, default: object = dataclasses.MISSING
) -> Any:
    """Declare an argument that is kept as `check(value, *bounds)`, unless it is a default None."""
    return dataclasses.field(default=default, metadata={"check": (check, *bounds)})


@typing.dataclass_transform(frozen_default=True, field_specifiers=(argument,))
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Op:
    """The type of every op, for annotations. New ops are plugins, not subclasses."""

    effect: ClassVar[Effect] = Effect()
    # Only the conversion of a recipe sets it, with `with_quirk`.
    quirk: ClassVar[Quirk] = ""
    # The name of the argument that holds other ops, if there is one.
    branch_argument: ClassVar[str | None] = None

    def __init_subclass__(cls, effect: Effect | None = None) -> None:
        """Make a frozen dataclass that the wire can name, and whose misuse is a LoaderError."""
        cls.effect = effect or cls.effect
        initialise = dataclasses.dataclass(frozen=True)(cls).__init__
        for name, annotation in initialise.__annotations__.items():
            if typing.get_origin(annotation) is Loose:  # `help` shows the type that is taken.
                initialise.__annotations__[name] = typing.get_args(annotation)[0]
        signature = inspect.signature(initialise)

        @functools.wraps(initialise)
        def checked(self: Op, /, *args: object, **kwargs: object) -> None:
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError as error:
                names = ", ".join(list(signature.parameters)[1:]) or "none"
                raise LoaderError(
                    f"{cls.__name__}: {printable(error)}. Its arguments: {names}."
                ) from None
            initialise(self, *args, **kwargs)

        cls.__init__ = checked  # type: ignore[assignment, method-assign]
        if not cls.__name__.startswith("_") and cls.__name__ not in ("Python", "Unconverted"):
            BY_NAME.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata and not (field.default is None is getattr(self, field.name)):
                self._convert(field.name, *field.metadata["check"])
        self._validate()

    def _convert(self, name: str, check: Callable[..., object], *bounds: object) -> None:
        """Replace an argument by what `check` makes of it, or refuse it."""
        given = getattr(self, name)
        try:
            vars(self)[name] = check(given, *bounds)
        except ValueError as error:
            raise LoaderError(
                f"{name_of(self)}: {name} {error}, not {printable(repr(given), 80)}."
            ) from None

    def _validate(self) -> None:
        """Refuse arguments that do not fit together."""

    def _arguments(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def branches(self) -> Sequence[Sequence["Op"]]:
        """Return the chains that this op holds."""
        return getattr(self, self.branch_argument) if self.branch_argument else ()


Transform: TypeAlias = Op | Callable[..., object] | Sequence["Transform"] | None


def with_quirk(item: _T, quirk: object) -> _T:
    if quirk not in typing.get_args(Quirk):
        raise LoaderError(f"{name_of(item)} has no quirk {printable(repr(quirk), 60)}.")
    if quirk:
        vars(item)["quirk"] = quirk
    return item


def name_of(item: Op) -> str:
    return type(item).__name__
