"""A blank cell leaves its sample out only for a dataset whose batches have that field."""

import numpy as np
import pytest

from loader_client import LoaderError, ZmqDataset, ops
from loader_server import op
from loader_server.fields.classes import BLANK_CLASS
from loader_server.sources.spec import ListSpec
from tests.support import data, servers
from tests.support.sources import images, refusal, save, store_of, write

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


def test_check_names_the_first_blank_of_each_field(listed):
    report = servers.run("check", "--list", listed, "--workers", 1).stdout
    notes = [line for line in report.splitlines() if "leave such samples" in line]
    assert sorted("train.csv:4" in note for note in notes) == [False, True]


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


def test_na_is_a_blank_among_tags_and_masks_and_half_a_box_settles_no_form(tmp_path):
    images(tmp_path, "0.png 1.png 2.png 3.png", 8, 8)
    save(tmp_path / "m.png", np.eye(8, dtype=np.uint8))
    rows = ["0.png,NA,m.png,1,2,6,7", "1.png,a|b,NA,1,2,6,7", "2.png,,m.png,1,2,6,7"]
    file = write(tmp_path, ["file,t,mask,xmin,ymin,xmax,ymax", *rows, "3.png,a,m.png,1,2,,7"])
    with store_of(file, "--column", "t=tags") as store:
        assert store.schema.get("attributes").names == ("a", "b")
        assert store.blanks_in("attributes").tolist() == [True, False, False]
        assert store.blanks_in("mask").tolist() == [False, True, False]
        assert "train.csv:5" in str(*store.problems())


def test_an_empty_cell_beside_empty_lists_is_a_blank(tmp_path):
    images(tmp_path, "0.png 1.png 2.png", 8, 8)
    file = write(tmp_path, ["file,labels", "0.png,['a']", "1.png,[]", "2.png,"])
    with store_of(file) as store:
        assert store.blanks_in("attributes").tolist() == [False, False, True]


def test_a_split_without_masks_has_blanks_and_a_lone_missing_mask_is_named(tmp_path):
    images(
        tmp_path, " ".join(f"train/images/{n}.png" for n in range(4)) + " test/images/9.png", 8, 8
    )
    for number in range(3):
        save(tmp_path / f"train/masks/{number}.png", np.eye(8, dtype=np.uint8))
    with store_of(tmp_path) as store:
        assert store.blanks_in("mask").tolist() == [True, False, False, False]
        assert "train/images/3.png: no file" in str(*store.problems())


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
