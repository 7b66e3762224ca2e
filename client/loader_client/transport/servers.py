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

import msgspec

from loader_client import hugging_face
from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import is_url, public


class _Line(msgspec.Struct, frozen=True):
    """What a helper prints. An empty one is a sign of life.

    `restart` is the helper's own word for how to start the server again, if that is ours to do.
    Paths may hold surrogates, which only the standard library's JSON takes.
    """

    error: str | None = None
    address: str | None = None
    restart: object = None
    log: str | None = None
    notice: str | None = None
    addresses: list[str] | None = None


class _Helper:
    """It ends when its standard input closes, so it never outlives us."""

    def __init__(self, module: str, request: object) -> None:
        command = [sys.executable, "-P", "-m", "loader_server.processes", module]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                process_group=0,
            )
        except OSError as error:
            raise shortages.behind(error) or error from None
        self._unread = b""
        assert self._process.stdin is not None
        pipe = self._process.stdin.fileno()
        # If it has ended already, `lines` says why.
        with contextlib.suppress(BrokenPipeError), open(pipe, "w", closefd=False) as file:
            print(json.dumps(request), file=file)

    def lines(self, wait: float) -> list[_Line]:
        """What it prints within `wait` seconds."""
        assert self._process.stdout is not None
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        if not poll.poll(min(wait, 3600) * 1000):
            return []
        data = self._process.stdout.read(1 << 16)
        if not data:
            status = self._process.wait()
            raise shortages.of_status(status) or LoaderError(
                f"loader-server ended with status {status} and gave no reason. Was "
                "it killed? A build goes on from where it was when you try again."
            )
        *whole, self._unread = (self._unread + data).split(b"\n")
        lines = [msgspec.convert(json.loads(line), _Line) for line in whole]
        for line in lines:
            if line.error is not None:
                raise LoaderError(line.error)
        return lines

    def disown(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe is not None
            pipe.close()

    def close(self) -> None:
        self.disown()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Servers:
    """Fixed addresses. The other kinds of source change what is found, and how it is revived."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = list(dict.fromkeys(addresses))
        self.name = self.source = ", ".join(addresses)
        self.advice = "Is loader-server running there?"

    def addresses(self) -> list[str]:
        return self._addresses

    def revive(self) -> None:
        """A server does not answer. Start it again, if that is ours to do."""

    def disown(self) -> None:
        """Let go of a parent's helper, in a forked child or a copy."""

    def close(self) -> None:
        """End any helper. Using the source again starts another."""


class _Local(Servers):
    def __init__(self, path: str, flags: list[str], timeout: float) -> None:
        super().__init__([])
        self._timeout = timeout
        address, found = self._attach({"path": path, "flags": flags, "asked_at": time.time()})
        self._addresses, self._restart = [address], found.restart
        self.source = public(path)
        self.name = f"{address}, for {self.source}"
        self.advice = f"Its log is {found.log}." if self._restart else "Start it again by hand."
        if found.notice:
            warnings.warn(found.notice, stacklevel=4)

    def _attach(self, request: dict[str, object]) -> tuple[str, _Line]:
        """The server's address, and the line that gave it."""
        helper = _Helper("loader_server.cli.attach", request)
        try:
            # Python's own start is not the server's silence.
            while lines := helper.lines(max(self._timeout, 10)):
                for line in lines:
                    if line.address is not None:
                        return line.address, line
            raise LoaderError(f"loader-server gave no sign of life for {self._timeout:g} s.")
        finally:
            helper.close()

    def revive(self) -> None:
        if self._restart:
            address, _ = self._attach({"restart": self._restart})
            self._addresses = [address]


class _Replicas(Servers):
    def __init__(self, name: str) -> None:
        super().__init__([])
        self.name = self.source = name
        self._helper: _Helper | None = None
        self.advice = "Start it with loader-server --ray, and set RAY_ADDRESS if Ray is elsewhere."

    def addresses(self) -> list[str]:
        self._helper = self._helper or _Helper("loader_server.cli.follow", self.name)
        try:
            for line in self._helper.lines(0):
                if line.addresses is not None:
                    self._addresses = line.addresses
        except LoaderError:
            self.close()
            if not self._addresses:
                raise
        return self._addresses

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_helper": None}

    def disown(self) -> None:
        if self._helper is not None:
            self._helper.disown()
        self._helper = None

    def close(self) -> None:
        if self._helper is not None:
            self._helper.close()
        self._helper = None


def _refuse_bare_address(source: str) -> None:
    if os.path.exists(source) and Path(source).is_socket():
        address = f"ipc://{source}"
    elif re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):\d{1,5}", source) and not os.path.exists(source):
        address = f"tcp://{source}"
    else:
        return
    raise LoaderError(
        f"{printable(source)} looks like a server's address. Write it as {printable(address)}."
    )


def find(source: object, flags: list[str], timeout: float) -> Servers:
    if hugging_face.is_theirs(source):
        with hugging_face.offered(source, flags) as url:
            return _Local(url, flags, timeout)
    is_address = isinstance(source, str) and source.startswith(("ipc://", "tcp://", "ray:"))
    for each in source if isinstance(source, list | tuple) else [source] * (not is_address):
        _refuse_bare_address(str(each))
    if isinstance(source, str | os.PathLike) and not is_address:
        path = source if isinstance(source, str) and is_url(source) else os.path.abspath(source)
        return _Local(path, flags, timeout)
    if flags:
        raise LoaderError("server_args needs a path as the source. A running server has its flags.")
    if isinstance(source, str) and source.startswith("ray:"):
        return _Replicas(source)
    addresses = [source] if is_address else source
    if (
        isinstance(addresses, list | tuple)
        and addresses
        and all(str(each).startswith(("ipc://", "tcp://")) for each in addresses)
    ):
        return Servers(addresses)
    raise LoaderError(
        f"source must be a path, a URL, an ipc:// or tcp:// address, a list of addresses or "
        f"'ray:NAME', not {printable(repr(source), 200)}. Name shards with a glob or a range. To "
        'join label files, pass the first as the source and server_args=["--list", OTHER].'
    )
