"""Check a server's addresses and keys before its store is built."""

from pathlib import Path

from loader_server.service.options import ServeOptions


def check_listening(options: ServeOptions) -> None:
    if not (options.binds or options.keys or options.metrics):
        return
    # These load ZeroMQ, which a dataset's helper otherwise does without.
    from loader_client.protocol import keys
    from loader_server.service import endpoints, metrics

    for address in options.binds:
        endpoints.check_address(address, options.is_guarded)
    if options.keys:
        keys.read_pair(Path(options.keys), "server")
        keys.read_admitted(Path(options.keys))
    if options.metrics:
        metrics.parse_address(options.metrics)
