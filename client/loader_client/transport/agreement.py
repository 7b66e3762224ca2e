"""All of a dataset's servers must have the same data, and should render it alike."""

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Opened
from loader_client.protocol.notices import Notices


class Agreement:
    """Compares each greeting with the first. `fingerprint` is None until there was one."""

    def __init__(self, fingerprint: str | None, notices: Notices) -> None:
        self._fingerprint, self._notices = fingerprint, notices
        self._first_probe: tuple[str, str] | None = None

    def forget_probe(self) -> None:
        """Other ops render another probe."""
        self._first_probe = None

    def check(self, address: str, greeting: Opened) -> None:
        if self._fingerprint is None:
            self._fingerprint = greeting.fingerprint
        if greeting.fingerprint != self._fingerprint:
            raise LoaderError(
                f"The server at {printable(address)} has other data, plugins or mirror pairs than "
                f"this dataset began with: fingerprint {printable(greeting.fingerprint, 40)}, "
                f"not {printable(self._fingerprint, 40)}. Serve the same store with the same "
                "flags, or make a new dataset."
            )
        if not greeting.probe:
            return
        self._first_probe = self._first_probe or (address, greeting.probe)
        first_address, probe = self._first_probe
        if greeting.probe != probe:
            self._notices.add(
                f"Some servers render a probe differently from {printable(first_address)}. They "
                "have another CPU or library version, so a pixel may depend on the server by a "
                "grey level."
            )
