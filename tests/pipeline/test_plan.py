"""A plan's passes and steps are plain data."""

import dataclasses

import numpy as np

from loader_client import ops
from loader_server import plugins
from loader_server.store.folder import open_store
from tests.support import data


def leaves(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict | tuple | list):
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
        steps = [*view.steps, *view.plan.float_steps]
        assert len(steps) > 1 or folder == faces
        for leaf in leaves([view.passes, view.geometry, steps]):
            assert isinstance(leaf, np.ndarray | int | float | str | None), leaf
            assert getattr(leaf, "dtype", None) != np.dtype(object)
