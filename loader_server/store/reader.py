"""Read one version of a store, which is mapped and never turned into Python objects."""

import contextlib
import ctypes
import itertools
import json
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from loader_client.protocol import paths
from loader_client.protocol.errors import printable
from loader_client.protocol.fields import BOXES, Schema
from loader_server import machine
from loader_server.fields import instances
from loader_server.fields.classes import BLANK_CLASS, Classes
from loader_server.fields.kind import BLANK_BYTES, LabelKind
from loader_server.fields.objects import BoxList
from loader_server.fields.table import OBJECTS, having
from loader_server.messages import Failure, megabytes
from loader_server.problems import Problem
from loader_server.storage.objects import naming_unreadable
from loader_server.store import shards, versions
from loader_server.store.manifest import Damaged, Manifest, RowLayout
from loader_server.store.shards import Shard
from loader_server.store.stamps import STAMP, Stamps

_ALWAYS_VERIFIED, _PIECE_BYTES = 16 << 20, 1 << 19
_OTHER_MAPS = 3000  # A process needs these for libraries and slots.
_SHARED_AND_FIXED = mmap.MAP_SHARED | 0x10
_map = ctypes.CDLL(None, use_errno=True).mmap
_map.restype = ctypes.c_ssize_t
_map.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_SMALLER = {
    "raw": "--encoding blocks is a quarter of the size, and --encoding jpeg a ninth.",
    "blocks": "--encoding jpeg is half the size.",
    "jpeg": "a lower --max-side or --quality makes it smaller.",
    "original": "--encoding jpeg with a --max-side is usually smaller.",
}


class StoredRows(NamedTuple):
    """Some samples, with the shards that they touch. Blobs' offsets count in `Store.memory`."""

    indices: np.ndarray
    records: np.ndarray
    shards: np.ndarray


