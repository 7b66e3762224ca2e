"""From a list and its flags to a store that is up to date."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import scheme_of
from loader_server import machine, processes
from loader_server.messages import say
from loader_server.sources.shards import locate
from loader_server.sources.spec import ListSpec, Reading
from loader_server.storage import secrets, snapshot
from loader_server.storage.watch import Watch
from loader_server.store import (
    cache,
    freshness,
    layout,
    manifest,
    publishing,
    staging,
    upgrade,
    versions,
)
from loader_server.store import folder as folders
from loader_server.store.manifest import READING, Description
from loader_server.store.options import Options
from loader_server.store.reader import Store

if TYPE_CHECKING:
    from loader_server.sources.opening import Source
    from loader_server.store.parts.orders import Builder


@snapshot.taken()
def ensure_store(
    spec: ListSpec,
    options: Options,
    folder: Path | None,
    workers: int,
    strict: bool = False,
    asked_at: float | None = None,
    builder: "Builder | None" = None,
) -> Store:
    """Return the store for this list, and build it first if it is missing or stale."""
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
            told = store.description
            is_usable &= not (strict and (told.skipped or told.dropped or told.blanks))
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
        # pyarrow, OpenCV and LMDB load only when there is something to build.
        from loader_server.store.parts.pool import local_builder

        with contextlib.nullcontext(builder) if builder else local_builder(workers) as chosen:
            processes.load_arrow()
            from loader_server.sources import opening
            from loader_server.store.build import Build, build

            known, source = secrets.count(), _read(spec, options)
            # Only the list's rows have the secrets with which their files can be looked at.
            if secrets.count() > known and (store := if_fresh()) is not None:
                return store
            source = opening.with_fields(source, options.mask_values, options.landmark_scheme)
            return build(Build(source, options, strict, recipe), folder, chosen)[0]


def open_source(spec: ListSpec, options: Options) -> "Source":
    """Return the source as a build gets it."""
    processes.load_arrow()
    from loader_server.sources import opening

    return opening.with_fields(_read(spec, options), options.mask_values, options.landmark_scheme)


def _read(spec: ListSpec, options: Options) -> "Source":
    from loader_server.sources import opening

    watch, scheme = Watch(), options.landmark_scheme
    if scheme and os.path.isabs(scheme):
        watch.add(scheme)
    source = opening.read_labels(spec, watch, read_like(spec, options, watch))
    return opening.with_files(source, spec)


def read_like(spec: ListSpec, options: Options, watch: Watch) -> Reading | None:
    """Return how the list or the store of `--like` was read."""
    from loader_server.sources import likeness

    if (path := spec.like) is None:
        return None
    if scheme_of(path) and not locate.is_pattern(path) and publishing.is_store(path):
        watch.add(f"{path}/{layout.MANIFEST}")
        return _reading_of(manifest.decode(publishing.manifest_at(path), path).description)
    if not freshness.may_exist(path):
        raise LoaderError(f"--like {printable(path)} does not exist. Give a list or a store.")
    if not scheme_of(path) and folders.is_store(folder := Path(path)):
        for name in (layout.MANIFEST, upgrade.DATA):
            watch.add(str(folder / name))
        with folders.open_store(folder) as store:
            return _reading_of(store.description)
    if reading := likeness.reading_of_list(path, spec, options.mask_values, watch):
        return reading
    # Only all its shards tell its classes. With the same flags, training shares this store.
    other = dataclasses.replace(spec, lists=(path,), like=None, format=None)
    with ensure_store(other, options, None, machine.usable_cores()) as store:
        watch.stamps |= {os.fsdecode(file): version for file, version in store.watched()}
        return _reading_of(store.description)


def _reading_of(other: Description) -> Reading:
    return Reading(other.source_format, other.roles, other.schema, other.mirror, other.assumed)


def _read_only_error(folder: Path, spec: ListSpec, has_store: bool) -> LoaderError:
    where, cure = printable(folder), "Pass a --store that you can write to"
    if not has_store:
        return LoaderError(f"{where} is read-only, so no store can be built in it. {cure}.")
    return LoaderError(
        f"The store in {where} is read-only, and is not up to date with "
        f"{printable(spec.lists[0])} and these flags. {cure}, or use this one as it is: give "
        "its folder alone, without the list."
    )
