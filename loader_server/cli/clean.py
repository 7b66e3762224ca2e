"""`loader-server clean`: delete what the cache holds in vain, and nothing that is in use."""

import shutil
from pathlib import Path

from loader_client.protocol import paths
from loader_client.protocol.errors import printable
from loader_server.cli.commands import CleanOptions
from loader_server.kernels import cache_prefix
from loader_server.messages import megabytes, say
from loader_server.store import cache, layout
from loader_server.store import folder as folders

_Deleted = list[tuple[Path, int, str]]


def run(flags: CleanOptions) -> int:
    deleted: _Deleted = []
    status = 0
    for folder in [*cache.stores(), *_old_kernels()]:
        try:
            is_store = folder.parent != paths.cache_home()
            deleted += _clean_store(folder, flags.all) if is_store else _delete_kernels(folder)
        except OSError as error:
            say(f"{printable(folder)} cannot be cleaned: {error.strerror}.")
            status = 1
    for path, size, why in deleted:
        print(f"Deleted {printable(path, 1000)} ({megabytes(size)}): {why}.")
    freed = sum(size for _, size, _ in deleted)
    print(f"Freed {megabytes(freed)}." if deleted else "There is nothing to clean.")
    return status


def _old_kernels() -> list[Path]:
    """Those of other versions. Today's kernels for other CPUs belong to nodes that share a home."""
    found = paths.cache_home().glob("kernels-*")
    return sorted(each for each in found if not each.name.startswith(cache_prefix()))


def _delete_kernels(folder: Path) -> _Deleted:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    shutil.rmtree(folder)
    return [(folder, size, "kernels of another version")]


def _clean_store(folder: Path, take_all: bool) -> _Deleted:
    with cache.locked_if_free([folder / folders.MARKER]) as is_free:
        if not is_free:
            say(f"Kept {printable(folder)}: it is being built or checked.")
            return []
        store = cache.describe(folder)
        why = "nobody reads it" if take_all else ""
        if store.is_source_gone:
            why = "its source is gone"
        elif not (folder / layout.DATA).exists():
            why = "its build is unfinished"
        sizes = {file: file.stat().st_size for file in store.files()}
        if why and cache.delete(store):
            return [(folder, sum(sizes.values()), why)] if sizes else []
        if why:
            say(f"Kept {printable(folder)}: a job reads it.")
        (folder / folders.BUILDING).unlink(missing_ok=True)
        paths.sweep(folder)
    return [
        (file, size, "an unfinished build" if file.name == folders.BUILDING else "superseded")
        for file, size in sizes.items()
        if not file.exists()
    ]
