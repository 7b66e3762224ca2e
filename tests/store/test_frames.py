"""A painted object lies under its box, whichever frame the box was drawn on."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support import data, sources
from tests.support.annotations import write
from tests.support.sources import advice, refusal, store_of


def box_of(pixels):
    rows, columns = np.nonzero(np.asarray(pixels)[..., 0] > 128)
    return [int(x) for x in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


def painted(folder, orientation=1, left=8, name="a.jpg"):
    """Save a wide photo with a white patch, and return its frames: as stored and as shown."""
    pixels, exif = np.zeros((48, 96, 3), np.uint8), Image.Exif()
    pixels[8:16, left : left + 24], exif[0x0112] = 255, orientation
    with Image.open(data.save(folder / name, pixels, exif=exif, quality=98)) as photo:
        return {"stored": photo.copy(), "shown": ImageOps.exif_transpose(photo)}


def coco(folder, *entries):
    """Write a file with each image's name, box and stated size."""
    images, annotations = [], []
    for number, (name, (x, y, right, bottom), (width, height)) in enumerate(entries):
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        annotations.append({"image_id": number, "bbox": [x, y, right - x, bottom - y]})
    return write(folder / "a.json", [json.dumps({"images": images, "annotations": annotations})])


def assert_under_its_box(file, *flags):
    with store_of(file, *flags) as store:
        for index in range(len(store)):
            batch = data.render(store, [], [index])
            (image,) = batch["image"]
            scaled = np.moveaxis(image.reshape(3, *image.shape[-2:]), 0, -1) * (255 / image.max())
            assert batch["boxes"][0, 0].round(3).tolist() == box_of(scaled)


@pytest.mark.parametrize("frame", ["stored", "shown"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_stated_size_settles_a_quarter_turn_and_the_scale(tmp_path, orientation, frame):
    photo, scale = painted(tmp_path, orientation)[frame], 2.5 if orientation % 2 else 1
    box, size = (np.multiply(x, scale).tolist() for x in (box_of(photo), photo.size))
    file, flags = coco(tmp_path, ("a.jpg", box, size)), []
    if orientation in (2, 3, 4):
        shown, stored = advice(refusal(store_of, file))
        flags = shown if frame == "shown" else stored
    assert_under_its_box(file, *flags)


@pytest.mark.parametrize("frame", ["stored", "shown"])
@pytest.mark.parametrize("orientation", range(5, 9))
def test_labels_that_fit_only_one_orientation_settle_it(tmp_path, orientation, frame):
    far = 8 if frame == "shown" and orientation in (7, 8) else 64
    photo = painted(tmp_path, orientation, left=far)[frame]
    assert_under_its_box(coco(tmp_path, ("a.jpg", box_of(photo), (0, 0))))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_fractions_on_a_rotated_image_are_refused_until_a_flag_tells(tmp_path, orientation):
    for frame, photo in painted(tmp_path / "images", orientation).items():
        low, high = np.reshape(box_of(photo), (2, 2)) / photo.size
        write(tmp_path / "labels/a.txt", ["0 {} {} {} {}".format(*(low + high) / 2, *high - low)])
        assert "a.jpg has an EXIF rotation" in refusal(store_of, tmp_path)
        assert_under_its_box(tmp_path, f"--assume=exif={'apply' if frame == 'shown' else 'ignore'}")


def test_each_image_of_a_set_has_its_own_frame(tmp_path):
    frames = {"a.jpg": "stored", "b.jpg": "shown"}
    photos = {name: painted(tmp_path, 6, name=name)[frame] for name, frame in frames.items()}
    assert_under_its_box(coco(tmp_path, *((name, box_of(x), x.size) for name, x in photos.items())))


@pytest.mark.parametrize(
    ("box", "size", "said"),
    [
        ([8, 8, 32, 16], (48, 96), "is not of the size that its labels state"),
        ([8, 8, 32, 16], (96, 192), "is not of the size that its labels state"),
        ([8, 8, 64, 16], (48, 24), "is not of the size that its labels state"),
        ([80, 8, 180, 16], (0, 0), "has labels mostly outside it"),
    ],
)
def test_labels_that_fit_no_frame_are_refused_until_they_are_called_pixels(
    tmp_path, box, size, said
):
    painted(tmp_path)
    message = refusal(store_of, file := coco(tmp_path, ("a.jpg", box, size)))
    assert f"a.jpg {said}" in message
    with store_of(file, *advice(message)[0]) as store:
        assert store.all_boxes().records["box"].tolist() == [box]


def test_one_image_in_fractions_among_pixels_is_refused(tmp_path):
    painted(tmp_path)
    file = coco(
        tmp_path, ("a.jpg", [8, 8, 32, 16], (0, 0)), ("a.jpg", [0.1, 0.1, 0.4, 0.5], (0, 0))
    )
    assert "a.json:2: a.jpg has all its labels within one pixel" in refusal(store_of, file)


def test_a_lists_width_and_height_scale_its_points(tmp_path):
    painted(tmp_path)
    file = sources.write(tmp_path, ["file,width,height,a_x,a_y,b_x,b_y", "a.jpg,192,96,40,24,8,6"])
    with store_of(file) as store:
        assert store.column("landmarks").tolist() == [[[20, 12], [4, 3]]]


def test_a_width_and_a_height_that_are_the_boxs_scale_nothing(tmp_path):
    painted(tmp_path)
    lines = ["file,width,height,xmin,ymin,xmax,ymax", "a.jpg,18,22,2,3,20,25"]
    with store_of(sources.write(tmp_path, lines)) as store:
        assert store.column("box").tolist() == [[2, 3, 20, 25]]


def test_hugging_faces_width_and_height_scale_its_objects_and_its_ids_stay_ids(tmp_path):
    painted(tmp_path)
    row = {"file_name": "a.jpg", "image_id": 7, "width": 192, "height": 96}
    row["objects"] = {"bbox": [[2, 4, 20, 24]], "category": [0]}
    sources.write(tmp_path, [json.dumps(row)], "metadata.jsonl")
    with store_of(tmp_path, "--assume", "box=xyxy") as store:
        assert store.all_boxes().records["box"].tolist() == [[1, 2, 10, 12]]
        assert store.column("image_id").tolist() == [7]
