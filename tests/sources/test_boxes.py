"""Sets for detection as they are downloaded, each written from the same known boxes."""

import json
import os
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, tv_tensors

from loader_client import LoaderError
from loader_server import build_store
from loader_server.cli import check, preview
from loader_server.cli import flags as command_line
from loader_server.store.folder import open_store
from tests.sources.test_as_saved import mangled
from tests.support import data, sources
from tests.support.sources import confirming, table_of

NAMES = ["cat", "dog"]
# In images of 100 x 80: each box's class, corners and crowd flag.
KNOWN = {
    "a": [(1, [10, 20, 50, 60], 0), (0, [0, 0, 100, 8], 1)],
    "b": [],
    "c": [(0, [5, 4, 25, 44], 0)],
}
CORNERS = [[box for _, box, _ in own] for own in KNOWN.values()]
CLASSES = [[label for label, _, _ in own] for own in KNOWN.values()]
CROWDS = [[bool(flag) for *_, flag in own] for own in KNOWN.values()]


def write(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    return sources.write(file.parent, lines, file.name)


def images(folder, names="abc"):
    sources.images(folder, " ".join(f"{name}.png" for name in names))


def each(table, key):
    parts = np.split(table.boxes.records[key], table.boxes.counts.cumsum()[:-1])
    return [(part.round(3) if part.dtype.kind == "f" else part).tolist() for part in parts]


def yolo_rows(own):
    return [
        f"{x} {(a + c) / 200} {(b + d) / 160} {(c - a) / 100} {(d - b) / 80}"
        for x, (a, b, c, d), _ in own
    ]


def yolo(folder, of_images="images", of_labels="labels"):
    images(folder / of_images)
    for name, own in KNOWN.items():
        write(folder / of_labels / f"{name}.txt", yolo_rows(own))
    return folder


def yolo_yaml(folder):
    lines = [
        "path: /home/else/pets  # root",
        "train: images/train",
        "test:",
        "names:",
        "  0: cat",
        "  1: dog",
    ]
    return write(yolo(folder, "images/train", "labels/train") / "pets.yaml", lines)


def roboflow(folder):
    write(folder / "data.yaml", ["train: ../train/images", "nc: 2", "names: ['cat', 'dog']"])
    return yolo(folder, "train/images", "train/labels")


def darknet(folder):
    write(folder / "obj.names", NAMES)
    return write(yolo(folder, "obj", "obj") / "train.txt", [f"obj/{name}.png" for name in KNOWN])


def label_img(folder):
    write(folder / "classes.txt", NAMES)
    return yolo(folder, "", "")


def voc_lines(name, own, size=(100, 80)):
    def corners(box):
        tags = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        return f"<bndbox>{''.join(f'<{tag}>{value}</{tag}>' for tag, value in tags)}</bndbox>"

    hand = f"<part><name>hand</name>{corners([1, 1, 2, 2])}</part>"
    objects = [
        f"<object>{hand}<name>{NAMES[x]}</name><difficult>{flag}</difficult>"
        f"{corners([a + 1, b + 1, c, d])}</object>"
        for x, (a, b, c, d), flag in own
    ]
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return [f"<annotation><filename>{name}.png</filename>{sides}", *objects, "</annotation>"]


def voc(folder, of_images="JPEGImages", of_labels="Annotations"):
    images(folder / of_images)
    for name, own in KNOWN.items():
        write(folder / of_labels / f"{name}.xml", voc_lines(name, own))
    return folder


def voc_devkit(folder):
    sources.images(voc(folder / "VOC2012") / "SegmentationClass", "a.png")
    return folder


def coco_document(**more):
    annotations = [
        {"image_id": at, "category_id": x, "bbox": [a, b, c - a, d - b], "iscrowd": flag} | more
        for at, own in enumerate(KNOWN.values())
        for x, (a, b, c, d), flag in own
    ]
    return {
        "images": [
            {"id": at, "file_name": f"{x}.png", "width": 100, "height": 80}
            for at, x in enumerate(KNOWN)
        ],
        "annotations": annotations[::-1][:1] + annotations[:-1],
        "categories": [{"id": at, "name": name} for at, name in enumerate(NAMES)],
    }


def coco(folder, document=None):
    images(folder / "val2017")
    return write(
        folder / "annotations/instances_val2017.json", [json.dumps(document or coco_document())]
    )


def coco_polygons(folder):
    document = coco_document()
    for annotation in document["annotations"]:
        x, y, width, height = annotation.pop("bbox")
        annotation["segmentation"] = [
            [x, y + 1, x + 1, y, x + 2, y + 2],
            [x + width, y + height] * 3,
        ]
    return coco(folder, document)


def wider(folder):
    images(folder / "WIDER_val/images/0--Parade")
    lines = []
    for name, own in KNOWN.items():
        rows = [f"{a} {b} {c - a} {d - b} 2 0 0 {flag} 1 0 " for _, (a, b, c, d), flag in own]
        lines += [f"0--Parade/{name}.png", len(own), *(rows or ["0 " * 10])]
    return write(folder / "wider_face_split/wider_face_val_bbx_gt.txt", lines)


def retinaface(folder):
    images(folder / "images")
    lines = []
    for name, own in KNOWN.items():
        lines += [f"# {name}.png"]
        lines += [
            f"{a} {b} {c - a} {d - b} {f'{a + 1} {b + 1} 0.0 ' * 4}-1 -1 -1 0.9"
            for _, (a, b, c, d), _ in own
        ]
    return write(folder / "label.txt", lines)


def csv(folder, header="filename,width,height,class,xmin,ymin,xmax,ymax,iscrowd,area"):
    images(folder)
    rows = [
        f"{name}.png,100,80,{NAMES[x]},{a},{b},{c},{d},{flag},{(c - a) * (d - b)}"
        for name, own in KNOWN.items()
        for x, (a, b, c, d), flag in own
    ]
    return write(folder / "boxes.csv", [header, rows[0], "b.png,100,80,,,,,,,", rows[2], rows[1]])


def cvat(folder):
    images(folder / "images")
    lines = ["<annotations>"]
    for name, own in KNOWN.items():
        lines += [f'<image name="{name}.png" width="100" height="80">']
        lines += [
            f'<box label="{NAMES[x]}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>'
            for x, (a, b, c, d), _ in own
        ]
        lines += ["</image>"]
    return write(folder / "annotations.xml", [*lines, "</annotations>"])


def dlib(folder):
    images(folder)
    lines = ["<dataset><images>"]
    for name, own in KNOWN.items():
        boxes = (
            f"<box left='{a}' top='{b}' width='{c - a}' height='{d - b}' ignore='{flag}'>"
            f"<label>{NAMES[x]}</label></box>"
            for x, (a, b, c, d), flag in own
        )
        lines += [f"<image file='{name}.png'>", *boxes, "</image>"]
    return write(folder / "training.xml", [*lines, "</images></dataset>"])


# Each layout's writer, its flags, and which of names, classes and crowds it has.
LAYOUTS = {
    "yolo": (yolo, "", "classes"),
    "yolo's images": (
        lambda folder: yolo(folder, "images/val", "labels/val") / "images/val",
        "",
        "classes",
    ),
    "yolo_yaml": (yolo_yaml, "", "names classes"),
    "roboflow": (roboflow, "", "names classes"),
    "darknet": (darknet, "", "names classes"),
    "label_img": (label_img, "", "names classes"),
    "voc": (voc, "", "names classes crowds"),
    "voc beside": (lambda folder: voc(folder, "", ""), "", "names classes crowds"),
    "voc from kaggle": (
        lambda folder: voc(folder, "images", "annotations"),
        "",
        "names classes crowds",
    ),
    "voc's annotations": (lambda folder: voc(folder) / "Annotations", "", "names classes crowds"),
    "voc's ids": (
        lambda folder: write(voc(folder) / "ImageSets/Main/val.txt", KNOWN),
        "",
        "names classes crowds",
    ),
    "voc from fiftyone": (lambda folder: voc(folder, "data", "labels"), "", "names classes crowds"),
    "voc_devkit": (voc_devkit, "", "names classes crowds"),
    "coco": (coco, "", "names classes crowds"),
    "coco_polygons": (coco_polygons, "", "names classes crowds"),
    "wider": (wider, "", "crowds"),
    "retinaface": (retinaface, "--per-image", ""),
    "csv": (csv, "--per-image", "names classes crowds"),
    "csv with x1": (
        lambda x: csv(x, "image,width,height,label,x1,y1,x2,y2,difficult,score"),
        "--per-image",
        "names classes crowds",
    ),
    "cvat": (cvat, "--per-image", "names classes"),
    "dlib": (dlib, "--per-image", "names classes crowds"),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.rstrip().encode("utf-16"),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_known_boxes_and_no_warning(tmp_path, layout, saving):
    writer, flags, has = LAYOUTS[layout]
    source = writer(tmp_path / "set")
    for file in (tmp_path / "set").rglob("*.*"):
        if file.suffix != ".png" and file.is_file():
            file.write_bytes(SAVINGS[saving](file.read_text()))
    table = table_of(source, *flags.split())
    assert (table.warnings, table.problems, table.dropped) == ([], [], [])
    assert [path[-5:] for path in table.paths] == ["a.png", "b.png", "c.png"]
    assert each(table, "box") == CORNERS and not table.columns.keys() & {
        "label",
        "box",
        "landmarks",
    }
    assert each(table, "label") == (CLASSES if "classes" in has else [[0, 0], [], [0]])
    assert each(table, "crowd") == (CROWDS if "crowds" in has else [[False] * 2, [], [False]])
    assert "names" not in has or table.names["boxes"] == NAMES


@pytest.mark.parametrize("layout", LAYOUTS)
def test_check_names_the_classes_and_its_flags_and_like_keep_the_reading(tmp_path, capsys, layout):
    writer, flags, has = LAYOUTS[layout]
    source = writer(tmp_path / "set")
    words = ["check", "--list", str(source), "--workers", "1", "--json", *flags.split()]
    assert check.run(command_line.parse(words)[1]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["boxes"]["in all"] == 3 and not report["warnings"]
    assert "names" not in has or report["classes"] == {"cat": 2, "dog": 1}
    for table in (
        table_of(source, *report["flags"]),
        sources.source(source, like=source, per_image=bool(flags)).table,
    ):
        assert (each(table, "box"), table.warnings) == (CORNERS, [])


def test_splits_come_from_the_yaml_the_folders_or_the_image_sets(tmp_path):
    for split in "train", "val":
        yolo(tmp_path / "yolo", f"images/{split}", f"labels/{split}")
    write(tmp_path / "yolo/val.txt", ["./images/val/c.png"])
    file = write(tmp_path / "yolo/own.yml", ["train: [images/train]", "val: val.txt", "test: gone"])
    assert table_of(tmp_path / "yolo").splits.tolist() == [0, 0, 0, 1, 1, 1]
    table = table_of(file)
    assert table.splits.tolist() == [0, 0, 0, 1] and "'test: gone'" in str(*table.warnings)
    for name, ids in {"train": "a", "val": "c", "trainval": "ac"}.items():
        write(voc(tmp_path / "voc") / f"ImageSets/Main/{name}.txt", ids)
    assert table_of(tmp_path / "voc").splits.tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("row", "lines", "points", "said"),
    [
        ("0 .5 .5 .5 .5 .3 .5 2 0 0 0 .6 .25 1", [], [[30, 40], [0, 0], [60, 20]], ""),
        ("0 .5 .5 .5 .5 .3 .5 0 0 .6 .25", ["kpt_shape: [3, 2]"], [[30, 40], [0, 0], [60, 20]], ""),
        (
            "0 .5 .5 .5 .5 .3 .5 0 0 .6 .25",
            [],
            [[30, 40], [0, 0], [60, 20]],
            "--assume yolo=polygon",
        ),
        ("0 .25 .25 .75 .3 .7 .75 .3 .6", [], [], ""),
        ("0,0.5,0.5,0.5,0.5", [], [], ""),
        ("0\t0,5\t0,5\t0,5\t0,5", [], [], ""),
        ("0.0 5e-1 0.5 0.5 0.5 0.93", [], [], "a score, an angle"),
        ("0 50 40 50 40", [], [], "read as pixels"),
    ],
)
def test_a_yolo_row_is_a_box_a_pose_or_a_polygon(tmp_path, row, lines, points, said):
    images(tmp_path / "images", "a")
    write(tmp_path / "labels/a.txt", [row])
    write(tmp_path / "data.yaml", ["train: images", *lines])
    table = table_of(tmp_path)
    assert (each(table, "box"), each(table, "points")) == ([[[25, 20, 75, 60]]], [[points]])
    assert each(table, "labelled") == [[[any(point) for point in points]]]
    assert [said in warning for warning in table.warnings] == [True] * bool(said)
    assert not said or not table_of(tmp_path, *confirming(*table.warnings)).warnings


def test_yolos_flip_idx_gives_the_mirror_pairs(tmp_path):
    images(tmp_path / "images", "a")
    write(tmp_path / "labels/a.txt", ["0 .5 .5 .5 .5 .3 .5 2 .7 .5 2 .5 .3 2"])
    file = write(
        tmp_path / "data.yaml", ["train: images", "kpt_shape: [3, 3]", "flip_idx: [1, 0, 2]"]
    )
    with sources.store_of(file) as store:
        assert store.description.mirror.order == [1, 0, 2]


def test_cocos_keypoints_are_each_boxs_under_per_image(tmp_path):
    file = coco(tmp_path, coco_document(keypoints=[11, 21, 2, 0, 0, 0]))
    table = table_of(file, "--per-image")
    assert each(table, "box") == CORNERS and each(table, "points")[2] == [[[11, 21], [0, 0]]]
    assert each(table, "labelled")[2] == [[True, False]]


def test_points_beside_images_and_class_folders_are_read_as_before(tmp_path):
    for folder, row in {
        "flat": "0 0.5 0.25 0.5 0.75 0.5",
        "pets/cat": "0 .5 .5 .5 .5",
        "pets/dog": "",
    }.items():
        images(tmp_path / folder, "a")
        write(tmp_path / folder / "a.txt", [row])
    assert table_of(tmp_path / "flat").keys == ["image", "landmarks"]
    assert table_of(tmp_path / "pets").keys == ["image", "label"]


def bad_yolo(folder):
    rows = [
        "0 .5 .5 0 .5",
        "0 .5 .5 -.2 .5",
        "0 nan .5 .2 .5",
        "0 .5 .5",
        "0 50 40 20 20",
        "-1 .5 .5 .2 .2",
    ]
    write(yolo(folder) / "labels/b.txt", rows)
    return folder, "", [f"b.txt:{line}" for line in range(1, 7)]


def bad_voc(folder):
    own = [
        (0, [9, 9, 9, 20], 0),
        (0, [30, 9, 9, 20], 0),
        (0, [1, 1, "inf", 9], 0),
        (0, [1, 1, "x", 9], 0),
    ]
    write(voc(folder) / "Annotations/b.xml", voc_lines("b", own))
    return folder, "", [f"b.xml:{line}" for line in range(2, 6)]


def bad_coco(folder):
    document = coco_document()
    boxes = [5, 5, 0, 9], [5, 5, -3, 9], [5, 5, float("nan"), 9], [1, 2]
    document["annotations"] += [{"image_id": 1, "category_id": 0, "bbox": box} for box in boxes]
    return coco(folder, document), "", [f"annotation {number}" for number in range(4, 8)]


def bad_csv(folder):
    file = csv(folder)
    rows = [f"b.png,100,80,cat,{box},0,1" for box in ("5,5,5,9", "9,5,5,9", "inf,1,2,3", "1,,2,3")]
    write(file, file.read_text().splitlines() + rows)
    return file, "--per-image", [f"boxes.csv:{line}" for line in range(6, 10)]


def bad_wider(folder):
    file = wider(folder)
    write(file, file.read_text().replace("0\n" + "0 " * 10, "2\n5 5 0 0\n5 5 -1 4").splitlines())
    return file, "", [".txt:7", ".txt:8"]


@pytest.mark.parametrize("writer", [bad_yolo, bad_voc, bad_coco, bad_csv, bad_wider])
def test_a_bad_box_is_dropped_and_counted_and_its_image_stays(tmp_path, writer):
    source, flags, places = writer(tmp_path / "set")
    table = table_of(source, *flags.split())
    assert each(table, "box") == CORNERS and not table.problems and not table.warnings
    assert all(sum(place in str(box) for box in table.dropped) == 1 for place in places)
    with sources.store_of(source, *flags.split()) as store:
        (warning,) = store.description.of_skipped
        assert f"{len(places)} boxes are dropped" in warning and places[0] in warning
        assert (len(store), store.description.skipped) == (3, 0)
    with pytest.raises(LoaderError, match="Without --strict, this box is dropped"):
        data.build(sources.spec_of(source, *flags.split()), tmp_path / "strict", strict=True)


def notes_of(source, *flags):
    with sources.store_of(source, *flags) as store:
        return store.description.notes


def test_fractions_where_pixels_belong_get_a_warning(tmp_path):
    document = coco_document()
    for annotation in document["annotations"]:
        annotation["bbox"] = (np.array(annotation["bbox"]) / (100, 80, 100, 80)).tolist()
    table = table_of(file := coco(tmp_path, document))
    assert each(table, "box") == CORNERS and "fractions" in str(*table.warnings)
    assert not notes_of(file, *confirming(*table.warnings))
    document["annotations"][1:] = coco_document()["annotations"][1:]
    assert "fractions" in str(*notes_of(coco(tmp_path, document)))


def test_a_class_past_the_names_gets_a_warning_and_stays(tmp_path):
    roboflow(tmp_path)
    write(tmp_path / "train/labels/b.txt", ["0 .5 .5 .5 .5", "3 .5 .5 .5 .5"])
    table = table_of(tmp_path)
    assert "b.txt:2" in str(*table.warnings) and "class 3" in table.warnings[0]
    assert each(table, "label")[1] == [0, 3] and table.names["boxes"] == [*NAMES, "2", "3"]


def test_a_stated_size_that_is_not_the_files_gets_a_warning(tmp_path):
    write(voc(tmp_path / "set") / "Annotations/c.xml", voc_lines("c", KNOWN["c"], (200, 160)))
    (warning,) = notes_of(tmp_path / "set")
    assert "c.png is not of the size that the annotation states" in warning


def test_label_files_and_images_without_each_other_are_told_of(tmp_path):
    images(voc(tmp_path) / "JPEGImages", "d")
    write(tmp_path / "Annotations/e.xml", voc_lines("e", KNOWN["c"]))
    write(tmp_path / "Annotations/a.xml", ["<annotation><object>"])
    table = table_of(tmp_path)
    assert (
        "d.png" in str(*table.warnings)
        and not table_of(tmp_path, *confirming(*table.warnings)).warnings
    )
    assert ["a.xml:2" in str(table.problems[0]), "e.xml" in str(table.problems[1])] == [True] * 2


def test_a_validation_set_is_numbered_like_its_training_set(tmp_path):
    images(val := tmp_path / "val", "a")
    write(val / "a.xml", voc_lines("a", KNOWN["a"][:1]))
    assert each(table_of(val), "label") == [[0]]
    assert each(sources.source(val, like=voc(tmp_path / "train")).table, "label") == [[1]]
    assert each(
        table_of(val, "--classes", write(tmp_path / "n.txt", ["x", "y", "dog"])), "label"
    ) == [[2]]


def test_past_ten_thousand_boxes_an_image_is_refused(tmp_path):
    write(yolo(tmp_path / "yolo") / "labels/b.txt", ["0 .5 .5 .5 .5"] * 10_000)
    assert table_of(tmp_path / "yolo").boxes.counts.tolist() == [2, 10_000, 1]
    write(tmp_path / "yolo/labels/b.txt", ["0 .5 .5 .5 .5"] * 10_001)
    document = coco_document()
    document["annotations"] += [{"image_id": 1, "bbox": [1, 1, 2, 2]}] * 10_001
    for source in tmp_path / "yolo", coco(tmp_path / "coco", document):
        with pytest.raises(LoaderError, match="b.png has 10001 boxes, past the limit of 10000"):
            table_of(source)


def test_an_edit_of_a_label_file_reaches_the_cached_store(tmp_path):
    source = voc(tmp_path / "set")
    for own in KNOWN["c"], KNOWN["a"]:
        write(source / "Annotations/b.xml", voc_lines("b", own))
        with sources.store_of(source) as store:
            assert store.all_boxes().counts.tolist() == [2, len(own), 1]


def stored(samples, folder, **options):
    with open_store(build_store(samples, folder, workers=1, **options)) as store:
        return type(
            "Stored", (), {"boxes": store.all_boxes(), "names": store.schema.get("boxes").names}
        )


def test_build_store_takes_torchvisions_datasets_and_targets(tmp_path):
    folder = voc(tmp_path / "VOCdevkit/VOC2012")
    write(folder / "ImageSets/Main/train.txt", KNOWN)
    for file in (folder / "JPEGImages").iterdir():
        file.rename(file.with_suffix(".jpg"))
    plain, picture = datasets.VOCDetection(tmp_path), Image.new("RGB", (100, 80))
    annotations = coco_document()["annotations"]
    centred = [
        tv_tensors.BoundingBoxes(
            torch.tensor([[(a + c) / 2, (b + d) / 2, c - a, d - b] for a, b, c, d in own]).reshape(
                -1, 4
            ),
            format="CXCYWH",
            canvas_size=(80, 100),
        )
        for own in CORNERS
    ]
    for at, samples in enumerate(
        [
            plain,
            [(picture, [x for x in annotations if x["image_id"] == at]) for at in range(3)],
            [
                (
                    picture,
                    {"boxes": boxes, "labels": torch.tensor(labels), "iscrowd": flags, "area": 1},
                )
                for boxes, labels, flags in zip(centred, CLASSES, CROWDS, strict=True)
            ],
        ]
    ):
        found = stored(samples, tmp_path / f"store{at}")
        assert [each(found, key) for key in ("box", "label", "crowd")] == [CORNERS, CLASSES, CROWDS]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ({"boxes": [1, 2, 3, 4]}, "N x 4"),
        ({"boxes": [[1, 2, 3, 4]], "box_labels": [1, 2]}, "a value for each of the 1 boxes"),
        ({"boxes": [[1, 2, 3, 4]], "box_labels": [0.5]}, "whole numbers or names"),
        ({"box_labels": [1]}, "box_labels needs boxes"),
        ({"boxes": [[1, 2, 3, 4]], "box": [1, 2, 3, 4]}, "cannot also have box"),
        ({"boxes": [[1, 2, 3, 4]] * 10_001}, "past the limit of 10000"),
    ],
)
def test_build_store_refuses_boxes_that_it_cannot_read(tmp_path, labels, said):
    with pytest.raises(LoaderError, match=said):
        build_store([{"image": np.zeros((8, 8, 3), np.uint8)} | labels], tmp_path, workers=1)


