"""What only the pixels can tell is read by a rule, or refused with flags that work."""

import re

import numpy as np
import pytest
import tifffile
from PIL import Image

from loader_client import LoaderError
from tests.support import data
from tests.support.sources import store_of

LEFT = np.repeat(np.array([[1, 0]] * 30, np.uint8), 20, axis=1)
WHITE = LEFT * 255
PICTURE = data.picture(0, 40, 30)


def pairs(folder, *masks, **options):
    for index, mask in enumerate(masks):
        data.save(folder / f"{index}.jpg", PICTURE, quality=95, **options)
        data.save(folder / f"m{index}.png", mask)
    return data.listing(folder, [f"{index}.jpg m{index}.png" for index in range(len(masks))])


def rotation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def served(file, *flags):
    with store_of(file, *flags) as store:
        assert not store.description.notes and not store.description.skipped
        return data.render(store, [])


def advised(file, cause, *flags):
    """Return the batch for each flag that the refusal names, by the flag's value."""
    with pytest.raises(LoaderError, match=cause) as refusal:
        store_of(file, *flags)
    named = re.findall(r"(--[\w-]+) ([\w=]+)", str(refusal.value))
    return {value: served(file, *flags, flag, value) for flag, value in named}


@pytest.mark.parametrize("stray", [1, 7, 128, 254])
def test_a_stray_value_among_black_and_white_is_refused(tmp_path, stray):
    odd = WHITE.copy()
    odd[0, -1] = stray
    batches = advised(pairs(tmp_path, WHITE, odd, WHITE), "train.txt:2: ")
    assert (batches["binary"]["mask"][:, 1:] == LEFT[1:]).all()
    assert np.array_equal(batches["index"]["mask"], [WHITE, odd, WHITE])


def test_one_odd_mask_among_many_is_found(tmp_path):
    pairs(tmp_path, WHITE, LEFT * 2)
    rows = ["0.jpg m0.png"] * 300
    rows[151] = "1.jpg m1.png"
    with pytest.raises(LoaderError, match="train.txt:152: .*--mask-values"):
        store_of(data.listing(tmp_path, rows))


def test_under_binary_masks_of_1_and_of_255_give_the_same_class(tmp_path):
    batches = advised(pairs(tmp_path, WHITE, LEFT, LEFT, LEFT * 0), "train.txt:2: ")
    assert np.array_equal(batches["binary"]["mask"], [LEFT, LEFT, LEFT, LEFT * 0])


def test_255_for_ignore_beside_classes_is_no_doubt(tmp_path):
    masks = [WHITE + (1 - LEFT) * 3, LEFT * 2, WHITE]
    assert np.array_equal(served(pairs(tmp_path, *masks))["mask"], masks)


def test_a_mask_of_0_and_65535_is_refused(tmp_path):
    batches = advised(pairs(tmp_path, LEFT * np.uint16(65535)), "--mask-values")
    assert (batches["binary"]["mask"] == LEFT).all() and batches["index"]["mask"].max() == 65535


def test_masks_in_jpeg_or_in_colours_are_refused_in_a_mask_column_too(tmp_path):
    pairs(tmp_path, np.dstack([WHITE, LEFT, LEFT]))
    data.save(tmp_path / "m.jpg", WHITE, quality=50)
    for name, cause in ("m0.png", "holds colours"), ("m.jpg", "black and white"):
        batches = advised(data.listing(tmp_path, [f"0.jpg {name}"]), cause, "--column", "2=mask")
        assert (batches["binary"]["mask"] == LEFT).all()


@pytest.mark.parametrize("colours", [1, 3])
def test_a_mask_in_the_alpha_channel_is_refused(tmp_path, colours):
    batches = advised(pairs(tmp_path, np.dstack([LEFT * 0] * colours + [WHITE])), "alpha channel")
    assert (batches["alpha=mask"]["mask"] == LEFT).all() and not batches["alpha=drop"]["mask"].any()


def test_an_alpha_that_agrees_with_the_mask_is_no_doubt(tmp_path):
    file = pairs(tmp_path, np.dstack([WHITE, WHITE]), np.dstack([WHITE, LEFT * 0 + 255]))
    assert (served(file)["mask"] == LEFT).all()


