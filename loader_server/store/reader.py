"""One version of a store, mapped and never turned into Python objects."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash

from loader_client.protocol import paths, shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import BOXES, Schema
from loader_server import machine
from loader_server.fields import instances
from loader_server.fields.classes import BLANK_CLASS, Classes
from loader_server.fields.kind import BLANK_BYTES, LabelKind
from loader_server.fields.objects import BoxList
from loader_server.fields.table import OBJECTS, having
from loader_server.messages import megabytes
from loader_server.problems import Problem
from loader_server.store import manifest as manifests
from loader_server.store import shards, versions
from loader_server.store.layout import RowLayout
from loader_server.store.leases import Lease
from loader_server.store.manifest import Damaged, Manifest, Shard
from loader_server.store.mapping import Mapping, check_count
from loader_server.store.stamps import STAMP, Stamps

_ALWAYS_VERIFIED = 16 << 20
_PIECE_BYTES = 1 << 19
_SMALLER = {
    "raw": "--encoding blocks is a quarter of the size, and --encoding jpeg a ninth.",
    "blocks": "--encoding jpeg is half the size.",
    "original": "--encoding jpeg with a --max-side is usually smaller.",
}


class StoredRows(NamedTuple):
    """Some samples. Blobs' offsets count in `Store.memory`. `shards` are those that they touch."""

    indices: np.ndarray
    records: np.ndarray
    shards: np.ndarray


