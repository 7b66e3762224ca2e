"""The records that Python and the kernels hand each other. Importing it loads no compiler."""

import numpy as np

# Loops run in whole vectors, so every buffer, the source included, needs so many spare bytes.
SLACK = 64
# The largest shrink for `bilinear`, past which its 7 bits drift from Pillow on fine stripes.
QUICK_REACH = 3
# A unit of the block code has so many pixels, and so many bytes.
UNIT_WIDTH, UNIT_HEIGHT = 32, 8
GREY_BYTES, COLOUR_BYTES = 144, 192
# The types in which deep pixels are kept. A store names one by its index here.
BAND_TYPES = tuple(map(np.dtype, ("uint8", "uint16", "int16", "float32")))


def _typed(kind: str, *names: str) -> list[tuple]:
    return [(name, kind) for name in names]


_PLACEMENT = _typed("<f8", "scale_x", "scale_y", "shift_x", "shift_y")
# A point x of the original image lies at `x * scale_x + shift_x` in these pixels. They are RGB rows
# that lie `stride` apart or, if `unit` is not 0, blocks with so many bytes in a unit. Those are
# decoded into `room`.
_PIXELS = _typed("i8", "address", "width", "height", "stride", "unit", "room")
SOURCE = np.dtype(_PIXELS + _PLACEMENT, align=True)

# Where one image goes. `terms` holds three factors, then three offsets.
_FORM = _typed("i8", "address", "width", "height", "channels", "dtype", "packed")
TARGET = np.dtype([*_FORM, ("terms", "f4", (6,))], align=True)

# A rendition in a store: see `codecs.codec.Blob`.
_BYTES = [*_typed("<i8", "offset", "size"), ("checksum", "<u8")]
BLOB = np.dtype(_BYTES + _typed("<i4", "codec", "orientation", "width", "height") + _PLACEMENT)
STORED_BLOB = np.dtype([*BLOB.descr, ("shard", "<u8")])
