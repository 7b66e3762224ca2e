"""Turn each task's files into blobs. Build workers run this."""

import cv2
import numpy as np
import xxhash

from loader_client.protocol.errors import printable
from loader_client.protocol.fields import Schema
from loader_client.protocol.shortages import Resource, Shortage
from loader_server.codecs import images, original, renditions
from loader_server.codecs.codec import Blob, Rendition
from loader_server.codecs.errors import BadImage
from loader_server.fields.kind import PixelKind
from loader_server.fields.table import having
from loader_server.store.tasks import Encoded, Failed, Job, Outcome, Task, digest_of

_ALIGNMENT = 16
_FILES = original.JPEG_FILE.number, original.IMAGE_FILE.number


def encode_job(job: Job, progress: np.ndarray) -> Outcome:
    """`progress[0]` follows the place of the task in hand."""
    records: list[Encoded | Failed] = []
    parts: list[bytes | memoryview] = []
    start = 0
    for at, task in enumerate(job.tasks):
        progress[0] = at
        try:
            record = _encode(task, job, start, parts)
        except (cv2.error, MemoryError, Shortage) as error:
            if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
                raise
            lacking = error.lacking if isinstance(error, Shortage) else Resource.MEMORY
            raise Shortage(lacking, f"The build stops at {printable(task.name)}.") from None
        records.append(record)
        start += record.length if isinstance(record, Encoded) else 0
    return Outcome(records, b"".join(parts))


def _encode(task: Task, job: Job, start: int, parts: list[bytes | memoryview]) -> Encoded | Failed:
    settings, number = job.settings, 0
    try:
        file = job.reader.read(task.references[0])
        header, digests = images.read_header(file, settings.decoding), [digest_of(file)]
        crops = [settings.subject_crop(subject, header.size) for subject in task.subjects]
        copies = settings.copies(header.size, header.lossy)
        wanted = [*filter(None, crops + copies)]
        (whole, *quick), noted = renditions.of_picture(file, header, 1, wanted, settings)
        others, facts = [], [noted]
        for number, (field, kind) in enumerate(having(Schema(job.fields[1:]), PixelKind), 1):
            file = job.reader.read(task.references[number])
            rendition, noted = kind.encode(field, file, header, settings)
            others.append(rendition)
            facts.append(noted)
            digests.append(digest_of(file))
    except BadImage as error:
        return Failed(number, error.cause, str(error))
    (*blobs, image), length = _lay_out([*others, *quick, whole], parts)
    of_quick = iter(blobs[len(others) :])
    return Encoded(
        *(start, length, header.size, header.orientation, digests),
        blobs=[image, *blobs[: len(others)]],
        facts=facts,
        crops=[None if crop is None else next(of_quick) for crop in crops],
        copies=[None if copy is None else next(of_quick) for copy in copies],
        original_length=length - image.offset if quick and image.codec in _FILES else 0,
    )


def _lay_out(encoded: list[Rendition], parts: list[bytes | memoryview]) -> tuple[list[Blob], int]:
    blobs, length = [], 0
    for data, codec, width, height, placement, orientation in encoded:
        view = (data.data if isinstance(data, np.ndarray) else memoryview(data)).cast("B")
        checksum, padding = xxhash.xxh3_64_intdigest(view), bytes(-len(view) % _ALIGNMENT)
        blobs.append(
            Blob(length, len(view), checksum, codec, orientation, width, height, *placement)
        )
        parts += [view, padding]
        length += len(view) + len(padding)
    return blobs, length
