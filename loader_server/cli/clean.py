"""`loader-server clean`: delete what the cache holds in vain, and nothing that is in use."""

import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from loader_client.protocol import paths
from loader_client.protocol.errors import printable
from loader_server.image_cache import folders, upkeep
from loader_server.kernels import cache_prefix
from loader_server.messages import megabytes, say
from loader_server.store import cache, versions

# Cleaning a folder yields the bytes that it freed and the reason, if it deleted anything.
_Freed = Iterator[tuple[int, str]]


def run(flags: Namespace) -> int:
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
    if not folder.name.startswith(cache_prefix()):
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        shutil.rmtree(folder)
        yield size, "kernels of another version"


def _clean_images(folder: Path, take_all: bool) -> _Freed:
    if folders.is_outlived(folder):
        size = folders.size(folder)
        folders.delete(folder)
        yield size, "the image cache of an earlier boot"
    elif take_all:
        freed, is_held = upkeep.delete_unused(folder)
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
        sizes = cache.Cached(folder, None).sizes()
        store = cache.describe(folder)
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
