"""Each shard's split, by its name or by its folder. A class may be called `test_tube`."""

import dataclasses
import os
import re
from collections.abc import Sequence

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import SPLITS
from loader_server.sources.shards.samples import SourceShard
from loader_server.sources.splits import SPLIT_WORD, split_in, split_of
from loader_server.sources.table import Doubt

_WORD = re.compile(rf"(?<![a-z])({SPLIT_WORD.pattern})(?![a-z])")


def _of_name(name: str) -> int | None:
    words = _WORD.findall(name.lower())
    return split_of(words[-1]) if words else None


def _of_folders(folders: set[str]) -> dict[str, int | None]:
    """By the names at which they part, if all of those are splits, or else by their own."""
    parts = {folder: folder.split("/") for folder in folders}
    depth = len(os.path.commonprefix(list(parts.values())))
    tops = {folder: split_in("".join(own[depth : depth + 1])) for folder, own in parts.items()}
    if None not in tops.values():
        return tops
    return {
        folder: split_of(own[-1]) if _WORD.fullmatch(own[-1].lower()) else None
        for folder, own in parts.items()
    }


def assign(shards: Sequence[SourceShard]) -> tuple[list[SourceShard], list[Doubt]]:
    """The shards with their splits, and what is in doubt.

    Names overrule their folder only where each name in it has a split.
    """
    places = [os.path.split(shard.path) for shard in shards]
    of_folder = _of_folders({folder for folder, _ in places})
    of_name = [_of_name(own) for _, own in places]
    unnamed = {folder for (folder, _), own in zip(places, of_name, strict=True) if own is None}
    are_split_folders = len(set(of_folder.values()) - {None}) > 1
    assigned, doubts = [], []
    for shard, (folder, _), own in zip(shards, places, of_name, strict=True):
        above = of_folder[folder]
        is_by_folder = own is None or above is not None and folder in unnamed
        split = above if is_by_folder else own
        assigned.append(dataclasses.replace(shard, split=-1 if split is None else split))
        if None not in (own, above) and own != above and is_by_folder != are_split_folders:
            said = (
                f"{printable(shard.path)} is read as {SPLITS[assigned[-1].split]}, but its name "
                "and its folder tell different splits."
            )
            doubts.append(Doubt(said, "rename or move it"))
    return assigned, doubts[:1] + _of_left_out(assigned)


def _of_left_out(shards: Sequence[SourceShard]) -> list[Doubt]:
    without = [shard for shard in shards if shard.split < 0]
    other = next((shard for shard in shards if shard.split >= 0), None)
    if not without or other is None:
        return []
    said = (
        f"{printable(other.path)} is read as {SPLITS[other.split]}, but {len(without)} shards, "
        f"such as {printable(without[0].path)}, tell no split, so split= leaves them out."
    )
    return [Doubt(said, "put each split's shards into a folder called train, val or test")]
