"""The collate function that warns when torch's own loader calls it."""

import copy
import functools
import pickle
import warnings

import pytest
from torch.utils.data import DataLoader

from loader_client.dropin.loader import WarningCollate
from tests.gpu.checks import run


def test_torchs_loader_gets_its_batches_and_one_warning_that_names_the_integrations():
    loader = DataLoader(range(5), 2, collate_fn=WarningCollate(sum))
    with pytest.warns(UserWarning) as caught:
        assert [list(loader), list(loader)] == [[1, 5, 4]] * 2
    (warning,) = caught
    for name in ("accelerate.prepare", "accelerate.skip_first_batches", "transformers.Trainer"):
        assert f"loader_client.integrations.{name}" in str(warning.message)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_epochs_share_the_one_warning(method):
    def check():
        collate = WarningCollate(sum)
        raising = functools.partial(warnings.simplefilter, "error", UserWarning)
        options = {"num_workers": 1, "multiprocessing_context": method, "worker_init_fn": raising}
        batches = iter(DataLoader(range(5), 2, collate_fn=collate, **options))
        with pytest.raises(UserWarning, match="was rebuilt as torch's"):
            next(batches)
        assert list(batches) == [5, 4]
        assert list(DataLoader(range(5), 2, collate_fn=collate)) == [1, 5, 4]

    # It runs in a child, where a warning is an error, as spawning leaves a tracker of resources.
    assert (outcome := run(check)) == "passed", outcome


def test_a_call_by_the_user_or_by_another_collator_is_silent():
    collate = WarningCollate(sum)
    with warnings.catch_warnings(action="error"):
        assert collate([1, 2]) == 3
        assert list(DataLoader(range(4), 2, collate_fn=lambda batch: collate(batch))) == [1, 5]


def test_it_stands_for_its_function():
    def scaled(batch):
        return sum(batch) * scaled.scale

    collate = WarningCollate(WarningCollate(scaled))
    collate.scale = 10
    assert collate.function is scaled and collate([1, 2]) == 30 and collate.scale == 10
    assert collate == scaled and scaled in {collate} and collate != sum
    for copied in (
        copy.deepcopy(WarningCollate(sum)),
        pickle.loads(pickle.dumps(WarningCollate(sum))),
    ):
        assert type(copied) is WarningCollate and copied.function is sum
