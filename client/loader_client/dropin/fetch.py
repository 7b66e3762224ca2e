"""The state of the batch that this thread is fetching."""

import gc
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import torch

from loader_client.dropin import blame, drawing
from loader_client.dropin.ledger import Report

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
# So many stand-ins may outlive a fetch as the batch itself, with no garbage among them.
_FEW = 1


class StandIn(Protocol):
    def _settle(self) -> None:
        """Become the real object, in place."""


class Sighting:
    """One opened image. All that is made from it shares this, so that it is counted once."""

    cause: blame.Cause | None = None

    def note_early(self, call: str = "") -> None:
        if self.cause is None:
            self.cause = blame.cause_of(call)


class Fetch:
    """The hooks act only while their thread has one of these.

    Attributes:
        cache: An `ImageCache`, or None.
        allocate: Gives memory for one of the batch's tensors.
        encoded: The hashes of the images that this batch has encoded. Such bytes are most likely
            an augmentation, which is never seen again and would only crowd the cache.
        shortcuts: Whether `crops` may stand in for each transform that this batch has met.
    """

    def __init__(
        self, cache: Any, uses_blocks: bool, allocate: Allocate, on_first_image: Callable[[], None]
    ) -> None:
        self._on_first_image = on_first_image
        self.cache, self.uses_blocks, self.allocate = cache, uses_blocks, allocate
        self.report, self.images, self.plain = Report(), 0, 0
        self.encoded: set[bytes] = set()
        self.shortcuts: dict[object, bool] = {}
        self._sightings: list[Sighting] = []
        self._stand_ins: list[weakref.ref[StandIn]] = []

    def can_draw(self) -> bool:
        if not self.report.has_drawn:
            self.report.failure = drawing.load_kernels(self.uses_blocks)
            self.report.has_drawn = not self.report.failure
        return self.report.has_drawn

    def _count_image(self) -> None:
        self.images += 1
        if self.images == 1:
            self._on_first_image()

    def count_opened(self) -> Sighting:
        self._count_image()
        self._sightings.append(sighting := Sighting())
        return sighting

    def count_cached(self) -> None:
        self._count_image()
        self.report.counts["cached"] = self.report.counts.get("cached", 0) + 1

    def track(self, stand_in: StandIn) -> None:
        self._stand_ins.append(weakref.ref(stand_in))

    def unhooked(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        THREAD.fetch = None
        try:
            return function(*args, **kwargs)
        finally:
            THREAD.fetch = self

    def finish(self) -> None:
        """Count the images, and make real each stand-in that is alive, wherever it is kept."""
        self.report.counts["plain"] = self.plain
        if not self.images:
            return
        causes = self.report.causes = Counter(each.cause for each in self._sightings if each.cause)
        self.report.counts["drawn_early"] = causes.total()
        self.report.counts["deferred"] = len(self._sightings) - causes.total()
        alive = [reference for reference in self._stand_ins if reference() is not None]
        if len(alive) > _FEW:
            gc.collect(1)  # torchvision's v2 leaves its inputs in reference cycles.
        for reference in alive:
            if settle := getattr(reference(), "_settle", None):  # It may be real by now.
                settle()


class _Thread(threading.local):
    fetch: Fetch | None = None


THREAD = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(THREAD, "fetch", None))
