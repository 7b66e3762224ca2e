"""A folder is read by its layout, or refused with a flag that works."""

import os
import random
import re

import pytest
from torchvision.datasets import ImageFolder

from loader_client import LoaderError
from loader_server.sources.reading.folders import NoImages
from loader_server.sources.reading.rows import Request
from loader_server.sources.shards.stream import read_list
from loader_server.storage.watch import is_unchanged
from tests.support import sources


def lay_out(folder, names="", contents=None):
    """Readers of folders open no image, so empty files will do."""
    for name, content in {**dict.fromkeys(names.split(), ""), **(contents or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def read(folder, format_name=None, request=None):
    return read_list(request or Request(str(folder), str(folder), format_name))


def cells(rows, name):
    if name not in rows.table.column_names:
        return None
    found = rows.table[name].to_pylist()
    return [x["path"] and os.fsdecode(x["path"]) if isinstance(x, dict) else x for x in found]


def waived(folder, words):
    """Return the rows under the first flag of a refusal that has these words."""
    with pytest.raises(LoaderError, match=words) as raised:
        read(folder)
    return read(folder, re.search(r"--format (\w+)", str(raised.value))[1])


@pytest.mark.parametrize("seed", range(8))
def test_class_folders_are_those_of_imagefolder(tmp_path, seed):
    rng = random.Random(seed)
    names = rng.sample(["0", "10", "2", "a", "a-b", "a b", "B", "é", "train", "mask", "bus"], 5)
    for number in range(30):
        inner = rng.choice(["", "", f"x{number % 3}", "x0-1", "x0/y"]) if number % 5 == 1 else ""
        name = f"{rng.choice(['', '', '.', '...'])}{number}{rng.choice(['.jpg', '.PNG'])}"
        file = tmp_path / names[number % 4] / inner / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (tmp_path / names[4]).mkdir()
    theirs, rows = ImageFolder(tmp_path, allow_empty=True), read(tmp_path)
    assert rows.hint("label").classes == dict(enumerate(theirs.classes))
    assert list(zip(cells(rows, "image"), cells(rows, "label"), strict=True)) == [
        (os.path.relpath(path, tmp_path), theirs.classes[label]) for path, label in theirs.samples
    ]


def test_a_dot_hides_the_files_of_tools_but_no_image_or_its_labels(tmp_path):
    tools = ".DS_Store images/._a.png images/.ipynb_checkpoints/a-checkpoint.png labels/._a.txt"
    row = "0 0.5 0.5 0.5 0.5"
    lay_out(tmp_path, f"images/.a.png images/b.png {tools}", {"labels/b.txt": row})
    for added in "labels/.a.txt", "images/.c.png":
        read(tmp_path, request=(request := Request(str(tmp_path), str(tmp_path))))
        lay_out(tmp_path, contents={added: row})
        assert not all(map(is_unchanged, request.watch.stamps, request.watch.stamps.values()))
    rows = read(tmp_path)
    assert cells(rows, "image") == ["images/.a.png", "images/.c.png", "images/b.png"]
    assert list(map(len, cells(rows, "objects"))) == [1, 0, 1]


@pytest.mark.parametrize(
    ("files", "labels", "splits"),
    [
        ("a.png b.HEIC README.md .hidden.txt", None, None),
        ("images/a.png", "images", None),
        ("train/a.png", None, "train"),
        ("eval/a.png train/b.png", None, "test train"),
        ("train/bus/a.png train/train/b.png val/bus/c.png", "bus train bus", "train train val"),
        ("seg_test/seg_test/x/a.png seg_train/seg_train/y/b.png", "x y", "test train"),
        ("data/Training/images/a.png data/Validation/images/a.png", None, "train val"),
        ("train/image/a.png train/text/b.png", "image text", "train train"),
        ("test_tube/a.png toy_train/a.png", "test_tube toy_train", None),
        ("mask/1.png no_mask/1.png", "mask no_mask", None),
        ("clean/1.png dirty/1.png", "clean dirty", None),
        ("cat/a.png dog/b.png best.ckpt train.log MD5SUMS", "cat dog", None),
    ],
)
def test_folders_give_classes_and_splits(tmp_path, files, labels, splits):
    rows = read(lay_out(tmp_path, files))
    assert cells(rows, "image") == re.findall(r"\S+\.(?:png|HEIC)", files)
    assert cells(rows, "label") == (labels and labels.split())
    assert cells(rows, "split") == (splits and splits.split())


@pytest.mark.parametrize(
    ("files", "words", "count"),
    [
        ("cat/a.png dog/b.png labels.csv", "labels.csv may hold labels", 2),
        ("cat/a.png dog/b.png dog/IMG_3", "IMG_3 may hold labels or an image", 2),
        ("cat/a.png dog/b.png cover.png", "cover.png is in no sample", 2),
        ("train/cat/a.png train/b.png", "b.png is in no sample", 1),
        ("train/a.png val/b.png extra/c.png", "not one folder for each", 3),
        ("train/cat/a.png train/dog/b.png test_stg1/c.png", "for splits", 3),
        ("train/cat/a.png train/dog/b.png unlabeled/c.png", "train may be a split", 3),
        ("afw/a.png helen/trainset/b.png helen/testset/c.png", "helen/testset may be", 3),
        ("pets/cat/a.png pets/dog/b.png", "has the folders cat, dog", 2),
        ("rgb/1.5.png depth/2.4.png", "which files make a pair", 2),
        ("images/a.png masks/x.png", "which files make a pair", 2),
        ("A/1.png B/1.png label/1.png", "which files make a pair", 3),
        ("images/a.png masks/a.png depth/a.png", "depth/a.png is in no sample", 1),
        ("bus/images/a.png bus/masks/a.png train/images/a.png train/masks/a.png", "pair 2", 2),
        ("a.png a_mask.png a_mask_1.png", "a_mask_1.png is in no sample", 1),
        ("a.png a_depth.npy a_depth_mask.npy", "a_depth_mask.npy", 1),
    ],
)
def test_a_doubt_is_refused_with_a_flag_that_works(tmp_path, files, words, count):
    assert len(waived(lay_out(tmp_path, files), words)) == count


def test_a_test_splits_only_folder_is_no_class(tmp_path):
    rows = read(lay_out(tmp_path, "train/ant/a.png train/wasp/b.png test/unknown/c.png"))
    assert cells(rows, "label") == ["", "ant", "wasp"]
    assert rows.hint("label").classes == {0: "ant", 1: "wasp"}


def test_the_waiver_for_splits_keeps_their_classes(tmp_path):
    files = "train/n1/images/a.png train/n2/images/b.png val/images/c.png words.txt"
    assert cells(waived(lay_out(tmp_path, files), "words.txt"), "label") == ["n1", "n2", ""]


@pytest.mark.parametrize(
    ("image", "second", "name", "needs_flag"),
    [
        ("images/{}.jpg", "masks/{}.png", "mask", False),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "mask", False),
        ("img/{}.jpg", "labels/{}_mask.png", "mask", False),
        ("train/{}.jpg", "train_masks/{}_mask.png", "mask", True),
        ("{}.jpg", "{}_mask.png", "mask", False),
        ("rgb/{}.jpg", "depth/{}.npy", "depth", False),
        ("{}.png", "{}.pfm", "depth", False),
        ("frames/{}.png", "disparity/{}.pfm", "depth", True),
        ("low/{}.png", "high/{}.png", "target", True),
        ("img_dir/val/{}.jpg", "ann_dir/val/{}.png", "mask", True),
        ("SET-Image/{}.jpg", "SET-Mask/{}.png", "mask", True),
        ("leftImg8bit/u_{}_leftImg8bit.png", "gtFine/u_{}_gtFine_labelIds.png", "mask", True),
        ("images/{}_training.tif", "1st_manual/{}_manual1.png", "mask", True),
        ("val/{}.png", "valannot/{}.png", "mask", True),
        ("{}_sat.jpg", "{}_gt.png", "mask", True),
        ("DIV2K_train_LR/{}x4.png", "DIV2K_train_HR/{}.png", "target", True),
    ],
)
def test_pairs_go_by_their_names(tmp_path, image, second, name, needs_flag):
    lay_out(tmp_path, " ".join([*map(image.format, "123"), *map(second.format, "13")]))
    rows = waived(tmp_path, "pair 2 of 3") if needs_flag else read(tmp_path)
    assert cells(rows, "image") == list(map(image.format, "123")) and not rows.faults
    assert cells(rows, name) == [second.format(1), None, second.format(3)]
    assert not cells(rows, "label")


def test_pairs_keep_their_splits_and_classes_and_count_a_lone_mask(tmp_path):
    places = ["train/ill", "train/well", "val/ill"]
    files = [f"{place}/{side}/a.png" for place in places for side in ("images", "masks")]
    rows = read(lay_out(tmp_path, " ".join([*files, "val/ill/masks/b.png"])))
    assert (cells(rows, "image"), cells(rows, "mask")) == (files[::2], files[1::2])
    assert cells(rows, "label") == ["ill", "well", "ill"]
    assert cells(rows, "split") == ["train", "train", "val"]
    assert [problem.file for problem in rows.problems] == [f"{tmp_path}/val/ill/masks/b.png"]


@pytest.mark.parametrize(("name", "is_stale"), [("cat/last.ckpt", False), ("cat/a.json", True)])
def test_a_new_file_that_would_be_refused_makes_the_store_stale(tmp_path, name, is_stale):
    request = Request(str(lay_out(tmp_path, "cat/a.png")), str(tmp_path))
    read(tmp_path, request=request)
    lay_out(tmp_path, name)
    assert all(is_unchanged(*stamp) for stamp in request.watch.stamps.items()) != is_stale


def test_a_link_back_is_not_followed_and_a_store_is_no_class(tmp_path):
    lay_out(tmp_path, "cat/a.png cache/loader-server.store")
    (tmp_path / "cat/again").symlink_to(tmp_path)
    rows = read(tmp_path)
    assert (cells(rows, "image"), rows.hint("label").classes) == (["cat/a.png"], {0: "cat"})


def test_a_folder_without_images_says_so(tmp_path):
    with pytest.raises(NoImages, match="holds no images"):
        read(lay_out(tmp_path, "notes.txt"))


def test_a_folder_of_any_name_is_a_class_and_takes_no_root(tmp_path):
    sources.images(folder := tmp_path / "set", os.fsdecode(b"caf\xe9/a.png dog/a.png"))
    store = sources.store_of(folder)
    assert (len(store), store.schema.get("label").names) == (2, ("caf\\udce9", "dog"))
    assert "takes no --root" in sources.refusal(sources.source_of, folder, "--root", folder)


def test_classes_numbers_folders_that_are_called_by_numbers(tmp_path):
    sources.images(folder := tmp_path / "set", "0/a.png 10/b.png 2/c.png")
    for classes, wanted in (folder, [0, 1, 2]), (sources.write(tmp_path, range(11)), [0, 10, 2]):
        assert (
            sources.lists(sources.source_of(folder, "--classes", classes).samples)["label"]
            == wanted
        )
