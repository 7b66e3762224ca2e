"""Files are read as their libraries read them, whether they are cached, damaged or changed."""

import io
import os
import shutil
import warnings

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torchvision import io as vision
from torchvision import transforms

from loader_client import DataLoader
from tests.support import data, image_files, oracle
from tests.support.oracle import Mapped, TorchLoader, attempt, check, counts, decodings_in

pytestmark = pytest.mark.filterwarnings("ignore:Palette images")
to_tensor = transforms.ToTensor()


def from_file(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


READERS = {
    "Pillow": lambda path: to_tensor(Image.open(path).convert("RGB")),
    "Pillow's own mode": lambda path: np.array(Image.open(path)),
    "Pillow on a file": lambda path: to_tensor(from_file(path)),
    "Pillow on bytes": lambda path: np.array(Image.open(io.BytesIO(path.read_bytes()))),
    "imread": lambda path: cv2.imread(str(path)),
    "imread in grey": lambda path: cv2.imread(str(path), flags=cv2.IMREAD_GRAYSCALE),
    "imread unchanged": lambda path: cv2.imread(str(path), cv2.IMREAD_UNCHANGED),
    "imdecode": lambda path: cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR),
    "decode_image": lambda path: vision.decode_image(vision.read_file(str(path)), "RGB"),
    "read_image": lambda path: vision.read_image(str(path)),
    "read_image with EXIF": lambda path: vision.read_image(str(path), apply_exif_orientation=True),
}


def read_by_all(path):
    return {f"{name} of {path.name}": attempt(read, path) for name, read in READERS.items()}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    kinds = ["colour.jpg", "turned.jpg", "grey.jpg", "colour.png", "palette.png", "alpha.webp"]
    return image_files.written(tmp_path_factory.mktemp("images"), kinds)


def test_each_reader_and_flag_gets_its_own_bytes_of_every_kind_of_file(tmp_path):
    check(Mapped(read_by_all, image_files.written(tmp_path, image_files.KINDS, (21, 14))))


@pytest.mark.parametrize("reader", READERS)
def test_a_warm_epoch_decodes_nothing_even_in_a_new_loader(paths, reader):
    dataset = Mapped(READERS[reader], paths)
    cold, warm = (DataLoader(dataset, None) for _ in range(2))
    assert decodings_in(lambda: list(cold)) >= len(paths)
    assert decodings_in(lambda: list(warm)) == 0


def test_what_workers_have_decoded_serves_another_loader(paths):
    dataset = Mapped(read_by_all, paths)
    list(DataLoader(dataset, None, num_workers=1))
    assert decodings_in(lambda: list(DataLoader(dataset, None))) == 0


@pytest.mark.parametrize("options", [{"cache": None}, {"cache_bytes": 0}], ids=str)
def test_without_a_cache_each_epoch_decodes_and_nothing_is_kept(paths, options):
    dataset = Mapped(read_by_all, paths)
    loader = DataLoader(dataset, None, **options)
    with warnings.catch_warnings(action="error"):
        oracle.assert_same(oracle.epoch(loader), oracle.epoch(TorchLoader(dataset, None)))
    assert decodings_in(lambda: list(loader)) >= len(paths) * len(READERS)
    assert "cache" not in options or not os.path.exists(os.environ["XDG_CACHE_HOME"])


def test_a_cached_array_is_the_callers_own(paths):
    def sample(path):
        results = []
        for read in list(READERS.values()) * 2:
            pixels = read(path)
            results += [pixels * 1, getattr(pixels, "flags", None) and pixels.flags.c_contiguous]
            pixels[:] = 0
        return results

    check(Mapped(sample, paths[:4]))


def test_imread_fills_an_array_that_it_is_given(paths):
    def sample(path):
        cv2.imread(str(path), out := np.zeros((40, 48, 3), np.uint8))
        return out

    check(Mapped(sample, paths[:1]))


def steps_of(source):
    """Return the result or the error of each call, so that an error at another call shows."""
    if isinstance(image := attempt(Image.open, source), str):
        return "open", image
    steps = [image.size, attempt(image.convert, "RGB"), attempt(lambda: image.load() and 0)]
    for use in (lambda im: im.crop((0, 0, 5, 5)), to_tensor, np.array, lambda im: im.verify()):
        steps.append(attempt(use, Image.open(source)))
    return steps


