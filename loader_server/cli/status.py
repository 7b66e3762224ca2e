"""`loader-server status`: servers, who waits for whom, and what the caches take."""

import contextlib
import json
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import msgspec
import zmq

from loader_client.protocol import messages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable
from loader_server.image_cache import upkeep
from loader_server.messages import Failure, megabytes
from loader_server.service import registry
from loader_server.store import cache, versions

_PATIENCE = 3.0
_WHO_WAITS = {"trainer": "the trainer, for data", "loader": "the loader, for the trainer"}

# One object of what `--json` prints.
_Record = dict[str, Any]


def run(flags: Namespace) -> None:
    running = [] if flags.address else registry.running()
    serving = [entry.address for entry in running if isinstance(entry, registry.Serving)]
    building = [entry for entry in running if isinstance(entry, registry.Building)]
    servers = []
    for address in [flags.address] if flags.address else serving:
        try:
            answer = msgspec.to_builtins(msgspec.structs.asdict(ask(address, flags.keys)))
        except Failure as error:
            if flags.address:
                raise
            answer = {"error": str(error)}
        servers.append(answer | {"address": address})
    stores = [] if flags.address else _cached_stores()
    images = [] if flags.address else msgspec.to_builtins(upkeep.describe())
    if flags.json:
        builds = [{"pid": entry.pid, "list": entry.path} for entry in building]
        found = {"servers": servers, "building": builds, "stores": stores, "image_caches": images}
        return print(json.dumps(found, indent=2))
    for entry in building:
        print(printable(f"pid {entry.pid} builds the store of {entry.path}, to serve it", 1000))
    if not servers and not building:
        print("No server of yours is running.")
    for server in servers:
        _print_server(server)
    _print_caches(stores, images)


def ask(address: str, key_folder: Path | None = None) -> messages.Status:
    with (
        zmq.Context() as context,
        contextlib.closing(Dealer(context, address, key_folder)) as dealer,
    ):
        dealer.send(messages.AskStatus())
        deadline = time.monotonic() + _PATIENCE
        while not dealer.socket.poll(20):
            if dealer.monitor and dealer.monitor.poll(0) and (refusal := dealer.refusal()):
                raise LoaderError(refusal)
            if time.monotonic() > deadline:
                raise Failure(f"No answer from {printable(address)}. Is a server running there?")
        reply = messages.read_reply(dealer.socket.recv())
    if isinstance(reply, messages.Error):
        raise LoaderError(printable(reply.error))
    if not isinstance(reply, messages.Status):
        raise messages.Malformed("it is no status of a loader-server")
    return reply


def _cached_stores() -> list[_Record]:
    """Describe the cache's stores. `shared_bytes` lie in shards that an earlier one has too."""
    stores, counted = [], set[tuple[int, int]]()
    for folder in cache.stores():
        versions.sweep(folder)
        store = cache.Cached(folder)
        if files := {(file.st_dev, file.st_ino): file.st_size for file in store.sizes().values()}:
            record = {
                "path": str(folder),
                "list": store.lists[0] if store.lists else None,
                "samples": store.description.count if store.description else None,
                "bytes": sum(files.values()),
                "shared_bytes": sum(files[file] for file in files.keys() & counted),
                "superseded": store.superseded(),
                "source_gone": store.is_source_gone,
            }
            stores.append(record)
            counted |= files.keys()
    return stores


def _print_table(heading: str, titles: list[str], rows: list[list[object]]) -> None:
    if rows:
        cells = [titles, *([printable(cell, 1000) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print(heading, end="")
        for row in cells:
            print(" " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _print_server(server: _Record) -> None:
    if "error" in server:
        return print(server["error"])
    busy = sum(worker["busy"] for worker in server["workers"])
    line = (
        f"{server['address']}: pid {server['pid']}, {busy} of {len(server['workers'])} workers "
        f"busy, {server['worker_restarts']} replaced, {len(server['clients'])} clients"
    )
    print(printable(f"{line}, {server['store']}" if server["store"] else line, 1000))
    for other in server["addresses"]:
        if other != server["address"]:
            print(f"  also at {printable(other)}")
    rows = []
    for client in server["clients"]:
        rate, share = client["samples_per_second"], client["trainer_wait_share"]
        who = _WHO_WAITS.get(client["waiting"], client["waiting"])
        rows.append([client["name"], f"{rate:.0f}", f"{share:.0%}", who])
    _print_table("", ["Client", "Images/s", "Trainer's wait", "Who waits"], rows)


def _print_caches(stores: list[_Record], images: list[_Record]) -> None:
    rows = []
    for store in stores:
        samples = store["samples"] or "unfinished or old"
        source = f"{'(source gone) ' if store['source_gone'] else ''}{store['list'] or ''}"
        size = megabytes(store["bytes"])
        rows.append([store["path"], size, samples, store["superseded"], source])
    size = megabytes(sum(store["bytes"] - store["shared_bytes"] for store in stores))
    heading = (
        f"\nStores in the cache take {size}. `loader-server clean` deletes those that are of no "
        "use, and with --all every one that nobody reads.\n"
    )
    _print_table(heading, ["Store", "Size", "Samples", "Old versions in use", "List"], rows)
    rows = []
    for found in images:
        counts = ("unknown" if found[key] is None else found[key] for key in ("images", "loaders"))
        rows.append([found["path"], megabytes(found["bytes"]), *counts, found["owner"]])
    heading = (
        "\nDataLoaders keep decoded images here. `loader-server clean --all` deletes those that no "
        "running loader has used.\n"
    )
    _print_table(heading, ["Image cache", "Size", "Images", "Running loaders", "Belongs to"], rows)
