"""Text, whole numbers, arrays, depth and a larger target are keys like any other."""

import copy
import itertools
import os

import numpy as np
import pytest
import torch

from loader_client import LoaderError, ZmqDataset, ops, show
from loader_server import plugins
from tests.support import data, richer, servers

CHAIN = [ops.RandomCrop(8), ops.RandomHorizontalFlip()]
SMALL = {"batch_size": 3, "shuffle": True}


def sample(at):
    small = data.picture(at, 12 + at % 3, 11, grain=2)
    return {
        "image": small,
        "target_image": small.repeat(3, axis=0).repeat(3, axis=1),
        "depth": small[..., 0] * 1000.5,
        "caption": f'猫 "{at}"\n\0' * at,
        "visit": 2**62 + at,
        "pose": np.full((2, 3, 1, 2), at, np.float16),
        "weight": at / 3,
        "is_odd": at % 2 == 1,
    }


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return richer.store(tmp_path_factory.mktemp("kinds"), map(sample, range(14)))


@pytest.fixture(scope="module")
def addresses(store, tmp_path_factory):
    with servers.local_and_remote(store, tmp_path_factory.mktemp("s")) as both:
        yield both


def check(batch, view=None):
    """Each value is that of the sample which `index` names."""
    moved = batch["image"], batch["target_image"], batch["depth"]
    image, target, depth = moved if view is None else (each[view] for each in moved)
    assert torch.equal(depth, (image[:, :1] * 255).round() * 1000.5)
    assert torch.equal(image.repeat_interleave(3, 2).repeat_interleave(3, 3), target)
    wanted = [sample(at) for at in batch["index"].tolist()]
    assert batch["caption"] == [each["caption"] for each in wanted]
    for key, dtype in [
        ("visit", torch.int64),
        ("pose", torch.float16),
        ("weight", torch.float64),
        ("is_odd", torch.bool),
    ]:
        assert batch[key].dtype == dtype
        assert np.array_equal(batch[key], [each[key] for each in wanted])
    return servers.digest(batch) if view is None else None


def test_they_arrive_locally_over_tcp_and_after_a_resume(addresses):
    runs = []
    for address in addresses:
        with ZmqDataset(address, CHAIN, **SMALL) as ds:
            running = iter(ds)
            first = list(itertools.islice(running, 2))
            state = ds.state_dict()
            runs.append([check(batch) for batch in (*first, *running)])
            assert list(ds.info.fields) and set(ds.info.fields) == set(first[0])
        with ZmqDataset(address, CHAIN, **SMALL) as ds:
            ds.load_state_dict(state)
            assert [check(batch) for batch in ds] == runs[0][2:]
    assert runs[0] == runs[1]
    kinds = {"image": "image", "target_image": "image", "caption": "text", "visit": "numbers"}
    assert kinds.items() <= ds.info.fields.items()


def test_views_share_what_no_op_moves(addresses):
    for address in addresses:
        with ZmqDataset(address, [ops.Views([CHAIN, [ops.CenterCrop(4)]])], batch_size=2) as ds:
            batch = next(iter(ds))
        check(batch, 0), check(batch, 1)
        assert [each.shape[-1] for each in batch["target_image"]] == [24, 12]
        assert show(batch, view=1).width > 2 * 2 * 256


@pytest.mark.filterwarnings("ignore:The server at .* was lost")
def test_a_crash_changes_none_of_them(store):
    with ZmqDataset(store, CHAIN, **SMALL, prefetch=1, server_args=["--workers=1"]) as ds:
        wanted, seen = [check(batch) for batch in ds], []
        ds.set_epoch(0)
        for batch in ds:
            seen.append(check(batch))
            if len(seen) == 1:
                os.kill(servers.started_by_clients()[0].pid, 9)
        assert seen == wanted and ds.stats()["reconnects"] == 1


def test_fields_picks_them_and_show_writes_the_text(addresses):
    with ZmqDataset(addresses[0], CHAIN, fields=("visit", "caption"), indices=[2]) as ds:
        assert [(visits.tolist(), texts) for visits, texts in ds] == [
            ([2**62 + 2], [sample(2)["caption"]])
        ]
    with ZmqDataset(addresses[0], CHAIN, indices=[2]) as ds:
        (batch,) = ds
        other = copy.copy(batch)
        other["caption"] = ["another caption"]
        assert show(batch).tobytes() != show(other).tobytes()


def test_a_text_that_release_1_ignored_is_served_only_on_request(tmp_path):
    data.photos(tmp_path, 2)
    rows = ["path,label,note", "images/0.jpg,1,first one", "images/1.jpg,0,second"]
    store = data.build(data.listing(tmp_path, rows, "l.csv"))
    assert "note" not in data.render(store, CHAIN)
    assert data.render(store, CHAIN, fields=["note"])["note"] == ["first one", "second"]
    with pytest.raises(LoaderError, match="only image, .*note"):
        data.render(store, CHAIN, fields=["notes"])


def test_a_plugin_may_change_a_text_and_leave_out_new_keys(store, monkeypatch):
    monkeypatch.setattr(plugins, "LOADED", {})

    @plugins.op
    def shout(given, rng):
        assert given["target_image"].shape == (24, 24, 3)
        kept = {key: given[key] for key in ("image", "target_image", "depth", "index", "affine")}
        return kept | {"caption": f"{given['visit']}!"}

    batch = data.render(store, [*CHAIN, ops.Custom("shout")], [1])
    assert batch["caption"] == [f"{2**62 + 1}!"] and batch["visit"].tolist() == [2**62 + 1]


def test_a_mask_and_a_target_can_stand_together(tmp_path):
    given = sample(0) | {"mask": np.arange(132).reshape(11, 12)}
    batch = data.render(richer.store(tmp_path, [given]), [], dtype="uint8")
    assert np.array_equal(batch["mask"][0], given["mask"])
    assert np.array_equal(batch["target_image"][0].transpose(1, 2, 0), given["target_image"])
