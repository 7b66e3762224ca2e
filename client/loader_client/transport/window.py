"""The window of requests in flight. It is the only back-pressure, and keeps the steps in order."""

import itertools
import time
from collections import deque
from collections.abc import Iterator

from loader_client.order.permutations import Step
from loader_client.protocol.errors import LoaderError
from loader_client.transport.connection import TICK, Connection
from loader_client.transport.link import Link, PendingBatch

# With several servers, we look this often for a request that is late.
_SHORT_WAIT = 0.002


class Fetcher:
    """The steps that are asked for ahead. `waited` is the trainer's whole wait, in seconds."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.waited = self._unreported = 0.0
        self._pending: deque[PendingBatch] = deque()
        self._steps: Iterator[Step] = iter(())
        self._followed: object = None
        self._seed = 0

    def expects(self, plan: object, epoch: int, start: int) -> bool:
        """Return whether the next step is this one. After a whole epoch, the next is on its way."""
        if plan is not self._followed:
            return False
        self._plan(1)
        step = self._pending[0].step if self._pending else None
        return step is not None and step.epoch == epoch and step.start == start

    def drop(self) -> None:
        """Forget what was asked for. Its slots return with the replies."""
        self._followed, self._steps = None, iter(())
        for pending in self._pending:
            pending.is_settled, pending.received, pending.upload = True, None, None
        self._pending.clear()

    def follow(self, plan: object, steps: Iterator[Step], seed: int) -> None:
        """Go on with these steps. `plan` stands for where they come from."""
        self.drop()
        self._followed, self._steps, self._seed = plan, steps, seed

    def ready(self) -> PendingBatch | None:
        """Return the next step's batch, if it has arrived."""
        return self._pending[0] if self._pending and self._pending[0].received else None

    def take(self) -> PendingBatch:
        """Wait for the batch of the step that is expected, and return it."""
        connection, head = self.connection, self._pending[0]
        connection.wait(0)
        if not head.is_settled:
            began = time.monotonic()
            while not head.is_settled:
                self.ask()
                several = len(connection.links) > 1
                if several:
                    self._ask_again()
                connection.wait(_SHORT_WAIT if several else TICK)
            waited = time.monotonic() - began
            self.waited, self._unreported = self.waited + waited, self._unreported + waited
        self._pending.popleft()
        if head.error is not None:
            raise LoaderError(head.error)
        return head

    def _plan(self, count: int) -> None:
        while len(self._pending) < count and (step := next(self._steps, None)):
            self._pending.append(PendingBatch(step, self._seed))

    def fit_windows(self, may_unpin: bool) -> None:
        """Drop the batches that lie past a lowered window, free their pages, and say so."""
        for link in self.connection.links:
            if link.slots.is_past_limit:
                place = 0
                for pending in self._pending:
                    is_here = pending.received and pending.received.slots is link.slots
                    place += bool(is_here or link in pending.links)
                    if is_here and place > link.window:
                        pending.received, pending.is_settled = None, False
                link.slots.trim(may_unpin)
            link.confirm_window()

    def ask(self) -> None:
        """Fill the window, each request going to the server that should answer it first."""
        self.fit_windows(may_unpin=True)
        links = self.connection.links
        window = sum(link.window for link in links)
        # With several servers, batches that came early wait here while a late one is asked again.
        depth = self.connection.request.prefetch or window * min(len(links), 2)
        self._plan(depth)
        for pending in itertools.islice(self._pending, depth):
            if not pending.is_settled and not pending.links:
                free = [link for link in links if link.has_room]
                if not free and pending is self._pending[0]:
                    # Later batches hold every slot within the limit, and wait for this one.
                    free = [link for link in links if not link.asks and link.slots.has_any]
                if not free:
                    return
                min(free, key=Link.wait_for_one_more).ask(pending, self._unreported)
                self._unreported = 0.0

    def _ask_again(self) -> None:
        """Give the oldest late requests to servers that would otherwise have nothing to do."""
        now = time.monotonic()
        for pending in self._pending:
            if pending.is_settled or not pending.links:
                continue
            idle = [
                link
                for link in self.connection.links
                if link.has_room and len(link.asks) <= link.workers and link not in pending.links
            ]
            best = min(idle, key=Link.wait_for_one_more, default=None)
            if best is not None and now - pending.asked_at > 2 * best.wait_for_one_more():
                best.ask(pending, 0.0)
