"""Further images, masks and rasters: a field's kind says what happens to it, whatever its name."""

import io

import albumentations as A
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from tests.support import data, richer, sources, stepping

KINDS = {"right": "extra_image", "parts": "extra_mask", "hint": "raster"}


def copies(count):
    """Each extra field repeats a usual one."""
    for number in range(count):
        image = data.picture(number, 80 + number, 70)
        mask = image[..., 0] // 52
        usual = {"image": image, "target_image": image, "mask": mask}
        yield usual | {"right": image, "parts": mask, "hint": image}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return richer.store(tmp_path_factory.mktemp("copies"), copies(5), kinds=KINDS)


@pytest.mark.parametrize("seed", range(20))
def test_each_gets_what_its_usual_twin_gets(store, seed):
    rng = np.random.default_rng(seed)
    chain = richer.random_geometry(rng)
    chain.insert(rng.integers(1, len(chain) + 1), ops.ColorJitter(0.5, 0.5, 0.5, 0.2))
    chain += [ops.GaussianBlur(3), ops.RandomErasing(1, value=["random", 0.5][seed % 2])]
    batch = data.render(store, chain, seed=seed)
    assert np.array_equal(batch["right"], batch["image"])
    assert np.array_equal(batch["parts"], batch["mask"]) and batch["parts"].dtype == np.int64
    assert np.abs(batch["hint"] - batch["target_image"]).mean() < 0.6 / 255
    assert np.abs(batch["hint"] - batch["image"]).mean() > 4 / 255


def test_the_grey_of_a_letterbox_never_becomes_a_class(store):
    with pytest.raises(LoaderError, match="could be a grey level or a class of mask"):
        data.render(store, [ops.Letterbox(96, fill=114)])
    boxed = data.render(store, [ops.Letterbox(96, {"image": 114, "mask": 255})], dtype="uint8")
    assert boxed["image"][0, :, 0, 0].tolist() == [114] * 3 and boxed["mask"][0, 0, 0] == 255


def test_a_raster_is_not_normalised_and_has_its_own_fill(store):
    fill = {"image": 255, "mask": 7, "parts": -1, "hint": (0.25, -3, 9)}
    chain = [ops.CenterCrop(8), ops.Pad(1, fill), ops.Normalize(0.5, 0.25)]
    batch, plain = data.render(store, chain, dtype="float16"), data.render(store, chain[:1])
    corners = [batch[key][0, ..., 0, 0].tolist() for key in ("right", "mask", "parts", "hint")]
    assert corners == [[2, 2, 2], 7, -1, [0.25, -3, 9]]
    assert np.array_equal(batch["hint"][..., 1:-1, 1:-1], plain["hint"])
    with pytest.raises(LoaderError, match="fill of Pad names hnit. Its keys may be image, "):
        data.render(store, [ops.Pad(1, {"hnit": 1})])


@pytest.mark.parametrize("mix", [ops.MixUp(), ops.CutMix()])
def test_mixing_blends_each_image_alike_and_the_labels_once(tmp_path, mix):
    images = [data.picture(number, 32, 32) for number in range(4)]
    alone = richer.store(tmp_path / "a", list(zip(images, range(4), strict=True)))
    pairs = [{"image": x, "right": x, "label": number} for number, x in enumerate(images)]
    both = data.render(richer.store(tmp_path / "b", pairs, kinds={"right": "extra_image"}), [mix])
    for key, twin in ("image", "image"), ("right", "image"), ("label", "label"):
        assert np.array_equal(both[key], data.render(alone, [mix])[twin])


def test_each_may_be_a_whole_multiple_of_the_image(tmp_path):
    def larger(array, factor):
        return array.repeat(factor, axis=0).repeat(factor, axis=1)

    factors = {"right": 2, "parts": 3, "hint": 4}
    samples = [x | {key: larger(x[key], n) for key, n in factors.items()} for x in copies(4)]
    store = richer.store(tmp_path, samples, kinds=KINDS)
    moves = [ops.RandomCrop(90, pad_if_needed=True), ops.RandomHorizontalFlip()]
    batch = data.render(store, [*moves, ops.RandomErasing(1), ops.Pad(3, padding_mode="symmetric")])
    for key, twin in ("right", "image"), ("parts", "mask"), ("hint", "target_image"):
        wanted = batch[twin].repeat(factors[key], axis=-1).repeat(factors[key], axis=-2)
        assert np.allclose(batch[key], wanted, atol=1e-6)
    mosaic = data.render(store, [ops.Mosaic(70, fill=0), ops.RandomRotation(20)])
    assert (mosaic["parts"][:, 1::3, 1::3] == mosaic["mask"]).mean() > 0.99
    means = mosaic["hint"].reshape(4, 3, 140, 4, 140, 4).mean(axis=(3, 5))
    assert np.abs(means - mosaic["target_image"]).mean() < 0.01


