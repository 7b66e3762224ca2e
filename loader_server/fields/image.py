"""Pictures, which are the sample's image, further images and targets, and rasters.

A field of ordinary pictures is an `Image`. If any of its files has more than 8 bits, or other bands
than RGB, it is of the kind `Bands`, which is drawn in floats, as a `Raster` is.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from loader_client.protocol import fields
from loader_client.protocol.fields import ANY_LENGTH, AS_RGB, BANDS, IMAGE, Field
from loader_server.codecs.codec import BadImage, Rendition
from loader_server.codecs.settings import Crop, Decoding, Settings
from loader_server.fields.kind import Doubt, Facts, PixelKind, Sort, count_of, header_on, with_any

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader

# `--assume alpha` ends the doubts that these facts raise.
_LOST_BANDS = {
    "only_alpha": "is one colour without its alpha channel, which an image lacks. Save it on a "
    "background, or pass --assume alpha=drop",
    "pages": "has further pages that are not marked as bands. Save them as bands or as files of "
    "their own, or pass --assume alpha=drop to read the first",
    "odd_alpha": "has a band that is marked as alpha, with values outside 0 to 1. Save it as a "
    "band, as with tifffile's photometric='minisblack', or pass --assume alpha=drop",
}


def bands_of(field: Field) -> int:
    """Return how many bands a picture or a raster has before any op."""
    return 3 if field.shape[0] == ANY_LENGTH else field.shape[0]


class Image(PixelKind):
    name = IMAGE
    mask_values: tuple[str, ...] = ("image",)
    dtype, channels = "float32", (ANY_LENGTH,)

    def bands_in(self, header: "ImageHeader", decoding: Decoding) -> int:
        return 3 if header.colours == 1 or decoding.pixels == "rgb" else header.colours

    def with_bands(self, field: Field, count: int) -> Field:
        return field if count == 3 else replace(field, kind=BANDS, shape=(count, *field.shape[1:]))

    def inspect(self, field: Field, file: bytes, image: "ImageHeader", decoding: Decoding) -> Facts:
        from loader_server.codecs import images

        header, facts = header_on(image, field, file, decoding)
        # Only a small file is worth decoding twice for its alpha. A build checks all of them.
        if header.mode in ("RGBA", "LA", "P") and len(file) < 1 << 16:
            facts |= images.decode_noting(file)[1]
        return facts

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        header, tags = header_on(image, field, file, settings.decoding)
        (whole,), facts = self.renditions(field, file, header, [], settings)
        return whole, facts | tags

    def renditions(
        self,
        field: Field,
        file: bytes,
        header: "ImageHeader",
        crops: list[Crop],
        settings: Settings,
    ) -> tuple[list[Rendition], Facts]:
        """Return the whole picture and then each crop, unless it is deep."""
        from loader_server.codecs import renditions

        _check_bands(field, self.bands_in(header, settings.decoding))
        return renditions.of_picture(file, header, field.scale, crops, settings)

    def settled(self, field: Field, sorts: Sequence[Sort]) -> Field:
        if not with_any(sorts, "deep"):
            return field
        wide = count_of(with_any(sorts, "wide"))
        reading = fields.MIXED if wide else fields.NARROW
        reading = fields.WIDE if wide == _count_present(sorts) else reading
        reading = fields.FRACTIONS if with_any(sorts, "unscaled") else reading
        reading = fields.UNBOUNDED if with_any(sorts, "unbounded") else reading
        is_signed = bool(with_any(sorts, "signed"))
        return replace(field, kind=BANDS, reading=reading, is_signed=is_signed)

    def warnings(self, field: Field, sorts: Sequence[Sort]) -> list[str]:
        deep, notes = with_any(sorts, "deep"), []
        if 0 < 100 * count_of(deep) < count_of(sorts):
            notes.append(
                f"Only {count_of(deep)} of {count_of(sorts)} files have more than 8 bits, such as "
                f"{deep[0].first}. For their sake each {field.name} is drawn in floats, which is "
                f"slower. Pass {AS_RGB} to cut those to 8 bits."
            )
        if lost := with_any(sorts, "busy_alpha"):
            notes.append(
                f"{lost[0].first} has a band that varies, and is left out as it is marked as "
                "alpha. If it is data, save it as a band, as with tifffile's "
                "photometric='minisblack'."
            )
        return notes

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        yield from super().doubts(field, sorts)
        yield from _band_doubts(field, sorts, f", or {AS_RGB} to skip such files")


class Bands(Image):
    name = BANDS


class Raster(PixelKind):
    """It keeps every band of its file, alpha too, and gets its image's geometry and filter."""

    name = "raster"
    dtype, channels = "float32", (1,)

    def bands_in(self, header: "ImageHeader", decoding: Decoding) -> int:
        return header.bands

    def with_bands(self, field: Field, count: int) -> Field:
        return replace(field, shape=(count, *field.shape[1:]))

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import arrays, bands, images, renditions

        header, tags = header_on(image, field, file, settings.decoding)
        _check_bands(field, header.bands)
        values = arrays.turned(images.decode_bands(file, settings.decoding), header.orientation)
        rendition = renditions.of_bands(values, bands.top_of(values.dtype), image.size, settings)
        return rendition, tags | renditions.range_facts(values) | {"pages": int(header.pages > 1)}

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        yield from super().doubts(field, sorts)
        yield from _band_doubts(field, sorts)


def _check_bands(field: Field, found: int) -> None:
    if found != bands_of(field):
        raise BadImage(
            "number of bands differs",
            f"has {found} {'band' if found == 1 else 'bands'}, and every {field.name} of this set "
            f"must have {bands_of(field)}. Save it with those.",
        )


def _count_present(sorts: Sequence[Sort]) -> int:
    return count_of(sorts) - count_of(with_any(sorts, "blank"))


def _band_doubts(field: Field, sorts: Sequence[Sort], other_cure: str = "") -> Iterator[Doubt]:
    subject = "" if field.name == IMAGE else f"has a {field.name} that "
    for fact, text in _LOST_BANDS.items():
        yield with_any(sorts, fact), subject + text, "alpha"
    if count_of(with_any(sorts, "unscaled")) < _count_present(sorts):
        text = (
            "has values outside 0 to 1, which are served as they are, while other files have "
            "unsigned ones, which run from 0 to 1. Save all in one type, or pass "
            f"--assume pixels=mixed to serve both{other_cure}"
        )
        yield with_any(sorts, "unbounded"), subject + text, "pixels"
