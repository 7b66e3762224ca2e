import json
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

from loader_client import LoaderError, ops
from loader_server.codecs import blocks, images, jpeg, table
from loader_server.kernels.tiles import PREFIX_WORDS, join_tiles
from loader_server.sources.spec import ListSpec
from loader_server.store import survey
from tests.support import data


@pytest.mark.parametrize("grey", [False, True])
def test_any_window_of_a_tiled_jpeg_equals_that_of_a_whole_decode(grey):
    rng = np.random.default_rng(0)
    for width, height in [(1, 1), (32, 16), (33, 17), *rng.integers(1, 300, (25, 2)).tolist()]:
        pixels = data.picture(width, width, height, grain=2)
        blob = np.frombuffer(
            jpeg.TILED.encode(pixels[..., [0, 0, 0]].copy() if grey else pixels, 90), np.uint8
        )
        across, down = blob[8:16].view(np.uint32)
        file = blob[4 * (PREFIX_WORDS + across * down + 1) :]
        assert simplejpeg.decode_jpeg_header(file)[2] == ("Gray" if grey else "YCbCr")
        whole, out = simplejpeg.decode_jpeg(file, fastupsample=True), np.empty(len(blob), np.uint8)
        windows = [(0, 0, width, height), (width - 1, height - 1, width, height)]
        for _ in range(20):
            (left, right), (top, bottom) = (
                sorted(rng.integers(0, side, 2)) for side in (width, height)
            )
            windows.append((left, top, right + 1, bottom + 1))
        for left, top, right, bottom in windows:
            length, x, y = join_tiles(blob, out, left, top, right, bottom)
            part = simplejpeg.decode_jpeg(out[:length], fastupsample=True)
            assert np.array_equal(
                part[top - y : bottom - y, left - x : right - x], whole[top:bottom, left:right]
            )
            assert part.shape[0] < bottom - top + 32 and part.shape[1] < right - left + 64


@pytest.mark.parametrize("encoding", ["jpeg", "blocks", "original"])
@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_a_decoded_window_holds_all_that_the_filter_reads(tmp_path, monkeypatch, encoding, name):
    # Up to a shrink of 3, bilinear also reads the copies of a JPEG's edge that fill its last tiles.
    size = (512, 384) if (encoding, name) == ("jpeg", "bilinear") else (500, 381)
    data.save(tmp_path / "a.jpg", data.picture(0, *size, grain=3))
    store = data.build(data.listing(tmp_path, ["a.jpg 0"]), encoding=encoding)
    decoded = data.levels(store, [])[0]
    data.save(tmp_path / "b.png", decoded)
    plain = data.build(data.listing(tmp_path, ["b.png 0"], "raw.txt"))
    monkeypatch.setattr(jpeg, "reduction_for", lambda shrink: 1)
    crop = ops.RandomResizedCrop(48, scale=(0.001, 0.8), interpolation=name)
    padded = [ops.RandomCrop(90), ops.Pad(20, padding_mode="reflect"), crop]
    views = ops.Views([[ops.CenterCrop(99), ops.Resize(side, name)] for side in (7, 99)])
    for chain, most in (([crop], 0), (padded, 0), ([crop, ops.RandomRotation(30)], 2)):
        ours, wanted = (data.levels(each, chain, [0] * 80).astype(int) for each in (store, plain))
        # A window's coordinates round otherwise, and so a nearest pixel may be its neighbour.
        differ = np.abs(ours - wanted) > max(most, name != "bilinear")
        assert differ.mean() <= (1e-3 if name == "nearest" else 0)
    ours, wanted = (data.levels(each, [views])[0].astype(int) for each in (store, plain))
    assert np.abs(ours - wanted).max() <= 1


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:0"])
@pytest.mark.parametrize("restarts", [0, 3])
def test_a_file_is_decoded_only_down_to_its_window_and_gives_the_same_batch(
    tmp_path, monkeypatch, subsampling, restarts
):
    pixels = data.picture(0, 501, 603, grain=2)
    data.save(tmp_path / "a.jpg", pixels, subsampling=subsampling, restart_marker_blocks=restarts)
    store = data.build(data.listing(tmp_path, ["a.jpg 0"]), encoding="original")
    chain, heights, decode = (
        [ops.RandomResizedCrop(32, (0.002, 1), interpolation="lanczos")],
        [],
        jpeg.decode,
    )
    monkeypatch.setattr(jpeg, "decode", lambda *x: heights.append(x[1][1]) or decode(*x))
    ours = data.levels(store, chain, [0] * 60)
    assert min(heights) < 500
    monkeypatch.setattr(jpeg, "segments", lambda file: {})
    assert np.array_equal(ours, data.levels(store, chain, [0] * 60)) and min(heights[60:]) == 603


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_jpeg_has_the_header_that_pillow_reads(tmp_path, monkeypatch, mode):
    Image.fromarray(data.picture(0, 300, 7)).convert(mode).save(
        tmp_path / "a.jpg", comment=b"\xff\xc0"
    )
    header = images.read_header(file := (tmp_path / "a.jpg").read_bytes())
    monkeypatch.setattr(jpeg, "segments", lambda file: {})
    assert header == images.read_header(file) and header.size == (300, 7)


