"""Folders that are no class folders."""

import cv2
import numpy as np
import pytest

from loader_client import LoaderError
from tests.support import sources
from tests.support.sources import confirming, table_of


@pytest.mark.parametrize("names", ["train val", "Training Validation", "seg_train seg_val"])
def test_splits_are_no_classes(tmp_path, names):
    train, val = names.split()
    sources.images(tmp_path, f"{train}/ant/a.png {train}/bee/b.png {val}/bee/c.png")
    table = table_of(tmp_path)
    assert (table.columns["label"].tolist(), table.splits.tolist()) == ([0, 1, 1], [0, 0, 1])
    assert table.names["label"] == ["ant", "bee"]
    assert not table_of(tmp_path, *confirming(*table.warnings)).warnings
    classes = table_of(tmp_path, "--format", "folder")
    assert (classes.names["label"], classes.warnings) == ([train, val], [])


@pytest.mark.parametrize("names", ["bus car train", "mask no_mask", "0 1 2"])
def test_classes_that_look_like_something_else_stay_quiet(tmp_path, names):
    sources.images(tmp_path, " ".join(f"{name}/{name}1.png" for name in names.split()))
    table = table_of(tmp_path)
    assert (table.names["label"], table.warnings) == (names.split(), [])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("img/{}.jpg", "labels/{}_mask.png"),
        ("{}.jpg", "{}_mask.png"),
    ],
)
def test_images_beside_masks_are_pairs(tmp_path, image, mask):
    sources.images(tmp_path, " ".join(map(image.format, "abc")))
    for name in "ac":
        sources.save(tmp_path / mask.format(name), np.tri(80, 100, dtype=np.uint8))
    table = table_of(tmp_path)
    assert table.paths == [image.format(name) for name in "ac"] and not table.columns
    assert table.files == {"mask": [mask.format(name) for name in "ac"]} and not table.warnings
    assert image.format("b") in str(*table.problems)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train/{}.jpg", "train_masks/{}_mask.png"),
        ("img_dir/val/{}.jpg", "ann_dir/val/{}.png"),
        ("SET-Image/{}.jpg", "SET-Mask/{}.png"),
        ("leftImg8bit/ulm/ulm_{}_leftImg8bit.png", "gtFine/ulm/ulm_{}_gtFine_labelIds.png"),
        ("images/{}_training.tif", "1st_manual/{}_manual1.png"),
        ("images/img_{}.jpg", "masks/mask_{}.png"),
        ("val/{}.png", "valannot/{}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("DIV2K_train_LR/{}x4.png", "DIV2K_train_HR/{}.png"),
    ],
)
def test_masks_under_other_names_get_a_warning_whose_flags_work(tmp_path, image, mask):
    sources.images(tmp_path, " ".join(map(image.format, "123")))
    for name in "13":
        sources.save(tmp_path / mask.format(name), np.tri(80, 100, dtype=np.uint8))
    (warning,) = table_of(tmp_path).warnings
    assert "--format pairs" in warning and not table_of(tmp_path, *confirming(warning)).warnings
    told = table_of(tmp_path, "--format", "pairs")
    assert told.paths == [image.format(name) for name in "13"] and not told.warnings
    assert told.files == {"mask": [mask.format(name) for name in "13"]}


@pytest.mark.parametrize(("annotated", "flags"), [("abc", []), ("a", ["--format", "pairs"])])
def test_of_two_folders_of_masks_the_first_is_read_and_the_other_named(tmp_path, annotated, flags):
    sources.images(tmp_path, "JPEGImages/a.jpg JPEGImages/b.jpg JPEGImages/c.jpg")
    for folder in "SegmentationClass", "SegmentationObject":
        for name in annotated:
            sources.save(tmp_path / f"{folder}/{name}.png", np.tri(80, 100, dtype=np.uint8))
    table = table_of(tmp_path, *flags)
    assert table.files == {"mask": [f"SegmentationClass/{name}.png" for name in annotated]}
    assert not table.problems
    assert "SegmentationObject" in str(table.remarks if flags else table.warnings)


@pytest.mark.parametrize(
    "names", ["clean dirty", "mask no_mask", "with_mask without_mask", "class_a other"]
)
def test_classes_whose_files_are_numbered_alike_stay_quiet(tmp_path, names):
    sources.images(tmp_path, " ".join(f"{name}/{at}.png" for name in names.split() for at in "12"))
    table = table_of(tmp_path)
    assert (table.names["label"], table.warnings) == (names.split(), [])


