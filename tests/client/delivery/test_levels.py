"""A recipe that ends in uint8 gives uint8, unless `dtype` is given."""

import pytest
import timm.data
import torch
from PIL import Image
from torchvision.transforms import v2

from loader_client import LoaderError, ZmqDataset, ops
from tests.gpu import checks
from tests.gpu.simulated import Gpus
from tests.support import servers

CROP = v2.CenterCrop(16)
LEVELS = [CROP, v2.PILToTensor()]


@pytest.fixture(scope="module")
def addresses(photos, tmp_path_factory):
    with servers.local_and_remote(photos, tmp_path_factory.mktemp("s")) as both:
        yield both


def first(ds):
    ds.set_epoch(0)
    return next(iter(ds))["image"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("over_tcp", [False, True])
def test_the_type_follows_the_transform(addresses, device, over_tcp):
    def check(address):
        with ZmqDataset(address, LEVELS, batch_size=4, device=device) as ds:
            levels = first(ds).cpu()
            assert levels.dtype == torch.uint8 and levels.max() > 200
            ds.transform = [CROP, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
            assert torch.allclose(first(ds).cpu(), levels / 255)
            ds.transform = ops.Views([LEVELS, [CROP, v2.ToImage()]])
            for view in first(ds):
                assert view.dtype == torch.uint8 and torch.equal(view.cpu(), levels)

    if device == "cpu":
        check(addresses[over_tcp])
    else:
        outcome = checks.run(check, addresses[over_tcp], within=Gpus)
        assert outcome == "passed", outcome


def test_timm_without_normalisation(addresses):
    recipe = timm.data.create_transform(32, normalize=False)
    with ZmqDataset(addresses[0], recipe) as ds:
        assert first(ds).dtype == recipe(Image.new("RGB", (40, 40))).dtype == torch.uint8


def test_a_given_type_holds_and_views_that_disagree_need_one(addresses):
    views = ops.Views([[CROP], LEVELS])
    with pytest.raises(LoaderError, match="View 1 ends in uint8.*dtype=torch.float32"):
        ZmqDataset(addresses[0], views)
    with ZmqDataset(addresses[0], views, dtype=torch.float32) as ds:
        assert [view.dtype for view in first(ds)] == [torch.float32] * 2
