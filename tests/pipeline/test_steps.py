"""Python steps: what they are given, what becomes of their results, and the ops after them."""

import functools
import random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from loader_client import LoaderError, ops
from loader_client.recipes.convert import as_ops
from loader_server import op
from tests.support import data, richer
from tests.support.stepping import built, in_python, render

PICTURES = [data.picture(at, 40 + at, 36 - at) for at in range(6)]
CROP, NORMALIZE = v1.CenterCrop(24), v1.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
RNG = np.random.default_rng(0)


def same(image):
    return image


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    samples = [(picture, at % 3) for at, picture in enumerate(PICTURES)]
    return built(samples, tmp_path_factory.mktemp("pictures") / "store")


def as_dataloader(recipe):
    results = [v1.Compose(recipe)(Image.fromarray(each)) for each in PICTURES]
    return torch.utils.data.default_collate(results).numpy()


@pytest.mark.parametrize(
    ("recipe", "slow"),
    [
        ([CROP, ImageOps.invert, v1.ToTensor(), NORMALIZE], ["invert"]),
        ([v1.Lambda(ImageOps.flip), CROP, v1.ToTensor()], ["Lambda", "CenterCrop"]),
        ([CROP, v1.ToTensor(), lambda x: x * 2 - 1, NORMALIZE], ["<lambda>"]),
        ([CROP, v1.ToTensor(), NORMALIZE, torch.flatten], ["flatten"]),
        ([CROP, v1.PILToTensor(), lambda x: x.long() + 300], ["<lambda>"]),
        ([CROP, np.array], ["array"]),
        ([CROP, np.array, v1.ToTensor(), NORMALIZE], ["array"]),
        ([CROP, np.array, v1.ToTensor()], ["array"]),
        ([CROP, np.array, *FLOATS], ["array"]),
        ([CROP, v2.Grayscale(), v2.RGB(), same, v1.ToTensor(), NORMALIZE], ["same"]),
        ([CROP, v2.Grayscale(), same, v2.RGB(), v1.ToTensor(), NORMALIZE], ["same"]),
        ([CROP, np.array, v1.ToPILImage(), v1.ToTensor()], ["array"]),
        ([CROP, same, v1.PILToTensor()], ["same", "PILToTensor"]),
        (
            [CROP, v1.functional.pil_to_tensor, v2.RandomInvert(1)],
            ["pil_to_tensor", "RandomInvert"],
        ),
        ([CROP, *FLOATS, v2.ToDtype(torch.float16), NORMALIZE], ["ToDtype"]),
        ([CROP, lambda image: np.array(image) / 255, v1.ToTensor(), NORMALIZE], ["<lambda>"]),
        ([CROP, lambda image: image.convert("L"), v1.ToTensor()], ["<lambda>"]),
        ([CROP, v1.Grayscale(), same, v1.ToTensor(), v1.Normalize([0.5], [0.5])], ["same"]),
        ([CROP, v1.functional.to_tensor, v2.RandomInvert(1), NORMALIZE], ["to_tensor"]),
        ([CROP, same, v2.RandomSolarize(99, 1), v1.Grayscale(), v1.ToTensor()], ["same"]),
        ([CROP, v2.ToImage(), v2.ToDtype(torch.float32), lambda x: x - 128], ["<lambda>"]),
        ([CROP, *FLOATS, v2.ToDtype(torch.float16)], ["ToDtype"]),
        ([CROP, v1.ToTensor(), NORMALIZE, v1.Grayscale(3)], ["Grayscale"]),
        ([v1.Resize(99, Image.Resampling.NEAREST), CROP, v1.ToTensor()], ["Resize", "CenterCrop"]),
        ([CROP, v1.Compose([v2.Compose([v2.RandomApply([same], 1)])]), *FLOATS], ["RandomApply"]),
        ([v1.Resize(99, Image.Resampling.BOX), CROP, v1.ToTensor()], ["Resize", "CenterCrop"]),
    ],
)
def test_a_recipe_gives_what_a_dataloader_would(store, recipe, slow):
    ours, wanted = render(store, v1.Compose(recipe))["image"], as_dataloader(recipe)
    assert in_python(recipe) == slow
    assert ours.dtype == wanted.dtype and ours.shape == wanted.shape
    assert np.allclose(ours, wanted, atol=1e-3 if wanted.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("pad", [v1.Pad(2), v2.Pad(2, 1), v2.Pad(2, {tv_tensors.Image: -1})])
def test_a_fill_after_normalize_is_in_its_units(store, pad):
    recipe = [CROP, *FLOATS, v2.Normalize(NORMALIZE.mean, NORMALIZE.std), pad]
    assert np.allclose(render(store, recipe)["image"], as_dataloader(recipe), atol=1e-5)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (A.Normalize(), v1.ToTensor()),
        (A.Normalize(), lambda rows: torch.as_tensor(rows).permute(2, 0, 1)),
        (A.HorizontalFlip(p=1), lambda rows: v1.functional.to_tensor(Image.fromarray(rows))),
    ],
)
def test_a_step_after_albumentations_gets_its_array(store, first, then):
    wanted = as_dataloader([CROP, lambda image: first(image=np.array(image))["image"], then])
    assert np.array_equal(render(store, [CROP, first, then])["image"], wanted)


