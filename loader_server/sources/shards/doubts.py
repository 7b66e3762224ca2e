"""What shards' names, folders and classes leave in doubt. `--format` ends it."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from loader_client.protocol.errors import printable
from loader_client.protocol.urls import DATASET
from loader_server.sources.column_names import listed
from loader_server.sources.roles.overrides import column_flag
from loader_server.sources.shards.samples import FOLDER, SourceShard
from loader_server.sources.table import Doubt

# As Hugging Face names them: train-00003-of-00128.parquet.
_SERIES = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})((?:\.[A-Za-z]+)+)")


def of_names(word: str, shards: Sequence[SourceShard], is_folder: bool) -> Iterator[Doubt]:
    """For the shards that a folder or a glob gave."""
    where, paths = printable(word), {shard.path for shard in shards}
    members = [(match, x.split) for x in shards if (match := _SERIES.fullmatch(x.path))]
    counts = Counter((match[1], int(match[2])) for match, _ in members)
    for (start, whole), count in counts.items():
        if count < whole:
            said = f"{where} has only {count} of the {whole} shards {printable(start)}-*."
            yield Doubt(said, "fetch the others")
            break
    if not members and (missing := _first_gap(shards)):
        said = f"{where} lacks {printable(missing)}, which its numbers skip."
        yield Doubt(said, "fetch what is missing")
    if twice := sorted(path for path in paths if f"{path}.gz" in paths):
        yield Doubt(
            f"{where} is read with both {printable(twice[0])} and its .gz, so samples may come "
            "twice.",
            "name one kind, as in '*.tar'",
        )
    if is_folder and (folders := _versions(members)):
        said = (
            f"{where} is read with all of {listed(folders[:3])}, which may be versions of one set."
        )
        yield Doubt(said, "give one of these folders")


def _versions(members: list[tuple[re.Match[str], int]]) -> list[str]:
    """The folders of the first split that has series in several."""
    folders: dict[int, set[str]] = {}
    for match, split in members:
        folders.setdefault(split, set()).add(os.path.dirname(match[1]))
    return next((sorted(own) for _, own in sorted(folders.items()) if len(own) > 1), [])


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
