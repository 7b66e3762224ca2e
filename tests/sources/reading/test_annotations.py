"""Random objects, written in each format and layout as it is downloaded, are read back the same."""

import os
import random
import re
import shutil

import numpy as np
import pytest

from loader_client import LoaderError
from loader_server.cli.check import explain
from tests.support import annotations as written
from tests.support import sources
from tests.support.annotations import NAMES, corners, per_image, random_objects, write


def ultralytics(folder, objects):
    names = [f"  {number}: {name}" for number, name in enumerate(NAMES)]
    lines = ["path: /home/else/pets  # root", "train: images/train", "test:", "names:", *names]
    return write(written.yolo(folder, objects, "images/train", "labels/train") / "pets.yaml", lines)


def roboflow_yolo(folder, objects):
    write(folder / "data.yaml", ["train: ../train/images", "nc: 3", f"names: {NAMES}"])
    return written.yolo(folder, objects, "train/images", "train/labels")


def darknet(folder, objects):
    write(folder / "obj.names", NAMES)
    written.yolo(folder, objects, "obj", "obj")
    return write(folder / "train.txt", [f"obj/{stem}.png" for stem in objects])


def cvat_darknet(folder, objects):
    write(folder / "obj.names", NAMES)
    write(folder / "obj.data", ["classes = 3", "train = data/train.txt"])
    write(folder / "train.txt", [f"data/obj_train_data/{stem}.png" for stem in objects])
    return written.yolo(folder, objects, "obj_train_data", "obj_train_data")


def cvat_ultralytics(folder, objects):
    write(folder / "Train.txt", [f"data/images/Train/{stem}.png" for stem in objects])
    write(folder / "data.yaml", ["Train: Train.txt", f"names: {NAMES}", "path: ."])
    return written.yolo(folder, objects, "images/Train", "labels/Train")


def label_img(folder, objects):
    write(folder / "classes.txt", NAMES)
    return written.yolo(folder, objects, "", "")


def voc_devkit(folder, objects):
    written.images(written.voc(folder / "VOC2012", objects) / "SegmentationClass", "a")
    return folder


def voc_ids(folder, objects):
    return write(written.voc(folder, objects) / "ImageSets/Main/val.txt", objects)


def cvat_voc(folder, objects):
    source = "<source><annotation>Unknown</annotation><image>Unknown</image></source>"
    return written.voc(folder, objects, origin=0, head=source)


def coco(folder, objects):
    return written.coco(folder, written.coco_content(objects))


def coco_polygons(folder, objects):
    content = written.coco_content(objects)
    for annotation in content["annotations"]:
        x, y, width, height = annotation.pop("bbox")
        parts = [x, y + 1, x + 1, y, x + 2, y + 2], [x + width, y + height] * 3
        annotation["segmentation"] = parts
    return written.coco(folder, content)


def roboflow_coco(folder, objects):
    written.coco(folder, written.coco_content(objects), "train", "train/_annotations.coco.json")
    write(folder / "README.roboflow.txt", ["Exported."])
    return folder


def cvat(folder, objects):
    return written.cvat(folder, {stem: written.cvat_shapes(x) for stem, x in objects.items()})


# Each layout has its writer, and whether it keeps crowds and needs --per-image.
LAYOUTS = {
    "ultralytics": (ultralytics, False, False),
    "roboflow's yolo": (roboflow_yolo, False, False),
    "darknet": (darknet, False, False),
    "cvat's darknet": (cvat_darknet, False, False),
    "cvat's ultralytics": (cvat_ultralytics, False, False),
    "labelImg's yolo": (label_img, False, False),
    "voc": (voc_devkit, True, False),
    "voc beside its images": (lambda x, objects: written.voc(x, objects, "", ""), True, False),
    "voc's annotations": (lambda x, objects: written.voc(x, objects) / "Annotations", True, False),
    "voc's ids": (voc_ids, True, False),
    "cvat's voc": (cvat_voc, True, False),
    "coco": (coco, True, False),
    "coco's polygons": (coco_polygons, True, False),
    "coco's folder": (lambda x, objects: coco(x, objects).parents[1], True, False),
    "roboflow's coco": (roboflow_coco, True, False),
    "roboflow's coco split": (lambda x, objects: roboflow_coco(x, objects) / "train", True, False),
    "cvat": (cvat, False, True),
    "dlib": (written.dlib, True, True),
    "csv": (written.csv, True, True),
}
SAVINGS = {
    "notepad": lambda text: text.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.rstrip().encode("utf-16"),
}


