import functools
import os
import resource
import shutil
import signal
import subprocess
import time

import lmdb
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from loader_client import LoaderError
from loader_client.protocol import paths
from loader_server import build_store
from loader_server.sources.read import Source
from loader_server.store import folder as folders
from loader_server.store import layout, pool
from loader_server.store.options import Options
from loader_server.store.reader import Store
from tests.support import data, servers


def counting(done):
    def encoder(tasks, groups, settings):
        done.extend(os.path.basename(tasks[at].image) for group in groups for at in group)
        yield from data.encode_here(tasks, groups, settings)

    return encoder


def test_bad_samples_are_skipped_and_reported_with_their_lines(tmp_path):
    file = data.faces(tmp_path, 12)
    (tmp_path / "images/1.jpg").unlink()
    (tmp_path / "images/3.jpg").write_text("<html>")
    (tmp_path / "images/5.txt").write_text("1 2\n3 4\n")
    (tmp_path / "images/7.txt").write_text("1 nan\n" * 5)
    (tmp_path / "images/9.txt").unlink()
    store = data.build(file)
    assert [(problem.line, problem.cause) for problem in store.problems()] == [
        (2, "missing file"),
        (4, "unreadable image"),
        (6, "wrong number of points"),
        (8, "number not finite"),
        (10, "missing label file"),
    ]
    assert "train.txt:6: images/5.txt has 2 points, and the other samples have 5" in str(
        store.problems()[2]
    )
    assert store.paths([0, 1, 6]) == [b"images/0.jpg", b"images/2.jpg", b"images/11.jpg"]
    assert np.allclose(store.arrays["landmarks"][6], np.loadtxt(tmp_path / "images/11.txt"))
    with pytest.raises(LoaderError, match="train.txt:6: .* --strict"):
        data.build(file, strict=True)
    for at in (0, 2):
        (tmp_path / f"images/{at}.jpg").unlink()
    with pytest.raises(LoaderError, match="7 of 12 samples would be skipped"):
        data.build(file)


def test_only_what_changed_is_built_again(tmp_path):
    file = data.faces(tmp_path, 20)
    first = data.build(file).fingerprint

    def rebuilt():
        done = []
        store = data.build(file, encoder=counting(done))
        shutil.rmtree(tmp_path / "anew", ignore_errors=True)
        assert store.fingerprint == data.build(file, tmp_path / "anew").fingerprint
        assert all(map(store.is_intact, range(len(store.blobs))))
        return done, store.fingerprint == first

    (tmp_path / "images/checkpoint.pt").touch()
    assert rebuilt() == ([], True)
    os.utime(tmp_path / "images/2.jpg")
    assert rebuilt() == (["2.jpg"], True)
    np.savetxt(tmp_path / "images/4.txt", data.FACE * 9 + 40)
    assert rebuilt() == (["4.jpg"], False)
    data.save(tmp_path / "images/6.jpg", data.picture(99, 90, 90))
    assert rebuilt() == (["6.jpg"], False)
    file.write_text("".join(file.read_text().splitlines(True)[:0:-1]))
    assert rebuilt() == ([], False)


def test_a_file_that_appears_makes_the_store_stale(tmp_path):
    for at in range(3):
        data.save(tmp_path / f"set/cat/{at}.png", data.picture(at, 9, 9))
    assert len(data.build(tmp_path / "set")) == 3
    data.save(tmp_path / "set/dog/deep/0.png", data.picture(0, 9, 9))
    assert len(data.build(tmp_path / "set")) == 4
    file = data.faces(tmp_path, 4)
    (tmp_path / "images/0.txt").rename(tmp_path / "kept")
    assert len(data.build(file)) == 3
    (tmp_path / "kept").rename(tmp_path / "images/0.TXT")
    assert len(data.build(file)) == 4


