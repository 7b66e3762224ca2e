"""What the paths of shards say: their format, their splits, and whether some are missing.

A doubt is a sentence with its cure. The source is refused with it until `--format` is given.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from loader_client.protocol.errors import printable
from loader_server.sources.splits import SPLIT_WORD, split_in, split_of
from loader_server.storage import patterns, tars

_FORMATS = dict.fromkeys(tars.ENDINGS, "webdataset") | {".parquet": "parquet", ".pq": "parquet"}
_STAND_IN = re.compile(rf"(.*/)(?!\._)\.?([^/]+(?:{'|'.join(map(re.escape, _FORMATS))}))[._][^/]+")
_SPLIT = re.compile(rf"(?<![a-z])({SPLIT_WORD.pattern})(?![a-z])")
# Hugging Face names its shards as in train-00003-of-00128.parquet.
_SERIES = re.compile(r"(.*)-\d+-of-(\d+)[^/]*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})((?:\.[A-Za-z]+)+)")


def format_of(path: str) -> str:
    return next((name for ending, name in _FORMATS.items() if path.lower().endswith(ending)), "")


def stand_ins(files: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return the files such as `7.tar.part` whose shard is in neither list, or is unfinished."""
    # aria2 gives a file its full size at once, and keeps this one beside it until it is whole.
    unfinished = {file.removesuffix(".aria2") for file in files if file.endswith(".aria2")}
    present = {*files, *others} - unfinished
    matches = (_STAND_IN.fullmatch(file) for file in files if not format_of(file))
    return [match[0] for match in matches if match and match[1] + match[2] not in present]


def doubts_of(word: str, paths: Sequence[str], stand_ins: Sequence[str]) -> Iterator[str]:
    """Yield the doubts about the shards of one `--list`. A range means just what it names."""
    for file in map(printable, stand_ins):
        yield f"{file} stands in a shard's place. Finish its download, or unpack it."
    if patterns.RANGE.search(word):
        return
    series = Counter((x[1], int(x[2])) for x in map(_SERIES.fullmatch, paths) if x)
    for (start, whole), count in series.items():
        if count < whole:
            yield f"Only {count} of the {whole} shards {printable(start)}-* exist. Fetch the rest."
    folders: dict[int | None, str] = {}
    for start, split in splits_of([start for start, _ in series]).items():
        folder = printable(os.path.dirname(start))
        if folders.setdefault(split, folder) != folder and not patterns.is_pattern(word):
            yield f"{folders[split]} and {folder} may be versions of one set. Give one of them."
    for missing in () if series else _gaps(paths):
        yield f"The numbers of the shards skip {printable(missing)}. Fetch it."
    for path in sorted({f"{path}.gz" for path in paths}.intersection(paths)):
        yield f"{printable(path)} may repeat the tar beside it. Name one kind, as in '*.tar'."


def _gaps(paths: Sequence[str]) -> Iterator[str]:
    """Numbers that skip more than they name, as ImageNet's synsets do, are no series."""
    series: dict[tuple[str, str], dict[int, str]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, paths)):
        series.setdefault((match[1], match[3]), {})[int(match[2])] = match[2]
    for (start, ending), numbers in series.items():
        if len(numbers) <= max(numbers) - min(numbers) < 2 * len(numbers) - 1:
            last = min(number for number in numbers if number + 1 not in numbers)
            yield f"{start}{last + 1:0{len(numbers[last])}}{ending}"


def split_doubts(splits: Mapping[str, int | None]) -> Iterator[str]:
    examples = {split is None: path for path, split in splits.items()}
    if len(examples) > 1:
        yield (
            f"{printable(examples[False])} tells a split, but {printable(examples[True])} tells "
            "none. Put each split's shards into a folder called train, val or test."
        )


def splits_of(paths: Sequence[str]) -> dict[str, int | None]:
    """Names overrule their folder only if each in it has a split, as a class may be `test_tube`."""
    words = {path: _SPLIT.findall(os.path.basename(path).lower()) for path in paths}
    by_folder = _folder_splits({os.path.dirname(path) for path in paths if not words[path]}, paths)
    return {
        path: by_folder.get(os.path.dirname(path), split_of(found[-1]) if found else None)
        for path, found in words.items()
    }


def _folder_splits(folders: set[str], paths: Sequence[str]) -> dict[str, int]:
    """Use the names at which the paths part if all of those are splits, or else the last ones."""
    parts = {folder: folder.split("/") for folder in map(os.path.dirname, paths)}
    depth = len(os.path.commonprefix(list(parts.values())))
    splits = {folder: split_in("".join(x[depth : depth + 1])) for folder, x in parts.items()}
    if None in splits.values():
        splits = {
            x: split_of(parts[x][-1]) for x in parts if _SPLIT.fullmatch(parts[x][-1].lower())
        }
    return {folder: split for folder in folders if (split := splits.get(folder)) is not None}
