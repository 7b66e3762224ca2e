"""HEIC, MPO, PFM and PNGs with large metadata are samples, from any kind of store."""

import io
import subprocess
import sys
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from loader_client import LoaderError
from loader_server.codecs import images
from loader_server.codecs.codec import BadImage
from tests.support import data

PICTURE = data.picture(0, 96, 64, 32)


def rotation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def saved(format_name, **options):
    Image.fromarray(PICTURE).save(file := io.BytesIO(), format_name, **options)
    return file.getvalue()


def heic(**options):
    heif = pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(PICTURE))
    heif.save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def mpo():
    return saved("MPO", quality=95, save_all=True, append_images=[Image.new("RGB", (20, 30))])


def pfm():
    return cv2.imencode(".pfm", PICTURE[..., ::-1] / np.float32(255))[1].tobytes()


def png_with_metadata():
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", "x" * (2 << 20), zip=True)
    texts.add_text("Comment", "x" * (2 << 20), zip=True)
    return saved("PNG", pnginfo=texts, icc_profile=bytes(2 << 20))


def served(folder, name, content, **options):
    (folder / "cat").mkdir()
    (folder / "cat" / name).write_bytes(content)
    store = data.build(folder, strict=True, **options)
    return data.render(store, [], dtype="uint8", channels_last=True)["image"][0]


@pytest.mark.parametrize("encoding", ["auto", "raw", "original"])
@pytest.mark.parametrize(
    ("name", "make"),
    [("a.HEIC", heic), ("a.mpo", mpo), ("a.pfm", pfm), ("a.png", png_with_metadata)],
)
def test_a_file_in_a_class_folder_gives_its_picture(tmp_path, name, make, encoding):
    assert data.psnr(served(tmp_path, name, make(), encoding=encoding), PICTURE) > 33


@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_a_rotated_heic_is_rotated_once(tmp_path, encoding):
    image = served(tmp_path, "a.heic", heic(exif=rotation(6).tobytes()), encoding=encoding)
    assert data.psnr(image, np.rot90(PICTURE, -1)) > 33


def test_a_heic_without_the_extra_stops_the_build(tmp_path, monkeypatch):
    (tmp_path / "a.heic").write_bytes(heic())
    data.save(tmp_path / "b.png", PICTURE)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(LoaderError, match=r"HEIC image needs the extra \[heic\]"):
        data.build(data.listing(tmp_path, ["b.png 0", "a.heic 1"]))


def test_the_heic_plugin_loads_only_for_a_heic_and_is_not_registered(tmp_path):
    (tmp_path / "heic").write_bytes(heic())
    (tmp_path / "png").write_bytes(saved("PNG"))
    code = """if True:
        import sys
        from PIL import Image
        from loader_server.codecs import images
        images.decode_noting(open(f"{sys.argv[1]}/png", "rb").read())
        assert "pillow_heif" not in sys.modules
        images.decode_noting(open(f"{sys.argv[1]}/heic", "rb").read())
        assert "HEIF" not in Image.OPEN
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize("make", [heic, pfm, png_with_metadata])
def test_a_cut_file_is_damaged(make):
    content = make()
    for length in 30, len(content) // 2, len(content) - 100:
        with pytest.raises(BadImage):
            images.decode_noting(content[:length])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("dtype", "scale"), [("<f4", b"-1.0"), (">f4", b"1.0")])
def test_a_pfm_gives_opencvs_values(channels, dtype, scale):
    values = np.random.default_rng(0).normal(size=(5, 7, channels)).astype(dtype)
    content = b"%s\n7 5\n%s\n%s" % (b"Pf" if channels == 1 else b"PF", scale, values.tobytes())
    theirs = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    ours = images.decode_values(content)
    assert np.array_equal(ours, theirs if channels == 1 else theirs[..., ::-1])


def test_a_pngs_texts_are_never_inflated_and_its_rotation_stays():
    body = b"zTXtComment\0\0" + zlib.compress(bytes(50 << 20))
    chunk = (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)
    plain = saved("PNG", exif=rotation(3))
    content = plain[:33] + chunk * 10 + plain[33:-12] + chunk + plain[-12:]
    tracemalloc.start()
    try:
        pixels, peak = images.decode_noting(content)[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(pixels, PICTURE) and peak < 10 << 20
    assert images.read_header(content).orientation == 3
