"""RGB pixels: the sample's image, and a target that is a whole multiple of it.

They are the one kind that filters and colour ops act on, which `pipeline.images` carries out.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from loader_client.protocol.fields import ANY_LENGTH, IMAGE, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.settings import Decoding, Settings
from loader_server.fields.kind import (
    Doubt,
    Facts,
    PixelKind,
    Sort,
    count_of,
    orientation_on,
    with_any,
)

if TYPE_CHECKING:
    from loader_server.codecs.images import Header

_DIM_BITS = 14


class Image(PixelKind):
    name = IMAGE
    mask_values = ("image",)
    bytes_a_pixel, dtype, channels = 3, "float32", (ANY_LENGTH,)

    def inspect(self, field: Field, file: bytes, image: "Header", decoding: Decoding) -> Facts:
        from loader_server.codecs import images

        header = images.read_header(file, decoding)
        facts = orientation_on(image, field, header.stored_size, header.orientation)[1]
        # Only a small file is worth decoding twice for its alpha. A build checks all of them.
        if header.has_16_bits or header.mode in ("RGBA", "LA", "P") and len(file) < 1 << 16:
            facts |= images.decode_noting(file, decoding.bits)[1]
        return facts

    def encode(
        self, field: Field, file: bytes, image: "Header", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images, renditions

        header = images.read_header(file, settings.decoding)
        orientation, tags = orientation_on(image, field, header.stored_size, header.orientation)
        width, height = (side * field.scale for side in image.size)
        header = dataclasses.replace(header, width=width, height=height, orientation=orientation)
        (whole,), facts = renditions.of_picture(file, header, field.scale, [], settings)
        return whole, facts | tags

    def doubts(self, field: Field, sorts: Sequence[Sort]) -> Iterator[Doubt]:
        yield from super().doubts(field, sorts)
        subject = "" if field.name == IMAGE else f"has a {field.name} that "
        yield Doubt(
            with_any(sorts, "only_alpha"),
            f"{subject}is one colour without its alpha channel, which an RGB image lacks. Save it "
            "on a background, or pass --assume alpha=drop",
            "alpha",
        )
        yield Doubt(
            with_any(sorts, "band"),
            f"{subject}has further bands or pages, which an RGB image lacks. Save them as files of "
            "their own, or pass --assume alpha=drop",
            "alpha",
        )
        wide = with_any(sorts, "used")
        dim = [sort for sort in wide if sort.facts["used"] <= _DIM_BITS]
        # A hot pixel in a few files says nothing of the others.
        if count_of(dim) >= 0.75 * count_of(wide):
            most = max([8, *(sort.facts["used"] for sort in dim)])
            yield Doubt(
                dim,
                f"{subject}has 16 bits, and most such files use at most {most} of them. Pass "
                f"--assume bits={most + most % 2}, or --assume bits=16 to keep them dark",
                "bits",
            )
