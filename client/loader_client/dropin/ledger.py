"""What a loader keeps from pass to pass: its lease on the image cache, its slots and counts."""

import dataclasses
from collections import Counter, deque
from typing import Any

from loader_client.dropin import blame
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.notices import Notices

COUNTS = "deferred", "drawn_early", "cached", "plain"
_MOST_CAUSES = 5


@dataclasses.dataclass
class Report:
    """What happened in one batch.

    Attributes:
        counts: The counts of `DataLoader.stats`.
        causes: How many images each call has drawn early.
        failure: Why the cache or the kernels are out of use, or "".
    """

    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    causes: dict[blame.Cause, int] = dataclasses.field(default_factory=dict)
    failure: str = ""
    has_drawn: bool = False


class Ledger:
    """`place` is the file and line that made the loader. A copy of a ledger starts afresh.

    Attributes:
        idle_arenas: Shared memory that waits for the loader's next pass.
        queued: An event for each batch that the loader's GPU has yet to come to.
    """

    def __init__(self, place: str) -> None:
        self._place, self.notices = place, Notices()
        self.idle_arenas: list[Any] = []
        self.queued: deque[Any] = deque()
        self._counts = dict.fromkeys(COUNTS, 0)
        self._causes: Counter[blame.Cause] = Counter()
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

    def add(self, report: Report) -> None:
        for name, count in report.counts.items():
            self._counts[name] += count
        if report.causes:
            self._causes.update(report.causes)
        has_images = report.counts.keys() != {"plain"}
        failure = report.failure or (self._lease_failure if has_images else "")
        if failure and not self._failure:
            self._failure = failure
            self.notices.add(failure)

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
