"""Whether a store still is what its list and flags would give."""

import contextlib
import dataclasses
import hashlib
import json
import os
import time

from loader_client.protocol import paths
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import DATASET, WEB, scheme_of
from loader_server.sources.shards import locate
from loader_server.sources.spec import ListSpec
from loader_server.storage import remote, tree, watch
from loader_server.store.manifest import Damaged
from loader_server.store.options import Options
from loader_server.store.reader import Store

# Finished stores have recipes without these, and a read-only one cannot be built again.
_ONLY_IF_USED = ("columns", "like", "blank", "assume", "per_image")


def recipe(spec: ListSpec, options: Options) -> str:
    """Return what a store was asked to be, as text to compare."""
    asked = dataclasses.asdict(spec) | dataclasses.asdict(options)
    for name in _ONLY_IF_USED:
        if not asked[name]:
            del asked[name]
    return json.dumps(asked, sort_keys=True)


def lists_of(recipe: str) -> list[str]:
    return list(json.loads(recipe or "{}").get("lists", []))


def may_exist(word: str) -> bool:
    """No archive is opened for this, and no pattern is expanded."""
    if scheme_of(word) == DATASET or locate.is_pattern(word) or tree.container_of(word):
        return True
    return remote.look(word) is not None if scheme_of(word) else os.path.exists(word)


def require_lists(spec: ListSpec) -> None:
    for word in spec.lists:
        if not may_exist(word):
            raise LoaderError(f"{printable(word)} does not exist. Check the path of the list.")
        is_plain = scheme_of(word) in WEB and not locate.is_pattern(word)
        if is_plain and not tree.container_of(word) and tree.is_folder(word):
            raise LoaderError(
                f"{printable(word)} is a folder, and a web server cannot be listed. Give a list, "
                "an archive, or shards as a range."
            )


def _is_unchanged(reference: bytes, then: int) -> bool:
    if reference.startswith(locate.WATCHED):
        return locate.version_of(reference) == then
    return watch.is_unchanged(os.fsdecode(reference), then)


def is_fresh(store: Store, wanted: str, asked_at: float) -> bool:
    """Return whether nothing that it was built from has changed.

    A scan that began after the question was asked answers it, so ranks that ask together share.
    """
    if store.description.recipe != wanted:
        return False
    note = paths.runtime_folder() / f"{hashlib.sha256(bytes(store.folder)).hexdigest()[:16]}.scan"
    version = hashlib.sha256(store.manifest + store.fingerprint.encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        scanned, began = note.read_text().rsplit(" ", 1)
        if scanned == version and asked_at <= float(began) <= time.time():
            return True
    now = time.time()
    try:
        if not all(_is_unchanged(reference, then) for reference, then in store.watched()):
            return False
    except Damaged:
        return False
    note.write_text(f"{version} {now}")
    return True