def test_a_native_end_runs_as_written_on_what_it_cannot_take(store):
    assert not render(store, [CROP, same, v1.ToTensor()])["as_written"]
    assert render(store, [CROP, ImageOps.grayscale, v1.ToTensor()])["as_written"] == [0]


@pytest.mark.parametrize(
    ("start", "kind"),
    [([], Image.Image), ([v1.ToTensor()], torch.Tensor), ([v2.ToImage()], tv_tensors.Image)],
)
def test_a_step_gets_the_type_that_it_would_have_got(store, start, kind):
    check = lambda image: torch.tensor(type(image) is kind)  # noqa: E731
    assert render(store, [*start, check])["image"].all()


def test_a_first_step_sees_the_stored_pixels_at_their_stored_size(tmp_path):
    store = built([(data.picture(0, 200, 100), 0)], tmp_path / "store", max_side=50)
    assert render(store, lambda image: torch.tensor(image.size))["image"].tolist() == [[50, 25]]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8"])
def test_a_step_that_does_nothing_changes_no_batch(store, dtype, channels_last):
    after = [ops.RandomInvert(1)] + [data.NORMALIZE] * (dtype != "uint8")
    options = {"dtype": dtype, "channels_last": channels_last}
    for chain in ([ops.CenterCrop(24), *after], [ops.CenterCrop(24)]):
        wanted = data.render(store, chain, **options)
        for at in {1, len(chain)}:
            ours = render(store, [*chain[:at], ops.Python(same, False), *chain[at:]], **options)
            for key in ("image", "label", "index", "affine"):
                assert ours[key].dtype == wanted[key].dtype and np.array_equal(
                    ours[key], wanted[key]
                )


def test_only_a_last_python_step_keeps_its_type(store):
    levels = [CROP, v1.functional.pil_to_tensor]
    assert render(store, levels)["image"].dtype == np.uint8
    floats = as_dataloader([CROP, v1.ToTensor()])
    assert np.allclose(render(store, levels, dtype="float32")["image"], floats)
    assert np.allclose(render(store, [CROP, same])["image"], floats)
    with pytest.raises(LoaderError, match="float32, which dtype=torch.uint8 cannot hold"):
        render(store, [CROP, v1.functional.to_tensor], dtype="uint8")


def test_lists_and_stacks_go_through_our_ops_each_with_its_own_draws(store):
    after = [ops.ColorJitter(0.5), data.NORMALIZE]
    first, second = render(store, [CROP, lambda image: (image, image.copy()), *after])["image"]
    assert first.shape == (6, 3, 24, 24) and first.min() < 0 and not np.allclose(first, second)
    stack = lambda image: torch.stack([v1.functional.to_tensor(image)] * 4)  # noqa: E731
    stacked = render(store, [CROP, stack, data.NORMALIZE])["image"]
    wanted = data.render(store, [ops.CenterCrop(24), data.NORMALIZE])["image"]
    assert stacked.shape == (6, 4, 3, 24, 24) and np.allclose(stacked[:, 3], wanted, atol=1e-5)


def test_views_may_each_have_steps_or_none(store):
    views = ops.Views([[CROP, ImageOps.invert], [ops.CenterCrop(24)], [ImageOps.mirror, CROP]])
    batch = render(store, [views])
    inverted, plain, mirrored = batch["image"]
    assert np.allclose(1 - inverted, plain, atol=1e-6) and batch["label"].shape == (6,)
    assert np.allclose(mirrored[::2, ..., ::-1], plain[::2]) and len(batch["affine"]) == 3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_mixing_and_erasing_follow_a_step(store, dtype):
    plain = as_dataloader([CROP, v1.ToTensor(), NORMALIZE])
    batch = render(
        store, [CROP, same, v1.ToTensor(), v2.MixUp(num_classes=3), NORMALIZE], dtype=dtype
    )
    own = batch["label"][0, 0]
    assert np.allclose(batch["image"], plain * own + np.roll(plain, 1, 0) * (1 - own), atol=5e-3)
    erasing = [CROP, same, v1.ToTensor(), NORMALIZE, v1.RandomErasing(1, value=7)]
    erased = render(store, erasing, dtype=dtype)["image"]
    assert (erased == 7).any(axis=(1, 2, 3)).all()
    assert np.allclose(erased[erased != 7], plain[erased != 7], atol=5e-3)
    assert np.array_equal(render(store, erasing, [4], [4], dtype=dtype)["image"], erased[4:5])


