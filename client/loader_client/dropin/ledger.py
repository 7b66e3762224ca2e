"""What a loader keeps from pass to pass: its lease on the image cache, its slots and its counts."""

import functools
import os
import sys
import sysconfig
from collections import Counter, deque
from types import FrameType
from typing import Any, NamedTuple

import torch

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.notices import Notices

# A call that ended deferring, and the user's file and line, or "" if only libraries were running.
Cause = tuple[str, str]
_MOST_CAUSES = 5
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = _OURS, sysconfig.get_path("stdlib") + os.sep, os.path.dirname(torch.__file__) + os.sep
_TRANSFORM_METHODS = "forward", "__call__", "transform"
_NOT_TRANSFORMS = "Compose", "Module", "Transform", "_RandomApplyTransform", "Image", ""


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" + os.sep in file


def cause_of(call: str = "") -> Cause:
    """Name the innermost running transform, or else the library's function that the user called."""
    transform = ""
    frame: FrameType | None = sys._getframe()
    while frame and (code := frame.f_code).co_qualname != "InterceptingFetcher.fetch":
        if not _is_library(code.co_filename):
            return transform or call, f"{code.co_filename}:{frame.f_lineno}"
        owner, _, method = code.co_qualname.rpartition(".")
        if method in _TRANSFORM_METHODS and owner not in _NOT_TRANSFORMS:
            transform = transform or owner
        elif not code.co_filename.startswith(_OURS) and not method.startswith(("_", "<")):
            call = code.co_qualname
        frame = frame.f_back
    return transform or call, ""


class BatchReport(NamedTuple):
    deferred: int
    cached: int
    plain: int
    causes: list[Cause]  # One for each image that was drawn early.
    failure: str  # Why the cache or the kernels are out of use, or "".
    has_drawn: bool


class Ledger:
    """Adds up the reports of a loader that was made at `place`. A copy of it starts afresh."""

    def __init__(self, place: str) -> None:
        self._place, self.notices = place, Notices()
        self.idle_arenas: list[Any] = []  # Shared memory that waits for the loader's next pass.
        self.queued: deque[Any] = deque()  # An event for each batch that the GPU has yet to reach.
        self._counts = dict.fromkeys(("deferred", "drawn_early", "cached", "plain"), 0)
        self._causes: Counter[Cause] = Counter()
        self._leases: list[Any] = []
        self._failure = self._lease_failure = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self._place,)

    def ticket(self, cache_bytes: int | None) -> Any:
        """Return the ticket to the image cache, or None if that cannot be used."""
        from loader_server.image_cache.lease import CacheLease

        try:
            if not self._leases:  # Should two threads each add one, both use the first.
                self._leases.append(CacheLease(cache_bytes))
        except (OSError, LoaderError) as error:
            self._lease_failure = (
                f"The image cache cannot be used ({printable(error)}), so each image is decoded "
                "each time. Set XDG_CACHE_HOME to a folder that you can write to."
            )
        return self._leases[0].ticket if self._leases else None

    def add(self, report: BatchReport) -> None:
        """Count a batch that the trainer gets, and warn of the first failure."""
        deferred, cached, plain, causes, failure, _ = report
        self._counts["plain"] += plain
        if deferred or cached or causes:
            self._counts["deferred"] += deferred
            self._counts["drawn_early"] += len(causes)
            self._counts["cached"] += cached
            self._causes.update(causes)
            failure = failure or self._lease_failure
        if failure and not self._failure:
            self._failure = failure
            self.notices.add(failure)
        self.notices.give()

    def stats(self) -> dict[str, int]:
        return self._counts | {"cache_bytes": self._leases[0].cache_bytes() if self._leases else 0}

    def describe(self) -> list[str]:
        stats = self.stats()
        lines = [
            "Images so far: {deferred:,} deferred, {drawn_early:,} drawn early, {cached:,} cached. "
            "Samples without one: {plain:,}.".format(**stats),
            f"The image cache takes {stats['cache_bytes'] / 1e6:,.0f} MB.",
        ]
        for (call, place), count in self._causes.most_common(_MOST_CAUSES):
            where = f"at {place}" if place else f"in the dataset of the loader at {self._place}"
            lines.append(f"Deferring ended for {count:,} by {call}, {where}.")
        return [*lines, self._failure] if self._failure else lines
