"""Build a source's store beside the current version, and then replace that."""

import contextlib
import errno
import itertools
import resource
import shutil
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import lmdb
import numpy as np

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.settings import Settings
from loader_server.fields.mirror import Mirror
from loader_server.messages import Failure, megabytes
from loader_server.sources.source import Source
from loader_server.sources.table import Table
from loader_server.store import (
    carrying,
    index,
    index_shards,
    progress,
    reuse,
    survey,
)
from loader_server.store import folder as folders
from loader_server.store.digests import Digests
from loader_server.store.manifest import Manifest, Shard
from loader_server.store.options import Options
from loader_server.store.reader import Store
from loader_server.store.results import Stored
from loader_server.store.staging import Stage
from loader_server.store.tally import Piece
from loader_server.store.tasks import Encoded, Encoder, Failed, Work


@dataclass(frozen=True)
class Request:
    """`mirror` is that of the data that this is read like."""

    source: Source
    options: Options
    strict: bool = False
    recipe: str = ""
    mirror: Mirror | None = None

    @property
    def pairs(self) -> str | Mirror | None:
        return self.options.landmark_scheme or self.mirror


def prepare(request: Request) -> tuple[Table, Work, Settings, survey.Forecast]:
    source, table = request.source, request.source.table
    if request.strict and table.problems:
        raise index.strict_error(min(table.problems, key=lambda problem: problem.line))
    if request.strict and table.dropped:
        raise LoaderError(f"{table.dropped[0]} Without --strict, this box is dropped.")
    work = Work(table, source.schema, source.reader)
    small = survey.while_small(source.schema, request.options, table.assumed.decoding)
    forecast = survey.forecast(source.schema, work, request.options, small)
    return table, work, forecast.settle(small), forecast


def encode(
    action: str, work: Work, tasks: np.ndarray, settings: Settings, encoder: Encoder
) -> Generator[tuple[int, Encoded | Failed, memoryview], None, None]:
    """Each of these tasks with its record and its blobs, in order."""
    numbers = map(int, tasks)
    with (
        progress.progress_bar(action, len(tasks)) as advance,
        contextlib.closing(carrying.where_far(work.jobs(tasks, settings))) as jobs,
        contextlib.closing(encoder(jobs)) as outcomes,
    ):
        for records, chunk in outcomes:
            for record in records:
                span = (record.start, record.length) if isinstance(record, Encoded) else (0, 0)
                yield next(numbers), record, memoryview(chunk)[span[0] : span[0] + span[1]]
            advance(len(records))


def build(request: Request, folder: Path, encoder: Encoder) -> Store:
    began, source = time.monotonic(), request.source
    table, work, settings, forecast = prepare(request)
    digests = Digests(work)
    with staged(folder) as (stage, old), contextlib.ExitStack() as stack:
        results = Stored(work, settings, stage)
        stack.callback(results.close)
        digests.recall(old)
        copy_reused = reuse.reuse(work, settings, digests, old, stage, results)
        forecast.require_room(folder, int((results.homes < 0).sum()) / max(len(work), 1))
        copy_reused()

        missing = np.flatnonzero(results.homes < 0)
        encoding = encode("Building", work, missing, settings, encoder)
        for task, record, data in stack.enter_context(contextlib.closing(encoding)):
            stage.renew()
            if isinstance(record, Encoded):
                results.add(task, record, data)
                digests.known[task] = record.digests
            elif request.strict:
                raise index.strict_error(index.problem_of(table, work, work.firsts[task], record))
            else:
                results.failures[task] = record
        source.confirm()
        results.pixels.finish()
        writer = index_shards.Writer(stage, old)
        store = stage.commit(_manifest(request, work, settings, results, digests, writer))
    progress.summarise(store, time.monotonic() - began, len(work) - len(missing))
    return store


def _manifest(
    request: Request,
    work: Work,
    settings: Settings,
    results: Stored,
    digests: Digests,
    write: index_shards.Writer,
) -> Manifest:
    source, table, homes = request.source, request.source.table, results.pixels.homes
    kept, problems = index.skipped(table, work, results.failures)
    index.check_enough(table.file, problems, len(kept))
    written: list[Shard] = []

    def take(piece: Piece, numbers: np.ndarray) -> None:
        written.append(write(index_shards.of_rows(piece, numbers, homes), len(numbers)))

    description = index.assemble(
        table, source.schema, work, settings, results, request.pairs, take, request.recipe
    )
    sources = itertools.chain(digests.as_sources(), index_shards.of_watched(source.watched()))
    return Manifest(
        description,
        index=written,
        pixels=list(dict.fromkeys(homes[number] for number in sorted(homes))),
        sources=list(map(write, sources)),
        report=write(index_shards.of_report(problems, table.dropped)),
    )


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[tuple[Stage, Store | None]]:
    """A stage to commit from, and the version that it will replace."""
    with contextlib.ExitStack() as stack:
        if (old := folders.previous(folder)) is not None:
            stack.enter_context(old)
        stack.enter_context(explaining_failures(folder))
        yield stack.enter_context(contextlib.closing(Stage(folder))), old


@contextlib.contextmanager
def explaining_failures(folder: Path) -> Iterator[None]:
    """LMDB's errors carry no number, so the cause is found by looking at the machine."""
    try:
        yield
    except lmdb.MemoryError:
        raise shortages.Shortage(shortages.Resource.MEMORY) from None
    except (lmdb.Error, OSError) as error:
        if shortage := shortages.behind(error):
            raise shortage from None
        largest, free = resource.getrlimit(resource.RLIMIT_FSIZE)[0], shutil.disk_usage(folder).free
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
            cure = "Make the folder and its files writable, or pass another --store."
        elif 0 <= largest < free:
            cure = f"`ulimit -f` holds a file to {megabytes(largest)}. Raise it."
        else:
            cure = (
                f"The disk has {megabytes(free)} free. Make room, or pass another --store or "
                "--encoding jpeg."
            )
        raise Failure(
            f"The store in {printable(folder)} cannot be written: {printable(error)}. {cure} The "
            "next build goes on from here, and the previous store is whole."
        ) from None
