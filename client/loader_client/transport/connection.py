"""Keep a link to each of a source's servers, and a window of requests in flight on them.

Silence is counted in ticks of the trainer's calls, so a trainer that pauses blames no server.
"""

import io
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import zmq

from loader_client.order.permutations import Step
from loader_client.protocol import shortages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.messages import Error, Open, Opened
from loader_client.protocol.notices import Notices
from loader_client.transport.link import (
    PING_SECONDS,
    Allocate,
    Link,
    Lost,
    PendingBatch,
    ServerRecord,
)
from loader_client.transport.servers import Servers

CLOSED = "This ZmqDataset is closed. Make a new one."
TICK = 0.1
_GRACE, _RETRY_SECONDS = 1.0, 5.0
# A server may end so many streams in a row before it has answered a request.
_MOST_ENDS = 5
_READ = int(zmq.POLLIN)
# With several servers, we look this often for a request that is late.
_SHORT_WAIT = 0.002


class Connection:
    """The links, and a descriptor that keeps the version of the store that they serve.

    `request` opens each link's stream. `fingerprint` is that of the data, if the dataset has met a
    server before. Another thread may set `is_closing` to end a wait.
    """

    def __init__(
        self,
        servers: Servers,
        request: Open,
        notices: Notices,
        allocate: Allocate | None = None,
        fingerprint: str | None = None,
    ) -> None:
        self._servers, self.request, self._notices = servers, request, notices
        self._allocate, self._fingerprint = allocate, fingerprint
        self.is_closing, self._has_begun = False, fingerprint is not None
        self.links: list[Link] = []
        self.records: dict[str, ServerRecord] = defaultdict(ServerRecord)
        self.reconnects = 0
        self._silence = self._ticked = 0.0
        self._store: io.FileIO | None = None
        # The first server that rendered a probe under the present ops, and what it gave.
        self._first_probe: tuple[str, str] | None = None
        # ZeroMQ aborts the process if it cannot start its threads, or make their descriptors.
        shortages.require(files=16, threads=3)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()

    def open(self, request: Open) -> Opened:
        """Wait for a stream on one server, and then for the others. Return the first greeting."""
        self.reset()
        self.request, self._first_probe = request, None
        self._connect_missing()
        while not (greetings := [link.greeting for link in self.links if link.greeting]):
            self.wait(TICK)
        # Until the servers have been compared, the quickest would decide what the data is.
        patience = _GRACE if self._has_begun else max(self._servers.timeout, _GRACE)
        awaited, deadline = set(self.links), time.monotonic() + patience
        while time.monotonic() < deadline and not all(x.greeting for x in awaited & {*self.links}):
            self.wait(TICK)
        self._has_begun = True
        return greetings[0]

    def reset(self) -> None:
        """Drop every link, in whatever state an exception left it, and clear past refusals."""
        for link in self.links:
            link.close()
        self.links.clear()
        for record in self.records.values():
            record.refusal, record.retry_at, record.ended = None, 0.0, 0
        self._silence, self._ticked = 0.0, time.monotonic() - TICK

    def column(self, name: str, indices: bytes = b"") -> bytes | list[bytes] | None:
        """Ask the server that was heard last for a column, and another if that one is lost."""
        link: Link | None = None
        while link is None or link.answer is None:
            if link not in self.links:
                opened = (link for link in self.links if link.greeting)
                if link := min(opened, key=lambda link: link.quiet, default=None):
                    link.ask_column(name, indices)
            self.wait(TICK)
        if isinstance(link.answer, Error):
            raise LoaderError(printable_lines(link.answer.error))
        return link.answer.values

    def wait(self, seconds: float) -> None:
        """Take in what has arrived, or arrives within `seconds`."""
        if self.is_closing:
            raise LoaderError(CLOSED)
        if not self.links:
            time.sleep(seconds)
        sources = [(source, _READ) for link in self.links for source in link.sources]
        if events := dict(zmq.zmq_poll(sources, int(seconds * 1000))):
            for link in list(self.links):
                try:
                    self._attend(link, events)
                except Lost as lost:
                    self._note_end(link, *lost.args)
                except LoaderError as error:
                    self._refuse(link, error)
        if (now := time.monotonic()) - self._ticked >= TICK:
            elapsed, self._ticked = min(now - self._ticked, 2 * TICK), now
            self._tick(elapsed, is_waiting=seconds > 0)
        self._notices.give()

    def _attend(self, link: Link, events: dict) -> None:
        if link.dealer.socket in events:
            was_open = link.greeting is not None
            link.read()
            if link.greeting is not None and not was_open:
                self._welcome(link, link.greeting)
            if link.record.refusal is None:
                self._silence = 0.0
        elif link.lifeline is not None and link.lifeline.fileno() in events:
            raise Lost
        refusal = link.dealer.refusal() if link.dealer.monitor in events else None
        # From a server that once let us in, a hang-up is more likely a restart or a cut line.
        if refusal and (not link.record.was_admitted or link.dealer.is_turned_away):
            raise LoaderError(refusal)

    def _welcome(self, link: Link, greeting: Opened) -> None:
        """Admit a server if it has the same data as the first, and compare how they render it."""
        self._fingerprint = self._fingerprint or greeting.fingerprint
        if greeting.fingerprint != self._fingerprint:
            raise LoaderError(
                f"The server at {printable(link.address)} has other data, plugins or mirror pairs "
                f"than this dataset began with: fingerprint {printable(greeting.fingerprint, 40)}, "
                f"not {printable(self._fingerprint, 40)}. Serve the same store with the same "
                "flags, or make a new dataset."
            )
        if greeting.probe:
            address, probe = self._first_probe = self._first_probe or (link.address, greeting.probe)
            if greeting.probe != probe:
                self._notices.add(
                    f"Some servers render a probe differently from {printable(address)}. They have "
                    "another CPU or library version, so a pixel may depend on the server by a grey "
                    "level."
                )
        link.record.is_up, link.record.was_admitted, link.record.refusal = True, True, None
        self._warn_of_refusals()
        if link.store is not None:
            self._release_store()
            self._store, link.store = link.store, None

    def _tick(self, elapsed: float, is_waiting: bool) -> None:
        servers, wanted = self._servers, self._servers.addresses()
        for link in list(self.links):
            if link.address not in wanted and link.quiet >= PING_SECONDS:
                self._remove(link)
            elif link.is_lost_after(elapsed, servers.timeout):
                self._replace(link)
        self._connect_missing()
        self._silence = self._silence + elapsed if is_waiting else 0.0
        if self._silence > servers.timeout:
            reason = (
                f"No sign of life for {servers.timeout:g} s from the server at "
                f"{printable(servers.name)}. {printable(servers.advice)}"
            )
            raise LoaderError("\n".join([reason, *self._refusals()]))

    def _connect_missing(self) -> None:
        for address in self._servers.addresses():
            record, is_linked = self.records[address], any(x.address == address for x in self.links)
            if not is_linked and time.monotonic() >= record.retry_at:
                dealer = Dealer(self._context, address, self._servers.keys)
                self.links.append(Link(dealer, self._allocate, record, self._notices))
                self.links[-1].open(self.request)

    def _remove(self, link: Link) -> None:
        """Drop a link whose server has gone, and tell the user unless that was to be expected."""
        record, server = link.record, f"The server at {printable(link.address)}"
        if link.greeting is not None and not link.may_be_forgotten:
            record.is_up, record.lost = False, record.lost + 1
            self._notices.add(
                f"{server} was lost. Its batches are asked for again, and none changes. It is used "
                "again once it answers."
            )
        elif link.greeting is None and any(other.greeting for other in self.links):
            record.is_up = False
            if not record.lost and record.refusal is None:
                self._notices.add(f"{server} does not answer. Going on with the others meanwhile.")
        self.links.remove(link)
        link.close()

    def _replace(self, link: Link) -> None:
        self._remove(link)
        self.reconnects += link.greeting is not None
        self._servers.revive()
        self._connect_missing()

    def _note_end(self, link: Link, unreachable: str = "") -> None:
        """Count a stream's end, since no timeout would end a run of greetings and crashes."""
        link.record.ended += not link.may_be_forgotten
        if link.record.ended < _MOST_ENDS:
            return self._replace(link)
        self._remove(link)
        reason = (
            f"was lost {_MOST_ENDS} times in a row before it answered a request. If it runs out of "
            f"memory, use fewer --workers or smaller batches. {printable(self._servers.advice)}"
        )
        if unreachable:
            reason = (
                f"answers, but its socket {printable(unreachable)} cannot be reached. Between "
                "containers, share that folder too, or use tcp://. If it was deleted, start the "
                "server again."
            )
        self._refuse(link, LoaderError(f"The server at {printable(link.address)} {reason}"))

    def _refuse(self, link: Link, error: LoaderError) -> None:
        """Go on without this server, unless the dataset is only being made, or none is left."""
        link.close()
        self.links[:] = [other for other in self.links if other is not link]
        record = link.record
        record.refused += record.refusal is None
        record.is_up, record.refusal = False, str(error)
        record.retry_at = time.monotonic() + _RETRY_SECONDS
        is_none_left = all(self.records[address].refusal for address in self._servers.addresses())
        if not self._has_begun or is_none_left:
            raise error
        if any(other.greeting for other in self.links):  # Until then, the ops may be at fault.
            self._warn_of_refusals()

    def _refusals(self) -> list[str]:
        refused = ((address, record.refusal) for address, record in self.records.items())
        return [f"Not using {printable(address)}: {why}" for address, why in refused if why]

    def _warn_of_refusals(self) -> None:
        for refusal in self._refusals():
            self._notices.add(f"{refusal} Going on with the other servers.")

    def _release_store(self) -> None:
        if self._store is not None:
            self._store.close()

    def disown(self) -> None:
        """In a forked child, let go of all that would keep the parent's stream or store alive."""
        for link in self.links:
            link.disown()
        self._servers.close(is_ours=False)
        self._release_store()

    def close(self) -> None:
        if not self._context.closed:
            # A server that sees us leave may delete the old versions that nobody holds.
            self._release_store()
            self.reset()
            self._servers.close()
            self._context.destroy(linger=0)


class Fetcher:
    """The steps that are asked for ahead, in order. This window is the only back-pressure."""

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
