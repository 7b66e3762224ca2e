"""Pictures: the sample's image, further images that are augmented with it, and targets.

A field of ordinary pictures is an `Image`, which `pipeline.images` draws. If any of its files has
more than 8 bits, or other bands than RGB, it is of the kind `Bands`, which `pipeline.bands` draws.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from loader_client.protocol.fields import ANY_LENGTH, BANDS, IMAGE, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.settings import Crop, Decoding, Settings
from loader_server.fields.kind import (
    Doubt,
    Facts,
    PixelKind,
    Sort,
    check_bands,
    count_of,
    orientation_on,
    with_any,
)

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader

# These are the readings of deep pictures. All but the last run from 0 to 1. The first three have
# only unsigned files.
NARROW, WIDE, MIXED, FRACTIONS, UNBOUNDED = "8 bits", "16 bits", "mixed", "fractions", "unbounded"
AS_RGB = "--assume pixels=rgb"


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

        header = images.read_header(file, decoding)
        facts = orientation_on(image, field, header.stored_size, header.orientation)[1]
        # Only a small file is worth decoding twice for its alpha. A build checks all of them.
        if header.mode in ("RGBA", "LA", "P") and len(file) < 1 << 16:
            facts |= images.decode_noting(file)[1]
        return facts

    def encode(
        self, field: Field, file: bytes, image: "ImageHeader", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images

        header = images.read_header(file, settings.decoding)
        orientation, tags = orientation_on(image, field, header.stored_size, header.orientation)
        width, height = (side * field.scale for side in image.size)
        header = dataclasses.replace(header, width=width, height=height, orientation=orientation)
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

        check_bands(field, self.bands_in(header, settings.decoding), bands_of(field))
        return renditions.of_picture(file, header, field.scale, crops, settings)

    def settled(self, field: Field, sorts: Sequence[Sort]) -> Field:
        if not with_any(sorts, "deep"):
            return field
        wide = count_of(with_any(sorts, "wide"))
        reading = WIDE if wide == count_of(_present(sorts)) else MIXED if wide else NARROW
        reading = FRACTIONS if with_any(sorts, "unscaled") else reading
        reading = UNBOUNDED if with_any(sorts, "unbounded") else reading
        return replace(field, kind=BANDS, reading=reading)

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
        subject = "" if field.name == IMAGE else f"has a {field.name} that "
        yield Doubt(
            with_any(sorts, "only_alpha"),
            f"{subject}is one colour without its alpha channel, which an image lacks. Save it on a "
            "background, or pass --assume alpha=drop",
            "alpha",
        )
        yield Doubt(with_any(sorts, "pages"), f"{subject}{FURTHER_PAGES}", "alpha")
        yield Doubt(
            with_any(sorts, "odd_alpha"),
            f"{subject}has a band that is marked as alpha, with values outside 0 to 1. Save it as "
            "a band, as with tifffile's photometric='minisblack', or pass --assume alpha=drop",
            "alpha",
        )
        yield of_scales(sorts, subject, f", or {AS_RGB} to skip such files")


def _present(sorts: Sequence[Sort]) -> list[Sort]:
    return [sort for sort in sorts if not sort.facts.get("blank")]


def of_scales(sorts: Sequence[Sort], subject: str, cure: str = "") -> Doubt:
    has_unsigned = count_of(with_any(sorts, "unscaled")) < count_of(_present(sorts))
    return Doubt(
        with_any(sorts, "unbounded") if has_unsigned else [],
        f"{subject}has values outside 0 to 1, which are served as they are, while other files have "
        "unsigned ones, which run from 0 to 1. Save all in one type, or pass "
        f"--assume pixels=mixed to serve both{cure}",
        "pixels",
    )


class Bands(Image):
    name = BANDS


FURTHER_PAGES = (
    "has further pages that are not marked as bands. Save them as bands or as files of their own, "
    "or pass --assume alpha=drop to read the first"
)
