"""What a loader keeps from pass to pass: its lease on the image cache, and its counts."""

from typing import Any

from loader_client.dropin import drawing
from loader_client.dropin.fetch import Report
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.notices import Notices

COUNTS = "deferred", "drawn_early", "cached", "plain"
_MOST_CAUSES = 5


class Ledger:
    """`place` is the file and line that made the loader. A copy of a ledger starts afresh."""

    def __init__(self, place: str) -> None:
        self._place, self._total, self.notices = place, Report(), Notices()
        self._lease: Any = None
        self._lease_failure = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self._place,)

    def ticket(self, cache_bytes: int | None) -> Any:
        """Return the ticket to the image cache, or None if that cannot be used."""
        from loader_server.image_cache.lease import Lease

        try:
            self._lease = self._lease or Lease(cache_bytes)
        except (OSError, LoaderError) as error:
            self._lease_failure = (
                f"The image cache cannot be used ({printable(error)}), so each image is decoded "
                "each time. Set XDG_CACHE_HOME to a folder that you can write to."
            )
        return self._lease and self._lease.ticket

    def add(self, report: Report, uses_blocks: bool) -> None:
        total = self._total
        total.counts.update(report.counts)
        total.causes.update(report.causes)
        has_images = report.counts.total() > report.counts["plain"]
        total.failure = (
            total.failure or report.failure or (self._lease_failure if has_images else "")
        )
        if report.has_drawn:
            # Later workers inherit the kernels, and need not each load them in each epoch.
            drawing.load_kernels(uses_blocks)
        if total.failure:
            self.notices.add(total.failure)

    def stats(self) -> dict[str, int]:
        counts = {name: self._total.counts[name] for name in COUNTS}
        return counts | {"cache_bytes": self._lease.cache_bytes() if self._lease else 0}

    def describe(self) -> list[str]:
        stats = self.stats()
        lines = [
            "Images so far: {deferred:,} deferred, {drawn_early:,} drawn early, {cached:,} cached. "
            "Samples without one: {plain:,}.".format(**stats),
            f"The image cache takes {stats['cache_bytes'] / 1e6:,.0f} MB.",
        ]
        for (call, place), count in self._total.causes.most_common(_MOST_CAUSES):
            where = f"at {place}" if place else f"in the dataset of the loader at {self._place}"
            lines.append(f"Deferring ended for {count:,} by {call}, {where}.")
        return [*lines, self._total.failure] if self._total.failure else lines
