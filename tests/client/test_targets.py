"""`to_targets` gives the file's image ids, and no class 0 by accident."""

import json

import pytest
import torch
from torchvision.transforms import v2

from loader_client import LoaderError, ZmqDataset, ops, to_targets
from loader_server import build_store
from tests.support import data
from tests.support.sources import images, noise, source_of, store_of, write

ONE = ["--workers", "1"]
IDS = [2**40 + 1, 785, 7]


def coco(folder, ids, classes=(1, 1, 1), **more):
    images(folder, "0.png 1.png 2.png", 32, 32)
    content = {
        "images": [{"id": own, "file_name": f"{at}.png"} for at, own in enumerate(ids)],
        "categories": [{"id": 0, "name": "ant"}, {"id": 1, "name": "bee"}],
        "annotations": [
            {"image_id": own, "category_id": label, "bbox": [2, 2, 20, 20], **more}
            for own, label in zip(ids, classes, strict=True)
        ],
    }
    return write(folder, [json.dumps(content)], "instances.json")


def ids_of(batch, **options):
    ids = [target["image_id"] for target in to_targets(dict(batch), **options)[1]]
    return [own if isinstance(own, str) else own.item() for own in ids]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ids", [IDS, ["frame_b", "007", "7"]])
def test_the_files_ids_survive_a_skipped_image_and_any_transform(tmp_path, ids):
    file = coco(tmp_path, ids)
    (tmp_path / "1.png").unlink()
    with ZmqDataset(file, server_args=ONE) as ds:
        for transform, view in (
            (None, 0),
            (ops.Mosaic(16), 0),
            (ops.Views([ops.Resize(8), ops.Resize(16)]), 1),
            ([v2.RandomHorizontalFlip(), v2.JPEG(90), v2.ElasticTransform()], 0),
        ):
            ds.transform = transform
            assert ids_of(next(iter(ds)), view=view) == ids[::2]
        with ZmqDataset(file, fields=["image_id"], server_args=ONE) as asked:
            assert list(next(iter(asked))[0]) == ids[::2]


def test_a_sample_for_each_object_has_its_images_id_on_request(tmp_path, serve):
    address = serve("--list", coco(tmp_path, IDS, keypoints=[5, 5, 2, 9, 9, 2]), *ONE).address
    with ZmqDataset(address) as plain, ZmqDataset(address, fields=["image_id"]) as asked:
        assert "image_id" not in next(iter(plain)) and next(iter(asked))[0].tolist() == IDS


def test_other_formats_give_their_ids(tmp_path):
    images(tmp_path, "0.png 1.png", 32, 32)
    box = '<box label="a" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    listed = (f'<image id="{5 - at}" name="{at}.png">{box}</image>' for at in range(2))
    cvat = write(tmp_path, ["<annotations>", *listed, "</annotations>"], "a.xml")
    assert source_of(cvat, "--per-image").samples.columns["image_id"].tolist() == [5, 4]
    for ids in ([9, 2**40 + 1], ["b7", "a7"]):
        lines = (f"{at}.png,{ids[at]},1,1,9,9" for at in (0, 0, 1))
        file = write(tmp_path, ["file,image_id,xmin,ymin,xmax,ymax", *lines])
        with ZmqDataset(file, server_args=["--per-image", *ONE]) as ds:
            assert ids_of(next(iter(ds)), label_offset=1) == ids
    targets = [{"boxes": [[1, 1, 5, 5]], "image_id": torch.tensor([own])} for own in IDS]
    store = build_store([(noise(8, 8), each) for each in targets], tmp_path / "store", workers=1)
    with ZmqDataset(store, server_args=ONE) as ds:
        assert ids_of(next(iter(ds)), label_offset=1) == IDS


def test_like_neither_needs_ids_nor_drops_them(tmp_path):
    with_ids = coco(tmp_path, IDS)
    lines = ["image_id,label,xmin,ymin,xmax,ymax", "0.png,bee,1,1,9,9", "1.png,ant,1,1,9,9"]
    without = write(tmp_path, lines)
    with data.build(with_ids) as first, store_of(without, "--like", first.folder) as second:
        assert not second.schema.get("image_id") and not second.description.notes
    with store_of(with_ids, "--like", without, "--per-image") as store:
        assert store.column("image_id").tolist() == IDS and not store.description.notes


def test_class_0_needs_an_offset_from_the_first_call_on(tmp_path):
    with ZmqDataset(coco(tmp_path, IDS, (1, 1, 0)), batch_size=2, server_args=ONE) as ds:
        first, last = ds
        for batch in (first, dict(first)):
            with pytest.raises(LoaderError, match="label_offset=1"):
                to_targets(batch)
    with pytest.raises(LoaderError, match="label_offset=1"):
        to_targets(dict(last))
    with pytest.raises(LoaderError, match="whole number"):
        to_targets(last, label_offset=0.5)
    for offset in (0, 1):
        assert to_targets(last, label_offset=offset)[1][0]["labels"].tolist() == [offset]
    assert last["box_labels"].tolist() == [[0]]
    unnumbered = {key: value for key, value in first.items() if key != "image_id"}
    assert ids_of(unnumbered) == [0, 1]