def label_files(folder):
    return sorted(x for x in folder.rglob("*.*") if x.suffix != ".png")


def assert_has(store, objects, has_crowds):
    assert per_image(store, "box") == corners(objects)
    assert per_image(store, "label") == [[x.label for x in listed] for listed in objects.values()]
    crowds = [[has_crowds and x.is_crowd for x in listed] for listed in objects.values()]
    assert per_image(store, "crowd") == crowds
    assert list(store.schema.get("boxes").names) == NAMES and not store.description.skipped


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_objects_however_it_is_saved_or_flagged(tmp_path, layout):
    def reading(*flags):
        opened = sources.source_of(source, *flags)
        boxes = opened.samples.boxes
        found = boxes.records.tobytes(), boxes.counts.tolist(), opened.samples.item_names
        return (*found, opened.samples.units), explain(opened, opened.samples).flags

    (writer, has_crowds, needs_flag), objects = LAYOUTS[layout], random_objects(layout)
    source, flags = writer(tmp_path / "set", objects), ["--per-image"] if needs_flag else []
    with sources.store_of(source, *flags) as store:
        assert_has(store, objects, has_crowds)
    clean, flags_of_check = reading(*flags)
    assert reading(*flags_of_check)[0] == reading("--like", source, *flags)[0] == clean
    texts = {file: file.read_text() for file in label_files(tmp_path / "set")}
    for name, saved in SAVINGS.items():
        for file, text in texts.items():
            file.write_bytes(saved(text))
        assert reading(*flags)[0] == clean, name


@pytest.mark.parametrize(
    "layout", ["roboflow's coco", "cvat's darknet", "cvat's ultralytics", "cvat's voc"]
)
def test_an_export_is_read_from_its_zip(tmp_path, layout):
    (writer, has_crowds, _), objects = LAYOUTS[layout], random_objects(layout)
    archive = shutil.make_archive(tmp_path / "export", "zip", writer(tmp_path / "set", objects))
    with sources.store_of(archive) as store:
        assert_has(store, objects, has_crowds)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", ["coco", "cvat", "dlib"])
def test_objects_with_points_are_samples_or_an_images_list(tmp_path, layout, seed):
    (writer, has_crowds, _), objects = LAYOUTS[layout], random_objects(seed, point_count=4)
    source, every = writer(tmp_path, objects), [x for own in objects.values() for x in own]
    kept = [known for known in every if not (has_crowds and known.is_crowd)]
    samples = sources.source_of(source).samples
    single = sources.lists(samples)
    assert single["box"] == [known.box for known in kept]
    assert single["label"] == [known.label for known in kept]
    assert single["landmarks"] == [[list(point or (0, 0)) for point in x.points] for x in kept]
    assert samples.columns["labelled"].tolist() == [list(map(bool, x.points)) for x in kept]
    records = sources.source_of(source, "--per-image").samples.boxes.records
    assert records["points"].tolist() == [[list(p or (0, 0)) for p in x.points] for x in every]
    assert records["labelled"].tolist() == [list(map(bool, x.points)) for x in every]


@pytest.mark.parametrize(
    "layout",
    ["ultralytics", "cvat's darknet", "voc's ids", "roboflow's coco", "cvat", "dlib", "csv"],
)
@pytest.mark.filterwarnings("error")
def test_a_damaged_file_gives_sound_boxes_or_a_clear_error(tmp_path, layout):
    writer, rng = LAYOUTS[layout][0], random.Random(layout)
    source, read = writer(tmp_path / "set", random_objects(0, point_count=2)), 0
    pieces = [b"", b"-", b"nan", b"inf", b"1e999", b"9" * 30, b'"', b"\n", b"null", b"[]", b"\xff"]
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 12))):
        clean = (file := rng.choice(label_files(tmp_path))).read_bytes()
        word = rng.choice([*re.finditer(rb"[\w.]+|\W|$", clean)])
        file.write_bytes(clean[: word.start()] + rng.choice(pieces) + clean[word.end() :])
        try:
            boxes = sources.source_of(source, "--per-image").samples.boxes
        except LoaderError as error:
            assert str(tmp_path) in str(error)
        else:
            sizes = boxes.records["box"][:, 2:] - boxes.records["box"][:, :2]
            assert np.isfinite(sizes).all() and (sizes >= 0).all()
            assert (boxes.records["label"] >= 0).all()
            read += 1
        file.write_bytes(clean)
    assert read
