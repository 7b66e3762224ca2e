"""What shards' names, folders and classes leave in doubt. `--format` ends it."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import SPLITS
from loader_client.protocol.urls import DATASET
from loader_server.sources.roles.column_names import listed
from loader_server.sources.roles.overrides import column_flag
from loader_server.sources.shards.samples import FOLDER, SourceShard

# As Hugging Face names them: train-00003-of-00128.parquet.
_SERIES = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})((?:\.[A-Za-z]+)+)")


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
    if not members and (missing := _first_gap(shards)):
        notes.append(
            f"{printable(word)} lacks {printable(missing)}, which its numbers skip. {confirm} "
            "fetch what is missing."
        )
    paths = {shard.path for shard in shards}
    if twice := sorted(path for path in paths if f"{path}.gz" in paths):
        notes.append(
            f"{printable(word)} is read with both {printable(twice[0])} and its .gz, so samples "
            f"may come twice. {confirm} name one kind, as in '*.tar'."
        )
    for split in sorted({split for _, split in members}) if is_folder else ():
        folders = sorted({os.path.dirname(match[1]) for match, own in members if own == split})
        if len(folders) > 1:
            return notes + [
                f"{printable(word)} is read with all of {listed(folders[:3])}, which may be "
                f"versions of one set. {confirm} give one of these folders."
            ]
    return notes


def _first_gap(shards: Sequence[SourceShard]) -> str | None:
    """Numbers that skip more than they name, as ImageNet's synsets do, are no series."""
    series: dict[tuple[str, str], dict[int, str]] = {}
    for match in filter(None, (_NUMBERED.fullmatch(shard.path) for shard in shards)):
        series.setdefault((match[1], match[3]), {})[int(match[2])] = match[2]
    for (start, ending), numbers in series.items():
        if len(numbers) <= max(numbers) - min(numbers) < 2 * len(numbers) - 1:
            last = min(number for number in numbers if number + 1 not in numbers)
            return f"{start}{last + 1:0{len(numbers[last])}}{ending}"
    return None


def of_folders(source: str, folders: Collection[str]) -> list[str]:
    """For tars without a class, whose samples lie in these folders."""
    if len(folders) < 2:
        return []
    return [
        f"{printable(source)} has no classes, but its samples come from {listed(sorted(folders))}. "
        "Pass --format webdataset if that is right, or else "
        f"{column_flag(FOLDER, 'label')} if such names are the classes."
    ]


def of_unlabelled(source: str, count: int, name: str) -> str:
    advice = (
        "Filter" if name == DATASET else f"Pass --format {name} if that is right, or else leave"
    )
    return (
        f"{printable(source)}: {count} samples outside the test split have the class -1, which "
        f"usually means none. {advice} them out, or have the loss ignore -1."
    )


def of_splits(source: str, shards: Sequence[SourceShard]) -> list[str]:
    """Only for a trainer that chooses no samples."""
    splits = [SPLITS[at] for at in sorted({shard.split for shard in shards} - {-1})]
    if len(splits) < 2:
        return []
    return [
        f"{printable(source)} has the splits {listed(splits)}, and all are served together. Choose "
        f'one with split="{splits[0]}", or keep all with indices=range(ds.num_samples).'
    ]
