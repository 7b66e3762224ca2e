"""What `source` names: addresses, a path that a local server is started for, or Ray replicas.

The server's code is never imported here. It runs as a helper command that prints JSON lines.
"""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loader_client import hugging_face
from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import is_url, public

_COMMAND = (sys.executable, "-P", "-m", "loader_server.processes", "loader_server.cli.attach")
_SCHEMES = ("ipc://", "tcp://")


class _Helper:
    """A helper command. It ends when its standard input closes, so it never outlives us.

    Paths may hold surrogates, which only the standard library's JSON takes.
    """

    def __init__(self, request: dict[str, object]) -> None:
        try:
            self._process = subprocess.Popen(
                _COMMAND, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
            )
        except OSError as error:
            raise shortages.behind(error) or error from None
        assert self._process.stdin is not None and self._process.stdout is not None
        self._input, self._output = self._process.stdin, self._process.stdout
        self._unread, pipe = b"", self._input.fileno()
        # If it has ended already, `lines` says why.
        with contextlib.suppress(BrokenPipeError), open(pipe, "w", closefd=False) as file:
            print(json.dumps(request), file=file)

    def lines(self, wait: float) -> list[dict[str, Any]]:
        """Return what it prints within `wait` seconds. An empty line is a sign of life."""
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        if not poll.poll(min(wait, 3600) * 1000):
            return []
        if not (data := self._output.read(1 << 16)):
            raise shortages.of_status(status := self._process.wait()) or LoaderError(
                f"loader-server ended with status {status} and gave no reason. Was it killed? A "
                "build goes on from where it was when you try again."
            )
        *whole, self._unread = (self._unread + data).split(b"\n")
        for line in (lines := list(map(json.loads, whole))):
            if "error" in line:
                raise LoaderError(line["error"])
        return lines

    def close(self, wait: bool = True) -> None:
        self._input.close()
        self._output.close()
        if wait:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self._process.kill()
            self._process.wait()


class Servers:
    """Fixed addresses, and how to talk to them. The subclasses find theirs through a helper."""

    advice = "Is loader-server running there?"
    keys: Path | None = None
    _helper: _Helper | None = None

    def __init__(self, addresses: Sequence[str], timeout: float) -> None:
        self._addresses, self.timeout = list(dict.fromkeys(addresses)), timeout
        self.name = self.source = ", ".join(addresses)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_helper": None}

    def addresses(self) -> list[str]:
        return self._addresses

    def revive(self) -> None:
        """Start a server that does not answer again, if that is ours to do."""

    def close(self, is_ours: bool = True) -> None:
        """End any helper, or in a forked child let go of it. Using the source starts another."""
        if self._helper is not None:
            self._helper.close(wait=is_ours)
        self._helper = None


class _Local(Servers):
    def __init__(self, path: str, flags: list[str], timeout: float) -> None:
        super().__init__([], timeout)
        found = self._attach({"path": path, "flags": flags, "asked_at": time.time()})
        # Only the helper reads `restart`, which tells it how to start the server again.
        self._restart, self.source = found.get("restart"), public(path)
        self.name = f"{found['address']}, for {self.source}"
        self.advice = f"Its log is {found['log']}." if self._restart else "Start it again by hand."
        if found.get("notice"):
            warnings.warn(found["notice"], stacklevel=4)

    def _attach(self, request: dict[str, object]) -> dict[str, Any]:
        with contextlib.closing(_Helper(request)) as helper:
            # Python's own start is not the server's silence.
            while lines := helper.lines(max(self.timeout, 10)):
                for line in filter(None, lines):
                    self._addresses = [line["address"]]
                    return line
        raise LoaderError(f"loader-server gave no sign of life for {self.timeout:g} s.")

    def revive(self) -> None:
        if self._restart:
            self._attach({"restart": self._restart})


class _RayReplicas(Servers):
    advice = "Start it with loader-server --ray, and set RAY_ADDRESS if Ray is elsewhere."

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__([], timeout)
        self.name = self.source = name

    def addresses(self) -> list[str]:
        self._helper = self._helper or _Helper({"ray": self.name})
        try:
            for line in filter(None, self._helper.lines(0)):
                self._addresses = line["addresses"]
        except LoaderError:
            self.close()
            if not self._addresses:
                raise
        return self._addresses


def find(source: object, flags: list[str], timeout: float) -> Servers:
    if hugging_face.is_theirs(source):
        with hugging_face.offered(source, flags) as url:
            return _Local(url, flags, timeout)
    words = list(map(str, source if isinstance(source, list | tuple) else [source]))
    is_ray = isinstance(source, str) and source.startswith("ray:")
    if is_ray or words and all(word.startswith(_SCHEMES) for word in words):
        if flags:
            raise LoaderError("server_args needs a path as the source. A server has its own flags.")
        return _RayReplicas(words[0], timeout) if is_ray else Servers(words, timeout)
    for word in words:
        is_socket = os.path.exists(word) and Path(word).is_socket()
        is_port = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):\d{1,5}", word) and not os.path.exists(word)
        if is_socket or is_port:
            address = printable(f"{'ipc' if is_socket else 'tcp'}://{word}")
            raise LoaderError(f"{printable(word)} looks like an address. Write it as {address}.")
    if isinstance(source, str | os.PathLike):
        path = source if isinstance(source, str) and is_url(source) else os.path.abspath(source)
        return _Local(path, flags, timeout)
    raise LoaderError(
        f"source must be a path, a URL, an ipc:// or tcp:// address, a list of addresses or "
        f"'ray:NAME', not {printable(repr(source), 200)}. Name shards with a glob or a range. To "
        'join label files, pass the first as the source and server_args=["--list", OTHER].'
    )
