"""However Lightning starts, reloads or resumes, it sees the batches of an undisturbed run."""

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from loader_client import ZmqDataset
from tests.support.data import PHOTO_OPS
from tests.support.lightning_fit import fit
from tests.support.servers import digests

pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\..*", "error:Inside a DataLoader")


@pytest.fixture(params=["shuffle", "sampler"])
def dataset(address, request):
    made = []

    def make():
        own = {"sampler": DistributedSampler(range(40), 1, 0)}
        order = own if request.param == "sampler" else {"shuffle": True}
        made.append(ZmqDataset(address, PHOTO_OPS, batch_size=12, **order))
        return made[-1]

    yield make
    for ds in made:
        ds.close()


@pytest.mark.parametrize("limit", [{}, {"max_steps": 12}], ids=len)
def test_a_resume_from_any_checkpoint_gives_the_rest_of_the_run(dataset, tmp_path, limit):
    wanted = digests(dataset(), 3)
    assert fit(dataset, tmp_path, **limit) == wanted
    # With max_steps, Lightning cuts the epoch after an end-of-epoch checkpoint, for any loader.
    ends = [] if limit else ["end-step=4", "end-step=8"]
    for name in [*ends, "mid-step=1", "mid-step=4", "mid-step=6"]:
        rest = fit(dataset, tmp_path / "again", tmp_path / f"{name}.ckpt", **limit)
        assert rest == wanted[int(name.partition("=")[2]) :], name


def test_reloading_the_loaders_goes_on_with_the_next_epoch(dataset, tmp_path):
    wanted, reloading = digests(dataset(), 3), {"reload_dataloaders_every_n_epochs": 1}
    assert fit(dataset, tmp_path, validation=dataset, **reloading) == wanted
    assert fit(dataset, tmp_path / "again", tmp_path / "end-step=4.ckpt", **reloading) == wanted[4:]
    ds = dataset()
    assert fit(lambda: ds, tmp_path / "same", **reloading) == wanted


def test_a_dataloader_around_the_dataset_gets_a_warning(address, tmp_path):
    with (
        ZmqDataset(address, PHOTO_OPS) as ds,
        pytest.warns(UserWarning, match="Pass the dataset itself"),
    ):
        fit(lambda: DataLoader(ds, batch_size=None), tmp_path)
