"""`loader-server stop`: end one of the user's servers on this machine."""

import contextlib
import os
import signal
import socket
import time
from argparse import Namespace

from loader_client.protocol.errors import LoaderError, printable
from loader_server import locks
from loader_server.messages import Failure, say
from loader_server.service import registry

_PATIENCE = 30.0


def run(flags: Namespace) -> None:
    running, address = registry.running(), flags.address
    if not address and not running:
        return say("No server of yours is running.")
    named = [entry for entry in running if not address or _spellings(address) & {*entry.addresses}]
    if len(named) != 1:
        listed = "".join(f"\n  {_name_of(entry)}" for entry in named or running)
        if named:
            raise LoaderError(f"Several servers run. Give one's address:{listed}")
        others = f" These run:{listed}" if running else ""
        raise LoaderError(f"No server of yours on this machine has {printable(address)}.{others}")
    entry, name = named[0], _name_of(named[0])
    if entry.namespace not in (None, locks.pid_namespace()):
        raise LoaderError(f"{name} runs in another container. Stop it from there.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(entry.pid, signal.SIGTERM)
        os.kill(entry.pid, signal.SIGCONT)  # It may be suspended.
    deadline = time.monotonic() + _PATIENCE
    while entry in registry.running():
        if time.monotonic() > deadline:
            raise Failure(f"{name} has not ended in {_PATIENCE:g} s. Use kill -9 {entry.pid}.")
        time.sleep(0.02)
    may_return = isinstance(entry, registry.Serving) and entry.for_clients
    say(f"Stopped {name}.{' A dataset that still uses it starts it again.' if may_return else ''}")


def _spellings(address: str) -> set[str]:
    """Return the addresses that a server may have bound, if it is reached at this one."""
    kind, _, rest = address.partition("://")
    host, _, port = rest.rpartition(":")
    is_here = host.startswith("127.") or host in ("localhost", "[::1]", "*", socket.gethostname())
    if kind == "tcp" and is_here:
        return {
            address,
            *(f"tcp://{ip}:{port}" for ip in ("127.0.0.1", "[::1]", "0.0.0.0", "[::]")),
        }
    return {f"ipc://{os.path.abspath(rest)}" if kind == "ipc" else address}


def _name_of(entry: registry.Entry) -> str:
    address = entry.addresses[0] if entry.addresses else "a server that builds its store"
    return printable(f"{address} (pid {entry.pid}, {entry.path})", 1000)