def test_a_large_shrink_weighs_nothing_past_a_jpegs_edge(tmp_path):
    data.save(tmp_path / "a.jpg", data.picture(0, 290, 210))
    store = data.build(data.listing(tmp_path, ["a.jpg 0"]), encoding="jpeg")
    wanted = Image.fromarray(data.levels(store, [])[0]).resize((20, 20), Image.BILINEAR)
    assert np.abs(data.levels(store, [ops.Resize((20, 20))])[0].astype(int) - wanted).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_is_decoded_small_upright_and_in_place(tmp_path, orientation, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = data.save(tmp_path / "a.jpg", data.picture(0, 1003, 805, 60), quality=95, exif=exif)
    wanted = ImageOps.exif_transpose(Image.open(file)).resize((60, 60), Image.BILINEAR)
    whole = ops.RandomResizedCrop(60, (0.9999, 1), (0.5, 2))
    reductions, decode = [], jpeg.decode
    monkeypatch.setattr(
        jpeg,
        "decode",
        lambda *given, **more: reductions.append(given[3]) or decode(*given, **more),
    )
    for options, bar in (({"encoding": "original"}, 41), ({"max_side": 160}, 40)):
        store = data.build(data.listing(tmp_path, ["a.jpg 0"]), **options)
        for chain in ([ops.Resize((60, 60))], [whole]):
            assert data.psnr(data.levels(store, chain)[0], wanted) > bar
    # These are of the first build, a fixed resize, a random chain, and the second build.
    assert reductions == [8, 1, 8, 4]


@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_awkward_images_are_read_right_or_skipped(shared, encoding):
    store = data.build(ListSpec((str(shared / "awkward"),), format="images"), encoding=encoding)
    numbers = {store.name_of(at): at for at in range(len(store))}
    for name, wanted in json.loads((shared / "awkward/expected.json").read_text()).items():
        assert (name in numbers) == wanted["read"] or wanted.get("may_skip"), name
        if name in numbers:
            image = data.render(store, [], [numbers[name]], channels_last=True)["image"][0] * 255
            assert image.shape[:2] == (wanted["height"], wanted["width"])
            assert np.allclose(image.mean(axis=(0, 1), dtype=float), wanted["mean_rgb"], atol=1), (
                name
            )
            if quarter := wanted.get("top_left_quarter_mean_rgb"):
                assert np.allclose(image[:100, :150].mean(axis=(0, 1)), quarter, atol=1)


def test_a_jpeg_is_whole_without_its_end_marker_and_skipped_when_cut(tmp_path):
    whole = data.save(tmp_path / "0.jpg", data.picture(0, 90, 90)).read_bytes()
    files = [whole[:-2], whole + b"trailing", whole[:-300], whole[:-300] + b"\xff\xd9"]
    for at, content in enumerate(files, 1):
        (tmp_path / f"{at}.jpg").write_bytes(content)
    store = data.build(data.listing(tmp_path, [f"{at}.jpg" for at in range(5)]))
    assert [problem.line for problem in store.problems()] == [4, 5]
    assert (data.levels(store, []) == data.levels(store, [], [0])).all()


def test_an_image_past_the_pixel_limit_is_refused_from_its_header():
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    size = struct.pack(">IIBBBBB", 20000, 20000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", size) + chunk(b"IDAT", zlib.compress(bytes(99)))
    tracemalloc.start()
    with pytest.raises(images.BadImage, match="limit of 200 megapixels"):
        images.read_header(png)
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()


def kinds(store, role):
    numbers = data.records(store)["blobs"]["codec"][:, store.layout.crop if role == "crop" else 0]
    return [table.CODECS[number] for number in numbers]


def test_a_max_side_goes_by_size_and_never_loses_a_lossless_source(tmp_path, monkeypatch):
    for name, side in (("a.jpg", 60), ("b.png", 60), ("c.png", 600)):
        data.save(tmp_path / name, data.picture(0, side, side))
    lines = ["a.jpg 0", "b.png 0", "c.png 0"]
    assert (
        kinds(data.build(data.listing(tmp_path, lines), max_side=512), "whole") == [table.RAW] * 3
    )
    monkeypatch.setattr(survey, "RAW_BUDGET", 100_000)
    store = data.build(data.listing(tmp_path, lines, "large.txt"), max_side=512)
    assert kinds(store, "whole") == [blocks.COLOUR, table.IMAGE_FILE, table.RAW]


def test_an_image_is_kept_once_behind_its_subject_crops(tmp_path):
    data.save(tmp_path / "a.jpg", data.picture(0, 200, 200))
    rows = [
        " ".join(["a.jpg", *map(str, (data.FACE * 9 + centre).ravel())]) for centre in (50, 150)
    ]
    store = data.build(data.listing(tmp_path, rows))
    assert (
        kinds(store, "whole") == [jpeg.JPEG_FILE] * 2
        and len(set(data.records(store)["blobs"]["offset"].ravel())) == 3
    )
    assert kinds(store, "crop") == [table.RAW] * 2
    assert kinds(data.build(tmp_path / "train.txt", encoding="jpeg"), "crop") == [jpeg.TILED] * 2


@pytest.mark.parametrize(
    "name", ["membrane/pairs.txt", "voc/pairs.txt", "camvid/pairs.txt", "camvid/train.txt"]
)
@pytest.mark.parametrize("encoding", ["auto", "blocks"])
def test_real_masks_give_their_exact_values(shared, name, encoding):
    folder = (shared / "masks" / name).parent
    store = data.build(shared / "masks" / name, encoding=encoding)
    for at, (path, wanted) in enumerate(json.loads((folder / "expected.json").read_text()).items()):
        mask, stored = (
            data.render(store, [], [at])["mask"][0],
            np.asarray(Image.open(folder / path)),
        )
        assert np.unique(stored).tolist() == wanted["values"]
        assert np.array_equal(mask, stored // 255 if "membrane" in name else stored)


def pairs(folder, *seconds, suffix="png"):
    for at, second in enumerate(seconds):
        data.save(folder / f"{at}.jpg", data.picture(at, 40, 30))
        data.save(folder / f"second{at}.{suffix}", second)
    return data.listing(folder, [f"{at}.jpg second{at}.{suffix}" for at in range(len(seconds))])


def halves(left, right):
    return np.repeat(np.array([[left, right]] * 30, np.uint8), 20, axis=1)


def test_what_255_means_is_decided_for_the_whole_set(tmp_path):
    def values(file, **options):
        return data.render(data.build(file, **options), [])["mask"][:, 0, [0, -1]].tolist()

    assert values(pairs(tmp_path, halves(0, 255), halves(255, 0))) == [[0, 1], [1, 0]]
    assert values(tmp_path / "train.txt", mask_values="index") == [[0, 255], [255, 0]]
    file = pairs(tmp_path, halves(0, 255), halves(3, 0), halves(2, 255))
    assert values(file) == [[0, 255], [3, 0], [2, 255]]


def test_a_second_file_that_is_unclear_names_the_flag(tmp_path):
    coloured = halves((128, 0, 0), (0, 128, 64))
    for second, suffix in ((coloured, "png"), (halves(0, 255), "jpg")):
        with pytest.raises(LoaderError, match="train.txt:1: second0.* --mask-values"):
            data.build(pairs(tmp_path, second, suffix=suffix))
    binary = data.render(data.build(tmp_path / "train.txt", mask_values="binary"), [])["mask"]
    assert np.array_equal(binary[0], halves(0, 1))
    assert "target_image" in data.render(data.build(pairs(tmp_path, data.picture(9, 40, 30))), [])


def test_a_mask_of_another_size_is_a_bad_sample(tmp_path):
    store = data.build(pairs(tmp_path, halves(0, 1), halves(0, 2), halves(0, 1)[1:]))
    assert "train.txt:3: second2.png is 40 x 29, and its image is 40 x 30" in str(
        store.problems()[0]
    )
