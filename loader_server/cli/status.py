"""`loader-server status`: servers, who waits for whom, and what the caches take."""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import zmq
from rich.console import Console
from rich.table import Table
from rich.text import Text

from loader_client.protocol import messages
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import AskStatus, Error, Status
from loader_server.cli.commands import StatusOptions
from loader_server.image_cache import upkeep
from loader_server.messages import Failure, megabytes
from loader_server.service import entries, registry
from loader_server.store import cache, versions

_PATIENCE = 3.0
_WHO_WAITS = {"trainer": "the trainer, for data", "loader": "the loader, for the trainer"}


class _Stored(msgspec.Struct):
    """`shared_bytes` lie in shards that a store above it has too."""

    path: str
    list: str | None
    samples: int | None
    bytes: int
    shared_bytes: int
    superseded: int
    source_gone: bool


def run(flags: StatusOptions) -> None:
    servers: dict[str, Status | Failure] = {}
    for address in [flags.address] if flags.address else [e.address for e in registry.serving()]:
        try:
            servers[address] = ask(address, flags.keys)
        except Failure as error:
            if flags.address:
                raise
            servers[address] = error
    stores = [] if flags.address else _cached_stores()
    image_caches = [] if flags.address else upkeep.describe()
    running = [] if flags.address else registry.running()
    building = [each for each in running if isinstance(each, entries.Building)]
    if flags.json:
        found = {
            "servers": [_as_json(address, answer) for address, answer in servers.items()],
            "building": [{"pid": each.pid, "list": each.path} for each in building],
            "stores": msgspec.to_builtins(stores),
            "image_caches": msgspec.to_builtins(image_caches),
        }
        print(json.dumps(found, indent=2))
        return
    for each in building:
        print(printable(f"pid {each.pid} builds the store of {each.path}, to serve it", 1000))
    if not servers and not building:
        print("No server of yours is running.")
    for address, answer in servers.items():
        if isinstance(answer, Failure):
            print(answer)
        else:
            _print_server(address, answer)
    if stores:
        _print_stores(stores)
    if image_caches:
        _print_image_caches(image_caches)


def ask(address: str, key_folder: Path | None = None) -> Status:
    with (
        zmq.Context() as context,
        contextlib.closing(Dealer(context, address, key_folder)) as dealer,
    ):
        dealer.send(AskStatus())
        deadline = time.monotonic() + _PATIENCE
        while not dealer.socket.poll(20):
            if dealer.monitor and dealer.monitor.poll(0) and (refusal := dealer.refusal()):
                raise LoaderError(refusal)
            if time.monotonic() > deadline:
                raise Failure(f"No answer from {printable(address)}. Is a server running there?")
        reply = messages.read_reply(dealer.socket.recv())
    if isinstance(reply, Error):
        raise LoaderError(printable(reply.error))
    if not isinstance(reply, Status):
        raise messages.Malformed("it is no status of a loader-server")
    return reply


def _as_json(address: str, answer: Status | Failure) -> dict[str, object]:
    if isinstance(answer, Failure):
        return {"address": address, "error": str(answer)}
    return msgspec.to_builtins(msgspec.structs.asdict(answer)) | {"address": address}


def _cached_stores() -> list[_Stored]:
    stores, counted = [], set[tuple[int, int]]()
    for folder in cache.stores():
        versions.sweep(folder)
        store = cache.describe(folder)
        if files := {(each.st_dev, each.st_ino): each.st_size for each in store.sizes().values()}:
            stores.append(
                _Stored(
                    path=str(folder),
                    list=store.lists[0] if store.lists else None,
                    samples=store.description.count if store.description else None,
                    bytes=sum(files.values()),
                    shared_bytes=sum(files[each] for each in files.keys() & counted),
                    superseded=store.superseded(),
                    source_gone=store.is_source_gone,
                )
            )
            counted |= files.keys()
    return stores


def _table(names: list[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=None)
    for name in names:
        table.add_column(name, overflow="fold")
    for row in rows:
        # Text, so that brackets in a name are never taken for markup.
        table.add_row(*(Text(printable(cell, 1000)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=240)).print(table)


def _print_server(address: str, server: Status) -> None:
    busy = sum(each.busy for each in server.workers)
    line = (
        f"{address}: pid {server.pid}, {busy} of {len(server.workers)} workers busy, "
        f"{server.worker_restarts} replaced, {len(server.clients)} clients"
    )
    print(printable(f"{line}, {server.store}" if server.store else line, 1000))
    for other in server.addresses:
        if other != address:
            print(f"  also at {printable(other)}")
    rows = [
        [
            each.name,
            f"{each.samples_per_second:.0f}",
            f"{each.trainer_wait_share:.0%}",
            _WHO_WAITS.get(each.waiting, each.waiting),
        ]
        for each in server.clients
    ]
    if rows:
        _table(["Client", "Images/s", "Trainer's wait", "Who waits"], rows)


def _print_stores(stores: list[_Stored]) -> None:
    size = megabytes(sum(each.bytes - each.shared_bytes for each in stores))
    print(
        f"\nStores in the cache take {size}. `loader-server clean` deletes those that "
        "are of no use, and with --all every one that nobody reads."
    )
    rows = [
        [
            each.path,
            megabytes(each.bytes),
            each.samples or "unfinished or old",
            each.superseded,
            "(source gone) " * each.source_gone + (each.list or ""),
        ]
        for each in stores
    ]
    _table(["Store", "Size", "Samples", "Old versions in use", "List"], rows)


def _print_image_caches(caches: list[upkeep.CacheSummary]) -> None:
    print(
        "\nDataLoaders keep decoded images here. `loader-server clean --all` deletes those that no "
        "running loader has used."
    )
    rows = [
        [
            each.path,
            megabytes(each.bytes),
            "unknown" if each.images is None else each.images,
            "unknown" if each.loaders is None else each.loaders,
            each.owner,
        ]
        for each in caches
    ]
    _table(["Image cache", "Size", "Images", "Running loaders", "Belongs to"], rows)
