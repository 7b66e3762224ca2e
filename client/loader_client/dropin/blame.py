"""Find the call in the user's code that needed an image's pixels."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = _OURS, sysconfig.get_path("stdlib") + os.sep, os.path.dirname(torch.__file__) + os.sep
_TRANSFORM_METHODS = "forward", "__call__", "transform"
_BASE_CLASSES = "Compose", "Module", "Transform", "_RandomApplyTransform"


class Cause(NamedTuple):
    """`place` is the user's file and line, or "" if only libraries' code was running."""

    call: str
    place: str


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" + os.sep in file


def _frames() -> Iterator[FrameType]:
    """Yield the running frames from the innermost, as far as the start of our fetch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != "InterceptingFetcher.fetch":
        yield frame
        frame = frame.f_back


def cause_of(call: str = "") -> Cause:
    """Name the innermost transform, or else the library's function that the user called."""
    transform = ""
    for frame in _frames():
        code = frame.f_code
        if not _is_library(code.co_filename):
            return Cause(transform or call, f"{code.co_filename}:{frame.f_lineno}")
        owner, _, method = code.co_qualname.rpartition(".")
        if method in _TRANSFORM_METHODS and owner not in (*_BASE_CLASSES, "Image", ""):
            transform = transform or owner
        elif not code.co_filename.startswith(_OURS) and not method.startswith(("_", "<")):
            call = code.co_qualname
    return Cause(transform or call, "")
