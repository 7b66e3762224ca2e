"""What users stored with a released format opens, whole. The files in released/ never change."""

import json
import warnings

import numpy as np
import pytest
import torch

from loader_client import LoaderError, ZmqDataset, ops
from loader_server.sources.spec import ListSpec
from loader_server.storage.watch import Watch
from loader_server.store import cache, ensure, upgrade
from loader_server.store import folder as folders
from loader_server.store.options import Options
from tests.support import data, released, servers, sources


def summary(store):
    """All labels, and the mean of each image row, from the whole images and the subject crops."""
    found = []
    for chain in ([ops.RandomHorizontalFlip(1)], [ops.CropToLandmarks(8)]):
        batch = data.render(store, chain, dtype="uint8")
        del batch["notices"], batch["drift"]
        found.append(
            {
                key: (each.mean(axis=3) if each.ndim == 4 else each).tolist()
                for key, each in batch.items()
            }
        )
    return found


@pytest.mark.parametrize("file", released.FORMAT_1, ids=lambda file: file.name)
def test_a_store_of_format_1_gives_its_samples(file, tmp_path, monkeypatch):
    monkeypatch.setattr(upgrade, "_ROWS_A_SHARD", 2)
    store = released.unpack(file, tmp_path / "store")
    wanted = json.loads(file.with_name(file.name.replace(".mdb.gz", ".json")).read_text())
    for batch, then in zip(summary(store), wanted, strict=True):
        assert batch.keys() == then.keys()
        assert all(
            np.allclose(batch[key], then[key], atol=1 if "image" in key else 1e-4) for key in then
        )


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.filterwarnings("ignore:These ops often reach past")
def test_a_store_of_format_1_is_copied_once_and_never_changed(tmp_path):
    store = released.unpack(released.FORMAT_1[0], tmp_path / "store")
    before = contents(store)
    assert "copied" in servers.call("check", "--store", store).stderr
    again = servers.call("check", "--store", store)
    assert again.returncode == 0 and "copied" not in again.stderr
    with ZmqDataset(store, [ops.Resize((4, 4))], split="all", server_args=["--workers=1"]) as ds:
        assert len(next(iter(ds))["image"]) == ds.num_samples
    assert contents(store) == before
    data.build(data.photos(tmp_path, 2), store).close()
    with folders.open_store(store) as built:
        assert built.folder == store and built.name_of(1) == "images/1.jpg"
    assert before.items() < contents(store).items()


def test_a_damaged_store_of_format_1_leaves_no_copy(tmp_path):
    store = released.unpack(released.FORMAT_1[0], tmp_path / "store")
    whole = (store / "data.mdb").read_bytes()
    with folders.open_store(store) as copy:
        offset, size, *_ = data.records(copy)["blobs"][0, 0].item()
        blob = copy.memory[offset : offset + size].tobytes()
    servers.call("clean", "--all")
    (store / "loader-server.store").touch()
    for damaged in (whole.replace(blob, blob[::-1]), whole[:-1], whole[:5000]):
        (store / "data.mdb").write_bytes(damaged)
        with pytest.raises(LoaderError, match="data.mdb is damaged"):
            folders.open_store(store)
    (store / "data.mdb").write_bytes(whole)
    with folders.open_store(store) as copy:
        assert copy.is_intact(*data.records(copy)["blobs"][0, 0].item()[:3])


def test_a_store_of_format_1_says_how_a_list_is_to_be_read(tmp_path):
    store = released.unpack(released.FORMAT_1[0], tmp_path / "store")
    like = ensure.read_like(ListSpec(("val.txt",), like=str(store)), Options(), Watch())
    assert (like.field("label").names, like.mirror.scheme) == (("a", "b"), "celeba5")


@pytest.mark.parametrize(
    ("name", "label"), [("format1-jpeg.mdb.gz", "b"), ("format2-blocks.zip", "dog")]
)
def test_a_released_store_numbers_the_classes_of_another_list(tmp_path, name, label):
    store = released.unpack(released.FOLDER / name, tmp_path / "store")
    sources.images(tmp_path, "a.png")
    file = sources.write(tmp_path, ["image,label", f"a.png,{label}"])
    *_, waivers = sources.advice(sources.refusal(sources.store_of, file, "--like", store))
    with sources.store_of(file, "--like", store, *waivers) as built:
        assert built.column("label").tolist() == [1]


