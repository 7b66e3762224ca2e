"""The file beside each image gives points, a caption or a record, or is refused."""

import json
import random

import numpy as np
import pytest

from tests.sources.reading.test_folder_layouts import cells, lay_out, read, waived
from tests.support import packed, sources
from tests.support.sources import advice, lists, refusal, source_of

RECORD = json.dumps({"key": "0", "url": "http://example.org/0.jpg", "status": "success"})


def saved(rows, between=" ", end="\n", cell=str):
    return "".join(between.join(map(cell, row)) + end for row in rows)


WAYS = {
    "plain": lambda rows: saved(rows).encode(),
    "UTF-16": lambda rows: saved(rows, "\t", "\r\n").encode("utf-16"),
    "commas": lambda rows: saved(rows, ", ", ",,\r").encode("utf-8-sig"),
    "decimal commas": lambda rows: saved(rows, ";").replace(".", ",").encode(),
    "exponents": lambda rows: saved(rows, cell="{:.8e}".format).encode(),
    "quotes": lambda rows: saved(rows, ",", cell='"{}"'.format).encode(),
    "a title": lambda rows: f"# by hand\nx y\n\n{saved(rows)}# end".encode(),
    "one line": lambda rows: saved(rows, end=" ").encode(),
    "a count": lambda rows: f"{len(rows)}\n{saved(rows)}".encode(),
    "iBUG": lambda rows: f"version: 1\nn_points: {len(rows)}\n{{\n{saved(rows + 1)}}}".encode(),
}


@pytest.mark.parametrize("way", WAYS)
def test_random_points_read_back_from_a_folder_and_from_a_list(tmp_path, way):
    points = np.random.default_rng(0).uniform(3, 70, (3, 7, 2)).round(2)
    sources.images(tmp_path / "set", "0.png 1.png 2.png")
    for number, rows in enumerate(points):
        (tmp_path / f"set/{number}.txt").write_bytes(WAYS[way](rows))
    listed = sources.write(tmp_path, [f"set/{number}.png" for number in range(3)], "all.txt")
    for source in tmp_path / "set", listed:
        np.testing.assert_allclose(lists(source_of(source).samples)["landmarks"], points)


def test_ibugs_files_give_the_points_that_count_from_zero(shared):
    samples = source_of(shared / "faces_pts").samples
    files = [
        shared / "faces/images" / name.replace("png", "txt") for name in samples.paths["image"]
    ]
    np.testing.assert_allclose(lists(samples)["landmarks"], list(map(np.loadtxt, files)), atol=0.01)


def test_any_bytes_in_a_file_of_points_skip_only_its_sample(tmp_path):
    rng, good = random.Random(0), WAYS["iBUG"](np.arange(10.0).reshape(5, 2) + 5)
    lay_out(tmp_path, "a.png b.png c.png", dict.fromkeys(["b.pts", "c.pts"], good.decode()))
    outcomes = set()
    for _ in range(60):
        start = rng.randrange(len(good))
        (tmp_path / "a.pts").write_bytes(good[:start] + rng.randbytes(2) + good[start + 2 :])
        rows = read(tmp_path)
        outcomes.add(tuple(rows.faults))
        assert cells(rows, "landmarks")[1] == list(range(5, 15))
    assert outcomes == {(), (0,)}


def test_captions_are_those_of_the_same_files_in_a_tar(tmp_path):
    folder = lay_out(tmp_path / "set", contents={"a.txt": "\ufeffTwo\r\nlines ", "b.txt": "é 1\n"})
    sources.images(folder, "a.png b.png")
    tar = tmp_path / "set.tar"
    packed.archive(tar, {file.name: file.read_bytes() for file in sorted(folder.iterdir())})
    ours, theirs = (lists(source_of(source).samples) for source in (folder, tar))
    assert ours == theirs == {"txt": ["Two\r\nlines ", "é 1\n"]}


def test_a_bare_list_refuses_other_labels_of_its_images_alone(tmp_path):
    sources.images(tmp_path, "images/a.png images/b.png")
    listed = sources.write(tmp_path, ["images/a.png"], "all.txt")
    lay_out(tmp_path, "images/b.json notes.csv")
    assert len(source_of(listed).samples) == 1
    lay_out(tmp_path, contents={"labels/a.json": '{"shapes": []}'})
    message = refusal(source_of, listed)
    assert "labels/a.json is LabelMe" in message
    assert len(source_of(listed, *advice(message)[0]).samples) == 1


def test_captions_are_kept_as_written_in_class_folders_too(tmp_path):
    texts = {"cat/a.txt": "A cat, 2 years old\n", "dog/b.txt": "12345"}
    rows = read(lay_out(tmp_path, "cat/a.png dog/b.png dog/c.png", texts))
    assert (cells(rows, "txt"), cells(rows, "label")[0]) == ([*texts.values(), None], "cat")
    assert not cells(read(tmp_path, "folder"), "txt")


