"""The collate function that warns when torch's own loader calls it."""

import copy
import pickle
import subprocess
import sys
import warnings

import pytest
from torch.utils.data import DataLoader

from loader_client.dropin.loader import WarningCollate


def test_torchs_loader_gets_its_batches_and_one_warning_that_names_the_integrations():
    loader = DataLoader(range(5), 2, collate_fn=WarningCollate(sum))
    with pytest.warns(UserWarning) as caught:
        assert [list(loader), list(loader)] == [[1, 5, 4]] * 2
    (warning,) = caught
    for name in ("accelerate.prepare", "accelerate.skip_first_batches", "transformers.Trainer"):
        assert f"loader_client.integrations.{name}" in str(warning.message)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_epochs_share_the_one_warning(method):
    code = f"""
from torch.utils.data import DataLoader
from loader_client.dropin.loader import WarningCollate
options = dict(num_workers={2 if method == "fork" else 1}, multiprocessing_context="{method}")
loader = DataLoader(range(5), 2, collate_fn=WarningCollate(sum), **options)
print(*loader, *loader)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "1 5 4 1 5 4\n" and done.stderr.count("was rebuilt as torch's") == 1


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
