"""What became of each of a table's tasks. Records wait in a file, so that memory stays small."""

import contextlib
import tempfile
from pathlib import Path

import msgspec
import numpy as np

from loader_server.codecs.settings import Settings
from loader_server.store.pixel_shards import Keys, PixelShards, name_hash
from loader_server.store.staging import Stage
from loader_server.store.tasks import Encoded, Failed, Work

_RECORD = msgspec.msgpack.Decoder(Encoded)


class Results:
    """`homes` has each task's shard of pixels, by number, or -1 if it has no record."""

    def __init__(self, work: Work, folder: Path | None = None) -> None:
        self._file, self._end = tempfile.TemporaryFile(dir=folder), 0  # noqa: SIM115
        self._starts, self._lengths = np.zeros(len(work), np.int64), np.zeros(len(work), np.int32)
        self.homes = np.full(len(work), -1, np.int32)
        self.failures: dict[int, Failed] = {}

    def keep(self, task: int, record: Encoded, home: int) -> None:
        """Its blobs are in the shard of this number."""
        length = self._file.write(msgspec.msgpack.encode(record))
        self._starts[task], self._lengths[task], self.homes[task] = self._end, length, home
        self._end += length

    def records(self, tasks: np.ndarray) -> list[Encoded]:
        """Once all are in."""
        found = []
        for start, length in zip(
            self._starts[tasks].tolist(), self._lengths[tasks].tolist(), strict=True
        ):
            self._file.seek(start)
            found.append(_RECORD.decode(self._file.read(length)))
        return found

    def close(self) -> None:
        self._file.close()


class Stored(Results):
    """The results of a build, whose blobs go into its stage."""

    def __init__(self, work: Work, settings: Settings, stage: Stage) -> None:
        super().__init__(work, stage.path)
        self._work, self.keys = work, Keys(work.fields, settings)
        self.pixels = PixelShards(stage.write, offer=stage.offer)

    def add(self, task: int, record: Encoded, data: memoryview) -> None:
        key = self.keys(record.digests, self._work.subjects(task))
        self.keep(task, *self.pixels.add(record, data, key, name_hash(self._work.name(task))))

    def close(self) -> None:
        self.pixels.close()
        with contextlib.suppress(OSError):  # On a full disk, what is still buffered has no use.
            super().close()
