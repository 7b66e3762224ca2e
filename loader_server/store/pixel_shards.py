"""Pack encoded tasks into shards of pixels, with the keys by which a later build finds them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol import shortages
from loader_server.codecs.settings import Settings, Subject
from loader_server.store import shards
from loader_server.store.manifest import READING, Shard
from loader_server.store.staging import Stage
from loader_server.store.tasks import Encoded, Work

# Shards grow with the store, because a process can map only some 65,000 files.
_LEAST_BYTES, _MOST_BYTES, _SHARE = 16 << 20, 256 << 20, 512
_MOST_TASKS = 4096
_KEY_BYTES = 16


class Keys:
    """A task's key changes with all that its blobs depend on, and with nothing else."""

    def __init__(self, work: Work, settings: Settings) -> None:
        fields = [(field.kind, field.scale, field.reading) for field in work.fields]
        self._common = msgspec.msgpack.encode((settings, fields, READING))

    def __call__(self, digests: Sequence[bytes], subjects: Sequence[Subject]) -> bytes:
        return xxhash.xxh3_128_digest(self._common + msgspec.msgpack.encode((digests, subjects)))


def read_keys(file: Path, shard: Shard) -> list[tuple[bytes, int]]:
    """Each task's key, and the hash of its first sample's name, which tells equal files apart."""
    keys, names = shards.read_values(file, shard, ("keys", "names"))
    return list(
        zip(
            np.frombuffer(keys, f"V{_KEY_BYTES}").tolist(),
            np.frombuffer(names, "<u8").tolist(),
            strict=True,
        )
    )


def read_records(file: Path, shard: Shard) -> list[Encoded]:
    (records,) = shards.read_values(file, shard, ("records",))
    return msgspec.msgpack.decode(records, type=list[Encoded])


class PixelShards:
    """Where each task's blobs lie. A thread writes one shard while the next one fills."""

    def __init__(self, stage: Stage, keys: Keys, work: Work, names: Sequence[int]) -> None:
        self._stage, self._keys, self._tasks, self._names = stage, keys, work.tasks, names
        self.records: dict[int, Encoded] = {}
        self.homes: dict[int, Shard] = {}
        self._filling: list[int] = []
        self._pixels = bytearray()
        self._written = 0
        self._writing: tuple[list[int], Future[Shard]] | None = None
        self._thread = ThreadPoolExecutor(1)

    def keep(self, task: int, record: Encoded, home: Shard) -> None:
        """Its blobs are in a shard that the new version can name."""
        self.records[task], self.homes[task] = record, home

    def add(self, task: int, record: Encoded, data: memoryview) -> None:
        self.records[task] = replace(record, start=len(self._pixels))
        self._filling.append(task)
        self._pixels += data
        self._stage.renew()
        most = min(max(self._written // _SHARE, _LEAST_BYTES), _MOST_BYTES)
        if len(self._pixels) >= most or len(self._filling) >= _MOST_TASKS:
            self._start_writing()

    def _start_writing(self) -> None:
        self._wait()
        tasks, records = self._filling, [self.records[task] for task in self._filling]
        keys = (
            self._keys(record.digests, self._tasks[task].subjects)
            for task, record in zip(tasks, records, strict=True)
        )
        values: shards.Values = {
            "pixels": self._pixels,
            "records": msgspec.msgpack.encode(records),
            "keys": b"".join(keys),
            "names": np.array([self._names[task] for task in tasks], "<u8").tobytes(),
        }
        self._written += len(self._pixels)
        self._filling, self._pixels = [], bytearray()
        try:
            self._writing = tasks, self._thread.submit(self._write, values)
        except RuntimeError:
            raise shortages.Shortage(shortages.Resource.PROCESSES) from None

    def _write(self, values: shards.Values) -> Shard:
        shard = self._stage.write(values)
        self._stage.offer(shard)
        return shard

    def _wait(self) -> None:
        if self._writing is not None:
            (tasks, written), self._writing = self._writing, None
            self.homes |= dict.fromkeys(tasks, written.result())

    def finish(self) -> None:
        if self._filling:
            self._start_writing()
        self._wait()

    def close(self) -> None:
        self._thread.shutdown()
