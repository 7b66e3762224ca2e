"""Find the store for a list and its flags, and build it if it is missing or stale."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, WEB, scheme_of
from loader_server import machine, processes
from loader_server.sources.shards import locate
from loader_server.sources.spec import ListSpec, Reading
from loader_server.storage import remote, secrets, snapshot, tree
from loader_server.storage.walk import is_pattern
from loader_server.storage.watch import Watch, is_unchanged
from loader_server.store import cache, publishing, upgrade, versions
from loader_server.store import folder as folders
from loader_server.store.manifest import READING, Damaged, Manifest
from loader_server.store.options import Options
from loader_server.store.parts import Builder
from loader_server.store.reader import Store

if TYPE_CHECKING:
    from loader_server.sources.opening import Source

# Finished stores have recipes without these, and a read-only one cannot be built again.
_ONLY_IF_USED = ("columns", "like", "blank", "assume", "per_image")


def recipe_of(spec: ListSpec, options: Options) -> str:
    """Return what a store was asked to be, as text to compare."""
    flags = (dataclasses.asdict(spec) | dataclasses.asdict(options)).items()
    used = {name: value for name, value in flags if value or name not in _ONLY_IF_USED}
    return json.dumps(used, sort_keys=True)


def _may_exist(word: str) -> bool:
    """Return False for a list that is surely missing. Archives and patterns are not looked into."""
    if scheme_of(word) == DATASET or is_pattern(word) or tree.container_of(word):
        return True
    return remote.look(word) is not None if scheme_of(word) else os.path.exists(word)


def require_lists(spec: ListSpec) -> None:
    for word in spec.lists:
        if not _may_exist(word):
            raise LoaderError(f"{printable(word)} does not exist. Check its path.")
        is_plain = scheme_of(word) in WEB and not is_pattern(word) and not tree.container_of(word)
        if is_plain and tree.is_folder(word):
            raise LoaderError(
                f"{printable(word)} is a folder, and a web server cannot be listed. Give a list, "
                "an archive, or shards as a range."
            )


def is_fresh(store: Store, asked_at: float) -> bool:
    """Return whether nothing that a store was built from has changed.

    A scan that began after the question was asked answers it, so ranks that ask together share.
    """
    note = paths.runtime_folder() / f"{hashlib.sha256(bytes(store.folder)).hexdigest()[:16]}.scan"
    version, now = hashlib.sha256(store.manifest).hexdigest(), time.time()
    with contextlib.suppress(OSError, ValueError):
        scanned, began = note.read_text().split()
        if scanned == version and asked_at <= float(began) <= time.time():
            return True
    try:
        for reference, then in store.watched():
            if reference.startswith(locate.WATCHED):
                if locate.version_of(reference) != then:
                    return False
            elif not is_unchanged(os.fsdecode(reference), then):
                return False
    except Damaged:
        return False
    note.write_text(f"{version} {now}")
    return True


@snapshot.taken()
def ensure_store(
    spec: ListSpec,
    options: Options,
    folder: Path | None,
    workers: int,
    strict: bool = False,
    asked_at: float | None = None,
    builder: Builder | None = None,
) -> Store:
    """Return the store for this list, and build it first if it is missing or stale."""
    asked_at, recipe = asked_at or time.time(), recipe_of(spec, options)
    require_lists(spec)
    folder = folder or cache.folder_for(recipe)
    is_read_only = folders.is_read_only(folder)

    def if_fresh() -> Store | None:
        if (store := folders.previous(folder)) is not None:
            built = store.description
            # An earlier release may have misread the list.
            is_usable = built.recipe == recipe and (is_read_only or built.reading == READING)
            is_usable &= not (strict and (built.skipped or built.dropped or built.blanks))
            if is_usable and is_fresh(store, asked_at):
                versions.sweep(folder)
                return store
            store.close()
        return None

    with contextlib.nullcontext() if is_read_only else folders.locked(folder):
        if (store := if_fresh()) is not None:
            return store
        where, cure = printable(folder), "Pass a --store that you can write to"
        if is_read_only and not folders.is_store(folder):
            raise LoaderError(f"{where} is read-only, so no store can be built in it. {cure}.")
        if is_read_only:
            raise LoaderError(
                f"The store in {where} is read-only, and is not up to date with "
                f"{printable(spec.lists[0])} and these flags. {cure}, or use this one as it is: "
                "give its folder alone, without the list."
            )
        from loader_server.store.pool import local_builder

        with contextlib.nullcontext(builder) if builder else local_builder(workers) as chosen:
            known, source = secrets.count(), _read(spec, options)
            # Only the list's rows have the secrets with which their files can be looked at.
            if secrets.count() > known and (store := if_fresh()) is not None:
                return store
            from loader_server.sources import opening
            from loader_server.store.build import build

            source = opening.with_fields(source, options.mask_values, options.landmark_scheme)
            return build(source, options, folder, chosen, strict, recipe)[0]


def open_source(spec: ListSpec, options: Options) -> "Source":
    """Return the source as a build gets it."""
    source = _read(spec, options)
    from loader_server.sources import opening

    return opening.with_fields(source, options.mask_values, options.landmark_scheme)


def _read(spec: ListSpec, options: Options) -> "Source":
    processes.load_arrow()  # pyarrow and the readers load only when there is something to build.
    from loader_server.sources import opening

    watch, scheme = Watch(), options.landmark_scheme
    if scheme and os.path.isabs(scheme):
        watch.add(scheme)
    source = opening.read_labels(spec, watch, read_like(spec, options, watch))
    return opening.with_files(source, spec)


def read_like(spec: ListSpec, options: Options, watch: Watch) -> Reading | None:
    """Return how the list or the store of `--like` was read."""
    from loader_server.sources import opening

    if (path := spec.like) is None:
        return None
    if scheme_of(path) and not is_pattern(path) and publishing.is_store(path):
        watch.add(f"{path}/{versions.MANIFEST}")
        other = Manifest.decode(publishing.manifest_at(path), path).description
    elif not _may_exist(path):
        raise LoaderError(f"--like {printable(path)} does not exist. Give a list or a store.")
    elif not scheme_of(path) and folders.is_store(Path(path)):
        for name in (versions.MANIFEST, upgrade.DATA):
            watch.add(str(Path(path, name)))
        with folders.open_store(Path(path)) as store:
            other = store.description
    elif reading := opening.reading_of_list(path, spec, options.mask_values, watch):
        return reading
    else:  # Only all its shards tell its classes. With the same flags, training shares this store.
        alone = dataclasses.replace(spec, lists=(path,), like=None, format=None)
        with ensure_store(alone, options, None, machine.usable_cores()) as store:
            watch.stamps |= {os.fsdecode(file): version for file, version in store.watched()}
            other = store.description
    return Reading(other.source_format, other.roles, other.schema, other.mirror, other.assumed)
