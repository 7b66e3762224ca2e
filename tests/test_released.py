"""What users stored with a released format opens, whole. The files in released/ never change."""

import json

import numpy as np
import pytest

from loader_client import ZmqDataset, ops
from tests.support import data, released


def summary(store):
    """All labels, and the mean of each image row, from the whole images and the subject crops."""
    found = []
    for chain in ([ops.RandomHorizontalFlip(1)], [ops.CropToLandmarks(8)]):
        batch = data.render(store, chain, dtype="uint8")
        del batch["notices"]
        found.append(
            {
                key: (each.mean(axis=3) if each.ndim == 4 else each).tolist()
                for key, each in batch.items()
            }
        )
    return found


@pytest.mark.parametrize("file", released.STORES, ids=lambda file: file.name)
def test_a_released_store_gives_its_samples(file, tmp_path):
    released.unpack(file, tmp_path)
    wanted = json.loads(file.with_name(file.name.replace(".mdb.gz", ".json")).read_text())
    for batch, then in zip(summary(tmp_path), wanted, strict=True):
        assert batch.keys() == then.keys()
        assert all(
            np.allclose(batch[key], then[key], atol=1 if "image" in key else 1e-4) for key in then
        )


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
