"""Files that stand for a shard which is not there: unfinished, or compressed in another way."""

import re
from collections.abc import Collection, Iterator, Sequence

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.shards.samples import PARQUET_ENDINGS
from loader_server.sources.table import Doubt
from loader_server.storage import tars

_ENDINGS = (*tars.ENDINGS, *PARQUET_ENDINGS)
_SHARD = "|".join(map(re.escape, _ENDINGS))
# `7.tar.part`, `7.tar.zst`, gsutil's `7.tar_.gstmp` and rsync's `.7.tar.Xy12Ab`.
_TRACE = re.compile(rf"(.*/)(?!\._)\.?([^/]+(?:{_SHARD}))_?\.[^/]+")
# aria2 gives a download its name and its whole size at once, and keeps this file beside it.
_STILL_FILLING = ".aria2"
_CURE = "finish its download, or unpack it: of compressions, only a tar's gzip is read"


def among(files: Collection[str]) -> list[tuple[str, str]]:
    """Each trace with the path of its shard."""
    others = (file for file in files if not file.endswith(_ENDINGS))
    named = [(x[0], x[1] + x[2]) for x in map(_TRACE.fullmatch, others) if x]
    # img2dataset writes each tar's labels beside it.
    twins = [(x, x.removesuffix("parquet") + "tar") for x in files if x.endswith(".parquet")]
    named += twins if any(tar in files for _, tar in twins) else []
    return sorted(x for x in named if x[1] not in files or x[0].endswith(_STILL_FILLING))


def doubts_of(word: str, traces: Sequence[str]) -> Iterator[Doubt]:
    for trace in traces[:1]:
        yield Doubt(
            f"{printable(word)} may lack samples: {printable(trace)} is not read, and no finished "
            "shard of that name lies beside it.",
            _CURE,
        )


def refuse(traces: Sequence[str]) -> None:
    """For a source that has nothing else."""
    if traces:
        raise LoaderError(f"{printable(traces[0])} is no shard yet. First {_CURE}.")
