"""A measurement for each pixel, which is served unscaled as float32."""

from typing import TYPE_CHECKING

import numpy as np

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Decoding
from loader_server.fields.kind import Facts, PlaneKind

if TYPE_CHECKING:
    from loader_server.codecs.images import ImageHeader


class Depth(PlaneKind):
    """The codecs and the kernel handle its values as their bits, so each one arrives exactly."""

    name = "depth"
    mask_values = ("depth",)
    dtype, channels = "float32", (1,)

    def raw_bytes(self, header: "ImageHeader") -> int:
        return 4

    def read(self, field: Field, file: bytes, decoding: Decoding) -> tuple[np.ndarray, int, Facts]:
        from loader_server.codecs import images

        header = images.read_header(file, decoding)
        if header.bands > 1 or header.mode == "1":
            raise BadImage(
                "bad depth",
                "has colours or several channels, not one measurement for each pixel. Save one "
                "channel as a 16-bit PNG, a TIFF, a PFM or a .npy, or pass --mask-values image.",
            )
        with np.errstate(over="ignore"):
            values = images.decode_values(file, 1).astype(np.float32, copy=False)
        if decoding.holes == "zero":
            values = np.nan_to_num(values, posinf=0, neginf=0)
        return values.view(np.int32), header.orientation, {}

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        kernels.planes.draw_plane(plane, stages, out[0].view(np.int32), fill, 0)
