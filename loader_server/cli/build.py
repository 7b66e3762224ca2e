"""`loader-server build`, and the store that the other commands' flags name."""

import contextlib
import time
from argparse import Namespace
from pathlib import Path

from loader_client.protocol.errors import printable
from loader_client.protocol.urls import scheme_of
from loader_server.messages import say
from loader_server.service.options import DataOptions
from loader_server.store import folder as folders
from loader_server.store import publishing, versions
from loader_server.store.ensure import ensure_store
from loader_server.store.reader import Store


def store_of(
    data: DataOptions,
    asked_at: float | None = None,
    on_ray: bool = False,
    fingerprint: str | None = None,
    verifies: bool = False,
) -> Store:
    """Return the data's store. One at a URL is built in the cache, or copied there."""
    url = data.store if data.store and scheme_of(data.store) else None
    folder = Path(data.store) if data.store and not url else None
    builder = None
    if on_ray:
        from loader_server.service import cluster

        builder = cluster.build_on_ray
    with contextlib.ExitStack() as on_failure:
        if data.source:
            if url:
                publishing.claim(url)
            store = ensure_store(
                data.source, data.options, folder, data.worker_count, data.strict, asked_at, builder
            )
            if url:
                publishing.publish(on_failure.enter_context(store), url)
        elif url:
            store = publishing.fetch(url, verifies)
        else:
            store = on_failure.enter_context(folders.open_store(Path(data.path), fingerprint))
            store.verify_index()
        on_failure.pop_all()
    return store


def run(flags: Namespace) -> None:
    began, target = time.time(), flags.data.store
    with contextlib.ExitStack() as stack:
        if flags.ray:
            from loader_server.service import cluster

            stack.enter_context(cluster.joined(flags.ray))
        store = stack.enter_context(store_of(flags.data, on_ray=bool(flags.ray)))
        if (store.folder / versions.MANIFEST).stat().st_mtime < began:
            say(f"{printable(store.folder)} is up to date: {len(store)} samples.")
        # Servers publish too, but many may do so at once, so they delete nothing.
        if target and scheme_of(target):
            publishing.prune(store, target)
