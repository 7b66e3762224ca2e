"""Our loader on two ranks under torchrun, with Lightning, Accelerate and Hugging Face's Trainer."""

import tempfile

import pytest
import torch

from tests.support import data, servers
from tests.support.integrations import ACCELERATE_OPTIONS, COUNT, RUNS, assert_same


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    data.photos(folder, COUNT)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        patch.setenv("XDG_RUNTIME_DIR", runtime)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        try:
            servers.torchrun("-m", "tests.support.integrations", folder)
        finally:
            servers.stop_started_by_clients()
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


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
