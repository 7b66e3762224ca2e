"""A list as a source: its schema, references and pixel coordinates."""

import os
import subprocess
import sys

import numpy as np
import pytest

from loader_client import LoaderError
from tests.support.sources import noise, save, source, write


def test_a_sample_may_have_a_mask_and_a_larger_target(tmp_path):
    save(tmp_path / "a.png", noise(8, 6))
    save(tmp_path / "large.png", noise(24, 18))
    mask = save(tmp_path / "m.png", np.eye(6, 8, dtype=np.uint8))
    rows = ["a.png,m.png,large.png,x,1"] * 2 + ["a.png,m.png,a.png,y,2"]
    opened = source(write(tmp_path, ["image,seg,hr,note,label", *rows]), columns="hr=target_image")
    assert [(field.name, field.scale, field.reading) for field in opened.schema] == [
        ("image", 1, ""),
        ("target_image", 3, ""),
        ("label", 0, ""),
        ("mask", 1, "auto"),
        ("note", 0, ""),
    ]
    table = opened.table
    assert opened.reader.read(table.references["mask"][0]) == mask.read_bytes()
    assert table.roles["seg"] == "mask" and table.files["mask"][0] == "m.png"
    assert bytes(tmp_path / "train.csv") in opened.watched()


def test_a_second_file_of_unclear_kind_names_the_flag(tmp_path):
    save(tmp_path / "a.png", noise(8, 8))
    save(tmp_path / "m.png", noise(2, 1).repeat(8, axis=0).repeat(16, axis=1))
    file = write(tmp_path, ["a.png m.png"])
    with pytest.raises(LoaderError, match="train.csv:1: m.png could be .* --mask-values"):
        source(file)
    assert source(file, mask_values="binary").schema.get("mask").reading == "binary"


def test_fractions_become_pixels_and_an_image_without_a_size_is_watched(tmp_path):
    save(tmp_path / "a.png", noise(200, 100))
    numbers = "0.25 0.1 " * 98 + "0 1 0 0 0 0 1.5 2 -3"
    opened = source(write(tmp_path, [f"a.png {numbers}", f"gone.png {numbers}"]))
    assert opened.table.columns["landmarks"][:, 0].tolist() == [[50, 10]]
    assert opened.table.problems[0].cause == "missing file"
    assert opened.watched()[bytes(tmp_path / "gone.png")] == 0


@pytest.mark.parametrize(
    "marks", ["loader-server.store", "loader-server.lock", "manifest.json shards/a"]
)
def test_a_store_is_no_class_and_any_folder_name_can_be_sent(tmp_path, marks):
    save(tmp_path / os.fsdecode(b"caf\xe9/a.png"), noise(4, 4))
    save(tmp_path / "dog/a.png", noise(4, 4))
    (tmp_path / "dog/manifest.json").touch()
    for mark in marks.split():
        (tmp_path / "store" / mark).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "store" / mark).touch()
    opened = source(tmp_path)
    assert opened.schema.get("label").names == ("caf\\udce9", "dog")
    assert opened.reader.read(opened.table.references["image"][0])


def test_sources_load_no_image_library():
    code = (
        "import sys, loader_server.sources.lists, loader_server.sources.python.samples;"
        "sys.exit(bool({'cv2', 'PIL', 'numba', 'torch'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
