"""`loader-server`: build if need be, then serve."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from loader_client.protocol import keys, paths
from loader_server import plugins
from loader_server.cli.build import store_of
from loader_server.cli.flags import plugins_of
from loader_server.messages import say
from loader_server.service import endpoints, metrics, registry, server
from loader_server.service.catalogue import Catalogue
from loader_server.service.scheduler import Staffing


def identity(flags: argparse.Namespace, found: list[plugins.Plugin]) -> dict[str, Any]:
    """The flags as plain data that means the same in any working folder."""
    plain = vars(flags) | {"plugin": [plugin.file for plugin in found], "for_clients": None}
    return dict(json.loads(json.dumps(plain)))


def check_listening(flags: argparse.Namespace) -> None:
    for address in flags.bind or ():
        endpoints.check_address(address, bool(flags.keys or flags.insecure))
    if flags.keys:
        keys.read_pair(Path(flags.keys), "server")
        keys.read_admitted(Path(flags.keys))
    if flags.metrics:
        metrics.parse_address(flags.metrics)


def run(flags: argparse.Namespace) -> None:
    check_listening(flags)
    if flags.ray:
        from loader_server.cli.on_ray import run as run_on_ray

        return run_on_ray(flags)
    found = plugins_of(flags)
    with contextlib.ExitStack() as stack:
        if flags.list and not flags.for_clients:
            stack.enter_context(registry.building(flags.list[0], flags.bind or ()))
        store = store_of(flags)
    try:
        catalogue = Catalogue(store, None if flags.list else flags.landmark_scheme, found)
        if catalogue.mirror.note and flags.landmark_scheme and not flags.list:
            say(catalogue.mirror.note)
        plain = identity(flags, found)
        serving = server.Serving(
            name=flags.for_clients[0] if flags.for_clients else registry.name_for(plain),
            entry={
                "flags": plain,
                "by_hand": not flags.for_clients,
                "version": [store.fingerprint, plugins.digest(found)],
            },
            # Whoever starts a server by hand has chosen its cores.
            staffing=Staffing(flags.workers, flags.hang_timeout, bool(flags.for_clients)),
            binds=tuple(flags.bind or ()),
            keys=flags.keys and Path(flags.keys),
            metrics=flags.metrics,
            for_clients=bool(flags.for_clients),
        )
        server.serve(catalogue, serving)
    finally:
        store.close()
        paths.sweep(store.folder)
