"""A class for each pixel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from loader_client.protocol.fields import Field
from loader_server import kernels
from loader_server.codecs.codec import Rendition
from loader_server.codecs.errors import BadImage
from loader_server.codecs.settings import Settings
from loader_server.fields.kind import Arrays, Facts, PlaneKind, fitted, flags_of

if TYPE_CHECKING:
    from loader_server.codecs.images import Header

# A settled field's reading, and the value from which a pixel is class 1. 0 keeps the values.
THRESHOLDS = {"index": 0, "nonzero": 1, "binary": 128}


class Mask(PlaneKind):
    name = "mask"
    mask_values = ("index", "binary")
    bytes_a_pixel, dtype, channels = 1, "int64", ()

    def mask_value(self, field: Field) -> str:
        return "binary" if THRESHOLDS[field.reading] else "index"

    def encode(
        self, field: Field, file: bytes, image: "Header", settings: Settings
    ) -> tuple[Rendition, Facts]:
        from loader_server.codecs import images, renditions

        header = images.read_header(file)
        mask = images.decode_mask(file, 1 if field.reading == "index" else 255)
        if mask.ndim == 3 and field.reading == "binary":
            mask = mask.max(axis=2)
        elif mask.ndim == 3:
            raise BadImage(
                "bad mask",
                "holds colours, not class indices. Save it with a palette or in grey, or pass "
                "--mask-values image.",
            )
        mask, facts = fitted(field, mask, header.orientation, image)
        facts["top"] = int(mask.max())
        facts["two_levels"] = int(not ((mask != 0) & (mask != 255)).any())
        return renditions.of_plane(mask, image.size, settings), facts

    def settled(self, field: Field, columns: Arrays, facts: Sequence[Facts]) -> Field:
        if field.reading == "binary":
            reaches = any(each["top"] >= THRESHOLDS["binary"] for each in facts)
            return replace(field, reading="binary" if reaches else "nonzero")
        is_binary = field.reading != "index" and flags_of(facts, "two_levels").all()
        return replace(field, reading="binary" if is_binary else "index")

    def write(
        self, field: Field, plane: np.ndarray, stages: np.ndarray, fill: int, out: np.ndarray
    ) -> None:
        kernels.planes.draw_plane(plane, stages, out, fill, THRESHOLDS[field.reading])
