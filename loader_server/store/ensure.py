"""From a list and its flags to a store that is up to date."""

import contextlib
import functools
import time
from pathlib import Path
from typing import TYPE_CHECKING

from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import say
from loader_server.sources.spec import ListSpec
from loader_server.storage import secrets, snapshot
from loader_server.store import cache, freshness, staging, versions
from loader_server.store import folder as folders
from loader_server.store.manifest import READING
from loader_server.store.options import Options
from loader_server.store.reader import Store
from loader_server.store.tasks import Encoder

if TYPE_CHECKING:
    from loader_server.store.parts.orders import Builder


@snapshot.taken()
def ensure_store(
    spec: ListSpec,
    options: Options,
    folder: Path | None,
    workers: int,
    strict: bool = False,
    asked_at: float | None = None,
    encoder: Encoder | None = None,
    builder: "Builder | None" = None,
) -> Store:
    """The store for this list, built first if it is missing or stale."""
    asked_at = asked_at or time.time()
    freshness.require_lists(spec)
    recipe = freshness.recipe(spec, options)
    folder = folder or cache.folder_for(recipe)

    def waiting() -> None:
        if staging.stages(folder):
            say(f"Waiting for another process to build {printable(folder)}.")

    def if_fresh() -> Store | None:
        if (store := folders.previous(folder)) is not None:
            # An earlier release may have misread the list.
            is_usable = is_read_only or store.description.reading == READING
            is_usable &= not (strict and (store.description.skipped or store.description.dropped))
            if is_usable and freshness.is_fresh(store, recipe, asked_at):
                versions.sweep(folder)
                return store
            store.close()
        return None

    is_read_only = folders.is_read_only(folder)
    with contextlib.nullcontext() if is_read_only else folders.locked(folder, waiting):
        if (store := if_fresh()) is not None:
            return store
        if is_read_only:
            raise _read_only_error(folder, spec, folders.is_store(folder))
        # OpenCV and LMDB load only when there is something to build.
        from loader_server.store import build, pool, requests
        from loader_server.store.parts.build import build_parts
        from loader_server.store.parts.pool import build_locally

        known, request = secrets.count(), requests.request_for(spec, options, strict)
        # Only the list's rows have the secrets with which their files can be looked at.
        if secrets.count() > known and (store := if_fresh()) is not None:
            return store
        if isinstance(request, build.Request):
            encoder = encoder or functools.partial(pool.encode_locally, workers)
            return build.build(request, folder, encoder)
        return build_parts(request, folder, builder or functools.partial(build_locally, workers))[0]


def _read_only_error(folder: Path, spec: ListSpec, has_store: bool) -> LoaderError:
    where, cure = printable(folder), "Pass a --store that you can write to"
    if not has_store:
        return LoaderError(f"{where} is read-only, so no store can be built in it. {cure}.")
    return LoaderError(
        f"The store in {where} is read-only, and is not up to date with "
        f"{printable(spec.lists[0])} and these flags. {cure}, or use this one as it is: give "
        "its folder alone, without the list."
    )
