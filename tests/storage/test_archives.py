"""A zip or a tar reads as the folder that it holds."""

import os
import zipfile

import numpy as np
import pytest

from loader_client import LoaderError
from loader_server.store.ensure import ensure_store
from loader_server.store.options import Options
from loader_server.store.reader import names_of
from tests.support import data, packed
from tests.support.sources import spec_of, store_of


def class_folders(folder):
    for at in range(6):
        data.save(folder / f"{('café', 'dog')[at % 2]}/{at}.jpg", data.picture(at, 20, 20))


def splits(folder):
    class_folders(folder / "train")
    class_folders(folder / "val")


def masks(folder):
    for at in range(4):
        data.save(folder / f"images/{at}.jpg", data.picture(at, 20, 20))
        data.save(folder / f"masks/{at}.png", np.tri(20, dtype=np.uint8) * (at + 1))


def points_beside(folder):
    data.faces(folder, 4).unlink()
    for file in (folder / "images").iterdir():
        file.rename(folder / file.name)
    (folder / "images").rmdir()


def yolo(folder):
    for at in range(4):
        data.save(folder / f"images/train/{at}.jpg", data.picture(at, 20, 20))
        (folder / "labels/train").mkdir(parents=True, exist_ok=True)
        (folder / f"labels/train/{at}.txt").write_text(f"{at % 2} 0.5 0.5 0.2 0.4\n")
    (folder / "data.yaml").write_text("train: images/train\nnames: [cat, dog]\n")


def metadata(folder):
    packed.files(folder, 3).unlink()
    rows = [f'{{"file_name": "{at:05}.jpg", "text": "photo {at} of a set"}}' for at in range(3)]
    data.listing(folder, rows, "metadata.jsonl")


@pytest.mark.parametrize("layout", [class_folders, splits, masks, points_beside, yolo, metadata])
def test_any_layout_gives_the_store_of_its_folder(tmp_path, layout):
    layout(tmp_path / "set")
    with store_of(tmp_path / "set") as store:
        wanted = store.fingerprint, len(store.description.notes)
    for name, top in (("a.zip", ""), ("a.tar", "my set/"), ("b.zip", "my set/"), ("a.tar.gz", "")):
        members = packed.contents(tmp_path / "set", top) | {f"__MACOSX/{top}._0.jpg": b"?"}
        with store_of(packed.archive(tmp_path / name, members)) as store:
            assert (store.fingerprint, len(store.description.notes)) == wanted
            assert [each for each, _ in store.watched()] == [bytes(tmp_path / name)]


def test_a_list_may_lie_beside_its_archive(tmp_path):
    file = packed.files(tmp_path / "files", 3).rename(tmp_path / "train.txt")
    packed.archive(tmp_path / "a.zip", packed.contents(tmp_path / "files", "images/"))
    with store_of(file, "--root", tmp_path / "a.zip") as store:
        assert len(store) == 3
    packed.archive(tmp_path / "a.zip", {"00000.jpg": packed.photo(0), "00002.jpg": packed.photo(2)})
    with store_of(file, "--root", tmp_path / "a.zip") as store:
        assert names_of(store, range(len(store))) == [b"00000.jpg", b"00002.jpg"]


def test_the_advice_on_a_list_inside_works(tmp_path):
    packed.files(tmp_path / "set/images", 3).unlink()
    data.listing(tmp_path / "set", [f"images/{at:05}.jpg,{at}" for at in range(3)], "train.csv")
    file = packed.archive(tmp_path / "a.zip", packed.contents(tmp_path / "set"))
    with pytest.raises(
        LoaderError, match=f"{file}/train.csv may hold labels.*give it as the source"
    ):
        store_of(file)
    with store_of(file / "train.csv") as store:
        assert store.column("label").tolist() == [0, 1, 2]


def test_an_unchanged_archive_is_not_opened_and_a_changed_one_is_not_encoded_again(tmp_path):
    class_folders(tmp_path / "set")
    members, done = packed.contents(tmp_path / "set"), []
    data.build(file := packed.archive(tmp_path / "a.zip", members)).close()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(zipfile, "ZipFile")
        data.build(file).close()
    packed.archive(file, members | {"dog/new.jpg": packed.photo(9)})
    with data.build(file, encoded=done) as store:
        assert (done, len(store)) == (["new.jpg"], 7)


def test_bad_members_are_reported_and_nothing_is_written(tmp_path):
    members = {f"{at}.jpg": packed.photo(at) for at in range(5)} | {"../out.jpg": packed.photo(0)}
    whole = bytearray((file := packed.archive(tmp_path / "a.zip", members)).read_bytes())
    whole[200] ^= 1
    file.write_bytes(whole)
    with store_of(file) as store:
        assert sorted(each.cause for each in store.problems()) == [
            "name with ..",
            "unreadable file",
        ]
    assert sorted(os.listdir(tmp_path)) == ["a.zip", "cache"]
    file.write_bytes(whole[:-30])
    with pytest.raises(LoaderError, match="a.zip is cut short or damaged"):
        store_of(file)


def test_an_archive_that_changes_during_the_build_is_an_error(tmp_path):
    file = packed.archive(tmp_path / "a.zip", {"0.jpg": packed.photo(0)})

    def builder(*arguments):
        yield from data.building_here([], [])(*arguments)
        packed.archive(file, {"0.jpg": packed.photo(1)})

    with pytest.raises(LoaderError, match="a.zip changed while it was being read"):
        ensure_store(spec_of(file), Options(), None, 1, builder=builder)
