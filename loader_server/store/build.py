"""Build a store, or find that the one in its folder will do."""

import contextlib
import dataclasses
import errno
import os
import resource
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import xxhash

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.codecs.settings import Settings, Task
from loader_server.messages import Failure, megabytes
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch
from loader_server.store import folder as folders
from loader_server.store import index, progress, survey
from loader_server.store.options import Options
from loader_server.store.pool import Encoder, pack, unpack
from loader_server.store.reader import Store
from loader_server.store.writer import Record, Writer, blobs_of, moved

_GROUP = 16
_COPIED_BYTES = 8 << 20


def groups_of(numbers: list[int]) -> list[list[int]]:
    return [numbers[at : at + _GROUP] for at in range(0, len(numbers), _GROUP)]


def build(
    table: Table,
    watch: Watch,
    options: Options,
    folder: Path,
    encoder: Encoder,
    recipe: str = "",
    strict: bool = False,
) -> Store:
    """Build beside the current version, then replace it. The caller holds the folder's lock."""
    began = time.monotonic()
    if strict and table.problems:
        raise strict_error(min(table.problems, key=lambda problem: problem.line))
    tasks, rows = survey.make_tasks(table)
    settings = survey.settle(table, tasks, options)
    keys = _task_keys(tasks, settings, watch)
    old = folders.previous(folder)
    try:
        with _writing(folder) as writer:
            known = dict(_intact_journal(writer))
            records: list[Any] = [known.get(key) for key in keys]
            if old is not None:
                _reuse(old, writer, keys, records)
            missing = [at for at, record in enumerate(records) if record is None]
            with (
                progress.progress_bar("Building", len(missing)) as advance,
                contextlib.closing(encoder(tasks, groups_of(missing), settings)) as results,
            ):
                for group, fresh, chunk in results:
                    keyed = [(keys[at], record) for at, record in zip(group, fresh, strict=True)]
                    for at, record in zip(group, writer.add_chunk(keyed, chunk), strict=True):
                        records[at] = record
                        if strict and "error" in record:
                            row = int(np.argmax(rows[:, 0] == at))
                            raise strict_error(index.problem_of(table, row, record))
                    advance(len(group))
            kept, problems = index.skipped(table, rows, records)
            index.check_enough(table, problems, len(kept))
            built = index.assemble(table, rows, records, settings, options)
            writer.finish(
                built.header | {"recipe": recipe}, built.arrays | _provenance(watch, keys, records)
            )
            folders.publish(folder, old)
    finally:
        if old is not None:
            old.close()
    paths.sweep(folder)
    store = folders.open_store(folder)
    progress.summarise(store, time.monotonic() - began, len(tasks) - len(missing))
    return store


def strict_error(problem: object) -> LoaderError:
    return LoaderError(f"{problem} Without --strict, this sample is skipped.")


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[Writer]:
    file = folder / folders.BUILDING
    try:
        try:
            writer = Writer(file)
        except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError):
            file.unlink()
            writer = Writer(file)
        with contextlib.closing(writer):
            yield writer
    except (lmdb.Error, OSError) as error:
        raise _write_failure(error, folder) from None


def _write_failure(error: Exception, folder: Path) -> LoaderError:
    """LMDB's errors carry no number, so the cause is found by looking at the machine."""
    if isinstance(error, lmdb.MemoryError):
        return shortages.Shortage(shortages.Resource.MEMORY)
    if shortage := shortages.behind(error):
        return shortage
    file = folder / folders.BUILDING
    largest, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS) or (
        file.exists() and not os.access(file, os.W_OK)
    ):
        cure = "Make the folder and its files writable, or pass another --store."
    elif 0 <= largest < shutil.disk_usage(folder).free:
        cure = f"`ulimit -f` holds a file to {megabytes(largest)}. Raise it."
    else:
        cure = (
            f"The disk has {megabytes(shutil.disk_usage(folder).free)} free. Make room, or pass "
            "another --store or --encoding jpeg."
        )
    return Failure(
        f"The store in {printable(folder)} cannot be written: {printable(error)}. {cure} The next "
        "build goes on from here, and the previous store is whole."
    )


def _task_keys(tasks: list[Task], settings: Settings, watch: Watch) -> list[bytes]:
    """A key changes with all that the task's blobs depend on."""
    common = pack(dataclasses.astuple(settings))

    def stamped(location: Any) -> Any:
        return (
            (location, watch.add(location))
            if isinstance(location, str)
            else location and location[3]
        )

    return [
        xxhash.xxh3_128_digest(common + pack((stamped(image), stamped(second), subjects)))
        for image, second, subjects in tasks
    ]


def _is_intact(record: Record, read: Callable[[int, int], Any]) -> bool:
    # Failures are tried again, as their cause may have been outside the file.
    return "error" not in record and all(
        xxhash.xxh3_64_intdigest(read(offset, size)) == checksum
        for offset, size, checksum, *_ in blobs_of(record)
    )


def _intact_journal(writer: Writer) -> Iterator[tuple[bytes, Record]]:
    with writer.file.open("rb") as file:
        for key, record in writer.journal():
            if _is_intact(record, lambda offset, size: os.pread(file.fileno(), size, offset)):
                yield key, record


def _reuse(old: Store, writer: Writer, keys: list[bytes], records: list[Any]) -> None:
    """Copy the blobs of the tasks that did not change from the previous version."""
    known = dict(unpack(old.arrays["tasks"].data))
    group: list[tuple[int, Record]] = []
    chunk = bytearray()

    def flush() -> None:
        stored = writer.add_chunk([(keys[at], record) for at, record in group], chunk)
        for (at, _), record in zip(group, stored, strict=True):
            records[at] = record
        group.clear()
        chunk.clear()

    for at, key in enumerate(keys):
        record = known.get(key)
        if records[at] or not record or not _is_intact(record, lambda o, n: old.bytes[o : o + n]):
            continue
        start = min(blob[0] for blob in blobs_of(record))
        stop = max(blob[0] + blob[1] for blob in blobs_of(record))
        group.append((at, moved(record, len(chunk) - start)))
        chunk += old.bytes[start:stop].data
        chunk += bytes(-len(chunk) % 16)
        if len(chunk) > _COPIED_BYTES:
            flush()
    if group:
        flush()


def _provenance(watch: Watch, keys: list[bytes], records: list[Record]) -> dict[str, np.ndarray]:
    """What later checks for staleness and later builds need."""
    stamps = {path: stamp for path, stamp in watch.stamps.items() if "\0" not in path}
    return {
        "watch_paths": np.frombuffer(os.fsencode("\0".join(stamps)), np.uint8),
        "watch_stamps": np.array(list(stamps.values()), np.uint64),
        "tasks": np.frombuffer(pack(list(zip(keys, records, strict=True))), np.uint8),
    }
