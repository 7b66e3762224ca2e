"""What the paths of shards say: their format, their splits, and whether some are missing.

A doubt is a sentence with its cure. The source is refused with it until `--format` is given.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence

from loader_client.protocol.errors import printable
from loader_server.sources.splits import SPLIT_WORD, split_in, split_of
from loader_server.storage import tars

_PARQUET = (".parquet", ".pq")
_ENDING = "|".join(map(re.escape, (*tars.ENDINGS, *_PARQUET)))
_STAND_IN = re.compile(rf"(.*/)(?!\._)\.?([^/]+(?:{_ENDING}))[._][^/]+")
_SPLIT = re.compile(rf"(?<![a-z])({SPLIT_WORD.pattern})(?![a-z])")
# Hugging Face names its shards as in train-00003-of-00128.parquet.
_SERIES = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})((?:\.[A-Za-z]+)+)")


def format_of(path: str) -> str:
    name = path.lower()
    return (
        "parquet"
        if name.endswith(_PARQUET)
        else "webdataset"
        if name.endswith(tars.ENDINGS)
        else ""
    )


def stand_ins(files: Collection[str]) -> list[tuple[str, str]]:
    """Return each file such as `7.tar.part` whose shard is missing, with that shard's path."""
    matches = (_STAND_IN.fullmatch(file) for file in files if not format_of(file))
    return sorted((x[0], x[1] + x[2]) for x in matches if x and x[1] + x[2] not in files)


def stand_in_doubts(files: Sequence[str]) -> list[str]:
    return [
        f"{printable(file)} is no shard, and none of that name lies beside it. Finish its "
        "download, or unpack it: of compressions, only a tar's gzip is read."
        for file in files[:1]
    ]


def series_doubts(paths: Sequence[str], is_folder: bool, word: str) -> Iterator[str]:
    """Yield the doubts about the shards that a folder or a glob gave."""
    where, present = printable(word), set(paths)
    series: dict[tuple[str, int], list[str]] = {}
    for match in filter(None, map(_SERIES.fullmatch, paths)):
        series.setdefault((match[1], int(match[2])), []).append(match[0])
    folders: dict[int, str] = {}
    splits = dict(zip(paths, splits_of(paths, []), strict=True))
    for (start, count), members in series.items():
        if len(members) < count:
            yield (
                f"{where} has only {len(members)} of the {count} shards {printable(start)}-*. "
                "Fetch the others."
            )
        folder = os.path.dirname(start)
        if is_folder and (other := folders.setdefault(splits[members[0]], folder)) != folder:
            yield (
                f"{printable(other)} and {printable(folder)} may be versions of one set. Give one "
                "of these folders."
            )
    if not series and (missing := _first_gap(paths)):
        yield f"{where} lacks {printable(missing)}, which its numbers skip. Fetch what is missing."
    if twice := next((path for path in paths if f"{path}.gz" in present), None):
        yield (
            f"{printable(twice)} lies beside its .gz, so samples may come twice. Name one kind, as "
            "in '*.tar'."
        )


def _first_gap(paths: Sequence[str]) -> str | None:
    """Numbers that skip more than they name, as ImageNet's synsets do, are no series."""
    series: dict[tuple[str, str], dict[int, str]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, paths)):
        series.setdefault((match[1], match[3]), {})[int(match[2])] = match[2]
    for (start, ending), numbers in series.items():
        if len(numbers) <= max(numbers) - min(numbers) < 2 * len(numbers) - 1:
            last = min(number for number in numbers if number + 1 not in numbers)
            return f"{start}{last + 1:0{len(numbers[last])}}{ending}"
    return None


def splits_of(paths: Sequence[str], doubts: list[str]) -> list[int]:
    """Return each shard's split or -1, and add to the doubts.

    Names overrule their folder only if each name in it has a split, as a class may be `test_tube`.
    """
    folders = list(map(os.path.dirname, paths))
    by_folder, by_name = _folder_splits(set(folders)), list(map(_name_split, paths))
    unnamed = {folder for folder, named in zip(folders, by_name, strict=True) if named is None}
    are_split_folders = len(set(by_folder.values()) - {None}) > 1
    cure = "Put each split's shards into a folder called train, val or test."
    splits = []
    for path, folder, named in zip(paths, folders, by_name, strict=True):
        above = by_folder[folder]
        follows_folder = above is not None and folder in unnamed
        split = above if follows_folder else named
        splits.append(-1 if split is None else split)
        if None not in (named, above) and named != above and follows_folder != are_split_folders:
            doubts.append(
                f"The name and the folder of {printable(path)} tell different splits. {cure}"
            )
    if -1 in splits and max(splits) >= 0:
        lacking, having = (printable(paths[splits.index(x)]) for x in (-1, max(splits)))
        doubts.append(f"{having} tells a split, but {lacking} tells no split. {cure}")
    return splits


def _name_split(path: str) -> int | None:
    words = _SPLIT.findall(os.path.basename(path).lower())
    return split_of(words[-1]) if words else None


def _folder_splits(folders: set[str]) -> dict[str, int | None]:
    """Use the names at which the folders part if all of those are splits, or else their last."""
    parts = {folder: folder.split("/") for folder in folders}
    depth = len(os.path.commonprefix(list(parts.values())))
    tops = {folder: split_in("".join(names[depth : depth + 1])) for folder, names in parts.items()}
    if None not in tops.values():
        return tops
    return {
        folder: split_of(names[-1]) if _SPLIT.fullmatch(names[-1].lower()) else None
        for folder, names in parts.items()
    }
