"""`ZmqDataset` under real trainers. Importing this from `two_ranks` saves what the rank saw."""

import contextlib
import itertools
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration

from loader_client import LoaderError, ZmqDataset, ops
from tests.support.lightning_fit import fit

address, folder = sys.argv[1:]
RANK, EPOCHS, SAVED_AFTER = int(os.environ["RANK"]), 3, 6


def dataset(**options):
    options = {"batch_size": 5, "shuffle": True} | options
    return ZmqDataset(address, [ops.RandomResizedCrop(8)], **options)


def note(batch):
    return [batch["index"].tolist(), batch["image"].sum().item()]


def with_lightning(resume=None, **options):
    ds = dataset()
    len(ds)  # In the first run, there is no process group yet.
    resume = resume and f"{folder}/{resume}.ckpt"
    return fit(lambda: ds, folder, resume, note=note, devices=2, strategy="ddp", **options)


def with_accelerate(resumes):
    accelerator, ds, seen = Accelerator(cpu=True), dataset(), []
    accelerator.register_for_checkpointing(ds)
    if resumes:
        accelerator.load_state(folder)
    for _ in range(ds.state_dict()["epoch"], EPOCHS):
        for batch in ds:
            seen.append(note(batch))
            if len(seen) == SAVED_AFTER and not resumes:
                accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return seen


def learning_rates():
    """As docs/training.md says."""
    accelerator, ds, rates = Accelerator(cpu=True), dataset(), []
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
    steps = EPOCHS * len(ds) * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    for _ in range(EPOCHS):
        for _ in ds:
            optimizer.step()
            scheduler.step()
            rates += scheduler.get_last_lr()
    return rates


def gathered():
    """As docs/training.md says."""
    accelerator, indices = Accelerator(cpu=True), []
    for batch in dataset(indices=range(23)):
        scores, is_padding = accelerator.gather_for_metrics((batch["index"], batch["is_padding"]))
        indices += scores[~is_padding].tolist()
    return indices


def second_split(dispatches, batch_size):
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(False, dispatches)
    )
    loader = accelerator.prepare(torch.utils.data.DataLoader(dataset(), batch_size=batch_size))
    try:
        return RANK == 0 and next(iter(loader))
    except LoaderError as error:
        return str(error)


@contextlib.contextmanager
def recorded():
    texts = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in said if each.category is UserWarning]


def warnings_of(count, **options):
    """Rank 1 reads only after rank 0 has, so a call that waited for it would never return."""
    ds = dataset(indices=range(count), **options)
    with recorded() as said:
        for turn in (0, 1, 0):
            if turn == RANK:
                list(ds)
            torch.distributed.barrier()
    return said


def in_step(count, peekers=(), sets_epoch=False, steps=None):
    """The warnings of two epochs of at most `steps`, after some ranks have looked at a batch."""
    ds = dataset(indices=range(count), batch_size=2)
    with recorded() as said:
        for _ in range(peekers.count(RANK)):
            next(iter(ds))
        for epoch in range(2):
            if sets_epoch:
                ds.set_epoch(epoch)
            for _ in itertools.islice(ds, steps):
                torch.distributed.barrier()
    return said


def after_a_seed_of_rank_0_alone(count, seed):
    if RANK == 0:
        next(iter(dataset(indices=range(count), seed=7)))
    torch.distributed.barrier()
    with recorded() as said:
        for _ in dataset(indices=range(count), seed=seed):
            torch.distributed.barrier()
    return said


sampler = torch.utils.data.DistributedSampler(range(32), 2, RANK, seed=RANK)
runs = {
    "lightning": with_lightning(),
    "lightning resumed": with_lightning(f"mid-step={SAVED_AFTER}"),
    "lightning resumed at an epoch's end": with_lightning("end-step=4"),
    "lightning reloading": with_lightning(reload_dataloaders_every_n_epochs=1),
    "accelerate": with_accelerate(False),
    "accelerate resumed": with_accelerate(True),
    "rates": learning_rates(),
    "gathered": gathered(),
    "own seeds": warnings_of(30, seed=42 + RANK),
    "own sampler seeds": warnings_of(32, shuffle=False, sampler=sampler),
    "harmless seeds": [
        *warnings_of(33, seed=42),
        *warnings_of(34, seed=RANK, shuffle=False),
        *warnings_of(35, seed=RANK, weights=[1] * 35),
        *warnings_of(36, seed=RANK, world_size=1),
    ],
    "a peek": in_step(21, [0]) + in_step(22, [0], steps=5),
    "harmless peeks": [
        *in_step(24, [0, 1]),
        *in_step(25, [0], sets_epoch=True),
        *in_step(25, [0, 1]),
        *in_step(29, [0, 0, 1, 1], sets_epoch=True),
        *in_step(26, steps=5),
    ],
    "earlier seeds": after_a_seed_of_rank_0_alone(27, 8)
    + after_a_seed_of_rank_0_alone(28, 700 + RANK),
    "second split": [second_split(None, 1), second_split(False, None)],
}
Path(folder, f"rank{RANK}.json").write_text(json.dumps(runs))
