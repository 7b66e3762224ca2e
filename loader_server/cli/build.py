"""`loader-server build`, and the store that the other commands' flags name."""

import time
from pathlib import Path
from typing import Any

from loader_client.protocol.errors import printable
from loader_server.cli.commands import BuildOptions
from loader_server.messages import say
from loader_server.service.options import DataOptions
from loader_server.store import folder as folders
from loader_server.store.ensure import ensure_store
from loader_server.store.reader import Store


def store_of(
    data: DataOptions,
    asked_at: float | None = None,
    encoder: Any = None,
    fingerprint: str | None = None,
) -> Store:
    folder = Path(data.store) if data.store else None
    if data.source:
        return ensure_store(
            data.source, data.options, folder, data.worker_count, data.strict, asked_at, encoder
        )
    assert folder is not None
    store = folders.open_store(folder, fingerprint)
    store.verify_index()
    return store


def run(flags: BuildOptions) -> None:
    began = time.time()
    with store_of(flags.data) as store:
        if store.path.stat().st_mtime < began:
            say(f"{printable(store.folder)} is up to date: {len(store)} samples.")
