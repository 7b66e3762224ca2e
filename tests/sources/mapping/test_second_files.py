"""A pair's second file is what a flag, `--like`, its name or its content plainly says."""

import io

import numpy as np
import pytest
from PIL import Image

from loader_client import LoaderError
from loader_server.fields.mirror import Mirror
from loader_server.sources.files import Files
from loader_server.sources.mapping.column_map import ColumnMap, ColumnRole, Flags
from loader_server.sources.mapping.schema import pixel_fields
from loader_server.sources.reading.rows import SECOND
from loader_server.sources.samples import Samples, object_array
from loader_server.sources.spec import Reading
from tests.support import data

PHOTO = data.picture(0, 80, 60, 2)
CLASSES = np.repeat(np.array([[0, 1, 2, 3]] * 60, np.uint8), 20, axis=1)
WHITE = (CLASSES > 1) * np.uint8(255)
MILLIMETRES = np.random.default_rng(0).integers(1, 65536, (60, 80)).astype(np.uint16)


def encoded(pixels, suffix="PNG"):
    file = io.BytesIO()
    if suffix == "npy":
        np.save(file, pixels)
    else:
        Image.fromarray(pixels).save(file, suffix)
    return file.getvalue()


def fields_of(by_role, called="", flag="auto", like=(), image=PHOTO):
    """Return the fields of samples whose files are given for each role."""
    count = len(next(iter(by_role.values())))
    names = object_array(f"{line}.png" for line in range(1, count + 1))
    samples, carried = Samples(np.full(count, "l.txt", object), np.arange(count) + 1, names), {}
    for role, files in ({"image": [image] * count} | by_role).items():
        keys = [f"{role} {name}".encode() for name in names]
        contents = (file if isinstance(file, bytes) else encoded(file) for file in files)
        carried |= dict(zip(keys, contents, strict=True))
        samples.paths[role], samples.references[role] = names, object_array(keys)
    flags = Flags(like=Reading("csv", {}, tuple(like), Mirror(None, None)))
    column_map = ColumnMap("csv", flags, [[ColumnRole(called, 2, SECOND)]])
    return pixel_fields(column_map, samples, Files(carried), flag)


def field_of(*files, **options):
    return fields_of({SECOND: files}, **options)[SECOND]


@pytest.mark.parametrize(
    ("files", "called", "key"),
    [
        ([CLASSES, CLASSES * 0], "", "mask"),
        ([WHITE], "2", "mask"),
        ([np.dstack([CLASSES] * 3)], "", "mask"),
        ([CLASSES * np.uint16(200)], "", "mask"),
        ([WHITE], "depth_mask", "mask"),
        ([PHOTO] * 3 + [CLASSES], "", "target_image"),
        ([PHOTO[..., 0]], "", "target_image"),
        ([PHOTO], "depth", "target_image"),
        ([WHITE], "conditioning_image", "target_image"),
        ([CLASSES], "Depth map", "depth"),
        ([encoded(MILLIMETRES, "npy")], "proj_depth", "depth"),
        ([encoded(MILLIMETRES.astype(np.float32), "PPM")], "", "depth"),
    ],
    ids=range(12),
)
def test_plain_files_need_no_flag(files, called, key):
    assert field_of(*files, called=called).name == key


@pytest.mark.parametrize(
    "files",
    [
        [MILLIMETRES],
        [encoded(CLASSES, "npy")],
        [encoded(WHITE, "JPEG")],
        [np.dstack([WHITE, CLASSES, CLASSES])],
        [PHOTO, CLASSES],
    ],
    ids=range(5),
)
def test_other_files_are_refused_with_the_flag(files):
    with pytest.raises(LoaderError, match=r"l.txt:\d: \d.png could be .* --mask-values"):
        field_of(*files)


def test_beside_a_16_bit_image_a_16_bit_file_is_a_picture():
    assert field_of(MILLIMETRES, image=MILLIMETRES).name == "target_image"


def test_the_flag_comes_before_like_and_like_before_the_name():
    like = [field_of(MILLIMETRES, flag="depth")]
    assert field_of(CLASSES, called="control", like=like).name == "depth"
    flagged = field_of(CLASSES, called="depth", flag="index", like=like)
    assert (flagged.name, flagged.reading) == ("mask", "index")


def test_classes_are_not_made_binary_by_like_alone():
    like = [field_of(WHITE, flag="binary")]
    assert field_of(WHITE, like=like).name == "mask"
    with pytest.raises(
        LoaderError, match="l.txt:2: 2.png has a mask that seems to hold classes.*--mask-values"
    ):
        field_of(WHITE, CLASSES, like=like)
    assert field_of(WHITE, CLASSES, like=like, flag="binary").reading == "binary"


def test_a_second_file_never_takes_the_key_of_another_column():
    by_role = {"mask": [CLASSES], SECOND: [WHITE]}
    with pytest.raises(LoaderError, match="Two columns give the mask"):
        fields_of(by_role)
    assert fields_of(by_role, flag="image")[SECOND].name == "target_image"


def test_a_targets_scale_is_the_usual_one():
    twice, thrice = (data.picture(0, 80 * scale, 60 * scale, 2) for scale in (2, 3))
    assert field_of(twice, thrice, b"damaged", thrice).scale == 3


def test_the_examples_raise_what_a_build_would():
    with pytest.raises(LoaderError, match="l.txt:2: 2.png has a mask that .*--mask-values binary"):
        field_of(WHITE, WHITE // 255)
    drawing = np.dstack([WHITE * 0, WHITE])
    with pytest.raises(LoaderError, match="l.txt:1: 1.png is one colour without its alpha"):
        fields_of({"image": [drawing]})
    with pytest.raises(LoaderError, match="l.txt:1: 1.png is 80 x 30, and its image is 80 x 60"):
        field_of(CLASSES[:30], CLASSES[:20])


@pytest.mark.parametrize("name", ["membrane", "voc", "camvid"])
def test_real_masks_need_no_flag(shared, name):
    store = data.build(shared / "masks" / name / "pairs.txt")
    assert store.schema.get("mask").reading == ("binary" if name == "membrane" else "index")
    assert not store.description.notes and not store.description.skipped