def test_clean_deletes_the_cached_stores_of_earlier_releases(tmp_path):
    cache.home().mkdir(parents=True)
    first = released.unpack(released.FORMAT_1[0], cache.home() / "train-1")
    second = released.unpack(released.FORMAT_2[0], cache.home() / "train-2")
    (first / "loader-server.store").touch()
    (second / "loader-server.lock").touch()
    assert not cache.Cached(first).is_finished and cache.Cached(second).is_outdated
    with data.build(data.photos(tmp_path, 2)) as current:
        assert not cache.Cached(current.folder).is_outdated
    assert servers.call("clean").returncode == 0
    assert list(cache.home().iterdir()) == [current.folder]


def served(store):
    """All that a trainer learns of a store, with the mean of each row for an image."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ds = ZmqDataset(
            store, server_args=["--workers=1"], dtype=torch.uint8, batch_size=1, split="all"
        )
    with ds:
        found = {"info": vars(ds.info), "paths": ds.paths(range(ds.num_samples))}
        found["warnings"] = len(warned)
        crop = [ops.CropToLandmarks(8, 1.1)] if "landmarks" in ds.info.fields else None
        for name, chain in {"whole": [ops.RandomHorizontalFlip(1)], "crop": crop}.items():
            if chain:
                ds.transform = chain
                found[name] = [{key: plain(key, x) for key, x in each.items()} for each in ds]
    return found


def plain(key, value):
    if isinstance(value, list):
        return value
    return (value.double().mean(3).round(decimals=2) if "image" in key else value).tolist()


@pytest.mark.filterwarnings("ignore:These ops often reach past")
@pytest.mark.parametrize("file", released.FORMAT_2, ids=lambda file: file.name)
def test_a_store_of_format_2_gives_its_samples(file, tmp_path):
    store = released.unpack(file, tmp_path / "store")
    found, wanted = served(store), json.loads(file.with_suffix(".json").read_text())
    assert found["paths"] == wanted["paths"] and found["warnings"] <= wanted["warnings"]
    assert wanted["info"].pop("fields").items() <= found["info"]["fields"].items()
    assert wanted["info"].items() <= found["info"].items()
    for name in wanted.keys() & {"whole", "crop"}:
        for batch, then in zip(found[name], wanted[name], strict=True):
            for key, values in then.items():
                if isinstance(values[0], str | int):
                    assert batch[key] == values, key
                else:
                    allowed = 1 if "image" in key else 1e-4
                    np.testing.assert_allclose(batch[key], values, atol=allowed, err_msg=key)
    for split, indices in wanted["splits"].items():
        with ZmqDataset(
            store, [ops.Resize((4, 4))], split=split, server_args=["--workers=1"]
        ) as ds:
            assert next(iter(ds))["index"].tolist() == indices


def batches_of(store):
    """Return batches from the originals and from the quick copies, as lists."""
    with folders.open_store(store) as opened:
        opened.verify_files()
        last = [ops.InstanceMasks()] if opened.layout.masks else []
        crops = [ops.RandomResizedCrop((rows, 6), (0.5, 1), (0.01, 400)) for rows in (6, 1)]
        found = []
        for first in (ops.CenterCrop(6), *crops):
            batch = data.render(opened, [first, *last])
            del batch["notices"], batch["drift"]
            found.append({key: x.astype(float).round(4).tolist() for key, x in batch.items()})
    return found


@pytest.mark.parametrize("file", released.FORMAT_3, ids=lambda file: file.name)
def test_a_store_of_format_3_gives_its_batches(file, tmp_path):
    found = batches_of(released.unpack(file, tmp_path / "store"))
    for batch, then in zip(found, json.loads(file.with_suffix(".json").read_text()), strict=True):
        for key, values in then.items():
            allowed = 1.1 / 255 if key == "image" else 1e-3
            np.testing.assert_allclose(batch[key], values, rtol=0, atol=allowed, err_msg=key)


def test_a_released_state_with_a_sampler_resumes_at_the_same_samples(address):
    case = json.loads((released.FOLDER / "format1-sampler-state.json").read_text())
    sampler = torch.utils.data.RandomSampler(range(40))
    with ZmqDataset(address, data.PHOTO_OPS, batch_size=8, sampler=sampler) as ds:
        ds.load_state_dict(case["state"])
        assert next(iter(ds))["index"].tolist() == case["next"]


def test_a_released_state_resumes_at_the_same_samples(address):
    for case in json.loads((released.FOLDER / "format1-states.json").read_text()):
        count = case["state"]["num_samples"]
        order = (
            {"weights": range(count)} if case["state"]["order"] == "weighted" else {"shuffle": True}
        )
        with ZmqDataset(
            address, data.PHOTO_OPS, batch_size=8, indices=np.arange(count) % 40, **order
        ) as ds:
            ds.load_state_dict(case["state"])
            assert next(iter(ds))["index"].tolist() == case["next"]