def test_labels_of_images_that_a_yaml_does_not_list_are_left_in_peace(tmp_path):
    write(yolo(tmp_path) / "some.txt", ["./images/c.png"])
    table = table_of(write(tmp_path / "data.yaml", ["train: some.txt"]))
    assert (each(table, "box"), table.problems, table.warnings) == (CORNERS[2:], [], [])


def test_a_whole_folder_without_label_files_is_warned_of(tmp_path):
    yolo(yolo(tmp_path, "images/train", "labels/train"), "images/val", "labels/valid")
    assert "images/val/a.png" in str(*table_of(tmp_path).warnings)
    with pytest.raises(LoaderError, match="no image has a .xml file"):
        table_of(tmp_path, "--format", "voc")


def test_two_images_of_one_id_are_refused(tmp_path):
    document = coco_document()
    document["images"][2]["id"] = 0
    with pytest.raises(LoaderError, match="a.png and c.png both have the id 0"):
        table_of(coco(tmp_path, document))


@pytest.mark.parametrize(
    ("row", "box", "said"),
    [
        ("0 .2 .2 .8 .2 1 .5 1 1 0 1", [0, 16, 100, 80], ""),
        ("0 0 0 1 0 1 1 0 1 0 0", [0, 0, 100, 80], ""),
        ("0 .5 .5 .2 .4 .9 1", [40, 24, 60, 56], "may be a triangle"),
        ("0 .5 .5 .2 .4 .5 .5 1 .45 .4 1", [40, 24, 60, 56], "may be a polygon"),
    ],
)
def test_a_polygon_on_the_images_edge_is_no_pose(tmp_path, row, box, said):
    images(tmp_path / "images", "a")
    write(tmp_path / "labels/a.txt", [row])
    table = table_of(tmp_path)
    assert each(table, "box") == [[box]] and [said in x for x in table.warnings] == [True] * bool(
        said
    )
    told = table_of(tmp_path, *confirming(*table.warnings)) if said else table
    assert (each(told, "box"), told.warnings) == ([[box]], [])