def cut(path, share):
    content = path.read_bytes()
    (shorter := path.with_name(f"{share}-{path.name}")).write_bytes(
        content[: int(share * len(content))]
    )
    return shorter


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    ["colour.jpg", "progressive.jpg", "grey.jpg", "colour.png", "palette.png", "colour.bmp"]
    + ["palette.gif", "colour.webp", "colour.tif", "grey.tif"],
)
def test_a_damaged_file_raises_the_same_error_at_the_same_call(tmp_path, kind):
    whole = image_files.write(tmp_path, kind)
    content = bytearray(whole.read_bytes())
    content[len(content) * 3 // 4 : len(content) * 3 // 4 + 8] = b"\xff\xd3" * 4
    (spoilt := tmp_path / kind).write_bytes(content)
    paths = [spoilt, *(cut(whole, share) for share in (0, 0.004, 0.8, 0.9995))]
    # torchvision can crash on damaged files of other formats.
    names = ["imread", "imdecode"] + ["decode_image", "read_image"] * kind.endswith("jpg")
    image_files.settle()

    def sample(path):
        # OpenCV and torchvision may leave the missing pixels uninitialised.
        others = [attempt(READERS[name], path) for name in names]
        others = [getattr(each, "shape", each) for each in others]
        return {path.name: (steps_of(path), steps_of(io.BytesIO(path.read_bytes())), others)}

    check(Mapped(sample, paths))


def test_what_is_no_image_file_raises_the_same_error(tmp_path, paths):
    (tmp_path / "text.jpg").write_text("<html>Not found</html>")
    (tmp_path / "link.jpg").symlink_to(tmp_path / "missing.jpg")
    image_files.settle()
    names = "text.jpg", "missing.jpg", "link.jpg", "", "text.jpg/below"
    check(Mapped(lambda path: (steps_of(path), read_by_all(path)), [tmp_path / n for n in names]))


def test_a_wrong_call_raises_the_same_error_even_if_the_file_is_cached(paths):
    path, content = str(paths[0]), paths[0].read_bytes()
    calls = [
        lambda: (Image.open(path).convert("RGB"), cv2.imread(path), vision.read_image(path)),
        lambda: cv2.imdecode(np.frombuffer(content, np.uint8), 1),
        lambda: Image.open(),
        lambda: Image.open(None),
        lambda: Image.open(content),
        lambda: Image.open(io.StringIO("text")),
        lambda: Image.open(path, "w"),
        lambda: Image.open(path, None),
        lambda: Image.open(file=path),
        lambda: Image.open(path, formats=["PNG"]),
        lambda: Image.open(mode="r", fp=path),
        lambda: cv2.imread(None),
        lambda: cv2.imread(path, 1.0),
        lambda: cv2.imread(name=path),
        lambda: cv2.imread(flags=0, filename=path),
        lambda: cv2.imdecode(content, 1),
        lambda: cv2.imdecode(path, 1),
        lambda: vision.read_image(path, "PURPLE"),
        lambda: vision.decode_image(np.frombuffer(content, np.uint8)),
        lambda: to_tensor(path),
        lambda: transforms.functional.to_tensor(pic=Image.open(path)),
    ]
    check(Mapped(lambda call: {call.__code__.co_firstlineno: attempt(call)}, calls))


def test_a_stream_that_is_closed_too_soon_raises_the_same_error(paths):
    def sample(path):
        results = []
        for stream in (open(path, "rb"), io.BytesIO(path.read_bytes())):  # noqa: SIM115
            with stream:
                image = Image.open(stream)
            results += [image.size, attempt(image.convert, "RGB"), attempt(Image.open, stream)]
        return {path.name: (read_by_all(path), results)}

    check(Mapped(sample, paths))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_decompression_bomb_raises_or_warns_as_under_torch(paths, monkeypatch, is_warm):
    def sample(path):
        with warnings.catch_warnings(record=True, action="always") as caught:
            image = attempt(Image.open, path)
        return getattr(image, "size", image), [str(each.message) for each in caught]

    if is_warm:
        list(DataLoader(Mapped(read_by_all, paths), None))
    for limit, word in ((500, "DecompressionBombError"), (1500, "exceeds limit")):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert word in str(sample(paths[0]))
        check(Mapped(sample, paths))


@pytest.mark.parametrize("kind", ["colour.jpg", "colour.png", "grey.png"])
def test_a_cut_file_loads_only_while_pillow_is_told_to_load_it(tmp_path, monkeypatch, kind):
    dataset = Mapped(steps_of, [cut(image_files.write(tmp_path, kind), 0.8)])
    image_files.settle()
    for loads in (True, False, True):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", loads)
        assert isinstance(dataset[0][1], Image.Image) == loads
        check(dataset)


def test_a_cut_file_that_a_second_try_has_loaded_still_raises_at_the_first(tmp_path, monkeypatch):
    def sample(path):
        image = Image.open(path)
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        lenient = image.convert("RGB")
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
        return lenient, steps_of(path)

    paths = [cut(image_files.write(tmp_path, kind), 0.8) for kind in ("colour.jpg", "colour.png")]
    image_files.settle()
    check(Mapped(sample, paths))


def overwrite(path, other):
    """Keep the file's size and time too."""
    before = path.stat()
    path.write_bytes(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def relink(path, other):
    path.unlink()
    path.symlink_to(other)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=len)
@pytest.mark.parametrize(
    "change",
    [overwrite, relink, lambda path, other: other.replace(path), lambda path, _: path.unlink()],
    ids=["overwritten", "linked", "replaced", "deleted"],
)
def test_a_file_that_changes_between_epochs_is_noticed(tmp_path, change, options):
    path, other = tmp_path / "a.png", tmp_path / "b.png"
    for seed, each in enumerate((path, other)):
        image_files.noise(seed, (20, 10)).save(each, compress_level=0)
    image_files.settle()
    dataset = Mapped(read_by_all, [path])
    loader = DataLoader(dataset, None, **options)
    list(loader), list(loader)
    change(path, other)
    expected = list(oracle.leaves(list(TorchLoader(dataset, None))))
    for _ in range(2):
        oracle.assert_same(list(oracle.leaves(list(loader))), expected)


def test_a_scratch_file_that_each_sample_writes_and_deletes_is_read_afresh(paths, tmp_path):
    def sample(path):
        shutil.copy(path, scratch := tmp_path / "scratch")
        results, image = read_by_all(scratch), Image.open(scratch)
        image.load()
        scratch.unlink()
        return results, image

    check(Mapped(sample, paths))


def test_an_open_image_outlives_its_file(paths, tmp_path):
    def sample(path):
        shutil.copy(path, scratch := tmp_path / "scratch")
        image = Image.open(scratch)
        scratch.unlink()
        return image.convert("RGB")

    check(Mapped(sample, paths))


def test_a_relative_path_follows_the_working_folder(paths, tmp_path, monkeypatch):
    for number, path in enumerate(paths[:2]):
        (folder := tmp_path / str(number)).mkdir()
        shutil.copy2(path, folder / "a.jpg")
        image_files.settle()
        monkeypatch.chdir(folder)
        check(Mapped(read_by_all, [path.with_name("a.jpg").relative_to(path.parent)]))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    paths = [data.save(folder / name, data.picture(1, 403, 301, 32)) for name in ("a.jpg", "a.png")]
    image_files.settle()
    return paths


@pytest.mark.parametrize(
    "use",
    [
        lambda image: transforms.PILToTensor()(image.crop((5, 3, 300, 200)).transpose(0)),
        lambda image: transforms.PILToTensor()(image.crop((5, 3, 300, 200)).resize((99, 80))),
        lambda image: np.array(image.resize((99, 80), Image.BILINEAR)),
    ],
    ids=["cropped", "resized", "drawn early"],
)
def test_blocks_lose_little_of_a_jpeg_and_never_reach_an_exact_loader(photos, use):
    dataset = Mapped(lambda path: use(Image.open(path)), photos[:1])
    loader = DataLoader(dataset, cache="blocks")
    (cold,), (warm,), (expected,) = loader, loader, TorchLoader(dataset)
    assert torch.equal(cold, warm) and 36 < data.psnr(cold.numpy(), expected.numpy()) < 99
    assert decodings_in(lambda: list(loader)) == 0
    check(dataset, resizes=True)
    assert torch.equal(*loader, cold)


def test_blocks_take_far_less_room(photos, tmp_path, monkeypatch):
    def size_with(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        dataset = Mapped(READERS["Pillow"], copies)
        list(loader := DataLoader(dataset, cache=cache))
        return loader.stats()["cache_bytes"]

    copies = [shutil.copy(photos[0], tmp_path / f"{number}.jpg") for number in range(60)]
    image_files.settle()
    assert 0 < size_with("blocks") < size_with("exact") / 3


def test_blocks_leave_all_else_exact(photos):
    jpeg, png = photos
    list(DataLoader(Mapped(READERS["Pillow"], photos), cache="blocks"))
    calls = [
        lambda: read_by_all(png),
        lambda: [read(jpeg) for name, read in READERS.items() if not name.startswith("Pillow")],
        lambda: np.array(Image.open(jpeg)),
        lambda: np.array(Image.open(jpeg).convert("RGB").crop((1, 1, 90, 90))),
        lambda: Image.open(jpeg).convert("L"),
    ]
    assert counts(check(Mapped(lambda call: call(), calls), cache="blocks"))["cached"]


@pytest.mark.parametrize("library", ["Pillow", "OpenCV"])
def test_a_compression_augmentation_does_not_fill_the_cache(paths, library):
    def sample(content):
        image, quality = Image.open(io.BytesIO(content)).convert("RGB"), next(qualities)
        if library == "OpenCV":
            flags = cv2.IMWRITE_JPEG_QUALITY, quality
            return cv2.imdecode(cv2.imencode(".jpg", np.asarray(image), flags)[1], 1)
        image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
        return np.array(Image.open(buffer))

    qualities = iter(range(10, 90))
    loader = DataLoader(Mapped(sample, [paths[0].read_bytes()] * 40), 8)
    list(loader)
    stats = loader.stats()
    assert (stats["drawn_early"], stats["deferred"], stats["cached"]) == (40, 0, 0)