class Store(contextlib.AbstractContextManager["Store"]):
    """An open version, whose lease keeps it from being deleted. A worker has no lease of its own.

    Shards are numbered with those of the index first.

    Attributes:
        descriptor: Whoever holds a copy of it keeps the version too.
        manifest: With the folder, this is what a worker opens the same version from.
        verified: For each index shard and then each blob, the stamp under which it has passed its
            checksum, or 0. A server's workers share it.
    """

    def __init__(self, folder: Path, manifest: bytes, lease: versions.Lease | None) -> None:
        listing = Manifest.decode(manifest, folder)
        self.folder, self.manifest, self._lease = folder, manifest, lease
        self.description = description = listing.description
        self.fingerprint, self.schema = description.fingerprint, Schema(description.schema)
        self.layout = RowLayout(self.schema, description.settings)
        self.descriptor = lease.descriptor if lease else -1
        pixels = sorted(shards.with_originals(listing.pixels), key=lambda shard: shard.id)
        self._map_files([*listing.index, *pixels])
        self.first_blob = first = len(listing.index)
        self.verified = np.zeros(first + description.count * self.layout.blobs_a_row, STAMP)
        self.verified[:first] = self.stamps.values[:first]  # `verify_index` answers for these.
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
        self._box_decoders = list(map(Classes().decoder, self.schema.of_kind(OBJECTS.name)))

    def _map_files(self, served: list[Shard]) -> None:
        """Map the shards as one range of memory, with zeros behind it. No descriptor is kept."""
        with contextlib.suppress(OSError):
            most = int(Path("/proc/sys/vm/max_map_count").read_text())
            if (count := len(served)) + _OTHER_MAPS > most:
                raise Failure(
                    f"The store {printable(self.folder)} has {count} shards, and a process may map "
                    f"{most} files. Raise that: sysctl vm.max_map_count={2 * count + _OTHER_MAPS}"
                )
        sizes = np.array([shard.size for shard in served], np.int64)
        padded, opened = sizes + -sizes % mmap.PAGESIZE, []
        starts, size = np.cumsum(padded) - padded, int(padded.sum()) + mmap.PAGESIZE
        # Closing this unmaps the files that were put into it too.
        self.map = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory, self._words = (np.frombuffer(self.map, x) for x in (np.uint8, np.uint64))
        # These say where each shard's rows or pixels start, and where its text does.
        self._starts, self._text_starts = starts.copy(), starts.copy()
        for number, shard in enumerate(served):
            with self._reading(shard) as file, file.open("rb", 0) as stream:
                found = os.fstat(fd := stream.fileno())
                opened.append((bytes(file), shard.size, found.st_ino, found.st_ctime_ns))
                contents = shards.read_contents(fd, shard)
                address = self.memory.ctypes.data + int(starts[number])
                if _map(address, shard.size, mmap.PROT_READ, _SHARED_AND_FIXED, fd, 0) == -1:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self._starts[number] += contents["rows" if shard.samples else "pixels"].offset
            self._text_starts[number] += contents["text"].offset if shard.samples else 0
        self.stamps, self._files = Stamps(self.folder, opened), np.column_stack([starts, sizes])
        self._seal_words = (starts + [shard.offset for shard in served]) // 8
        self._seals = np.array([shard.checksum for shard in served], np.uint64)

    def __len__(self) -> int:
        return self.description.count

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def listing(self) -> Manifest:
        """Decode the manifest anew, so that a worker keeps no object for each shard."""
        return Manifest.decode(self.manifest, self.folder)

    @contextlib.contextmanager
    def _reading(self, shard: Shard) -> Iterator[Path]:
        with naming_unreadable(file := versions.shard_file(self.folder, shard)):
            try:
                yield file
            except (shards.BadShard, FileNotFoundError) as error:
                fault = "is missing" if isinstance(error, FileNotFoundError) else error
                raise self.damaged(f"its shard {shard.file_name} {fault}") from None

    def values(self, shard: Shard, *names: str) -> list[bytes]:
        with self._reading(shard) as file:
            return [shards.read_value(file, shard, name) for name in names]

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

    def rows(self, indices: np.ndarray) -> StoredRows:
        touched = np.empty((len(indices), 1 + self.layout.blobs_a_row), np.int64)
        touched[:, 0] = numbers = self._ends.searchsorted(indices, "right")
        places = self._bases.take(numbers) + indices * self.layout.dtype.itemsize
        records = self._any_row[places].view(self.layout.dtype)
        self._check_index(numbers)
        blobs = records["blobs"]
        touched[:, 1:] = homes = self._ids.searchsorted(blobs["shard"]) + len(self._ends)
        blobs["offset"] += self._starts.take(homes, mode="clip")
        for name, decode in self._decoders:
            records["labels"][name] = decode(records["labels"][name])
        return StoredRows(indices, records, touched)

    def spans(self, rows: StoredRows, place: int) -> np.ndarray:
        """Return where in `memory` each row's text at this place starts and stops."""
        return rows.records["texts"][:, place] + self._text_starts.take(rows.shards[:, :1])

    def look_at(self, numbers: np.ndarray) -> None:
        """Renew the stamps of these shards, after reading from them."""
        self.stamps.renew(numbers)
        # A network file system may keep old times for a while, but the seal comes with the data.
        is_other = self._words.take(self._seal_words.take(numbers)) != self._seals.take(numbers)
        if is_other.any():
            raise self.stamps.damaged(numbers[is_other.argmax()])

    def look_at_all(self) -> None:
        self.look_at(np.arange(len(self._seals)))

    def _check_index(self, numbers: np.ndarray) -> None:
        """Raise if what was just copied from these index shards may be wrong."""
        self.look_at(numbers)
        stamps = self.stamps.values
        for number in set(numbers[self.verified.take(numbers) != stamps.take(numbers)].tolist()):
            start, size = self._files[number]
            name = xxhash.xxh3_128_hexdigest(self.memory[start : start + size].data)
            if not self.stamps.file_name(number).startswith(name):
                raise self.stamps.damaged(number)
            self.verified[number] = stamps[number]

    def rows_with_care(self, indices: np.ndarray) -> StoredRows:
        """Return `rows`, but check the shards' sizes first, as reading a cut one is a SIGBUS."""
        self.stamps.renew(self._ends.searchsorted(indices, "right"))
        return self.rows(indices)

    def texts(self, rows: StoredRows, place: int) -> list[bytes]:
        texts = [self.map[start:stop] for start, stop in self.spans(rows, place).tolist()]
        self._check_index(rows.shards[:, 0])
        return texts

    def verify_index(self) -> None:
        """Check the index. A large one is read again only if its files change, or at a reboot."""
        index = self.listing.index
        note = paths.runtime_folder() / f"{xxhash.xxh3_64_hexdigest(bytes(self.folder))}.verified"
        self.stamps.renew(np.arange(len(index)))
        state = xxhash.xxh3_128_digest(self.manifest + self.stamps.values[: len(index)].tobytes())
        is_large = sum(shard.size for shard in index) > _ALWAYS_VERIFIED
        with contextlib.suppress(OSError):
            if is_large and note.read_bytes() == state:
                return
        for shard in index:
            self.values(shard, "rows", "text")
        if is_large:
            note.write_bytes(state)

    def verify_files(self) -> None:
        """Check what neither `verify_index` nor the blobs' checksums cover."""
        for shard in self.listing.shards:
            with self._reading(shard) as file:
                if shards.checksum_of_file(file) != shard.name:
                    raise shards.BadShard("fails its checksum")

    def files(self) -> list[Path]:
        return [versions.shard_file(self.folder, shard) for shard in self.listing.shards]

    def size(self) -> int:
        return len(self.manifest) + sum(shard.size for shard in self.listing.shards)

    def problems(self, name: str = "problems") -> list[Problem]:
        return [Problem(*fields) for fields in json.loads(*self.values(self.listing.report, name))]

    def dropped_boxes(self) -> list[Problem]:
        return self.problems("dropped") if self.description.dropped else []

    def watched(self) -> Iterator[tuple[bytes, int]]:
        """Yield the references that it was built from, with the versions that they had."""
        for shard in self.listing.sources:
            with self._reading(shard) as file:
                pairs = watched_in(file, shard)
            yield from pairs

    def damaged(self, what: str) -> Damaged:
        return Damaged(self.folder, what)

    def notes_on_size(self) -> list[str]:
        """Return a warning, if this job cannot keep in memory what training reads."""
        listing, memory = self.listing, machine.usable_memory()
        if (size := sum(shard.size for shard in listing.index + listing.pixels)) <= memory:
            return []
        cure = _SMALLER[self.description.settings.encoding]
        return [
            f"Training reads {megabytes(size)} of the store, and this job has {megabytes(memory)} "
            f"of memory, so every epoch reads from the disk. If the trainer waits for it: {cure}"
        ]

    def pieces(self) -> Iterator[StoredRows]:
        """Yield all rows, a few at a time, so that memory stays flat."""
        step = max(_PIECE_BYTES // self.layout.dtype.itemsize, 1)
        for start in range(0, len(self), step):
            yield self.rows_with_care(np.arange(start, min(start + step, len(self))))

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([rows.records["labels"][name].copy() for rows in self.pieces()])

    def is_blank(self, rows: StoredRows, key: str) -> np.ndarray:
        """Return which of these samples have a blank in a field that `Description.blanks` names."""
        if key in self.layout.blobs:
            return np.asarray(rows.records["blobs"]["size"][:, self.layout.blobs[key]] == 0)
        if place := self.layout.boxes if key == BOXES else self.layout.texts.get(key):
            starts, stops = self.spans(rows, place).T
            firsts = self.memory.take(starts, mode="clip")
            self._check_index(rows.shards[:, 0])
            return np.asarray((stops - starts == 1) & (firsts == BLANK_BYTES[0]))
        cells = rows.records["labels"][key].reshape(len(rows.indices), -1)
        return np.any(np.isnan(cells) if cells.dtype.kind == "f" else cells == BLANK_CLASS, axis=1)

    def blanks_in(self, key: str) -> np.ndarray:
        return np.concatenate([self.is_blank(rows, key) for rows in self.pieces()])

    def boxes(self, rows: StoredRows) -> BoxList:
        (field,) = self.schema.of_kind(OBJECTS.name)
        boxes = OBJECTS.decode(field, self.texts(rows, self.layout.boxes or 0))
        if decode := self._box_decoders[0]:
            boxes.records["label"] = decode(boxes.records["label"])
        return boxes

    def masks(self, rows: StoredRows) -> np.ndarray:
        """Return the mask of each of these samples' boxes, or None where a box has none."""
        samples = map(instances.decode_masks, self.texts(rows, self.layout.masks or 0))
        return np.fromiter(itertools.chain.from_iterable(samples), object)

    def all_boxes(self) -> BoxList:
        return BoxList.concatenate([self.boxes(rows) for rows in self.pieces()])

    def splits(self) -> np.ndarray | None:
        if not self.description.has_splits:
            return None
        return np.concatenate([rows.records["split"].copy() for rows in self.pieces()])

    def is_intact(self, offset: int, size: int, checksum: int) -> bool:
        return xxhash.xxh3_64_intdigest(self.memory[offset : offset + size].data) == checksum

    def name_of(self, index: int) -> str:
        return printable(os.fsdecode(names_of(self, [index])[0]))


def names_of(store: Store, indices: Iterable[int]) -> list[bytes]:
    """Return the samples' paths, as they were listed."""
    return store.texts(store.rows_with_care(np.fromiter(indices, np.int64)), 0)


def watched_in(file: Path, shard: Shard) -> Iterator[tuple[bytes, int]]:
    """Return the references in a shard of sources, each with its version."""
    references, numbers = (shards.read_value(file, shard, x) for x in ("references", "versions"))
    return zip(references.split(b"\0"), np.frombuffer(numbers, "<u8").tolist(), strict=True)
