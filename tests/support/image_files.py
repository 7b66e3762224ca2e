"""Image files of every kind, for comparing our `DataLoader` with torch's."""

import time

import numpy as np
from PIL import Image, PngImagePlugin


def _turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def _text():
    text = PngImagePlugin.PngInfo()
    text.add_text("Title", "noise")
    text.add_itxt("Author", "Zoë", "en", "Author")
    return text


# Each file's mode, and its arguments of `save`.
KINDS = {
    "colour.jpg": ("RGB", {"quality": 92}),
    "full.jpg": ("RGB", {"subsampling": 0, "dpi": (72, 72), "comment": "noise"}),
    "grey.jpg": ("L", {}),
    "cmyk.jpg": ("CMYK", {}),
    "progressive.jpg": ("RGB", {"progressive": True}),
    "turned.jpg": ("RGB", {"exif": _turned()}),
    "colour.png": ("RGB", {"pnginfo": _text()}),
    "keyed.png": ("RGB", {"transparency": (100, 100, 100)}),
    "turned.png": ("RGB", {"exif": _turned()}),
    "alpha.png": ("RGBA", {}),
    "palette.png": ("P", {}),
    "clear.png": ("P", {"transparency": 3}),
    "veiled.png": ("P", {"transparency": bytes(range(0, 256, 16))}),
    "grey.png": ("L", {}),
    "grey-alpha.png": ("LA", {}),
    "bits.png": ("1", {}),
    "deep.png": ("I;16", {}),
    "frames.png": ("RGB", {"save_all": True}),
    "colour.bmp": ("RGB", {}),
    "palette.bmp": ("P", {}),
    "palette.gif": ("P", {}),
    "clear.gif": ("P", {"transparency": 3}),
    "frames.gif": ("P", {"save_all": True}),
    "colour.webp": ("RGB", {}),
    "alpha.webp": ("RGBA", {"lossless": True}),
    "colour.tif": ("RGB", {}),
    "packed.tif": ("RGB", {"compression": "tiff_lzw"}),
    "turned.tif": ("RGB", {"exif": _turned()}),
    "grey.tif": ("L", {}),
    "float.tif": ("F", {}),
    "frames.tif": ("RGB", {"save_all": True}),
}


def noise(seed, size, mode="RGB"):
    """Return an image whose levels leave a filter room to overshoot, and show a shift or a blur."""
    levels = np.random.default_rng(seed).integers(56, 200, (size[1], size[0], 4), np.uint8)
    if mode == "I;16":
        return Image.fromarray(levels[..., 0].astype(np.uint16) ** 2 // 100)
    if mode in ("RGBA", "LA"):
        return Image.fromarray(levels).convert(mode)
    image = Image.fromarray(levels[..., :3])
    if mode != "P":
        return image.convert(mode)
    # torchvision returns uninitialised memory for a PNG whose palette needs under 8 bits.
    image = image.quantize(16)
    image.putpalette(bytes(image.getpalette()).ljust(3 * 32, b"\x80"))
    return image


def write(folder, kind, size=(48, 40), seed=0):
    mode, options = KINDS[kind]
    if options.get("save_all"):
        options = options | {"append_images": [noise(seed + 1, size, mode)]}
    path = folder / f"{seed}-{size[0]}x{size[1]}-{kind}"
    noise(seed, size, mode).save(path, **options)
    return path


def settle():
    """Wait until the cache takes the files that were just written."""
    time.sleep(0.03)


def written(folder, kinds, size=(48, 40)):
    """Return the paths of one file of each kind, all ready for the cache."""
    paths = [write(folder, kind, size, seed) for seed, kind in enumerate(kinds)]
    settle()
    return paths
