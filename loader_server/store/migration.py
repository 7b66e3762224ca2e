"""Reuse the pixels of a format 1 store, which knows its files by their paths and times."""

import os

import msgpack
import msgspec
import xxhash

from loader_server.codecs.codec import Blob
from loader_server.codecs.settings import Settings, Size
from loader_server.store.format1 import PIXELS, SingleFileStore
from loader_server.store.pixel_shards import PixelShards
from loader_server.store.reuse import Digests
from loader_server.store.tasks import Encoded, Task, Work


class _Record(msgspec.Struct):
    """A task that failed has no blob."""

    size: Size = (0, 0)
    orientation: int = 1
    whole: Blob | None = None
    target: Blob | None = None
    mask: Blob | None = None
    crops: list[Blob | None] = []
    mask_top: int = 0
    mask_binary: bool = False
    mask_turned: bool = False


def _pack(value: object) -> bytes:
    """Paths are strings there, with the surrogates that msgspec refuses."""
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def _key(task: Task, settings: bytes, versions: dict[bytes, int]) -> bytes:
    image, second, *_ = *((os.fsdecode(each), versions[each]) for each in task.references), None
    return xxhash.xxh3_128_digest(settings + _pack((image, second, task.subjects)))


def reuse(
    old: SingleFileStore,
    work: Work,
    settings: Settings,
    versions: dict[bytes, int],
    digests: Digests,
    found: PixelShards,
) -> None:
    then, roles = old.header.settings, [PIXELS.get(field.name, "") for field in work.fields]
    if (
        old.description.settings != settings
        or roles != ["whole", *filter(None, [then.second])]
        or any(field.scale != 1 for field in work.fields)
        or (then.second == "mask" and work.fields[1].reading != then.mask_values)
    ):
        return
    stored = dict(msgpack.unpackb(old.arrays["tasks"].data, unicode_errors="surrogatepass"))
    common = _pack(msgspec.structs.astuple(then))
    keys = {at: _key(task, common, versions) for at, task in enumerate(work.tasks)}
    keys = {at: key for at, key in keys.items() if key in stored and at not in found.records}
    digests.learn(work, keys)
    for task, key in keys.items():
        record, own = msgspec.convert(stored[key], _Record), digests.of(work, task)
        if record.whole and all(own):
            encoded = _converted(record, own)
            data = old.memory[encoded.start : encoded.start + encoded.length].data
            if encoded.is_intact(data):
                found.add(task, encoded, data)


def _converted(record: _Record, digests: list[bytes]) -> Encoded:
    wholes = [blob for blob in (record.whole, record.target, record.mask) if blob]
    every = [*wholes, *filter(None, record.crops)]
    start = min(blob.offset for blob in every)
    length = max(blob.offset + blob.size for blob in every) - start
    facts = {
        "top": record.mask_top,
        "two_levels": int(record.mask_binary),
        "rotated": int(record.mask_turned),
    }
    return Encoded(
        *(start, length + -length % 16, record.size, record.orientation, digests),
        blobs=[blob._replace(offset=blob.offset - start) for blob in wholes],
        facts=[facts if blob is record.mask else {} for blob in wholes],
        crops=[blob and blob._replace(offset=blob.offset - start) for blob in record.crops],
    )
