"""Format 1 of a store's file, as docs/store.md describes it. Released formats stay readable."""

import struct

import numpy as np

FORMAT = 1
DATA = "data.mdb"

# After LMDB's last page: magic, format, and the header's offset, size and checksum.
MAGIC = b"loader-server store\0\0\0\0\0"
TRAILER = struct.Struct("<24sQQQQ72x")

# How a blob is encoded.
RAW, TILED, JPEG_FILE, IMAGE_FILE, MASK_8, MASK_32, PACKED_MASK_8, PACKED_MASK_32 = range(8)

# One rendition. A point x of the original, counted on pixel edges, lies at
# `x * scale_x + shift_x` in its pixels. `orientation` is the EXIF tag that a JPEG_FILE still needs.
BLOB = np.dtype(
    [
        *((name, "<i8") for name in ("offset", "size")),
        ("checksum", "<u8"),
        *((name, "<i4") for name in ("kind", "orientation", "width", "height")),
        *((name, "<f8") for name in ("scale_x", "scale_y", "shift_x", "shift_y")),
    ]
)
# A sample's original size, and the numbers of its blobs, or -1.
ROLES = ("whole", "crop", "mask", "target")
SAMPLE = np.dtype([(name, "<i4") for name in ("width", "height", *ROLES)])
LABELS = ("landmarks", "labelled", "label", "attributes", "values", "box")
