"""The small commands `stop`, `clean`, `keygen` and `compile`. Run as a module, this compiles."""

import contextlib
import os
import shutil
import signal
import socket
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loader_client.protocol import keys, paths
from loader_client.protocol.errors import LoaderError, printable
from loader_server import kernels, locks, machine
from loader_server.image_cache import folders
from loader_server.image_cache import upkeep as images
from loader_server.messages import Failure, megabytes, say
from loader_server.service import registry
from loader_server.store import cache, versions
from loader_server.workers.pool import Runner
from loader_server.workers.worker import serve_jobs

_STOP_SECONDS = 30.0
# Cleaning a folder yields the bytes that it freed and the reason, if it deleted anything.
_Freed = Iterator[tuple[int, str]]
# Each one takes much memory, and more gain little.
_MOST_COMPILERS = 8


def run(flags: Namespace) -> int | None:
    commands = {"stop": _stop, "clean": _clean, "keygen": _keygen, "compile": _compile}
    return commands[flags.command](flags)


def _stop(flags: Namespace) -> None:
    running, address = registry.running(), flags.address
    if not address and not running:
        return say("No server of yours is running.")
    named = [entry for entry in running if not address or _spellings(address) & {*entry.addresses}]
    if len(named) != 1:
        listed = "".join(f"\n  {_name_of(entry)}" for entry in named or running)
        if named:
            raise LoaderError(f"Several servers run. Give one's address:{listed}")
        others = f" These run:{listed}" if running else ""
        raise LoaderError(f"No server of yours on this machine has {printable(address)}.{others}")
    entry, name = named[0], _name_of(named[0])
    if entry.namespace not in (None, locks.pid_namespace()):
        raise LoaderError(f"{name} runs in another container. Stop it from there.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(entry.pid, signal.SIGTERM)
        os.kill(entry.pid, signal.SIGCONT)  # It may be suspended.
    deadline = time.monotonic() + _STOP_SECONDS
    while entry in registry.running():
        if time.monotonic() > deadline:
            raise Failure(f"{name} has not ended in {_STOP_SECONDS:g} s. Use kill -9 {entry.pid}.")
        time.sleep(0.02)
    may_return = isinstance(entry, registry.Serving) and entry.for_clients
    say(f"Stopped {name}.{' A dataset that still uses it starts it again.' if may_return else ''}")


def _spellings(address: str) -> set[str]:
    """Return the addresses that a server may have bound, if it is reached at this one."""
    kind, _, rest = address.partition("://")
    host, _, port = rest.rpartition(":")
    is_here = host.startswith("127.") or host in ("localhost", "[::1]", "*", socket.gethostname())
    if kind == "tcp" and is_here:
        local = ("127.0.0.1", "[::1]", "0.0.0.0", "[::]")
        return {address, *(f"tcp://{ip}:{port}" for ip in local)}
    return {f"ipc://{os.path.abspath(rest)}" if kind == "ipc" else address}


def _name_of(entry: registry.Entry) -> str:
    address = entry.addresses[0] if entry.addresses else "a server that builds its store"
    return printable(f"{address} (pid {entry.pid}, {entry.path})", 1000)


def _clean(flags: Namespace) -> int:
    status, freed = 0, []
    for clean, found in (
        (_clean_store, cache.stores()),
        (_clean_kernels, sorted(paths.cache_home().glob("kernels-*"))),
        (_clean_images, folders.existing()),
    ):
        for folder in found:
            try:
                for size, why in clean(folder, flags.all):
                    print(f"Deleted {printable(folder, 1000)} ({megabytes(size)}): {why}.")
                    freed.append(size)
            except OSError as error:
                say(f"{printable(folder)} cannot be cleaned: {error.strerror}.")
                status = 1
    print(f"Freed {megabytes(sum(freed))}." if freed else "There is nothing to clean.")
    return status


def _clean_kernels(folder: Path, take_all: bool) -> _Freed:
    # This version's kernels for other CPUs belong to nodes that share our home.
    if not folder.name.startswith(kernels.cache_prefix()):
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        shutil.rmtree(folder)
        yield size, "kernels of another version"


def _clean_images(folder: Path, take_all: bool) -> _Freed:
    if folders.is_outlived(folder):
        size = folders.size(folder)
        folders.delete(folder)
        yield size, "the image cache of an earlier boot"
    elif take_all:
        freed, is_held = images.delete_unused(folder)
        if is_held:
            say(f"Kept the images in {printable(folder)} that running loaders may use.")
        if freed:
            yield freed, "images that no running loader has used"


def _why_delete(store: cache.Cached, take_all: bool) -> str:
    if store.is_source_gone:
        return "its source is gone"
    if not store.is_finished:
        return "its build is unfinished, or an earlier release's"
    if store.is_outdated:
        return "an earlier release built it"
    return "nobody reads it" if take_all else ""


def _clean_store(folder: Path, take_all: bool) -> _Freed:
    with cache.keeping_builders_out(folder) as is_free:
        if not is_free:
            return say(f"Kept {printable(folder)}: it is being built or checked.")
        store = cache.Cached(folder)
        sizes = store.sizes()
        if (why := _why_delete(store, take_all)) and not store.is_read():
            cache.delete(store)
        else:
            if why:
                say(f"Kept {printable(folder)}: a job reads it.")
            unfinished = " and unfinished builds" if store.unfinished() else ""
            why = f"only its superseded versions{unfinished}"
            versions.delete_abandoned(folder)
            versions.sweep(folder)
    if gone := {file: found for file, found in sizes.items() if not file.exists()}:
        yield cache.own_bytes(gone), why


def _keygen(flags: Namespace) -> None:
    keys.generate(flags.folder)
    say(
        f"Wrote keys to {printable(flags.folder)}.\n"
        "A server (--keys DIR) needs server.key_secret and clients/.\n"
        "A client (keys=DIR) needs client.key_secret and server.key."
    )


def _compile(flags: Namespace) -> None:
    began, names, folder = time.monotonic(), kernels.names(), printable(kernels.cache.FOLDER, 1000)
    workers = flags.workers or min(machine.usable_cores(), _MOST_COMPILERS)
    runner = Runner[list[str], list[str]](__name__, list[str], workers, lambda *_: "the kernels")
    for troubles in runner.run([names] * workers):
        if isinstance(troubles, list) and troubles:
            raise Failure(troubles[0])
    say(f"{len(names)} kernels are ready in {folder}, after {time.monotonic() - began:.1f} s.")


def _load_kernels(names: list[str], progress: np.ndarray) -> list[str]:
    kernels.load(names, lambda: not kernels.cache.TROUBLES)
    return kernels.cache.TROUBLES


if __name__ == "__main__":
    serve_jobs(list[str], _load_kernels)
