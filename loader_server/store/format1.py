"""Read release 1's stores, and give them a schema.

Such a store is one LMDB file with a trailer. Its header has the offsets of its index's columns.
"""

import contextlib
import fcntl
import json
import mmap
import os
import struct
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.fields import Field
from loader_server import locks
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.mask import THRESHOLDS
from loader_server.fields.table import ROLES
from loader_server.kernels.records import BLOB
from loader_server.sources.formats import foreign
from loader_server.sources.mirror import Mirror
from loader_server.sources.table import Problem
from loader_server.store.layout import extents, set_blobs
from loader_server.store.manifest import FORMAT, Damaged, Description, NewerStore
from loader_server.store.reader import Rows, Store, read_problems

DATA, MARKER, BUILDING = "data.mdb", "loader-server.store", "building.mdb"
SUPERSEDED = "superseded"
# After LMDB's last page: magic, format, and the header's offset, size and checksum.
MAGIC = b"loader-server store\0\0\0\0\0"
TRAILER = struct.Struct("<24sQQQQ72x")

# A sample's original size, and the numbers of its blobs, or -1.
_COLUMNS = ("width", "height", "whole", "crop", "mask", "target")
# What the format calls each pixel field, and the names of each label.
PIXELS = {"image": "whole", "target_image": "target", "mask": "mask"}
_NAMES = {
    "landmarks": "keypoint_names",
    "label": "classes",
    "attributes": "attribute_names",
    "values": "value_names",
}


class OldSettings(msgspec.Struct, frozen=True):
    """In the order in which they make a task's key."""

    encoding: str
    automatic: bool
    quality: int
    max_side: int
    subject_side: int
    subject_margin: float
    fractions: bool
    second: str | None
    mask_values: str


class _Header(msgspec.Struct):
    format: int
    file_size: int
    fingerprint: str
    arrays: dict[str, tuple[int, str, tuple[int, ...], int]]
    settings: OldSettings
    names: dict[str, list[str]]
    num_classes: int
    mirror: Mirror
    mask_threshold: int
    shrunk: bool
    recompressed: bool
    source_format: str
    notes: list[str]
    skipped: int
    recipe: str


class SingleFileStore(Store):
    """Owns a descriptor of the file, and through it a shared lock that keeps the version."""

    manifest = b""

    def __init__(self, file: Path, descriptor: int | None = None) -> None:
        self.file = file
        try:
            flags = os.O_RDONLY | os.O_NONBLOCK
            self.descriptor = os.open(file, flags) if descriptor is None else descriptor
        except OSError as error:
            raise LoaderError(f"{printable(file)} cannot be read: {error.strerror}.") from None
        self._release = weakref.finalize(self, os.close, self.descriptor)
        try:
            self._trailer, self.header = _read_header(file, self.descriptor)
            locks.lock(self.descriptor, fcntl.LOCK_SH)
        except BaseException:
            self._release()
            raise
        # A mapping keeps a copy of its descriptor, lock included, until its last array is gone.
        self.map = mmap.mmap(self.descriptor, 0, prot=mmap.PROT_READ)
        self.memory = np.frombuffer(self.map, np.uint8)
        records = {"samples": np.dtype(("<i4", len(_COLUMNS))), "blobs": BLOB}
        self.arrays = {
            name: np.ndarray(shape, records.get(name) or np.dtype(dtype), self.memory, offset)
            for name, (offset, dtype, shape, _) in self.header.arrays.items()
        }
        super().__init__(file.parents[file.parent.name == SUPERSEDED], self._describe())

    def _fields(self) -> Iterator[Field]:
        header = self.header
        for name, (kind, drawn, _) in ROLES.items():
            if isinstance(kind, LabelKind) and name in self.arrays:
                names = header.names.get(_NAMES.get(name, ""), [])
                names = [each.encode(errors="backslashreplace").decode() for each in names]
                field = kind.field(name, self.arrays[name], names, drawn)
                if name == "label":
                    field = replace(field, span=(int(self.arrays[name].min()), header.num_classes))
                yield field
            elif isinstance(kind, PixelKind) and PIXELS.get(name, "") in (
                "whole",
                header.settings.second,
            ):
                readings = {threshold: reading for reading, threshold in THRESHOLDS.items()}
                yield kind.field(name, drawn, readings[header.mask_threshold] * (name == "mask"))

    def _describe(self) -> Description:
        header = self.header
        return Description(
            fingerprint=header.fingerprint,
            count=len(self.arrays["samples"]),
            schema=tuple(self._fields()),
            settings=msgspec.convert(msgspec.structs.asdict(header.settings), Settings),
            mirror=header.mirror,
            has_splits="split" in self.arrays,
            extremes=[at for _, at in extents(self.arrays["samples"])],
            altered=["shrunk"] * header.shrunk + ["recompressed"] * header.recompressed,
            skipped=header.skipped,
            source_format=header.source_format,
            roles={},
            notes=header.notes,
            recipe=header.recipe,
        )

    def close(self) -> None:
        if self._release.alive:
            self._release()
            del self.map, self.memory, self.arrays
            sweep(self.folder)

    def renew(self) -> None:
        """The open file outlives its name."""

    def rows(self, indices: np.ndarray) -> Rows:
        arrays, records = self.arrays, np.zeros(len(indices), self.layout.dtype)
        samples = arrays["samples"].take(indices, axis=0)
        roles = [PIXELS[name] for name in self.layout.blobs] + ["crop"] * bool(self.layout.crop)
        numbers = samples.take([*map(_COLUMNS.index, roles)], axis=1)
        blobs = records["blobs"]
        set_blobs(blobs, arrays["blobs"].take(numbers))
        blobs["size"] *= numbers >= 0
        records["size"] = samples[:, :2]
        if "split" in arrays:
            records["split"] = arrays["split"].take(indices)
        for name in self.layout.labels:
            records["labels"][name] = arrays[name].take(indices, axis=0)
        return Rows(indices, records, indices)

    def spans(self, rows: Rows, place: int) -> np.ndarray:
        ends = self.arrays["path_ends"]
        starts = np.where(rows.indices > 0, ends[rows.indices - 1], 0)
        return np.stack([starts, ends[rows.indices]], 1) + self.header.arrays["path_text"][0]

    def check_unchanged(self, rows: Rows) -> None:
        if os.pread(self.descriptor, TRAILER.size, self.header.file_size) != self._trailer:
            raise self.damaged("it was overwritten while it was being served")

    def verify_index(self) -> None:
        for name, (offset, *_, checksum) in self.header.arrays.items():
            if not self.is_intact(offset, self.arrays[name].nbytes, checksum):
                raise self.damaged(f"its index of {name} fails its checksum")

    def verify_files(self) -> None:
        """The format has no checksum of the whole file."""

    def files(self) -> list[Path]:
        return [self.file]

    def problems(self) -> list[Problem]:
        return read_problems(self.arrays["problems"].tobytes())

    def watched(self) -> Iterator[tuple[bytes, int]]:
        paths = self.arrays["watch_paths"].tobytes().split(b"\0")
        return zip(paths, self.arrays["watch_stamps"].tolist(), strict=False)


