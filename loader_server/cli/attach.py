"""What a dataset runs to find or start the server of a path, or to follow Ray's replicas.

As a process of its own, it ends a build when its client goes, and keeps the trainer out of Ray. It
reads one line of JSON, and prints lines of JSON. The request may hold a URL's secrets, so it comes
on standard input, which no other user sees.
"""

import dataclasses
import gc
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable, printable_lines
from loader_client.protocol.urls import DATASET, scheme_of
from loader_server import plain_json, plugins, processes
from loader_server.cli import flags
from loader_server.cli.build import store_of
from loader_server.service import logs, registry
from loader_server.service.options import RUNS_ALREADY, Launch, ServeOptions
from loader_server.sources.shards import locate
from loader_server.storage import remote, secrets
from loader_server.store import folder as folders
from loader_server.store import publishing

_STARTS = 5
_HEARTBEAT_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class _AttachRequest:
    """A path with its `server_args`, the `restart` that came in an answer, or "ray:NAME"."""

    path: str = ""
    flags: tuple[str, ...] = ()
    asked_at: float | None = None
    restart: Launch | None = None
    ray: str = ""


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
            if process.stdout.readline().startswith(b"ready "):
                return found
            if (status := process.wait()) not in (-signal.SIGKILL, RUNS_ALREADY):
                break
        reason = printable_lines(log.last_words())
    raise shortages.of_status(status) or LoaderError(
        reason or f"The server ended as it started, with status {status}."
    )


def _answers(request: _AttachRequest) -> Iterator[object]:
    if request.ray:
        from loader_server.service import replica

        yield from ({"addresses": addresses} for addresses in replica.follow(request.ray))
    elif request.restart:
        yield _start(request.restart)
    else:
        try:
            yield _find(request)
        except LoaderError as error:
            # The server's errors are written for its command line, and most advise a flag.
            advice = 'Flags go in ZmqDataset\'s server_args=["--flag", "value"].'
            raise LoaderError(f"{error}\n{advice}") from None


def _main() -> None:
    """Answer the request, give signs of life, and end at once if the client has gone."""
    gc.freeze()
    gc.enable()
    if not (request := sys.stdin.readline()).endswith("\n"):
        os._exit(0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    out, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)

    def tell(line: object) -> None:
        with lock:
            try:
                print(plain_json.dumps(line), file=out, flush=True)
            except BrokenPipeError:
                os._exit(0)

    def watch() -> None:
        while not select.select([0], [], [], _HEARTBEAT_SECONDS)[0]:
            # A client that pauses reads nothing, and must not block us.
            if select.select([], [out], [], 0)[1]:
                tell({})
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    processes.allow_forks()
    try:
        for answer in _answers(plain_json.loads(request, _AttachRequest)):
            tell(answer)
    except Exception as error:
        if known := shortages.behind(error) or isinstance(error, LoaderError) and error:
            tell({"error": str(known)})
        elif isinstance(error, OSError):
            tell({"error": f"loader-server failed: {printable(error)}"})
        else:
            raise
    os._exit(0)


if __name__ == "__main__":
    _main()
