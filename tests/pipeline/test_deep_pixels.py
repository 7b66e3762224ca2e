"""Pixels of more than 8 bits, or with other bands than RGB, from their files to a batch."""

import io
import tarfile

import albumentations as A
import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from loader_client.recipes import depths
from loader_server.store.folder import open_store
from tests.support import data, richer, sources, stepping


def values(dtype, bands, seed=0, size=(24, 30)):
    rng, shape = np.random.default_rng(seed), (*size, bands)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 50, shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -(10**6)), min(limits.max, 10**6), shape, dtype)


def served(array):
    """What a batch holds of H x W x C values."""
    top = {"uint8": 255, "uint16": 65535}.get(array.dtype.name, 1)
    planes = (array / top).astype(np.float32).transpose(2, 0, 1)
    return planes.repeat(3, axis=0) if len(planes) == 1 else planes


def as_tiff(path, array, **options):
    layout = {"planarconfig": "contig"} if array.shape[2] > 1 else {}
    plain = array if array.shape[2] > 1 else array[..., 0]
    tifffile.imwrite(path, plain, **{"photometric": "minisblack"} | layout | options)


WRITERS = {
    "rows.tif": as_tiff,
    "lzw.tif": lambda path, x: as_tiff(path, x, compression="lzw", tile=(16, 16), byteorder=">"),
    "planes.tif": lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), photometric="minisblack"
    ),
    "rows.npy": np.save,
    "planes.npy": lambda path, x: np.save(path, x.transpose(2, 0, 1)),
}


def folder_of(folder, arrays, name="rows.tif"):
    for number, array in enumerate(arrays):
        (folder / "set" / "a").mkdir(parents=True, exist_ok=True)
        WRITERS[name](folder / "set" / "a" / f"{number}{name}", array)
    return folder / "set"


