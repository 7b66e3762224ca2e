import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.ops import box_convert

from loader_client import LoaderError
from loader_server import build_store
from loader_server.store import pool
from loader_server.store.folder import open_store
from loader_server.store.pool import Runner, _build_all
from tests.support import data

IMAGE = data.picture(0, 100, 80)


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

    store = build_store(Kinds(), tmp_path / "store", classes=["cat", "dog"], workers=1)
    assert (data.levels(store, []) == pixels).all()
    assert data.render(store, [])["label"].tolist() == [1, 0, 1, 0, 1, 0, 1]
    build_store(((255 - pixels, 3) for _ in range(2)), store)
    assert (data.levels(store, []) == 255 - pixels).all()


@pytest.mark.parametrize(
    ("sample", "options", "words"),
    [
        ({"img": 1}, {}, "Sample 0: .* 'image'"),
        ({"image": b"", "index": 1}, {}, "Sample 0: 'index': .* another use"),
        ((np.zeros((2, 4, 4, 3)), 0), {}, "pixels must be H x W, H x W x C or C x H x W"),
        ({"image": b"", "label": 0.5}, {}, "values"),
        ({"image": b"", "values": [1]}, {"value_names": "ab"}, "must name each"),
        (
            {"image": b"", "boxes": [[1, 2, 3, 4]], "box": [1, 2, 3, 4]},
            {},
            "beside a list of boxes",
        ),
        ({"image": b"", "boxes": [[1, 2, 3, 4]] * 10_001}, {}, "past the limit of 10,000"),
        ({"image": IMAGE, "landmarks": [[0.2, 0.3], [0.6, 0.3]]}, {}, "coordinates=fractions"),
        ((b"", 0), {"blank": "inf"}, "--blank must be"),
        ({"image": b"", "landmarks": np.zeros((3, 3))}, {}, "K x 2"),
        ((b"", 0), {"max_size": 3}, "no option max_size"),
        ((b"", 0), {}, "sample 0 is empty"),
    ],
)
def test_build_store_says_what_is_wrong(tmp_path, sample, options, words):
    with pytest.raises(LoaderError, match=words):
        build_store([sample], tmp_path / "store", **options)


def test_workers_read_the_spool(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "Runner", Runner)
    monkeypatch.setattr(pool, "_build_all", _build_all)
    assert (data.levels(build_store([(IMAGE, 0)], tmp_path / "s", workers=1), []) == IMAGE).all()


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


def batch_of(samples, folder, **options):
    return data.render(build_store(samples, folder / "store", workers=1, **options), [])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**53 + 1, "int64"),
        (np.uint8(3), "int64"),
        (torch.tensor(3, dtype=torch.int32), "int64"),
        (True, "bool"),
        (np.float16(0.5), "float16"),
        ([[1, 2]], "int64"),
        (np.arange(6, dtype=">u2").reshape(3, 2).T, "uint16"),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "float32"),
    ],
)
def test_any_other_key_is_a_field(tmp_path, value, dtype):
    batch = batch_of([{"image": IMAGE, "extra": value}], tmp_path)
    assert batch["extra"].dtype == dtype
    assert batch["extra"].tolist() == [value.tolist() if hasattr(value, "tolist") else value]


def test_texts_and_float_targets_are_served_as_torch_collates_them(tmp_path):
    for number, target in enumerate((25.0, 0.1, torch.tensor([3.0]), np.eye(7, 2, dtype="f2"))):
        store = build_store([(IMAGE, target)] * 2, tmp_path / str(number), workers=1)
        wanted, served = torch.utils.data.default_collate([target] * 2), data.render(store, [])
        torch.testing.assert_close(torch.from_numpy(served["target"]), wanted, rtol=0, atol=0)
    texts = [" two\nlines ", "", "12", "caf\udce9"]
    store = build_store([{"image": IMAGE, "note": x} for x in texts], tmp_path / "texts", workers=1)
    assert data.render(store, [])["note"] == [*texts[:3], "caf\\udce9"]


