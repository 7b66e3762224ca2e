"""`loader-server --ray`: build with Ray's tasks, and serve from replicas that Ray places."""

import contextlib
import os
import re
import time
from pathlib import Path

from loader_client.protocol.errors import LoaderError
from loader_server import plugins
from loader_server.cli import main
from loader_server.cli.build import store_of
from loader_server.messages import Failure, say
from loader_server.service import cluster, registry
from loader_server.service.options import ServeOptions
from loader_server.service.replica import Keeper, Shipment
from loader_server.store.reader import Store

_PATIENCE = 60.0


def run(address: str, replicas: int, options: ServeOptions) -> None:
    if options.metrics or any(not bind.startswith("tcp://") for bind in options.binds):
        raise LoaderError("With --ray, leave out --metrics, and give --bind only tcp:// addresses.")
    data, scheme = options.data, options.data.scheme_override
    files = [(f"{found.module}.py", found.source) for found in plugins.find_all(options.plugins)]
    pairs = Path(scheme).read_bytes() if scheme and os.path.isabs(scheme) else None
    shipment = Shipment(options, files, pairs)
    with cluster.joined(address) as ray, contextlib.ExitStack() as stack:
        main.raise_on_signals()  # Ray has set its own.
        store = stack.enter_context(store_of(data, on_ray=True))
        name = _name_of(store.fingerprint, shipment)
        if any(actor.startswith(f"{name}/") for actor in ray.util.list_named_actors()):
            raise LoaderError(f"ray:{name} is being served already. Use it, or stop it first.")
        gcs = ray.get_runtime_context().gcs_address
        with contextlib.suppress(registry.Taken):
            file = stack.enter_context(registry.hold(registry.name_for("ray", name, gcs)))
            entry = registry.OnRay(
                path=data.path,
                addresses=(f"ray:{name}",),
                cluster=gcs,
                needs_token=address == "local",
            )
            registry.publish(file, entry)
        keepers = []
        for number in range(replicas):
            keepers.append(Keeper(f"{name}/{number}", store, data.workers or 1, shipment))
            keepers[-1].start()
            stack.callback(keepers[-1].join)
        for keeper in keepers:
            stack.callback(keeper.stopping.set)
        with contextlib.suppress(KeyboardInterrupt):  # That is how serving ends.
            _watch(name, store, keepers)


def _name_of(fingerprint: str, shipment: Shipment) -> str:
    """Return the name to serve under. Scripts hold it, so it depends only on what is served."""
    data = shipment.options.data
    files = [("--plugin", name, source) for name, source in shipment.plugins]
    if shipment.pairs is not None:
        files.append(("--landmark-scheme", "pairs.txt", shipment.pairs))
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(data.path).stem)
    return f"{stem}-{registry.name_for(fingerprint, str(files), data.options.landmark_scheme)[:8]}"


def _watch(name: str, store: Store, keepers: list[Keeper]) -> None:
    is_ready, reported = False, set[Keeper]()
    deadline = time.monotonic() + _PATIENCE
    while True:
        time.sleep(0.1)
        store.renew()
        failed = [keeper for keeper in keepers if keeper.error]
        if failed and (not is_ready or len(failed) == len(keepers)):
            raise Failure(f"A replica cannot serve: {failed[0].error}")
        for keeper in set(failed) - reported:
            reported.add(keeper)
            say(f"A replica has given up: {keeper.error}")
        serving, is_late = sum(keeper.is_serving for keeper in keepers), time.monotonic() > deadline
        if not is_ready and is_late:
            deadline += _PATIENCE
            say(f"{serving} of {len(keepers)} replicas serve. The others copy, or wait for CPUs.")
        if not is_ready and (serving == len(keepers) or serving and is_late):
            is_ready = True
            print(f"ready ray:{name}", flush=True)
