"""What we learn from the trainer around us: the other ranks, and the wrappers that call us."""

import contextlib
import inspect
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from loader_client.order.permutations import Order
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.notices import Notices

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_REMEMBERED = 64
# For each data set that this process has read: its seeds, `reached` and `left`, as in `Peers`.
_HISTORIES: dict[str, tuple[list[int], dict[str, int], dict[str, int]]]
_HISTORIES = defaultdict(lambda: ([], {}, {}))
# A forked child must not use its parent's connection to the process group's store.
_inherited_group = False
os.register_at_fork(after_in_child=lambda: globals().update(_inherited_group=has_group()))


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size. Those that are None come from `torch.distributed`."""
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


def _store() -> Any:
    is_usable = has_group() and not _inherited_group
    return torch.distributed.distributed_c10d._get_default_store() if is_usable else None


class Peers:
    """Warns if a neighbouring rank splits another order of `data`, in a pass with this `seed`.

    Ranks tell each other through the process group's store, and never wait, since another rank may
    never read this data. `_reached` and `_left` map "seed epoch" to a position: the furthest that
    was read here, and the one at which a pass was left without a later `set_epoch`.
    """

    def __init__(self, data: str, seed: int, order: Order) -> None:
        self._seed, self._order = seed, order
        self._seeds, self._reached, self._left = _HISTORIES[data]
        self._prefix = f"loader-server/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{data}"

    def _remember(self, positions: dict[str, int], epoch: int, position: int) -> None:
        key = f"{self._seed} {epoch}"
        positions[key] = max(position, positions.get(key, 0))
        if len(positions) > _REMEMBERED:
            del positions[next(iter(positions))]

    def announce(self, epoch: int, left: tuple[int, int] | None) -> None:
        """Note that a pass begins. `left` is the last one's position, if that was broken off."""
        if self._seed not in self._seeds and len(self._seeds) < _REMEMBERED:
            self._seeds.append(self._seed)
        for positions in (self._reached, self._left):
            for key in [key for key in positions if int(key.split()[1]) >= epoch]:
                del positions[key]  # These epochs come again.
        if left is not None:
            self._remember(self._left, *left)
        # The store's host may have left, and a warning is no reason to end a job.
        with contextlib.suppress(RuntimeError, AttributeError):
            key = f"{self._prefix}/{self._order.rank}"
            if store := _store():
                store.set(key, json.dumps([self._seeds, self._left]))

    def compare(self, epoch: int, position: int, notices: Notices) -> None:
        """Note how far we have read. Ranks that train in step have announced their pass by now."""
        self._remember(self._reached, epoch, position)
        others = {(self._order.rank + side) % self._order.world_size for side in (-1, 1)}
        with contextlib.suppress(RuntimeError, AttributeError):
            for other in sorted(others):
                key, store = f"{self._prefix}/{other}", _store()
                is_known = store and store.check([key])
                if is_known and (doubt := self._doubt(other, *json.loads(store.get(key)))):
                    return notices.add(doubt)

    def _doubt(self, other: int, seeds: list[int], left: dict[str, int]) -> str | None:
        rank, stride = self._order.rank, self._order.batch_size * self._order.world_size
        unshared = [seed for seed in seeds if seed not in self._seeds]
        is_behind = self._seed not in self._seeds or len(seeds) <= self._seeds.index(self._seed)
        if unshared and self._seed not in seeds and not is_behind:
            return (
                f"Rank {rank} shuffles with seed {self._seed} and rank {other} with seed "
                f"{unshared[-1]}, so each epoch repeats some samples and misses others. Use one "
                "seed on every rank: each still gets its own samples and augmentations."
            )
        # Ranks that break off the same pass may be a step apart.
        if all(self._reached.get(key, 0) <= position + stride for key, position in left.items()):
            return None
        return (
            f"Rank {other} left a pass that rank {rank} went on with, as a look at one batch "
            "does. They now split different epochs, so some samples repeat and others are missed. "
            "Call ds.set_epoch(epoch) on every rank before each pass."
        )


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Yield each calling frame with its module's name, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield str(frame.f_globals.get("__name__")), frame


def _lightning_frames(*modules: str) -> Iterator[FrameType]:
    loaded = [package for package in _LIGHTNING if package in sys.modules]
    if names := {f"{package}.loops.{module}" for package in loaded for module in modules}:
        yield from (frame for module, frame in _callers() if module in names)


def is_lightning_counting() -> bool:
    """Return whether the caller of `len` is Lightning, which keeps the answer until a reload."""
    frames = _lightning_frames("fit_loop", "evaluation_loop")
    return any(frame.f_code.co_name == "setup_data" for frame in frames)


def is_lightning_resuming() -> bool:
    """Return whether the caller is Lightning's training loop, begun from a checkpoint."""
    for frame in _lightning_frames("fit_loop"):
        trainer = getattr(frame.f_locals.get("self"), "trainer", None)
        return bool(getattr(trainer, "training", False) and getattr(trainer, "ckpt_path", None))
    return False


def refuse_second_split(world_size: Callable[[], int]) -> None:
    for module, frame in _callers():
        if module == "accelerate.data_loader":
            wrapper = type(frame.f_locals.get("self")).__name__
            if wrapper in ("DataLoaderDispatcher", "IterableDatasetShard") and world_size() > 1:
                raise LoaderError(
                    "Accelerate would split what ZmqDataset has split over the ranks already. "
                    "Iterate the dataset itself, and don't pass a DataLoader of it to prepare()."
                )


def check_wrappers(counted: int | None, length: Callable[[], int], notices: Notices) -> None:
    """Find, among our callers, wrappers that would change the data and tell nobody.

    `counted` is the length that Lightning has kept, if it asked.
    """
    if torch.utils.data.get_worker_info() is not None:
        raise LoaderError(
            "ZmqDataset has workers of its own. In a DataLoader's, it would lose the epoch and "
            "copy every batch. Iterate it directly, or use num_workers=0 and batch_size=None."
        )
    if not any(_lightning_frames("fetchers")):
        return
    if any(module == "torch.utils.data._utils.fetch" for module, _ in _callers()):
        notices.add(
            "Inside a DataLoader, Lightning cannot tell ZmqDataset the epoch or save its place, so "
            "a resumed or reloaded run repeats epoch 0. Pass the dataset itself, as in "
            "trainer.fit(model, ds), or return it from train_dataloader."
        )
    if counted is not None and counted != length():
        notices.add(
            f"Lightning counted {counted} batches in an epoch, and there are now {length()}, so it "
            "cuts epochs short or skips validation. Pass reload_dataloaders_every_n_epochs=1 to "
            "the Trainer, and assign batch_size or indices in train_dataloader or val_dataloader."
        )
