"""`loader-server build`, and the store that the other commands' flags name."""

import contextlib
import time
from pathlib import Path

from loader_client.protocol.errors import printable
from loader_client.protocol.urls import scheme_of
from loader_server.cli import interrupts
from loader_server.cli.commands import BuildOptions
from loader_server.messages import say
from loader_server.service.options import DataOptions
from loader_server.sources.spec import ListSpec
from loader_server.store import folder as folders
from loader_server.store import layout, publishing
from loader_server.store.ensure import ensure_store
from loader_server.store.reader import Store


def store_of(
    data: DataOptions,
    asked_at: float | None = None,
    on_ray: bool = False,
    fingerprint: str | None = None,
    verifies: bool = False,
) -> Store:
    """Always on this machine. With a URL, it is built in the cache or copied there."""
    url = data.store if data.store and scheme_of(data.store) else None
    folder = Path(data.store) if data.store and not url else None
    if data.source:
        return _built(data.source, data, folder, url, asked_at, on_ray)
    if url:
        return publishing.fetch(url, verifies)
    assert folder is not None
    store = folders.open_store(folder, fingerprint)
    try:
        store.verify_index()
    except BaseException:
        store.close()
        raise
    return store


def _built(
    spec: ListSpec,
    data: DataOptions,
    folder: Path | None,
    url: str | None,
    asked_at: float | None,
    on_ray: bool,
) -> Store:
    builder = None
    if on_ray:
        from loader_server.service import ray_parts

        builder = ray_parts.build_on_ray
    if url:
        publishing.claim(url)
    store = ensure_store(
        spec, data.options, folder, data.worker_count, data.strict, asked_at, builder
    )
    try:
        if url:
            publishing.publish(store, url)
    except BaseException:
        store.close()
        raise
    return store


def run(flags: BuildOptions) -> None:
    began = time.time()
    with contextlib.ExitStack() as stack:
        if flags.ray:
            from loader_server.service import cluster

            stack.enter_context(cluster.joined(flags.ray))
            interrupts.raise_on_signals()  # Ray has set its own.
        store = stack.enter_context(store_of(flags.data, on_ray=bool(flags.ray)))
        if (store.folder / layout.MANIFEST).stat().st_mtime < began:
            say(f"{printable(store.folder)} is up to date: {len(store)} samples.")
        # Servers publish too, but many may do so at once, so they delete nothing.
        if flags.data.source and flags.data.store and scheme_of(flags.data.store):
            publishing.prune(store, flags.data.store)