def test_points_in_pixels_beside_a_box_in_fractions_are_told_of(tmp_path):
    write(yolo(tmp_path) / "labels/b.txt", ["0 .5 .5 .4 .4 40 30 2 60 30 2"])
    assert "b.txt:1: images/b.png: a row seems to hold pixels" in str(*table_of(tmp_path).dropped)


def test_classes_as_floats_and_names_in_gbk_are_read(tmp_path):
    write(label_img(tmp_path) / "b.txt", ["1.000e+00 .5 .5 .5 .5"])
    (tmp_path / "classes.txt").write_bytes("老虎\n狗\n".encode("gbk"))
    assert "--assume encoding" in str(*table_of(tmp_path).warnings)
    table = table_of(tmp_path, "--assume", "encoding=gbk")
    assert (each(table, "label")[1], table.names["boxes"], table.warnings) == (
        [1],
        ["老虎", "狗"],
        [],
    )
    lines = ["<?xml version='1.0' encoding='GBK'?>", *voc_lines("c", KNOWN["c"])]
    file = voc(tmp_path / "voc") / "Annotations/c.xml"
    file.write_bytes("".join(lines).replace("cat", "猫").encode("gbk"))
    assert table_of(file).names["boxes"] == ["猫"]


def test_advice_about_the_images_folder_works(tmp_path):
    voc(tmp_path, "pictures", "notes")
    with pytest.raises(LoaderError, match=f"--root {tmp_path}/pictures"):
        table_of(tmp_path / "notes")
    assert each(table_of(tmp_path / "notes", "--root", tmp_path / "pictures"), "box") == CORNERS
    with pytest.raises(LoaderError, match="without 'gone/' in front"):
        table_of(write(tmp_path / "train.txt", ["gone/pictures/a.png"]))


