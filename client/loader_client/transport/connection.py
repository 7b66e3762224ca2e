"""Keep a link to each of a source's servers: wait on them, and replace those that are lost."""

import io
import time
from pathlib import Path

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Open, Opened, has_more
from loader_client.protocol.notices import Notices
from loader_client.transport.agreement import Agreement
from loader_client.transport.link import Allocate, Link, Lost, Unreachable
from loader_client.transport.link_set import LinkSet
from loader_client.transport.roster import Roster
from loader_client.transport.servers import Servers
from loader_client.transport.silence import PING_SECONDS, TICK, Silence, is_lost_after

_GRACE = 1.0
_MOST_ENDS = 5
CLOSED = "This ZmqDataset is closed. Make a new one."


class Connection:
    """Owns the links, and a descriptor that keeps the version of the store that they serve.

    `request` opens each link's stream. `fingerprint` is that of the data, if the dataset has met a
    server before. Another thread may set `is_closing` to end a wait.
    """

    def __init__(
        self,
        servers: Servers,
        request: Open,
        timeout: float,
        key_folder: Path | None,
        allocate: Allocate | None,
        notices: Notices,
        fingerprint: str | None = None,
    ) -> None:
        self._servers, self.request, self._timeout = servers, request, timeout
        self._notices, self._agreement = notices, Agreement(fingerprint, notices)
        self.roster, self._silence = Roster(notices), Silence()
        self.is_closing, self._has_begun = False, fingerprint is not None
        self.reconnects = self._unreachable = 0
        self._store: io.FileIO | None = None
        self._link_set = LinkSet(key_folder, allocate, notices)
        self.links = self._link_set.links

    def open(self, request: Open) -> Opened:
        """Wait for a stream on one server, and then for the others. Returns its greeting."""
        self.reset()
        self.request = request
        self._agreement.forget_probe()
        self._tend_links(0)
        while not any(link.greeting for link in self.links):
            self.wait(TICK)
        greeting = next(link.greeting for link in self.links if link.greeting)
        # Until the servers have been compared, the quickest would decide what the data is.
        self._await_greetings(_GRACE if self._has_begun else max(self._timeout, _GRACE))
        self._has_begun = True
        return greeting

    def _await_greetings(self, seconds: float) -> None:
        """Wait until each present link has been greeted or was lost, for so long at most."""
        awaited, deadline = set(self.links), time.monotonic() + seconds
        while time.monotonic() < deadline and any(
            link in awaited and link.greeting is None for link in self.links
        ):
            self.wait(TICK)

    def reset(self) -> None:
        """Drop every link, and give each server a new chance."""
        self._link_set.clear()
        self.roster.try_all_again()
        self._silence = Silence()

    def wait(self, seconds: float) -> None:
        """Take in what has arrived, or arrives within `seconds`."""
        if self.is_closing:
            raise LoaderError(CLOSED)
        events = self._link_set.poll(seconds)
        for link in list(self.links) if events else ():
            try:
                self._attend(link, events)
            except Unreachable as path:
                self._cannot_reach(link, str(path))
            except Lost:
                self._note_end(link)
            except LoaderError as error:
                self._refuse(link, error)
        if elapsed := self._silence.tick():
            self._tend_links(elapsed)
            self._silence.seconds = self._silence.seconds + elapsed if seconds else 0.0
            if self._silence.seconds > self._timeout:
                reason = (
                    f"No sign of life for {self._timeout:g} s from the server at "
                    f"{printable(self._servers.name)}. {printable(self._servers.advice)}"
                )
                raise LoaderError("\n".join([reason, *self.roster.refusals()]))
        self._notices.give()

    def read_governed(self) -> None:
        """Take in what local servers have sent, without a wait, a warning or a new link."""
        for link in self.links:
            if link.is_governed and has_more(link.dealer.socket):
                link.read()

    def _attend(self, link: Link, events: dict[object, int]) -> None:
        if link.dealer.socket in events:
            was_open = link.greeting is not None
            link.read()
            if link.greeting is not None and not was_open:
                self._welcome(link, link.greeting)
            if link.record.refusal is None:
                self._silence.seconds = 0.0
        elif link.lifeline is not None and link.lifeline.fileno() in events:
            raise Lost
        refusal = link.dealer.refusal() if link.dealer.monitor in events else None
        # From a server that once let us in, a hang-up is more likely a restart or a cut line.
        if refusal and (not link.record.was_admitted or link.dealer.is_turned_away):
            raise LoaderError(refusal)

    def _welcome(self, link: Link, greeting: Opened) -> None:
        self._link_set.watch_lifeline(link)
        self._agreement.check(link.address, greeting)
        self.roster.admit(link.address)
        self._unreachable = 0
        if link.store is not None:
            self._release_store()
            self._store, link.store = link.store, None

    def _tend_links(self, elapsed: float) -> None:
        wanted = self._servers.addresses()
        for link in list(self.links):
            if link.address not in wanted and link.quiet >= PING_SECONDS:
                self._note_loss(link)
                self._link_set.remove(link)
            elif is_lost_after(link, elapsed, self._timeout):
                self._lose(link)
        self._connect_missing()

    def _connect_missing(self) -> None:
        for address in self._servers.addresses():
            if all(link.address != address for link in self.links) and self.roster.is_due(address):
                self._link_set.add(address, self.request, self.roster[address])

    def _note_loss(self, link: Link) -> None:
        if link.greeting is not None and not link.may_be_forgotten:
            self.roster.lose(link.address)
        elif link.greeting is None and any(each.greeting for each in self.links):
            self.roster.miss(link.address)

    def _lose(self, link: Link) -> None:
        self._note_loss(link)
        self._link_set.remove(link)
        self.reconnects += link.greeting is not None
        self._servers.revive()
        self._connect_missing()

    def _note_end(self, link: Link) -> None:
        """Each new greeting is a sign of life, so no timeout would end a run of crashes."""
        link.record.ended += not link.may_be_forgotten
        if link.record.ended < _MOST_ENDS:
            self._lose(link)
            return
        self._note_loss(link)
        reason = (
            f"The server at {printable(link.address)} was lost {link.record.ended} times in a row "
            "before it answered a request. If it runs out of memory, use fewer --workers or "
            f"smaller batches. {printable(self._servers.advice)}"
        )
        self._refuse(link, LoaderError(reason))

    def _cannot_reach(self, link: Link, path: str) -> None:
        self._unreachable += 1
        if self._unreachable < 3:  # The server may just have been ending.
            self._lose(link)
            return
        reason = (
            f"The server at {printable(link.address)} answers, but its socket {printable(path)} "
            "cannot be reached. Between containers, share that folder too, or use tcp://. If it "
            "was deleted, start the server again."
        )
        self._refuse(link, LoaderError(reason))

    def _refuse(self, link: Link, error: LoaderError) -> None:
        """Go on without this server, unless the dataset is only being made, or none is left."""
        self._link_set.remove(link)
        self.roster.refuse(link.address, str(error))
        is_any_left = any(self.roster[each].refusal is None for each in self._servers.addresses())
        if not self._has_begun or not is_any_left:
            raise error
        if any(each.greeting for each in self.links):
            self.roster.tell_refusals()

    def _release_store(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def disown(self) -> None:
        """In a forked child: hold nothing that would keep the parent's stream or store alive."""
        for link in self.links:
            link.disown()
        self._servers.disown()
        self._release_store()

    def close(self) -> None:
        if not self._link_set.is_closed:
            # A server that sees us leave may delete the old versions that nobody holds.
            self._release_store()
            self._link_set.clear()
            self._servers.close()
            self._link_set.close()