def test_the_alpha_of_the_images_themselves_is_read_as_advised(tmp_path):
    data.save(tmp_path / "a.png", np.dstack([PICTURE, WHITE]))
    with pytest.raises(LoaderError, match="'a.png a.png'"):
        store_of(data.listing(tmp_path, ["a.png 1"]), "--assume", "alpha=mask")
    file = data.listing(tmp_path, ["a.png a.png"])
    assert (served(file, "--assume", "alpha=mask")["mask"] == LEFT).all()


@pytest.mark.parametrize("first_is_usual", [True, False])
def test_palettes_that_differ_or_start_with_white_are_refused(tmp_path, first_is_usual):
    file = pairs(tmp_path, LEFT, LEFT)
    for index, is_usual in enumerate([first_is_usual, False]):
        mask = Image.fromarray(LEFT if is_usual else 1 - LEFT).convert("P")
        mask.putpalette([0] * 3 + [255] * 3 if is_usual else [255] * 3 + [0] * 3)
        mask.save(tmp_path / f"m{index}.png")
    batches = advised(file, "palette")
    assert (batches["index"]["mask"][1] == 1 - LEFT).all()
    assert (batches["binary"]["mask"] == LEFT).all()


def test_alpha_is_dropped_from_a_picture_that_shows_without_it(tmp_path):
    data.save(tmp_path / "a.png", np.dstack([PICTURE, WHITE]))
    data.save(tmp_path / "b.png", np.zeros((30, 40, 4), np.uint8))
    image = served(data.listing(tmp_path, ["a.png", "b.png"]))["image"][0]
    assert np.allclose(image.transpose(1, 2, 0) * 255, PICTURE)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_that_is_only_alpha_is_refused(tmp_path, mode):
    drawing = Image.fromarray(np.dstack([LEFT * 0] * 3 + [WHITE]))
    (drawing.quantize() if mode == "P" else drawing.convert(mode)).save(tmp_path / "a.png")
    batches = advised(data.listing(tmp_path, ["a.png"]), "train.txt:1: a.png is one colour")
    assert not batches["alpha=drop"]["image"].any()


def test_a_fourth_band_that_is_no_alpha_stays_unless_it_is_dropped(tmp_path):
    bands = np.dstack([PICTURE, WHITE])
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unspecified"])
    for flags, wanted in ([], bands), (["--assume", "alpha=drop"], PICTURE):
        image = served(data.listing(tmp_path, ["a.tif"]), *flags)["image"][0]
        assert np.allclose(image.transpose(1, 2, 0) * 255, wanted)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_further_pages_are_refused(tmp_path, dtype):
    pages = np.stack([LEFT, 1 - LEFT] * 3).astype(dtype) * np.iinfo(dtype).max
    tifffile.imwrite(tmp_path / "a.tif", pages, metadata=None)
    image = advised(data.listing(tmp_path, ["a.tif"]), "further pages")["alpha=drop"]["image"]
    assert np.allclose(image, LEFT)


@pytest.mark.parametrize("encoding", ["raw", "original"])
def test_a_rotation_that_the_sizes_do_not_show_is_refused(tmp_path, encoding):
    batches = advised(pairs(tmp_path, LEFT, exif=rotation(3)), "EXIF", "--encoding", encoding)
    shown, stored = batches["exif=apply"], batches["exif=ignore"]
    assert (stored["mask"] == LEFT).all() and (shown["mask"] == LEFT).all()
    assert np.allclose(stored["image"], shown["image"][..., ::-1, ::-1], atol=0.01)


@pytest.mark.parametrize("encoding", ["raw", "original"])
@pytest.mark.parametrize("key", ["mask", "target_image", "depth"])
@pytest.mark.parametrize(
    ("image_tag", "file_tag", "is_shown"),
    [(6, 1, True), (6, 1, False), (1, 8, False), (8, 8, False)],
)
def test_a_file_that_fits_one_orientation_lies_on_its_image(
    tmp_path, encoding, key, image_tag, file_tag, is_shown
):
    grey = PICTURE[..., 0]
    data.save(tmp_path / "a.png", grey, exif=rotation(image_tag))
    data.save(tmp_path / "b.png", np.rot90(grey, -1) if is_shown else grey, exif=rotation(file_tag))
    word = {"mask": "index", "target_image": "image"}.get(key, key)
    file = data.listing(tmp_path, ["a.png b.png"])
    batch = served(file, "--mask-values", word, "--encoding", encoding)
    scale = 1 if key == "target_image" else 255
    assert np.allclose(batch["image"][0, 0] * scale, batch[key], atol=1e-3)
