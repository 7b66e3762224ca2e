"""A rebuild encodes and writes only what has changed, and gives what a fresh build would."""

import os
import random
import shutil

import numpy as np
import pytest

from loader_server.sources.spec import ListSpec
from loader_server.store import build, encode, index
from tests.support import data, packed


def rebuilt(file, folder=None, **options):
    """The images that were encoded, and the fingerprint."""
    done = []
    with data.build(file, folder, encoded=done, **options) as store:
        store.verify_files()
        return done, store.fingerprint


def anew(file, tmp_path):
    shutil.rmtree(tmp_path / "anew", ignore_errors=True)
    return rebuilt(file, tmp_path / "anew")[1]


def test_only_what_changed_is_encoded_again(tmp_path):
    file = data.faces(tmp_path, 20)
    first = rebuilt(file)[1]

    def outcome():
        done, fingerprint = rebuilt(file)
        assert fingerprint == anew(file, tmp_path)
        return done, fingerprint == first

    (tmp_path / "images/checkpoint.pt").touch()
    os.utime(tmp_path / "images/2.jpg")
    os.chmod(tmp_path / "images/3.jpg", 0o444)
    assert outcome() == ([], True)
    np.savetxt(tmp_path / "images/4.txt", data.FACE * 9 + 40)
    assert outcome() == (["4.jpg"], False)
    data.save(tmp_path / "images/6.jpg", data.picture(99, 90, 90))
    assert outcome() == (["6.jpg"], False)
    file.write_text("".join(file.read_text().splitlines(True)[:0:-1]))
    assert outcome() == ([], False)
    assert len(rebuilt(file, max_side=50)[0]) == 19


@pytest.mark.parametrize("store", [None, "store"])
def test_a_data_set_that_was_copied_or_moved_is_not_encoded_again(tmp_path, store):
    folder = store and tmp_path / store
    first = rebuilt(data.faces(tmp_path / "a", 20), folder)[1]
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert rebuilt(tmp_path / "b/train.txt", folder) == ([], first)
    (tmp_path / "b").rename(tmp_path / "c")
    some = data.listing(tmp_path / "c", ["images/7.jpg", "images/3.jpg"], "some.txt")
    assert rebuilt(some, folder) == ([], anew(some, tmp_path))


