"""An `ImageFolder` as the source gives what it gives itself, or is refused."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from loader_client import DataLoader, LoaderError, ZmqDataset
from loader_server import build_store
from tests.support import data

ONE = ["--workers", "1"]
PIXELS = data.picture(0, 40, 24)
DEEP = PIXELS.astype(np.uint16) * 13


def assert_same(source, folder, transform=None):
    with ZmqDataset(source, transform, batch_size=1, server_args=ONE) as ds:
        for batch, (image, label), (path, _) in zip(ds, folder, folder.samples, strict=True):
            assert batch["image"].dtype == image.dtype and batch["label"] == label
            assert torch.equal(batch["image"][0], image), path


def save_turned(folder):
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for ending in ("jpg", "png", "webp"):
            data.save(folder / f"{orientation}/a.{ending}", PIXELS, exif=exif)


def test_pillows_pixels(tmp_path, recwarn):
    save_turned(tmp_path / "set")
    (folder := tmp_path / "set/10").mkdir()
    picture = Image.fromarray(PIXELS)
    for mode, ending in ("L", "jpg"), ("CMYK", "jpg"), ("CMYK", "tif"), ("P", "png"), ("1", "bmp"):
        picture.convert(mode).save(folder / f"{mode}.{ending}")
    picture.convert("P").save(folder / "transparent.png", transparency=3)
    picture.putalpha(picture.getchannel("R"))
    for at in range(12):
        picture.convert("RGBA" if at else "LA").save(folder / f"alpha{at}.png")
    cv2.imwrite(str(folder / "deep.png"), DEEP)
    source = ImageFolder(folder.parent, v2.PILToTensor())
    assert_same(source, source)
    assert not recwarn


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_decode_images_pixels(tmp_path):
    save_turned(tmp_path / "set")
    source = ImageFolder(tmp_path / "set", v2.CenterCrop(20), loader=decode_image)
    assert_same(source, source)
    source.transform = None
    assert_same(source, source)


@pytest.mark.parametrize("pixels", [PIXELS[..., 0], PIXELS[..., [0, 1, 2, 0]], DEEP])
def test_what_decode_image_does_not_make_rgb_is_refused(tmp_path, pixels):
    (tmp_path / "set/a").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "set/a/odd.png"), pixels)
    with pytest.raises(LoaderError, match=r"odd\.png has the mode.*leave out.*loader="):
        ZmqDataset(ImageFolder(tmp_path / "set", loader=decode_image))


def test_a_loader_that_only_has_a_decoders_name_is_refused_with_advice_that_works(tmp_path):
    def read_image(path):
        return 255 - torch.tensor(np.array(Image.open(path)))

    data.save(tmp_path / "set/a/0.png", PIXELS)
    source = ImageFolder(tmp_path / "set", loader=read_image)
    with pytest.raises(LoaderError, match="loader of its own. Our DataLoader runs it"):
        ZmqDataset(source)
    ((image, _),) = DataLoader(source)
    assert torch.equal(image[0], source[0][0])


def test_deep_grey_is_refused_and_a_store_keeps_its_pixels(tmp_path):
    data.save(tmp_path / "set/a/deep.png", DEEP[..., 0])
    with pytest.raises(LoaderError, match=r"deep\.png has more than 8 bits.*build_store"):
        ZmqDataset(ImageFolder(tmp_path / "set"))
    store = build_store(ImageFolder(tmp_path / "set"), tmp_path / "store", workers=1)
    assert_same(store, ImageFolder(tmp_path / "set", v2.PILToTensor()), v2.PILToTensor())


@pytest.mark.filterwarnings("ignore:1 sample is skipped")
def test_a_damaged_file_shifts_no_index(tmp_path):
    for at in range(4):
        data.save(tmp_path / f"set/a/{at}.png", PIXELS)
    (tmp_path / "set/a/1.png").write_text("no image")
    with pytest.raises(LoaderError, match=r"a/1\.png"):
        ZmqDataset(ImageFolder(tmp_path / "set"), indices=[2], server_args=ONE)
