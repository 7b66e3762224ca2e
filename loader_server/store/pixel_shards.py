"""Pack encoded tasks into shards of pixels, with the keys by which a later build finds them."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
from msgspec.structs import replace

from loader_client.protocol import shortages
from loader_server.store import shards, staging
from loader_server.store.manifest import Shard
from loader_server.store.tasks import Encoded

# Shards grow with the store, because a process can map only some 65,000 files.
_LEAST_BYTES, _MOST_BYTES, _SHARDS = 16 << 20, 256 << 20, 4096
MOST_TASKS = 1 << 14


def usual_bytes(store_bytes: float) -> int:
    """Return the size of a shard of pixels in a store of this size."""
    return int(min(max(store_bytes / _SHARDS, _LEAST_BYTES), _MOST_BYTES))


def read_records(file: Path, shard: Shard) -> list[Encoded]:
    (records,) = shards.read_values(file, shard, ("records",))
    return msgspec.msgpack.decode(records, type=list[Encoded])


class PixelShards:
    """Shards in the order of their tasks. A thread writes one while the next one fills."""

    def __init__(self, stage: Path, store_bytes: float) -> None:
        self._stage, self._most_bytes = stage, 2 * usual_bytes(store_bytes)
        self._homes: list[Shard] = []
        self._records: list[Encoded] = []
        self._keys, self._pixels, self._originals = bytearray(), bytearray(), bytearray()
        self._writing: Future[Shard] | None = None
        self._thread = ThreadPoolExecutor(1)

    def keep(self, shard: Shard) -> int:
        """Append a shard that is there already, and return its number."""
        self.finish().append(shard)
        return len(self._homes) - 1

    def add(self, record: Encoded, data: bytes | memoryview, key: bytes) -> tuple[Encoded, int]:
        """Return the record as it lies in its shard, and that shard's number."""
        record = replace(record, start=len(self._pixels), original_start=len(self._originals))
        home, quick = len(self._homes) + bool(self._writing), record.length - record.original_length
        self._records.append(record)
        self._keys += key
        self._pixels += memoryview(data)[:quick]
        self._originals += memoryview(data)[quick:]
        size = len(self._pixels) + len(self._originals)
        if size >= self._most_bytes or len(self._records) >= MOST_TASKS:
            self._start_writing()
        return record, home

    def _start_writing(self) -> None:
        self._wait()
        records = msgspec.msgpack.encode(self._records)
        values: shards.Values = {"pixels": self._pixels, "records": records, "keys": self._keys}
        try:
            self._writing = self._thread.submit(self._write, values, self._originals)
        except RuntimeError:
            raise shortages.Shortage(shortages.Resource.PROCESSES) from None
        self._keys, self._pixels, self._originals = bytearray(), bytearray(), bytearray()
        self._records = []

    def _write(self, values: shards.Values, originals: bytearray) -> Shard:
        behind = staging.write_into(self._stage, {"pixels": originals}) if originals else None
        shard = replace(staging.write_into(self._stage, values), originals=behind)
        staging.offer(self._stage, shard)
        return shard

    def _wait(self) -> None:
        if self._writing is not None:
            written, self._writing = self._writing, None
            self._homes.append(written.result())

    def finish(self) -> list[Shard]:
        """Write what is left, and return the shards by their numbers."""
        if self._records:
            self._start_writing()
        self._wait()
        return self._homes

    def close(self) -> None:
        self._thread.shutdown()
