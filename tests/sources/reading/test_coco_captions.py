import json
import random

from pycocotools.coco import COCO

from loader_server.store.reader import names_of
from tests.support import data
from tests.support.sources import images, store_of


def captions_file(folder, annotations):
    images(folder / "val2017", "0.png 1.png 2.png", 8, 6)
    listed = [{"id": 10 + n, "file_name": f"{n}.png", "width": 8, "height": 6} for n in range(3)]
    (file := folder / "annotations/captions_val2017.json").parent.mkdir()
    file.write_text(json.dumps({"images": listed, "annotations": annotations}))
    return file


def test_each_caption_is_a_sample_as_pycocotools_has_it(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices('ab é"\n猫7', k=9)) for _ in range(20)]
    written = [
        {"id": n, "image_id": rng.randrange(10, 13), "caption": x} for n, x in enumerate(texts)
    ]
    theirs = COCO(file := captions_file(tmp_path, written))
    with store_of(file) as store:
        assert data.render(store, [])["caption"] == [x["caption"] for x in theirs.anns.values()]
        paths = [theirs.imgs[x["image_id"]]["file_name"].encode() for x in theirs.anns.values()]
        assert names_of(store, range(20)) == paths


def test_a_caption_without_an_image_or_a_text_is_skipped_and_named(tmp_path):
    good = [{"image_id": 10 + n, "caption": "A boat"} for n in range(2)]
    bad = [{"image_id": 99, "caption": "A dog"}, {"image_id": 10, "caption": 7}]
    with store_of(captions_file(tmp_path, good + bad)) as store:
        assert [problem.line for problem in store.problems()] == [3, 4]
        assert data.render(store, [])["caption"] == ["A boat", "A boat", ""]


def test_an_annotation_without_a_caption_has_a_blank(tmp_path):
    annotations = [{"image_id": 10}, {"image_id": 11, "caption": "A boat"}]
    with store_of(captions_file(tmp_path, annotations)) as store:
        assert store.blanks_in("caption").tolist() == [True, False, False]
