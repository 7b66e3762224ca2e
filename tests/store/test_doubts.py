"""What only the pixels put in doubt, and how each warning comes to the trainer."""

import warnings

import numpy as np
from PIL import Image

from loader_client import ZmqDataset
from loader_server.store import ensure, index
from tests.support import data, servers
from tests.support.sources import confirming, store_of


def rotation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def quietly(file, *words):
    with store_of(file, *words) as store:
        assert not store.description.notes
        return data.render(store, [])


def guessed(file, cause):
    """Its batch. It has one warning, whose flag keeps that batch."""
    with store_of(file) as store:
        (warning,), batch = store.description.notes, data.render(store, [])
    assert cause in warning and str(file) in warning
    np.testing.assert_equal(quietly(file, *confirming(warning)), batch)
    return batch


def test_a_stated_size_is_compared_unless_it_is_the_boxs(tmp_path):
    data.save(tmp_path / "a.png", data.picture(0, 40, 30))
    header = "file,width,height,xmin,ymin,xmax,ymax"
    guessed(data.listing(tmp_path, [header, "a.png,80,60,2,3,20,25"]), "size that the annotation")
    for size in "40,30", "18,22":
        quietly(data.listing(tmp_path, [header, f"a.png,{size},2,3,20,25"]))


def test_landmarks_without_ops_get_no_word_of_ops(tmp_path):
    data.save(tmp_path / "a.jpg", data.picture(0, 200, 150))
    file = data.listing(tmp_path, ["file,nose_x,nose_y,tail_x,tail_y", "a.jpg,90,70,110,71"])
    with store_of(file) as store:
        assert not store.description.mirror.note and not data.render(store, [])["notices"]


def test_points_on_rotated_images_get_one_warning_unless_some_fit_only_those(tmp_path):
    for name in "ab":
        data.save(tmp_path / f"{name}.jpg", data.picture(0, 60, 30), exif=rotation(6))
    rows = ["file,x,y", "a.jpg,5,6", "b.jpg,7,8"]
    assert guessed(data.listing(tmp_path, rows), "EXIF")["image"].shape == (2, 3, 60, 30)
    quietly(data.listing(tmp_path, [*rows, "b.jpg,7,50"]))
    quietly(data.listing(tmp_path, ["a.jpg 1", "b.jpg 0"]))


def given_to_trainer(source, *flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        ZmqDataset(source, server_args=flags).close()
    return [str(each.message) for each in caught]


def test_the_trainer_is_warned_at_each_opening_from_any_source(tmp_path, serve):
    data.photos(tmp_path, 2)
    rows = ["file,x,y", "images/0.jpg,.5,.25", "images/1.jpg,.1,.2", "absent.jpg,.5,.5"]
    file, remote = data.listing(tmp_path, rows), servers.free_address()
    said = given_to_trainer(file, "--workers=1")
    assert "--assume coordinates=" in said[0] and "train.txt:4: absent.jpg" in said[1]
    servers.stop_started_by_clients()
    with data.build(file, encoder=None) as cached:
        serve("--store", cached.folder, "--bind", remote, "--insecure", "--workers=1")
    assert given_to_trainer(file, "--workers=1") == given_to_trainer(remote) == said
    data.listing(tmp_path, rows[:-1])
    assert given_to_trainer(file, "--workers=1", *confirming(said[0])) == []


def test_a_store_from_another_way_of_reading_is_built_again(tmp_path, monkeypatch):
    file = data.photos(tmp_path, 2)
    with monkeypatch.context() as earlier:
        earlier.setattr(index, "READING", ensure.READING - 1)
        data.build(file).close()
    with data.build(file) as store:
        assert store.description.reading == ensure.READING