def test_a_name_says_nothing(tmp_path):
    soft = np.random.default_rng(0).random((8, 8), np.float32)
    sample = {"image": data.picture(0, 8, 8), "mask": soft, "depth": data.picture(0, 8, 8)}
    store = richer.store(tmp_path, [sample], kinds={"mask": "raster", "depth": "extra_image"})
    batch = data.render(store, [ops.RandomInvert(1), ops.Pad(1, 9)])
    assert np.array_equal(batch["mask"][0, 0], np.pad(soft, 1))
    assert np.array_equal(batch["depth"], batch["image"])
    with pytest.raises(LoaderError, match="OneHotMask needs mask"):
        data.render(store, [ops.OneHotMask(2)])


TARGETS = {"right": "image", "parts": "mask"}


@pytest.mark.parametrize(
    "steps",
    [
        [A.Compose([A.Rotate(p=1, fill_mask=9), A.ColorJitter(p=1)], additional_targets=TARGETS)],
        [A.Rotate(p=1), A.ColorJitter(p=1), A.ToTensorV2()],
        [v2.RandomPerspective(p=1, fill={tv_tensors.Mask: 9, "others": 0}), v2.ColorJitter(0.9)],
        [v2.ToImage(), v2.ElasticTransform(), v2.RandomInvert(1), v2.ToDtype(torch.float32, True)],
        [ops.Python(v1.ColorJitter(0.9, 0.9)), ops.RandomInvert(1)],
        [ops.Python(lambda x: x.point(lambda y, k=np.random.rand: y // 2), moves_pixels=False)],
    ],
)
def test_python_steps_move_them_with_the_same_draws(store, steps):
    fields = ["image", "mask", *KINDS]
    batch = stepping.render(store, [ops.CenterCrop(60), *steps], dtype="float32", fields=fields)
    assert np.array_equal(batch["right"], batch["image"])
    assert np.array_equal(batch["parts"], batch["mask"])
    # The mask was made of the first channel, which the raster still has without any new colours.
    is_seen = batch["mask"] < 9
    assert (np.abs(batch["hint"][:, 0] * 255 / 52 - 0.5 - batch["mask"]) < 0.9)[
        is_seen
    ].mean() > 0.9
    assert np.abs(batch["hint"] - batch["image"]).mean() > 0.02


def test_albumentations_may_take_a_raster_for_an_image_but_no_mask(store):
    def inverting(**targets):
        return [ops.CenterCrop(20), A.Compose([A.InvertImg(p=1)], additional_targets=targets)]

    batch = stepping.render(store, inverting(hint="image"), dtype="float32")
    assert np.allclose(batch["hint"], batch["image"], atol=1e-6)
    with pytest.raises(LoaderError, match="would take parts for what it is not"):
        stepping.render(store, inverting(parts="image"))


def write_list(folder, count=4):
    lines = ["left,right,parts,hint"]
    for number, sample in enumerate(copies(count)):
        for name, key in ("l", "image"), ("r", "right"), ("p", "parts"):
            data.save(folder / f"{name}{number}.png", sample[key])
        np.save(folder / f"h{number}.npy", sample["hint"][..., :2] / 7)
        lines.append(f"l{number}.png,r{number}.png,p{number}.png,h{number}.npy")
    return sources.write(folder, lines)


FLAGS = [word for name, role in KINDS.items() for word in ("--column", f"{name}={role}")]


def check_copies(store):
    batch, (sample,) = data.render(store, [], [0]), copies(1)
    assert np.array_equal(batch["right"], batch["image"])
    assert np.array_equal(batch["parts"][0], sample["mask"])
    assert np.allclose(batch["hint"][0].transpose(1, 2, 0), sample["hint"][..., :2] / 7)


def test_they_come_from_columns_and_like_passes_their_roles_on(tmp_path):
    file = write_list(tmp_path)
    assert "=extra_image" in sources.refusal(sources.labels_of, file)
    with sources.store_of(file, *FLAGS, "--store", tmp_path / "store") as store:
        check_copies(store)
        other = sources.write(tmp_path, file.read_text().split()[:3], "val.csv")
        with sources.store_of(other, "--like", store.folder) as liked:
            assert liked.schema == store.schema


def test_they_come_from_shards(tmp_path):
    names, *rows = (line.split(",") for line in write_list(tmp_path).read_text().split())
    table = [
        {name: {"bytes": (tmp_path / x).read_bytes(), "path": x} for name, x in zip(names, row)}  # noqa: B905
        for row in rows
    ]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "train-0.parquet")
    with sources.store_of(tmp_path / "train-0.parquet", *FLAGS) as store:
        check_copies(store)


def test_a_bad_file_names_its_sample_and_field_and_a_blank_costs_only_its_field(tmp_path):
    file = write_list(tmp_path, 7)
    data.save(tmp_path / "r1.png", data.picture(0, 50, 50))
    np.save(tmp_path / "h2.npy", np.zeros((70, 82, 3)))
    file.write_text(file.read_text().replace("p3.png", ""))
    with sources.store_of(file, *FLAGS) as store:
        size, bands = map(str, store.problems())
        assert ":3: r1.png is 50 x 50, and its image is 81 x 70. Every right of this set" in size
        assert ":4: h2.npy has 3 bands, and every hint of this set must have 2" in bands
        assert store.blanks_in("parts").tolist() == [False, True, False, False, False]
        assert data.render(store, [], [1], fields=["right"])["right"].any()


def test_a_raster_keeps_every_band_of_an_ordinary_picture(tmp_path):
    rgba = np.random.default_rng(0).integers(256, size=(8, 9, 4), dtype=np.uint8)
    Image.fromarray(rgba).save(content := io.BytesIO(), "PNG")
    sample = {"image": rgba[..., :3], "a": content.getvalue(), "b": rgba[..., 0] > 99}
    batch = data.render(richer.store(tmp_path, [sample], kinds=dict.fromkeys("ab", "raster")), [])
    assert np.array_equal(batch["a"][0].transpose(1, 2, 0), rgba / np.float32(255))
    assert np.array_equal(batch["b"][0, 0], sample["b"])


@pytest.mark.parametrize(
    ("kinds", "said"),
    [
        ({"right": "image"}, "kinds must give each key one of extra_image, extra_mask, raster"),
        (["right"], "kinds must give each key"),
        ({"rihgt": "raster"}, "kinds names 'rihgt', which the samples lack"),
        ({"boxes": "raster"}, "kinds names 'boxes', which is no valid name, or has another use"),
    ],
)
def test_bad_kinds_are_refused(tmp_path, kinds, said):
    with pytest.raises(LoaderError, match=said):
        richer.store(tmp_path, [{"image": data.picture(0, 8, 8), "right": 1}], kinds=kinds)


def test_a_v2_step_resamples_a_raster_but_leaves_its_values(store):
    class Jitter(v2.ColorJitter):
        def extra_repr(self):
            return ""

    resize = v2.Resize((40, 40))
    batch = stepping.render(store, [Jitter(0.9), ops.Python(resize)], [0])
    wanted = resize(torch.from_numpy(data.render(store, [], [0])["hint"]))
    assert np.allclose(batch["hint"], wanted, atol=1e-6)


def test_a_blur_counts_in_the_pixels_of_the_image(tmp_path):
    edge = np.zeros((32, 32, 3), np.uint8)
    edge[:, 16:] = 255
    sample = {"image": edge, "large": edge.repeat(4, 0).repeat(4, 1)}
    store = richer.store(tmp_path, [sample], kinds={"large": "extra_image"})
    batch = data.render(store, [ops.GaussianBlur(9, 2)])
    shrunk = batch["large"].reshape(1, 3, 32, 4, 32, 4).mean(axis=(3, 5))
    assert np.abs(shrunk - batch["image"]).max() < 0.02


def test_albumentations_colours_a_larger_image_but_does_not_cut_a_raster(tmp_path):
    image, height = data.picture(0, 16, 16), np.full((16, 16), 37.5, np.float32)
    sample = {"image": image, "large": image.repeat(2, 0).repeat(2, 1), "height": height}
    store = richer.store(tmp_path, [sample], kinds={"large": "extra_image", "height": "raster"})
    batch = stepping.render(store, [A.Compose([A.Normalize(0.5, 0.25)])])
    assert np.allclose(batch["large"][..., ::2, ::2], batch["image"])
    step = A.Compose([A.RandomBrightnessContrast(p=1)], additional_targets={"height": "image"})
    with pytest.raises(LoaderError, match="would cut those of height"):
        stepping.render(store, [step])
