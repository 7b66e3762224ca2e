"""What only the pixels put in doubt, and how each warning comes to the trainer."""

import warnings

import numpy as np
import pytest
from PIL import Image

from loader_client import ZmqDataset
from loader_server.store import ensure, index
from tests.support import data, servers, sources
from tests.support.sources import confirming, store_of

LEFT = np.repeat(np.array([[1, 0]] * 30, np.uint8), 20, axis=1)


def pairs(folder, *masks, **options):
    for at, mask in enumerate(masks):
        data.save(folder / f"{at}.jpg", data.picture(at, 40, 30), **options)
        data.save(folder / f"m{at}.png", mask)
    return data.listing(folder, [f"{at}.jpg m{at}.png" for at in range(len(masks))])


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


@pytest.mark.parametrize("stray", [1, 7, 128, 254])
def test_a_stray_value_in_one_mask_leaves_the_others_alone(tmp_path, stray):
    odd = LEFT * 255
    odd[0, -1] = stray
    masks = guessed(pairs(tmp_path, LEFT * 255, odd, LEFT * 255), ":2: 1.jpg")["mask"]
    assert (masks[[0, 2]] == LEFT).all() and (masks[1, 1:] == LEFT[1:]).all()


def test_masks_of_1_and_of_255_give_the_same_class(tmp_path):
    file = pairs(tmp_path, LEFT * 255, LEFT, LEFT * 0)
    assert np.array_equal(guessed(file, "--mask-values")["mask"], [LEFT, LEFT, LEFT * 0])
    assert quietly(file, "--mask-values", "index")["mask"].max(axis=(1, 2)).tolist() == [255, 1, 0]


def test_255_for_ignore_beside_classes_is_no_doubt(tmp_path):
    masks = [LEFT * 255 + (1 - LEFT) * 3, LEFT * 2, LEFT * 255]
    assert np.array_equal(quietly(pairs(tmp_path, *masks))["mask"], masks)


@pytest.mark.parametrize("colours", [1, 3])
def test_a_mask_in_the_alpha_channel_is_read(tmp_path, colours):
    file = pairs(tmp_path, np.dstack([LEFT * 0] * colours + [LEFT * 255]))
    assert (guessed(file, "alpha")["mask"] == LEFT).all()
    assert not quietly(file, "--assume", "alpha=drop")["mask"].any()


def test_the_alpha_of_the_images_themselves_is_read_as_advised(tmp_path):
    data.save(tmp_path / "a.png", np.dstack([data.picture(0, 40, 30), LEFT * 255]))
    with store_of(data.listing(tmp_path, ["a.png 1"]), "--assume", "alpha=mask") as store:
        assert "'a.png a.png'" in store.description.notes[0]
    file = data.listing(tmp_path, ["a.png a.png"])
    assert (quietly(file, "--assume", "alpha=mask")["mask"] == LEFT).all()


@pytest.mark.parametrize("first_is_usual", [True, False])
def test_palettes_that_differ_or_start_with_white_are_a_doubt(tmp_path, first_is_usual):
    file = pairs(tmp_path, LEFT, LEFT)
    for at, is_usual in enumerate([first_is_usual, False]):
        mask = Image.fromarray(LEFT if is_usual else 1 - LEFT).convert("P")
        mask.putpalette([0] * 3 + [255] * 3 if is_usual else [255] * 3 + [0] * 3)
        mask.save(tmp_path / f"m{at}.png")
    assert (guessed(file, "palette")["mask"][1] == 1 - LEFT).all()
    assert (quietly(file, "--mask-values", "binary")["mask"] == LEFT).all()


def test_a_mask_of_0_and_65535_is_a_doubt(tmp_path):
    file = pairs(tmp_path, LEFT.astype(np.uint16) * 65535)
    assert guessed(file, "past 255")["mask"].max() == 65535
    assert (quietly(file, "--mask-values", "binary")["mask"] == LEFT).all()


def test_classes_are_not_made_binary_by_like_in_silence(tmp_path):
    train, val = pairs(tmp_path / "train", LEFT * 255), pairs(tmp_path / "val", LEFT + 1)
    assert "seems to hold classes" in sources.source(val, like=train).table.warnings[0]
    assert not sources.source(train, like=train).table.warnings
    assert not sources.source(val, like=train, mask_values="index").table.warnings


def test_a_hot_pixel_does_not_hide_that_the_others_have_12_bits(tmp_path):
    for at, top in enumerate([4095, 65535, 4000, 4095]):
        data.save(tmp_path / f"{at}.png", LEFT.astype(np.uint16) * top)
    guessed(data.listing(tmp_path, [f"{at}.png" for at in range(4)]), "bits=12")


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


def test_a_fourth_band_is_not_dropped_in_silence(tmp_path):
    picture, file = data.picture(0, 40, 30), data.listing(tmp_path, ["a.tif"])
    data.save(tmp_path / "a.tif", np.dstack([picture, picture[..., 0]]))
    assert np.allclose(guessed(file, "band")["image"][0].transpose(1, 2, 0) * 255, picture)
    data.save(tmp_path / "a.tif", np.dstack([picture, LEFT * 0 + 255]))
    quietly(file)


@pytest.mark.parametrize("encoding", ["raw", "jpeg", "original"])
def test_12_bits_in_16_get_their_range(tmp_path, encoding):
    data.save(tmp_path / "a.png", LEFT * np.uint16(4095))
    file = data.listing(tmp_path, ["a.png"])
    assert guessed(file, "--assume bits=12")["image"].max() < 0.07
    told = quietly(file, "--assume", "bits=12", "--encoding", encoding)["image"]
    assert np.allclose(told, LEFT, atol=0.1)


@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_a_rotation_that_only_the_image_has_is_a_doubt(tmp_path, encoding):
    file = pairs(tmp_path, LEFT, exif=rotation(3))
    applied = guessed(file, "EXIF")
    stored = quietly(file, "--assume", "exif=ignore", "--encoding", encoding)
    assert (stored["mask"] == LEFT).all()
    assert np.allclose(stored["image"], applied["image"][..., ::-1, ::-1], atol=0.01)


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