class Store:
    """Keeps its version from being deleted until it is closed. A worker has no lease of its own.

    Shards are numbered with those of the index first.

    Attributes:
        descriptor: Whoever holds a copy of it keeps the version too.
        manifest: With the folder, this is what a worker opens the same version from.
        verified: For each index shard and then each blob, the stamp under which it has passed its
            checksum, or 0. A server's workers share it.
    """

    def __init__(self, folder: Path, manifest: bytes, lease: Lease | None) -> None:
        listing = manifests.decode(manifest, folder)
        self.folder, self.manifest, self._lease = folder, manifest, lease
        self.description = description = listing.description
        self.fingerprint, self.schema = description.fingerprint, Schema(description.schema)
        self.layout = RowLayout(self.schema, description.settings)
        self.descriptor = lease.descriptor if lease else -1
        pixels = sorted(manifests.with_originals(listing.pixels), key=lambda shard: shard.id)
        served = [*listing.index, *pixels]
        check_count(folder, len(served))
        mapping = Mapping([shard.size for shard in served])
        self.map, self.memory = mapping.map, mapping.memory
        # Where each shard's rows or pixels start, and where its text does.
        self._starts, self._text_starts = mapping.starts.copy(), mapping.starts.copy()
        self.stamps = Stamps(folder, len(served))
        for number, shard in enumerate(served):
            with self._reading(shard) as file, file.open("rb", 0) as opened:
                self.stamps.add(file, shard, os.fstat(opened.fileno()))
                contents = shards.read_contents(opened.fileno(), shard)
                mapping.put(number, opened.fileno(), shard.size)
            self._starts[number] += contents["rows" if shard.samples else "pixels"].offset
            self._text_starts[number] += contents["text"].offset if shard.samples else 0
        self._files = np.column_stack([mapping.starts, [shard.size for shard in served]])
        self.first_blob = first = len(listing.index)
        self.verified = np.zeros(first + description.count * self.layout.blobs_a_row, STAMP)
        self.verified[:first] = self.stamps.values[:first]  # `verify_index` answers for these.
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

    def __len__(self) -> int:
        return self.description.count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        """Show other machines that the version is in use. Call it at least once a minute."""
        if self._lease is not None:
            self._lease.renew()

    def rows(self, indices: np.ndarray) -> StoredRows:
        touched = np.empty((len(indices), 1 + self.layout.blobs_a_row), np.int64)
        touched[:, 0] = own = self._ends.searchsorted(indices, "right")
        places = self._bases.take(own) + indices * self.layout.dtype.itemsize
        records = self._any_row[places].view(self.layout.dtype)
        self._check_index(own)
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
        """Look at the shards first too, since touching a cut one would end the server itself."""
        self.stamps.renew(self._ends.searchsorted(indices, "right"))
        return self.rows(indices)

    def texts(self, rows: StoredRows, place: int) -> list[bytes]:
        texts = [self.map[start:stop] for start, stop in self.spans(rows, place).tolist()]
        self._check_index(rows.shards[:, 0])
        return texts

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
        """Check what neither `verify_index` nor the blobs' checksums cover."""
        for shard in self.listing.shards:
            with self._reading(shard) as file:
                if shards.checksum_of_file(file) != shard.name:
                    raise shards.BadShard("fails its checksum")

    def files(self) -> list[Path]:
        return [versions.shard_file(self.folder, shard) for shard in self.listing.shards]

    def size(self) -> int:
        return len(self.manifest) + sum(shard.size for shard in self.listing.shards)

    def problems(self) -> list[Problem]:
        return _read_problems(*self.values(self.listing.report, "problems"))

    def dropped_boxes(self) -> list[Problem]:
        if not self.description.dropped:
            return []
        return _read_problems(*self.values(self.listing.report, "dropped"))

    def watched(self) -> Iterator[tuple[bytes, int]]:
        """Yield the references that it was built from, with the versions that they had."""
        for shard in self.listing.sources:
            yield from watched_in(*self.values(shard, "references", "versions"))

    def damaged(self, what: str) -> Damaged:
        return Damaged(self.folder, what)

    def notes_on_size(self) -> list[str]:
        """Return a warning, if this job cannot keep in memory what training reads."""
        listing, settings = self.listing, self.description.settings
        size = sum(shard.size for shard in listing.index + listing.pixels)
        memory = machine.usable_memory()
        if size <= memory:
            return []
        cure = _SMALLER.get(settings.encoding, "a lower --max-side or --quality makes it smaller.")
        return [
            f"Training reads {megabytes(size)} of the store, and this job has {megabytes(memory)} "
            f"of memory, so every epoch reads from the disk. If the trainer waits for it: {cure}"
        ]

    def pieces(self) -> Iterator[StoredRows]:
        """All rows, a few at a time, so that memory stays flat."""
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
            is_blank = (stops - starts == 1) & (
                self.memory.take(starts, mode="clip") == BLANK_BYTES[0]
            )
            self._check_index(rows.shards[:, 0])
            return np.asarray(is_blank)
        cells = rows.records["labels"][key].reshape(len(rows.indices), -1)
        return np.any(np.isnan(cells) if cells.dtype.kind == "f" else cells == BLANK_CLASS, axis=1)

    def blanks_in(self, key: str) -> np.ndarray:
        return np.concatenate([self.is_blank(rows, key) for rows in self.pieces()])

    def boxes(self, rows: StoredRows) -> BoxList:
        """Only of a store that has them."""
        (field,) = self.schema.of_kind(OBJECTS.name)
        boxes = OBJECTS.decode(field, self.texts(rows, self.layout.boxes or 0))
        if self._number_box_classes:
            boxes.records["label"] = self._number_box_classes(boxes.records["label"])
        return boxes

    def masks(self, rows: StoredRows) -> np.ndarray:
        """Return the mask of each of these samples' boxes, or None where a box has none."""
        samples = map(instances.decode_masks, self.texts(rows, self.layout.masks or 0))
        return np.fromiter(itertools.chain.from_iterable(samples), object)

    @functools.cached_property
    def _number_box_classes(self) -> Callable[[np.ndarray], np.ndarray] | None:
        return Classes().decoder(*self.schema.of_kind(OBJECTS.name))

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
    """The samples' paths, as they were listed."""
    return store.texts(store.rows_with_care(np.fromiter(indices, np.int64)), 0)


def watched_in(references: bytes, versions: bytes) -> Iterator[tuple[bytes, int]]:
    return zip(references.split(b"\0"), np.frombuffer(versions, "<u8").tolist(), strict=True)


def _read_problems(data: bytes) -> list[Problem]:
    return [Problem(*fields) for fields in json.loads(data)]
