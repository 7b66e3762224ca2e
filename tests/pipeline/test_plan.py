"""A plan is plain data, and an output can have several layers."""

import dataclasses

import numpy as np

from loader_client import ops
from loader_server import build_store, plugins
from loader_server.pipeline.plan import Layers
from loader_server.store.folder import open_store
from tests.support import data


def leaves(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves(part)]
    return [value]


def test_a_plan_holds_only_arrays_numbers_and_names(photos, faces, monkeypatch):
    monkeypatch.setattr(plugins, "LOADED", {"own": print})
    on_levels = [ops.GaussianBlur(3), ops.ToBGR(), ops.RandomErasing(), ops.Custom("own", a=1)]
    for folder, chain in [
        (photos, [*data.RICH[:4], *on_levels, *data.RICH[4:], ops.MixUp(), ops.CutMix()]),
        (faces, [*data.FACE_OPS, ops.Heatmaps(8, 1), ops.NormalizeLandmarks()]),
    ]:
        with open_store(folder) as store:
            (view,) = data.renderer(store, chain, 3).prepare(0, 0, *[np.arange(3)] * 2).views
        assert len(view.plan.canvas_steps + view.plan.float_steps + view.plan.label_steps) > 1
        for leaf in leaves(view.plan):
            assert isinstance(leaf, np.ndarray | int | float | str | None), leaf
            assert getattr(leaf, "dtype", None) != np.dtype(object)


def test_further_layers_cover_their_outputs_own_within_their_clips(tmp_path):
    pictures = [data.picture(at, 12, 12, grain=2) for at in range(3)]
    samples = [
        {"image": each, "target_image": each.repeat(2, 0).repeat(2, 1), "mask": each[..., 0]}
        | {"label": at}
        for at, each in enumerate(pictures)
    ]
    with open_store(build_store(samples, tmp_path, workers=1, encoding="original")) as store:
        options = {"dtype": "uint8", "channels_last": True}

        def planned(chain, indices):
            maker = data.renderer(store, chain, len(indices), **options)
            return maker, maker.prepare(0, 0, np.array(indices), np.array(indices))

        maker, own = planned([ops.Pad((0, 0, 1, 1)), ops.CenterCrop(13)], [0, 1])
        corner = planned([ops.CenterCrop(4), ops.Pad((8, 1, 1, 8))], [2])[1].views[0].plan.layers
        plan = own.views[0].plan
        both = (corner._replace(outputs=np.array([1])), plan.layers)
        layers = Layers(
            *(np.concatenate([below, above]) for above, below in zip(*both, strict=True))
        )
        batch = maker.prepare_plans([plan._replace(layers=layers)], own.inputs.rows, own.labels)
        batch = data.rendered(maker, batch)
    wanted = np.pad(pictures[:2], ((0, 0), (0, 1), (0, 1), (0, 0)))
    wanted[1, 1:5, 8:12] = pictures[2][4:8, 4:8]
    assert np.array_equal(batch["image"], wanted) and np.array_equal(batch["mask"], wanted[..., 0])
    assert np.array_equal(batch["target_image"], wanted.repeat(2, 1).repeat(2, 2))
    assert batch["label"].tolist() == batch["index"].tolist() == [0, 1]
