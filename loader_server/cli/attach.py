"""What a dataset runs when its source is a path: find or start the server for it.

It builds the store if that is missing or stale, so a build ends with the client that wanted it.
"""

import dataclasses
import os
import select
import signal
import sys
from pathlib import Path

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server import plugins
from loader_server.cli import flags, helper
from loader_server.cli.build import store_of
from loader_server.messages import say
from loader_server.service import logs, registry
from loader_server.service.launch import RUNS_ALREADY, Launch
from loader_server.service.options import ServeOptions
from loader_server.sources.shards import locate
from loader_server.storage import remote, secrets
from loader_server.store import folder as folders
from loader_server.store import publishing

_STARTS = 5
_EXPLAIN_SECONDS = 6.0


@dataclasses.dataclass(frozen=True)
class _AttachRequest:
    """Either the dataset's path and `server_args`, or the `restart` that it was given earlier."""

    path: str = ""
    flags: tuple[str, ...] = ()
    asked_at: float | None = None
    restart: Launch | None = None


def _is_store(path: str) -> bool:
    if scheme_of(path) in ("", "file"):
        return folders.is_store(Path(path.removeprefix("file://")))
    url = secrets.admit(path)
    if scheme_of(url) == DATASET or locate.is_pattern(url):
        return False
    # A web server shows a folder as a page, so there a file is told by its ending too.
    has_ending = "." in url.rpartition("/")[2] and not url.endswith(".store")
    return not (has_ending and remote.is_surely_file(url)) and publishing.is_store(url)


def _options_for(request: _AttachRequest) -> tuple[ServeOptions, registry.Serving | None]:
    """Return the options to serve with, and the server that was started by hand with them."""
    path, is_store = request.path, _is_store(request.path)
    _, parsed = flags.parse(["serve", "--store" if is_store else "--list", path, *request.flags])
    if parsed.ray:
        raise LoaderError('server_args takes no --ray. Start that by hand, and use "ray:NAME".')
    options: ServeOptions = parsed.serving
    by_hand = [entry for entry in registry.serving() if not entry.for_clients]
    if request.flags:
        wanted = options.with_plugin_files(plugins.find_all(options.plugins))
        return options, next((entry for entry in by_hand if entry.options == wanted), None)
    named = [
        entry
        for entry in by_hand
        if options.data.path == (entry.options.data.store if is_store else entry.path)
    ]
    if len(named) > 1:
        lines = "".join(f"\n  {entry.address} (pid {entry.pid})" for entry in named)
        raise LoaderError(f"Several servers run for {printable(path)}. Give one's address:{lines}")
    return (named[0].options, named[0]) if named else (options, None)


def _find(request: _AttachRequest) -> dict[str, object]:
    options, by_hand = _options_for(request)
    found = plugins.find_all(options.plugins)
    # The store stays open, and so its version locked, until the server has it.
    with store_of(options.data, request.asked_at) as store:
        version, notice = (store.fingerprint, plugins.digest(found)), None
        if by_hand and by_hand.version == version:
            return {"address": by_hand.address}
        if by_hand:
            options = dataclasses.replace(options, binds=(), metrics=None)
            notice = (
                f"The data or a plugin has changed since the server with pid {by_hand.pid} "
                "started, so a fresh one with the same flags serves this dataset."
            )
        # The same samples may lie among other skipped rows, which the server reports. And Python
        # steps need workers of the trainer's own environment.
        reported = store.description.notes, store.description.of_skipped, store.description.gap
        name = registry.name_for(options.with_plugin_files(found), version, reported, sys.prefix)
        options = dataclasses.replace(options, data=options.data.once_built(str(store.folder)))
        return _start(Launch(options, os.getcwd(), name, store.fingerprint)) | {"notice": notice}


def _start(launch: Launch) -> dict[str, object]:
    """Start the server unless it runs. Clients that come together take turns here."""
    assert launch.name is not None
    address, file = registry.address_of(launch.name), registry.file_of(launch.name, "log")
    found = {"address": address, "restart": launch, "log": str(file)}
    with registry.hold(f"{launch.name}-start", wait=True):
        for _ in range(_STARTS):
            if any(entry.address == address for entry in registry.serving()):
                return found
            process = launch.start(log := logs.Log(file))
            assert process.stdout is not None
            if not select.select([process.stdout], [], [], _EXPLAIN_SECONDS)[0]:
                say("Still starting loader-server.")
            if process.stdout.readline().startswith(b"ready "):
                return found
            if (status := process.wait()) not in (-signal.SIGKILL, RUNS_ALREADY):
                break
        reason = printable_lines(log.last_words())
    raise shortages.of_status(status) or LoaderError(
        reason or f"The server ended as it started, with status {status}."
    )


def _attach(request: _AttachRequest, tell: helper.Tell) -> None:
    if request.restart is not None:
        return tell(_start(request.restart))
    try:
        tell(_find(request))
    except LoaderError as error:
        # The server's errors are written for its command line, and most advise a flag.
        advice = 'Flags go in ZmqDataset\'s server_args=["--flag", "value"].'
        raise LoaderError(f"{error}\n{advice}") from None


if __name__ == "__main__":
    helper.run(_AttachRequest, _attach)