def test_a_csvs_other_columns_and_spellings_cost_no_box(tmp_path):
    images(tmp_path, "a")
    rows = [
        "file,name,xmin,ymin,xmax,ymax,score",
        "a.png,dog,1,2,3,4,0.5",
        "./a.png,cat,5,6,7,8,?",
        "a.png,cat,1,1,9,9,1",
    ]
    table = table_of(write(tmp_path / "boxes.csv", rows), "--per-image")
    assert (each(table, "label"), table.keys, table.warnings) == (
        [[1, 0, 0]],
        ["image", "boxes"],
        [],
    )


def test_a_store_keeps_its_dropped_boxes_for_check_and_for_strict(tmp_path, capsys):
    source, _, places = bad_yolo(tmp_path / "set")
    data.build(source, tmp_path / "store").close()
    assert check.run(command_line.parse(["check", "--store", str(tmp_path / "store")])[1]) == 0
    assert capsys.readouterr().out.count("The box is dropped.") == len(places)
    assert check.run(command_line.parse(["check", "--list", str(source), "--strict"])[1]) == 2
    with pytest.raises(LoaderError, match="Without --strict"):
        data.build(source, tmp_path / "store", strict=True)


def test_imagenets_class_folders_stay_classes_beside_its_annotations(tmp_path):
    for name in "n01", "n02":
        voc(tmp_path, f"Data/CLS-LOC/train/{name}", f"Annotations/CLS-LOC/train/{name}")
    source = tmp_path / "Data/CLS-LOC/train"
    assert table_of(source).keys == ["image", "label"]
    assert each(table_of(source, "--format", "voc"), "box") == CORNERS * 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("error")
