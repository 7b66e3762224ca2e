"""RGB pixels: the sample's image, and a target that is a whole multiple of it.

They are the one kind that filters and colour ops act on, which `pipeline.images` carries out.
"""

from typing import TYPE_CHECKING

from loader_client.protocol.fields import ANY_LENGTH, IMAGE, Field
from loader_server.codecs.codec import Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import Facts, PixelKind, check_size

if TYPE_CHECKING:
    from loader_server.codecs.images import Header


class Image(PixelKind):
    name = IMAGE
    mask_values = ("image",)
    bytes_a_pixel, dtype, channels = 3, "float32", (ANY_LENGTH,)

    def encode(
        self, field: Field, file: bytes, image: "Header", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images, renditions

        header = images.read_header(file)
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
        return renditions.of_picture(file, header, field.scale, [], settings)[0], {}
