"""The slots that batches lie in, and how local streams share them.

Each stream has its own ring of slots. The client owns them, and lends one to the server with each
request, until the reply. A ring is never given to a second stream.

n local streams hold at most 2 x workers + 6 x n slots. Each has a window of three requests, and
three slots for batches in its trainer's hands. A pool of two slots for each worker goes to the
streams that keep their windows full. A slot that is taken from one stream goes to another only
when its client has said that it freed the pages.
"""

import functools
import mmap
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError
from loader_server import machine
from loader_server.messages import megabytes
from loader_server.pages import round_up
from loader_server.workers import memfd

LEAST_WINDOW = 3
_FEWEST_SLOTS = 2
_REMEMBER_SECONDS = 0.5
# A client that does not answer for this long is suspended, and must not slow the others.
_ANSWER_SECONDS = 2.0


@functools.cache
def budget() -> int:
    """Return the bytes that all slots together may take."""
    return machine.usable_memory() // 2


class Ring:
    """A stream's slots. It takes at most half of the `room` left, so later ones find some too."""

    def __init__(self, wanted: int, batch_bytes: int, room: int) -> None:
        self.slot_bytes = round_up(max(batch_bytes, 1), mmap.PAGESIZE)
        self.slots = max(min(wanted, limits.SLOTS, room // 2 // self.slot_bytes), _FEWEST_SLOTS)
        self.size = self.slots * self.slot_bytes
        if self.size > room:
            raise LoaderError(
                f"Batches of {batch_bytes / 2**20:.0f} MiB would take the server past its limit: "
                f"half of the machine's memory, or of the job's, for all slots together "
                f"({megabytes(budget())}). Use smaller batches, or close other datasets."
            )
        self.file = open(memfd.anonymous_file(self.size), "rb", 0)  # noqa: SIM115


@dataclass(eq=False)
class RequestWindow:
    """How many requests a local stream may have in flight.

    `size` is what the client was told last, in the message numbered `grant`. Until it confirms
    that message, it may still hold slots for a window of `reserved`.
    """

    most: int
    slot_bytes: int
    size: int
    reserved: int
    grant: int = 0
    granted_at: float = 0.0
    # The most requests at the server at once, in this period and in the one before.
    peak: int = 0
    earlier_peak: int = 0
    period_began: float = 0.0

    @classmethod
    def open(cls, most: int, slot_bytes: int) -> "RequestWindow":
        return cls(most, slot_bytes, min(LEAST_WINDOW, most), min(LEAST_WINDOW, most))

    @property
    def wanted(self) -> int:
        return min(2 * max(self.peak, self.earlier_peak), self.most)

    def note(self, requests: int) -> bool:
        """Count the requests at the server. Return whether the stream now wants a larger window."""
        if requests <= self.peak:
            return False
        before, self.peak = self.wanted, requests
        return self.wanted > max(before, self.size)

    def age(self, requests: int, now: float) -> None:
        if now - self.period_began >= _REMEMBER_SECONDS:
            self.earlier_peak, self.peak, self.period_began = self.peak, requests, now

    def confirm(self, grant: int) -> None:
        if grant == self.grant:
            self.reserved = self.size

    def resize(self, size: int, now: float) -> "RequestWindow":
        self.size, self.reserved = size, max(self.reserved, size)
        self.grant, self.granted_at = self.grant + 1, now
        return self


def _from_pool(size: int) -> int:
    return max(size - LEAST_WINDOW, 0)


def share(
    windows: Collection[RequestWindow], workers: int, room: int, now: float
) -> Iterator[RequestWindow]:
    """Resize windows, and yield those that changed. `room` is the memory that is left, in bytes.

    A window is lowered only as far as others need it, since its client drops batches for that.
    """
    # Max-min fairness: each stream gets what it wants, up to the highest cap that the pool allows.
    pool = left = level = 2 * workers
    for served, want in enumerate(sorted(_from_pool(window.wanted) for window in windows)):
        if want > (level := left // (len(windows) - served)):
            break
        left -= want
    fair = {window: LEAST_WINDOW + min(_from_pool(window.wanted), level) for window in windows}

    lacking = sum(_from_pool(max(window.size, fair[window])) for window in windows) - pool
    for window in sorted(windows, key=lambda window: fair[window] - window.size):
        if (taken := min(window.size - fair[window], lacking)) > 0:
            lacking -= taken
            yield window.resize(window.size - taken, now)

    for window in windows:
        answers = now - window.granted_at < _ANSWER_SECONDS
        pool -= _from_pool(window.reserved if answers else window.size)
    for window in windows:
        spare = max(min(pool, room // 2 // window.slot_bytes), 0)
        size = min(fair[window], window.reserved + spare, window.most)
        if size > window.size:
            added = max(size - window.reserved, 0)
            pool, room = pool - added, room - added * window.slot_bytes
            yield window.resize(size, now)
