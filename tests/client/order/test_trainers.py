"""Two ranks under torchrun, with Lightning and Accelerate."""

import json

import pytest

from tests.support.servers import torchrun


@pytest.fixture(scope="module")
def runs(address, tmp_path_factory):
    """For each run, what each rank saw."""
    folder = tmp_path_factory.mktemp("trainers")
    torchrun("-m", "tests.support.trainers", address, folder)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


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
