"""What the members and columns of shards become, and what a later shard may not change."""

import re
import shlex

import numpy as np
import pytest

from loader_client import LoaderError
from tests.support import data, packed
from tests.support.sources import advice, refusal, store_of


def shards(folder, *extras):
    """A shard of three photos for each function, which gives a sample's further members."""
    for number, extra in enumerate(extras):
        rows = packed.samples(3, 3 * number)
        own = [row | extra(3 * number + at) for at, row in enumerate(rows)]
        packed.shard(
            folder / f"{number}.tar", [{k: v for k, v in x.items() if v is not None} for x in own]
        )
    return folder / "*.tar"


def mask(value):
    plane = np.zeros((8, 8), np.uint8)
    plane[2:5] = value
    return packed.encoded(plane, "PNG")


SQUARE = {"jpg": packed.encoded(data.picture(0, 8, 8))}


@pytest.mark.parametrize("member", ["png", "mask.png", "seg.png"])
def test_a_second_image_is_a_mask(tmp_path, member):
    ones, white = (lambda at, x=x: SQUARE | {member: mask(x)} for x in (1, 255))
    with store_of(shards(tmp_path, ones, white), "--mask-values", "binary") as store:
        assert data.render(store, [])["mask"].max(axis=(1, 2)).tolist() == [1] * 6


def test_points_and_a_box_in_json_move_with_the_image(tmp_path):
    def extra(at):
        return SQUARE | {"json": {"x0": 1.0, "y0": 2.0 + at, "bbox_xyxy": [1, 1, 3, 4]}}

    with store_of(shards(tmp_path, extra, extra)) as store:
        found = data.render(store, [data.ops.RandomHorizontalFlip(1)])
    assert found["landmarks"][:, 0].tolist() == [[6, 2 + at] for at in range(6)]
    assert found["box"].tolist() == [[5, 1, 7, 4]] * 6


def test_hugging_face_s_class_names_splits_and_unlabelled_tests(tmp_path):
    for split, labels in (("train", [4, 0]), ("validation", [1, 1]), ("test", [-1, -1])):
        rows = packed.dataset(2, label=labels, text=["007", None])
        packed.parquet(tmp_path / f"data/{split}-00000-of-00001.parquet", rows)
    with store_of(tmp_path / "data/*.parquet") as store:
        assert list(store.schema.get("label").names) == packed.CLASSES
        assert store.splits().tolist() == [2, 2, 0, 0, 1, 1]
        found = data.render(store, data.PHOTO_OPS)
    assert found["label"].tolist() == [-1, -1, 4, 0, 1, 1] and found["text"] == ["007", ""] * 3
    with store_of(tmp_path / "data/test-*", "--like", tmp_path / "data/train-*") as store:
        assert store.column("label").tolist() == [-1, -1]


def tagged(file, labels, names=("sea", "sky", "oak, elm", "car")):
    import datasets

    rows = packed.dataset(len(labels), labels=labels, wet=[at % 2 for at in range(len(labels))])
    rows = rows.remove_columns("label")
    kind = datasets.Sequence(datasets.ClassLabel(names=list(names)))
    return packed.parquet(file, rows.cast_column("labels", kind))


