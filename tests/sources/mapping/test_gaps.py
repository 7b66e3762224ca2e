"""A store knows its first skipped row, whatever the source and whichever step skips it."""

import json

import pytest

from loader_server import build_store
from loader_server.service.catalogue import Catalogue
from loader_server.store.folder import open_store
from tests.support import data, packed
from tests.support.sources import images, noise, spec_of, store_of, write

NAMES = [f"{row}.png" for row in range(8)]


def gap_of(source, *words):
    with store_of(source, *words) as store:
        return store.description.gap


@pytest.mark.parametrize(("damaged", "malformed"), [(0, 7), (7, 3)])
def test_a_list(tmp_path, damaged, malformed):
    images(tmp_path, " ".join(NAMES), 8, 8)
    rows = [json.dumps({"image": name, "label": 1}) for name in NAMES]
    assert gap_of(write(tmp_path, rows, "whole.jsonl")) is None
    rows[malformed] = rows[malformed][:-3]
    (tmp_path / NAMES[damaged]).write_text("no image")
    gap, first = gap_of(write(tmp_path, ["", *rows], "a.jsonl")), min(damaged, malformed)
    assert gap.number == first and f"a.jsonl:{first + 2}:" in gap.row


def test_a_list_with_a_row_for_each_box_counts_images(tmp_path):
    images(tmp_path, " ".join(NAMES), 8, 8)
    (tmp_path / NAMES[3]).unlink()
    rows = ["image,xmin,ymin,xmax,ymax", *(f"{name},1,1,5,5" for name in NAMES for _ in "ab")]
    assert gap_of(write(tmp_path, rows), "--per-image").number == 3


@pytest.mark.parametrize(("known", "first"), [("abc", 4), ("ac", 2)])
def test_class_folders(tmp_path, known, first):
    images(tmp_path / "set", "a/0.png a/1.png b/2.png b/3.png c/4.png c/5.png c/6.png", 8, 8)
    (tmp_path / "set/c/4.png").write_text("no image")
    gap = gap_of(tmp_path / "set", "--classes", write(tmp_path, known, "classes.txt"))
    assert gap.number == first and f"{first}.png" in gap.row


def test_a_row_without_a_place_stands_before_all(tmp_path):
    images(tmp_path, " ".join(NAMES[:-1]), 8, 8)
    listed = [{"id": at, "file_name": name} for at, name in enumerate(NAMES)]
    del listed[2]["file_name"]
    boxes = [{"image_id": 0, "bbox": [1, 1, 4, 4]}]
    file = write(tmp_path, [json.dumps({"images": listed, "annotations": boxes})], "a.json")
    assert gap_of(file).number <= 2


def test_shards(tmp_path):
    samples = packed.samples(12)
    samples[6]["jpg"] = samples[9]["jpg"] = b"no image"
    for at in range(3):
        packed.shard(tmp_path / f"{at}.tar", samples[4 * at : 4 * at + 4])
    with data.build(tmp_path / "*.tar") as store:
        assert store.description.gap.number == 6 and "1.tar:3:" in store.description.gap.row


def test_an_infinite_number_skips_its_row_and_decides_no_role(tmp_path):
    images(tmp_path, " ".join(NAMES[:3]), 8, 8)
    gap = gap_of(write(tmp_path, ["file,age", "0.png,2", "1.png,inf", "2.png,3"]))
    assert gap.number == 1 and "not finite" in gap.row


def test_samples_from_python(tmp_path):
    samples = [(b"no image" if at == 3 else noise(8, 8), "a") for at in range(6)]
    with open_store(build_store(samples, tmp_path / "store", classes=["a", "b"])) as store:
        assert store.description.gap.number == 3 and store.description.has_given_classes


def test_the_flag_ends_the_gap_and_encodes_nothing_again(tmp_path):
    samples = packed.samples(4)
    samples[1]["jpg"] = b"no image"
    listed = data.photos(tmp_path, 4)
    (tmp_path / "images/1.jpg").unlink()
    for source in (packed.shard(tmp_path / "0.tar", samples), listed):
        data.build(source).close()
        done, spec = [], spec_of(source, "--assume", "skipped=renumber")
        with data.build(spec, encoded=done, built=done) as store:
            assert set(done) <= {"1.jpg"} and Catalogue(store, None, []).facts.gap is None
