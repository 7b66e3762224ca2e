"""Classes for stand-ins, which pass for the classes that they stand in for."""

import functools
from collections.abc import Callable
from typing import Any


class _Disguised(type):
    """A class of this kind equals its real class, as torchvision looks up fills by `type(x)`."""

    _real_class: type

    def __eq__(cls, other: object) -> bool:
        return cls._real_class is getattr(other, "_real_class", other)

    def __hash__(cls) -> int:
        return hash(cls._real_class)

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls._real_class(*args, **kwargs)


def disguised(behaviour: type, real: type, **members: object) -> Any:
    """Return a subclass of `real`, under its name, in which `behaviour` goes first."""
    kind = type("Disguised", (_Disguised, type(real)), {})
    members |= {"_real_class": real, "__module__": real.__module__}
    return kind(real.__name__, (behaviour, real), members)


def while_disguised(method: Callable[..., Any]) -> Callable[..., Any]:
    """Python finds a method before it evaluates the arguments, which may make the object real."""

    @functools.wraps(method)
    def call(self: object, *args: object, **kwargs: object) -> object:
        if isinstance(type(self), _Disguised):
            return method(self, *args, **kwargs)
        return getattr(self, method.__name__)(*args, **kwargs)

    return call


# This sets an object's true class, even where `__class__` is a property.
set_class = vars(object)["__class__"].__set__
