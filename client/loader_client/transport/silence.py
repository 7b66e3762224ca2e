"""How long the servers have said nothing, and when that is too long.

Silence is counted in ticks of the trainer's calls, so a trainer that pauses blames no server.
"""

import time

from loader_client.protocol.messages import Ping
from loader_client.transport.link import Link
from loader_client.transport.roster import PATIENCE

TICK, PING_SECONDS = 0.1, 0.4


class Silence:
    """`seconds` is how long the trainer has waited without a word from any server."""

    def __init__(self) -> None:
        self.seconds, self._ticked = 0.0, time.monotonic() - TICK

    def tick(self) -> float:
        """The seconds to count since the last tick, or 0 if the next is not due."""
        now = time.monotonic()
        if now - self._ticked < TICK:
            return 0.0
        elapsed, self._ticked = min(now - self._ticked, 2 * TICK), now
        return elapsed


def is_lost_after(link: Link, elapsed: float, timeout: float) -> bool:
    """Count a link's silence, and ping its server. A lifeline tells of a loss by itself."""
    link.quiet += elapsed
    if link.quiet > link.record.patience and link.lifeline is None:
        # A large batch on a slow line looks like this too, so each try waits longer.
        most = 2 * PATIENCE if link.greeting is None else max(timeout, PATIENCE)
        link.record.patience = min(2 * link.record.patience, most)
        return True
    if link.quiet - link.pinged > PING_SECONDS:
        link.pinged = link.quiet
        link.dealer.send(Ping())
    return False
