"""The forms of YOLO's rows, its `data.yaml`, and images without label files."""

import numpy as np
import pytest

from tests.support import annotations, sources
from tests.support.annotations import boxes_of, corners, per_image, write, yolo
from tests.support.sources import advice, refusal, source_of

OBJECTS = annotations.random_objects(0)


def with_rows(folder, rows, *settings):
    annotations.images(folder / "images", "a")
    write(folder / "labels/a.txt", rows)
    write(folder / "data.yaml", ["train: images", *settings])
    return folder


def box(rng, low, high):
    return [*(low + high) / 2, *(high - low)]


def pose(count, third):
    def row(rng, low, high):
        points = rng.uniform(low, high, (count, 2))
        return box(rng, low, high) + [x for point in points for x in (*point, *third(rng))]

    return row


def polygon(fewest, most):
    def row(rng, low, high):
        others = rng.uniform(low, high, (rng.integers(fewest, most + 1) - 2, 2))
        return list(rng.permutation([low, high, *others]).ravel())

    return row


def outlined(rng, low, high):
    return box(rng, low, high) + polygon(4, 12)(rng, low, high)


# Each form has its count of points, whether a convention tells it, and the flags that do.
FORMS = {
    "box": (box, 0, True, ["yolo=box"]),
    "oriented": (polygon(4, 4), 0, True, ["yolo=polygon"]),
    "polygon": (polygon(3, 12), 0, True, ["yolo=polygon"]),
    "resampled": (polygon(20, 20), 0, False, ["yolo=polygon"]),
    "box and outline": (outlined, 0, False, ["yolo=box"]),
    "17 with flags": (pose(17, lambda rng: [rng.integers(1, 3)]), 17, True, ["yolo=pose"]),
    "4 with flags": (pose(4, lambda rng: [2]), 4, True, ["yolo=pose"]),
    "17 with scores": (pose(17, lambda rng: [rng.random()]), 17, False, ["yolo=pose"]),
    "4 with scores": (pose(4, lambda rng: [rng.random()]), 4, False, ["yolo=pose", "points=xyv"]),
    "2 pairs": (pose(2, lambda rng: []), 2, False, ["yolo=pose"]),
    "3 pairs": (pose(3, lambda rng: []), 3, False, ["yolo=pose"]),
}


@pytest.mark.parametrize(("trailing", "largest"), [(0, 0.03), (0, 0.4), (1, 0.03), (2, 0.4)])
@pytest.mark.parametrize("form", FORMS)
def test_rows_are_read_by_a_convention_or_refused_until_flags_tell(
    tmp_path, form, trailing, largest
):
    (numbers_of, count, is_sure, values), rng = FORMS[form], np.random.default_rng(0)
    rows, known = [], []
    for _ in range(30):
        size = rng.uniform(largest / 2, largest, 2)
        low, tail = rng.uniform(0.01, 0.99 - size), [rng.random(), rng.integers(1, 9)][:trailing]
        rows.append(" ".join(f"{x:g}" for x in [0, *numbers_of(rng, low, low + size), *tail]))
        known.append([*low, *(low + size)])
    readings = [[f"--assume={value}" for value in (*values, f"trailing={trailing}")]]
    with_rows(tmp_path, rows)
    if is_sure and not trailing:
        readings.append([])
    else:
        assert "a.txt:1: the row has" in refusal(source_of, tmp_path)
    for flags in readings:
        boxes = source_of(tmp_path, *flags).samples.boxes
        np.testing.assert_allclose(boxes.records["box"], known, atol=1e-4)
        assert boxes.num_points == count


def test_kpt_shape_gives_the_points_and_flip_idx_their_pairs(tmp_path):
    settings = "kpt_shape: [3, 2]", "flip_idx: [1, 0, 2]"
    with_rows(tmp_path, ["0 .5 .5 .5 .5 .3 .5 0 0 .6 .25", "0 .5 .5 .2 .2"], *settings)
    with sources.store_of(tmp_path) as store:
        assert per_image(store, "points")[0][0] == [[30, 40], [0, 0], [60, 20]]
        assert per_image(store, "labelled") == [[[True, False, True], [False] * 3]]
        assert store.description.mirror.order == [1, 0, 2]


@pytest.mark.parametrize(
    "row", ["0,0.5,0.5,0.5,0.5", "0\t0,5\t0,5\t0,5\t0,5", "0.0e+00 5e-1 .5 .5 .5"]
)
def test_a_row_may_be_written_as_a_spreadsheet_or_numpy_does(tmp_path, row):
    assert boxes_of(with_rows(tmp_path, [row], "names: [cat]")) == [[[25, 20, 75, 60]]]


