"""A TIFF gives its stored values, whatever their type, byte order and compression."""

import io

import numpy as np
import pytest
import tifffile

from loader_server.codecs import images
from loader_server.codecs.codec import BadImage


def tiff(values, **options):
    tifffile.imwrite(out := io.BytesIO(), values, **options)
    return out.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_values_are_exact(dtype, order, compression):
    values = np.frombuffer(np.random.default_rng(0).bytes(48 * int(dtype[1])), dtype).reshape(6, 8)
    file = tiff(values, byteorder=order, compression=compression)
    assert np.array_equal(images.decode_values(file), values, equal_nan=True)


@pytest.mark.parametrize("dtype", ["u2", "i2", "f4"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_masks_and_images_are_read_alike_and_upright(dtype, orientation):
    values = np.random.default_rng(0).integers(0, 2, (6, 8))
    options = {"byteorder": ">", "compression": "zlib", "extratags": [(274, "H", 1, orientation)]}
    shown, top = np.rot90(values, {1: 0, 3: 2, 6: 3}[orientation]), 1 if dtype == "f4" else 257
    assert np.array_equal(images.decode_mask(tiff(values.astype(dtype), **options)), shown)
    picture = images.decode_noting(tiff((values * top).astype(dtype), **options))[0]
    assert np.array_equal(picture[..., 0], shown * (255 if dtype == "f4" else 1))


def test_what_cannot_be_held_is_refused_with_a_way_out():
    with pytest.raises(BadImage, match="complex64. Save real numbers"):
        images.decode_values(tiff(np.zeros((6, 8), "c8")))
    with pytest.raises(BadImage, match="Save class indices"):
        images.decode_mask(tiff(np.full((6, 8), 2**31, "u4")))
