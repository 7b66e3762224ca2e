"""Turn a task's files into blobs. Build workers run this."""

from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs import images, original
from loader_server.codecs.codec import Blob, Placement, Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.images import ImageHeader
from loader_server.codecs.settings import Settings, Subject
from loader_server.fields.image import Image
from loader_server.fields.kind import PixelKind
from loader_server.fields.table import having
from loader_server.sources.files import Files
from loader_server.store.frames import Exif, judge_exif
from loader_server.store.manifest import READING
from loader_server.store.tasks import Encoded, Failed, Task

_ALIGNMENT = 16
_BLANK = Rendition(b"", 0, 0, 0, Placement()), {"blank": 1}
_FILES = original.JPEG_FILE.number, original.IMAGE_FILE.number


class Loaded(NamedTuple):
    """A task's files, with None for a blank, and the image's header and its subjects in pixels."""

    image: bytes
    others: list[bytes | None]
    header: ImageHeader
    exif: Exif
    subjects: list[Subject]


class Encoder:
    """Encodes the tasks of a source whose pixel fields and settings these are."""

    def __init__(self, schema: tuple[Field, ...], settings: Settings) -> None:
        self.fields, self._settings = list(having(Schema(schema), PixelKind)), settings
        self._as_stored = replace(settings, decoding=replace(settings.decoding, exif="ignore"))
        kinds = [(field.kind, field.shape, field.scale, field.reading) for field, _ in self.fields]
        self.key = msgspec.msgpack.encode((settings, kinds, READING))

    def load(self, task: Task, files: Files) -> Loaded | Failed:
        contents: list[bytes | None] = []
        try:
            image = files.read(task.references[0])
            header = images.read_header(image, self._settings.decoding)
            contents.append(image)
            for reference in task.references[1:]:
                contents.append(files.read(reference) if reference else None)
        except BadImage as error:
            return Failed(len(contents), error.cause, str(error))
        if (exif := judge_exif(header.size, header.orientation, task.evidence)) == Exif.STORED:
            header = images.read_header(image, self._as_stored.decoding)
        subjects = task.subjects
        if all(task.frame):
            x, y = header.width / task.frame[0], header.height / task.frame[1]
            subjects = [(a * x, b * y, c * x, d * y) for a, b, c, d in subjects]
        return Loaded(image, contents[1:], header, exif, subjects)

    def key_of(self, loaded: Loaded) -> bytes:
        """Return a hash of all that the task's blobs depend on, and of nothing else."""
        digests = [x and xxhash.xxh3_128_digest(x) for x in (loaded.image, *loaded.others)]
        crops = [self._settings.subject_crop(x, loaded.header.size) for x in loaded.subjects]
        own = msgspec.msgpack.encode((digests, crops, loaded.exif))
        return xxhash.xxh3_128_digest(self.key + own)

    def encode(self, loaded: Loaded) -> tuple[Encoded, bytes] | Failed:
        """Return the record, and the bytes in which its blobs lie."""
        picture, files, header, exif, subjects = loaded
        settings, facts = self._as_stored if exif == Exif.STORED else self._settings, []
        try:
            crops = [settings.subject_crop(subject, header.size) for subject in subjects]
            copies = settings.copies(header.size, header.lossy)
            wanted = [*filter(None, crops + copies)]
            first = self.fields[0][0]
            (whole, *quick), noted = Image().renditions(first, picture, header, wanted, settings)
            others = []
            facts.append(noted)
            for (field, kind), file in zip(self.fields[1:], files, strict=True):
                rendition, noted = (
                    _BLANK if file is None else kind.encode(field, file, header, settings)
                )
                others.append(rendition)
                facts.append(noted)
        except BadImage as error:
            return Failed(len(facts), error.cause, str(error))
        (*blobs, image), data = _lay_out([*others, *quick, whole])
        of_quick = iter(blobs[len(others) :])
        record = Encoded(
            start=0,
            length=len(data),
            size=header.size,
            blobs=[image, *blobs[: len(others)]],
            facts=facts,
            crops=[None if crop is None else next(of_quick, None) for crop in crops],
            copies=[None if copy is None else next(of_quick, None) for copy in copies],
            original_length=len(data) - image.offset if quick and image.codec in _FILES else 0,
            exif=exif,
        )
        return record, data


def _lay_out(encoded: list[Rendition]) -> tuple[list[Blob], bytes]:
    parts: list[bytes | memoryview] = []
    blobs, length = [], 0
    for data, codec, width, height, placement, orientation in encoded:
        view = (data.data if isinstance(data, np.ndarray) else memoryview(data)).cast("B")
        checksum, padding = xxhash.xxh3_64_intdigest(view), bytes(-len(view) % _ALIGNMENT)
        blobs.append(
            Blob(length, len(view), checksum, codec, orientation, width, height, *placement)
        )
        parts += [view, padding]
        length += len(view) + len(padding)
    return blobs, b"".join(parts)
