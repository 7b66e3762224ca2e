"""List a folder's images, in the order of torchvision's `ImageFolder`."""

import os
from collections.abc import Iterator

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.folders.pairs import is_array
from loader_server.sources.table import as_utf8
from loader_server.sources.watch import IMAGE_SUFFIXES, Watch
from loader_server.storage import tars, tree


def _is_store(folder: str) -> bool:
    if not tree.is_here(folder):  # Three requests for each class would take long.
        return False
    if tree.exists(f"{folder}/manifest.json") and tree.is_folder(f"{folder}/shards"):
        return True
    return any(tree.exists(f"{folder}/loader-server.{end}") for end in ("store", "lock"))


def entries(folder: str, watch: Watch) -> tuple[list[str], list[str]]:
    """The visible folders in a folder, and its images and arrays."""
    watch.add(folder)
    try:
        entries = [each for each in tree.entries(folder).items() if each[0][0] != "."]
    except OSError as error:
        raise LoaderError(f"{printable(folder)} cannot be listed: {error.strerror}.") from None
    folders = sorted(
        name
        for name, is_folder in entries
        if is_folder and name != "__MACOSX" and not _is_store(f"{folder}/{name}")
    )
    files = (name for name, is_folder in entries if not is_folder)
    return folders, sorted(
        name for name in files if name.lower().endswith(IMAGE_SUFFIXES) or is_array(name)
    )


def _walk(
    root: str, inner: str, watch: Watch, above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, list[str]]]:
    real = tree.identity(os.path.join(root, inner))
    if real not in above:
        tars.check_depth(os.path.join(root, inner), len(above) + 1)
        folders, images = entries(os.path.join(root, inner), watch)
        yield inner, images
        for name in folders:
            yield from _walk(root, f"{inner}/{name}", watch, above | {real})


def files_in(root: str, folders: list[str], watch: Watch) -> list[str]:
    """The images and arrays of these folders of the root, at any depth, as paths from there."""
    inner = (each for name in folders for each in sorted(_walk(root, name, watch)))
    return [f"{folder}/{file}" for folder, own in inner for file in own]


def images_under(folder: str, watch: Watch) -> list[str]:
    """At any depth, as whole paths."""
    above, name = os.path.split(folder)
    return [f"{above}/{path}" for path in files_in(above, [name], watch) if not is_array(path)]


def metadata_in(root: str, watch: Watch) -> str | None:
    """Hugging Face's list of a folder's images, unless class folders say something else."""
    files = [f"{root}/metadata.{ending}" for ending in ("jsonl", "csv")]
    found = next((file for file in files if watch.add(file)), None)
    return found if found and len(entries(root, watch)[0]) < 2 else None


def class_folders(root: str, watch: Watch) -> list[str]:
    return list(map(as_utf8, entries(root, watch)[0]))