def test_a_damaged_shard_is_not_taken_from_another_store(tmp_path):
    with data.build(data.photos(tmp_path / "a", 5)) as store:
        shard = store.folder / "shards" / store.listing.pixels[0].file_name
    with shard.open("r+b") as file:
        file.seek(shard.stat().st_size // 2)
        file.write(b"damage")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    done, fingerprint = rebuilt(tmp_path / "b/train.txt")
    assert len(done) == 1 and fingerprint == store.fingerprint


def test_any_edits_give_the_batches_of_a_fresh_build_and_leave_no_shard_behind(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(encode, "MOST_TASKS", 9)
    monkeypatch.setattr(index, "_LEAST_ROWS", 3)
    monkeypatch.setattr(build, "_USUAL_TASKS", 8)
    rng, rows = random.Random(0), [[at, "cat"] for at in range(30)]
    for at in range(40):
        data.save(tmp_path / f"{at}.png", data.picture(at % 33, 6, 5))
    for step in range(10):
        at, action = rng.randrange(len(rows)), step % 5
        if action == 0:
            rows[at][1] = rng.choice(["ant", "bee", "dog"])
        elif action == 1:
            rows.insert(at, [rng.randrange(40), "cat"])
        elif action == 2:
            del rows[at : at + 2]
        elif action == 3:
            data.save(tmp_path / f"{rows[at][0]}.png", data.picture(100 + step, 6, 5))
        else:
            rng.shuffle(rows)
        file = data.listing(tmp_path, [f"{number}.png {name}" for number, name in rows])
        assert rebuilt(file, tmp_path / "store")[1] == anew(file, tmp_path)
        with data.build(file, tmp_path / "store") as store:
            ours, wanted = data.render(store, []), data.render(tmp_path / "anew", [])
            assert sorted(store.files()) == sorted((store.folder / "shards").iterdir())
        assert all(np.array_equal(ours[key], wanted[key]) for key in wanted)


def test_changing_one_label_of_25_000_rewrites_under_5_percent(tmp_path, monkeypatch):
    """Its few pixels make the index nearly all of the store, which is the hardest case."""
    monkeypatch.setattr(index, "_LEAST_ROWS", 256)
    for at in range(50):
        data.save(tmp_path / f"{at}.png", data.picture(at, 4, 4))
    lines = [f"{at % 50}.png class{at % 7}" for at in range(25_000)]
    spec, folder = ListSpec((str(data.listing(tmp_path, lines)),)), tmp_path / "store"

    def files():
        data.build(spec, folder).close()
        found = [file.stat() for file in folder.rglob("*") if file.is_file()]
        return {(each.st_ino, each.st_mtime_ns): each.st_size for each in found}

    before = files()
    # This name sorts first, and so moves the number of every other class.
    lines[12_234] = "34.png a new class"
    data.listing(tmp_path, lines)
    after = files()
    written = sum(size for identity, size in after.items() if identity not in before)
    assert 0 < written < 0.05 * sum(after.values())
    with data.build(spec, folder) as store:
        assert store.column("label")[12_233:12_236].tolist() == [5, 0, 7]


@pytest.mark.parametrize("fate", ["removed", "replaced", "skipped", "unlisted"])
@pytest.mark.parametrize("store", [None, "store"])
def test_nothing_stays_of_a_sample_that_is_gone(tmp_path, fate, store):
    """Another list has another store in the cache, which takes its pixels from the first."""
    folder, rng = store and tmp_path / store, np.random.default_rng(0)
    images = rng.integers(0, 256, (20, 16, 16, 3), np.uint8)
    for at, image in enumerate(images):
        data.save(tmp_path / f"{at}.png", image)
    lines = [f"{at}.png {at}" for at in range(20)]
    file = data.listing(tmp_path, lines)

    def holding(built):
        files = (each for each in built.folder.rglob("*") if each.is_file())
        return [each for each in files if images[5, 7].tobytes() in each.read_bytes()]

    old = data.build(file, folder)
    if fate == "replaced":
        data.save(tmp_path / "5.png", images[5] // 2)
    elif fate == "skipped":
        (tmp_path / "5.png").write_text("no image")
    else:
        file = data.listing(
            tmp_path, lines[:5] + lines[6:], file.name if fate == "removed" else "b"
        )
    done = []
    with data.build(file, folder, encoded=done) as new:
        assert set(done) <= {"5.png"} and holding(old)
        assert not set(holding(new)) & set(new.files())
        old.close()
        assert not holding(new)
        assert np.array_equal(data.levels(new, [], [0, len(new) - 1]), images[[0, -1]])


def test_a_corrected_label_makes_no_part_of_a_list_again(tmp_path, monkeypatch):
    file = data.photos(tmp_path, 40)
    first = rebuilt(file)[1]
    file.write_text(file.read_text().replace(" 0\n", " 7\n"))
    monkeypatch.setattr(data, "make_part", None)
    assert rebuilt(file)[1] != first


def test_a_corrected_label_in_a_shard_encodes_no_image_again(tmp_path):
    samples = packed.samples(6)
    packed.shard(file := tmp_path / "0.tar", samples)
    assert len(rebuilt(file)[0]) == 6
    packed.shard(file, [samples[0] | {"cls": 3}, *samples[1:]])
    assert rebuilt(file) == ([], anew(file, tmp_path))
    with data.build(file) as store:
        assert store.column("label")[0] == 3


def test_an_image_of_rows_far_apart_is_encoded_and_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_USUAL_TASKS", 8)
    images = np.random.default_rng(0).integers(0, 256, (30, 4, 4, 3), np.uint8)
    for number, image in enumerate(images):
        data.save(tmp_path / f"{number}.png", image)
    order = np.random.default_rng(1).permutation(150) % 30
    file, encoded = data.listing(tmp_path, [f"{n}.png {row}" for row, n in enumerate(order)]), []
    with data.build(file, encoded=encoded) as store:
        assert len(encoded) == 30 and len(store.listing.pixels) > 1
        assert np.array_equal(data.levels(store, []), images[order])
