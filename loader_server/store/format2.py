"""Read a manifest's shards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.fields.kind import LabelKind
from loader_server.fields.table import having
from loader_server.sources.table import Problem
from loader_server.store import manifest as manifests
from loader_server.store import shards, versions
from loader_server.store.leases import Lease
from loader_server.store.manifest import Manifest, Shard
from loader_server.store.mapping import Mapping, check_count
from loader_server.store.reader import Rows, Store, read_problems

DIGEST = np.dtype("V16")
_ALWAYS_VERIFIED = 16 << 20


class ShardedStore(Store):
    """Shards are numbered with those of the index first. A worker has no lease of its own."""

    def __init__(self, folder: Path, manifest: bytes, lease: Lease | None) -> None:
        listing = manifests.decode(manifest, folder)
        super().__init__(folder, listing.description)
        self.manifest, self._lease = manifest, lease
        self.descriptor = lease.descriptor if lease else -1
        pixels = sorted(listing.pixels, key=lambda shard: shard.id)
        served = [*listing.index, *pixels]
        check_count(folder, len(served))
        mapping = Mapping([shard.size for shard in served])
        self.map, self.memory = mapping.map, mapping.memory
        # Where each shard's rows or pixels start, and where its text does.
        self._starts, self._text_starts = mapping.starts.copy(), mapping.starts.copy()
        for number, shard in enumerate(served):
            with self._reading(shard) as file, file.open("rb", 0) as opened:
                contents = shards.read_contents(opened.fileno(), shard)
                mapping.put(number, opened.fileno(), shard.size)
            self._starts[number] += contents["rows" if shard.samples else "pixels"].offset
            self._text_starts[number] += contents["text"].offset if shard.samples else 0
        self._seal_words = (mapping.starts + [shard.offset for shard in served]) // 8
        self._seals = np.array([shard.checksum for shard in served], np.uint64)
        self._words = self.memory.view(np.uint64)
        self._ids = np.array([shard.id for shard in pixels], np.uint64)
        counts = np.array([shard.samples for shard in listing.index])
        self._ends, width = np.cumsum(counts), self.layout.dtype.itemsize
        # Row i lies at `i * width` from its shard's base, and a row starts at every byte here.
        self._bases = self._starts[: len(counts)] - (self._ends - counts) * width
        self._any_row = np.ndarray(len(self.memory) - width + 1, f"V{width}", self.map, 0, (1,))
        self._decoders = [
            (field.name, decode)
            for field, kind in having(self.schema, LabelKind)
            if (decode := kind.decoder(field))
        ]

    @property
    def listing(self) -> Manifest:
        """Decoded anew, so that a worker keeps no object for each shard."""
        return manifests.decode(self.manifest, self.folder)

    @contextlib.contextmanager
    def _reading(self, shard: Shard) -> Iterator[Path]:
        file = versions.shard_file(self.folder, shard)
        try:
            yield file
        except shards.BadShard as error:
            raise self.damaged(f"its shard {shard.file_name} {error}") from None
        except FileNotFoundError:
            raise self.damaged(f"its shard {shard.file_name} is missing") from None
        except OSError as error:
            unreadable = LoaderError(f"{printable(file)} cannot be read: {error.strerror}.")
            raise shortages.stated_by(error) or unreadable from None

    def values(self, shard: Shard, *names: str) -> list[bytes]:
        with self._reading(shard) as file:
            return list(shards.read_values(file, shard, names))

    def close(self) -> None:
        if hasattr(self, "map"):
            del self.map, self.memory, self._words, self._any_row
        if self._lease is not None:
            self._lease.release()
            self._lease = None
            versions.sweep(self.folder)

    def renew(self) -> None:
        if self._lease is not None:
            self._lease.renew()

    def rows(self, indices: np.ndarray) -> Rows:
        touched = np.empty((len(indices), 1 + self.layout.blobs_a_row), np.int64)
        touched[:, 0] = own = self._ends.searchsorted(indices, "right")
        places = self._bases.take(own) + indices * self.layout.dtype.itemsize
        records = self._any_row[places].view(self.layout.dtype)
        blobs = records["blobs"]
        touched[:, 1:] = homes = self._ids.searchsorted(blobs["shard"]) + len(self._ends)
        blobs["offset"] += self._starts.take(homes, mode="clip")
        for name, decode in self._decoders:
            records["labels"][name] = decode(records["labels"][name])
        return Rows(indices, records, touched)

    def spans(self, rows: Rows, place: int) -> np.ndarray:
        return rows.records["texts"][:, place] + self._text_starts.take(rows.shards[:, :1])

    def check_unchanged(self, rows: Rows) -> None:
        found = self._words.take(self._seal_words.take(rows.shards, mode="clip"))
        if (found != self._seals.take(rows.shards, mode="clip")).any():
            raise self.damaged("a shard was overwritten while it was being served")

    def verify_index(self) -> None:
        """A large one is read again only after a change to its files, or after a reboot."""
        index = self.listing.index
        note = paths.runtime_folder() / f"{xxhash.xxh3_64_hexdigest(bytes(self.folder))}.verified"
        state = self._state_of(index) if sum(x.size for x in index) > _ALWAYS_VERIFIED else b""
        with contextlib.suppress(OSError):
            if state and note.read_bytes() == state:
                return
        for shard in index:
            self.values(shard, "rows", "text")
        if state:
            note.write_bytes(state)

    def _state_of(self, some: list[Shard]) -> bytes:
        digest = xxhash.xxh3_128()
        for shard in some:
            with self._reading(shard) as file:
                found = file.stat()
            digest.update(f"{shard.name} {found.st_ino} {found.st_ctime_ns}".encode())
        return digest.digest()

    def verify_files(self) -> None:
        for shard in self.listing.shards:
            with self._reading(shard) as file:
                if shards.checksum_of_file(file) != shard.name:
                    raise shards.BadShard("fails its checksum")

    def files(self) -> list[Path]:
        return [versions.shard_file(self.folder, shard) for shard in self.listing.shards]

    def size(self) -> int:
        return len(self.manifest) + sum(shard.size for shard in self.listing.shards)

    def problems(self) -> list[Problem]:
        return read_problems(*self.values(self.listing.report, "problems"))

    def dropped_boxes(self) -> list[Problem]:
        if not self.description.dropped:
            return []
        return read_problems(*self.values(self.listing.report, "dropped"))

    def sources(self) -> Iterator[tuple[list[bytes], np.ndarray, np.ndarray]]:
        """References with their versions, and the digests of those that are samples' files."""
        for shard in self.listing.sources:
            references, numbers, digests = self.values(shard, "references", "versions", "digests")
            yield (
                references.split(b"\0"),
                np.frombuffer(numbers, "<u8"),
                np.frombuffer(digests, DIGEST),
            )

    def watched(self) -> Iterator[tuple[bytes, int]]:
        for references, numbers, _ in self.sources():
            yield from zip(references, numbers.tolist(), strict=True)