def test_ranks_that_ask_together_share_a_scan(tmp_path, monkeypatch):
    file = data.photos(tmp_path, 3)
    store, recipe = data.build(file), folders.recipe(Source((str(file),)), Options())
    scanned, stamp = [], folders.stamp
    monkeypatch.setattr(folders, "stamp", lambda path: scanned.append(path) or stamp(path))
    asked_at = time.time()
    assert all(folders.is_fresh(store, recipe, asked_at) for _ in range(8)) and len(scanned) == 4
    os.utime(file)
    assert not folders.is_fresh(store, recipe, time.time())


def test_the_fingerprint_is_of_the_content_alone(tmp_path):
    file = data.faces(tmp_path / "a", 40)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    pooled = data.build(tmp_path / "b/train.txt", encoder=functools.partial(pool.encode_locally, 3))
    assert data.build(file).fingerprint == pooled.fingerprint


def test_a_store_is_a_database_that_lmdb_opens(photos):
    with (
        lmdb.open(str(photos), readonly=True, lock=False) as environment,
        environment.begin() as reading,
        folders.open_store(photos) as store,
    ):
        assert reading.get(b"index/label").startswith(store.arrays["label"].tobytes())
        assert reading.get(b"chunk/000000000001").startswith(store.blob_bytes(0).tobytes())


def test_a_superseded_version_stays_for_its_reader_and_then_goes(tmp_path):
    file = data.photos(tmp_path, 4)
    old = data.build(file)
    file.write_text(file.read_text().replace(" 0", " 4"))
    data.build(file).close()
    with folders.open_store(old.folder, old.fingerprint) as again:
        assert again.arrays["label"][0] == 0
    old.close()
    paths.sweep(old.folder)
    assert not list((old.folder / paths.SUPERSEDED).iterdir())


def large_photos(folder, count=400):
    whole = data.save(folder / "0.jpg", data.picture(0, 500, 400)).read_bytes()
    for at in range(count):
        (folder / f"{at}.jpg").write_bytes(whole)
    return data.listing(folder, [f"{at}.jpg 0" for at in range(count)])


@pytest.mark.parametrize("fault", ["kill", "interrupt", "full disk"])
def test_a_failed_build_leaves_the_previous_store_whole_and_is_continued(tmp_path, fault):
    file, folder = large_photos(tmp_path), tmp_path / "store"
    previous = data.build(data.listing(tmp_path, ["0.jpg 7"], "old.txt"), folder).fingerprint
    flags = ["build", "--list", str(file), "--store", str(folder), "--workers", "1"]
    if fault == "full disk":
        result = servers.run(
            *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50 << 20,) * 2)
        )
        assert result.returncode == 1 and "goes on from here" in result.stderr
        assert "Traceback" not in result.stderr and "`ulimit -f`" in result.stderr
        assert "Raise it" in result.stderr and "Make room" not in result.stderr
    else:
        with subprocess.Popen([*servers.COMMAND, *flags], stderr=subprocess.PIPE) as process:
            building = folder / folders.BUILDING
            servers.until(
                lambda: building.exists() and building.stat().st_size > 40 << 20, "the build"
            )
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)
            assert b"Traceback" not in process.stderr.read()
    assert servers.run("check", "--store", folder).returncode == 0
    assert folders.open_store(folder).fingerprint == previous
    done = []
    assert data.build(file, folder, counting(done)).fingerprint == data.build(file).fingerprint
    assert 0 < len(done) < 370


def test_a_killed_build_worker_loses_no_sample(tmp_path):
    file, folder = large_photos(tmp_path, 200), tmp_path / "store"
    with subprocess.Popen(
        [*servers.COMMAND, "build", "--list", file, "--store", folder]
    ) as process:
        building = folder / folders.BUILDING
        servers.until(lambda: building.exists() and building.stat().st_size > 1 << 20, "the build")
        psutil.Process(process.pid).children()[0].kill()
    assert process.returncode == 0 and len(folders.open_store(folder)) == 200


