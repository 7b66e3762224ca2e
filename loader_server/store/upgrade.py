"""Copy a store of format 1 into the current format, in the cache. The original is only read.

Such a store is one LMDB file with a trailer, which finds a header. That has the offsets of the
index's columns. Its blobs are copied as they are, so it serves the same pixels as ever.
"""

import contextlib
import itertools
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.errors import LoaderError
from loader_client.protocol.fields import Field, Schema
from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import LabelKind, PixelKind
from loader_server.fields.mask import THRESHOLDS
from loader_server.fields.mirror import Mirror
from loader_server.fields.table import ROLES
from loader_server.kernels.records import BLOB
from loader_server.problems import as_utf8
from loader_server.storage.objects import naming_unreadable, open_local
from loader_server.storage.walk import foreign_lmdb
from loader_server.store import index
from loader_server.store.encode import ALIGNMENT, Encoded, PixelShards
from loader_server.store.manifest import Damaged, Description, Manifest, RowLayout
from loader_server.store.staging import BuildStage

DATA, _MARKER = "data.mdb", "loader-server.store"
# After LMDB's last page come a magic word, the format, and the header's offset, size and checksum.
_MAGIC = b"loader-server store\0\0\0\0\0"
_TRAILER = struct.Struct("<24sQQQQ72x")
# A sample has its original size, and then the numbers of its blobs, or -1.
_COLUMNS = ("width", "height", "whole", "crop", "mask", "target")
_RECORDS = {"samples": np.dtype(("<i4", len(_COLUMNS))), "blobs": BLOB}
# These are the format's words for each pixel field, and for the names of each label.
_PIXELS = {"image": "whole", "target_image": "target", "mask": "mask"}
_NAMES = {"landmarks": "keypoint_names", "label": "classes"}
_NAMES |= {"attributes": "attribute_names", "values": "value_names"}
_ROWS_A_SHARD = 1 << 14
_Arrays = dict[str, np.ndarray]


class _Format1Header(msgspec.Struct):
    file_size: int
    fingerprint: str
    arrays: dict[str, tuple[int, str, tuple[int, ...], int]]
    settings: dict[str, object]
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


def is_ours(folder: Path) -> bool:
    """Return whether the folder holds a store of format 1, even a damaged one."""
    with contextlib.suppress(LoaderError):
        return bool((folder / _MARKER).exists() or read_header(folder / DATA))
    return False


def read_header(file: Path) -> _Format1Header:
    with naming_unreadable(file), open_local(str(file)) as opened:
        end = os.fstat(opened.fileno()).st_size - _TRAILER.size
        trailer = os.pread(opened.fileno(), _TRAILER.size, max(end, 0))
        if end < 0 or not trailer.startswith(_MAGIC):
            # Deleting the file is advised only if a marker says that it is ours.
            is_ours = (file.parent / _MARKER).exists()
            raise Damaged(file, "it is cut short") if is_ours else foreign_lmdb(str(file.parent))
        *_, offset, size, checksum = _TRAILER.unpack(trailer)
        data = os.pread(opened.fileno(), size, offset) if offset + size <= end else b""
    if not data or xxhash.xxh3_64_intdigest(data) != checksum:
        raise Damaged(file, "its header fails its checksum")
    header = msgspec.convert(json.loads(data), _Format1Header)
    if header.file_size != end:
        raise Damaged(file, "its size is not the one that its header states")
    return header


def copy(file: Path, header: _Format1Header, stage: BuildStage) -> Manifest:
    memory, arrays = np.memmap(file, mode="r").view(np.ndarray), {}

    def checked(offset: int, size: int, checksum: int) -> memoryview:
        if xxhash.xxh3_64_intdigest(data := memory[offset : offset + size].data) != checksum:
            raise Damaged(file, f"its bytes from {offset} on fail their checksum")
        return data

    for name, (offset, dtype, shape, checksum) in header.arrays.items():
        arrays[name] = np.ndarray(shape, _RECORDS.get(name) or np.dtype(dtype), memory, offset)
        checked(offset, arrays[name].nbytes, checksum)
    blobs, pixels = arrays["blobs"].copy(), PixelShards(stage.path, header.file_size)
    numbers = np.empty(len(blobs), np.int64)
    for number in range(len(blobs)):
        blob = Blob._make(blobs.item(number))
        data = bytes(checked(*blob[:3])) + bytes(-blob.size % ALIGNMENT)
        record = Encoded(0, len(data), (0, 0), [blob._replace(offset=0)], [], [])
        record, numbers[number] = pixels.add(record, data, bytes(16))
        blobs["offset"][number] = record.start
    homes, description, of_rows = pixels.finish(), _describe(header, arrays), []
    layout = RowLayout(Schema(description.schema), description.settings)
    roles = [_PIXELS[name] for name in layout.blobs] + (["crop"] if layout.crop else [])
    path_ends = np.append(0, arrays["path_ends"]).astype(np.int64)
    for start in range(0, description.count, _ROWS_A_SHARD):
        samples = arrays["samples"][part := slice(start, start + _ROWS_A_SHARD)]
        rows = np.zeros(len(samples), layout.dtype)
        used = samples[:, [_COLUMNS.index(role) for role in roles]]
        index.set_blobs(rows["blobs"], blobs.take(used))
        rows["blobs"]["size"] *= used >= 0
        rows["size"] = samples[:, :2]
        rows["split"] = arrays["split"][part] if "split" in arrays else -1
        for name in layout.labels:
            rows["labels"][name] = arrays[name][part]
        spans = itertools.pairwise(path_ends[start : part.stop + 1].tolist())
        paths = [arrays["path_text"][first:stop].tobytes() for first, stop in spans]
        of_rows.append(stage.write(index.of_rows(rows, [paths], numbers[used], homes), len(rows)))
    report = stage.write({"problems": arrays["problems"].tobytes()})
    return Manifest(description, of_rows, list(dict.fromkeys(homes)), [], report)


def _fields(header: _Format1Header, arrays: _Arrays) -> Iterator[Field]:
    readings = {threshold: reading for reading, threshold in THRESHOLDS.items()}
    kept = "whole", header.settings["second"]
    for name, role in ROLES.items():
        if isinstance(kind := role.kind, LabelKind) and name in arrays:
            names = list(map(as_utf8, header.names.get(_NAMES.get(name, ""), [])))
            field = kind.field(name, arrays[name], names, role.drawn)
            if name == "label":
                field = replace(field, span=(int(arrays[name].min()), header.num_classes))
            yield field
        elif isinstance(kind, PixelKind) and _PIXELS.get(name, "") in kept:
            yield role.pixel_field(name, readings[header.mask_threshold] if name == "mask" else "")


def _describe(header: _Format1Header, arrays: _Arrays) -> Description:
    altered = {"shrunk": header.shrunk, "recompressed": header.recompressed}
    return Description(
        fingerprint=header.fingerprint,
        count=len(arrays["samples"]),
        schema=tuple(_fields(header, arrays)),
        settings=msgspec.convert(header.settings, Settings),
        mirror=header.mirror,
        has_splits="split" in arrays,
        extremes=[sample for _, sample in index.extents(arrays["samples"])],
        altered=[word for word, holds in altered.items() if holds],
        skipped=header.skipped,
        source_format=header.source_format,
        roles={},
        notes=list(map(as_utf8, header.notes)),
        recipe=header.recipe,
    )
