"""Warnings for the trainer, each given once."""

import warnings
from collections import deque

_MOST = 1000


class Notices:
    """A queue of warnings. Any thread may add one, and the trainer's own calls give them."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._waiting: deque[str] = deque()

    def add(self, text: str, topic: str = "") -> None:
        """Queue a warning, unless one with this text or on this `topic` came before."""
        if (topic or text) not in self._known and len(self._known) < _MOST:
            self._known.add(topic or text)
            self._waiting.append(text)

    def give(self) -> None:
        while self._waiting:
            # No line of the trainer is to blame, so none is shown.
            warnings.warn_explicit(self._waiting.popleft(), UserWarning, "loader_client", 0)
