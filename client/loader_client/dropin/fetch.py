"""The batch that this thread is fetching, and the disguise that its stand-ins wear meanwhile."""

import functools
import gc
import inspect
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loader_client.dropin import drawing
from loader_client.dropin.ledger import BatchReport, Cause, cause_of

# A smaller value takes no reused memory, so that a trainer which collects labels holds no slot.
LARGE = 1 << 16
CPU = torch.device("cpu")
# This sets an object's true class, even where `__class__` is a property.
set_class = vars(object)["__class__"].__set__


class Sighting:
    """One opened image. All that is made from it shares this, so that it is counted once."""

    cause: Cause | None = None

    def note_early(self, call: str = "") -> None:
        self.cause = self.cause or cause_of(call)


class Fetch:
    """The state of one batch. The hooks act only while their thread has one of these.

    `cache` is an `ImageCache` or None, and `take` gives reused memory of some size, or None.
    """

    def __init__(
        self,
        cache: Any,
        uses_blocks: bool,
        take: Callable[[int], np.ndarray | None],
        on_first_image: Callable[[], None],
    ) -> None:
        self.cache, self.uses_blocks, self._take = cache, uses_blocks, take
        self.images, self.plain, self._on_first_image = 0, 0, on_first_image
        self._has_kernels, self._failure = False, ""
        # The hashes of the images that this batch has encoded. Such bytes are most likely an
        # augmentation, which is never seen again and would only crowd the cache.
        self.encoded: set[bytes] = set()
        # For each transform: the tensors that its shortcut draws into, or False if that is wrong.
        self.shortcuts: dict[object, Any] = {}
        self.stand_ins: list[weakref.ref[Any]] = []
        self._sightings: list[Sighting] = []

    def can_draw(self) -> bool:
        if not self._has_kernels:
            self._failure = drawing.load_kernels(self.uses_blocks)
            self._has_kernels = not self._failure
        return self._has_kernels

    def count_image(self, sighting: Sighting | None = None) -> None:
        """Count an image that Pillow has opened or, without a sighting, another reader has read."""
        self.images += 1
        if self.images == 1:
            self._on_first_image()
        if sighting:
            self._sightings.append(sighting)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return one of the batch's tensors, in reused memory if it is large and there is some."""
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE or THREAD.fetch is not self or (memory := self._take(size)) is None:
            return new_tensor(shape, dtype)
        # A view would show the bytes as its `_base`.
        return new_tensor((0,), dtype).set_(storage_of(memory)).resize_(shape)

    def unhooked(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        THREAD.fetch = None
        try:
            return function(*args, **kwargs)
        finally:
            THREAD.fetch = self

    def finish(self) -> None:
        """Make real each stand-in that is still alive, wherever it is kept."""
        alive = [reference for reference in self.stand_ins if reference() is not None]
        if len(alive) > 1:  # One is most likely the batch itself.
            gc.collect(1)  # torchvision's v2 leaves its inputs in reference cycles.
        for reference in alive:
            if realize := getattr(reference(), "_realize", None):  # It may be real by now.
                realize()

    def report(self) -> BatchReport:
        causes = [sighting.cause for sighting in self._sightings if sighting.cause]
        deferred, cached = len(self._sightings) - len(causes), self.images - len(self._sightings)
        failure = self._failure or getattr(self.cache, "failure", "")
        return BatchReport(deferred, cached, self.plain, causes, failure, self._has_kernels)


class _Thread(threading.local):
    fetch: Fetch | None = None


THREAD = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(THREAD, "fetch", None))


def new_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=CPU)


def storage_of(buffer: Any) -> torch.UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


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
    for name, method in inspect.getmembers(behaviour, inspect.isfunction):
        if method.__module__ == behaviour.__module__ and hasattr(real, name):
            members[name] = _while_disguised(method)
    kind = type("Disguised", (_Disguised, type(real)), {})
    members |= {"_real_class": real, "__module__": real.__module__}
    return kind(real.__name__, (behaviour, real), members)


def _while_disguised(method: Callable[..., Any]) -> Callable[..., Any]:
    """Guard a stand-in's method, as evaluating a call's arguments may make the object real."""

    @functools.wraps(method)
    def call(self: object, *args: object, **kwargs: object) -> object:
        if isinstance(type(self), _Disguised):
            return method(self, *args, **kwargs)
        return getattr(self, method.__name__)(*args, **kwargs)

    return call
