"""`prepare` and `skip_first_batches` in one process, beside Accelerate's own."""

import importlib
import sys

import accelerate
import pytest
import torch

from loader_client import DataLoader, LoaderError, ZmqDataset
from loader_client.integrations.accelerate import prepare, skip_first_batches
from tests.support.integrations import COUNT, Photos, Stream, assert_same, with_accelerate

pytestmark = pytest.mark.filterwarnings("error:A loader_client.DataLoader was rebuilt")


@pytest.fixture
def accelerator(folder):
    return accelerate.Accelerator(cpu=True)


def images(loader):
    stats = loader.stats()
    return stats["deferred"] + stats["drawn_early"]


def test_the_given_loader_counts_every_image_of_the_prepared_and_the_skipping_one(folder):
    (theirs, _), (ours, loader) = (with_accelerate(folder, is_ours) for is_ours in (False, True))
    assert_same(ours, theirs)
    assert images(loader) == 3 * COUNT - 4


def test_several_objects_are_prepared_and_a_loader_keeps_its_keywords(accelerator, folder):
    model = torch.nn.Linear(1, 1)
    given = [model, torch.optim.SGD(model.parameters())]
    given += [DataLoader(Photos(folder), 4, device="cpu", cache="blocks", cache_bytes=2**26)]
    given += [torch.utils.data.DataLoader(Photos(folder), 8)]
    _, optimizer, ours, torchs = prepare(accelerator, *given, device_placement=[True] * 4)
    assert isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer)
    for loader in (ours, skip_first_batches(ours, 1)):
        inner = loader.base_dataloader
        assert (str(inner.device), inner.cache, inner.cache_bytes) == ("cpu", "blocks", 2**26)
    assert len(list(torchs)) == 3 and images(torchs) == COUNT and images(ours) == 0
    assert prepare(accelerator, torchs) is torchs and images(torchs) == COUNT
    assert str(torchs) == str(torchs.base_dataloader)


@pytest.mark.parametrize("kind", [Photos, Stream])
def test_a_loader_that_was_not_prepared_skips_too(folder, kind):
    seen = []
    for loader in (torch.utils.data.DataLoader(kind(folder), 4), DataLoader(kind(folder), 4)):
        torch.manual_seed(0)
        seen.append(list(skip_first_batches(loader, 2)))
    assert_same(*seen)
    assert seen[1][0]["labels"][0] == 8 and images(loader) >= COUNT - 8


def test_accelerates_own_functions_warn_that_they_drop_our_loader(accelerator, folder):
    for rebuilt in (
        accelerator.prepare(DataLoader(Photos(folder), 4)),
        accelerate.skip_first_batches(prepare(accelerator, DataLoader(Photos(folder), 4)), 1),
    ):
        with pytest.warns(UserWarning, match="integrations.accelerate.prepare") as caught:
            assert list(rebuilt) and list(rebuilt)
        assert len(caught) == 1


def test_what_we_cannot_replace_is_refused_by_name(accelerator, monkeypatch):
    class MpDeviceLoaderWrapper:
        pass

    loader = DataLoader(range(4))
    with pytest.raises(LoaderError, match="takes the Accelerator"):
        prepare(loader)
    monkeypatch.setattr(
        accelerator, "prepare_data_loader", lambda *_, **__: MpDeviceLoaderWrapper()
    )
    with pytest.raises(LoaderError, match="MpDeviceLoaderWrapper.*XLA"):
        prepare(accelerator, loader)
    accelerator.dataloader_config.use_stateful_dataloader = True
    with pytest.raises(LoaderError, match="use_stateful_dataloader"):
        prepare(accelerator, loader)


def test_a_zmq_dataset_passes_through_prepare_and_is_told_how_to_resume(accelerator, address):
    ds = ZmqDataset(address, batch_size=2)
    assert prepare(accelerator, ds) is ds
    with pytest.raises(LoaderError, match="register_for_checkpointing"):
        skip_first_batches(ds, 1)


@pytest.mark.parametrize("library", ["accelerate", "transformers"])
def test_a_missing_library_says_how_to_install_it(library, monkeypatch):
    for name in (library, f"{library}.trainer"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"loader_client.integrations.{library}")
    with pytest.raises(ImportError, match=f"pip install '?{library}"):
        importlib.import_module(f"loader_client.integrations.{library}")
