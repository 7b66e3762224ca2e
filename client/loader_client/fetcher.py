"""The window of requests in flight. It is the only back-pressure, and keeps the steps in order."""

import time
from collections import deque
from collections.abc import Iterator

from loader_client.connection import Connection
from loader_client.errors import LoaderError
from loader_client.link import Link, Ticket
from loader_client.order import Step

_LONG_WAIT, _SHORT_WAIT = 0.1, 0.002


class Fetcher:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.waited = 0.0
        self._unreported = 0.0
        self._pending: deque[Ticket] = deque()
        self._steps: Iterator[Step] = iter(())
        self._seed = 0

    def expects(self, seed: int, epoch: int, start: int) -> bool:
        """Whether the next step is this one. After a whole epoch, the next is on its way."""
        if not self._pending:
            self._plan(1)
        head = self._pending[0] if self._pending else None
        return head is not None and (head.seed, head.step.epoch, head.step.start) == (
            seed,
            epoch,
            start,
        )

    def follow(self, steps: Iterator[Step], seed: int) -> None:
        """Drop what was asked for, whose slots return with the replies, and go on with these."""
        for ticket in self._pending:
            ticket.is_settled, ticket.parcel, ticket.upload = True, None, None
        self._pending.clear()
        self._steps, self._seed = steps, seed

    def ready(self) -> Ticket | None:
        """The next step's ticket, if its batch has arrived."""
        return self._pending[0] if self._pending and self._pending[0].parcel else None

    def take(self) -> Ticket | None:
        """The next step's ticket with its batch, or None if there are no more steps."""
        connection = self.connection
        try:
            self._plan(1)
            if not self._pending:
                return None
            head = self._pending[0]
            connection.wait(0)
            if not head.is_settled:
                began = time.monotonic()
                while not head.is_settled:
                    if not head.links or len(connection.links) > 1:
                        self.ask()
                    several = len(connection.links) > 1
                    if several:
                        self._ask_again()
                    connection.wait(_SHORT_WAIT if several else _LONG_WAIT)
                waited = time.monotonic() - began
                self.waited, self._unreported = self.waited + waited, self._unreported + waited
            self._pending.popleft()
        except BaseException:
            # Ctrl-C can strike anywhere, and a notebook goes on afterwards.
            self.follow(iter(()), self._seed)
            connection.reset()
            raise
        if head.error is not None:
            raise LoaderError(head.error)
        return head

    def _plan(self, count: int) -> None:
        while len(self._pending) < count and (step := next(self._steps, None)):
            self._pending.append(Ticket(step, self._seed))

    def ask(self) -> None:
        """Fill the window, each request going to the server that should answer it first."""
        links = self.connection.links
        window = sum(link.window for link in links)
        # With several servers, batches that came early wait here while a late one is asked again.
        self._plan(self.connection.spec["prefetch"] or window * min(len(links), 2))
        for ticket in self._pending:
            if not ticket.is_settled and not ticket.links:
                free = [link for link in links if link.has_room]
                if not free:
                    return
                min(free, key=Link.wait_for_one_more).ask(ticket, self._unreported)
                self._unreported = 0.0

    def _ask_again(self) -> None:
        """Give the oldest late requests to servers that would otherwise have nothing to do."""
        now = time.monotonic()
        for ticket in self._pending:
            if ticket.is_settled or not ticket.links:
                continue
            idle = [
                link
                for link in self.connection.links
                if link.has_room and len(link.asks) <= link.workers and link not in ticket.links
            ]
            best = min(idle, key=Link.wait_for_one_more, default=None)
            if best is not None and now - ticket.asked_at > 2 * best.wait_for_one_more():
                best.ask(ticket, 0.0)
