"""Whatever the user's code does to a stand-in for an image, it gets what Pillow gives."""

import copy
import gc
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw, ImageFile, ImageOps, ImageSequence, ImageStat
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from loader_client import DataLoader
from tests.support import image_files, oracle
from tests.support.oracle import Mapped, check, counts

pytestmark = pytest.mark.filterwarnings("ignore:Palette images", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return image_files.written(tmp_path_factory.mktemp("kinds"), image_files.KINDS, (33, 24))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def in_thread(function, image):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, image).result()


def through_pixel_access(image):
    pixels = image.load()
    corner, image_copy = pixels[0, 0], image.copy()
    image_copy.load()[1, 1] = corner
    return corner, pixels[2, 3], image_copy


def closed(image):
    kept = image.copy()
    image.close()
    return kept, oracle.attempt(image.copy), oracle.attempt(image.load), image.size


def exited(image):
    with image as entered:
        assert entered is image
    return oracle.attempt(image.convert, "RGB"), oracle.attempt(np.array, image)


def exited_after_loading(image):
    with image:
        image.load()
    return image.convert("RGB"), oracle.attempt(image.seek, 1), getattr(image, "fp", None)


def changed_after_a_copy(image):
    earlier = image.convert("RGB").crop((1, 1, 9, 9)), image.copy()
    image.paste(0, (0, 0, 5, 5))
    return earlier, image.convert("RGB")


def with_palette_changed_in_place(image):
    image.load()
    if image.palette:
        image.palette.getcolor((1, 2, 3), image)
        ImageDraw.Draw(image).point((0, 0), (4, 5, 6))
    return image.convert("RGB")


