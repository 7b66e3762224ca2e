"""What the converters share. None imports its library, as transforms keep their arguments."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeAlias

from loader_client.ops import Normalize, Op
from loader_client.ops._nesting import Unconverted
from loader_client.ops.converted import Form
from loader_client.protocol.errors import LoaderError, printable

# A library's transform, or an attribute of one. Their types differ between the library's versions.
Theirs: TypeAlias = Any
_OVERRIDES = frozenset(("forward", "transform", "get_params", "make_params"))


class NotNative(Exception):
    """A transform must run in Python. The text says why."""


@dataclasses.dataclass
class ImageState:
    """What the image would be at one point of a recipe, if that ran as it is written.

    `white` is its greatest value. `is_surely_pil` says that the recipe goes on to convert the PIL
    image that it is given.
    """

    form: Form = "pil"
    floats: bool = False
    white: float = 255.0
    channels: int = 3
    normalized: Normalize | None = None
    is_surely_pil: bool = False
    box_format: str = "XYXY"


def library_of(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def is_altered(item: object) -> bool:
    """Return whether this object may do something other than its class does."""
    attributes = getattr(item, "__dict__", {})
    has_hooks = attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks")
    return bool(has_hooks or _OVERRIDES & attributes.keys())


def is_plain(item: object, library: str, *names: str) -> bool:
    """Return whether it is of one of these classes of the library, and as the library made it."""
    return library_of(item) == library and type(item).__name__ in names and not is_altered(item)


def flattened(item: Theirs) -> Iterator[Theirs]:
    """Yield the transforms within lists and `Compose`s, in the order that they run in."""
    item = item.transform if isinstance(item, Unconverted) else item
    is_compose = is_plain(item, "torchvision", "Compose")
    is_list = isinstance(item, list | tuple) and not callable(item)
    if is_compose or is_list or is_plain(item, "torch", "Sequential", "ModuleList"):
        for part in item.transforms if is_compose else item:
            yield from flattened(part)
    elif isinstance(item, type):
        raise LoaderError(f"{item.__name__} is a class. Write {item.__name__}(...) to make the op.")
    elif isinstance(item, Op) or callable(item):
        yield item
    elif item is not None:
        raise LoaderError(
            f"transform holds {printable(repr(item), 80)}, which is no op and cannot be called."
        )
