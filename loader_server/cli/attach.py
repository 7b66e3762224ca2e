"""What a dataset runs when its source is a path: find or start the server for it.

It builds the store if that is missing or stale, so a build ends with the client that wanted it.
"""

import argparse
import os
import select
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_server import plugins
from loader_server.cli import helper
from loader_server.cli.build import store_of
from loader_server.cli.flags import parse, plugins_of
from loader_server.cli.serve import check_listening, identity
from loader_server.messages import say
from loader_server.service import registry
from loader_server.store import folder as folders

_STARTS, _LOG_BYTES = 5, 1 << 20
_EXPLAIN_SECONDS = 6.0


def _flags_for(path: str, words: list[str]) -> tuple[argparse.Namespace, dict[str, Any] | None]:
    """The flags to serve with, and the server that was started by hand with them, if any."""
    is_store = folders.is_store(Path(path))
    flags = parse(["serve", "--store" if is_store else "--list", path, *words])
    if flags.ray:
        raise LoaderError('server_args takes no --ray. Start that by hand, and use "ray:NAME".')
    by_hand = [entry for entry in registry.running() if entry.get("by_hand")]
    if words:
        wanted = identity(flags, plugins_of(flags))
        return flags, next((entry for entry in by_hand if entry["flags"] == wanted), None)
    named = [
        entry
        for entry in by_hand
        if (
            entry["flags"]["store"] == flags.store
            if is_store
            else (entry["flags"]["list"] or [])[:1] == flags.list
        )
    ]
    if len(named) > 1:
        lines = "".join(f"\n  {entry['address']} (pid {entry['pid']})" for entry in named)
        raise LoaderError(f"Several servers run for {printable(path)}. Give one's address:{lines}")
    return (argparse.Namespace(**named[0]["flags"]), named[0]) if named else (flags, None)


def _attach(request: dict[str, Any], tell: helper.Tell) -> None:
    if "restart" in request:
        tell({"address": _start(**request["restart"])})
        return
    flags, by_hand = _flags_for(request["path"], request["flags"])
    check_listening(flags)
    found = plugins_of(flags)
    # The store stays open, and so its version locked, until the server has it.
    with store_of(flags, request["asked_at"]) as store:
        version = [store.fingerprint, plugins.digest(found)]
        notice = None
        if by_hand and by_hand["version"] == version:
            tell({"address": by_hand["address"], "restart": None, "log": None, "notice": None})
            return
        if by_hand:
            flags.bind = flags.metrics = None
            notice = (
                f"The data or a plugin has changed since the server with pid {by_hand['pid']} "
                "started, so a fresh one with the same flags serves this dataset."
            )
        name = registry.name_for(identity(flags, found), version)
        words = ["--store", str(store.folder), "--for-clients", name, store.fingerprint]
        restart = {"name": name, "words": words + serving_words(flags), "folder": os.getcwd()}
        address = _start(**restart)  # type: ignore[arg-type]
        log = str(registry.file_of(name, "log"))
        tell({"address": address, "restart": restart, "log": log, "notice": notice})


def serving_words(flags: argparse.Namespace) -> list[str]:
    """The flags that still matter once the store is built."""
    names = ["workers", "hang_timeout", "keys", "metrics", *["landmark_scheme"] * (not flags.list)]
    words = [
        f"--{name.replace('_', '-')}={getattr(flags, name)}"
        for name in names
        if getattr(flags, name)
    ]
    words += [f"--bind={address}" for address in flags.bind or ()]
    return words + [f"--plugin={name}" for name in flags.plugin] + ["--insecure"] * flags.insecure


def _start(name: str, words: list[str], folder: str) -> str:
    """Start the server of this name unless it runs. Clients that come together take turns here."""
    address, log = registry.address_of(name), registry.file_of(name, "log")
    holder = registry.hold(f"{name}-start", wait=True)
    assert holder is not None
    with holder:
        for _ in range(_STARTS):
            if any(entry.get("address") == address for entry in registry.running()):
                return address
            with log.open(
                "ab" if log.exists() and log.stat().st_size < _LOG_BYTES else "wb"
            ) as file:
                earlier = file.tell()
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "loader_server", *words],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=file,
                    cwd=folder if os.path.isdir(folder) else "/",
                    start_new_session=True,
                )
            assert process.stdout is not None
            if not select.select([process.stdout], [], [], _EXPLAIN_SECONDS)[0]:
                say("Starting loader-server. The very first start compiles it, in under a minute.")
            if process.stdout.readline().startswith(b"ready "):
                return address
            status = process.wait()
            reason = log.read_bytes()[earlier:][-4000:].decode(errors="replace").strip()
            if status != -signal.SIGKILL and "running already" not in reason:
                break
    raise LoaderError(
        printable_lines(reason.removeprefix("loader-server: "))
        or f"The server ended as it started, with status {status}."
    )


def _attach_for_python(request: dict[str, Any], tell: helper.Tell) -> None:
    try:
        _attach(request, tell)
    except LoaderError as error:
        if " --" not in str(error):
            raise
        raise LoaderError(
            f'{error}\nFlags go in ZmqDataset\'s server_args=["--flag", "value"].'
        ) from None


if __name__ == "__main__":
    helper.run(_attach_for_python)
