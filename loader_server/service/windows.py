"""Share slots among local streams, so that n of them hold at most 2 x workers + 6 x n.

Each stream has a window of three requests, and three slots for batches in its trainer's hands.
A pool of two slots for each worker goes to the streams that keep their windows full. A slot that
is taken from one stream goes to another only when its client has said that it freed the pages.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from loader_client.protocol.limits import HELD_SLOTS

LEAST = 3
_REMEMBER_SECONDS = 0.5
# A client that does not answer for this long is suspended, and must not slow the others.
_ANSWER_SECONDS = 2.0


@dataclass(eq=False)
class Window:
    """`size` is what the client was told last, in the message numbered `grant`. Until it confirms
    that one, it may still hold slots for a window of `reserved`.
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
    def open(cls, most: int, slot_bytes: int) -> "Window":
        return cls(most, slot_bytes, min(LEAST, most), min(LEAST, most))

    @property
    def held_bytes(self) -> int:
        return (self.reserved + HELD_SLOTS) * self.slot_bytes

    @property
    def wanted(self) -> int:
        return min(2 * max(self.peak, self.earlier_peak), self.most)

    def note(self, requests: int) -> bool:
        """Count the requests at the server. True if the stream now wants more than it did."""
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

    def _resize(self, size: int, now: float) -> "Window":
        self.size, self.reserved = size, max(self.reserved, size)
        self.grant, self.granted_at = self.grant + 1, now
        return self


def _from_pool(size: int) -> int:
    return max(size - LEAST, 0)


def _fair_sizes(windows: Collection[Window], pool: int) -> dict[Window, int]:
    """What each wants, up to one level for all, which is as high as the pool allows."""
    wants = sorted(_from_pool(window.wanted) for window in windows)
    level = pool
    for served, want in enumerate(wants):
        level = pool // (len(wants) - served)
        if want > level:
            break
        pool -= want
    return {window: min(max(window.wanted, LEAST), LEAST + level) for window in windows}


def share(windows: Collection[Window], workers: int, room: int, now: float) -> Iterator[Window]:
    """Resize windows, and yield those that changed. `room` is the memory that is left, in bytes.

    A window is lowered only as far as others need it, since its client drops batches for that.
    """
    pool = 2 * workers
    fair = _fair_sizes(windows, pool)
    lacking = sum(_from_pool(max(window.size, fair[window])) for window in windows) - pool
    for window in sorted(windows, key=lambda each: fair[each] - each.size):
        if (taken := min(window.size - fair[window], lacking)) > 0:
            lacking -= taken
            yield window._resize(window.size - taken, now)

    for window in windows:
        answers = now - window.granted_at < _ANSWER_SECONDS
        pool -= _from_pool(window.reserved if answers else window.size)
    for window in windows:
        spare = max(min(pool, room // 2 // window.slot_bytes), 0)
        size = min(fair[window], window.reserved + spare, window.most)
        if size > window.size:
            added = max(size - window.reserved, 0)
            pool, room = pool - added, room - added * window.slot_bytes
            yield window._resize(size, now)
