"""The schema alone tells the client what to do with a key."""

import contextlib
import copy

import numpy as np
import pytest
import torch

from loader_client import LoaderError, ZmqDataset, ops, show, to_original
from tests.support import servers
from tests.support.data import FACE_OPS, PHOTO_OPS
from tests.support.rewriting import captions, new_arrays, rewriting, with_new_fields


@pytest.fixture(scope="module")
def real(photos):
    flags = "--store", photos, "--workers=1", *servers.over_tcp()
    with servers.lasting(*flags) as server:
        yield server.address


@contextlib.contextmanager
def dataset(real, chain, rewrite=with_new_fields, **options):
    with (
        rewriting(real, servers.free_address(), rewrite) as address,
        ZmqDataset(address, chain, **options) as ds,
    ):
        yield ds


def test_new_keys_arrive_as_their_kinds_say(real):
    with dataset(real, PHOTO_OPS, memory_format=torch.channels_last) as ds:
        kinds = ds.info.fields
        (batch,) = ds
    assert kinds.keys() == batch.keys() and (kinds["caption"], kinds["second"]) == ("text", "image")
    assert batch["caption"] == captions(40) and torch.equal(batch["second"], batch["image"])
    for key, wanted in new_arrays(40).items():
        np.testing.assert_array_equal(batch[key].numpy(), wanted, strict=True)


def test_views_share_one_list_of_texts_and_show_takes_it_for_no_view(real):
    chain = [ops.Views([PHOTO_OPS, [ops.Resize((8, 8))]])]
    with dataset(real, chain, batch_size=1, indices=[3]) as ds:
        (batch,) = ds
        assert batch["caption"] == captions(1) and len(batch["second"]) == 2
        mine = dict(batch, loss=torch.tensor(1.0), names=["a"], none=[])
        assert show(mine, view=1).size == show(batch, view=1).size
        points = torch.ones(1, 1, 2)
        assert torch.equal(to_original(points, mine, view=1), to_original(points, batch, view=1))
        with pytest.raises(LoaderError, match="views 0 to 1"):
            show(batch, view=2)


@pytest.mark.parametrize("has_frame", [True, False])
def test_a_tuple_of_text_alone_needs_no_bytes(real, has_frame):
    def rewrite(reply, frames):
        ((reply, frames),) = with_new_fields(reply, frames, is_text_only=True)
        if reply["type"] == "opened":  # The real server knows the key as the label.
            reply["schema"] = [{"name": "label", "kind": "text"}]
        elif reply["type"] == "batch":
            reply["texts"] = {"label": reply["texts"]["caption"]}
        return [(reply, frames * has_frame)]

    with dataset(real, PHOTO_OPS, rewrite, fields=["label"], batch_size=30) as ds:
        assert list(ds) == [(captions(30),), (captions(10),)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"texts": {"caption": ["one"]}}, "1 texts for 40"),
        ({"texts": {"label": [""] * 40}}, "no text label"),
        ({"texts": {"caption": [1] * 40}}, "Expected `str`"),
    ],
)
def test_texts_are_checked(real, change, words):
    def rewrite(*given):
        ((reply, frames),) = with_new_fields(*given)
        return [(reply | change if reply["type"] == "batch" else reply, frames)]

    with dataset(real, PHOTO_OPS, rewrite) as ds, pytest.raises(LoaderError, match=words):
        list(ds)


def test_a_reply_of_an_unknown_type_is_ignored(real):
    def rewrite(reply, frames):
        return [({"type": "from the future"}, [b"x"]), (reply, frames)]

    with dataset(real, PHOTO_OPS, rewrite) as ds:
        (batch,) = ds
        assert ds.info.fields.keys() == batch.keys() and ds.info.fields["label"] == "class"


def test_the_fields_follow_the_transform_of_each_copy(faces_address):
    with ZmqDataset(faces_address, FACE_OPS) as ds, copy.copy(ds) as other:
        usual = dict(ds.info.fields)
        assert usual["landmarks"] == "points" and usual.keys() == next(iter(ds)).keys()
        ds.transform = [*FACE_OPS, ops.Heatmaps(8, 1.0)]
        assert next(iter(ds)).keys() == ds.info.fields.keys() == {*usual, "heatmaps"}
        assert other.info.fields == usual
        ds.transform = FACE_OPS
        assert next(iter(ds)).keys() == ds.info.fields.keys() == usual.keys()
