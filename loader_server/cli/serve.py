"""`loader-server`: build if need be, then serve."""

import contextlib

from loader_server import plugins
from loader_server.cli.build import store_of
from loader_server.cli.listening import check_listening
from loader_server.service import registry, server
from loader_server.service.catalogue import Catalogue
from loader_server.service.launch import ForClients
from loader_server.service.options import ServeOptions


def run(options: ServeOptions, for_clients: ForClients | None = None) -> None:
    check_listening(options)
    if options.ray:
        from loader_server.cli import on_ray

        return on_ray.run(options.ray, options)
    data, found = options.data, plugins.find_all(options.plugins)
    with registry.building(data.path, options.binds) if data.source else contextlib.nullcontext():
        store = store_of(data, fingerprint=for_clients.fingerprint if for_clients else None)
    try:
        catalogue = Catalogue(store, data.scheme_override, found)
        options = options.with_plugin_files(found)
        name = for_clients.name if for_clients else registry.name_for(options)
        version = store.fingerprint, plugins.digest(found)
        server.serve(catalogue, options, name, version, for_clients is not None)
    finally:
        store.close()
