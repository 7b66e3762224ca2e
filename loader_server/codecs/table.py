"""The table of codecs."""

from loader_server.codecs import original, planes, raw, tiled

CODECS = {
    codec.number: codec
    for codec in (
        raw.RAW,
        tiled.TILED,
        original.JPEG_FILE,
        original.IMAGE_FILE,
        planes.PLANE_8,
        planes.PLANE_32,
        planes.PACKED_8,
        planes.PACKED_32,
    )
}
# The codec that each `--encoding` gives to decoded pixels. `original` keeps the file instead.
BY_ENCODING = {"raw": raw.RAW, "jpeg": tiled.TILED}
