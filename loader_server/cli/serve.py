"""`loader-server`: build if need be, then serve. Run as a module, it takes a `Launch` as JSON."""

import contextlib
import functools
import os
import sys
from argparse import Namespace

from loader_server import locks, plain_json, plugins, processes
from loader_server.cli import main
from loader_server.cli.build import store_of
from loader_server.messages import say
from loader_server.service import registry, server
from loader_server.service.catalogue import Catalogue
from loader_server.service.options import RUNS_ALREADY, Launch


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
            name = registry.name_for("building", locks.own_name())
            file = stack.enter_context(registry.hold(name, wait=True))
            registry.publish(file, registry.Building(data.path, launch.options.binds))
        store = store_of(data, fingerprint=launch.fingerprint)
    with store:
        catalogue = Catalogue(store, data.scheme_override, found)
        options = launch.options.with_plugin_files(found)
        name = launch.name or registry.name_for(options)
        server.serve(catalogue, options, name, for_clients=launch.name is not None)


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