def test_random_labels_come_back(tmp_path):
    rng, count = np.random.default_rng(0), 6
    given = {
        "landmarks": rng.integers(0, 3, (count, 4, 2)) * 20.0,
        "label": rng.integers(0, 3, count),
        "attributes": rng.integers(0, 2, (count, 3)),
        "values": rng.normal(size=(count, 2)).astype(np.float32),
        "box": rng.integers(1, 30, (count, 2, 2)).cumsum(axis=1).reshape(count, 4),
        "mask": rng.integers(0, 300, (count, 80, 100)),
        "labelled": rng.random((count, 4)) < 0.8,
    }
    given["landmarks"] = given["landmarks"] * given["labelled"][..., None]
    samples = [
        {key: column[row] for key, column in given.items()}
        | {"image": IMAGE, "split": ["val", "test"][row % 2], "path": f"name {row}"}
        for row in range(count)
    ]
    options = {"landmark_scheme": "none", "mask_values": "index", "value_names": ["age", 2]}
    batch = batch_of(samples, tmp_path, classes=["a", "b", "c"], **options)
    batch["labelled"] = batch["visible"]
    assert all(np.array_equal(batch[key], column) for key, column in given.items())
    with open_store(tmp_path / "store") as store:
        assert store.splits().tolist() == [1, 2] * 3 and store.name_of(5) == "name 5"
        assert store.schema.get("values").names == ("age", "2")
        assert store.schema.get("label").names == ("a", "b", "c")


@pytest.mark.parametrize(("blank", "served"), [(None, [1]), ("nan", [1, np.nan]), (-1, [1, -1])])
def test_a_nan_is_a_blank(tmp_path, blank, served):
    samples = [{"image": IMAGE, "values": [value]} for value in (1, np.nan)]
    with open_store(build_store(samples, tmp_path / "store", blank=blank)) as store:
        is_blank = store.blanks_in("values") & ("values" in store.description.blanks)
        batch = data.render(store, [], np.flatnonzero(~is_blank))
    np.testing.assert_array_equal(batch["values"][:, 0], served)


def boxes_in(samples, folder):
    with open_store(build_store(samples, folder, workers=1, landmark_scheme="none")) as store:
        return store.all_boxes()


@pytest.mark.parametrize("form", ["XYXY", "XYWH", "CXCYWH"])
def test_bounding_boxes_state_their_format(tmp_path, form):
    corners = torch.tensor([[2.0, 4, 30, 50], [10, 10, 20, 21]])
    boxes = tv_tensors.BoundingBoxes(
        box_convert(corners, "xyxy", form.lower()), format=form, canvas_size=(80, 100)
    )
    target = {"boxes": boxes, "labels": torch.tensor([3, 1]), "iscrowd": [0, 1], "area": 1}
    found = boxes_in([(IMAGE, target), (IMAGE, {"image_id": 7})], tmp_path)
    assert found.counts.tolist() == [2, 0] and found.records["box"].tolist() == corners.tolist()
    assert found.records[["label", "crowd"]].tolist() == [(3, False), (1, True)]


def test_hugging_faces_objects_are_boxes_once_their_form_is_told(tmp_path):
    lists = {"bbox": np.array([[2, 4, 10, 20]]), "category": [3]}, {"bbox": [], "category": []}
    samples = [{"image": IMAGE, "objects": x, "width": 200, "height": 160} for x in lists]
    with pytest.raises(LoaderError, match="--assume box=xywh"):
        build_store(samples, tmp_path, workers=1)
    with open_store(build_store(samples, tmp_path, workers=1, assume="box=xywh")) as store:
        found = store.all_boxes()
    assert found.counts.tolist() == [1, 0] and found.records["label"].tolist() == [3]
    assert found.records["box"].tolist() == [[1, 2, 6, 12]]


@pytest.mark.parametrize("labels", [[None, 0, 1], [None, "zebra", "ant"]])
def test_a_class_or_a_text_may_be_none(tmp_path, labels):
    pairs = zip(labels, ["one", None, "three"], strict=True)
    samples = [{"image": IMAGE, "label": label, "caption": text} for label, text in pairs]
    with open_store(build_store(samples, tmp_path / "store", classes=["zebra", "ant"])) as store:
        assert store.description.blanks.keys() == {"label"}
        assert store.blanks_in("label").tolist() == [True, False, False]
        batch = data.render(store, [], [1, 2])
    assert batch["caption"] == ["", "three"] and batch["label"].tolist() == [0, 1]


