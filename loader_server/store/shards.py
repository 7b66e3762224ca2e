"""One shard: a plain LMDB database in one file, which never changes once it has its name.

LMDB never moves a large value, so the value `contents` gives the offset of each other one, and
reading needs no transaction. That lets us name pages to the kernel before they are touched, and
means that a damaged page can give a wrong checksum but never a wild pointer.
"""

import functools
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from loader_server.store.manifest import Shard
from loader_server.store.values import put_value

# The checksum of `contents` stands before it, so that one word tells a shard from any other.
SEAL = struct.Struct("<Q")
_KEY_BYTES = 200
Values = Mapping[str, bytes | bytearray | memoryview]


class Value(NamedTuple):
    offset: int
    size: int
    checksum: int


class BadShard(Exception):
    """Its text follows the shard's name."""


def checksum_of_file(file: Path) -> str:
    digest, piece = xxhash.xxh3_128(), memoryview(bytearray(1 << 18))
    with file.open("rb", 0) as opened:
        while count := opened.readinto(piece):
            digest.update(piece[:count])
    return digest.hexdigest()


def is_whole(file: Path, shard: Shard) -> bool:
    try:
        return checksum_of_file(file) == shard.name
    except FileNotFoundError:
        return False


def write(draft: Path, values: Values, samples: int = 0) -> Shard:
    """The same values give the same bytes."""
    import lmdb

    room = sum(len(value) + 3 * mmap.PAGESIZE for value in values.values()) + (1 << 20)
    with lmdb.open(
        bytes(draft), room, subdir=False, lock=False, sync=False, mode=0o666, lib_version=0
    ) as database:
        page_size = database.stat()["psize"]
        with database.begin(write=True, buffers=True) as transaction:
            put = functools.partial(put_value, transaction, page_size)
            contents = {
                name: Value(
                    put(name.encode()[:_KEY_BYTES], value),
                    len(value),
                    xxhash.xxh3_64_intdigest(value),
                )
                for name, value in values.items()
            }
            packed = msgspec.msgpack.encode(contents)
            checksum = xxhash.xxh3_64_intdigest(packed)
            offset = put(b"contents", SEAL.pack(checksum) + packed)
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    size = draft.stat().st_size
    return Shard(checksum_of_file(draft), size, offset, SEAL.size + len(packed), checksum, samples)


def read_contents(descriptor: int, shard: Shard) -> dict[str, Value]:
    if os.fstat(descriptor).st_size != shard.size:
        raise BadShard("is cut short, or is another file")
    data = os.pread(descriptor, shard.length, shard.offset)
    seal, packed = data[: SEAL.size], data[SEAL.size :]
    if seal != SEAL.pack(shard.checksum) or xxhash.xxh3_64_intdigest(packed) != shard.checksum:
        raise BadShard("fails its checksum")
    return msgspec.msgpack.decode(packed, type=dict[str, Value])


def read_values(file: Path, shard: Shard, names: Iterable[str]) -> Iterator[bytes]:
    with file.open("rb") as opened:
        contents = read_contents(opened.fileno(), shard)
        for name in names:
            opened.seek(contents[name].offset)
            data = opened.read(contents[name].size)
            if xxhash.xxh3_64_intdigest(data) != contents[name].checksum:
                raise BadShard("fails its checksum")
            yield data


def signature(values: Values) -> tuple[tuple[str, int, int], ...]:
    """Equal to `stored_signature` for a shard that has these values."""
    return tuple((name, len(data), xxhash.xxh3_64_intdigest(data)) for name, data in values.items())


def stored_signature(contents: dict[str, Value]) -> tuple[tuple[str, int, int], ...]:
    return tuple((name, value.size, value.checksum) for name, value in contents.items())
