"""One server's life: take its name and addresses, serve, and leave nothing behind."""

import contextlib
import resource
import signal
import time
from pathlib import Path

import zmq

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_server import machine
from loader_server.messages import say
from loader_server.service import entries, metrics, registry
from loader_server.service.catalogue import Catalogue
from loader_server.service.dispatcher import Dispatcher
from loader_server.service.endpoints import Endpoints
from loader_server.service.options import ServeOptions
from loader_server.service.scheduler import Staffing
from loader_server.store.reader import Store
from loader_server.workers import memfd

# A server that a client started outlives its last client by this long.
_LINGER_SECONDS, _FIRST_CLIENT_SECONDS = 3.0, 10.0
_SLOW_START = 6.0
_FILES_TO_START = 32


class RunsAlready(LoaderError):
    """Another server has this one's name."""


def serve(
    catalogue: Catalogue,
    options: ServeOptions,
    name: str,
    version: tuple[str, str],
    for_clients: bool,
) -> None:
    """`options`, `version` and `for_clients` are as in the registry's entry."""
    own = registry.address_of(name)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        try:
            entry_file = stack.enter_context(registry.hold(name))
        except registry.Taken:
            raise RunsAlready(f"A server with these flags is running already, at {own}.") from None
        # ZeroMQ aborts the process if it cannot start its two threads.
        shortages.require(files=_FILES_TO_START, threads=2)
        if not memfd.can_share():
            say("This system has no memfd, so batches go through the socket, which is slower.")
        machine.wait_for_turns()
        context = zmq.Context()
        stack.callback(context.destroy, 0)
        endpoints = Endpoints(context, name, Path(options.keys) if options.keys else None)
        stack.callback(endpoints.close)
        for address in (*options.binds, own):
            endpoints.bind(address)
        # Whoever starts a server by hand has chosen its cores.
        staffing = Staffing(options.data.workers, options.hang_timeout, follows_clients=for_clients)
        dispatcher = Dispatcher(catalogue, endpoints, staffing, runs_steps=for_clients)
        stack.callback(dispatcher.close)
        if options.metrics:
            stack.callback(metrics.serve(options.metrics, dispatcher.status))
        entry = entries.Serving(
            options=options,
            for_clients=for_clients,
            version=version,
            address=own,
            addresses=tuple(endpoints.addresses),
        )
        registry.publish(entry_file, entry)
        lifetime = _Lifetime(dispatcher, catalogue.store, endpoints.addresses[0], for_clients)
        dispatcher.run(lifetime.goes_on)


class _Lifetime:
    def __init__(
        self, dispatcher: Dispatcher, store: Store, address: str, for_clients: bool
    ) -> None:
        self._dispatcher, self._address, self._for_clients = dispatcher, address, for_clients
        self._store = store
        self._is_ready = self._is_stopping = False
        self._opened = 0
        self._explain_at = time.monotonic() + _SLOW_START
        self._idle_until = time.monotonic() + _FIRST_CLIENT_SECONDS
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)

    def _stop(self, *_: object) -> None:
        self._is_stopping = True

    def goes_on(self) -> bool:
        now = time.monotonic()
        self._store.renew()
        if not self._is_ready and self._dispatcher.pool.is_ready:
            self._is_ready = True
            self._idle_until = max(self._idle_until, now + _LINGER_SECONDS)
            with contextlib.suppress(OSError):
                print(f"ready {self._address}", flush=True)
        elif not self._is_ready and now > self._explain_at:
            self._explain_at = float("inf")
            say("Still starting the workers.")
        if self._dispatcher.streams or self._dispatcher.opened > self._opened:
            self._idle_until, self._opened = now + _LINGER_SECONDS, self._dispatcher.opened
        is_idle = self._for_clients and self._is_ready and now > self._idle_until
        return not (self._is_stopping or is_idle)