def test_any_label_of_ours_may_be_none(tmp_path):
    labels = {"box": [1, 2, 30, 40], "landmarks": [[5, 6]], "values": [1.5, 2], "split": "val"}
    labels |= {"mask": np.eye(80, 100, dtype=np.uint8)}
    samples = [{"image": IMAGE, "depth": None} | x for x in (dict.fromkeys(labels), labels)]
    with open_store(build_store(samples, tmp_path / "store", workers=1)) as store:
        assert store.description.blanks.keys() == {"box", "landmarks", "values", "mask"}
        assert store.column("labelled").tolist() == [[False], [True]]
        assert store.splits().tolist() == [-1, 1]
        batch = data.render(store, [], [1])
    assert batch["values"].tolist() == [[1.5, 2]] and batch["mask"].sum() == 80


def test_hugging_face_s_objects_may_be_none(tmp_path):
    samples = [{"image": IMAGE, "objects": x} for x in (None, {"bbox": [[1, 2, 30, 40]]})]
    with open_store(build_store(samples, tmp_path / "s", assume=["box=xyxy"], workers=1)) as store:
        assert store.blanks_in("boxes").tolist() == [True, False]


def test_a_hugging_face_dataset_brings_the_names_of_its_classes(tmp_path):
    theirs = pytest.importorskip("datasets")
    features = theirs.Features(image=theirs.Image(), label=theirs.ClassLabel(names=["z", "7", "a"]))
    columns = {"image": [Image.fromarray(IMAGE)] * 3, "label": [2, 0, -1]}
    store = build_store(theirs.Dataset.from_dict(columns, features), tmp_path / "store", workers=1)
    with open_store(store) as opened:
        assert opened.schema.get("label").names == ("z", "7", "a")
        assert data.render(opened, [])["label"].tolist() == [2, 0, -1]
    build_store(theirs.Dataset.from_dict(columns, features), store, classes=["a", "z"], workers=1)
    assert data.render(store, [])["label"].tolist() == [0, 1, -1]


def test_torchvisions_datasets_for_detection(tmp_path):
    voc = tmp_path / "VOCdevkit/VOC2012"
    for name in "ab":
        data.save(voc / f"JPEGImages/{name}.jpg", IMAGE)
    sides = "<xmin>3</xmin><ymin>5</ymin><xmax>30</xmax><ymax>50</ymax>"
    cat = f"<object><name>cat</name><difficult>1</difficult><bndbox>{sides}</bndbox></object>"
    person = {"id": 1, "image_id": 0, "category_id": 0, "bbox": [2, 4, 28, 46], "ignore": 1}
    listed = [{"id": number, "file_name": f"{name}.jpg"} for number, name in enumerate("ab")]
    coco = {"images": listed, "annotations": [person | {"keypoints": [9, 8, 2, 7, 6, 0]}]}
    files = {
        "ImageSets/Main/train.txt": "a\nb\n",
        "Annotations/a.xml": f"<annotation>{cat}</annotation>",
        "Annotations/b.xml": "<annotation><folder>x</folder></annotation>",
        "coco.json": json.dumps(coco),
    }
    for name, text in files.items():
        (voc / name).parent.mkdir(parents=True, exist_ok=True)
        (voc / name).write_text(text)
    faces = [(IMAGE, {"bbox": torch.tensor(rows)}) for rows in ([[2, 4, 28, 46]], [])]
    of_coco = datasets.CocoDetection(voc / "JPEGImages", voc / "coco.json")
    for samples in faces, datasets.VOCDetection(tmp_path), of_coco:
        found = boxes_in(samples, tmp_path / "store")
        assert found.counts.tolist() == [1, 0] and found.records["box"].tolist() == [[2, 4, 30, 50]]
        assert found.records["crowd"].tolist() == [samples is not faces]
    assert found.records["points"].tolist() == [[[9, 8], [0, 0]]]
    assert found.records["labelled"].tolist() == [[True, False]]