def _read_header(file: Path, descriptor: int) -> tuple[bytes, _Header]:
    end = os.fstat(descriptor).st_size - TRAILER.size
    try:
        trailer = os.pread(descriptor, TRAILER.size, max(end, 0))
    except OSError as error:
        raise Damaged(file, f"it cannot be read ({error.strerror})") from None
    if end < 0 or not trailer.startswith(MAGIC):
        if (file.parent / MARKER).exists() or file.parent.name == SUPERSEDED:
            raise Damaged(file, "it is cut short")
        raise _unmarked(file, end + TRAILER.size)
    _, version, offset, size, checksum = TRAILER.unpack(trailer)
    if version > FORMAT:
        raise NewerStore(file, version)
    data = os.pread(descriptor, size, offset) if offset + size <= end else b""
    if not data or xxhash.xxh3_64_intdigest(data) != checksum:
        raise Damaged(file, "its header fails its checksum")
    header = msgspec.convert(json.loads(data), _Header)
    if header.file_size != end or header.format != version:
        raise Damaged(file, "its size or format is not the one that its header states")
    return trailer, header


def _unmarked(file: Path, size: int) -> LoaderError:
    """Nothing says that this file is ours, so the advice must not cost its owner anything."""
    import lmdb

    options = {"subdir": False, "readonly": True, "lock": False}
    with contextlib.suppress(lmdb.Error), lmdb.open(str(file), **options) as environment:
        # Only the first pages are read, as a cut file would end the process.
        if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] <= size:
            return foreign.not_ours(str(file.parent))
    return LoaderError(
        f"The store {printable(file)} is damaged: it is cut short, or was not made by "
        "loader-server. Copy it again. Another tool's data goes through build_store."
    )


def superseded(folder: Path, fingerprint: str = "[0-9a-f]" * 32) -> list[Path]:
    return list((folder / SUPERSEDED).glob(f"{fingerprint}-[0-9]*.mdb"))


def retire(folder: Path, fingerprint: str | None) -> None:
    """Format 2 has replaced the file, if it had one that could be read. Release 1 now keeps out."""
    if fingerprint is not None:
        with contextlib.suppress(FileNotFoundError):  # Another builder was first.
            (folder / SUPERSEDED).mkdir(exist_ok=True)
            (folder / DATA).rename(folder / SUPERSEDED / f"{fingerprint}-{time.time_ns()}.mdb")
    for name in (DATA, BUILDING, MARKER) if (folder / MARKER).exists() else ():
        (folder / name).unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    """Delete the superseded files that nobody reads."""
    # Another reader may sweep at the same moment, and the store may be read-only.
    for file in superseded(folder):
        with contextlib.suppress(OSError):
            if not locks.is_locked(file):
                file.unlink()
