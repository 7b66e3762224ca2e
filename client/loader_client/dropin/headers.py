"""What Pillow knows of a file before it decodes it, in a form that the cache can keep."""

from typing import Any, NamedTuple

import msgpack
from PIL import Image, ImagePalette, PngImagePlugin, TiffImagePlugin

_RATIONAL, _TEXT = range(2)


class Header(NamedTuple):
    """The state of a freshly opened image.

    Attributes:
        class_name: The name of its class.
        attributes: The names of all its attributes, with a space around each.
        late_info: What decoding adds to `info`, such as a PNG's last chunks.
    """

    class_name: str
    attributes: str
    mode: str
    size: tuple[int, int]
    palette: tuple[str, str | None, bytes] | None
    info: dict[Any, Any]
    late_info: dict[Any, Any]

    @classmethod
    def of(cls, image: Image.Image) -> "Header":
        colours = image.palette
        return cls(
            f"{type(image).__module__}.{type(image).__qualname__}",
            f" {' '.join(vars(image))} ",
            image.mode,
            image.size,
            (colours.mode, colours.rawmode, bytes(colours.palette)) if colours else None,
            image.info.copy(),
            {},
        )

    def new_palette(self) -> ImagePalette.ImagePalette | None:
        if self.palette is None:
            return None
        palette = ImagePalette.ImagePalette(self.palette[0], self.palette[2])
        palette.rawmode, palette.dirty = self.palette[1], 1
        return palette


def _extension_of(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return list(value)
    if kind is TiffImagePlugin.IFDRational:
        return msgpack.ExtType(_RATIONAL, _pack((value.numerator, value.denominator)))
    if kind is PngImagePlugin.iTXt:
        return msgpack.ExtType(_TEXT, _pack((str(value), value.lang, value.tkey)))
    raise TypeError


def _value_of(code: int, data: bytes) -> Any:
    return (TiffImagePlugin.IFDRational if code == _RATIONAL else PngImagePlugin.iTXt)(
        *_unpack(data)
    )


def _pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_extension_of, strict_types=True)


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_value_of, use_list=False, strict_map_key=False)


def packed(header: Header) -> bytes | None:
    """Return None for a header that would not come back as it is."""
    try:
        data = _pack(tuple(header))
    except (TypeError, ValueError, OverflowError):
        return None
    return data if unpacked(data) == header else None


def unpacked(data: bytes) -> Header:
    return Header(*_unpack(data))
