"""An image cache of format 1, as release 3 wrote it, serves all its entries. It never changes."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, features
from torchvision.transforms.functional import pil_to_tensor

from loader_client import DataLoader
from loader_client.dropin import pillow_files
from loader_client.protocol import paths
from loader_server.image_cache import upkeep
from tests.support import released
from tests.support.oracle import decodings_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")


def with_pillow(data, mode=None):
    image = Image.open(io.BytesIO(data))
    return np.array(image.convert(mode) if mode else image), repr(image.info)


def deferred(data):
    return pil_to_tensor(Image.open(io.BytesIO(data))), ""


def with_opencv(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR), ""


def with_torchvision(data):
    encoded = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return torchvision.io.decode_image(encoded).numpy(), ""


# Each entry's file, its reader and the loader's `cache`. Only entries of bytes outlast an inode.
ENTRIES = {
    "rgb": ("photo.jpg", lambda data: with_pillow(data, "RGB"), "exact"),
    "text": ("text.png", lambda data: with_pillow(data, "RGB"), "exact"),
    "palette": ("palette.png", with_pillow, "exact"),
    "blocks": ("other.jpg", deferred, "blocks"),
    "opencv": ("photo.jpg", with_opencv, "exact"),
    "torchvision": ("text.png", with_torchvision, "exact"),
}


def read_all(folder):
    """Return each entry's pixels and `info`, as a loader gives them."""
    found = {}
    for name, (file, read, cache) in ENTRIES.items():
        data = (folder / file).read_bytes()
        (found[name],) = DataLoader([data], None, collate_fn=read, cache=cache)
    return found


@pytest.fixture
def pinned(tmp_path, monkeypatch):
    """Put the cache in place, as the libraries that filled it would find it in this boot."""
    folder = released.unpack(released.FOLDER / "image-cache1.zip", tmp_path / "pinned")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    paths.make_private(cache := paths.cache_home() / f"images-1-{boot}")
    for file in (folder / "cache").iterdir():
        os.utime(shutil.copy(file, cache), ns=(10**18, 10**18))  # An archive keeps no seal.
    versions = json.loads((folder / "versions.json").read_text())
    for library in ("PIL", "cv2", "torchvision"):
        monkeypatch.setattr(sys.modules[library], "__version__", versions[library])
    monkeypatch.setattr(features, "version", lambda name: versions[name])
    monkeypatch.setattr(pillow_files, "_reader", pillow_files._reader.__wrapped__)
    return folder


def test_each_entry_is_a_hit_with_its_pixels(pinned):
    found = {}
    assert upkeep.describe()[0].images == len(ENTRIES)
    assert decodings_in(lambda: found.update(read_all(pinned))) == 0
    with np.load(pinned / "expected.npz") as expected:
        for name, (pixels, info) in found.items():
            np.testing.assert_array_equal(pixels, expected[name], strict=True)
            assert info == expected[f"{name} info"]