@pytest.mark.parametrize("names", ["face mask", "high low", "glasses hat mask", "image text"])
def test_classes_within_splits_may_have_the_names_of_pairs(tmp_path, names):
    files = [
        f"{x}/{name}/{name}{len(name)}{x}.png" for x in ("train", "val") for name in names.split()
    ]
    sources.images(tmp_path, " ".join(files))
    table = table_of(tmp_path, "--format", "splits")
    assert (table.paths, table.names["label"], table.warnings) == (files, names.split(), [])
    assert table.columns["label"].tolist() == [*range(len(names.split()))] * 2


@pytest.mark.parametrize(
    ("wanted", "others", "said"),
    [
        (
            {"TE/TE-Image/a.jpg": "TE/TE-Mask/a.png", "TR/TR-Image/b.jpg": "TR/TR-Mask/b.png"},
            "",
            "",
        ),
        (
            {
                "test/images/01_test.tif": "test/1st_manual/01_manual1.png",
                "training/images/21_training.tif": "training/1st_manual/21_manual1.png",
            },
            "test/mask/01_test_mask.png training/mask/21_training_mask.png",
            ", and leaves out mask",
        ),
    ],
)
def test_the_warning_says_what_the_flag_for_pairs_will_read(tmp_path, wanted, others, said):
    sources.images(tmp_path, " ".join(wanted))
    for file in [*wanted.values(), *others.split()]:
        sources.save(tmp_path / file, np.tri(80, 100, dtype=np.uint8))
    assert f"which pairs 2 of 2 images{said}." in table_of(tmp_path).warnings[0]
    told = table_of(tmp_path, "--format", "pairs")
    assert dict(zip(told.paths, told.files["mask"], strict=True)) == wanted


def test_one_mask_for_two_images_is_sent_to_a_list(tmp_path):
    sources.images(tmp_path, "A/1.png A/2.png B/1.png B/2.png label/1.png label/2.png")
    assert "give a list" in table_of(tmp_path).warnings[0]


def test_arrays_are_second_files_and_never_samples(tmp_path):
    sources.images(tmp_path, "set/images/a.png pets/cat/a.png pets/dog/a.png")
    (tmp_path / "set/depth").mkdir()
    for file in "set/depth/a.npy", "pets/cat/features.npy":
        np.save(tmp_path / file, np.ones((80, 100)))
    table = table_of(tmp_path / "set")
    assert (table.files, table.warnings) == ({"depth": ["depth/a.npy"]}, [])
    assert table_of(tmp_path / "pets").paths == ["cat/a.png", "dog/a.png"]


def test_masks_whose_names_pair_with_nothing_are_sent_to_a_list(tmp_path):
    sources.images(tmp_path, "images/a.png images/b.png masks/x.png masks/y.png")
    assert "give a list" in table_of(tmp_path).warnings[0]
    with pytest.raises(LoaderError, match="give a list"):
        table_of(tmp_path, "--format", "pairs")


def test_a_folder_around_the_class_folders_is_warned_of(tmp_path):
    sources.images(tmp_path, "pets/cat/a.png pets/dog/b.png")
    assert not table_of(tmp_path, *confirming(*table_of(tmp_path).warnings)).warnings


def test_a_folder_called_depth_holds_depths_however_flat(tmp_path):
    sources.images(tmp_path, "rgb/a.png")
    sources.save(tmp_path / "depth/a.png", np.tri(80, 100, dtype=np.uint16) * 900 + 1500)
    table = table_of(tmp_path)
    assert (table.files, table.warnings) == ({"depth": ["depth/a.png"]}, [])


def test_numbers_as_names_are_imagefolders_until_classes_says_otherwise(tmp_path):
    sources.images(folder := tmp_path / "data", "0/a.png 10/b.png 2/c.png")
    table = table_of(folder)
    assert table.columns["label"].tolist() == [0, 1, 2] and "--classes" in table.warnings[0]
    names = sources.write(tmp_path, range(11), "names.txt")
    for classes, wanted in (folder, [0, 1, 2]), (names, [0, 10, 2]):
        told = table_of(folder, "--classes", classes)
        assert (told.columns["label"].tolist(), told.warnings) == (wanted, [])


