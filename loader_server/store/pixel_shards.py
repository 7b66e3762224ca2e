"""Pack encoded tasks into shards of pixels, with the keys by which a later build finds them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol import shortages
from loader_client.protocol.fields import Field
from loader_server.codecs.settings import Settings, Subject
from loader_server.store import shards
from loader_server.store.manifest import READING, Shard
from loader_server.store.tasks import Encoded

# Shards grow with the store, because a process can map only some 65,000 files.
_LEAST_BYTES, _MOST_BYTES, _SHARE = 16 << 20, 256 << 20, 512
_MOST_TASKS = 1 << 14
# A task's key, and the hash of its first sample's name, which tells equal files apart.
NAMED_KEY = np.dtype([("key", "S16"), ("name", "<u8")])


class Keys:
    """A task's key changes with all that its blobs depend on, and with nothing else."""

    def __init__(self, fields: Sequence[Field], settings: Settings) -> None:
        own = [(field.kind, field.scale, field.reading) for field in fields]
        self._common = msgspec.msgpack.encode((settings, own, READING))

    def __call__(self, digests: Sequence[bytes], subjects: Sequence[Subject]) -> bytes:
        return xxhash.xxh3_128_digest(self._common + msgspec.msgpack.encode((digests, subjects)))


def name_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(name))


def read_keys(file: Path, shard: Shard) -> np.ndarray:
    keys, names = shards.read_values(file, shard, ("keys", "names"))
    found = np.empty(len(names) // 8, NAMED_KEY)
    found["key"], found["name"] = np.frombuffer(keys, "S16"), np.frombuffer(names, "<u8")
    return found


def read_records(file: Path, shard: Shard) -> list[Encoded]:
    (records,) = shards.read_values(file, shard, ("records",))
    return msgspec.msgpack.decode(records, type=list[Encoded])


class PixelShards:
    """A thread writes one shard while the next one fills. `offer` hears of each that is written.

    Attributes:
        homes: The shards by the numbers that `add` and `keep` gave. Whole after `finish`.
    """

    def __init__(
        self,
        write: Callable[[shards.Values], Shard],
        expected_bytes: int = 0,
        offer: Callable[[Shard], None] = lambda shard: None,
    ) -> None:
        self._write, self._expected, self._offer = write, expected_bytes, offer
        self.homes: dict[int, Shard] = {}
        self._filling, self._next, self._written = 0, 1, 0
        self._records: list[Encoded] = []
        self._keys: list[bytes] = []
        self._names: list[int] = []
        self._pixels, self._originals = bytearray(), bytearray()
        self._writing: tuple[int, Future[Shard]] | None = None
        self._thread = ThreadPoolExecutor(1)

    def keep(self, home: Shard) -> int:
        """Number a shard that is there already."""
        self.homes[self._next], self._next = home, self._next + 1
        return self._next - 1

    def add(self, record: Encoded, data: memoryview, key: bytes, name: int) -> tuple[Encoded, int]:
        """The record as it lies in its shard, and that shard's number."""
        own = replace(record, start=len(self._pixels), original_start=len(self._originals))
        placed, quick = (own, self._filling), record.length - record.original_length
        self._records.append(own)
        self._keys.append(key)
        self._names.append(name)
        self._pixels += data[:quick]
        self._originals += data[quick:]
        size = len(self._pixels) + len(self._originals)
        most = max(self._written // _SHARE, self._expected // (8 * _SHARE), _LEAST_BYTES)
        if size >= min(most, _MOST_BYTES) or len(self._records) >= _MOST_TASKS:
            self._start_writing()
        return placed

    def _start_writing(self) -> None:
        self._wait()
        values: shards.Values = {
            "pixels": self._pixels,
            "records": msgspec.msgpack.encode(self._records),
            "keys": b"".join(self._keys),
            "names": np.array(self._names, "<u8").tobytes(),
        }
        originals, self._originals = self._originals, bytearray()
        self._written += len(self._pixels) + len(originals)
        self._records, self._keys, self._names, self._pixels = [], [], [], bytearray()
        try:
            self._writing = self._filling, self._thread.submit(self._write_pair, values, originals)
        except RuntimeError:
            raise shortages.Shortage(shortages.Resource.PROCESSES) from None
        self._filling, self._next = self._next, self._next + 1

    def _write_pair(self, values: shards.Values, originals: bytearray) -> Shard:
        behind = self._write({"pixels": originals}) if originals else None
        self._offer(shard := replace(self._write(values), originals=behind))
        return shard

    def _wait(self) -> None:
        if self._writing is not None:
            (number, written), self._writing = self._writing, None
            self.homes[number] = written.result()

    def finish(self) -> None:
        if self._records:
            self._start_writing()
        self._wait()

    def close(self) -> None:
        self._thread.shutdown()