def test_a_choice_with_a_step_keeps_its_chances(store):
    mark = lambda level: lambda image: Image.new("RGB", (1, 1), (level,) * 3)  # noqa: E731
    choice = v2.RandomChoice([mark(0), v1.RandomApply([mark(255)], 0.25)], [1, 4])
    levels = render(store, [mark(51), choice], [0] * 2000)["image"][:, 0, 0, 0]
    shares = [np.isclose(levels, each).mean() for each in (0, 0.2, 1)]
    assert np.allclose(shares, [0.2, 0.6, 0.2], atol=0.04)


def test_a_random_order_takes_every_order(store):
    digits = [lambda number, digit=digit: number * 10 + digit for digit in (1, 2, 3)]
    recipe = [lambda image: torch.tensor(0), v2.RandomOrder(digits)]
    assert set(render(store, recipe, [0] * 99)["image"]) == {123, 132, 213, 231, 312, 321}


class Draws:
    def __init__(self):
        self.own = random.Random(1), np.random.RandomState(1), torch.Generator()
        self.noise = A.Compose([A.GaussNoise(p=1)], seed=1)

    def __call__(self, image):
        noisy = self.noise(image=np.full((4, 4, 3), 0.5, np.float32))["image"]
        draws = [random.random(), np.random.rand(), torch.rand(()), RNG.random(), noisy[0, 0, 0]]
        draws += [self.own[0].random(), self.own[1].rand(), torch.rand((), generator=self.own[2])]
        return np.array([float(each) for each in draws])


def test_every_generator_is_seeded_for_each_sample_and_apart(store):
    draws = render(store, Draws(), [0] * 300)["image"]
    assert np.array_equal(render(store, Draws(), [3, 3], [299, 7])["image"], draws[[299, 7]])
    assert np.abs(np.corrcoef(draws.T) - np.eye(8)).max() < 0.25


@op
def thumbnail(sample, rng, side=5):
    sample["image"] = sample["image"][:side, :side]
    return sample | {
        "draw": rng.random(),
        "count": np.arange(3),
        "note": f"class {sample['label']}",
    }


def test_an_op_function_may_change_shapes_and_add_keys(store):
    batch = render(store, functools.partial(thumbnail, side=7))
    assert np.array_equal(batch["image"], [each[:7, :7].transpose(2, 0, 1) for each in PICTURES])
    assert batch["note"][:2] == ["class 0", "class 1"] and batch["count"].shape == (6, 3)
    assert len(set(batch["draw"])) == 6 and not batch["affine"].any()
    assert render(store, [thumbnail, data.NORMALIZE], fields=["draw"]).keys() >= {"draw"}


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (same, r"sample 1.* image as \[3, 35, 41\] float32.* \[3, 36, 40\]"),
        (lambda image: None, "<lambda>, on .* returned None"),
        (lambda image: {"pixels": image}, "a dict for the image"),
        (lambda image: [image] * 33, "33 images, past the limit of 1 to 32"),
        (op(lambda sample, rng: sample["image"]), "must return the sample"),
        (op(lambda sample, rng: sample | {"odd": object()}), "returned odd as"),
        ([CROP, op(lambda sample, rng: sample | {f"k{sample['label']}": 1})], "k0 as nothing"),
        (
            [lambda image: torch.full((3, 4, 4), 9.0), ops.ColorJitter(1)],
            "ColorJitter, on .* no grey",
        ),
        ([same, ops.Resize(9)], "write Resize before same"),
        ([same, ops.RandomApply([ops.Pad(1)])], "write Pad before same"),
        ([CROP, ops.MixUp(), same], "MixUp acts on a whole batch, so write same before it"),
        (ops.Python(v1.Compose([ops.ToBGR()])), "cannot hold our ToBGR"),
        ([CROP, 5], "holds 5, which is no op"),
    ],
)
def test_a_misfit_is_named(store, transform, words):
    with pytest.raises(LoaderError, match=words):
        render(store, transform)


def test_a_level_that_torchvision_counts_in_a_deep_files_numbers_is_refused(tmp_path):
    store = richer.store(tmp_path, [{"image": np.full((4, 4, 3), 1001, np.uint16)}])
    for step in v2.Pad(1, fill=9), v2.RandomErasing(1, value=9), v2.RandomSolarize(9, 1):
        with pytest.raises(LoaderError, match="not in grey levels.*ops.Python"):
            data.render(store, as_ops([v2.ToImage(), step, FLOATS[1]]))
    padded = render(store, [v2.ToImage(), ops.Python(v2.Pad(1, fill=9)), FLOATS[1]])["image"]
    assert np.unique(np.rint(padded * 65535)).tolist() == [9, 1001]


def test_each_python_step_says_why():
    recipe = [ops.Python(v2.Resize(9)), v2.RandomPerspective(), CROP, ops.ToBGR(), v1.ToTensor()]
    whys = ["it is wrapped in Python", "there is no op for it", "it follows Resize", "", ""]
    assert [step.why for step in as_ops(recipe).steps] == whys
    assert "before Normalize" in as_ops([*FLOATS, NORMALIZE, v2.Grayscale(3)]).steps[3].why
