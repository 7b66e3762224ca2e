"""Shards whose columns differ give what each would give alone, or are refused with a flag."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader_client import LoaderError, ops
from tests.support import data, packed
from tests.support.sources import advice, refusal, store_of

BOX = [[1, 2, 15, 15]]
# Each entry has a sample's labels, and then how a sample without them is written.
LABELS = {
    "class": ({"label": "cat"}, {"label": None}),
    "tags": ({"labels": ["a", "b"]}, {"labels": []}),
    "numbered tags": ({"labels": [3, 5]}, {"labels": None}),
    "number": ({"age": 3.5}, {"age": None}),
    "nan": ({"defect": 1.0}, {"defect": float("nan")}),
    "lacking points": ({"keypoints": [3.0, 4.0, 10.0, 12.0]}, {}),
    "lacking objects": ({"objects": {"bbox": BOX, "category": [1]}, "image_id": 7}, {}),
    "new number": ({"age": 3.5}, {}),
    "point": ({"nose_x": 5.0, "nose_y": 6.5}, {"nose_x": None, "nose_y": None}),
    "points": ({"keypoints": [3.0, 4.0, 10.0, 12.0]}, {"keypoints": None}),
    "six numbers": ({"keypoints": [3.0, 4.0, 10.0, 12.0, 5.0, 5.0]}, {"keypoints": []}),
    "embedding": ({"embedding": [0.5, 1.5, 2.5]}, {"embedding": None}),
    "sides": ({"x": 2, "y": 2, "w": 9, "h": 9}, dict.fromkeys("xywh")),
    "poses": (
        {"objects": {"bbox": BOX, "keypoints": [[3.0, 4.0, 10.0, 12.0]]}},
        {"objects": {"bbox": [], "keypoints": []}},
    ),
    "box": ({"bbox": [1.0, 2.0, 15.0, 15.0]}, {"bbox": None}),
    "boxes": ({"bbox": BOX, "labels": [3]}, {"bbox": [], "labels": []}),
    "objects": ({"objects": [{"bbox": BOX[0], "category": "dog"}]}, {"objects": []}),
    "crowds": (
        {"objects": {"bbox": BOX, "category": [1], "iscrowd": [1]}},
        {"objects": {"bbox": BOX, "category": [1]}},
    ),
}


def write(file, records):
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".parquet":
        keys = dict.fromkeys(key for record in records for key in record)
        columns = {key: [record.get(key) for record in records] for key in keys}
        pq.write_table(pa.table({"image": [packed.photo(0)] * len(records)} | columns), file)
        return
    members = {}
    for row, record in enumerate(records):
        members |= {f"{row}.jpg": packed.photo(0), f"{row}.json": json.dumps(record).encode()}
    packed.archive(file, members)


def sample_at(row, source, *words):
    with store_of(source, "--assume", "box=xyxy", *words) as store:
        assert not store.problems() and not store.dropped_boxes()
        batch = data.render(store, [ops.Resize((60, 80))], [row])
        names = {field.name: field.names for field in store.schema}
    return names, {key: batch[key].tolist() for key in batch.keys() - {"index", "notices"}}


@pytest.mark.parametrize(("kind", "ending"), list(zip(LABELS, itertools.cycle(["tar", "parquet"]))))
def test_late_labels_are_refused_until_their_shard_comes_first(tmp_path, kind, ending):
    filled, blank = LABELS[kind]
    write(early := tmp_path / "set" / f"0.{ending}", [blank] * 2)
    write(late := tmp_path / "set" / f"1.{ending}", [filled] * 2)
    wanted = sample_at(0, late)
    try:
        assert sample_at(2, early, "--list", late) == wanted
    except LoaderError as error:
        assert f"1.{ending}:1: " in str(error) and "--list with other shards first" in str(error)
    assert sample_at(0, late, "--list", early) == wanted


def test_a_point_that_the_first_samples_never_label_is_read(tmp_path):
    for number, chin in enumerate([None, 7.0]):
        write(tmp_path / f"{number}.tar", [LABELS["point"][0] | {"chin_x": chin, "chin_y": chin}])
    assert sample_at(1, tmp_path) == sample_at(0, tmp_path / "1.tar")


@pytest.mark.parametrize("kind", ["class", "number", "new number"])
def test_plain_late_labels_are_read_with_the_advised_flags(tmp_path, kind):
    write(tmp_path / "0.tar", [LABELS[kind][1]] * 2)
    write(late := tmp_path / "1.tar", [LABELS[kind][0] | ({"label": 3} if kind == "class" else {})])
    words = advice(refusal(store_of, tmp_path))[0]
    assert sample_at(2, tmp_path, *words)[1].items() >= sample_at(0, late)[1].items()


@pytest.mark.parametrize("ending", ["tar", "parquet"])
@pytest.mark.parametrize(
    ("key", "column", "filled", "empty"),
    [
        ("attributes", "labels", ["a"], []),
        ("boxes", "objects", [{"bbox": BOX[0]}], []),
        ("boxes", "objects", {"bbox": BOX}, {"bbox": []}),
    ],
)
def test_an_empty_list_is_none_and_a_null_is_a_blank(tmp_path, ending, key, column, filled, empty):
    for name, cells in {"test": [None], "train": [filled, None, empty], "val": [empty]}.items():
        write(tmp_path / f"{name}.{ending}", [{column: cell} for cell in cells])
    with store_of(tmp_path, "--assume", "box=xyxy") as store:
        assert store.blanks_in(key).tolist() == [True, False, True, False, False]
        assert len(data.render(store, [], [1, 3, 4])[key]) == 3
        assert len(data.render(store, [], fields=["image"])["image"]) == 5
        if key == "boxes":
            assert store.all_boxes().counts.tolist() == [0, 1, 0, 0, 0]
    with store_of(tmp_path, "--assume", "box=xyxy", "--blank", "0") as store:
        assert not store.description.blanks and len(store) == 5


def test_masks_that_the_first_samples_lack_are_left_alone_or_refused(tmp_path):
    mask = {"bytes": packed.encoded(np.eye(30, 40, dtype=np.uint8), "PNG"), "path": "m.png"}
    table = pa.table({"image": [packed.photo(0)] * 2, "seg": [None, mask]})
    pq.write_table(table[:1], tmp_path / "0.parquet")
    with store_of(tmp_path) as store:
        assert store.schema.names == ["image"]
    pq.write_table(table[1:], tmp_path / "1.parquet")
    assert "seg has cells" in refusal(store_of, tmp_path)
    with store_of(tmp_path / "1.parquet", "--list", tmp_path / "0.parquet") as store:
        assert data.render(store, [], [0])["mask"].sum() == 30


def test_several_names_among_classes_are_no_class(tmp_path):
    write(tmp_path / "0.tar", [{"label": "cat"}] * 2)
    write(tmp_path / "1.tar", [{"label": "cat|dog"}] * 2)
    assert "1.tar:1: the column label may hold several names" in refusal(store_of, tmp_path)
    (tmp_path / "1.tar").unlink()
    write(tmp_path / "0.tar", [{"label": "cat"}] * 2 + [{"label": ["cat"]}])
    assert '["cat"] is a list' in refusal(store_of, tmp_path)


def test_a_lone_tar_of_images_and_rows_of_boxes_is_read_as_its_folder(tmp_path):
    def tar_with(row):
        return packed.archive(tmp_path / "a.tar", {"a.jpg": packed.photo(0), "a.txt": row})

    kitti = b"Car 0.00 0 -1.58 5.01 3.33 14.12 20.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
    assert "KITTI" in refusal(store_of, tar_with(kitti))
    with store_of(tar_with(b"car 0.5 0.5 0.5 0.5\n")) as store:
        assert store.all_boxes().records["box"].tolist() == [[10, 7.5, 30, 22.5]]


def splits_in(source, *words):
    with store_of(source, *words) as store:
        return store.splits().tolist()


@pytest.mark.parametrize(
    "case", ["tar source", "parquet split", "paths split", "metadata split", "metadata source"]
)
def test_a_column_that_contradicts_the_named_splits_is_refused(tmp_path, case):
    form, name = case.split()

    def lay_out(cells):
        for split, words in cells.items():
            records = [{name: word} for word in words]
            (tmp_path / "set" / split).mkdir(parents=True, exist_ok=True)
            if form in ("tar", "parquet"):
                write(tmp_path / "set" / split / f"0.{form}", records)
                continue
            (image := tmp_path / "set" / split / "a.jpg").write_bytes(packed.photo(0))
            path = str(image) if form == "paths" else "a.jpg"
            table = pa.table({"file_name": [path] * len(words), name: words})
            pq.write_table(table, image.with_name(f"{form}.parquet"))
        return tmp_path / "set" / ("*/*.parquet" if form == "paths" else "")

    if name == "split" or form != "metadata":  # There, only a column's name makes it a split.
        assert splits_in(lay_out({"train": ["train", "val"]})) == [0, 1]
    assert splits_in(lay_out({"train": ["train", None], "test": ["test"]})) == [2, 0, 0]
    source = lay_out({"test": ["train"]})
    if name == "source" and form == "metadata":
        assert splits_in(source) == [2, 0, 0]
        return
    by_path, by_column = advice(refusal(store_of, source))
    assert splits_in(source, *by_path) == [2, 0, 0]
    assert splits_in(source, *by_column) == [0, 0, 0]


@pytest.mark.parametrize("order", [1, -1])
def test_names_and_numbers_of_classes_mix_only_by_the_flag(tmp_path, order):
    for number, labels in enumerate([["dog", "cat"], [1, 0]][::order]):
        write(tmp_path / f"{number}.parquet", [{"label": label} for label in labels])
    assert "--classes" in refusal(store_of, tmp_path / "*.parquet")
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    with store_of(tmp_path / "*.parquet", "--classes", tmp_path / "names.txt") as store:
        assert store.column("label").tolist() == [1, 0, 1, 0]


def test_minus_one_beside_names_and_a_number_without_its_name_are_no_new_classes(tmp_path):
    write(tmp_path / "a/train.parquet", [{"label": "dog"}, {"label": "cat"}])
    write(tmp_path / "a/test.parquet", [{"label": -1}])
    write(tmp_path / "b/train.parquet", [{"label": n, "label_name": "ab"[n]} for n in (0, 1)])
    write(tmp_path / "b/val.parquet", [{"label": 1}])
    with store_of(tmp_path / "a") as first, store_of(tmp_path / "b") as second:
        assert first.schema.get("label").names == ("cat", "dog")
        assert first.blanks_in("label").tolist() == [True, False, False]
        assert second.schema.get("label").names == ("a", "b")
        assert second.column("label").tolist() == [0, 1, 1]


def test_bytes_in_place_of_a_text_are_refused(tmp_path):
    write(tmp_path / "a-0.parquet", [{"caption": "A boat"}])
    write(tmp_path / "a-1.parquet", [{"caption": b"A dog"}])
    assert "a-1.parquet:1: the column caption holds bytes" in refusal(store_of, tmp_path / "a-*")


@pytest.mark.parametrize(
    ("points", "wanted"),
    [
        ([[5, 6], [1, 11], [12, 2]], [[5, 6], [1, 11], [12, 2]]),
        ([[5, 6, 2], [10, 11, 1]], [[5, 6], [10, 11]]),
        ([{"x": 5, "y": 6}, {"x": 10, "y": 11}], [[5, 6], [10, 11]]),
        ([[5, 6, -7.5], [10, 11, 9]], None),
        ([[5, 6, 0], [10, 11, 0]], None),
    ],
)
def test_lists_within_a_list_tell_how_many_numbers_a_point_has(tmp_path, points, wanted):
    write(file := tmp_path / "a.parquet", [{"keypoints": points}])
    flags = [] if wanted else advice(refusal(store_of, file))[0]
    with store_of(file, *flags) as store:
        assert store.column("landmarks").tolist() == [wanted or [[5, 6], [10, 11]]]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"keypoints": [[3, 4, 5, 6], [7, 8, 9, 10]]}, "lists of 4 numbers"),
        ({"joints": [[3, 4], [5, 6]], "joints_vis": [1, 0]}, "which points are visible"),
        ({"xs": [3, 4, 5], "ys": [6, 7, 8]}, "xs=landmarks --column ys=landmarks"),
    ],
)
def test_other_lists_that_belong_to_points_are_refused(tmp_path, record, words):
    write(file := tmp_path / "a.parquet", [record])
    assert words in refusal(store_of, file)


def test_a_list_of_one_axis_is_no_points(tmp_path):
    write(file := tmp_path / "a.parquet", [{"keypoints": [{"x": 5, "y": 6}, {"x": 9, "y": 8}]}])
    assert "holds one axis" in refusal(store_of, file, "--column", "keypoints.y=skip")


def test_a_list_of_a_later_shard_is_joined_once_that_shard_comes_first(tmp_path):
    files = packed.shards(tmp_path, 2, 2)
    (ages := tmp_path / "ages.csv").write_text("file,age\n00002.jpg,1.5\n00003.jpg,2.5\n")
    assert "in the first samples already" in refusal(store_of, files, "--list", ages)
    with store_of(max(tmp_path.rglob("*.tar")), "--list", files, "--list", ages) as store:
        assert store.blanks_in("values").tolist() == [False, False, True, True]
