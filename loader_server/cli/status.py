"""`loader-server status`: servers, who waits for whom, and what the cached stores take."""

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any

import zmq
from rich.console import Console
from rich.table import Table
from rich.text import Text

from loader_client.protocol import paths, untyped
from loader_client.protocol.dealer import Dealer
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.messages import AskStatus
from loader_client.protocol.untyped import Message
from loader_server.messages import Failure, megabytes
from loader_server.service import registry
from loader_server.store import cache

_PATIENCE = 3.0
_WHO_WAITS = {"trainer": "the trainer, for data", "loader": "the loader, for the trainer"}


def run(flags: argparse.Namespace) -> None:
    servers = []
    for address in (
        [flags.address]
        if flags.address
        else [each["address"] for each in registry.running() if "address" in each]
    ):
        try:
            servers.append(ask(address, flags.keys) | {"address": address})
        except Failure as error:
            if flags.address:
                raise
            servers.append({"address": address, "error": str(error)})
    stores = [] if flags.address else _cached_stores()
    building = [
        {"pid": each["pid"], "list": each["building"]}
        for each in ([] if flags.address else registry.running())
        if "building" in each
    ]
    if flags.json:
        found = {"servers": servers, "building": building, "stores": stores}
        print(json.dumps(found, indent=2, default=str))
        return
    for each in building:
        print(printable(f"pid {each['pid']} builds the store of {each['list']}, to serve it", 1000))
    if not servers and not building:
        print("No server of yours is running.")
    try:
        _print(servers, stores)
    except (KeyError, TypeError, ValueError):
        raise untyped.Malformed("it is no status of a loader-server") from None


def ask(address: str, key_folder: Path | None = None) -> Message:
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
        reply = untyped.unpack(dealer.socket.recv())
    if reply.pop("type") != "status":
        raise LoaderError(printable(reply.get("error")))
    return reply


def _cached_stores() -> list[dict[str, Any]]:
    stores = []
    for folder in cache.stores():
        paths.sweep(folder)
        store = cache.describe(folder)
        if size := store.size():
            stores.append(
                {
                    "path": str(folder),
                    "list": store.lists[0] if store.lists else None,
                    "samples": store.samples,
                    "bytes": size,
                    "superseded": len(store.superseded()),
                    "source_gone": store.is_source_gone,
                }
            )
    return stores


def _table(console: Console, names: list[str], rows: list[list[Any]]) -> None:
    table = Table(box=None)
    for name in names:
        table.add_column(name, overflow="fold")
    for row in rows:
        # Text, so that brackets in a name are never taken for markup.
        table.add_row(*(Text(printable(cell, 1000)) for cell in row))
    console.print(table)


def _print(servers: list[Message], stores: list[dict[str, Any]]) -> None:
    console = Console()
    console = console if console.is_terminal else Console(width=240)
    for server in servers:
        if "error" in server:
            print(server["error"])
            continue
        workers = server["workers"]
        busy = sum(each["busy"] for each in workers)
        print(
            printable(
                f"{server['address']}: pid {server['pid']}, {busy} "
                f"of {len(workers)} workers busy, {server['worker_restarts']} replaced, "
                f"{len(server['clients'])} clients"
                + f", {server['store']}"
                * bool(server["store"]),
                1000,
            )
        )
        for address in server["addresses"]:
            if address != server["address"]:
                print(f"  also at {printable(address)}")
        rows = [
            [
                each["name"],
                f"{each['samples_per_second']:.0f}",
                f"{each['trainer_wait_share']:.0%}",
                _WHO_WAITS[each["waiting"]],
            ]
            for each in server["clients"]
        ]
        if rows:
            _table(console, ["Client", "Images/s", "Trainer's wait", "Who waits"], rows)
    if stores:
        size = megabytes(sum(each["bytes"] for each in stores))
        print(
            f"\nStores in the cache take {size}. `loader-server clean` deletes those that "
            "are of no use, and with --all every one that nobody reads."
        )
        rows = [
            [
                each["path"],
                megabytes(each["bytes"]),
                each["samples"] or "unfinished",
                each["superseded"],
                "(source gone) " * each["source_gone"] + (each["list"] or ""),
            ]
            for each in stores
        ]
        _table(console, ["Store", "Size", "Samples", "Old versions in use", "List"], rows)
