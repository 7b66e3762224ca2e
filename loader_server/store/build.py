"""Build a source's store beside the current version, and then replace that."""

import contextlib
import errno
import os
import resource
import shutil
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import lmdb
import numpy as np
import xxhash

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.settings import Settings
from loader_server.messages import Failure, megabytes
from loader_server.sources.mirror import Mirror
from loader_server.sources.source import Source
from loader_server.sources.table import Table
from loader_server.store import folder as folders
from loader_server.store import format1, index, index_shards, migration, progress, reuse, survey
from loader_server.store.format1 import SingleFileStore
from loader_server.store.options import Options
from loader_server.store.pixel_shards import Keys, PixelShards
from loader_server.store.reader import Store
from loader_server.store.staging import Stage
from loader_server.store.tasks import Encoded, Encoder, Failed, Work, work_of


@dataclass(frozen=True)
class Request:
    """`mirror` is that of the data that this is read like. `earlier` may hold a format 1 store."""

    source: Source
    options: Options
    encoder: Encoder
    strict: bool = False
    recipe: str = ""
    mirror: Mirror | None = None
    earlier: Path | None = None

    @property
    def pairs(self) -> str | Mirror | None:
        return self.options.landmark_scheme or self.mirror


def prepare(request: Request) -> tuple[Table, Work, Settings]:
    source = request.source
    table = Table.concatenate(list(source.chunks()))
    if request.strict and table.problems:
        raise _strict_error(min(table.problems, key=lambda problem: problem.line))
    if request.strict and table.dropped:
        raise LoaderError(f"{table.dropped[0]} Without --strict, this box is dropped.")
    work = work_of(table, source.schema, source.reader)
    return table, work, survey.settle(source.schema, work, request.options, table.assumed.decoding)


def encode(
    action: str, work: Work, tasks: Sequence[int], settings: Settings, encoder: Encoder
) -> Generator[tuple[int, Encoded | Failed, memoryview], None, None]:
    """Each of these tasks with its record and its blobs, in order."""
    numbers = iter(tasks)
    with (
        progress.progress_bar(action, len(tasks)) as advance,
        contextlib.closing(encoder(work.jobs(tasks, settings))) as outcomes,
    ):
        for records, chunk in outcomes:
            for record in records:
                span = (record.start, record.length) if isinstance(record, Encoded) else (0, 0)
                yield next(numbers), record, memoryview(chunk)[span[0] : span[0] + span[1]]
            advance(len(records))


def build(request: Request, folder: Path) -> Store:
    began, source = time.monotonic(), request.source
    table, work, settings = prepare(request)
    # Taken before any file is read, so that an edit in between counts as one.
    versions = {
        each: source.reader.version(each) for task in work.tasks for each in task.references
    } | source.watched()
    firsts = np.unique(work.places[:, 0], return_index=True)[1].tolist()
    names = [xxhash.xxh3_64_intdigest(os.fsencode(table.paths[row])) for row in firsts]
    with contextlib.ExitStack() as stack:
        old = _opened(folder, stack)
        stack.enter_context(_explaining_failures(folder))
        stage = stack.enter_context(contextlib.closing(Stage(folder)))
        pixels = PixelShards(stage, Keys(work, settings), work, names)
        stack.callback(pixels.close)

        digests = reuse.Digests(source.reader, versions, old)
        reuse.reuse(work, settings, names, digests, old, stage, pixels)
        if isinstance(earlier := old or _opened(request.earlier, stack), SingleFileStore):
            migration.reuse(earlier, work, settings, versions, digests, pixels)
        reused = len(pixels.records)

        missing = [task for task in range(len(work.tasks)) if task not in pixels.records]
        failures: dict[int, Failed] = {}
        encoding = encode("Building", work, missing, settings, request.encoder)
        for task, record, data in stack.enter_context(contextlib.closing(encoding)):
            if isinstance(record, Encoded):
                pixels.add(task, record, data)
                digests.known.update(zip(work.tasks[task].references, record.digests, strict=True))
            elif request.strict:
                raise _strict_error(index.problem_of(table, work, firsts[task], record))
            else:
                failures[task] = record
        pixels.finish()

        kept, problems = index.skipped(table, work, failures)
        index.check_enough(table, problems, len(kept))
        built = index.assemble(
            table, source.schema, work, settings, pixels.records, failures, request.pairs,
            request.recipe,
        )  # fmt: skip
        store = stage.commit(
            index_shards.write(stage, old, built, pixels.homes, versions, digests.known)
        )
        format1.retire(folder, old.fingerprint if isinstance(old, SingleFileStore) else None)
    format1.sweep(folder)
    progress.summarise(store, time.monotonic() - began, reused)
    return store


def _opened(folder: Path | None, stack: contextlib.ExitStack) -> Store | None:
    store = None if folder is None else folders.previous(folder)
    return None if store is None else stack.enter_context(store)


def _strict_error(problem: object) -> LoaderError:
    return LoaderError(f"{problem} Without --strict, this sample is skipped.")


@contextlib.contextmanager
def _explaining_failures(folder: Path) -> Iterator[None]:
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
