"""What Python and the kernels hand each other. Importing it loads no compiler."""

import numpy as np

# Loops run in whole vectors, so every buffer, the source included, needs so many spare bytes.
SLACK = 64
# The largest shrink for `bilinear`, past which its 7 bits drift from Pillow on fine stripes.
QUICK_REACH = 3
# The types in which deep pixels are kept. A store has their places here.
BAND_TYPES = tuple(map(np.dtype, ("uint8", "uint16", "int16", "float32")))

_PLACEMENT = ("scale_x", "scale_y", "shift_x", "shift_y")

# A point x of the original image lies at `x * scale_x + shift_x` in these pixels. They are RGB rows
# that lie `stride` apart or, if `unit` is not 0, blocks with so many bytes in a unit. Those are
# decoded into `room`.
SOURCE = np.dtype(
    [
        *((name, "i8") for name in ("address", "width", "height", "stride", "unit", "room")),
        *((name, "f8") for name in _PLACEMENT),
    ],
    align=True,
)

# A rendition in a store: see `codecs.codec.Blob`.
BLOB = np.dtype(
    [
        *((name, "<i8") for name in ("offset", "size")),
        ("checksum", "<u8"),
        *((name, "<i4") for name in ("codec", "orientation", "width", "height")),
        *((name, "<f8") for name in _PLACEMENT),
    ]
)
STORED_BLOB = np.dtype([*BLOB.descr, ("shard", "<u8")])
