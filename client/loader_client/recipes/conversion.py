"""What the converters of each library share. None imports its library: transforms keep their
arguments as attributes.
"""

import dataclasses
import re
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from loader_client.ops import Normalize, Op
from loader_client.ops._python import Form

# A transform, or an attribute of one. Their types differ between a library's versions.
Theirs: TypeAlias = Any
# The first and the last version whose transforms we have read.
_KNOWN = {"torchvision": ((0, 18), (0, 29)), "timm": ((1, 0), (1, 0))}
_OVERRIDES = frozenset(("forward", "transform", "get_params", "make_params"))


class NotNative(Exception):
    """Its text says why a transform runs in Python."""


@dataclasses.dataclass
class Conversion:
    """One walk along a chain. `convert` is the walk itself, for transforms that hold others.

    The rest says what the image would be so far, as written. `white` is its greatest value.
    `is_surely_pil` says that the recipe goes on to convert the PIL image that it is given.
    """

    convert: Callable[[object, "Conversion"], tuple[Op, ...]]
    form: Form = "pil"
    floats: bool = False
    white: float = 255.0
    channels: int = 3
    normalized: Normalize | None = None
    is_surely_pil: bool = False
    box_format: str = "XYXY"


def library_of(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def require_known_version(library: str) -> None:
    version, (first, last) = str(sys.modules[library].__version__), _KNOWN[library]
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        raise NotNative(f"{library} {version} is not a version that we know")


def is_altered(item: object) -> bool:
    """Whether this object may do something other than its class does."""
    own = getattr(item, "__dict__", {})
    has_hooks = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(has_hooks or _OVERRIDES & own.keys())
