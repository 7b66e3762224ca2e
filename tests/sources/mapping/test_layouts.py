"""A list without a header gives its layout's labels, or a refusal whose advice works."""

import json
import re

import numpy as np
import pytest

from loader_server.sources.reading.rows import SECOND
from tests.support import data, sources
from tests.support.sources import labels_of, write

FORMAT_BY_PREFIX = {
    "celeba_list_eval_partition.txt|celeba_identity|caffe": "class",
    "celeba": "celeba",
    "wflw|300w": "wflw",
    "pfld": "pfld",
    "mtfl": "mtfl",
    "sun": "cuhk",
    "retinaface": "retinaface",
    "pytorch|hrnet": "csv",
    "voc": "pairs",
}


def test_published_lists_give_their_expected_values(shared):
    expected = json.loads((shared / "lists/expected.json").read_text())
    for name in (name for name in expected if not name.endswith(".pts")):
        source, first = labels_of(shared / "lists" / name), expected[name]["first"]
        samples, row = source.samples, sources.first(source.samples)
        kind = next(kind for start, kind in FORMAT_BY_PREFIX.items() if re.match(start, name))
        assert (len(samples), samples.names[0]) == (expected[name]["samples"], first["path"])
        assert not samples.faults and source.column_map.format in (kind, "csv"), name
        if "landmarks" in first:
            points = np.add(row["landmarks"], kind == "mtfl")
            assert len(points) == first["points"]
            assert np.allclose(points[:3], first["landmarks"], atol=1e-3), name
        if "attributes" in first:
            assert row["attributes"] == np.maximum(first["attributes"], 0).tolist(), name
        label = row.get("label", row.get("split"))
        found = {"box": row.get("box"), "euler_angles": row.get("values"), "label": label}
        assert all(np.allclose(found[key], first[key], atol=1e-3) for key in found.keys() & first)
        assert first.get("mask") == samples.paths.get(SECOND, [None])[0]


def test_celebas_files_join_on_the_name(shared):
    names = ["list_attr.csv", "list_bbox.txt", "list_eval_partition.txt", "identity.txt"]
    others = [word for name in names for word in ("--list", shared / f"lists/celeba_{name}")]
    samples = labels_of(shared / "lists/celeba_list_landmarks_align.txt", *others).samples
    assert set(sources.first(samples)) == {"landmarks", "attributes", "box", "label", "split"}
    assert len(samples) == 8 and samples.columns["label"][0] == 2880


@pytest.mark.parametrize("name", ["points", "wflw", "pfld", "mtfl", "cuhk"])
def test_random_faces_come_back_in_each_layout(tmp_path, name):
    rng = np.random.default_rng(0)
    shape = rng.uniform(-1, 1, (98, 2)) if name in ("wflw", "pfld") else data.FACE
    faces = (shape * 20 + rng.uniform(50, 90, (9, 1, 2)) + rng.normal(0, 1, shape.shape)).round(2)
    lines = []
    for row, face in enumerate(faces):
        (left, top), (right, bottom) = face.min(axis=0) - 9, face.max(axis=0) + 9
        path, flags, flat = f"{row}.jpg", rng.integers(0, 2, 6), face.ravel()
        cells = {
            "points": [path, *flat],
            "wflw": [*flat, left, top, right, bottom, *flags, path],
            "pfld": [path, *flat / 200, *flags, 1.5, 2, -3],
            "mtfl": [path, *face.T.ravel() + 1, *flags[:4] + 1],
            "cuhk": [path, left, right, top, bottom, *flat],
        }
        lines.append(" ".join(map(str, cells[name])))
    source = labels_of(write(tmp_path, lines))
    found = source.samples.columns["landmarks"] * (200 if name == "pfld" else 1)
    assert source.column_map.format == name and np.allclose(found, faces, atol=1e-3)


def test_pflds_fractions_become_pixels(tmp_path):
    data.save(tmp_path / "imgs/a.png", data.picture(0, 200, 100))
    row = "/home/someone/data/imgs/a.png " + "0.25 0.5 " * 98 + "0 1 0 0 0 0 1.5 2 -3"
    batch = data.render(data.build(data.listing(tmp_path, [row])), [])
    assert batch["landmarks"][0, 0].tolist() == [50, 50]
    assert batch["values"].tolist() == [[1.5, 2, -3]]


@pytest.mark.parametrize(
    ("lines", "flags", "expected"),
    [
        (["a.jpg 2.5"], [], {"values": [2.5]}),
        (["a.jpg -1 1", "b.jpg 1 1"], [], {"attributes": [0, 1]}),
        (["a.jpg val", "b.jpg train"], [], {"split": 1}),
        (["7 a.jpg 3", "8 b.jpg 3"], [], {"label": 3}),
        (["7 a.jpg", "2 b.jpg"], [], {"label": 7}),
        (["a.jpg,cat,val", "b.jpg,ant,train"], [], {"label": 1, "split": 1}),
        (["a.jpg cat 3"], ["--format", "images"], {}),
        (["a.jpg Boeing 747", "b.jpg Airbus 320"], ["--format", "class"], {"label": 1}),
    ],
)
def test_few_cells_go_by_what_they_hold(tmp_path, lines, flags, expected):
    assert sources.first(labels_of(write(tmp_path, lines), *flags).samples) == expected


@pytest.mark.parametrize(
    ("numbers", "words"),
    [
        ("10 20 30 40", "could be several things"),
        ("80 120 100 84 116 78 78 102 122 122", "--format mtfl"),
        ("20 18 60 50 30 30 70 31 50 50 35 70 66 71", "a box beside points"),
        ("5 6 90 91 30 31 70 32", "a box beside points"),
        ("1 30 31 70 32 50", "a class, flags"),
        ("5 6 2 20 6 2 8 15 2 17 15 1", "--assume points=xyv"),
        ("10,20,30,40,50,70", "several numbers"),
    ],
)
def test_numbers_that_read_two_ways_are_refused_with_flags_that_work(tmp_path, numbers, words):
    file = write(tmp_path, [f"a.jpg {numbers}"])
    message = sources.refusal(labels_of, file)
    assert "train.csv:1: " in message and words in message
    assert "landmarks" in labels_of(file, *sources.advice(message)[0]).samples.columns


def test_a_format_that_does_not_fit_is_refused(tmp_path):
    file = write(tmp_path, ["a.jpg\tcat\t1\t2\t3\t4"])
    assert "--column" in sources.refusal(labels_of, file, "--format", "class")
