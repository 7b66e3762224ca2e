"""What the data decides before a build: the sizes to keep, and the encoding."""

import contextlib

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import Schema
from loader_server.codecs import images
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding, Settings
from loader_server.fields.kind import PixelKind
from loader_server.fields.points import Points
from loader_server.fields.table import ROLES, having, kind_of
from loader_server.sources.table import spread
from loader_server.store.options import Options
from loader_server.store.tasks import Work

RAW_BUDGET = 8 << 30
_SIZED = 500


def settle(schema: Schema, work: Work, options: Options, decoding: Decoding) -> Settings:
    settings = while_small(schema, options, decoding)
    if settings.max_side and not settings.subject_side:
        most = len(work) * settings.max_side**2 * sum(_bytes_a_pixel(schema))
        if most < RAW_BUDGET:
            return settings
    return for_size(settings, raw_bytes(schema, work, settings))


def for_size(settings: Settings, size: float) -> Settings:
    """`size` is that of `raw_bytes`, for the whole source."""
    is_large = settings.automatic and size >= RAW_BUDGET
    return replace(settings, encoding="blocks") if is_large else settings


def while_small(schema: Schema, options: Options, decoding: Decoding) -> Settings:
    classifies = any(name in ROLES and ROLES[name].classifies for name in schema.names)
    is_located = any(kind_of(field).is_moved for field in schema[1:])
    original = options.encoding == "original"
    max_side = 512 if classifies and not is_located and not original else 0
    subject_side = 320 if schema.of_kind(Points.name) and not original else 0
    return Settings(
        encoding="raw" if options.encoding == "auto" else options.encoding,
        automatic=options.encoding == "auto",
        quality=options.quality,
        max_side=max_side if options.max_side is None else options.max_side,
        subject_side=subject_side if options.subject_side is None else options.subject_side,
        subject_margin=float(options.subject_margin),
        decoding=decoding,
    )


def _bytes_a_pixel(schema: Schema) -> list[int]:
    return [kind.bytes_a_pixel * field.scale**2 for field, kind in having(schema, PixelKind)]


def raw_bytes(schema: Schema, work: Work, settings: Settings) -> float:
    """An estimate from the headers of evenly spaced images, so it depends on the data alone."""
    if not settings.automatic:
        return 0.0
    own, *others = _bytes_a_pixel(schema)
    sizes = []
    for task in map(work.task, spread(len(work), _SIZED)):
        with contextlib.suppress(BadImage):
            file = work.reader.read(task.references[0])
            header = images.read_header(file, settings.decoding)
            crops = filter(None, (settings.subject_crop(box, header.size) for box in task.subjects))
            cropped = sum(own * crop.size[0] * crop.size[1] for crop in crops)
            area = int(np.prod(settings.whole_size(header.size)))
            encoding = settings.whole_encoding(header.size, header.lossy, cropped > 0)
            whole = len(file) if encoding == "original" else own * area
            sizes.append(whole + cropped + area * sum(others))
    return float(np.mean(sizes)) * len(work) if sizes else 0.0
