"""What a dataset runs when its source is a path: find or start the server for it.

It builds the store if that is missing or stale, so a build ends with the client that wanted it.
"""

import dataclasses
import os
import select
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server import plugins
from loader_server.cli import flags, helper
from loader_server.cli.build import store_of
from loader_server.cli.listening import check_listening
from loader_server.messages import say
from loader_server.service import logs, registry
from loader_server.service.entries import Serving
from loader_server.service.launch import RUNS_ALREADY, ForClients, Launch
from loader_server.service.options import ServeOptions
from loader_server.sources.shards import locate
from loader_server.storage import remote, secrets
from loader_server.store import folder as folders
from loader_server.store import publishing

_STARTS = 5
_EXPLAIN_SECONDS = 6.0


@dataclass(frozen=True)
class _Restart:
    """All that it takes to start the server. Plugins are looked for from `folder`."""

    options: ServeOptions
    for_clients: ForClients
    folder: str


@dataclass(frozen=True)
class _Request:
    """Either the dataset's path and `server_args`, or the `restart` that it was given earlier."""

    path: str = ""
    flags: tuple[str, ...] = ()
    asked_at: float | None = None
    restart: _Restart | None = None


@dataclass(frozen=True)
class _Found:
    """A server that was started by hand has no `restart` and no `log`."""

    address: str
    restart: _Restart | None = None
    log: str | None = None
    notice: str | None = None


def _is_store(path: str) -> bool:
    if scheme_of(path) in ("", "file"):
        return folders.is_store(Path(path.removeprefix("file://")))
    url = secrets.admit(path)
    if scheme_of(url) == DATASET or locate.is_pattern(url):
        return False
    # A web server shows a folder as a page, so there a file is told by its ending too.
    has_ending = "." in url.rpartition("/")[2] and not url.endswith(".store")
    return not (has_ending and remote.is_surely_file(url)) and publishing.is_store(url)


def _options_for(path: str, words: tuple[str, ...]) -> tuple[ServeOptions, Serving | None]:
    """The options to serve with, and the server that was started by hand with them, if any."""
    is_store = _is_store(path)
    options = flags.parse_serving(["--store" if is_store else "--list", path, *words])
    if options.ray:
        raise LoaderError('server_args takes no --ray. Start that by hand, and use "ray:NAME".')
    by_hand = [entry for entry in registry.serving() if not entry.for_clients]
    if words:
        wanted = options.with_plugin_files(plugins.find_all(options.plugins))
        return options, next((entry for entry in by_hand if entry.options == wanted), None)
    named = [
        entry
        for entry in by_hand
        if options.data.path == (entry.options.data.store if is_store else entry.options.data.path)
    ]
    if len(named) > 1:
        lines = "".join(f"\n  {entry.address} (pid {entry.pid})" for entry in named)
        raise LoaderError(f"Several servers run for {printable(path)}. Give one's address:{lines}")
    return (named[0].options, named[0]) if named else (options, None)


def _find(request: _Request) -> _Found:
    options, by_hand = _options_for(request.path, request.flags)
    check_listening(options)
    found = plugins.find_all(options.plugins)
    # The store stays open, and so its version locked, until the server has it.
    with store_of(options.data, request.asked_at) as store:
        version, notice = (store.fingerprint, plugins.digest(found)), None
        if by_hand and by_hand.version == version:
            return _Found(by_hand.address)
        if by_hand:
            options = dataclasses.replace(options, binds=(), metrics=None)
            notice = (
                f"The data or a plugin has changed since the server with pid {by_hand.pid} "
                "started, so a fresh one with the same flags serves this dataset."
            )
        # The same samples may lie among other skipped rows, which the server tells its clients of.
        told = store.description.notes, store.description.of_skipped, store.description.gap
        # Python steps need workers of the trainer's own environment.
        alike = options.with_plugin_files(found), version, told, sys.prefix
        name = registry.name_for(*alike)
        options = dataclasses.replace(options, data=options.data.once_built(str(store.folder)))
        restart = _Restart(options, ForClients(name, store.fingerprint), os.getcwd())
        return dataclasses.replace(_start(restart), notice=notice)


def _start(restart: _Restart) -> _Found:
    """Start the server unless it runs. Clients that come together take turns here."""
    name, folder = restart.for_clients.name, restart.folder
    address, log = registry.address_of(name), registry.file_of(name, "log")
    found = _Found(address, restart, str(log))
    with registry.hold(f"{name}-start", wait=True):
        for _ in range(_STARTS):
            if any(entry.address == address for entry in registry.serving()):
                return found
            output = logs.Log(log)
            with output.pipe as file:
                process = subprocess.Popen(
                    Launch(restart.options, restart.for_clients).command(),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=file,
                    cwd=folder if os.path.isdir(folder) else "/",
                    start_new_session=True,
                )
            assert process.stdout is not None
            if not select.select([process.stdout], [], [], _EXPLAIN_SECONDS)[0]:
                say("Still starting loader-server.")
            if process.stdout.readline().startswith(b"ready "):
                return found
            if (status := process.wait()) not in (-signal.SIGKILL, RUNS_ALREADY):
                break
        reason = output.last_words()
    raise LoaderError(
        printable_lines(reason) or f"The server ended as it started, with status {status}."
    )


def _attach(request: _Request, tell: helper.Tell) -> None:
    if request.restart is not None:
        tell(_start(request.restart))
        return
    try:
        tell(_find(request))
    except LoaderError as error:
        # The server's errors are written for its command line, and most advise a flag.
        raise LoaderError(
            f'{error}\nFlags go in ZmqDataset\'s server_args=["--flag", "value"].'
        ) from None


if __name__ == "__main__":
    helper.run(_Request, _attach)