def test_a_repeated_row_is_one_box(tmp_path):
    rows = ["0 .5 .5 .5 .5", "1 .5 .5 .5 .5", "0 0.50 0.5 0.5 0.5"]
    assert boxes_of(with_rows(tmp_path, rows), key="label") == [[0, 1]]


def test_rows_in_pixels_are_refused_until_a_flag_says_so(tmp_path):
    message = refusal(source_of, with_rows(tmp_path, ["0 50 40 50 40"]))
    assert boxes_of(tmp_path, *advice(message)[0]) == [[[25, 20, 75, 60]]]


def test_pixels_that_could_all_be_corners_are_refused_until_a_flag_says_so(tmp_path):
    pixels = "--assume", "coordinates=pixels"
    message = refusal(source_of, with_rows(tmp_path, ["apple 1 2 20 22"]), *pixels)
    assert boxes_of(tmp_path, *pixels, *advice(message)[1]) == [[[1, 2, 20, 22]]]


def test_corners_where_a_centre_and_a_size_belong_are_refused_until_a_flag_says_so(tmp_path):
    message = refusal(source_of, with_rows(tmp_path, ["0 .1 .25 .5 .75", "0 0 0 .9 .1"]))
    assert boxes_of(tmp_path, *advice(message)[1]) == [[[10, 20, 50, 60], [0, 0, 90, 8]]]


def test_masks_beside_the_labels_must_be_waived(tmp_path):
    annotations.images(yolo(tmp_path, OBJECTS) / "masks", OBJECTS)
    message = refusal(source_of, tmp_path)
    assert "masks/a.png" in message and boxes_of(tmp_path, *advice(message)[0]) == corners(OBJECTS)


def test_points_in_pixels_beside_a_box_in_fractions_are_refused(tmp_path):
    with_rows(tmp_path, ["0 .5 .5 .4 .4 40 30 2 60 30 2"])
    assert "a.png has labels mostly outside" in refusal(sources.store_of, tmp_path)


@pytest.mark.parametrize("names", ["[no, !, 1.0]", "\n  0: no\n  1: !\n  2: 1.0"])
def test_names_stay_as_they_are_written(tmp_path, names):
    source = with_rows(tmp_path, ["1 .5 .5 .5 .5"], f"names: {names}")
    assert source_of(source).samples.item_names["boxes"] == ["no", "!", "1.0"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("names:\n  0: #", "put quotes"),
        ("names: [a", "data.yaml:3"),
        ("kpt_shape: [3, 4]", "kpt_shape"),
        ("kpt_shape: [3, 2]\nflip_idx: [1, 2, 0]", "flip_idx must give each point its partner"),
    ],
)
def test_a_wrong_yaml_is_refused(tmp_path, settings, said):
    assert said in refusal(source_of, with_rows(tmp_path, ["0 .5 .5 .5 .5"], settings))


def test_splits_come_from_the_folders_or_the_yaml_and_a_missing_one_is_refused(tmp_path):
    for split in "train", "val":
        yolo(tmp_path, OBJECTS, f"images/{split}", f"labels/{split}")
    assert source_of(tmp_path).samples.splits.tolist() == [0, 0, 0, 1, 1, 1]
    write(tmp_path / "val.txt", ["./images/val/c.png"])
    file = write(tmp_path / "own.yml", ["val: val.txt", "train: [images/train]", "test: gone"])
    message = refusal(source_of, file)
    samples = source_of(file, *advice(message)[0]).samples
    assert "'test: gone'" in message and samples.splits.tolist() == [0, 0, 0, 1]
    assert not samples.problems


def test_an_image_without_a_file_is_a_background_but_a_folder_of_them_is_refused(tmp_path):
    (yolo(tmp_path, OBJECTS, "images/train", "labels/train") / "labels/train/b.txt").unlink()
    assert boxes_of(tmp_path) == corners(OBJECTS)
    message = refusal(source_of, yolo(tmp_path, OBJECTS, "images/val", "labels/valid"))
    assert "images/val/a.png" in message
    assert boxes_of(tmp_path, *advice(message)[0]) == [*corners(OBJECTS), [], [], []]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (
            "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59",
            "KITTI",
        ),
        ("684,8,273,116,1,4,0,0", "VisDrone"),
    ],
)
def test_another_tools_rows_are_refused_by_its_name(tmp_path, row, name):
    (with_rows(tmp_path, [row]) / "data.yaml").unlink()
    assert name in refusal(source_of, tmp_path)


def test_cvats_list_of_darknet_paths_is_a_source_of_its_own(tmp_path):
    annotations.images(tmp_path / "obj_train_data", "a")
    write(tmp_path / "obj_train_data/a.txt", ["0 .5 .5 .5 .5"])
    file = write(tmp_path / "train.txt", ["data/obj_train_data/a.png"])
    assert boxes_of(file) == [[[25, 20, 75, 60]]]
