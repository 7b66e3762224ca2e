"""A blank cell leaves its sample out only for a dataset whose batches have that field."""

import json

import numpy as np
import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_server import build_store, op
from loader_server.fields.classes import BLANK_CLASS
from loader_server.sources.spec import ListSpec
from tests.support import data, servers
from tests.support.sources import images, labels_of, refusal, save, store_of, write

ADVICE = r"train.csv:4: .*fields= without .*--blank nan"
ONE = ["--workers", "1"]
NO_AGE, NO_HAT = {2, 6}, {4}


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A list of eight rows, of which the last three are for validation."""
    folder = tmp_path_factory.mktemp("blanks")
    images(folder, " ".join(f"{row}.png" for row in range(8)), 8, 8)
    lines = ["file,label,age,hat,split"]
    for row in range(8):
        age, hat = "" if row in NO_AGE else row + 0.5, "" if row in NO_HAT else row % 2
        lines.append(f"{row}.png,{row},{age},{hat},{'train' if row < 5 else 'val'}")
    return write(folder, lines)


@pytest.fixture(scope="module")
def address(listed):
    spec = ListSpec((str(listed),), columns=("age=values",))
    with (
        data.build(spec, listed.parent / "store") as store,
        servers.lasting("--store", store.folder, "--workers", 1) as server,
    ):
        yield server.address


def served(source, *chain, fields=("label", "values"), split="all", **options):
    with ZmqDataset(source, chain, fields=fields, split=split, **options) as ds:
        batches = [batch if fields else (batch["label"], batch["values"]) for batch in ds]
    assert not any(tensor.isnan().any() for batch in batches for tensor in batch)
    return [label for batch in batches for label in batch[0].tolist()]


@pytest.mark.filterwarnings("error::UserWarning")
def test_fields_without_blanks_get_every_sample(address):
    assert served(address, fields=["label"]) == list(range(8))
    assert served(address, fields=["label"], indices=[6, 2]) == [6, 2]
    assert served(address, indices=[7, 4]) == [7, 4]


@pytest.mark.parametrize(
    ("options", "kept", "count"),
    [
        ({}, [0, 1, 3, 4, 5, 7], "2 of 8"),
        ({"fields": None}, [0, 1, 3, 5, 7], "3 of 8"),
        ({"split": "val"}, [5, 7], "1 of 3"),
    ],
)
def test_samples_with_a_blank_are_left_out_with_one_warning(address, options, kept, count):
    with pytest.warns(UserWarning) as caught:
        assert served(address, **options) == kept
    (warning,) = [str(each.message) for each in caught if "blank" in str(each.message)]
    assert warning.startswith(count) and "--blank nan" in warning and "fields=" in warning


@pytest.mark.filterwarnings("ignore:.*left out for a blank")
def test_numbers_that_reach_a_blank_are_refused(address):
    with pytest.raises(LoaderError, match=r"sample 4 has a blank in attributes\. .*train.csv:6"):
        served(address, fields=None, indices=[4])
    with pytest.raises(LoaderError, match=f"sample 6 has a blank in values.*{ADVICE}"):
        served(address, indices=[0, 6])
    assert served(address, sampler=[1, 0]) == [1, 0]
    with pytest.raises(LoaderError, match=f"(?s)sampler gave 2.*{ADVICE}"):
        served(address, sampler=[0, 2])
    assert served(address, sampler=[0, 2], server_args=["--assume", "skipped=renumber"]) == [0, 3]


@pytest.mark.filterwarnings("ignore:.*left out for a blank")
def test_no_step_or_mosaic_brings_a_blank_in(listed, address):
    @op
    def doubled(sample, rng):
        return sample | {"twice": 2 * sample.get("values", 0.0)}

    assert len(served(listed, doubled, fields=["label", "twice"], server_args=ONE)) == 8
    assert len(served(listed, doubled, fields=["label", "twice", "values"], server_args=ONE)) == 6
    assert len(served(address, ops.Mosaic(8))) == 6


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_flag_keeps_the_blanks(listed):
    with ZmqDataset(listed, split="all", server_args=["--blank", "nan", *ONE]) as ds:
        assert next(iter(ds))["values"].isnan().nonzero()[:, 0].tolist() == sorted(NO_AGE)


def test_check_counts_each_fields_blanks_and_names_the_first(listed):
    report = servers.run("check", "--list", listed, "--workers", 1).stdout
    notes = [line for line in report.splitlines() if "leave such samples" in line]
    found = sorted(("train.csv:4" in note, note.split(": ")[-1]) for note in notes)
    assert found == [(False, "1 in all."), (True, "2 in all.")]


def test_a_split_that_the_source_lacks_is_named_beside_those_that_it_has(address):
    with pytest.raises(LoaderError, match='no split "test". It has: train, val'):
        served(address, split="test")


@pytest.mark.parametrize("classes", ["3 5", "ant bee"])
def test_a_blank_class_costs_no_sample_in_batches_without_classes(tmp_path, classes):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    low, high = classes.split()
    lines = ["file,label,split", "0.png,,test", f"1.png,{high},val", f"2.png,{low},val"]
    file = write(tmp_path, lines)
    wanted = [5, 3] if low.isdigit() else [1, 0]
    with ZmqDataset(file, fields=["index"], split="all", server_args=ONE) as ds:
        assert next(iter(ds))[0].tolist() == [0, 1, 2] and ds.labels().tolist() == [-1, *wanted]
        assert served(file, fields=["label"], split="val", server_args=ONE) == wanted
        with pytest.warns(UserWarning, match="1 of 3 .*train.csv:2"):
            assert served(file, fields=["label"], server_args=ONE) == wanted
        with pytest.raises(LoaderError, match="fields= without label"):
            served(file, fields=["label"], split="test", server_args=ONE)
    assert str(BLANK_CLASS) not in servers.run("check", "--list", file, *ONE).stdout


@pytest.mark.parametrize(
    ("key", "header", "cells", "flags"),
    [
        ("box", "xmin,ymin,xmax,ymax", "1,2,6,7", []),
        ("mask", "mask", "m.png", []),
        ("depth", "depth", "m.png", []),
        ("target_image", "target", "0.png", ["--encoding", "jpeg"]),
        ("uid", "uid", "7", ["--column", "uid=integer"]),
    ],
)
def test_a_blank_of_any_field_costs_only_the_batches_that_need_it(
    tmp_path, key, header, cells, flags
):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    save(tmp_path / "m.png", np.eye(8, dtype=np.uint8))
    rows = [f"0.png,0,{',' * cells.count(',')}", f"1.png,1,{cells}", f"2.png,2,{cells}"]
    file, words = write(tmp_path, [f"file,label,{header}", *rows]), [*flags, *ONE]
    with ZmqDataset(file, [ops.Resize(4)], fields=["label", "image"], server_args=words) as ds:
        assert next(iter(ds))[0].tolist() == [0, 1, 2] and not ds.info.skipped
        with pytest.warns(UserWarning, match=f"1 of 3 .* blank in {key}.*train.csv:2"):
            assert served(file, fields=["label", key], server_args=words) == [1, 2]
        if key == "box":
            with pytest.warns(UserWarning, match="1 of 3"):
                assert served(file, ops.CropToBox(4), fields=["label"], server_args=words) == [1, 2]
    with store_of(file, *flags) as store, pytest.raises(LoaderError, match="0.png has a blank"):
        data.render(store, [], [0])
    with store_of(file, *flags, "--blank", "skip") as store:
        assert len(store) == 2 and not store.description.blanks
    assert not servers.run(
        "preview", "--list", file, *words, "--out", tmp_path / "a.png"
    ).returncode


def _objects(**parts):
    whole = {"bbox": [[1, 2, 6, 7]], "category": [1]}
    rows = [{"file": f"{row}.png", "uid": 0.5, "objects": whole} for row in range(3)]
    return " / ".join(map(json.dumps, [rows[0] | {"objects": whole | parts}, *rows[1:]]))


def _listed(header, first, other):
    return f"file,{header} / 0.png{first} / 1.png,{other} / 2.png,{other}"


BOX, NOSE, XYXY = "xmin,ymin,xmax,ymax", "nose_x,nose_y", ["--assume", "box=xyxy"]
BARE = "file,age / 0.png,.5 / 1.png,.5 / 2.png,.5"


@pytest.mark.parametrize(
    ("key", "lists", "flags"),
    [
        ("box", [_listed(BOX, ",1,2,,7", "1,2,6,7")], []),
        ("box", [_listed(BOX, ",-1,-1,-1,-1", "1,2,6,7")], []),
        ("box", [_listed(BOX, "", "1,2,6,7")], []),
        ("boxes", [_listed(BOX, "", "1,2,6,7")], ["--per-image"]),
        ("box_labels", [_objects(category=None)], XYXY),
        ("landmarks", [_listed(NOSE, ",3,", "3,4")], []),
        ("landmarks", [_listed(f"{NOSE},nose_v", ",3,4,", "3,4,2")], []),
        ("visible", [_listed("keypoints", ",", '"[3, 4, 5, 6]"')], []),
        ("landmarks", ["0.png / 1.png 3 4 5 6 7 3 / 2.png 3 4 5 6 7 3"], ["--format", "points"]),
        ("label", ["0.png / 1.png 4 / 2.png 5"], []),
        ("label", [BARE, "file,label / 2.png,a / 1.png,b"], []),
        ("labelled", [BARE, f"file,{NOSE} / 2.png,3,4 / 1.png,,"], []),
        ("caption", [BARE, "file,caption / 2.png,A boat / 1.png,"], []),
        ("caption", [BARE, '{"file": "2.png", "caption": "A boat"} / {"file": "1.png"}'], []),
        ("boxes", [BARE, f"file,{BOX} / 2.png,1,2,6,7 / 1.png,,,,"], ["--per-image"]),
    ],
)
def test_whatever_is_missing_is_a_blank_in_its_own_field(tmp_path, key, lists, flags):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    file, *others = (write(tmp_path, x.split(" / "), f"{n}.list") for n, x in enumerate(lists))
    words = [*flags, *(f"--list={other}" for other in others)]
    options = {"server_args": [*words, *ONE]}
    with ZmqDataset(file, [ops.Resize(4)], fields=["index", "image"], **options) as ds:
        assert next(iter(ds))[0].tolist() == [0, 1, 2] and not ds.info.skipped
        with pytest.warns(UserWarning, match="1 of 3 .*0.list.*0.png") as caught:
            with_key = ZmqDataset(file, fields=["index", key], **options)
        with with_key:
            assert next(iter(with_key))[0].tolist() == [1, 2]
        assert all(str(other) in str(caught[0].message) for other in others)
    with store_of(file, *words, "--blank", "skip") as store:
        assert len(store) == 2 and not store.description.blanks
    assert not servers.run("check", "--list", file, *words, *ONE).returncode


def test_points_that_are_none_or_have_no_file_are_blank(tmp_path):
    images(tmp_path, "set/0.png set/1.png set/2.png", 8, 8)
    for number in 1, 2:
        write(tmp_path, ["3 4", "5 6"], f"set/{number}.txt")
    points = [None, np.full((2, 2), np.nan), np.full((2, 2), 3.0)]
    samples = [{"image": tmp_path / "set/0.png", "landmarks": each} for each in points]
    build_store(samples, tmp_path / "store", workers=1)
    for source in tmp_path / "set", tmp_path / "store":
        with pytest.warns(UserWarning, match="1 of 3 .*no points"):
            ds = ZmqDataset(source, server_args=ONE)
        with ds:
            assert next(iter(ds))["index"].tolist() == [1, 2]


def test_empty_cells_do_not_make_a_text_look_like_a_class(tmp_path):
    file = write(tmp_path, ["file,age,caption", "0.png,.5,A boat", "1.png,.5,A van", "2.png,.5,"])
    assert labels_of(file).samples.texts["caption"].tolist() == ["A boat", "A van", ""]


@pytest.mark.parametrize(("header", "cell"), [([], " 7"), (["file,label"], ",7")])
def test_most_rows_may_end_with_their_path(tmp_path, header, cell):
    rows = [f"{row}.png{cell * (row > 998)}" for row in range(1001)]
    samples = labels_of(write(tmp_path, header + rows)).samples
    assert samples.columns["label"].tolist() == [BLANK_CLASS] * 999 + [7, 7] and not samples.faults


def test_stray_names_with_two_endings_make_no_list_of_pairs(tmp_path):
    rows = [f"{row}.png{' (1).PNG' * (row > 998)}" for row in range(1001)]
    assert not labels_of(write(tmp_path, rows)).samples.blanks


@pytest.mark.parametrize(
    ("key", "labelled"),
    [("label", "train/cat/0.png train/dog/1.png"), ("mask", "train/0.png train/1.png")],
)
def test_a_large_split_without_labels_is_served_without_them(tmp_path, key, labelled):
    images(tmp_path, f"{labelled} test/2.png test/3.png test/4.png", 8, 8)
    for number in range(2) if key == "mask" else ():
        save(tmp_path / f"train/{number}_mask.png", np.eye(8, dtype=np.uint8))
    with ZmqDataset(tmp_path, fields=["image"], split="test", server_args=ONE) as ds:
        assert ds.num_samples == 3
        with pytest.warns(UserWarning, match=f"3 of 5 .* {key}"):
            ZmqDataset(tmp_path, server_args=ONE).close()


def test_a_crop_to_the_points_takes_a_box_only_where_there_is_one(tmp_path):
    images(tmp_path, "0.png", 16, 16)
    rows = ["0.png,3,4,9,9,,,,", "0.png,,,,,2,2,6,6", "0.png,,,,,,,,", "0.png,,,,,0,0,16,16"]
    header = f"file,{NOSE},chin_x,chin_y,{BOX}"
    found = []
    for name, first, third in ("a.csv", *rows[::2]), ("b.csv", "0.png,3,4,9,9,1,1,5,5", rows[3]):
        file = write(tmp_path, [header, first, rows[1], third], name)
        with ZmqDataset(file, [ops.CropToLandmarks(8)], fields=["image"], server_args=ONE) as ds:
            found.append(next(iter(ds))[0].tolist())
    assert len(found[0]) == 3 and found[0][:2] == found[1][:2] and found[0][1] != found[0][2]


def test_one_null_among_the_lists_of_single_points_is_an_unlabelled_point(tmp_path):
    rows = [{"file": f"{n}.png", "nose": [3, 4], "chin": [5, 6] if n else None} for n in range(2)]
    flags = "--column", "nose=landmarks", "--column", "chin=landmarks"
    samples = labels_of(write(tmp_path, map(json.dumps, rows)), *flags).samples
    assert samples.columns["labelled"].tolist() == [[True, False], [True, True]]
    assert not samples.blanks


def test_a_row_that_lacks_only_some_cells_is_bad(tmp_path):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    with store_of(write(tmp_path, _listed("age,size", ",.5", ".5,.7").split(" / "))) as store:
        assert len(store) == 2 and "2 cells" in str(*store.problems())


def test_na_is_a_blank_among_tags_and_masks_and_half_a_box_settles_no_form(tmp_path):
    images(tmp_path, "0.png 1.png 2.png 3.png", 8, 8)
    save(tmp_path / "m.png", np.eye(8, dtype=np.uint8))
    rows = ["0.png,NA,m.png,1,2,6,7", "1.png,a|b,NA,1,2,6,7", "2.png,,m.png,1,2,6,7"]
    file = write(tmp_path, ["file,t,mask,xmin,ymin,xmax,ymax", *rows, "3.png,a,m.png,1,2,,7"])
    with store_of(file, "--column", "t=tags") as store:
        assert store.schema.get("attributes").names == ("a", "b")
        assert store.blanks_in("attributes").tolist() == [True, False, False, False]
        assert store.blanks_in("mask").tolist() == [False, True, False, False]
        assert store.blanks_in("box").tolist() == [False, False, False, True]


def test_an_empty_cell_beside_empty_lists_is_a_blank(tmp_path):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    file = write(tmp_path, ["file,labels", "0.png,['a']", "1.png,[]", "2.png,"])
    with store_of(file) as store:
        assert store.blanks_in("attributes").tolist() == [False, False, True]


def test_an_image_without_its_mask_has_a_blank(tmp_path):
    images(
        tmp_path, " ".join(f"train/images/{n}.png" for n in range(4)) + " test/images/9.png", 8, 8
    )
    for number in range(3):
        save(tmp_path / f"train/masks/{number}.png", np.eye(8, dtype=np.uint8))
    with store_of(tmp_path) as store:
        assert store.blanks_in("mask").tolist() == [True, False, False, False, True]


def test_the_rows_of_one_image_must_agree_on_its_split(tmp_path):
    images(tmp_path, "0.png", 8, 8)
    rows = ["file,label,xmin,ymin,xmax,ymax,split", "0.png,a,1,1,5,5,val", "0.png,a,2,2,6,6,"]
    assert "train.csv:3: the column split differs" in refusal(
        store_of, write(tmp_path, rows), "--per-image"
    )


def test_a_blank_split_is_none_and_na_among_numbers_is_no_class(tmp_path):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    file = write(tmp_path, ["file,label,split", "0.png,4,", "1.png,NA,val", "2.png,5,val"])
    with store_of(file) as store:
        assert store.splits().tolist() == [-1, 1, 1]
        assert store.column("label").tolist() == [4, BLANK_CLASS, 5]


def test_strict_refuses_a_blank_even_in_a_finished_store(listed):
    data.build(listed).close()
    with pytest.raises(LoaderError, match="Without --strict"):
        data.build(listed, strict=True)
    assert servers.run("check", "--list", listed, "--strict", *ONE).returncode == 2
