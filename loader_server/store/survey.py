"""What the data decides before a build: the sizes to keep, the encoding, and the disk to expect."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs import images
from loader_server.codecs.errors import BadImage
from loader_server.codecs.images import ImageHeader
from loader_server.codecs.settings import Decoding, Settings, Size, Subject
from loader_server.fields.kind import PixelKind, PlaneKind
from loader_server.fields.points import Points
from loader_server.fields.table import ROLES, kind_of
from loader_server.sources.files import Files
from loader_server.sources.opening import Source
from loader_server.sources.samples import spread
from loader_server.store import disk, frames
from loader_server.store.encode import Encoder
from loader_server.store.layout import RowLayout
from loader_server.store.options import Options
from loader_server.store.tasks import Failed, Task, Work

RAW_BUDGET = 8 << 30
# A few images are enough to tell that a store will be tiny. Otherwise more are read.
_FEW, _MANY, _TINY = 64, 500, 32 << 20
# Classifiers train on small outputs. Other sets may crop at any scale, so they keep the full size.
_CLASS_SIDES, _OTHER_SIDES = (512, 2048), (2048, 0)
# That of `jpeg` is usual for photos at the default quality.
_BYTES_A_PIXEL = {"raw": 3, "blocks": 0.75, "jpeg": 0.35}
_ALTERNATIVES = ("original", "blocks", "jpeg")


@dataclass(frozen=True)
class Forecast:
    """The bytes that a source is expected to take.

    Attributes:
        files: Its own files.
        quick: What training would read under the settings for a small set.
        small: The whole store under those settings.
        large: The whole store under the settings for a large set.
        by_encoding: The whole store under other values of `--encoding`.
    """

    files: float
    quick: float
    small: float
    large: float
    by_encoding: dict[str, float]

    def times(self, factor: float) -> "Forecast":
        others = {name: size * factor for name, size in self.by_encoding.items()}
        sizes = self.files, self.quick, self.small, self.large
        files, quick, small, large = (size * factor for size in sizes)
        return Forecast(files, quick, small, large, others)

    @property
    def size(self) -> float:
        return self.large if self.quick >= RAW_BUDGET else self.small

    def settings(self, small: Settings) -> Settings:
        return _once_large(small) if self.quick >= RAW_BUDGET else small

    def require_room(self, folder: Path, share: float) -> None:
        """Check the disk for the `share` of the source that cannot be reused."""
        if share:
            disk.require_room(folder, self.size * share, self.by_encoding)


class _File(NamedTuple):
    """One file of a task. The first one is the sample's image."""

    field: Field
    kind: PixelKind
    is_first: bool
    length: int
    header: ImageHeader
    subjects: list[Subject]


def while_small(schema: Schema, options: Options, decoding: Decoding) -> Settings:
    classifies = any(name in ROLES and ROLES[name].classifies for name in schema.names)
    classifies &= not any(kind_of(field).is_moved for field in schema[1:])
    has_points, automatic = bool(schema.of_kind(Points.name)), options.encoding == "auto"
    max_side = 512 if classifies and options.encoding not in ("auto", "original") else 0
    subject_side = 320 if has_points and options.encoding != "original" else 0
    settings = Settings(
        encoding="raw" if automatic else options.encoding,
        automatic=automatic,
        quality=options.quality,
        max_side=max_side if options.max_side is None else options.max_side,
        subject_side=subject_side if options.subject_side is None else options.subject_side,
        subject_margin=float(options.subject_margin),
        decoding=decoding,
        keeps_originals=automatic and options.max_side is None,
    )
    if not settings.keeps_originals or has_points and settings.subject_side:
        return settings
    return replace(settings, copy_sides=_CLASS_SIDES if classifies else _OTHER_SIDES)


def _once_large(small: Settings) -> Settings:
    return replace(small, encoding="blocks") if small.automatic else small


def forecast(source: Source, work: Work, options: Options, small: Settings) -> Forecast:
    """Estimate from the headers of evenly spaced images, so that it depends on the data alone.

    Labels that do not fit those images are refused here, before any pixel is encoded.
    """
    schema, encoder = Schema(source.column_map.schema), Encoder(source.column_map.schema, small)
    alternatives = {
        name: while_small(schema, dataclasses.replace(options, encoding=name), small.decoding)
        for name in _ALTERNATIVES
        if not (name == "original" and options.max_side)
    }
    rows = RowLayout(schema, small).dtype.itemsize * len(work.places)

    def from_some(count: int) -> Forecast:
        numbers = spread(range(len(work)), count)
        looked = (_files(encoder, task, source.files, small) for task in work.tasks(numbers))
        tasks = {number: found for number, found in zip(numbers, looked, strict=True) if found}
        sizes = np.reshape([found[0].header.size for found in tasks.values()], (-1, 2))
        frames.place(
            work.samples.select(work.firsts[list(tasks)]), sizes, source.column_map.flags.assumed
        )
        files, factor = list(itertools.chain(*tasks.values())), len(work) / max(len(tasks), 1)

        def total(settings: Settings, with_originals: bool = True) -> float:
            return rows + factor * sum(_bytes_of(x, settings, with_originals) for x in files)

        others = {name: total(settings) for name, settings in alternatives.items()}
        read = factor * sum(file.length for file in files)
        return Forecast(read, total(small, False), total(small), total(_once_large(small)), others)

    rough = from_some(_FEW)
    return from_some(_MANY) if rough.small >= _TINY and len(work) > _FEW else rough


def _files(encoder: Encoder, task: Task, files: Files, settings: Settings) -> list[_File]:
    """Return nothing for a bad sample, which the build reports."""
    if isinstance(loaded := encoder.load(task, files), Failed):
        return []
    found: list[_File] = []
    with contextlib.suppress(BadImage):
        for (field, kind), data in zip(encoder.fields, (loaded.image, *loaded.others), strict=True):
            if data is None:
                continue
            header = images.read_header(data, settings.decoding) if found else loaded.header
            found.append(_File(field, kind, not found, len(data), header, loaded.subjects))
    return found


def _area(sizes: Iterable[Size]) -> int:
    return sum(width * height for width, height in sizes)


def _bytes_of(file: _File, settings: Settings, with_originals: bool) -> float:
    header, scale = file.header, file.field.scale
    size = max(header.width // scale, 1), max(header.height // scale, 1)
    area = _area([settings.whole_size(size)]) * scale**2
    if header.depth or not file.field.is_picture:
        plain = area * file.kind.raw_bytes(header)
        is_packed = isinstance(file.kind, PlaneKind) and settings.encoding != "raw"
        return min(plain, file.length) if is_packed else plain
    quick = 0.0
    if file.is_first:
        crops = [settings.subject_crop(subject, size) for subject in file.subjects]
        kept = filter(None, crops + settings.copies(size, header.lossy))
        quick = _area(x.size for x in kept) * _BYTES_A_PIXEL[settings.crop_encoding(header.lossy)]
    encoding = settings.whole_encoding(size, header.lossy, quick > 0)
    if encoding != "original":
        return quick + area * _BYTES_A_PIXEL[encoding]
    return quick + file.length if with_originals or not quick else quick
