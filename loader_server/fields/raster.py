"""Bands that get the geometry alone: a condition, a soft mask or a further sensor."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from loader_client.protocol.fields import Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.settings import Decoding, Settings
from loader_server.fields.image import FURTHER_PAGES, of_scales
from loader_server.fields.kind import (
    Doubt,
    Facts,
    PixelKind,
    Sort,
    check_bands,
    orientation_on,
    with_any,
)

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader


class Raster(PixelKind):
    """It keeps every band of its file, alpha too, and is resampled with its image's filter."""

    name = "raster"
    dtype, channels = "float32", (1,)

    def bands_in(self, header: "ImageHeader", decoding: Decoding) -> int:
        return header.bands

    def with_bands(self, field: Field, count: int) -> Field:
        return replace(field, shape=(count, *field.shape[1:]))

    def inspect(self, field: Field, file: bytes, image: "ImageHeader", decoding: Decoding) -> Facts:
        from loader_server.codecs import images

        header = images.read_header(file, decoding)
        return orientation_on(image, field, header.stored_size, header.orientation)[1]

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import arrays, bands, images, renditions

        header = images.read_header(file, settings.decoding)
        orientation, tags = orientation_on(image, field, header.stored_size, header.orientation)
        check_bands(field, header.bands, field.shape[0])
        values = arrays.turned(images.decode_bands(file, settings.decoding), orientation)
        rendition = renditions.of_bands(values, bands.top_of(values.dtype), image.size, settings)
        return rendition, tags | renditions.range_facts(values) | {"pages": int(header.pages > 1)}

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        yield from super().doubts(field, sorts)
        yield Doubt(with_any(sorts, "pages"), f"has a {field.name} that {FURTHER_PAGES}", "alpha")
        yield of_scales(sorts, f"has a {field.name} that ")
