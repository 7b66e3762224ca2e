"""From a source to a store that is up to date."""

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Any

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import say
from loader_server.sources.read import Source, read_source
from loader_server.sources.watch import Watch
from loader_server.store import folder as folders
from loader_server.store.options import Options
from loader_server.store.reader import Store


def ensure_store(
    source: Source,
    options: Options,
    folder: Path | None,
    workers: int,
    strict: bool = False,
    asked_at: float | None = None,
    encoder: Any = None,
) -> Store:
    """The store for this source, built first if it is missing or stale."""
    asked_at = asked_at or time.time()
    for file in source.lists:
        if not os.path.exists(file):
            raise LoaderError(f"{printable(file)} does not exist. Check the path of the list.")
    folder = folder or folders.in_cache(source, options)
    recipe = folders.recipe(source, options)

    def waiting() -> None:
        if (folder / folders.BUILDING).exists():
            say(f"Waiting for another process to build {printable(folder)}.")

    is_read_only = folders.is_read_only(folder)
    with contextlib.nullcontext() if is_read_only else folders.locked(folder, waiting):
        paths.sweep(folder)
        if (store := folders.previous(folder)) is not None:
            if folders.is_fresh(store, recipe, asked_at) and not (
                strict and store.header["skipped"]
            ):
                return store
            store.close()
        if is_read_only:
            raise _read_only_error(folder, source, has_store=store is not None)
        # OpenCV and LMDB load only when there is something to build.
        from loader_server.store import build, pool

        watch = Watch()
        if options.landmark_scheme and os.path.isabs(options.landmark_scheme):
            watch.add(options.landmark_scheme)
        table = read_source(source, watch)
        encoder = encoder or functools.partial(pool.encode_locally, workers)
        return build.build(table, watch, options, folder, encoder, recipe, strict)


def _read_only_error(folder: Path, source: Source, has_store: bool) -> LoaderError:
    where, cure = printable(folder), "Pass a --store that you can write to"
    if not has_store:
        return LoaderError(f"{where} is read-only, so no store can be built in it. {cure}.")
    return LoaderError(
        f"The store in {where} is read-only, and is not up to date with "
        f"{printable(source.lists[0])} and these flags. {cure}, or use this one as it is: give "
        "its folder alone, without the list."
    )
