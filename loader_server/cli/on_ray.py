"""`loader-server --ray`: build with Ray's tasks, and serve from replicas that Ray places."""

import argparse
import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any

from loader_client.protocol.errors import LoaderError
from loader_server.cli import interrupts
from loader_server.cli.build import store_of
from loader_server.cli.flags import plugins_of
from loader_server.messages import Failure, say
from loader_server.service import cluster, endpoints, registry

_PATIENCE = 60.0


def run(flags: argparse.Namespace) -> None:
    if flags.metrics or any(not each.startswith("tcp://") for each in flags.bind or ()):
        raise LoaderError("With --ray, leave out --metrics, and give --bind only tcp:// addresses.")
    files = [("--plugin", f"{each.module}.py", each.source) for each in plugins_of(flags)]
    words = [f"--hang-timeout={flags.hang_timeout}", *["--insecure"] * flags.insecure]
    words += [
        f"--{name}={getattr(flags, name)}" for name in ("workers", "keys") if getattr(flags, name)
    ]
    if (scheme := flags.landmark_scheme) and not flags.list:
        if os.path.isabs(scheme):
            files.append(("--landmark-scheme", "pairs.txt", Path(scheme).read_bytes()))
        else:
            words.append(f"--landmark-scheme={scheme}")

    with cluster.joined(flags.ray) as ray, contextlib.ExitStack() as stack:
        interrupts.raise_on_signals()  # Ray has set its own.
        for node in () if flags.bind else ray.nodes():
            address = f"tcp://{node['NodeManagerAddress']}:*"
            endpoints.check_address(address, bool(flags.keys or flags.insecure))
        store = stack.enter_context(store_of(flags, encoder=cluster.encode_on_ray))
        stem = re.sub(r"[^A-Za-z0-9]+", "-", Path((flags.list or [flags.store])[0]).stem)
        name = f"{stem}-{registry.name_for(store.fingerprint, str(files), scheme)[:8]}"
        if any(each.startswith(f"{name}/") for each in ray.util.list_named_actors()):
            raise LoaderError(f"ray:{name} is being served already. Use it, or stop it first.")
        gcs = ray.get_runtime_context().gcs_address
        if holder := registry.hold(registry.name_for("ray", name, gcs)):
            registry.publish(stack.enter_context(holder), {"ray": name, "cluster": gcs})
        keepers = []
        for number in range(flags.replicas or 1):
            start = words, files, flags.bind or []
            keepers.append(cluster.Keeper(f"{name}/{number}", store, flags.workers or 1, start))
            keepers[-1].start()
            stack.callback(keepers[-1].join)
        for keeper in keepers:
            stack.callback(keeper.stopping.set)
        with contextlib.suppress(KeyboardInterrupt):  # That is how serving ends.
            _watch(name, keepers)


def _watch(name: str, keepers: list[Any]) -> None:
    is_ready, told = False, set[Any]()
    deadline = time.monotonic() + _PATIENCE
    while True:
        time.sleep(0.1)
        failed = [keeper for keeper in keepers if keeper.error]
        if failed and (not is_ready or len(failed) == len(keepers)):
            raise Failure(f"A replica cannot serve: {failed[0].error}")
        for keeper in set(failed) - told:
            told.add(keeper)
            say(f"A replica has given up: {keeper.error}")
        serving, is_late = sum(keeper.is_serving for keeper in keepers), time.monotonic() > deadline
        if not is_ready and is_late:
            deadline += _PATIENCE
            say(f"{serving} of {len(keepers)} replicas serve. The others copy, or wait for CPUs.")
        if not is_ready and (serving == len(keepers) or serving and is_late):
            is_ready = True
            print(f"ready ray:{name}", flush=True)
