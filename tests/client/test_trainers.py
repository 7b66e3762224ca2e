import json

import pytest

from tests.support.servers import torchrun


@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_two_ranks_share_reshuffled_epochs_and_resume_in_the_middle(library, photos, tmp_path):
    def run(*more):
        said = torchrun("-m", "tests.support.trainers", library, photos, tmp_path, *more)
        assert library == "lightning" or "Accelerate would split" in said
        return [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]

    ranks = run()
    assert [len(steps) for steps in ranks] == [12, 12]
    epochs = [
        [index for steps in ranks for indices, _ in steps[at : at + 4] for index in indices]
        for at in (0, 4, 8)
    ]
    assert (
        all(sorted(epoch) == list(range(40)) for epoch in epochs)
        and len(set(map(tuple, epochs))) == 3
    )
    assert run("resume") == [steps[6:] for steps in ranks]
