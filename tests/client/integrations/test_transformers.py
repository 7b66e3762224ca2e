"""Our `Trainer` in one process, beside Hugging Face's."""

import multiprocessing

import pytest
import torch
import transformers

from loader_client import LoaderError
from loader_client.integrations.transformers import Trainer
from tests.support.integrations import (
    COUNT,
    Photos,
    Stream,
    assert_same,
    make_trainer,
    with_trainer,
    with_transform,
)

pytestmark = pytest.mark.filterwarnings("error:A loader_client.DataLoader was rebuilt")


@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({}, 2 * COUNT - 8),
        ({"dataloader_num_workers": 1, "dataloader_persistent_workers": True}, 2 * COUNT - 8),
        ({"kind": Stream, "max_steps": 6}, COUNT),
    ],
    ids=["with_transform", "workers", "iterable"],
)
def test_training_evaluating_predicting_and_resuming_see_hugging_faces_batches(
    folder, options, read
):
    theirs = with_trainer(folder, False, **options)[0]
    ours, resumed_loader = with_trainer(folder, True, **options)
    assert_same(ours, theirs)
    assert ours["resumed"][0][1].tolist() == ours["seen"][2][1].tolist()
    assert resumed_loader.stats()["deferred"] == read
    assert transformers.trainer.skip_first_batches.__module__ == "accelerate.data_loader"
    del resumed_loader
    assert not multiprocessing.active_children()


def test_every_loader_gets_the_keywords_and_has_stats(folder):
    dataset = with_transform(folder)
    trainer, _ = make_trainer(Trainer, folder, dataset, cache="blocks", cache_bytes=2**26)
    assert trainer.loader_stats() == {}
    trainer.train()
    trainer.predict(dataset)
    stats = trainer.loader_stats()
    assert stats["train"]["deferred"] >= COUNT == stats["eval"]["deferred"]
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        assert (loader.cache, loader.cache_bytes) == ("blocks", 2**26)


def test_a_subclass_that_prepares_its_own_loader_gets_ours(folder):
    class Theirs(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, 12))

    class Mine(Trainer, Theirs):
        pass

    trainer, seen = make_trainer(Mine, folder, Photos(folder))
    trainer.train()
    assert len(seen) == 4 and trainer.loader_stats()["train"]["deferred"] >= COUNT


def test_a_wrong_keyword_is_refused(folder):
    with pytest.raises(LoaderError, match="cache"):
        make_trainer(Trainer, folder, Photos(folder), cache="fast")[0].train()