def test_a_folder_with_hugging_faces_metadata_is_read_by_it(tmp_path):
    sources.images(tmp_path, "a.png b.png")
    rows = [
        '{"file_name": "b.png", "label": 4}',
        '{"file_name": "a.png"',
        '{"label": 2, "file_name": "a.png"}',
    ]
    sources.write(tmp_path, rows, "metadata.jsonl")
    table = table_of(tmp_path)
    assert (table.paths, table.columns["label"].tolist()) == (["b.png", "a.png"], [4, 2])
    assert "metadata.jsonl:2: this is not whole JSON" in str(*table.problems)


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(coarse, (100, 80), interpolation=cv2.INTER_CUBIC)


def rainy(seed):
    drops = np.random.default_rng(seed).random((80, 100, 1)) < 0.05
    return np.where(drops, 255, scene(seed)).astype(np.uint8)


VERSIONS = {
    "hazy": lambda seed: scene(seed) // 3 + 160,
    "dark": lambda seed: scene(seed) // 12,
    "rainy": rainy,
    "small": lambda seed: cv2.resize(scene(seed), (50, 40)),
    "depth": lambda seed: scene(seed + 99)[..., 0].astype(np.uint16) * 40,
    "grey": lambda seed: scene(seed + 99)[..., 0],
    "drawn": lambda seed: (scene(seed + 99)[..., 0] > 128).astype(np.uint8) * 255,
}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("clear/{}.png", "fog/{}.png"),
        ("big/photo{}.png", "small/photo{}x4.png"),
        ("left/13050{}1.png", "right/13050{}7.png"),
        ("room{}/1.bmp", "room{}/1.png"),
        ("a/{}.png", "b/{}_0.8_0.2.png"),
        ("train/norain/norain-{}.png", "train/rain/rain-{}.png"),
        ("Image_0{}L.png", "Image_0{}L_1stHO.png"),
        ("000{}_S6/ONE_SRGB_010.png", "000{}_S6/TWO_SRGB_010.png"),
    ],
)
def test_pairs_whose_names_say_nothing_are_told_by_their_pixels(tmp_path, one, other, version):
    for at in range(1, 5):
        sources.save(tmp_path / one.format(at), scene(at))
        sources.save(tmp_path / other.format(at), VERSIONS[version](at))
    warning = table_of(tmp_path).warnings[0]
    assert one.format(1) in warning and other.format(1) in warning and "a list" in warning
    assert not table_of(tmp_path, *confirming(warning)).warnings


@pytest.mark.parametrize("likeness", [0, 0.5, 0.9])
@pytest.mark.parametrize("name", ["{c}/{n}.png", "{c}/{c}.{n}.png", "p{n}/p{n}_{c}.png"])
def test_classes_of_different_scenes_stay_quiet_however_alike_all_are(tmp_path, name, likeness):
    for at in range(12):
        pixels = cv2.addWeighted(scene(99), likeness, scene(at), 1 - likeness, 0)
        sources.save(tmp_path / name.format(c=("cat", "dog")[at % 2], n=at // 2), pixels)
    assert table_of(tmp_path).warnings == []


def test_the_frames_of_a_video_are_no_pairs(tmp_path):
    for at in range(12):
        sources.save(tmp_path / f"clip{at // 3}/frame_{at % 3}.png", scene(at // 3))
    assert table_of(tmp_path).warnings == []


@pytest.mark.parametrize(("tops", "is_doubted"), [("eval15 our485", True), ("covid normal", False)])
def test_folders_around_pairs_that_may_be_splits_are_warned_of(tmp_path, tops, is_doubted):
    folder = tmp_path / "data"
    files = [f"{top}/{side}/{top}.png" for top in tops.split() for side in ("low", "high")]
    sources.images(folder, " ".join(files))
    table = table_of(folder, "--format", "pairs")
    assert table.names["label"] == tops.split()
    assert ["may be splits" in each for each in table.warnings] == [True] * is_doubted
    names = sources.write(tmp_path, tops.split(), "names.txt")
    assert not table_of(folder, "--format", "pairs", "--classes", names).warnings


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ("rgb/1.5.png rgb/2.5.png depth/1.4.png", "may hold the other images' labels"),
        ("art/cat/a.png art/dog/b.png photo/cat/c.png photo/dog/d.png", "the folders cat, dog"),
    ],
)
def test_folders_that_are_hardly_classes_are_warned_of(tmp_path, files, said):
    sources.images(tmp_path, files)
    (warning,) = table_of(tmp_path).warnings
    assert said in warning and not table_of(tmp_path, *confirming(warning)).warnings
