"""A shard is a plain LMDB database in one file, which never changes once it has its name.

LMDB never moves a value that has pages of its own, so the value `contents` gives the offset of each
other one, and reading needs no transaction. That lets us name pages to the kernel before they are
touched, and means that a damaged page can give a wrong checksum but never a wild pointer.
"""

import ctypes
import hashlib
import mmap
import os
import secrets
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from loader_server.workers.progress import preparing

# The checksum of `contents` stands before it, so that one word tells a shard from any other.
_SEAL = struct.Struct("<Q")
_PAGE_HEADER, _START_WRITING = 16, 2
Values = Mapping[str, bytes | bytearray | memoryview]


class Shard(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A manifest's entry for a shard, whose `name` is the checksum of its file.

    `offset`, `length` and `checksum` are those of the value `contents`. A shard of pixels may have
    a shard of `originals`, with the files behind its quick renditions.
    """

    name: str
    size: int
    offset: int
    length: int
    checksum: int
    samples: int = 0
    originals: "Shard | None" = None

    def __post_init__(self) -> None:
        if len(self.name) != 32 or self.name.strip("0123456789abcdef"):
            raise ValueError("a shard's name is 32 hexadecimal digits")

    @property
    def file_name(self) -> str:
        return f"{self.name}.mdb"

    @property
    def id(self) -> int:
        """Return the number by which a sample's row refers to this shard."""
        return int(self.name[:16], 16)


class ValueSpan(NamedTuple):
    offset: int
    size: int
    checksum: int


class BadShard(Exception):
    """A shard is damaged. The message is written to follow the shard's name."""


def with_originals(shards: Iterable[Shard | None]) -> list[Shard]:
    """Return these shards and their shards of originals, each once."""
    both = (x for shard in shards if shard for x in (shard, shard.originals) if x)
    return list(dict.fromkeys(both))


def checksum_of_file(file: Path) -> str:
    with file.open("rb", 0) as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()


def is_whole(file: Path, shard: Shard) -> bool:
    try:
        return checksum_of_file(file) == shard.name
    except FileNotFoundError:
        return False


def put_value(
    transaction: Any, page_size: int, key: bytes, value: bytes | bytearray | memoryview
) -> int:
    """Write the value and return its offset. LMDB's transaction must have `buffers=True`."""
    if len(value) < page_size:  # It would share a page with others, and be moved.
        value = bytes(value).ljust(page_size // 2 + 64, b"\0")
    transaction.put(key, value)
    address = np.frombuffer(transaction.get(key), np.uint8).ctypes.data
    # A page starts with its own number.
    return ctypes.c_uint64.from_address(address - _PAGE_HEADER).value * page_size + _PAGE_HEADER


def draft_in(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(8)}.draft"


@preparing()  # A slow disk is no hang.
def write(folder: Path, values: Values, samples: int = 0) -> Shard:
    """Write a shard into a folder that other processes share. Equal values give equal bytes."""
    import lmdb

    draft, contents = draft_in(folder), {}
    room = sum(len(value) + 3 * mmap.PAGESIZE for value in values.values()) + (1 << 20)
    options: Any = {"subdir": False, "lock": False, "sync": False, "mode": 0o666, "lib_version": 0}
    try:
        with lmdb.open(bytes(draft), room, **options) as database:
            page_size = database.stat()["psize"]
            with database.begin(write=True, buffers=True) as transaction:
                for name, value in values.items():
                    offset = put_value(transaction, page_size, name.encode(), value)
                    contents[name] = ValueSpan(offset, len(value), xxhash.xxh3_64_intdigest(value))
                packed = msgspec.msgpack.encode(contents)
                sealed = _SEAL.pack(checksum := xxhash.xxh3_64_intdigest(packed)) + packed
                offset = put_value(transaction, page_size, b"contents", sealed)
        name, size = checksum_of_file(draft), draft.stat().st_size
        # The disk works while the build goes on, and only the commit waits for it.
        with draft.open("rb") as file:
            zero = ctypes.c_int64(0)
            ctypes.CDLL(None).sync_file_range(file.fileno(), zero, zero, _START_WRITING)
        draft.replace(folder / f"{name}.mdb")
    finally:
        draft.unlink(missing_ok=True)
    return Shard(name, size, offset, len(sealed), checksum, samples)


def read_contents(descriptor: int, shard: Shard) -> dict[str, ValueSpan]:
    if os.fstat(descriptor).st_size != shard.size:
        raise BadShard("is cut short, or is another file")
    data = os.pread(descriptor, shard.length, shard.offset)
    seal, packed = data[: _SEAL.size], data[_SEAL.size :]
    if seal != _SEAL.pack(shard.checksum) or xxhash.xxh3_64_intdigest(packed) != shard.checksum:
        raise BadShard("fails its checksum")
    return msgspec.msgpack.decode(packed, type=dict[str, ValueSpan])


def read_value(file: Path, shard: Shard, name: str) -> bytes:
    with file.open("rb") as opened:
        offset, size, checksum = read_contents(opened.fileno(), shard)[name]
        opened.seek(offset)
        if xxhash.xxh3_64_intdigest(data := opened.read(size)) != checksum:
            raise BadShard("fails its checksum")
    return data
