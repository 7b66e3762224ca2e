"""`loader-server build`, and the store that the other commands' flags name."""

import time
from pathlib import Path

from loader_client.protocol.errors import printable
from loader_server.cli.commands import BuildOptions
from loader_server.messages import say
from loader_server.service.options import DataOptions
from loader_server.store import folder as folders
from loader_server.store import format1, layout
from loader_server.store.ensure import ensure_store
from loader_server.store.reader import Store
from loader_server.store.tasks import Encoder


def store_of(
    data: DataOptions,
    asked_at: float | None = None,
    encoder: Encoder | None = None,
    fingerprint: str | None = None,
) -> Store:
    folder = Path(data.store) if data.store else None
    if data.source:
        return ensure_store(
            data.source, data.options, folder, data.worker_count, data.strict, asked_at, encoder
        )
    assert folder is not None
    store = folders.open_store(folder, fingerprint)
    try:
        store.verify_index()
    except BaseException:
        store.close()
        raise
    return store


def _written_at(store: Store) -> float:
    return (store.folder / (layout.MANIFEST if store.manifest else format1.DATA)).stat().st_mtime


def run(flags: BuildOptions) -> None:
    began = time.time()
    with store_of(flags.data) as store:
        if _written_at(store) < began:
            say(f"{printable(store.folder)} is up to date: {len(store)} samples.")
