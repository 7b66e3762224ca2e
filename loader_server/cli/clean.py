"""`loader-server clean`: delete what the cache holds in vain, and nothing that is in use."""

import shutil
from pathlib import Path
from typing import NamedTuple

from loader_client.protocol import paths
from loader_client.protocol.errors import printable
from loader_server.cli.commands import CleanOptions
from loader_server.image_cache import folders, upkeep
from loader_server.kernels import cache_prefix
from loader_server.messages import megabytes, say
from loader_server.store import cache, staging, versions


class _Deleted(NamedTuple):
    path: Path
    size: int
    why: str


def run(flags: CleanOptions) -> int:
    deleted: list[_Deleted] = []
    status = 0
    for folder, clean in [
        *((folder, _clean_store) for folder in cache.stores()),
        *((folder, _delete_kernels) for folder in _old_kernels()),
        *((folder, _clean_images) for folder in folders.existing()),
    ]:
        try:
            deleted += clean(folder, flags.all)
        except OSError as error:
            say(f"{printable(folder)} cannot be cleaned: {error.strerror}.")
            status = 1
    for path, size, why in deleted:
        print(f"Deleted {printable(path, 1000)} ({megabytes(size)}): {why}.")
    freed = sum(each.size for each in deleted)
    print(f"Freed {megabytes(freed)}." if deleted else "There is nothing to clean.")
    return status


def _old_kernels() -> list[Path]:
    """Those of other versions. Today's kernels for other CPUs belong to nodes that share a home."""
    found = paths.cache_home().glob("kernels-*")
    return sorted(each for each in found if not each.name.startswith(cache_prefix()))


def _delete_kernels(folder: Path, take_all: bool) -> list[_Deleted]:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    shutil.rmtree(folder)
    return [_Deleted(folder, size, "kernels of another version")]


def _clean_images(folder: Path, take_all: bool) -> list[_Deleted]:
    size = folders.size(folder)
    if folders.is_outlived(folder):
        folders.delete(folder)
        return [_Deleted(folder, size, "the image cache of an earlier boot")]
    if not take_all:
        return []
    freed, is_held = upkeep.delete_unused(folder)
    if is_held:
        say(f"Kept the images in {printable(folder)} that running loaders may use.")
    return [_Deleted(folder, freed, "images that no running loader has used")] if freed else []


def _why_delete(store: cache.Cached, take_all: bool) -> str:
    if store.is_source_gone:
        return "its source is gone"
    if not store.is_finished:
        return "its build is unfinished, or an earlier release's"
    if store.is_outdated:
        return "an earlier release built it"
    return "nobody reads it" if take_all else ""


def _clean_store(folder: Path, take_all: bool) -> list[_Deleted]:
    with cache.keeping_builders_out(folder) as is_free:
        if not is_free:
            say(f"Kept {printable(folder)}: it is being built or checked.")
            return []
        sizes = cache.Cached(folder, None).sizes()
        store = cache.describe(folder)
        why = _why_delete(store, take_all)
        if why and not store.is_read():
            cache.delete(store)
            return [_Deleted(folder, cache.own_bytes(sizes), why)] if sizes else []
        if why:
            say(f"Kept {printable(folder)}: a job reads it.")
        unfinished = bool(store.unfinished())
        staging.delete_abandoned(folder)
        versions.sweep(folder)
    gone = {file: found for file, found in sizes.items() if not file.exists()}
    what = "superseded versions and unfinished builds" if unfinished else "superseded versions"
    return [_Deleted(folder, cache.own_bytes(gone), f"only its {what}")] if gone else []
