"""`loader-server build`, and the store that the other commands' flags name."""

import argparse
import time
from pathlib import Path
from typing import Any

from loader_client.protocol.errors import printable
from loader_server.cli.flags import options_of, source_of, workers_of
from loader_server.messages import say
from loader_server.store import folder as folders
from loader_server.store.ensure import ensure_store
from loader_server.store.reader import Store


def store_of(
    flags: argparse.Namespace, asked_at: float | None = None, encoder: Any = None
) -> Store:
    folder = Path(flags.store) if flags.store else None
    if flags.list:
        source, options = source_of(flags), options_of(flags)
        return ensure_store(
            source, options, folder, workers_of(flags), flags.strict, asked_at, encoder
        )
    assert folder is not None
    pinned = getattr(flags, "for_clients", None)
    store = folders.open_store(folder, pinned and pinned[1])
    store.verify_index()
    return store


def run(flags: argparse.Namespace) -> None:
    began = time.time()
    with store_of(flags) as store:
        if store.path.stat().st_mtime < began:
            say(f"{printable(store.folder)} is up to date: {len(store)} samples.")