USES = {
    "nothing": lambda im: None,
    "facts": lambda im: (im.size, im.mode, im.format, im.getbands(), im.info.copy(), im.readonly),
    "names": lambda im: (type(im).__name__, im.__class__.__module__, repr(im).split(" at ")[0]),
    "classes": lambda im: (
        [isinstance(im, kind) for kind in (Image.Image, ImageFile.ImageFile, torch.Tensor)],
        type(im) == Image.Image,  # noqa: E721
        type(im) in {Image.Image: 1},
    ),
    "attributes": lambda im: [
        (name, hasattr(im, name))
        for name in ("filename", "shape", "n_frames", "text", "tag_v2", "quantization", "fp")
    ],
    "filename": lambda im: im.filename,
    "own attribute": lambda im: (setattr(im, "label", 3), im.copy(), im.label),
    "frames": lambda im: (getattr(im, "n_frames", 1), getattr(im, "is_animated", False), im.tell()),
    "pickle": lambda im: pickle.loads(pickle.dumps(im)),
    "deepcopy": copy.deepcopy,
    "copy.copy": copy.copy,
    "asarray": np.asarray,
    "bytes": lambda im: im.tobytes(),
    "equality": lambda im: (im == im.copy(), im.copy() == im.copy(), im.copy() == im, im != 1),
    "save": saved,
    "save as it was": lambda im: saved(im, im.format),
    "save with its quality": lambda im: saved(im, "JPEG", quality="keep"),
    "save all": lambda im: saved(im, "GIF", save_all=True, append_images=[im.rotate(180)]),
    "draft": lambda im: (im.draft("RGB", (8, 6)), im.size, im.convert("RGB")),
    "draft when loaded": lambda im: (im.load() and 0, im.draft("L", (8, 6)), im.convert("RGB")),
    "thumbnail": lambda im: im.thumbnail((9, 9), Image.NEAREST),
    "verify": lambda im: im.verify(),
    "seek": lambda im: (im.convert("RGB"), im.seek(1), im.convert("RGB"), im.seek(0), im.copy()),
    "sequence": lambda im: [frame.convert("RGB") for frame in ImageSequence.Iterator(im)],
    "palette": lambda im: im.palette and (im.palette.mode, im.palette.tobytes(), im.palette.colors),
    "loaded palette": lambda im: (im.load() and 0, USES["palette"](im)),
    "putpalette": lambda im: (im.putpalette(range(96)), im.convert("RGB")),
    "palette in place": with_palette_changed_in_place,
    "transparency": lambda im: (im.info.update(transparency=1), im.convert("RGB"), im.copy()),
    "no transparency": lambda im: (im.info.pop("transparency", 0), im.convert("RGB")),
    "pixel access": through_pixel_access,
    "getdata": lambda im: list(im.getdata())[:9],
    "statistics": lambda im: ImageStat.Stat(im).mean,
    "draw": lambda im: (ImageDraw.Draw(im).rectangle((1, 1, 5, 5), 1), im.convert("RGB")),
    "changed after a copy": changed_after_a_copy,
    "exif": lambda im: dict(im.getexif()),
    "changed exif": lambda im: (im.getexif().update({274: 3}), ImageOps.exif_transpose(im)),
    "exif_transpose": ImageOps.exif_transpose,
    "exif_transpose in place": lambda im: ImageOps.exif_transpose(im, in_place=True),
    "as an argument": lambda im: (ImageChops.invert(im), Image.blend(im, im.copy(), 0.5)),
    "as a mask": lambda im: Image.composite(im, im.rotate(180), im.copy()),
    "to tensors": lambda im: (transforms.ToTensor()(im), v2.ToImage()(im), tv_tensors.Mask(im)),
    "fills by type": lambda im: v2.Pad(1, {Image.Image: 1, "others": 0})(im),
    "fills by its own type": lambda im: v2.Pad(1, {im.__class__: 1, "others": 0})(im),
    "bad crop": lambda im: im.crop((9, 0, 3, 5)),
    "empty crop": lambda im: im.crop((3, 3, 3, 5)),
    "crop of NaN": lambda im: im.crop((0, 0, float("nan"), 5)),
    "bad size": lambda im: im.resize((0, 5)),
    "size of floats": lambda im: im.resize((4.0, 5.0)),
    "bad filter": lambda im: im.resize((4, 5), "bilinear"),
    "bad transpose": lambda im: im.transpose(9),
    "close": closed,
    "with": exited,
    "with and load": exited_after_loading,
    "another thread": lambda im: in_thread(lambda im: np.array(im.convert("RGB").rotate(9)), im),
}
STARTS = {
    "opened": Image.open,
    "bytes": lambda path: Image.open(io.BytesIO(path.read_bytes())),
    "derived": lambda path: Image.open(path).convert("RGB").crop((1, 2, 30, 20)).transpose(0),
    "copied": lambda path: Image.open(path).copy(),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_of_an_image_gives_what_it_gives_under_torch(paths, use):
    def sample(item):
        image = STARTS[item[0]](item[1])
        return {f"{item[0]} {item[1].name}": (oracle.attempt(USES[use], image), image)}

    # Each start comes first for some kinds of file, which are then cold.
    starts = [*STARTS] * len(paths)
    items = [(start, path) for n, path in enumerate(paths) for start in ("opened", starts[n])]
    check(Mapped(sample, items[::-1]), batch_size=len(items))


def test_images_that_the_dataset_keeps_are_real_and_serve_the_next_epoch(paths):
    def run(kind):
        kept = {}

        def sample(path):
            if path not in kept:
                kept[path] = Image.open(path), Image.open(path).convert("RGB").transpose(1)
                return None
            return [transforms.ToTensor()(image) for image in kept[path]]

        loader = kind(Mapped(sample, paths), 4, collate_fn=list)
        return oracle.epoch(loader) + oracle.epoch(loader) + list(oracle.leaves(kept))

    expected = run(oracle.TorchLoader)
    oracle.assert_same(run(DataLoader), expected, name="cold")
    oracle.assert_same(run(DataLoader), expected, name="warm")


def test_a_stream_is_closed_only_when_pillow_would_close_it(paths):
    def sample(path):
        with open(path, "rb") as file:
            with Image.open(file) as image:
                image.load()
            states = [file.closed]
            Image.open(file).convert("RGB").close()
            states.append(file.closed)
            Image.open(file).close()
            return {path.name: [*states, file.closed]}

    check(Mapped(sample, paths))


def test_a_stream_that_is_used_again_leaves_its_earlier_image_alone(paths):
    def sample(path):
        stream = io.BytesIO(path.read_bytes())
        image = Image.open(stream)
        image.load()
        stream.seek(0)
        stream.write(paths[0].read_bytes()[::-1])
        return {path.name: image.rotate(5)}

    check(Mapped(sample, paths))


def test_an_image_that_starts_within_a_file_is_read_as_pillow_reads_it(paths, tmp_path):
    (pack := tmp_path / "pack").write_bytes(paths[0].read_bytes() + paths[6].read_bytes())
    image_files.settle()

    def sample(offset):
        with open(pack, "rb") as file:
            file.seek(offset)
            return oracle.attempt(lambda: Image.open(file).convert("RGB"))

    check(Mapped(sample, [0, paths[0].stat().st_size]))


def test_no_file_stays_open(paths):
    def sample(path):
        with Image.open(path) as image:
            return image.size, Image.open(path).convert("RGB"), Image.open(path).size

    def open_files():
        links = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
        return sorted(link for link in links if link.startswith(str(paths[0].parent)))

    gc.collect()
    before, loader = open_files(), check(Mapped(sample, paths))
    assert open_files() == before and counts(loader)["deferred"]
