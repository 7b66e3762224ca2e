"""`loader-server`: build if need be, serve, and leave nothing behind.

Run as a module, it takes a `Launch` as JSON.
"""

import contextlib
import functools
import gc
import math
import os
import resource
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Status
from loader_server import locks, machine, plain_json, plugins, processes
from loader_server.cli import main
from loader_server.cli.build import store_of
from loader_server.messages import lacking_extra, say
from loader_server.service import registry
from loader_server.service.catalogue import Catalogue
from loader_server.service.dispatcher import Dispatcher
from loader_server.service.endpoints import Endpoints
from loader_server.service.options import RUNS_ALREADY, Launch, ServeOptions
from loader_server.service.scheduler import Scheduler
from loader_server.workers import memfd

# A server that a dataset started waits so long for its next client, and for its first.
_LINGER_SECONDS, _FIRST_CLIENT_SECONDS = 3.0, 10.0
_FILES_TO_START = 32


def run(flags: Namespace) -> None:
    if flags.ray:
        from loader_server.service import replica

        get_store = functools.partial(store_of, flags.data, on_ray=True)
        return replica.serve(flags.ray, flags.replicas or 1, flags.serving, get_store)
    _serve(Launch(flags.serving, os.curdir))


def _serve(launch: Launch) -> None:
    data, found = launch.options.data, plugins.find_all(launch.options.plugins)
    with contextlib.ExitStack() as stack:
        if data.source:  # While it builds, `status` and `stop` must know of it.
            name, binds = registry.name_for("building", locks.own_name()), launch.options.binds
            file = stack.enter_context(registry.hold(name, wait=True))
            registry.publish(file, registry.Building(path=data.path, addresses=binds))
        store = store_of(data, fingerprint=launch.fingerprint)
    with store:
        catalogue = Catalogue(store, data.scheme_override, found)
        _listen(catalogue, launch.options.with_plugin_files(found), launch.name)


def _listen(catalogue: Catalogue, options: ServeOptions, name: str | None) -> None:
    """Serve until a signal comes. A server that a dataset has named also ends when it is idle."""
    for_clients, name = name is not None, name or registry.name_for(options)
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
            stack.callback(_serve_metrics(options.metrics, dispatcher.status))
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
        began, opened, idle_until = time.monotonic(), 0, math.inf
        for now in dispatcher.ticks():
            catalogue.store.renew()
            if pool.has_served and idle_until == math.inf:
                idle_until = max(began + _FIRST_CLIENT_SECONDS, now + _LINGER_SECONDS)
                with contextlib.suppress(OSError):
                    print(f"ready {endpoints.addresses[0]}", flush=True)
            if pool.has_served and (dispatcher.streams or dispatcher.opened > opened):
                idle_until, opened = now + _LINGER_SECONDS, dispatcher.opened
            if signals or for_clients and now > idle_until:
                return


def _serve_metrics(address: str, status: Callable[[], Status]) -> Callable[[], None]:
    """Start answering Prometheus in a thread, and return the function that stops it."""
    try:
        import prometheus_client
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    except ImportError:
        raise lacking_extra("--metrics", "metrics") from None

    class Collector:
        def collect(self) -> Iterator[Metric]:
            now = status()
            busy, restarts = sum(worker.busy for worker in now.workers), now.worker_restarts
            yield CounterMetricFamily("loader_samples", "Samples served", now.samples_served)
            yield CounterMetricFamily("loader_worker_restarts", "Workers replaced", restarts)
            yield GaugeMetricFamily("loader_workers", "Worker processes", len(now.workers))
            yield GaugeMetricFamily("loader_workers_busy", "Workers with a job", busy)
            yield GaugeMetricFamily("loader_clients", "Connected clients", len(now.clients))
            for key, text in (
                ("samples_per_second", "Samples a second"),
                ("trainer_wait_share", "Share of its time that the trainer waits for data"),
            ):
                family = GaugeMetricFamily(f"loader_client_{key}", text, labels=["id", "name"])
                for client in now.clients:
                    family.add_metric([str(client.id), client.name], getattr(client, key))
                yield family

    collectors = prometheus_client.CollectorRegistry()
    collectors.register(Collector())
    host, _, port = address.rpartition(":")
    try:
        server, _ = prometheus_client.start_http_server(int(port), host.strip("[]"), collectors)
    except OSError as error:
        raise LoaderError(f"--metrics {printable(address)} failed: {error.strerror}.") from None
    return server.server_close


def _serve_as_launched() -> int:
    launch = plain_json.loads(sys.argv[1], Launch)
    if launch.parent:
        processes.die_with(launch.parent)
    try:
        _serve(launch)
    except registry.Taken as error:
        say(f"loader-server: {error}")
        return RUNS_ALREADY
    return 0


if __name__ == "__main__":
    main.exit_after(_serve_as_launched)
