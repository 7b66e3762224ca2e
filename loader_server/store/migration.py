"""Reuse the pixels of a format 1 store, which knows its files by their paths and times."""

import os

import msgpack
import msgspec
import numpy as np
import xxhash

from loader_client.protocol.fields import Schema
from loader_server.codecs import images
from loader_server.codecs.codec import Blob
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Settings, Size
from loader_server.fields.kind import Facts, PixelKind, PlaneKind, compared_tags
from loader_server.fields.table import having
from loader_server.store.digests import Digests
from loader_server.store.format1 import PIXELS, SingleFileStore
from loader_server.store.results import Stored
from loader_server.store.tasks import Encoded, Task, Work


class _Record(msgspec.Struct):
    """A task that failed has no blob."""

    size: Size = (0, 0)
    orientation: int = 1
    whole: Blob | None = None
    target: Blob | None = None
    mask: Blob | None = None
    crops: list[Blob | None] = []


def _pack(value: object) -> bytes:
    """Paths are strings there, with the surrogates that msgspec refuses."""
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def _key(task: Task, settings: bytes, versions: list[int]) -> bytes:
    image, second, *_ = *zip(map(os.fsdecode, task.references), versions, strict=True), None
    return xxhash.xxh3_128_digest(settings + _pack((image, second, task.subjects)))


def reuse(
    old: SingleFileStore,
    work: Work,
    settings: Settings,
    digests: Digests,
    found: Stored,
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
    missing = np.flatnonzero(found.homes < 0).tolist()
    keys = {at: _key(work.task(at), common, digests.versions[at].tolist()) for at in missing}
    keys = {at: key for at, key in keys.items() if key in stored}
    digests.learn(np.array(list(keys), np.int64))
    for task, key in keys.items():
        record, own = msgspec.convert(stored[key], _Record), digests.of(task)
        if record.whole and digests.has_all(task) and (facts := _facts(work, task, settings)):
            encoded = _converted(record, own, facts)
            data = old.memory[encoded.start : encoded.start + encoded.length].data
            if encoded.is_intact(data):
                found.add(task, encoded, data)


def _facts(work: Work, task: int, settings: Settings) -> list[Facts] | None:
    """What release 1 did not note of the files. None if its pixels may not be today's."""
    try:
        files = [work.reader.read(reference) for reference in work.references(task)]
        headers = list(map(images.read_header, files))
        facts: list[Facts] = []
        for (field, kind), file, header in zip(
            having(Schema(work.fields), PixelKind), files, headers, strict=True
        ):
            if isinstance(kind, PlaneKind):
                facts.append(kind.encode(field, file, headers[0], settings)[1])
            else:
                noted = (
                    {} if header.plain_jpeg else images.decode_noting(file, settings.decoding)[1]
                )
                facts.append(noted | compared_tags(header.orientation, headers[0]))
    except BadImage:
        return None
    return None if any(each.keys() & {"alpha_read", "recoloured"} for each in facts) else facts


def _converted(record: _Record, digests: list[bytes], facts: list[Facts]) -> Encoded:
    wholes = [blob for blob in (record.whole, record.target, record.mask) if blob]
    every = [*wholes, *filter(None, record.crops)]
    start = min(blob.offset for blob in every)
    length = max(blob.offset + blob.size for blob in every) - start
    return Encoded(
        *(start, length + -length % 16, record.size, record.orientation, digests),
        blobs=[blob._replace(offset=blob.offset - start) for blob in wholes],
        facts=facts,
        crops=[blob and blob._replace(offset=blob.offset - start) for blob in record.crops],
    )
