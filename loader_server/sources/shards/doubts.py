"""What the names of shards, and of their members' folders, leave in doubt. `--format` ends it."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import SPLITS
from loader_server.sources.roles.column_names import listed
from loader_server.sources.roles.overrides import column_flag
from loader_server.sources.shards.samples import FOLDER, SourceShard

# As Hugging Face names them: train-00003-of-00128.parquet.
_SERIES = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")


def of_names(word: str, shards: Sequence[SourceShard], is_folder: bool, name: str) -> list[str]:
    """For the shards that a folder or a glob gave. `name` is their format's."""
    members = [(match, x.split) for x in shards if (match := _SERIES.fullmatch(x.path))]
    counts = Counter((match[1], int(match[2])) for match, _ in members)
    confirm = f"Pass --format {name} if that is right, or else"
    notes = [
        f"{printable(word)} has only {count} of the {whole} shards {printable(start)}-*. {confirm} "
        "fetch the others."
        for (start, whole), count in counts.items()
        if count < whole
    ][:1]
    for split in sorted({split for _, split in members}) if is_folder else ():
        folders = sorted({os.path.dirname(match[1]) for match, own in members if own == split})
        if len(folders) > 1:
            return notes + [
                f"{printable(word)} is read with all of {listed(folders[:3])}, which may be "
                f"versions of one set. {confirm} give one of these folders."
            ]
    return notes


def of_folders(source: str, folders: Collection[str]) -> list[str]:
    """For tars without a class, whose samples lie in these folders."""
    if len(folders) < 2:
        return []
    return [
        f"{printable(source)} has no classes, but its samples come from {listed(sorted(folders))}. "
        "Pass --format webdataset if that is right, or else "
        f"{column_flag(FOLDER, 'label')} if such names are the classes."
    ]


def of_splits(source: str, shards: Sequence[SourceShard]) -> list[str]:
    """Only for a trainer that chooses no samples."""
    splits = [SPLITS[at] for at in sorted({shard.split for shard in shards} - {-1})]
    if len(splits) < 2:
        return []
    return [
        f"{printable(source)} has the splits {listed(splits)}, and all are served together. Choose "
        f'one with split="{splits[0]}", or keep all with indices=range(ds.num_samples).'
    ]
