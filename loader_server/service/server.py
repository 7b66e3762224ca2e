"""One server's life: take its name and addresses, serve, and leave nothing behind."""

import contextlib
import gc
import math
import resource
import signal
import time

from loader_client.protocol import shortages
from loader_server import machine, plugins
from loader_server.messages import say
from loader_server.service import metrics, registry
from loader_server.service.catalogue import Catalogue
from loader_server.service.dispatcher import Dispatcher
from loader_server.service.endpoints import Endpoints
from loader_server.service.options import ServeOptions
from loader_server.service.scheduler import Scheduler
from loader_server.workers import memfd

# A server that a dataset started waits so long for its next client, and for its first.
_LINGER_SECONDS, _FIRST_CLIENT_SECONDS = 3.0, 10.0
_SLOW_START = 6.0
_FILES_TO_START = 32


def serve(catalogue: Catalogue, options: ServeOptions, name: str, for_clients: bool) -> None:
    """Serve until a signal comes or, `for_clients`, until those have left."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        entry_file = stack.enter_context(registry.hold(name))
        if not memfd.can_share():
            say("This system has no memfd, so batches go through the socket, which is slower.")
        machine.wait_for_turns()
        pool = stack.enter_context(contextlib.closing(Scheduler(catalogue, options)))
        gc.disable()
        pool.start()  # Before there are threads, so that it can fork.
        gc.freeze()
        gc.enable()
        # ZeroMQ aborts the process if it cannot start its two threads.
        shortages.require(files=_FILES_TO_START, threads=2)
        endpoints = Endpoints(stack, name, options)
        dispatcher = Dispatcher(catalogue, endpoints, pool, for_clients)
        if options.metrics:
            stack.callback(metrics.serve(options.metrics, dispatcher.status))
        entry = registry.Serving(
            path=options.data.path,
            addresses=tuple(endpoints.addresses),
            address=registry.address_of(name),
            options=options,
            for_clients=for_clients,
            version=(catalogue.store.fingerprint, plugins.digest(catalogue.plugins)),
        )
        registry.publish(entry_file, entry)

        signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        began, opened, idle_until, explained = time.monotonic(), 0, math.inf, False
        for now in dispatcher.ticks():
            catalogue.store.renew()
            if pool.has_served and idle_until == math.inf:
                idle_until = max(began + _FIRST_CLIENT_SECONDS, now + _LINGER_SECONDS)
                with contextlib.suppress(OSError):
                    print(f"ready {endpoints.addresses[0]}", flush=True)
            if not pool.has_served and not explained and now > began + _SLOW_START:
                explained = True
                say("Still starting the workers.")
            if pool.has_served and (dispatcher.streams or dispatcher.opened > opened):
                idle_until, opened = now + _LINGER_SECONDS, dispatcher.opened
            if signals or for_clients and now > idle_until:
                return
