"""`--metrics`: the server's status, for Prometheus."""

from collections.abc import Callable, Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import Status
from loader_server.messages import lacking_extra


def serve(address: str, status: Callable[[], Status]) -> Callable[[], None]:
    """Start answering in a thread, and return the function that stops it."""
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
