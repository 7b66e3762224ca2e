"""However Lightning starts, reloads or resumes, it sees the batches of an undisturbed run."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from loader_client import ZmqDataset
from tests.support.data import PHOTO_OPS
from tests.support.lightning_fit import fit
from tests.support.servers import digests

pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\..*", "error:::loader_client")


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


@pytest.mark.parametrize(("name", "value"), [("batch_size", 5), ("indices", range(12))])
def test_a_length_that_changes_behind_lightning_gets_advice_that_works(
    address, tmp_path, name, value
):
    with ZmqDataset(address, PHOTO_OPS, batch_size=20) as ds:
        with pytest.warns(UserWarning, match="Lightning counted 2 batches"):
            fit(lambda: ds, tmp_path, note=lambda _: setattr(ds, name, value))
        wanted = 2 + 2 * len(ds)
        ds.batch_size, ds.indices, changes = 20, None, iter([False, True, True])

        def training():
            if next(changes):
                setattr(ds, name, value)
            return ds

        assert len(fit(training, tmp_path / "again", reload_dataloaders_every_n_epochs=1)) == wanted


@pytest.mark.parametrize("has_generator", [False, True])
def test_a_random_sampler_resumes_exactly_or_says_that_it_cannot(address, tmp_path, has_generator):
    def dataset():
        generator = torch.Generator().manual_seed(1) if has_generator else None
        sampler = RandomSampler(range(40), generator=generator)
        made.append(ZmqDataset(address, PHOTO_OPS, batch_size=20, sampler=sampler))
        return made[-1]

    made = []
    wanted = fit(dataset, tmp_path)
    for name in ("end-step=2", "mid-step=3"):
        resume = dataset, tmp_path / "again", tmp_path / f"{name}.ckpt"
        if has_generator and name == "mid-step=3":
            assert fit(*resume) == wanted[3:]
        else:
            with pytest.warns(UserWarning, match="Lightning has not restored the generator"):
                fit(*resume)
    for ds in made:
        ds.close()
