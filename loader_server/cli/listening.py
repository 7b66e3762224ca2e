"""Check a server's addresses and keys before its store is built."""

from pathlib import Path

from loader_client.protocol.errors import LoaderError
from loader_server.service.options import ServeOptions


def check_listening(options: ServeOptions) -> None:
    if not (options.binds or options.keys or options.metrics or options.ray):
        return
    # These load ZeroMQ, which a dataset's helper otherwise does without.
    from loader_client.protocol import keys
    from loader_server.service import endpoints, metrics

    for address in options.binds:
        endpoints.check_address(address)
    uses_tcp = options.ray or any(address.startswith("tcp://") for address in options.binds)
    if uses_tcp and not (options.keys or options.insecure):
        raise LoaderError(
            f"{'--ray' if options.ray else '--bind'} serves over TCP, which lets all who reach the "
            "port read the data: on loopback, every user of the machine. Pass --keys DIR (from "
            "`loader-server keygen DIR`), or --insecure if you trust them all."
        )
    if options.keys:
        keys.read_pair(Path(options.keys), "server")
        keys.read_admitted(Path(options.keys))
    if options.metrics:
        metrics.parse_address(options.metrics)