@pytest.mark.parametrize(
    ("dtype", "bands"),
    [("u1", 5), ("u2", 1), ("u2", 13), ("i1", 2), ("i2", 1), ("i4", 4), ("f2", 3), ("f8", 6)],
)
def test_a_file_gives_its_own_values(tmp_path, dtype, bands):
    array = values(dtype, bands)
    for ending in "tif", "npy":
        for name in (names := [name for name in WRITERS if name.endswith(ending)]):
            folder = folder_of(tmp_path / ending, [array], name)
        with sources.store_of(folder) as store:
            assert np.array_equal(data.render(store, [])["image"], [served(array)] * len(names))


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_a_png_keeps_its_16_bits_but_not_its_alpha(tmp_path, bands):
    array = values("u2", bands)
    cv2.imwrite(str(tmp_path / "a.png"), array[..., [2, 1, 0, 3][:bands] if bands > 1 else 0])
    with sources.store_of(sources.write(tmp_path, ["a.png 0"], "l.txt")) as store:
        assert np.array_equal(data.render(store, [])["image"][0], served(array[..., :3]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_one_of_8_bits_is(tmp_path, orientation):
    levels, tags = values("u1", 1), [(274, "H", 1, orientation)]
    for name, array in ("a", levels), ("b", levels * np.uint16(257)):
        as_tiff(tmp_path / f"{name}.tif", array, extratags=tags)
    with sources.store_of(sources.write(tmp_path, ["a.tif 0", "b.tif 0"], "l.txt")) as store:
        assert np.array_equal(*data.render(store, [])["image"])


@pytest.mark.parametrize("seed", range(12))
def test_flips_crops_and_paddings_are_exact(tmp_path, seed):
    rng = np.random.default_rng(seed)
    array = values(["u2", "i2", "f4"][seed % 3], int(rng.integers(2, 9)), seed)
    if seed % 3 == 2:
        array[5, 7, 0], array[9, 12, 1] = np.nan, np.inf
    store = richer.store(tmp_path, [{"image": array}])
    mode, sides = ["constant", "reflect", "edge", "symmetric"][seed % 4], rng.integers(5, size=4)
    chain = [ops.RandomVerticalFlip(1), ops.Pad(sides, padding_mode=mode), ops.CenterCrop((22, 26))]
    chain += [ops.RandomHorizontalFlip(1), ops.RandomRotation((90, 90), "bilinear", expand=True)]
    padded = np.pad(served(array)[:, ::-1], [(0, 0), sides[1::2], sides[::2]], mode)
    wanted = v2.CenterCrop((22, 26))(torch.from_numpy(padded)).flip(2).rot90(1, (1, 2))
    assert np.array_equal(data.render(store, chain)["image"][0], wanted, equal_nan=True)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The same pictures in 8 bits and in 16."""
    folder, rng = tmp_path_factory.mktemp("twins"), np.random.default_rng(0)
    images = [data.picture(seed, *rng.integers(70, 130, 2)) // 2 + 64 for seed in range(6)]
    return [
        richer.store(folder / name, [{"image": x * factor, "box": [9, 9, 60, 50]} for x in images])
        for name, factor in (("8", np.uint8(1)), ("16", np.uint16(257)))
    ]


def levels_apart(twins, chain, **spec):
    shallow, deep = (data.render(store, chain, **spec)["image"] for store in twins)
    return np.abs(shallow - deep) * 255


@pytest.mark.parametrize("seed", range(32))
def test_a_random_chain_gives_what_it_gives_of_8_bits(twins, seed):
    rng = np.random.default_rng(seed)
    # The two take the nearest pixels of a shrunk window from copies whose grids differ.
    filters = ("bilinear", "bicubic") if seed % 2 == 0 else ("bilinear", "bicubic", "nearest")
    chain = richer.random_geometry(rng, filters, may_mosaic=seed % 4 == 2)
    if seed % 4 == 0:
        chain[:0] = [ops.CropToBox(24 + seed, 2), ops.RandomRotation(40)]
    apart = levels_apart(twins, chain, seed=seed)
    # Each rotation of 8 bits rounds down, and a point on a frame's edge may fall to either side.
    assert apart.mean() < 1 and (apart > 4).mean() < 0.004, chain


@pytest.mark.parametrize(
    "colour",
    [
        ops.ColorJitter(0.4, 0.4, 0.4, 0.2),
        ops.RandomPhotometricDistort(p=0.8),
        ops.RandomHSV(0.1),
        ops.Grayscale(),
        ops.RandomGrayscale(0.5),
        ops.ToBGR(),
        ops.GaussianBlur((5, 9), 1.5),
        ops.RandomSolarize(128.5, 1),
        ops.RandomInvert(),
        ops.RandomAutocontrast(1),
        ops.RandomAdjustSharpness(2, 1),
        ops.RandomErasing(1, value=0.5),
        ops.RandomErasing(1, value="random"),
        ops.Normalize((0.1, 0.2, 0.3), 2),
    ],
    ids=repr,
)
def test_a_colour_op_gives_what_it_gives_of_8_bits(twins, colour):
    chain = [ops.CenterCrop(60), colour, ops.RandomHorizontalFlip()]
    assert levels_apart(twins, chain).mean() < 1.5
    assert not np.array_equal(*(data.render(twins[1], x)["image"] for x in (chain, chain[::2])))


def test_fills_and_forms_are_those_of_8_bits(twins):
    chain = [ops.Pad(5, (10, 20, 30)), ops.Normalize(0.5, 0.5), ops.Pad(3), ops.PadToBatch(8)]
    assert levels_apart(twins, chain).max() < 1.01
    assert levels_apart(twins, chain, dtype="float16", channels_last=True).max() < 1.3


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(9, 13), (50, 41)])
def test_a_resize_is_torchvisions_on_floats(tmp_path, name, size):
    array = values("f4", 7)
    ours = data.render(richer.store(tmp_path, [{"image": array}]), [ops.Resize(size, name)])
    theirs = v2.Resize(size, v2.InterpolationMode(name))(torch.from_numpy(served(array)))
    assert np.allclose(ours["image"][0], theirs, atol=1e-3)


def test_a_sharp_filter_leaves_unsigned_values_from_0_to_1(tmp_path):
    edges = (values("u2", 2) > 30000) * np.uint16(65535)
    chain = [ops.Resize(50, "lanczos"), ops.RandomRotation(30, "bicubic")]
    image = data.render(richer.store(tmp_path, [{"image": edges}]), chain)["image"]
    assert (image.min(), image.max()) == (0, 1)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    arrays = [values("u2", 13, seed) for seed in range(4)]
    samples = [(array, seed) for seed, array in enumerate(arrays)]
    return richer.store(tmp_path_factory.mktemp("tiles"), samples), np.array([*map(served, arrays)])


def test_normalize_takes_a_value_for_each_band(tiles):
    mean, std = np.linspace(0.1, 0.5, 13), np.linspace(0.2, 0.9, 13)
    wanted = (tiles[1] - mean[:, None, None]) / std[:, None, None]
    for chain in [ops.Normalize(mean, std)], [A.NoOp(), ops.Normalize(mean, std)]:
        render = stepping.render if chain[1:] else data.render
        assert np.allclose(render(tiles[0], chain)["image"], wanted, atol=1e-6)
    with pytest.raises(LoaderError, match="Normalize has 3 values, and image has 13 bands"):
        data.render(tiles[0], [ops.Normalize((0, 0, 0), 1)])


def test_floats_that_torchvision_does_not_scale_hold_the_files_numbers(tiles):
    recipe = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([900] * 13, [2])])
    ours = data.render(tiles[0], stepping.as_ops(recipe))["image"]
    assert np.array_equal(ours, (np.rint(tiles[1] * 65535.0) - 900) / 2)
    stepped = stepping.render(tiles[0], [ops.Python(v2.Identity()), recipe])["image"]
    assert np.array_equal(stepped, ours)


def test_mixup_blends_all_bands(tiles):
    batch = data.render(tiles[0], [ops.MixUp()])
    own = batch["label"][1, 1]
    assert np.allclose(batch["image"][1], tiles[1][1] * own + tiles[1][0] * (1 - own), atol=1e-6)


@pytest.mark.parametrize(
    "steps",
    [
        [A.HorizontalFlip(p=1)],
        [ops.Python(v2.RandomHorizontalFlip(1)), v2.ToImage(), v2.ToDtype(torch.float32, True)],
        [ops.Python(v1.RandomHorizontalFlip(1)), v1.ToTensor()],
        [lambda array: array[:, ::-1].copy(), v1.ToTensor()],
        [v1.PILToTensor(), lambda tensor: tensor.flip(2)],
        [v1.ToTensor(), v1.Normalize(0, 1), lambda tensor: tensor.flip(2)],
    ],
)
def test_after_python_steps_they_run_from_0_to_1(tiles, steps):
    assert np.array_equal(stepping.render(tiles[0], steps)["image"], tiles[1][..., ::-1])


@pytest.mark.parametrize(
    ("array", "op", "why"),
    [
        (values("u2", 5), ops.ColorJitter(0.2), "needs red, green and blue, and image has 5"),
        (values("u1", 4), ops.Grayscale(), "needs red, green and blue"),
        (values("u2", 3), ops.RandomEqualize(), "works on 256 levels"),
        (values("u2", 1), ops.RandAugment(), "works on 256 levels"),
        (values("i2", 1), ops.RandomInvert(), "needs values from 0 to 1"),
    ],
)
def test_a_colour_op_without_a_meaning_is_refused_by_name(tmp_path, array, op, why):
    store = richer.store(tmp_path, [{"image": array}])
    with pytest.raises(LoaderError, match=f"{type(op).__name__} {why}"):
        data.render(store, [ops.RandomApply([op]) if array.itemsize > 1 else op])
    with pytest.raises(LoaderError, match=f"{type(op).__name__} {why}"):
        stepping.render(store, [op, A.NoOp()] if op.effect.can_rotate else [A.NoOp(), op])


def test_one_grey_channel_stays_one_through_a_colour_op_after_a_step(twins):
    chain = [ops.CenterCrop(60), ops.Grayscale(), A.NoOp(), ops.ColorJitter((0.5, 0.5))]
    shallow, deep = (stepping.render(store, chain)["image"] for store in twins)
    assert shallow.shape == deep.shape and np.abs(shallow - deep).max() < 2 / 255


def test_a_scan_keeps_its_values_in_one_channel_and_takes_a_fill_in_them(tmp_path):
    scan = values("i2", 1)
    store = richer.store(tmp_path, [{"image": scan}])
    batch = data.render(store, [ops.Pad(1, {"image": -1024}), ops.Grayscale()])
    assert np.array_equal(batch["image"][0], [np.pad(scan[..., 0], 1, constant_values=-1024)])
    with pytest.raises(LoaderError, match="fill of Mosaic is a grey level"):
        data.render(store, [ops.Mosaic(16)])


@pytest.mark.parametrize("encoding", ["auto", "original", "blocks", "jpeg"])
def test_one_file_of_16_bits_keeps_them_among_many_of_8(tmp_path, encoding):
    deep, names = values("u2", 1, size=(32, 32)), [f"{number}.jpg 0" for number in range(120)]
    for number in range(120):
        data.save(tmp_path / f"{number}.jpg", data.picture(number, 32, 32, grain=16))
    data.save(tmp_path / "deep.png", deep[..., 0])
    file = sources.write(tmp_path, [*names[:2], "deep.png 1", *names[2:]], "l.txt")
    with sources.store_of(file, "--encoding", encoding) as store:
        images, (note,) = data.render(store, [], [2, 3])["image"], store.description.notes
        with pytest.raises(LoaderError, match="uint8, which cannot hold") as refusal:
            data.levels(store, [])
    assert np.array_equal(images[0], served(deep)) and "deep.png" in note
    assert "--assume pixels=rgb" in note and "--assume pixels=rgb" in str(refusal.value)
    with sources.store_of(file, "--encoding", encoding, "--assume", "pixels=rgb") as store:
        assert np.allclose(data.render(store, [], [3])["image"][0], images[1], atol=1e-6)
        assert not store.description.notes and data.levels(store, [], [2]).any()


def test_assumed_bits_set_the_white(tmp_path):
    array = values("u2", 1) >> 4
    with sources.store_of(folder_of(tmp_path, [array]), "--assume", "bits=12") as store:
        assert np.array_equal(data.render(store, [])["image"][0], served(array / 4095))


def test_max_side_shrinks_deep_pixels_too(tiles, tmp_path):
    array = values("u2", 5)
    store = richer.store(tmp_path, [{"image": array}], max_side=15)
    means = served(array).reshape(5, 12, 2, 15, 2).mean(axis=(2, 4))
    assert np.allclose(data.render(store, [ops.Resize((12, 15))])["image"][0], means, atol=1e-6)


def test_floats_that_hold_whole_levels_stay_an_ordinary_image(tmp_path):
    images = [data.picture(0, 20, 20), np.zeros((20, 20, 3), np.uint8)]
    convert = v1.ToTensor(), v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True)])
    store = richer.store(tmp_path, [(to_floats(x), 0) for to_floats in convert for x in images])
    assert np.array_equal(data.levels(store, []), images * 2)


def test_a_band_count_that_changes_costs_only_its_sample(tmp_path):
    folder = folder_of(tmp_path, [values("u2", count) for count in (6, 5, 5, 5)])
    with sources.store_of(folder) as store:
        (problem,) = store.problems()
        assert "0rows.tif has 6 bands, and every image of this set must have 5" in str(problem)
        assert data.render(store, [])["image"].shape == (3, 5, 24, 30)


def test_scaled_and_unscaled_files_are_not_mixed_in_silence(tmp_path):
    folder = folder_of(tmp_path, [values("u2", 1), values("u1", 1), values("i2", 1)])
    message = sources.refusal(sources.store_of, folder)
    assert "2rows.tif has values outside 0 to 1" in message
    for flags, count in zip(sources.advice(message), (3, 2), strict=True):
        with sources.store_of(folder, *flags) as store:
            assert len(store) == count


def test_an_unclear_axis_of_bands_is_refused_with_flags_that_work(tmp_path):
    folder = folder_of(tmp_path, [values("f4", 40)], "rows.npy")
    flags = sources.advice(sources.refusal(sources.store_of, folder))
    for words, shape in zip(flags, [(24, 30, 40), (40, 24, 30)], strict=True):
        with sources.store_of(folder, *words) as store:
            assert data.render(store, [])["image"].shape[1:] == shape


def test_256_bands_are_the_limit(tmp_path):
    folder = folder_of(tmp_path, [values("u1", count, size=(5, 6)) for count in (256, 256, 257)])
    with sources.store_of(folder) as store:
        assert data.render(store, [])["image"].shape == (2, 256, 5, 6)
        assert "257 bands, past the limit of 256" in str(store.problems()[0])


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_is_skipped(tmp_path, name):
    folder = folder_of(tmp_path, [values("u2", 5, seed) for seed in range(3)], name)
    file = folder / "a" / f"1{name}"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with sources.store_of(folder) as store:
        assert len(store) == 2 and f"1{name}" in str(store.problems()[0])


def test_a_shard_may_hold_arrays(tmp_path):
    arrays = [values("u2", 6, seed) for seed in range(2)]
    with tarfile.open(tmp_path / "train-0.tar", "w") as tar:
        for number, array in enumerate(arrays):
            np.save(content := io.BytesIO(), array)
            for ending, held in ("npy", content.getvalue()), ("cls", b"1"):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(held)
                tar.addfile(member, io.BytesIO(held))
    with sources.store_of(tmp_path / "train-0.tar") as store:
        assert np.array_equal(data.render(store, [])["image"], [*map(served, arrays)])


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_step_counts_in_the_numbers_of_the_files(tmp_path, dtype):
    array = values(dtype, 5)
    store, planes = richer.store(tmp_path, [{"image": array}]), array.transpose(2, 0, 1)
    normalize = A.Normalize(0.4, 0.2, max_pixel_value=float(np.iinfo(dtype).max))
    wanted = normalize(image=array)["image"].transpose(2, 0, 1)
    for steps in [normalize], [A.NoOp(), ops.GaussianBlur(1), normalize]:
        assert np.allclose(stepping.render(store, steps)["image"][0], wanted, atol=1e-5)
    scaled = stepping.render(store, [v1.PILToTensor(), lambda tensor: tensor.float() / 100])
    assert np.allclose(scaled["image"][0], planes / 100)
    padded = stepping.render(store, [ops.Python(v2.Pad(1, fill=114))])["image"][0]
    assert np.array_equal(padded, served(np.pad(array, [[1], [1], [0]], constant_values=114)))


@pytest.mark.parametrize("first", [[], [A.NoOp()]])
def test_own_code_after_to_tensor_could_expect_either_scale(tiles, first):
    with pytest.raises(LoaderError, match="at <lambda> this recipe.*In place of ToTensor"):
        stepping.render(tiles[0], [*first, v1.ToTensor(), lambda tensor: tensor.float() / 10_000])


FLOATS, FRACTIONS = v2.ToDtype(torch.float32), v2.ToDtype(torch.float32, scale=True)
LEVELS = v2.ToDtype(torch.uint8, scale=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f4"])
def test_conversions_give_torchvisions_numbers_or_are_refused(tmp_path, dtype):
    array = values(dtype, 5)
    store, deep = richer.store(tmp_path, [{"image": array}]), "u2 i2 i4 f4"
    for refused_on, *steps in [
        ("", v2.ToImage(), FLOATS),  # This is the refusal's advice.
        ("", v2.ToImage(), FLOATS, FRACTIONS),
        ("", v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": torch.int64})),
        ("i2 i4", v2.ToImage(), FRACTIONS),
        ("i2 i4", v2.ToImage(), ops.Python(v2.Compose([FRACTIONS]))),
        ("i2 i4", v1.ToTensor(), v1.ConvertImageDtype(torch.float32)),
        ("u2", v1.ToTensor(), FLOATS),
        ("u2", ops.Python(v1.ToTensor()), FLOATS),
        (deep, v2.ToImage(), LEVELS, FLOATS),
        (deep, v2.ToImage(), v2.RandomApply([v2.ToDtype(torch.uint8)], 1), FRACTIONS),
        ("", v2.ToImage(), FLOATS, v2.ToDtype(torch.uint8), FRACTIONS),
    ]:
        chain = stepping.as_ops(recipe := [*steps, v2.Normalize([3], [2])])
        if dtype in refused_on:
            with pytest.raises(LoaderError, match="other numbers than in torchvision"):
                stepping.render(store, chain)
            continue
        with open_store(store) as opened:
            depths.check(chain, opened.schema, None)
        render = stepping.render if stepping.in_python(chain) else data.render
        assert np.allclose(render(store, chain)["image"][0], v2.Compose(recipe)(array)), steps


def test_a_fill_before_any_scaling_counts_in_the_files_numbers_only_in_python(tiles):
    pad = v2.Pad(1, fill=114)
    with pytest.raises(LoaderError, match="Pad counts in the numbers of image.*ops.Python"):
        data.render(tiles[0], stepping.as_ops([v2.ToImage(), pad, FLOATS]))
    assert (
        stepping.render(tiles[0], [v2.ToImage(), ops.Python(pad), FLOATS])["image"].flat[0] == 114
    )


def test_steps_move_files_of_8_and_16_bits_but_may_not_scale_both(tmp_path):
    arrays = [values("u1", 3), values("u2", 3)]
    store, wanted = richer.store(tmp_path, [{"image": x} for x in arrays]), [*map(served, arrays)]
    for steps in (
        [A.NoOp()],
        [ops.Python(v2.Identity()), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        [ops.Normalize(0, 1), A.Normalize(0, 1, max_pixel_value=1)],
    ):
        assert np.allclose(stepping.render(store, steps)["image"], wanted, atol=1e-7)
    with pytest.raises(LoaderError, match=r"files of 8 bits and of 16.*ops.Normalize\(0, 1\)"):
        stepping.render(store, [A.Normalize()])


def test_a_library_may_not_cut_a_scan_to_the_range_of_colours(tmp_path):
    store = richer.store(tmp_path, [{"image": values("i2", 1)}])
    for step in ops.Python(v2.ColorJitter(0.2)), A.Compose([A.RandomBrightnessContrast(p=1)]):
        with pytest.raises(LoaderError, match="(Jitter|Contrast).* needs values from 0 to 1"):
            stepping.render(store, [step])
    with pytest.raises(LoaderError, match=r"ToFloat.*Normalize\(0, 1, max_pixel_value=2000\)"):
        stepping.render(store, [A.ToFloat(2000)])
    windowed = [A.Normalize(normalization="min_max"), A.RandomBrightnessContrast(p=1)]
    assert len(np.unique(stepping.render(store, [A.Compose(windowed)])["image"])) > 100


@pytest.mark.parametrize("fill", [1, -1024])
def test_a_fill_after_the_conversion_to_floats_is_a_value_of_the_scan(tmp_path, fill):
    store = richer.store(tmp_path, [{"image": values("f4", 1)}])
    for last in v2.Pad(1, fill=fill), v2.RandomRotation((40, 41), fill=fill):
        recipe = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), last]
        assert data.render(store, stepping.as_ops(recipe))["image"][0, 0, 0, 0] == fill


@pytest.mark.parametrize(
    ("name", "bands", "encode"),
    [
        ("a.jp2", 3, lambda array: imagecodecs.jpeg2k_encode(array, level=0, codecformat="jp2")),
        ("a.jp2", 2, lambda array: imagecodecs.jpeg2k_encode(array, level=0, codecformat="jp2")),
        ("a.ppm", 3, lambda array: b"P6\n# 255\n30 24\n65535\n" + array.astype(">u2").tobytes()),
    ],
)
def test_colours_of_16_bits_keep_them_in_other_formats(tmp_path, name, bands, encode):
    (file := tmp_path / name).write_bytes(encode(array := values("u2", bands)))
    store = richer.store(tmp_path / "store", [{"image": file, "r": file}], kinds={"r": "raster"})
    assert np.array_equal(data.render(store, [])["r"][0], served(array))


@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_overviews_are_no_further_pages(tmp_path, options):
    array = values("u1", 3)
    with tifffile.TiffWriter(tmp_path / "a.tif", **options) as file:
        file.write(array, metadata=None)
        file.write(array[::2, ::2], metadata=None, subfiletype=1)
    store = richer.store(tmp_path / "store", [{"image": tmp_path / "a.tif"}])
    assert np.allclose(data.render(store, [])["image"][0], served(array), atol=1e-6)


def test_a_fourth_band_that_is_marked_as_alpha_is_not_lost_in_silence(tmp_path):
    for dtype in "f4", "u2":
        tifffile.imwrite(tmp_path / f"{dtype}.tif", values(dtype, 4), photometric="rgb")
    with pytest.raises(LoaderError, match="f4.tif has a band that is marked as alpha"):
        richer.store(tmp_path / "floats", [{"image": tmp_path / "f4.tif"}])
    with open_store(richer.store(tmp_path / "wholes", [{"image": tmp_path / "u2.tif"}])) as store:
        assert "u2.tif has a band that varies" in store.description.notes[0]


def test_rasters_of_two_scales_are_refused(tmp_path):
    samples = [{"image": values("u1", 3), "r": values(dtype, 1)} for dtype in ("u2", "i2")]
    with pytest.raises(LoaderError, match="has a r that has values outside 0 to 1"):
        richer.store(tmp_path, samples, kinds={"r": "raster"})