def test_a_list_of_classes_has_a_flag_for_each_name_whichever_occur(tmp_path):
    tagged(tmp_path / "train-0.parquet", [[0], [0, 1], []])
    tagged(tmp_path / "train-1.parquet", [[0, 1], None, [2]], ("car", "oak, elm", "sky", "sea"))
    val = tagged(tmp_path / "val.parquet", [[2], [-1]])
    with store_of(tmp_path / "train-*") as store:
        assert store.schema.get("attributes").names == ("wet", "sea", "sky", "oak, elm", "car")
        flags = [np.flatnonzero(row[1:] == 1).tolist() for row in store.column("attributes")]
        assert flags == [[0], [0, 1], [], [2, 3], [], [1]]
        assert store.blanks_in("attributes").nonzero()[0].tolist() == [4]
        assert "train-1.parquet:2" in store.description.blanks["attributes"]
    for words in ([], ["--like", tmp_path / "train-*"], ["--column", "labels=tags"]):
        with store_of(val, *words) as store:
            assert store.column("attributes").tolist() == [[0, 0, 0, 1, 0], [1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("image", "target"), [("lr", "hr"), ("noisy", "clean"), ("source", "edited"), ("rain", "clean")]
)
def test_a_pair_s_names_tell_which_is_the_image(tmp_path, image, target):
    pair = {
        f"{name}.png": packed.encoded(data.picture(len(name), 8, 8), "PNG")
        for name in (image, target)
    }
    with store_of(shards(tmp_path, lambda at: pair | {"jpg": None, "cls": None})) as store:
        assert store.name_of(0) == f"00000.{image}.png"


def test_a_pair_whose_names_leave_it_open_is_refused(tmp_path):
    pair = {"day.jpg": SQUARE["jpg"], "night.jpg": SQUARE["jpg"], "jpg": None, "cls": None}
    confirming, *_ = advice(refusal(store_of, source := shards(tmp_path, lambda at: pair)))
    for words, first in ((confirming, "day"), (["--column", "day=target_image"], "night")):
        with store_of(source, *words) as store:
            assert store.name_of(0) == f"00000.{first}.jpg"


def test_pandas_index_becomes_no_label(tmp_path):
    rows = packed.dataset(2, __index_level_0__=[7, 9])
    with store_of(packed.parquet(tmp_path / "a.parquet", rows)) as store:
        assert store.schema.names == ["image", "label"]


def test_classes_that_are_called_by_other_digits_keep_their_numbers(tmp_path):
    import datasets

    rows = packed.dataset(2, label=[1, 2]).cast_column("label", datasets.Value("int64"))
    rows = rows.cast_column("label", datasets.ClassLabel(names=["1", "2", "3"]))
    with store_of(packed.parquet(tmp_path / "a.parquet", rows)) as store:
        assert store.column("label").tolist() == [1, 2]


def test_like_knows_the_classes_of_all_shards(tmp_path):
    train = shards(tmp_path / "a", *(lambda at, x=x: {"cls": x} for x in (b"dog", b"ant", b"cat")))
    with store_of(shards(tmp_path / "b", lambda at: {"cls": b"cat"}), "--like", train) as store:
        assert store.column("label").tolist() == [1] * 3
    names = data.listing(tmp_path, ["dog", "cat", "ant"], "names.txt")
    with store_of(train, "--classes", names) as store:
        assert store.column("label").tolist() == [0] * 3 + [2] * 3 + [1] * 3


def test_large_ids_stay_exact_in_shards_where_they_are_small(tmp_path):
    source = shards(
        tmp_path, lambda at: {"json": {"n": 2**40 + at}}, lambda at: {"json": {"n": at}}
    )
    with store_of(source) as store:
        assert store.column("n").tolist() == [2**40, 2**40 + 1, 2**40 + 2, 3, 4, 5]


def test_a_pickle_is_never_loaded_and_is_refused_until_it_is_skipped(tmp_path):
    source = shards(tmp_path, lambda at: {"pyd": b"not even a pickle"})
    assert ["--column", "pyd=skip"] in advice(refusal(store_of, source))
    with store_of(source, "--column", "pyd=skip") as store:
        assert len(store) == 3
    assert "cannot be read as text" in refusal(store_of, source, "--column", "pyd=text")


def plain(at):
    return {}


@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        (plain, lambda at: {"txt": "new"}, "txt has cells"),
        (
            lambda at: {"json": {"a": at % 2}},
            lambda at: {"json": {"a": 7}},
            "a holds other numbers",
        ),
        (lambda at: {"json": {"a": 5}}, lambda at: {"json": {"a": 2**40 + 1}}, "float32"),
        (
            lambda at: {"cls": None, "json": {"labels": ["a", "b"]}},
            lambda at: {"cls": None, "json": {"labels": ["c"]}},
            "has the tag c",
        ),
    ],
)
def test_a_later_shard_that_disagrees_names_a_flag_that_works(tmp_path, first, later, cause):
    source = shards(tmp_path, first, later)
    with pytest.raises(LoaderError, match=rf"1\.tar:1: .*{cause}") as raised:
        store_of(source)
    with store_of(
        source, *shlex.split(re.search(r"--column \w+=\w+", str(raised.value))[0])
    ) as store:
        assert len(store) == 6


def test_a_text_that_only_later_shards_have_can_be_asked_for(tmp_path):
    source = shards(tmp_path, plain, lambda at: {"txt": "new"})
    with store_of(source, "--column", "txt=text") as store:
        assert data.render(store, data.PHOTO_OPS)["txt"] == [""] * 3 + ["new"] * 3


def test_other_classes_in_a_later_shard_are_refused(tmp_path):
    import datasets

    with pytest.raises(LoaderError, match=r"1\.tar:1: .*'cat'.*--classes"):
        store_of(shards(tmp_path, plain, lambda at: {"cls": b"cat"}))
    packed.parquet(tmp_path / "0.parquet", rows := packed.dataset(5))
    other = rows.cast_column("label", datasets.Value("int64"))
    other = other.cast_column("label", datasets.ClassLabel(names=packed.CLASSES[::-1]))
    packed.parquet(tmp_path / "1.parquet", other)
    with pytest.raises(LoaderError, match=r"1\.parquet:1: .*other names.*--classes"):
        store_of(tmp_path / "*.parquet")
    names = data.listing(tmp_path, packed.CLASSES, "names.txt")
    with store_of(tmp_path / "*.parquet", "--classes", names) as store:
        assert store.column("label").tolist() == [0, 1, 2, 3, 4, 4, 3, 2, 1, 0]


def test_the_total_size_chooses_the_encoding(tmp_path, monkeypatch):
    from loader_server.store import survey

    monkeypatch.setattr(survey, "RAW_BUDGET", 100_000)
    packed.shards(tmp_path, 6, 4)
    with store_of(tmp_path / "part-00[01].tar") as few, store_of(tmp_path / "*.tar") as many:
        assert [x.description.settings.encoding for x in (few, many)] == ["raw", "blocks"]