def test_any_bytes_give_sound_boxes_or_a_clear_error(tmp_path, layout):
    (writer, flags, _), rng, read = LAYOUTS[layout], random.Random(layout), 0
    source = writer(tmp_path / "set")
    files = sorted(x for x in (tmp_path / "set").rglob("*.*") if x.suffix != ".png")
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 40))):
        clean = (file := rng.choice(files)).read_text()
        file.write_bytes(mangled(rng, clean))
        try:
            boxes = table_of(source, *flags.split()).boxes
        except LoaderError as error:
            assert str(tmp_path) in str(error)
        else:
            records = boxes.records if boxes else np.zeros(0, [("box", "f4", 4), ("label", "i8")])
            assert np.isfinite(records["box"]).all() and (records["label"] >= 0).all()
            assert (records["box"][:, 2:] >= records["box"][:, :2]).all()
            read += 1
        file.write_text(clean)
    assert read


def test_preview_draws_the_names_of_the_boxes(tmp_path):
    drawn, source = [], label_img(tmp_path / "set")
    for at, names in enumerate([NAMES, NAMES, ["cat", "zebra"]]):
        write(source / "classes.txt", names)
        words = ["preview", "--list", source, "--workers", 1, "--out", tmp_path / f"{at}.png"]
        preview.run(command_line.parse(list(map(str, words)))[1])
        drawn.append(np.asarray(Image.open(tmp_path / f"{at}.png")))
    assert np.array_equal(drawn[0], drawn[1]) and not np.array_equal(drawn[0], drawn[2])
