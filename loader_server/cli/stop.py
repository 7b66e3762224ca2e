"""`loader-server stop`: end one of the user's servers on this machine."""

import argparse
import contextlib
import os
import signal
import socket
import time
from typing import Any

from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure, say
from loader_server.service import endpoints, registry

_PATIENCE = 30.0
Entry = dict[str, Any]


def run(flags: argparse.Namespace) -> None:
    running = [entry for entry in registry.running() if "pid" in entry]
    if not flags.address and not running:
        say("No server of yours is running.")
        return
    named = [entry for entry in running if not flags.address or _has(entry, flags.address)]
    if len(named) == 1:
        _stop(named[0])
    elif named:
        raise LoaderError(f"Several servers run. Give one's address:{_listed(named)}")
    else:
        others = f" These run:{_listed(running)}" if running else ""
        raise LoaderError(
            f"No server of yours on this machine has {printable(flags.address)}.{others}"
        )


def _addresses(entry: Entry) -> list[str]:
    if "ray" in entry:
        return [f"ray:{entry['ray']}"]
    if "building" in entry:
        return entry["addresses"] or ["a server that builds its store"]
    return entry.get("addresses") or [*(entry["flags"]["bind"] or ()), entry["address"]]


def _has(entry: Entry, address: str) -> bool:
    kind, _, rest = address.partition("://")
    if kind == "ipc":
        address = f"ipc://{os.path.abspath(rest)}"
    host, _, port = rest.rpartition(":")
    if kind == "tcp" and (endpoints.is_loopback(host) or host in ("*", socket.gethostname())):
        bound = {f"tcp://{own}:{port}" for own in ("127.0.0.1", "[::1]", "0.0.0.0", "[::]")}
        return not bound.union([address]).isdisjoint(_addresses(entry))
    return address in _addresses(entry)


def _listed(entries: list[Entry]) -> str:
    lines = []
    for entry in entries:
        flags = entry.get("flags", {})
        data = (flags.get("list") or [flags.get("store") or entry.get("building", "on Ray")])[0]
        lines.append(printable(f"{_addresses(entry)[0]} (pid {entry['pid']}, {data})", 1000))
    return "".join(f"\n  {line}" for line in lines)


def _stop(entry: Entry) -> None:
    name = f"{printable(_addresses(entry)[0])} (pid {entry['pid']})"
    if entry.get("namespace") not in (None, registry.pid_namespace()):
        raise LoaderError(f"{name} runs in another container. Stop it from there.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(entry["pid"], signal.SIGTERM)
        os.kill(entry["pid"], signal.SIGCONT)  # It may be suspended.
    deadline = time.monotonic() + _PATIENCE
    while entry in registry.running():
        if time.monotonic() > deadline:
            raise Failure(f"{name} has not ended in {_PATIENCE:g} s. Use kill -9 {entry['pid']}.")
        time.sleep(0.02)
    restarts = " A dataset that still uses it starts it again." * (entry.get("by_hand") is False)
    say(f"Stopped {name}.{restarts}")
