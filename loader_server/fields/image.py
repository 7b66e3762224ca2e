"""RGB pixels: the sample's image, and a target that is a whole multiple of it.

They are the one kind that filters and colour ops act on, which `pipeline.images` carries out.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from loader_client.protocol.fields import ANY_LENGTH, IMAGE, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import (
    Arrays,
    Doubt,
    Facts,
    PixelKind,
    check_size,
    compared_tags,
    flags_of,
)

if TYPE_CHECKING:
    from loader_server.codecs.images import Header

_DIM_BITS = 14


class Image(PixelKind):
    name = IMAGE
    mask_values = ("image",)
    bytes_a_pixel, dtype, channels = 3, "float32", (ANY_LENGTH,)

    def encode(
        self, field: Field, file: bytes, image: "Header", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images, renditions

        header = images.read_header(file, settings.decoding)
        multiple = max(header.width // image.width, 1)
        if header.size != (image.width * multiple, image.height * multiple):
            is_smaller = header.width < image.width and header.height < image.height
            raise BadImage(
                "size differs from the image's",
                f"is {header.width} x {header.height}, and its image is {image.width} x "
                f"{image.height}. A {field.name} must be a whole multiple of its image, the same "
                f"for the set: make it {image.width * field.scale} x {image.height * field.scale}"
                f"{', or give the smaller file as the image' * is_smaller}.",
            )
        check_size(field, header.size, image.size)
        (whole,), facts = renditions.of_picture(file, header, field.scale, [], settings)
        return whole, facts | compared_tags(header.orientation, image)

    def doubts(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> list[Doubt]:
        own = "" if field.name == IMAGE else f"has a {field.name} that "
        bands, is_wide = flags_of(facts, "band"), flags_of(facts, "used")
        # A hot pixel in a few files says nothing of the others.
        in_order = sorted(each["used"] for each in facts if each.get("used")) or [0]
        used = in_order[-1] if in_order[-1] <= _DIM_BITS else in_order[(len(in_order) * 3 - 1) // 4]
        bits = max(used + used % 2, 8)
        return [
            *super().doubts(field, columns, facts),
            # A few transparent pictures are usual. A band that is data is in most files.
            Doubt(
                bands & (bands.mean() >= 0.25),
                f"{own}has an alpha channel or a further band, which is dropped. Save such a band "
                "as a second file to get it",
                "alpha=drop",
                "mask, with a list that names each file twice, as 'a.png a.png'",
            ),
            Doubt(
                is_wide & (used <= _DIM_BITS),
                f"{own}has 16 bits, and most such files use at most {used} of them. Read as 16 "
                "bits, they are nearly black",
                "bits=16",
                str(bits),
            ),
        ]
