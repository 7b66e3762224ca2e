"""Both loaders on two ranks under torchrun, with Lightning, Accelerate and the Trainer."""

import json
import tempfile

import pytest
import torch

from tests.support import data, servers
from tests.support.integrations import ACCELERATE_OPTIONS, COUNT, RUNS, assert_same


@pytest.fixture(scope="module")
def launched(address, tmp_path_factory):
    """The folder with what each rank saw. All runs share one launch, since imports are slow."""
    folder = tmp_path_factory.mktemp("ranks")
    data.photos(folder, COUNT)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        patch.setenv("XDG_RUNTIME_DIR", runtime)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        try:
            servers.torchrun("-m", "tests.support.two_ranks", address, folder)
        finally:
            servers.stop_started_by_clients()
    return folder


@pytest.fixture(scope="module")
def ranks(launched):
    """For each rank, its runs with `DataLoader`."""
    return [torch.load(launched / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def runs(launched):
    """For each run with `ZmqDataset`, what each rank saw."""
    ranks = [json.loads((launched / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.mark.parametrize("name", RUNS)
def test_each_rank_gets_torchs_batches_from_our_loader(ranks, name):
    first, second = (rank[name] for rank in ranks)
    for run in (first, second):
        assert_same(run["ours"], run["theirs"])
    with pytest.raises(AssertionError):
        assert_same(first["ours"], second["ours"])
    assert first["deferred"] > 0 and first["drawn_early"] == 0
    # Where Accelerate dispatches, only the first rank reads.
    assert (second["deferred"] > 0) == (name not in ("dispatched", "iterable"))


@pytest.mark.parametrize("name", ["lightning", "lightning's hook", "fabric"])
def test_lightning_shards_our_loader_and_keeps_its_keywords(ranks, name):
    for rank in ranks:
        assert rank[name]["keywords"] == ["cpu", None if name == "fabric" else "exact", 2**26]
        assert len(rank[name]["ours"]) == 6


@pytest.mark.parametrize("name", sorted(set(ACCELERATE_OPTIONS) - {"uneven", "sharded iterable"}))
def test_gather_for_metrics_counts_each_sample_once(ranks, name):
    labels = []
    for _, gathered, is_last in ranks[0][name]["ours"]:
        labels += gathered.tolist()
        if is_last:
            break
    assert sorted(labels) == list(range(COUNT))


@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_two_ranks_share_reshuffled_epochs_and_resume_in_the_middle(runs, library):
    ranks = runs[library]
    assert [len(steps) for steps in ranks] == [12, 12]
    epochs = [
        [index for steps in ranks for indices, _ in steps[at : at + 4] for index in indices]
        for at in (0, 4, 8)
    ]
    assert (
        all(sorted(epoch) == list(range(40)) for epoch in epochs)
        and len(set(map(tuple, epochs))) == 3
    )
    assert runs[f"{library} resumed"] == [steps[6:] for steps in ranks]


def test_lightning_equals_a_plain_loop_after_an_early_len_a_reload_and_a_resume(runs):
    assert runs["lightning"] == runs["lightning reloading"] == runs["accelerate"]
    assert runs["lightning resumed at an epoch's end"] == [steps[4:] for steps in runs["lightning"]]


def test_accelerates_scheduler_ends_with_the_run_and_metrics_count_each_sample_once(runs):
    for rates, gathered in zip(runs["rates"], runs["gathered"], strict=True):
        assert rates == pytest.approx([1 - step / 12 for step in range(1, 13)])
        assert sorted(gathered) == list(range(23))


def test_a_second_split_by_accelerate_is_refused(runs):
    assert all("Accelerate would split" in said for said in runs["second split"][0])


def test_ranks_that_shuffle_with_their_own_seeds_are_warned_without_a_wait(runs):
    (first,), (second,) = runs["own seeds"]
    assert "Rank 0 shuffles with seed 42 and rank 1 with seed 43" in first
    assert "Rank 1 shuffles with seed 43 and rank 0 with seed 42" in second
    assert [len(said) for said in runs["own sampler seeds"]] == [1, 1]
    assert runs["harmless seeds"] == [[], []]
    (said,) = runs["earlier seeds"][1]
    assert "seed 701 and rank 0 with seed 700" in said


def test_a_look_at_a_batch_on_one_rank_alone_gets_a_warning(runs):
    assert ["Rank 0 left a pass that rank 1" in said for said in runs["a peek"][1]] == [True] * 2
    assert runs["harmless peeks"] == [[], []]
