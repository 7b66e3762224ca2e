"""Warnings for the trainer, each given once."""

import warnings
from collections import deque

_MOST = 1000


class Notices:
    """Any thread may add one. They are given within the trainer's own calls."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._waiting: deque[str] = deque()

    def add(self, text: str, topic: str = "") -> None:
        """Of the texts on one `topic`, only the first is given."""
        if (topic or text) not in self._known and len(self._known) < _MOST:
            self._known.add(topic or text)
            self._waiting.append(text)

    def give(self) -> None:
        while self._waiting:
            # No line of the trainer is to blame, so none is shown.
            warnings.warn_explicit(self._waiting.popleft(), UserWarning, "loader_client", 0)
