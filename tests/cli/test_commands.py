import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from loader_client.delivery import drawing
from loader_client.protocol import paths
from loader_server.store import folder as folders
from tests.support import data
from tests.support.data import without_workers  # noqa: F401
from tests.support.servers import call, run

ROOT = Path(__file__).parents[2]


def test_build_lmdb_builds_once_and_status_lists_the_store(tmp_path):
    command = [ROOT / "tools/build_lmdb", "--list", data.faces(tmp_path, 5)]
    first = subprocess.run(command, capture_output=True, text=True, check=True)
    second = call("build", *command[1:])
    assert (
        "5 samples (sibling)" in first.stderr and "up to date" in second.stderr and not first.stdout
    )
    (store,) = json.loads(call("status", "--json").stdout)["stores"]
    assert store["list"] == str(command[2]) and store["bytes"] == sum(
        file.stat().st_size for file in Path(store["path"]).rglob("*.*")
    )


def test_a_store_is_served_without_its_source(serve, tmp_path):
    store = data.build(data.faces(tmp_path / "source", 3), tmp_path / "store")
    (tmp_path / "source").rename(tmp_path / "gone")
    server = serve("--store", store.folder, "--workers=1")
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert serve("--store", store.folder, "--workers=1").address == server.address


def test_check_reports_the_list_and_writes_no_store(tmp_path):
    file = data.faces(tmp_path, 8)
    clean = call("check", "--list", file, "--json")
    report = json.loads(clean.stdout)
    assert clean.returncode == 0 and not (paths.cache_home() / "stores").exists()
    assert (report["format"], report["samples"], report["landmark_scheme"]) == (
        "sibling",
        8,
        "celeba5",
    )
    assert report["image_sizes"]["smallest"] == [100, 90]
    store = data.build(file)
    assert report["fingerprint"] == store.fingerprint
    assert abs(report["store_bytes"] - store.size()) < 500_000


def test_check_prints_each_problem_as_text(tmp_path):
    file = data.photos(tmp_path, 4)
    file.write_text(file.read_text() + "[bold]\x1b[2J\x07<b>.jpg 1\n")
    for result in (call("check", "--list", file), call("build", "--list", file)):
        said = result.stdout + result.stderr
        assert (
            r"train.txt:5: [bold]\x1b[2J\x07<b>.jpg does not exist" in said and "\x1b" not in said
        )
        assert result.returncode == (2 if result.args[0] == "check" else 0)


def test_check_finds_damage_in_a_store(tmp_path):
    store = data.build(data.photos(tmp_path, 4))
    assert "all right" in call("check", "--store", store.folder).stdout
    shard = store.folder / "shards" / store.listing.pixels[0].file_name
    offset, size = data.records(store)["blobs"][2, 0].item()[:2]
    whole = shard.read_bytes()
    with shard.open("r+b") as file:
        file.seek(whole.index(store.memory[offset : offset + size].tobytes()) + 99)
        file.write(b"damage")
    result = call("check", "--store", store.folder)
    assert result.returncode == 2 and "images/2.jpg" in result.stdout


def test_preview_draws_labels_and_overwrites_only_its_own(tmp_path):
    file, out, pipeline = data.faces(tmp_path, 4), tmp_path / "grid.png", tmp_path / "ops.json"
    pipeline.write_text(
        '[{"op": "Resize", "size": 64}, {"op": "Normalize", "mean": 0.5, "std": 0.1}]'
    )
    for flags in ([], ["--pipeline", pipeline]):
        assert call("preview", "--list", file, "--out", out, *flags).returncode == 0
        pixels = np.asarray(Image.open(out))
        assert all(
            (pixels == colour).all(axis=2).sum() > 100 for colour in (drawing.LEFT, drawing.RIGHT)
        )
    theirs = data.save(tmp_path / "theirs.png", data.picture(0, 4, 4))
    assert call("preview", "--list", file, "--out", theirs).returncode == 2
    assert Image.open(theirs).size == (4, 4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--list FILE or --store DIR"),
        (["--list", "absent.txt"], "absent.txt does not exist"),
        (["--store", "."], "is no store"),
        (["--store", "store", "--encoding", "raw"], "needs --list"),
        (["--list", "train.txt", "--quality", "0"], "--quality must be"),
        (["--list", "train.txt", "--workers", "many"], "--workers"),
        (["--store", "store", "--cache-bytes", "-1"], "--cache-bytes"),
        (["--list", "train.txt", "--root", "images"], "--root"),
        (["--store", "store", "--bind", "ipc://@open-to-all"], "must be ipc://"),
        (["--store", "store", "--bind", "udp://x"], "must be ipc://"),
        (["--store", "store", "--bind", "ipc://train.txt"], "is no socket"),
        (["--store", "store", "--plugin", "absent"], "no Python file"),
        (["--store", "store", "--plugin", "broken"], "NameError"),
        (
            ["preview", "--store", "store", "--out", "a.png", "--pipeline", "train.txt"],
            "train.txt:1",
        ),
    ],
)
def test_bad_usage_exits_2_with_a_message(tmp_path_factory, monkeypatch, flags, words):
    folder = tmp_path_factory.mktemp("u")
    data.build(data.photos(folder, 2), folder / "store")
    (folder / "broken.py").write_text("oops")
    monkeypatch.chdir(folder)
    # Only those that start to serve need a process of their own.
    result = (run if words in ("is no socket", "NameError") else call)(*flags)
    said = re.sub(r"^Still starting.*\n", "", result.stderr)  # On a busy machine.
    assert result.returncode == 2 and said.startswith("loader-server: ") and words in said
    assert (folder / "train.txt").is_file() and folders.is_store(folder / "store")


def test_the_flags_that_keep_a_list_without_a_header_work(tmp_path):
    data.photos(tmp_path, 2)
    file = data.listing(tmp_path, ["images/0.jpg 20.5", "images/1.jpg 3.5"])
    flags = json.loads(call("check", "--list", file, "--json").stdout)["flags"]
    told = json.loads(call("check", "--list", file, "--json", *flags).stdout)
    assert told["first_sample"]["values"] == [20.5] and not told["warnings"]


def test_check_explains_each_column_and_gives_flags_that_keep_the_reading(tmp_path):
    data.photos(tmp_path, 2)
    rows = ["file,kind,x,y", "images/0.jpg,val,.5,.25", "images/1.jpg,train,.1,.2"]
    file = data.listing(tmp_path, rows)
    assert "--assume coordinates=fractions" in call("check", "--list", file).stderr
    text = call("check", "--list", file, "--assume", "coordinates=fractions").stdout
    assert "2 kind: split, as its" in text and "landmarks = [[40.0, 15.0]]" in text
    flags = shlex.split(re.search("To keep it (.*)", text)[1])
    told = json.loads(call("check", "--list", file, "--json", *flags).stdout)
    assert [each["role"] for each in told["columns"]] == ["image", "split", *["landmarks"] * 2]
    assert told["first_sample"]["landmarks"] == [[40, 15]] and not told["warnings"]