def test_img2datasets_folders_are_no_classes(tmp_path):
    contents = {f"0000{x}/{x}.{y}": z for x in "01" for y, z in (("txt", "A"), ("json", RECORD))}
    lay_out(tmp_path, "00000/0.jpg 00001/1.jpg 00000.parquet 00001_stats.json", contents)
    rows = read(tmp_path)
    assert rows.table.column_names == ["image", "txt", "key", "url", "status"]
    assert cells(rows, "status") == ["success"] * 2


def test_points_beside_the_images(tmp_path):
    contents = {
        "a.pts": "version: 1\nn_points: 2\n{\n5 6\n-1 -1\n}",
        "b.TXT": "2\n5 6 2\n7 8 0",
        "c.txt": "5 6\n7 eight",
        "d.pts": "n_points: 3\n5 6\n7 8",
        "f.pts": "\n",
    }
    rows = read(lay_out(tmp_path, "a.png b.png c.png d.png e.png f.png", contents))
    wanted = [[4, 5, np.nan, np.nan], [5, 6, np.nan, np.nan]]
    np.testing.assert_array_equal(cells(rows, "landmarks")[:2], wanted)
    assert "c.txt:2:" in rows.faults[2][1] and "its 3 points" in rows.faults[3][1]
    assert (rows.format, cells(rows, "landmarks")[4:], len(rows.faults)) == (
        "sibling",
        [None] * 2,
        2,
    )


def test_a_file_with_another_count_of_points_skips_its_sample(tmp_path):
    texts = {"a.txt": "3 4\n5 6\n", "b.txt": "3 4\n", "c.txt": "3 4\n5 6\n"}
    samples = sources.labels_of(lay_out(tmp_path, "a.png b.png c.png", texts)).samples
    assert "b.png: it has 1 points, and the other samples have 2" in str(*samples.skipped())


def test_points_with_visibilities_are_counted_as_triples(tmp_path):
    cells = ([5, 6, 2] * count for count in (17, 16, 17))
    lines = [f'{{"file": "{row}.png", "keypoints": {x}}}' for row, x in enumerate(cells)]
    samples = sources.labels_of(sources.write(tmp_path, lines, "a.jsonl")).samples
    assert "1.png: it has 16 points, and the other samples have 17" in str(*samples.skipped())


def test_four_numbers_in_a_row_may_be_a_box(tmp_path):
    sources.images(tmp_path, "a.png")
    sources.write(tmp_path, ["2 3 20 19"], "a.txt")
    (flags,) = advice(refusal(source_of, tmp_path))
    assert lists(source_of(tmp_path, *flags).samples) == {"landmarks": [[[2, 3], [20, 19]]]}


@pytest.mark.parametrize("caption", ["Gate 5 2019 10 12", "7 11"])
def test_one_caption_with_numbers_is_a_caption(tmp_path, caption):
    texts = {"a.txt": "A plane", "b.txt": caption, "c.txt": "A boat"}
    assert cells(read(lay_out(tmp_path, "a.png b.png c.png", texts)), "txt") == [*texts.values()]


def test_points_that_no_image_has_are_refused(tmp_path):
    assert "no .txt or .pts" in refusal(source_of, lay_out(tmp_path, "a.png"), "--format=sibling")


def test_label_files_for_few_images_need_a_flag(tmp_path):
    rows = waived(lay_out(tmp_path, "a.png b.png", {"b.txt": "1 2"}), "1 of 2 images have no")
    assert (cells(rows, "landmarks"), list(rows.faults)) == ([None, [1, 2]], [])


@pytest.mark.parametrize(
    ("label", "content", "words"),
    [
        ("{}.json", '{"shapes": []}', "LabelMe"),
        ("{}.txt", "Car 0.00 0 -1.5 10 20 50 60 1.6 1.6 3.6 -0.6 1.7 46.7 -1.59", "KITTI"),
        ("{}.txt", "377,117,463,117,465,130,378,130,Theatre", "ICDAR"),
        ("{}.txt", "2,2,10,9,1,4,1,1", "VisDrone"),
        ("{}.txt", "(2,2),(20,19),1", "may hold labels"),
        ("{}.txt", "Object 1: (16, 18) - (30, 43)", "may hold labels"),
        ("{}.txt", '[{"label": "cat", "bbox": [2, 2, 9, 9]}]', "may hold labels"),
        ("{}.txt", "0 .5 .5 .2 .2 .4 .4 2", "may hold labels"),
        ("{}.xml", "<annotation><object/></annotation>", "may hold labels"),
    ],
)
def test_other_labels_beside_the_images_are_refused(tmp_path, label, content, words):
    contents = {label.format(stem): content for stem in ("cat/a", "dog/b")}
    rows = waived(lay_out(tmp_path, "cat/a.png dog/b.png", contents), words)
    assert rows.table.column_names == ["image", "label"]
