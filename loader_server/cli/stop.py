"""`loader-server stop`: end one of the user's servers on this machine."""

import contextlib
import os
import signal
import socket
import time

from loader_client.protocol.errors import LoaderError, printable
from loader_server.cli.commands import StopOptions
from loader_server.messages import Failure, say
from loader_server.service import registry
from loader_server.service.entries import Building, Entry, OnRay, Serving

_PATIENCE = 30.0


def run(options: StopOptions) -> None:
    running = [entry for entry in registry.running() if entry.pid is not None]
    if not options.address and not running:
        say("No server of yours is running.")
        return
    named = [entry for entry in running if not options.address or _has(entry, options.address)]
    if len(named) == 1:
        _stop(named[0])
    elif named:
        raise LoaderError(f"Several servers run. Give one's address:{_listed(named)}")
    else:
        others = f" These run:{_listed(running)}" if running else ""
        raise LoaderError(
            f"No server of yours on this machine has {printable(options.address)}.{others}"
        )


def _addresses(entry: Entry) -> tuple[str, ...]:
    if isinstance(entry, OnRay):
        return (f"ray:{entry.ray}",)
    return entry.addresses or ("a server that builds its store",)


def _data(entry: Entry) -> str:
    if isinstance(entry, OnRay):
        return "on Ray"
    return entry.path if isinstance(entry, Building) else entry.options.data.path


def _has(entry: Entry, address: str) -> bool:
    kind, _, rest = address.partition("://")
    if kind == "ipc":
        address = f"ipc://{os.path.abspath(rest)}"
    host, _, port = rest.rpartition(":")
    here = "localhost", "[::1]", "*", socket.gethostname()
    if kind == "tcp" and (host.startswith("127.") or host in here):
        bound = {f"tcp://{own}:{port}" for own in ("127.0.0.1", "[::1]", "0.0.0.0", "[::]")}
        return not bound.union([address]).isdisjoint(_addresses(entry))
    return address in _addresses(entry)


def _listed(entries: list[Entry]) -> str:
    lines = (f"{_addresses(entry)[0]} (pid {entry.pid}, {_data(entry)})" for entry in entries)
    return "".join(f"\n  {printable(line, 1000)}" for line in lines)


def _stop(entry: Entry) -> None:
    assert entry.pid is not None
    name = f"{printable(_addresses(entry)[0])} (pid {entry.pid})"
    if entry.namespace not in (None, registry.pid_namespace()):
        raise LoaderError(f"{name} runs in another container. Stop it from there.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(entry.pid, signal.SIGTERM)
        os.kill(entry.pid, signal.SIGCONT)  # It may be suspended.
    deadline = time.monotonic() + _PATIENCE
    while entry in registry.running():
        if time.monotonic() > deadline:
            raise Failure(f"{name} has not ended in {_PATIENCE:g} s. Use kill -9 {entry.pid}.")
        time.sleep(0.02)
    may_return = isinstance(entry, Serving) and entry.for_clients
    restarts = " A dataset that still uses it starts it again." * may_return
    say(f"Stopped {name}.{restarts}")
