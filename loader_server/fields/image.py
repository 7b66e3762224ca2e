"""RGB pixels: the sample's image, and a target that is a whole multiple of it.

They are the one kind that filters and colour ops act on, which `pipeline.images` carries out.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from loader_client.protocol.fields import ANY_LENGTH, IMAGE, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.settings import Decoding, Settings
from loader_server.fields.kind import Arrays, Doubt, Facts, PixelKind, flags_of, orientation_on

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
        if header.has_16_bits or header.mode in ("RGBA", "LA", "P"):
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

    def doubts(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> list[Doubt]:
        subject = "" if field.name == IMAGE else f"has a {field.name} that "
        used = np.array([noted.get("used", 0) for noted in facts], int)
        is_dim = (used > 0) & (used <= _DIM_BITS)
        most = int(used[is_dim].max(initial=8))
        return [
            *super().doubts(field, columns, facts),
            Doubt(
                flags_of(facts, "only_alpha"),
                f"{subject}is one colour without its alpha channel, which an RGB image lacks. Save "
                "it on a background, or pass --assume alpha=drop",
                "alpha",
            ),
            Doubt(
                flags_of(facts, "band"),
                f"{subject}has further bands or pages, which an RGB image lacks. Save them as "
                "files of their own, or pass --assume alpha=drop",
                "alpha",
            ),
            # A hot pixel in a few files says nothing of the others.
            Doubt(
                is_dim & (is_dim.sum() >= 0.75 * np.count_nonzero(used)),
                f"{subject}has 16 bits, and most such files use at most {most} of them. Pass "
                f"--assume bits={most + most % 2}, or --assume bits=16 to keep them dark",
                "bits",
            ),
        ]
