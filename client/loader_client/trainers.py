"""What we learn from the trainer around us: its ranks, their seeds, and the wrappers it uses."""

import contextlib
import inspect
import os
from typing import Any

import torch

from loader_client.errors import LoaderError
from loader_client.notices import Notices

_LIGHTNING = {"lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"}
_SEEDS_COMPARED = 64
# The seeds that this process has shuffled each data set with, in the order of their first use.
_SEEDS: dict[str, list[str]] = {}
_shares_parents_store = False


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = has_group()
    if world_size == 1 and rank is None:
        return 0, 1
    if world_size is None:
        world_size = torch.distributed.get_world_size() if distributed else 1
    if rank is None:
        if world_size > 1 and not distributed:
            raise LoaderError("world_size needs rank too, unless torch.distributed is initialised.")
        rank = torch.distributed.get_rank() if distributed else 0
    if rank >= world_size:
        raise LoaderError(f"rank is {rank}, and must be below world_size, {world_size}.")
    return rank, world_size


def check_wrappers(world_size: int, notices: Notices) -> None:
    """Find, among our callers, wrappers that would change the data and tell nobody."""
    if torch.utils.data.get_worker_info() is not None:
        raise LoaderError(
            "ZmqDataset has workers of its own. In a DataLoader's, it would lose the epoch and "
            "copy every batch. Iterate it directly, or use num_workers=0 and batch_size=None."
        )
    frame, modules = inspect.currentframe(), set()
    while frame := frame and frame.f_back:
        modules.add(module := frame.f_globals.get("__name__"))
        if module == "accelerate.data_loader" and world_size > 1:
            wrapper = type(frame.f_locals.get("self")).__name__
            if wrapper in ("DataLoaderDispatcher", "IterableDatasetShard"):
                raise LoaderError(
                    "Accelerate would split what ZmqDataset has split over the ranks already. "
                    "Iterate the dataset itself, and don't pass a DataLoader of it to prepare()."
                )
    if "torch.utils.data._utils.fetch" in modules and modules & _LIGHTNING:
        notices.add(
            "Inside a DataLoader, Lightning cannot tell ZmqDataset the epoch or save its place, so "
            "a resumed or reloaded run repeats epoch 0. Pass the dataset itself, as in "
            "trainer.fit(model, ds), or return it from train_dataloader."
        )


def compare_seeds(data: str, seed: int, rank: int, world_size: int, notices: Notices) -> bool:
    """Warn if a neighbouring rank shuffles `data` with another seed. False if one has yet to say.

    Nothing here waits for another rank, which may never come to read this data.
    """
    if world_size == 1 or _shares_parents_store or not has_group():
        return True
    ours = _SEEDS.setdefault(data, [])
    if str(seed) not in ours:
        if len(ours) == _SEEDS_COMPARED:
            return True
        ours.append(str(seed))
    at = ours.index(str(seed))
    prefix = f"loader-server/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{data}"
    unheard = {(rank - 1) % world_size, (rank + 1) % world_size}
    # The store's host may have left, and a warning is no reason to end a job.
    with contextlib.suppress(RuntimeError, AttributeError):
        store: Any = torch.distributed.distributed_c10d._get_default_store()
        store.set(f"{prefix}/{rank}", " ".join(ours))
        for other in sorted(unheard):
            key = f"{prefix}/{other}"
            theirs = store.get(key).decode().split() if store.check([key]) else []
            if len(theirs) > at:
                unheard.remove(other)
                if str(seed) not in theirs:
                    notices.add(
                        f"Rank {rank} shuffles with seed {seed} and rank {other} with seed "
                        f"{theirs[at]}, so each epoch repeats some samples and misses others. Use "
                        "one seed on every rank: each still gets its own samples and augmentations."
                    )
                    return True
    return not unheard


def _after_fork() -> None:
    global _shares_parents_store
    _shares_parents_store = has_group()


os.register_at_fork(after_in_child=_after_fork)
