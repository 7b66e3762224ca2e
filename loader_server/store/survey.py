"""Decide from the data, before a build: the sizes to keep, the encoding, and the disk to expect."""

import contextlib
import dataclasses
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import Field, Schema
from loader_server.codecs import images
from loader_server.codecs.codec import BadImage
from loader_server.codecs.settings import Decoding, Settings, Subject
from loader_server.fields.kind import PixelKind, PlaneKind
from loader_server.fields.points import Points
from loader_server.fields.table import ROLES, kind_of
from loader_server.sources.opening import Source
from loader_server.sources.samples import spread
from loader_server.sources.spec import decoding_of
from loader_server.store import frames
from loader_server.store.encode import Encoder, Loaded, Work
from loader_server.store.manifest import RowLayout
from loader_server.store.options import Options

RAW_BUDGET = 8 << 30
# A few images are enough to tell that a store will be tiny. Otherwise more are read.
_FEW, _MANY, _TINY = 64, 500, 32 << 20
# Classifiers train on small outputs. Other sets may crop at any scale, so they keep the full size.
_CLASS_SIDES, _OTHER_SIDES = (512, 2048), (2048, 0)
# The figure for `jpeg` is what photos usually take at the default quality.
_BYTES_A_PIXEL = {"raw": 3, "blocks": 0.75, "jpeg": 0.35}


class Forecast(NamedTuple):
    """The settings, with the bytes of the source's files, of the store, and of other encodings."""

    settings: Settings
    files: float
    size: float
    by_encoding: dict[str, float]


class _SurveyedFile(NamedTuple):
    """One file of a task. Only the sample's image has a list of `subjects`."""

    field: Field
    kind: PixelKind
    length: int
    header: images.ImageHeader
    subjects: list[Subject] | None

    def bytes_under(self, settings: Settings, with_originals: bool) -> float:
        header, scale, quick = self.header, self.field.scale, 0.0
        size = max(header.width // scale, 1), max(header.height // scale, 1)
        area = math.prod(settings.whole_size(size)) * scale**2
        if header.depth or not self.field.is_picture:
            is_packed = isinstance(self.kind, PlaneKind) and settings.encoding != "raw"
            return min(area * self.kind.raw_bytes(header), self.length if is_packed else math.inf)
        if self.subjects is not None:
            crops = [settings.subject_crop(subject, size) for subject in self.subjects]
            areas = (math.prod(x.size) for x in crops + settings.copies(size, header.lossy) if x)
            quick = sum(areas) * _BYTES_A_PIXEL[settings.crop_encoding(header.lossy)]
        if (encoding := settings.whole_encoding(size, header.lossy, quick > 0)) != "original":
            return quick + area * _BYTES_A_PIXEL[encoding]
        return quick + self.length if with_originals or not quick else quick


def _for_a_small_set(schema: Schema, options: Options, decoding: Decoding) -> Settings:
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


def forecast(source: Source, work: Work, options: Options) -> Forecast:
    """Estimate from the headers of evenly spaced images, so that it depends on the data alone.

    Labels that do not fit those images are refused here, before any pixel is encoded.
    """
    schema, assumed = Schema(source.column_map.schema), source.column_map.flags.assumed
    settings = _for_a_small_set(schema, options, decoding := decoding_of(assumed))
    encoder, row_bytes = Encoder(schema, settings), RowLayout(schema, settings).dtype.itemsize

    def total(settings: Settings, with_originals: bool = True) -> float:
        pixels = sum(file.bytes_under(settings, with_originals) for file in files)
        return row_bytes * len(work.places) + factor * pixels

    for count in (_FEW, _MANY):
        numbers, files, sizes = spread(range(len(work)), count), list[_SurveyedFile](), {}
        for number, task in zip(numbers, work.tasks(numbers), strict=True):
            if not isinstance(loaded := encoder.load(task, source.files), Loaded):
                continue  # The build reports a bad sample.
            sizes[number], (first, *others) = loaded.header.size, encoder.fields
            files.append(_SurveyedFile(*first, len(loaded.image), loaded.header, loaded.subjects))
            for other, data in zip(others, loaded.others, strict=True):
                with contextlib.suppress(BadImage):
                    if data is not None:
                        header = images.read_header(data, decoding)
                        files.append(_SurveyedFile(*other, len(data), header, None))
        samples = work.samples.select(work.firsts[list(sizes)])
        frames.place(samples, np.reshape(list(sizes.values()), (-1, 2)), assumed)
        factor = len(work) / max(len(sizes), 1)
        if len(work) <= _FEW or total(settings) < _TINY:
            break
    # Of shards, only the first samples were read.
    times = source.start.shards.size / source.start.size if source.start else 1
    if settings.automatic and times * total(settings, with_originals=False) >= RAW_BUDGET:
        settings = replace(settings, encoding="blocks")
    by_encoding = {}
    for name in ("blocks", "jpeg") if options.max_side else ("original", "blocks", "jpeg"):
        other_options = dataclasses.replace(options, encoding=name)
        by_encoding[name] = times * total(_for_a_small_set(schema, other_options, decoding))
    read = times * factor * sum(file.length for file in files)
    return Forecast(settings, read, times * total(settings), by_encoding)
