"""The checks of boxes, rows that are grouped by image, and Hugging Face's `objects`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from loader_client import LoaderError
from loader_server.cli import check, preview
from loader_server.cli import flags as command_line
from tests.support import annotations, data, sources
from tests.support.annotations import NAMES, Known, boxes_of, corners, per_image, write
from tests.support.sources import advice, refusal, source_of

OBJECTS = annotations.random_objects(0)
LABELS = [[known.label for known in listed] for listed in OBJECTS.values()]


def bad_yolo(folder):
    rows = ["0 .5 .5 0 .5", "0 .5 .5 -.2 .5", "0 nan .5 .2 .5", "0 .5 .5", "0 50 40 20 20"]
    write(annotations.yolo(folder, OBJECTS) / "classes.txt", NAMES)
    write(folder / "labels/b.txt", [*rows, "-1 .5 .5 .2 .2", "3 .5 .5 .2 .2"])
    return [folder], [f"b.txt:{line}:" for line in range(1, 8)]


def bad_voc(folder):
    boxes = [9, 9, 9, 20], [30, 9, 9, 20], [1, 1, float("inf"), 9], [1, 1, "x", 9]
    annotations.voc(folder, OBJECTS | {"b": [Known(0, box) for box in boxes]})
    return [folder], [f"b.xml:{line}:" for line in range(2, 6)]


def bad_coco(folder):
    content, boxes = annotations.coco_content(OBJECTS), ([5, 5, 0, 9], [5, 5, -3, 9], [1, 2])
    content["annotations"][:0] = [{"image_id": 8, "category_id": 0, "bbox": box} for box in boxes]
    return [annotations.coco(folder, content)], [f".json:{number}:" for number in range(1, 4)]


def bad_csv(folder):
    boxes = [5, 5, 5, 9], [9, 5, 5, 9], ["inf", 1, 2, 3], [1, "", 2, 3]
    file = annotations.csv(folder, OBJECTS | {"b": [Known(0, box) for box in boxes]})
    return [file, "--per-image"], [f"boxes.csv:{line}:" for line in range(5, 9)]


@pytest.mark.parametrize("writer", [bad_yolo, bad_voc, bad_coco, bad_csv])
def test_a_bad_box_is_dropped_and_counted_and_its_image_stays(tmp_path, writer):
    words, places = writer(tmp_path / "set")
    dropped = list(map(str, source_of(*words).samples.dropped))
    assert [sum(place in problem for problem in dropped) for place in places] == [1] * len(dropped)
    with sources.store_of(*words) as store:
        assert per_image(store, "box") == corners(OBJECTS) and not store.description.skipped
        assert f"{len(places)} boxes are dropped" in str(*store.description.of_skipped)
    with pytest.raises(LoaderError, match="Without --strict"):
        data.build(sources.spec_of(*words), tmp_path / "strict", strict=True)


def test_a_store_keeps_its_dropped_boxes_for_check(tmp_path, capsys):
    (source,), places = bad_yolo(tmp_path / "set")
    data.build(source, tmp_path / "store").close()
    assert check.run(command_line.parse(["check", "--store", str(tmp_path / "store")])[1]) == 0
    assert capsys.readouterr().out.count("The box is dropped.") == len(places)
    assert check.run(command_line.parse(["check", "--list", str(source), "--strict"])[1]) == 2


def test_preview_draws_the_names_of_the_boxes(tmp_path):
    drawn, source, out = [], annotations.yolo(tmp_path / "set", OBJECTS), tmp_path / "grid.png"
    for names in NAMES, NAMES, ["cat", "dog", "zebra"]:
        write(source / "classes.txt", names)
        words = ["preview", "--list", str(source), "--workers", "1", "--out", str(out)]
        preview.run(command_line.parse(words)[1])
        with Image.open(out) as grid:
            drawn.append(grid.tobytes())
    assert drawn[0] == drawn[1] != drawn[2]


def test_past_ten_thousand_boxes_an_image_is_refused(tmp_path):
    def with_boxes(count):
        return annotations.coco(tmp_path, annotations.coco_content({"a": OBJECTS["a"][:1] * count}))

    assert source_of(with_boxes(10_000)).samples.boxes.counts.tolist() == [10_000]
    assert "a.png has 10,001 boxes, past the limit" in refusal(source_of, with_boxes(10_001))


def test_a_validation_set_is_numbered_like_its_training_set(tmp_path):
    train = annotations.voc(tmp_path / "train", OBJECTS)
    val = annotations.voc(tmp_path / "val", {"a": OBJECTS["a"][1:2]})
    names = write(tmp_path / "names.txt", ["ant", "bee", "dog"])
    for flags, label in ([], 0), (["--like", train], 1), (["--classes", names], 2):
        assert boxes_of(val, *flags, key="label") == [[label]]


def test_rows_of_one_image_are_grouped_wherever_they_stand(tmp_path):
    annotations.images(tmp_path, "ab")
    rows = ["a.png,dog,1,2,3,4,0.5,7", "b.png,cat,1,1,9,9,0.2,8", "./a.png,cat,5,6,7,8,0.1,7"]
    file = write(tmp_path / "boxes.csv", ["file,class,xmin,ymin,xmax,ymax,score,weight", *rows])
    with sources.store_of(file, "--per-image") as store:
        assert per_image(store, "label") == [[1, 0], [0]]
        assert store.column("values").tolist() == [[7], [8]]


def test_fractions_where_pixels_belong_are_refused_until_a_flag_says_so(tmp_path):
    content = annotations.coco_content(OBJECTS)
    for annotation in content["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["bbox"] = [x / 100, y / 80, width / 100, height / 80]
    file = annotations.coco(tmp_path, content)
    assert boxes_of(file, *advice(refusal(source_of, file))[0]) == corners(OBJECTS)


def hugging_face_rows(as_lists=True):
    for stem, listed in OBJECTS.items():
        objects = [
            {"id": n, "area": 1.5, "bbox": [x, y, right - x, bottom - y], "category": label}
            for n, (label, (x, y, right, bottom), *_) in enumerate(listed)
        ]
        lists = {key: [x[key] for x in objects] for key in ("id", "area", "bbox", "category")}
        yield {"file_name": f"{stem}.png", "objects": lists if as_lists else objects}


def as_jsonl(folder, rows):
    return write(folder / "metadata.jsonl", map(json.dumps, rows)).parent


def as_metadata_parquet(folder, rows):
    pq.write_table(pa.Table.from_pylist(rows), folder / "metadata.parquet")
    return folder


def as_shard(folder, rows):
    for row in rows:
        file = folder / row.pop("file_name")
        row["image"] = {"bytes": file.read_bytes(), "path": file.name}
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet", row_group_size=1)
    return folder / "train.parquet"


@pytest.mark.parametrize("as_lists", [True, False])
@pytest.mark.parametrize("writer", [as_jsonl, as_metadata_parquet, as_shard])
def test_hugging_faces_objects_need_only_the_form_of_their_boxes(tmp_path, writer, as_lists):
    annotations.images(tmp_path, OBJECTS)
    source = writer(tmp_path, list(hugging_face_rows(as_lists)))
    assert ["--assume", "box=xywh"] in advice(refusal(source_of, source))
    with sources.store_of(source, "--assume", "box=xywh") as store:
        assert (per_image(store, "box"), per_image(store, "label")) == (corners(OBJECTS), LABELS)


def test_lists_of_different_lengths_skip_their_sample(tmp_path):
    annotations.images(tmp_path, OBJECTS)
    rows = list(hugging_face_rows())
    rows[0]["objects"]["category"].pop()
    with sources.store_of(as_jsonl(tmp_path, rows), "--assume", "box=xywh") as store:
        assert per_image(store, "label") == LABELS[1:] and store.description.skipped == 1


@pytest.mark.parametrize("words", [[], ["--column", "iscrowd=attributes"]])
def test_a_column_that_differs_among_an_images_boxes_is_left_out_unless_asked_for(tmp_path, words):
    annotations.images(tmp_path, "a")
    rows = ["a.png,cat,1,2,5,6,1,.5,7", "a.png,dog,1,2,8,9,0,.9,7"]
    file = write(tmp_path / "a.csv", ["file,class,xmin,ymin,xmax,ymax,iscrowd,score,age", *rows])
    with sources.store_of(file, "--per-image", *words) as store:
        assert per_image(store, "crowd") == [[True, False]]
        assert store.column("values").tolist() == [[7]]
    assert "score differs" in refusal(source_of, file, "--per-image", "--column", "score=values")


def test_boxes_without_any_class_have_class_0(tmp_path):
    annotations.images(tmp_path, "a")
    image = "<image file='a.png'><box left='1' top='2' width='3' height='4'/></image>"
    file = write(tmp_path / "a.xml", [f"<dataset><images>{image}</images></dataset>"])
    with sources.store_of(file, "--per-image") as store:
        assert per_image(store, "label") == [[0]]