def test_any_damage_is_an_error_or_harmless(photos, tmp_path):
    whole, rng = (photos / layout.DATA).read_bytes(), np.random.default_rng(0)
    wanted, caught = data.render(photos, data.PHOTO_OPS), 0
    cuts = [whole[:size] for size in (0, 100, len(whole) // 2, len(whole) - 1)]
    places = [*rng.integers(0, len(whole), 60), *range(len(whole) - 128, len(whole) - 70, 3)]
    with Store(photos / layout.DATA) as store:
        places += [offset for offset, *_ in store.header["arrays"].values()]
    for content in cuts + [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places]:
        (tmp_path / "copy").unlink(missing_ok=True)
        (tmp_path / "copy").write_bytes(content)
        try:
            with Store(tmp_path / "copy") as store:
                store.verify_index()
                batch = data.render(store, data.PHOTO_OPS)
        except LoaderError as error:
            assert "damaged" in str(error) or "format" in str(error)
            caught += 1
        else:
            assert all(np.array_equal(batch[key], wanted[key]) for key in wanted)
    assert caught > 50


def test_a_newer_format_is_neither_read_nor_built_over(tmp_path):
    file = data.photos(tmp_path, 2)
    path = data.build(file).path
    with path.open("r+b") as opened:
        opened.seek(-layout.TRAILER.size + len(layout.MAGIC), os.SEEK_END)
        opened.write(b"\x02")
    with pytest.raises(LoaderError, match="format 2, .* Upgrade"):
        data.build(file)


@pytest.mark.parametrize("name", ["notes.txt", layout.DATA])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / name).write_text("precious")
    with pytest.raises(LoaderError, match="did not make"):
        data.build(data.photos(tmp_path, 2), tmp_path / "theirs")
    assert [each.read_text() for each in (tmp_path / "theirs").iterdir()] == ["precious"]


def test_build_store_takes_every_kind_of_image(tmp_path):
    pixels = data.picture(0, 20, 10)
    file = data.save(tmp_path / "a.png", pixels)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)

    class Kinds(torch.utils.data.Dataset):
        images = (
            file,
            str(file),
            file.read_bytes(),
            pixels,
            Image.fromarray(pixels),
            tensor,
            tensor / 255,
        )

        def __len__(self):
            return len(self.images)

        def __getitem__(self, at):
            return self.images[at], ["dog", "cat"][at % 2]

    store = build_store(Kinds(), tmp_path / "store", workers=1)
    assert (data.levels(store, []) == pixels).all()
    assert data.render(store, [])["label"].tolist() == [1, 0, 1, 0, 1, 0, 1]
    build_store(((255 - pixels, 3) for _ in range(2)), store)
    assert (data.levels(store, []) == 255 - pixels).all()


@pytest.mark.parametrize(
    ("sample", "options", "words"),
    [
        ({"img": 1}, {}, "Sample 0: .* 'image'"),
        ({"image": b"", "lable": 1}, {}, "'lable' is none of the keys"),
        ((np.full((4, 4, 3), -1.0), 0), {}, "not normalised"),
        ((b"", 0.5), {}, "values"),
        ({"image": b"", "landmarks": np.zeros((3, 3))}, {}, "K x 2"),
        ((b"", 0), {"max_size": 3}, "no option max_size"),
        ((b"", 0), {}, "sample 0 is empty"),
    ],
)
def test_build_store_says_what_is_wrong(tmp_path, sample, options, words):
    with pytest.raises(LoaderError, match=words):
        build_store([sample], tmp_path / "store", **options)


def test_build_store_keeps_class_numbers_whatever_the_names(tmp_path):
    samples = [(data.picture(0, 4, 4), label) for label in range(11)]
    store = build_store(samples, tmp_path / "store", classes=sorted(map(str, range(11))))
    assert data.render(store, [])["label"].tolist() == list(range(11))


@pytest.mark.parametrize("mask_values", ["auto", "index"])
def test_a_one_bit_mask_holds_classes_0_and_1(tmp_path, mask_values):
    bits = np.eye(4, dtype=bool)
    for at, mask in enumerate((bits, Image.fromarray(bits))):
        sample = {"image": data.picture(0, 4, 4), "mask": mask}
        store = build_store([sample], tmp_path / str(at), mask_values=mask_values)
        assert np.array_equal(data.render(store, [])["mask"][0], bits)
